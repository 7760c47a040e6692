"""Which engines and devices computed a store. Each is the name of an empty file, so jobs never contend for one."""

from collections.abc import Collection
from urllib.parse import quote, unquote

from streambank.store.files import Files

MAKERS = "_records/makers"


def note_maker(files: Files, append: int, engine: str, device: str) -> None:
    files.write(f"{MAKERS}/{append},{quote(engine, safe='')},{quote(device, safe='')}", [])


def maker_attrs(files: Files, appends: Collection[int]) -> dict[str, str]:
    """`engine` and `device`, for the jobs of these appends (0 is the first call). Empty if no job noted them."""
    notes = [name.split(",") for name in files.names(MAKERS)]
    kept = [note for note in notes if len(note) == 3 and note[0] in map(str, appends)]
    if not kept:
        return {}
    _, engines, devices = zip(*kept)
    return {"engine": _joined(engines), "device": _joined(devices)}


def _joined(names: Collection[str]) -> str:
    return ", ".join(sorted({unquote(name) for name in names}))
