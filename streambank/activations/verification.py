"""`sb.verify`: find damage in a store, and repair it."""

from typing import Any, Unpack

from streambank.activations.extractor import Extractor
from streambank.activations.labelling import fill_short_labels
from streambank.errors import StreambankError
from streambank.models import model_settings, stored_model
from streambank.options import PlacementOptions, takes_options
from streambank.store.damage import find_damage, reopen_damaged
from streambank.store.files import Location
from streambank.store.store import Store
from streambank.store.tables import short_labels
from streambank.workers.executors.placement import Placement


@takes_options
def verify(
    path: Location,
    *,
    repair: bool = False,
    model: Any = None,
    trust_remote_code: bool = False,
    **options: Unpack[PlacementOptions],
) -> list[str]:
    """Check every byte of a store, and give the files that are damaged or missing. `repair` recomputes only those."""
    store = Store(path)
    damage, finished = store.steadily(lambda: (find_damage(store, deep=True), store.finished))
    short = [key for name in short_labels(store.plan) for key in store.plan.table[name]]
    if not repair or (finished and not damage.files and not short):
        return damage.files + short
    recompute = bool(damage.jobs) or len(store.committed()) < len(store.plan.jobs)
    spec = None
    if recompute and store.plan.kind == "activations" and not store.plan.settings.get("edits"):
        spec = stored_model(store.attrs, model, store.attrs["dtype"], trust_remote_code)
        store.plan.require_same(store.url, "activations", store.plan.settings | model_settings(spec))
    reopen_damaged(store, damage)
    store.restore_table()
    fill_short_labels(store)
    if spec:
        Extractor(spec, Placement.of(options)).finish(store)
    elif recompute:
        raise StreambankError(
            f"{store.url} does not hold all that its jobs were given, such as the vectors of its edits. The damaged "
            "ones are now marked as not done. Run the call that made it again, which recomputes only those."
        )
    store.finish()
    return damage.files + short
