"""A store as a lazy xarray dataset."""

import math
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store.files import Location
from streambank.store.metadata import array_attrs
from streambank.store.on_demand import on_demand
from streambank.store.plan import Plan, digest
from streambank.store.ragged import Ragged, RaggedReader, is_mostly_padding
from streambank.store.reader import StoredArray
from streambank.store.shards import ArraySpec, Receipt, array_name
from streambank.store.store import Store
from streambank.store.tables import DERIVED_VALUES, short_labels

MOST_TASKS = 20_000  # of one array: dask spends about a millisecond on each
_PACKED_TABLE = ("tokens/packed_trial", "tokens/packed_token")


def _forget_dask_threads() -> None:
    """A forked child has none of its parent's threads, and dask would wait for them for ever."""
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None, pools=defaultdict(dict), pools_lock=threading.Lock())


os.register_at_fork(after_in_child=_forget_dask_threads)


def dask_chunks(spec: ArraySpec) -> tuple[int, ...]:
    """Whole chunks, joined along trials or tokens: 8 MiB, or up to 512 MiB where that keeps the graph small."""
    total = math.prod(spec.shape) * spec.numpy_dtype.itemsize
    target = min(max(total // MOST_TASKS, 8 << 20), 512 << 20)
    axis = next((i for i, dim in enumerate(spec.dims) if dim in ("trial", "packed")), 0)
    chunks = list(spec.chunks)
    chunks[axis] *= max(1, target // (math.prod(chunks) * spec.numpy_dtype.itemsize))
    return tuple(chunks)


def lazy(array: Any, chunks: tuple[int, ...], content: Any) -> Any:
    """A dask array over anything that takes slices, named after its content."""
    import dask.array

    meta = np.empty((0,) * array.ndim, array.dtype)
    return dask.array.from_array(array, chunks, name=f"streambank-{digest(content)}", fancy=False, meta=meta)


def lazy_token_ids(array: Any, chunks: tuple[int, ...], content: Any, lengths: np.ndarray) -> Any:
    """`lazy`, for padded token ids. If they are mostly padding, they are computed without it."""
    import dask.array

    if not is_mostly_padding(lengths, array.shape[1]):
        return lazy(array, chunks, content)
    meta = Ragged.of(np.empty((0, 0), array.dtype))
    one_at_a_time = {"lock": True, "asarray": False}  # or each of dask's threads would hold a padded block
    name = f"streambank-{digest(content)}"
    return dask.array.from_array(RaggedReader(array), chunks, name=name, fancy=False, meta=meta, **one_at_a_time)


@dataclass(frozen=True)
class _LazyTable:
    """A variable of the table that is read late. An append rewrites it, with the old values in its first corner."""

    array: StoredArray
    batches: list[str]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        try:
            return self.array[key]
        except DamagedStoreError:
            store = Store(self.array.files.url)
            earlier, later = store.plan.batches[: len(self.batches)], store.plan.batches[len(self.batches) :]
            if earlier != self.batches or not later:
                raise
        corner = tuple(np.arange(size)[each] for each, size in zip(key, self.shape))
        return store.steadily(lambda: store.table_array(self.array.name)[corner])


def stored_arrays(store: Store) -> dict[str, StoredArray]:
    finished = store.finished
    shards: dict[str, dict[str, Receipt]] = {name: {} for name in store.plan.arrays}
    for key, receipt in store.receipts().items():
        shards[array_name(key)][key] = receipt
    return {
        name: StoredArray(store.files, name, spec, store.plan.table[name], from_copy=not finished)
        if name in store.plan.table
        else StoredArray(store.files, name, spec, shards[name], holes=not finished, salt=store.plan.salt)
        for name, spec in store.plan.arrays.items()
    }


def open_store(path: Location, *, tokens: bool = False, partial: bool = False) -> xr.Dataset:
    """Open a store or a result. Labels are loaded; activations are read, and checked, only when used.

    `tokens=True` opens the packed group, which holds every token. An unfinished store is refused, unless
    `partial=True` asks for its finished trials.
    """
    store = Store(path)
    return store.steadily(lambda: dataset_of(store, tokens=tokens, partial=partial))


def dataset_of(store: Store, *, tokens: bool = False, partial: bool = False) -> xr.Dataset:
    """The dataset of the plan that `store` has read."""
    plan, whole = store.plan, store.whole
    unfinished = [] if whole else sorted(set(range(len(plan.jobs))) - store.committed())
    if not whole and not partial:
        raise StreambankError(
            f"{store.url} is unfinished: {len(plan.jobs) - len(unfinished)} of {len(plan.jobs)} jobs are done. "
            "Run the same call again to finish it, or pass partial=True for the finished trials."
        )
    if tokens:
        require_tokens(store)
    if short := short_labels(plan):
        raise DamagedStoreError(
            f"The label {short[0]!r} of {store.url} lacks some trials. Run: streambank verify --repair {store.url}"
        )
    attrs = store.attrs
    variables: dict[bool, dict[str, xr.Variable]] = {True: {}, False: {}}
    arrays = stored_arrays(store)
    for name, array in arrays.items():
        if name.startswith("tokens/") == tokens:
            variable = xr.Variable(array.spec.dims, _values(name, arrays, plan, store.url), array_attrs(name, attrs))
            variable = variable[0] if variable.dims == ("scalar",) else variable
            variable.encoding = {"source": store.url}
            variables[name in plan.coords][name.removeprefix("tokens/")] = variable
    dataset = xr.Dataset(variables[False], variables[True], attrs)
    dataset.encoding["source"] = store.url
    lost = [np.arange(*plan.jobs[job]["trials"]) for job in unfinished if "trials" in plan.jobs[job]]
    if lost and tokens:
        return dataset.isel(packed=~np.isin(dataset.packed_trial.values, np.concatenate(lost)))
    if lost:
        return dataset.isel(trial=~np.isin(np.arange(dataset.sizes["trial"]), np.concatenate(lost)))
    return dataset


def _values(name: str, arrays: Mapping[str, StoredArray], plan: Plan, url: str) -> Any:
    """What jobs write is lazy. The table is loaded, except what is as long as the tokens or the grid."""
    array = arrays[name]
    content = [name, array.shape, array.receipts, url]
    if name not in plan.table:
        return lazy(array, dask_chunks(array.spec), content)
    if name == "token_id":
        return lazy_token_ids(_LazyTable(array, plan.batches), dask_chunks(array.spec), content, arrays["n_tokens"][:])
    if name in _PACKED_TABLE:
        return lazy(_LazyTable(array, plan.batches), dask_chunks(array.spec), content)
    is_by_cell = name not in plan.coords and array.ndim > 1 and array.spec.dims[0] == "trial"
    if is_by_cell and math.prod(array.shape) > DERIVED_VALUES:
        return on_demand(array)
    values = array[:]
    if array.spec.dims == ["layer"] and values.dtype == object:
        return np.array([int(each) if each.isdecimal() else each for each in values], object)
    return values


open = open_store  # its public name


def require_tokens(store: Store) -> None:
    if "tokens/embed" not in store.plan.arrays:
        raise StreambankError(f"{store.url} does not hold every token. Extract with all_tokens=True.")


def source_of(dataset: xr.Dataset) -> str | None:
    """The store that a dataset, or its first part, was opened from. Its values may have been changed since."""
    encodings: list[Mapping[str, Any]] = [dataset.token_id.encoding] if "token_id" in dataset else []
    return next((each["source"] for each in [*encodings, dataset.encoding] if "source" in each), None)
