"""`sb.verify`: find damage in a store, and repair it."""

from typing import Any

from .errors import StreambankError
from .extraction import run_extraction
from .models import stored_model
from .store.damage import find_damage, reopen_damaged
from .store.files import Location
from .store.store import Store
from .workers.placement import Placement


def verify(
    path: Location,
    *,
    repair: bool = False,
    model: Any = None,
    trust_remote_code: bool = False,
    workers: int | None = None,
    gpus_per_worker: int | None = None,
    address: str | None = None,
) -> list[str]:
    """Check every byte of a store, and give the files that are damaged or missing. `repair` recomputes only those."""
    store = Store(path)
    damage, finished = find_damage(store, deep=True), store.finished
    if not repair or (finished and not damage.files):
        return damage.files
    recompute = bool(damage.jobs) or len(store.committed()) < len(store.plan.jobs)
    spec = None
    if recompute and store.plan.kind == "activations":
        spec = stored_model(store.attrs, model, store.attrs["dtype"], trust_remote_code)
    reopen_damaged(store, damage)
    store.restore_table()
    if spec:
        run_extraction(store, spec, Placement(workers, address, gpus_per_worker))
    elif recompute:
        raise StreambankError(
            f"{store.url} is a {store.plan.kind} result, and its damaged jobs are now marked as not done. "
            "Run the call that made it again, which recomputes only those."
        )
    store.finish()
    return damage.files
