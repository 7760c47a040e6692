"""The command line. Each command imports what it needs, so that `--help` is instant.

Results go to stdout, and progress to stderr.
Exit codes: 0 done; 1 failed, or damage found; 2 bad input; 130 interrupted.
"""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from streambank.cli import options as opt
from streambank.cli.output import findings_text, show, token_table
from streambank.errors import DamagedStoreError, StreambankError

app = typer.Typer(
    help="Extract, probe and intervene on a language model's residual stream.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def tokens(
    model: opt.Model,
    data: Annotated[str | None, Option("--data", "-d", help=opt.ROWS)] = None,
    template: opt.Text = None,
    template_file: opt.TextFile = None,
    messages: opt.Messages = None,
    chat: opt.ChatOptions = None,
    chat_date: opt.ChatDate = None,
    inside: opt.Inside = None,
    control_tokens: opt.ControlTokens = None,
    positions: opt.Positions = None,
    row: Annotated[int, Option(help="Which row to show.")] = 0,
    columns: opt.Columns = None,
    encoding: opt.Encoding = "utf-8-sig",
    sheet: opt.Sheet = None,
    bos: opt.Bos = None,
    revision: opt.Revision = None,
    trust_remote_code: opt.Trust = False,
    as_json: opt.Json = False,
) -> None:
    """Show a prompt's tokens, with spans and positions marked. Loads no weights."""
    from streambank.cli.describe import marked_tokens
    from streambank.inputs.prompts import Prompting
    from streambank.inputs.rows import Rows

    prompt = opt.prompt_options(
        template, template_file, chat, inside,
        messages=messages, chat_date=chat_date, control_tokens=control_tokens, bos=bos,
    )  # fmt: skip
    if row < 0:
        raise StreambankError(f"There is no row {row}. Rows count from 0.")
    prompting = Prompting(prompt)
    rows = (
        opt.read_data(data, columns, encoding, sheet, row + 1, prompting.columns)
        if data
        else Rows({"(give --data)": [""]})
    )
    loading = {"revision": revision, "trust_remote_code": trust_remote_code}
    found, lacking = marked_tokens(model, rows, row, prompting, opt.parse_positions(positions), loading)
    show({"tokens": found, "lacking": list(lacking), "why": lacking}, as_json, token_table(found, lacking))


@app.command()
def extract(
    model: opt.Model,
    data: opt.Data,
    out: Annotated[str, Option("--out", "-o", help="The store to write: a folder, or an s3:// or gs:// URL.")],
    template: opt.Text = None,
    template_file: opt.TextFile = None,
    messages: opt.Messages = None,
    chat: opt.ChatOptions = None,
    chat_date: opt.ChatDate = None,
    inside: opt.Inside = None,
    control_tokens: opt.ControlTokens = None,
    positions: opt.Positions = None,
    layers: opt.Layers = None,
    sites: Annotated[str, Option(help="With commas: resid, attn, mlp, heads, neurons, pattern.")] = "resid",
    all_tokens: Annotated[
        bool | None, Option("--all-tokens/--no-all-tokens", help="Keep resid at every token. Default: yes.")
    ] = None,
    append: Annotated[bool, Option("--append", help="Add these rows to the store.")] = False,
    columns: opt.Columns = None,
    encoding: opt.Encoding = "utf-8-sig",
    sheet: opt.Sheet = None,
    limit: opt.Limit = None,
    dtype: opt.Dtype = None,
    bos: opt.Bos = None,
    revision: opt.Revision = None,
    trust_remote_code: opt.Trust = False,
    workers: opt.Workers = None,
    gpus_per_worker: opt.Gpus = None,
    address: opt.Address = None,
    dry_run: opt.DryRun = False,
    as_json: opt.Json = False,
) -> None:
    """Store the residual stream for each row. Run it again to resume."""
    from streambank.activations import extraction
    from streambank.cli import describe
    from streambank.inputs.prompts import Prompting
    from streambank.studies.outputs import is_finished
    from streambank.workers.executors.placement import Placement

    prompt = opt.prompt_options(
        template, template_file, chat, inside,
        messages=messages, chat_date=chat_date, control_tokens=control_tokens, bos=bos,
    )  # fmt: skip
    rows = opt.read_data(data, columns, encoding, sheet, limit, Prompting(prompt).columns)
    if not dry_run and not is_finished(out):
        Placement(workers, address, gpus_per_worker).start_early()
    found = extraction.extract(
        model, rows, out=out, **prompt,
        positions=opt.parse_positions(positions) or ["tokens[-1]"], layers=opt.parse_layers(layers),
        sites=opt.split([sites]), all_tokens=all_tokens, append=append, dry_run=dry_run,
        dtype=dtype, revision=revision, trust_remote_code=trust_remote_code,
        workers=workers, gpus_per_worker=gpus_per_worker, address=address,
    )  # fmt: skip
    show(
        {key: found.attrs[key] for key in ("trials", "tokens", "estimated_bytes")} if dry_run else describe.info(out),
        as_json,
    )


@app.command()
def info(store: opt.Store, as_json: opt.Json = False) -> None:
    """Describe a store or a result."""
    from streambank.cli import describe

    show(describe.info(store), as_json)


@app.command()
def probe(
    store: opt.Store,
    target: Annotated[list[str], Option(help="A per-trial column to predict; repeat it for several.")],
    site: Annotated[str | None, Option(help="A stored site; each head gets its own probe. Default: resid.")] = None,
    covariates: Annotated[
        list[str] | None, Option("--covariate", "--covariates", help="A column for the baseline; repeat it.")
    ] = None,
    against: Annotated[str | None, Option(help="A position for the baseline.")] = None,
    groups: Annotated[list[str] | None, Option(help="A column whose equal values share a fold.")] = None,
    layers: opt.Layers = None,
    positions: opt.Positions = None,
    folds: Annotated[str, Option(help="A number, or a column of fold ids.")] = "5",
    penalty: Annotated[
        list[float] | None, Option(help="Repeat it to choose among several. Default: 1 to 10^6.")
    ] = None,
    kind: Annotated[str | None, Option(help="continuous or classes. Default: from the column.")] = None,
    shuffles: Annotated[int, Option(help="Label shuffles, for p-values.")] = 0,
    seed: Annotated[int, Option(help="For folds and shuffles.")] = 0,
    keep_massive: Annotated[bool, Option("--keep-massive", help="Keep rare trials of massive norm.")] = False,
    out: Annotated[str | None, Option("--out", "-o", help="Store the result here, so that it can resume.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot (.png, .svg or .pdf).")] = None,
    csv: Annotated[Path | None, Option(help="Save the scores as CSV.")] = None,
    gpu: Annotated[bool, Option("--gpu", help="Solve on a GPU.")] = False,
    workers: opt.Workers = None,
    address: opt.Address = None,
    as_json: opt.Json = False,
) -> None:
    """Cross-validated linear probes at each layer and position."""
    import streambank as sb
    from streambank.analysis.probing.grid import PENALTIES
    from streambank.analysis.tables import to_frame
    from streambank.studies.selections import select_sites

    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise StreambankError(f"Can't save a plot as {plot.name}. End it with .png, .svg or .pdf.")
    for path in filter(None, (plot, csv)):
        path.parent.mkdir(parents=True, exist_ok=True)
    result = sb.probe(
        select_sites(sb.open(store), opt.parse_layers(layers), opt.split(positions) or None),
        target[0] if len(target) == 1 else target,
        site=site, covariates=covariates, against=against, groups=groups,
        folds=int(folds) if folds.isdecimal() else folds,
        penalties=penalty or PENALTIES, kind=kind, shuffles=shuffles, seed=seed, keep_massive=keep_massive,
        out=out, gpu=gpu, workers=workers, address=address,
    )  # fmt: skip
    if plot:
        sb.plot(result, path=plot)
    if csv:
        sb.to_csv(result, csv)
    table = to_frame(result)
    shown = [name for name in ("score", "unique", "p_value") if name in table]
    rows = [dim for dim in ("layer", "head") if dim in result.dims]
    wide = table.pivot(index=rows, columns=["target", "metric", "position"], values=shown)
    wide = wide.reindex(table.set_index(rows).index.unique())
    show(table.to_dict("records"), as_json, wide.to_string(float_format="{:.3f}".format))


@app.command()
def confidence(
    model: opt.Model,
    data: opt.Data,
    out: Annotated[str, Option("--out", "-o", help="The folder or URL for the stores and the report.")],
    preset: Annotated[
        str | None, Option(help="gemma-3-27b, qwen-2.5-7b, scaled, cpu or mini. Default: by the model.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option("--format", help="class, numeric, minimal, yes-no or examples; repeat it. Default: the preset's."),
    ] = None,
    settings: Annotated[Path | None, Option(help="A YAML file of changes to the preset, prompts included.")] = None,
    question: Annotated[str | None, Option(help="The column of questions. Default: by its name.")] = None,
    answers: Annotated[str | None, Option(help="The column of right answers. Default: by its name.")] = None,
    correct: Annotated[str | None, Option(help="A column of your own grades.")] = None,
    all_tokens: Annotated[
        bool, Option("--all-tokens", help="Store every token, not only what the study needs.")
    ] = False,
    columns: opt.Columns = None,
    encoding: opt.Encoding = "utf-8-sig",
    sheet: opt.Sheet = None,
    limit: opt.Limit = None,
    seed: Annotated[int, Option(help="For trial sets, folds and ties.")] = 0,
    dtype: opt.Dtype = None,
    revision: opt.Revision = None,
    trust_remote_code: opt.Trust = False,
    workers: opt.Workers = None,
    gpus_per_worker: opt.Gpus = None,
    address: opt.Address = None,
    dry_run: opt.DryRun = False,
    as_json: opt.Json = False,
) -> None:
    """Run the verbal-confidence study and write its report. Run it again to resume."""
    from streambank.confidence.study import confidence_study
    from streambank.studies.config_files import read_yaml

    changes = read_yaml(settings) if settings else None
    if formats and isinstance(changes or {}, dict):
        if "formats" in (changes or {}):
            raise StreambankError(f"Give the formats with --format or in {settings}, not both.")
        changes = {**(changes or {}), "formats": opt.split(formats)}
    found = confidence_study(
        model, opt.read_data(data, columns, encoding, sheet, limit, [question or "question"]), out=out,
        preset=preset, settings=changes,
        question=question, answers=answers, correct=correct,
        all_tokens=all_tokens, seed=seed, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code,
        dry_run=dry_run, workers=workers, gpus_per_worker=gpus_per_worker, address=address,
    )  # fmt: skip
    show(found, as_json, None if dry_run else findings_text(found))


@app.command()
def demo(
    out: Annotated[str, Option("--out", "-o", help="The folder for the stores and the report.")] = "demo-out",
    workers: opt.Workers = None,
    as_json: opt.Json = False,
) -> None:
    """The confidence study in a few minutes, on SmolLM2-360M-Instruct."""
    from streambank.confidence.demo import run_demo

    found = run_demo(out, workers)
    show(found, as_json, findings_text(found))


@app.command()
def compare(
    studies: Annotated[list[str], Argument(help="The folders of finished confidence studies.")],
    out: Annotated[str, Option("--out", "-o", help="The folder for the page, its figure and its tables.")],
    as_json: opt.Json = False,
) -> None:
    """Set several models' confidence studies side by side, by relative depth."""
    from streambank.confidence.comparison import compare_studies

    found = compare_studies(studies, out)
    text = f"{found.verdicts.set_index('study').T.to_string()}\n\nPage: {found.page}"
    show({"verdicts": found.verdicts.to_dict("records"), "page": found.page}, as_json, text)


@app.command()
def run(
    file: Annotated[Path, Argument(help="A study file (YAML).")],
    workers: opt.Workers = None,
    address: opt.Address = None,
    dry_run: opt.DryRun = False,
    as_json: opt.Json = False,
) -> None:
    """Run a study file: extraction, probes and sweeps. Run it again to resume."""
    from streambank.studies.runner import run_study

    show(run_study(file, dry_run=dry_run, workers=workers, address=address), as_json)


@app.command()
def submit(
    file: Annotated[Path, Argument(help="A study file; one with a `confidence` section sends that study.")],
    address: opt.Dashboard = None,
    as_json: opt.Json = False,
) -> None:
    """Send a study file and its small inputs to a cluster, where it runs on without you."""
    from streambank.studies import submit as service

    job = service.submit(file, address)
    flag = f" --address {address}" if address else ""
    show({"job": job}, as_json, f"{job}\nFollow it with: streambank status {job}{flag}")


@app.command()
def status(
    what: Annotated[
        str | None, Argument(help="A job id, a store or a study's folder. Default: all submitted jobs.")
    ] = None,
    address: opt.Dashboard = None,
    as_json: opt.Json = False,
) -> None:
    """Show progress and failures."""
    from streambank.cli import describe
    from streambank.studies import submit as service

    if what is None or (re.fullmatch(service.JOB_ID, what) and not Path(what).exists()):
        jobs = service.status(what, address)
        show(
            jobs,
            as_json,
            "\n".join(f"{job['job']}  {job['status']}\n{job['log']}".rstrip() for job in jobs) or "No jobs.",
        )
        raise typer.Exit(int(what is not None and jobs[0]["status"] == "FAILED"))
    found = describe.progress_under(what)
    lines = [describe.progress_line(each) for each in found]
    show(found, as_json, "\n".join(lines))


@app.command()
def verify(
    store: opt.Store,
    repair: Annotated[bool, Option("--repair", help="Recompute what is damaged or missing, and only that.")] = False,
    model: Annotated[str | None, Option(help="Where the store's model is now, if it has moved.")] = None,
    trust_remote_code: opt.Trust = False,
    workers: opt.Workers = None,
    gpus_per_worker: opt.Gpus = None,
    address: opt.Address = None,
    as_json: opt.Json = False,
) -> None:
    """Check every byte of a store against its records."""
    from streambank.activations import verification
    from streambank.cli import describe
    from streambank.store.store import Store
    from streambank.workers.executors import collector

    collector.resume()  # this reads a whole store before any job runs
    placement: dict[str, Any] = {"workers": workers, "gpus_per_worker": gpus_per_worker, "address": address}
    damaged = verification.verify(store, repair=repair, model=model, trust_remote_code=trust_remote_code, **placement)
    finished = describe.progress(Store(store))["finished"]
    lines = [f"{'repaired' if repair else 'damaged or missing'}: {name}" for name in damaged] or ["No damage."]
    is_damaged = bool(damaged) and not repair
    if not finished:
        lines.append("The store is unfinished.")
    if is_damaged:
        lines.append("Fix this with --repair.")
    show({"damaged": damaged, "repaired": repair and bool(damaged), "finished": finished}, as_json, "\n".join(lines))
    raise typer.Exit(int(is_damaged or not finished))


def run_command() -> None:
    """Run the command that `sys.argv` gives, and exit with its code."""
    try:
        app(prog_name="streambank")
    except (StreambankError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        is_input = isinstance(error, StreambankError | FileNotFoundError) and not isinstance(error, DamagedStoreError)
        sys.exit(2 if is_input else 1)
