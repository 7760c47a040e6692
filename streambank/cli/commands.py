"""The command line. Each command imports what it needs, so that `--help` is instant.

Results go to stdout, and progress to stderr.
Exit codes: 0 done; 1 failed, or damage found; 2 bad input; 130 interrupted.
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from streambank.errors import DamagedStoreError, StreambankError

app = typer.Typer(
    help="Extract, probe and intervene on a language model's residual stream.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

MODEL, ROWS = (
    "A hub name or a model folder.",
    "A CSV, TSV, JSON, JSON Lines or Parquet file, or owner/dataset:config:split.",
)
Model = Annotated[str, Option("--model", "-m", help=MODEL)]
Data = Annotated[str, Option("--data", "-d", help=ROWS)]
Store = Annotated[str, Argument(help="A store: a folder, or an s3:// or gs:// URL.")]
Text = Annotated[str | None, Option("--template", "-t", help="Text with {column} and {NAME=text}; \\n is a newline.")]
TextFile = Annotated[Path | None, Option(help="A file with the template; .json or .yaml holds chat messages.")]
Positions = Annotated[
    list[str] | None,
    Option(
        "--position", "--positions", "-p", help="Such as answer[-1], PANL+1 or LABEL=PANL; repeat it, or use commas."
    ),
]
Layers = Annotated[str | None, Option(help="Such as 0,4,10-20,-1,embed. Default: all.")]
Columns = Annotated[str | None, Option(help="Names for a CSV or TSV file without a header, with commas.")]
Encoding = Annotated[str, Option(help="The data file's text encoding.")]
Limit = Annotated[int | None, Option(help="Use only the first rows.")]
Bos = Annotated[bool | None, Option(help="Force or forbid a BOS token. Default: as the tokenizer does.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: the model's own.")]
Revision = Annotated[str | None, Option(help="A hub branch, tag or commit.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run code that ships with the model.")]
Workers = Annotated[int | None, Option(help="Ray workers. Default: one per GPU, or this process.")]
Gpus = Annotated[int | None, Option(help="For a model too big for one GPU.")]
Address = Annotated[str | None, Option(help="A Ray cluster to join: host:port, or auto.")]
Dashboard = Annotated[str | None, Option("--address", help="The cluster's dashboard. Default: http://127.0.0.1:8265.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check, and print what it would take; do nothing.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _split(values: str | list[str] | None) -> list[str]:
    return [
        part.strip() for value in ([values] if isinstance(values, str) else values or []) for part in value.split(",")
    ]


def _positions(values: list[str] | None) -> dict[str, str]:
    return {each.partition("=")[0]: each.rpartition("=")[2] for each in _split(values)}


def _layers(text: str | None) -> list[int | str] | None:
    found: list[int | str] = []
    for part in _split(text):
        span = re.fullmatch(r"(\d+)-(\d+)", part)
        found += (
            range(int(span[1]), int(span[2]) + 1) if span else [int(part) if re.fullmatch(r"-?\d+", part) else part]
        )
    return None if text is None else found


def _template(text: str | None, path: Path | None) -> Any:
    if text is not None and path is not None:
        raise StreambankError("Give --template or --template-file, not both.")
    if path is None:
        return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text or "{text}")
    from streambank.studies.config_files import read_text, read_yaml

    return read_yaml(path) if path.suffix in (".json", ".yaml", ".yml") else read_text(path).removesuffix("\n")


def _rows(data: str, columns: str | None, encoding: str, limit: int | None) -> Any:
    from streambank.inputs.rows import read_rows

    return read_rows(data, columns=_split(columns), encoding=encoding, limit=limit)


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict | list | tuple):
        return (
            {key: _strict(each) for key, each in value.items()}
            if isinstance(value, dict)
            else list(map(_strict, value))
        )
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _show(result: Any, as_json: bool, text: str | None = None) -> None:
    if as_json:
        text = json.dumps(_strict(result), default=str)
    elif text is None:
        width = max(map(len, result))
        text = "\n".join(f"{key:{width}}  {_plain(key, value)}" for key, value in result.items())
    print(text)


def _plain(key: str, value: Any) -> str:
    from streambank.errors import size_text

    if key.endswith("bytes"):
        return size_text(value)
    if isinstance(value, list) and not any(isinstance(each, dict) for each in value):
        return ", ".join(map(str, value))
    return f"{value:,}" if type(value) is int else repr(value) if "\n" in str(value) else str(value)


@app.command()
def tokens(
    model: Model,
    data: Annotated[str | None, Option("--data", "-d", help=ROWS)] = None,
    template: Text = None,
    template_file: TextFile = None,
    positions: Positions = None,
    row: Annotated[int, Option(help="Which row to show.")] = 0,
    columns: Columns = None,
    encoding: Encoding = "utf-8-sig",
    bos: Bos = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Show a prompt's tokens, with spans and positions marked. Loads no weights."""
    from streambank.cli.describe import marked_tokens
    from streambank.inputs.rows import Rows

    rows = _rows(data, columns, encoding, None) if data else Rows({"(give --data)": [""]})
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    found, lacking = marked_tokens(
        model, rows, row, _template(template, template_file), _positions(positions), bos, **options
    )
    lines = [f"{'token':>5} {'id':>7}  {'text':22} {'span':16} position"]
    lines += [
        f"{t['index']:5} {t['id']:7}  {t['text']!r:22} {' '.join(t['spans']):16} {' '.join(t['positions'])}".rstrip()
        for t in found
    ]
    _show(
        {"tokens": found, "lacking": lacking},
        as_json,
        "\n".join(lines + [f"This row lacks {name}." for name in lacking]),
    )


@app.command()
def extract(
    model: Model,
    data: Data,
    out: Annotated[str, Option("--out", "-o", help="The store to write: a folder, or an s3:// or gs:// URL.")],
    template: Text = None,
    template_file: TextFile = None,
    positions: Positions = None,
    layers: Layers = None,
    all_tokens: Annotated[bool, Option(help="Keep every token, not only the positions.")] = True,
    append: Annotated[bool, Option("--append", help="Add these rows to the store.")] = False,
    columns: Columns = None,
    encoding: Encoding = "utf-8-sig",
    limit: Limit = None,
    dtype: Dtype = None,
    bos: Bos = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    workers: Workers = None,
    gpus_per_worker: Gpus = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Store the residual stream for each row. Run it again to resume."""
    from streambank.activations import extraction
    from streambank.cli import describe

    found = extraction.extract(
        model, _rows(data, columns, encoding, limit), out=out, template=_template(template, template_file),
        positions=_positions(positions) or ["tokens[-1]"], layers=_layers(layers), all_tokens=all_tokens, append=append,
        dtype=dtype, bos=bos, revision=revision, trust_remote_code=trust_remote_code, dry_run=dry_run,
        workers=workers, gpus_per_worker=gpus_per_worker, address=address,
    )  # fmt: skip
    _show(
        {key: found.attrs[key] for key in ("trials", "tokens", "estimated_bytes")} if dry_run else describe.info(out),
        as_json,
    )


@app.command()
def info(store: Store, as_json: Json = False) -> None:
    """Describe a store or a result."""
    from streambank.cli import describe

    _show(describe.info(store), as_json)


@app.command()
def probe(
    store: Store,
    target: Annotated[list[str], Option(help="A per-trial column to predict; repeat it for several.")],
    covariates: Annotated[
        list[str] | None, Option("--covariate", "--covariates", help="A column for the baseline; repeat it.")
    ] = None,
    against: Annotated[str | None, Option(help="A position for the baseline.")] = None,
    groups: Annotated[list[str] | None, Option(help="A column whose equal values share a fold.")] = None,
    layers: Layers = None,
    positions: Positions = None,
    folds: Annotated[str, Option(help="A number, or a column of fold ids.")] = "5",
    penalty: Annotated[
        list[float] | None, Option(help="Repeat it to choose among several. Default: 1 to 10^6.")
    ] = None,
    kind: Annotated[str | None, Option(help="continuous or classes. Default: from the column.")] = None,
    shuffles: Annotated[int, Option(help="Label shuffles, for p-values.")] = 0,
    seed: Annotated[int, Option(help="For folds and shuffles.")] = 0,
    out: Annotated[str | None, Option("--out", "-o", help="Store the result here, so that it can resume.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot (.png, .svg or .pdf).")] = None,
    csv: Annotated[Path | None, Option(help="Save the scores as CSV.")] = None,
    gpu: Annotated[bool, Option("--gpu", help="Solve on a GPU.")] = False,
    workers: Workers = None,
    address: Address = None,
    as_json: Json = False,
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
        select_sites(sb.open(store), _layers(layers), _split(positions) or None),
        target[0] if len(target) == 1 else target,
        covariates=covariates, against=against, groups=groups,
        folds=int(folds) if folds.isdecimal() else folds,
        penalties=penalty or PENALTIES, kind=kind, shuffles=shuffles, seed=seed,
        out=out, gpu=gpu, workers=workers, address=address,
    )  # fmt: skip
    if plot:
        sb.plot(result, path=plot)
    if csv:
        sb.to_csv(result, csv)
    table = to_frame(result)
    shown = [name for name in ("score", "unique", "p_value") if name in table]
    wide = table.pivot(index="layer", columns=["target", "metric", "position"], values=shown).reindex(
        result.layer.values
    )
    _show(table.to_dict("records"), as_json, wide.to_string(float_format="{:.3f}".format))


@app.command()
def confidence(
    model: Model,
    data: Data,
    out: Annotated[str, Option("--out", "-o", help="The folder or URL for the stores and the report.")],
    preset: Annotated[
        str | None, Option(help="gemma-3-27b, qwen-2.5-7b, scaled or mini. Default: by the model.")
    ] = None,
    settings: Annotated[Path | None, Option(help="A YAML file of changes to the preset, prompts included.")] = None,
    question: Annotated[str | None, Option(help="The column of questions. Default: by its name.")] = None,
    answers: Annotated[str | None, Option(help="The column of right answers. Default: by its name.")] = None,
    correct: Annotated[str | None, Option(help="A column of your own grades.")] = None,
    all_tokens: Annotated[
        bool, Option("--all-tokens", help="Store every token, not only what the study needs.")
    ] = False,
    columns: Columns = None,
    encoding: Encoding = "utf-8-sig",
    limit: Limit = None,
    seed: Annotated[int, Option(help="For trial sets, folds and ties.")] = 0,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    workers: Workers = None,
    gpus_per_worker: Gpus = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Run the verbal-confidence study and write its report. Run it again to resume."""
    from streambank.confidence.study import confidence_study
    from streambank.studies.config_files import read_yaml

    found = confidence_study(
        model, _rows(data, columns, encoding, limit), out=out,
        preset=preset, settings=read_yaml(settings) if settings else None,
        question=question, answers=answers, correct=correct,
        all_tokens=all_tokens, seed=seed, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code,
        dry_run=dry_run, workers=workers, gpus_per_worker=gpus_per_worker, address=address,
    )  # fmt: skip
    _show(found, as_json)


@app.command()
def demo(
    out: Annotated[str, Option("--out", "-o", help="The folder for the stores and the report.")] = "demo-out",
    workers: Workers = 2,
    as_json: Json = False,
) -> None:
    """The confidence study in miniature: SmolLM2-135M-Instruct on two local Ray workers."""
    from streambank.confidence.demo import run_demo

    _show(run_demo(out, workers), as_json)


@app.command()
def run(
    file: Annotated[Path, Argument(help="A study file (YAML).")],
    workers: Workers = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Run a study file: extraction, probes and sweeps. Run it again to resume."""
    from streambank.studies.runner import run_study

    _show(run_study(file, dry_run=dry_run, workers=workers, address=address), as_json)


@app.command()
def submit(
    file: Annotated[Path, Argument(help="A study file; one with a `confidence` section sends that study.")],
    address: Dashboard = None,
    as_json: Json = False,
) -> None:
    """Send a study file and its small inputs to a cluster, where it runs on without you."""
    from streambank.studies import submit as service

    job = service.submit(file, address)
    _show(
        {"job": job},
        as_json,
        f"{job}\nFollow it with: streambank status {job}" + f" --address {address}" * bool(address),
    )


@app.command()
def status(
    what: Annotated[
        str | None, Argument(help="A job id, a store or a study's folder. Default: all submitted jobs.")
    ] = None,
    address: Dashboard = None,
    as_json: Json = False,
) -> None:
    """Show progress and failures."""
    from streambank.cli import describe
    from streambank.studies import submit as service

    if what is None or (re.fullmatch(service.JOB_ID, what) and not Path(what).exists()):
        jobs = service.status(what, address)
        _show(
            jobs,
            as_json,
            "\n".join(f"{job['job']}  {job['status']}\n{job['log']}".rstrip() for job in jobs) or "No jobs.",
        )
        raise typer.Exit(int(what is not None and jobs[0]["status"] == "FAILED"))
    found = describe.progress_under(what)
    lines = [
        f"{s['path']}  {s['kind']}  {s['jobs_done']} of {s['jobs']} jobs" + "  finished" * s["finished"] for s in found
    ]
    _show(found, as_json, "\n".join(lines))


@app.command()
def verify(
    store: Store,
    repair: Annotated[bool, Option("--repair", help="Recompute what is damaged or missing, and only that.")] = False,
    model: Annotated[str | None, Option(help="Where the store's model is now, if it has moved.")] = None,
    trust_remote_code: Trust = False,
    workers: Workers = None,
    gpus_per_worker: Gpus = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Check every byte of a store against its records."""
    from streambank.activations import verification
    from streambank.cli import describe
    from streambank.store.store import Store

    placement: dict[str, Any] = {"workers": workers, "gpus_per_worker": gpus_per_worker, "address": address}
    damaged = verification.verify(store, repair=repair, model=model, trust_remote_code=trust_remote_code, **placement)
    finished = describe.progress(Store(store))["finished"]
    lines = [f"{'repaired' if repair else 'damaged or missing'}: {name}" for name in damaged] or ["No damage."]
    lines += ["The store is unfinished."] * (not finished) + ["Fix this with --repair."] * bool(damaged and not repair)
    _show({"damaged": damaged, "repaired": repair and bool(damaged), "finished": finished}, as_json, "\n".join(lines))
    raise typer.Exit(int(not finished or bool(damaged and not repair)))


def main() -> None:
    try:
        app(prog_name="streambank")
    except (StreambankError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        is_input = isinstance(error, StreambankError | FileNotFoundError) and not isinstance(error, DamagedStoreError)
        sys.exit(2 if is_input else 1)
