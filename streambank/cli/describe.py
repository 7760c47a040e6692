"""Summaries for people: of a store, of a folder of stores, and of how a prompt is split."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from streambank.errors import StreambankError
from streambank.store.files import Location, files_at
from streambank.store.store import Store

if TYPE_CHECKING:
    from streambank.inputs.prompts import Prompting


def progress(store: Store) -> dict[str, Any]:
    jobs, finished = len(store.plan.jobs), store.finished
    done = jobs if finished else len(store.committed())
    found = {"path": store.url, "kind": store.plan.kind, "finished": finished, "jobs_done": done, "jobs": jobs}
    if store.plan.pending:
        found["append_jobs_left"] = (
            jobs + len(store.plan.pending.jobs) - len(store.committed(store.plan.with_pending()))
        )
    return found


def progress_line(found: Mapping[str, Any]) -> str:
    state = "  finished" if found["finished"] else ""
    if "append_jobs_left" in found:
        state += f"; an append has {found['append_jobs_left']} jobs left"
    return f"{found['path']}  {found['kind']}  {found['jobs_done']} of {found['jobs']} jobs{state}"


def progress_under(path: Location) -> list[dict[str, Any]]:
    """The progress of a store, or of each store in a study's folder."""
    from streambank.studies.outputs import STORES

    files = files_at(path)
    names = files.names()
    if STORES in names:
        names += [f"{STORES}/{name}" for name in files.names(STORES)]
    paths = (
        [files.url]
        if "_records" in names
        else [f"{files.url}/{name}" for name in sorted(names) if name.endswith(".zarr")]
    )
    if not paths:
        raise StreambankError(
            f"There is no store at or in {files.url}. Give a store, a study's folder, or a job id with --address."
        )
    return [progress(store) for each in paths if (store := Store.find(each))]


def info(path: Location) -> dict[str, Any]:
    store = Store(path)
    plan = store.plan
    found = progress(store) | {key: value for key, value in store.attrs.items() if key != "kind"}
    found["trials"] = plan.arrays["trial"].shape[0]
    if "n_tokens" in plan.table:
        found |= {"tokens": int(store.table_array("n_tokens")[:].sum()), "all_tokens": "tokens/embed" in plan.arrays}
    found |= {f"{dim}s": store.table_array(dim)[:].tolist() for dim in ("layer", "span") if dim in plan.table}
    found["per_trial"] = [name for name, spec in plan.arrays.items() if list(spec.dims) == ["trial"]]
    found["arrays"] = {
        name: dict(zip(spec.dims, spec.shape)) for name, spec in plan.arrays.items() if name not in plan.table
    }
    return found | {"bytes": sum(receipt.size for receipt in store.receipts().values())}


def marked_tokens(
    model: str, rows: Any, row: int, prompting: "Prompting", positions: dict[str, str], loading: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """One prompt's tokens with their spans and positions, and why it lacks any of those. Loads no weights."""
    from streambank.inputs.rows import Rows
    from streambank.models import open_model

    count = len(rows) if isinstance(rows, Rows) else rows.sizes["trial"]
    if row >= count:
        raise StreambankError(f"There is no row {row}. Rows count from 0 to {count - 1}.")
    one = prompting.read(rows.take([row]) if isinstance(rows, Rows) else rows.isel(trial=[row]))
    spec, words = open_model(model, loading, weights=False)
    prompts = prompting.build(one, words, spec)
    layout = prompts.layout
    found = {label: layout.ranges(expression) for label, expression in positions.items()}

    def holding(ranges: dict[str, Any], index: int) -> Sequence[str]:
        return [name for name, (start, stop) in ranges.items() if start[0] <= index < stop[0]]

    tokens = [
        {
            "index": i,
            "id": int(token),
            "text": words.decode([token]),
            "spans": holding(dict(layout.spans), i),
            "positions": holding(found, i),
        }
        for i, token in enumerate(prompts.tokens[0])
    ]
    return tokens, {label: why for label, each in positions.items() if (why := layout.why_lacking(each))}
