"""Jobs whose small results form one dataset, in memory or in a store that can be resumed."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import xarray as xr

from streambank.errors import StreambankError
from streambank.store.damage import jobs_to_do
from streambank.store.datasets import open_store, stored_arrays
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.store.on_demand import on_demand
from streambank.store.plan import WORK, Plan
from streambank.store.shards import ArraySpec, fill_value
from streambank.store.store import Blocks, ShardWriter, Store
from streambank.store.tables import Derive, with_derived
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.model.spec import ModelSpec

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Runner

_PATHS = ("model", "tokenizer")  # attributes that may change: a model can move, and is known by its revision
Corner = dict[str, int]  # where a job's block starts along each dimension that is split
Summary = Callable[[xr.Dataset], xr.Dataset]


@dataclass(frozen=True)
class Results:
    """A dataset to be filled. A variable that lacks a split dimension comes from the first job along it."""

    kind: str
    settings: dict[str, Any]  # by name, so that a refusal to resume can say what differs
    table: xr.Dataset  # the coordinates, and whatever else is known beforehand
    variables: Mapping[str, tuple[Sequence[str], str]]  # dimensions and dtype
    block: Mapping[str, int]  # a job's extent along each split dimension
    reads: Sequence[ShardWriter] = field(default=())
    work: Any = None  # all that the jobs are built from; with the table, it decides whether a store may be resumed
    is_outdated: Callable[[str], bool] | None = None  # for variables that can't be had if the work is not recorded
    derived: Mapping[str, Derive] = field(default_factory=dict)  # by the variable that they are worked out from

    def _arrays(self) -> dict[str, ArraySpec]:
        arrays = {}
        for name, (dims, dtype) in self.variables.items():
            shape = [self.table.sizes[dim] for dim in dims]
            shard = [max(1, min(self.block.get(dim, size), size)) for dim, size in zip(dims, shape)]
            arrays[name] = ArraySpec(dims, shape, dtype, shard, shard)
        return arrays

    def corners(self) -> list[Corner]:
        corners: list[Corner] = [{}]
        for dim, step in self.block.items():
            corners = [{**corner, dim: start} for corner in corners for start in range(0, self.table.sizes[dim], step)]
        return corners

    def compute(
        self,
        job_at: Callable[[dict[str, slice]], Job],
        placement: Placement,
        out: Location | None,
        unit: str,
        *,
        model: ModelSpec | None = None,
        summary: Summary = lambda _: xr.Dataset(),
    ) -> xr.Dataset:
        """Run `job_at(region)` for each block not yet stored, and add the variables of `summary(result)`."""
        store = None if out is None else Store.find(out)
        if store:
            store.plan.require_same(store.url, self.kind, self._settings(store.plan.settings.get("blocks")))
            if store.plan.settings["blocks"] != self.block:  # how the work is cut up changes no result
                resumed = replace(self, block=store.plan.settings["blocks"])
                return resumed.compute(job_at, placement, out, unit, model=model, summary=summary)
        arrays, corners, sizes = self._arrays(), self.corners(), self.table.sizes
        regions = [{dim: slice(at, min(at + self.block[dim], sizes[dim])) for dim, at in c.items()} for c in corners]
        size = sum(math.prod(spec.shape) * spec.numpy_dtype.itemsize for spec in arrays.values())
        if out is None and size > psutil.virtual_memory().available / 2:
            raise StreambankError(
                f"The result would take {size / 1e9:.1f} GB of memory. Pass out= to store it as it is made."
            )
        if out is not None and store is None:
            store = self._create(out, arrays, regions)
        numbers = list(range(len(corners))) if store is None else jobs_to_do(store)
        writer = ShardWriter(store.files, store.plan.salt, arrays) if store else None
        jobs = [job_at(regions[i]) for i in numbers]
        jobs = [replace(job, run=_Blocks(job.run, i, corners[i], arrays, writer)) for i, job in zip(numbers, jobs)]
        filled = {} if store else {name: spec.blank(spec.shape) for name, spec in arrays.items()}

        makers: dict[str, set[str]] = defaultdict(set)

        def collect(_: int, found: tuple[Blocks, Mapping[str, str]]) -> None:
            blocks, made_by = found
            for name, value in made_by.items():
                makers[name].update(value.split(", "))
            for name, (shard, values) in blocks.items():
                filled[name][arrays[name].region(shard)] = values

        placement.run(jobs, self.kind, unit, collect, model=model, stores=[*self.reads, *([writer] if writer else [])])
        if store is None:
            result = self.table.assign({name: (arrays[name].dims, values) for name, values in filled.items()})
            result = result.assign_attrs({name: ", ".join(sorted(values)) for name, values in makers.items()})
            return self._summarised(result, summary)
        return self._finished(store, summary)

    def keep(self, compute: Callable[[], xr.Dataset], out: Location | None, summary: Summary) -> xr.Dataset:
        """For variables that the driver works out all at once. A finished store spares the call of `compute`."""
        if out is None:
            found = compute()
            return _joined(found[list(self.variables)], summary(found))
        whole, store = replace(self, block={}), Store.find(out)
        if store:
            store.plan.require_same(store.url, self.kind, whole._settings({}))
        store = store or whole._create(out, whole._arrays(), [{}])
        if jobs_to_do(store):
            found, writer = compute(), ShardWriter(store.files, store.plan.salt, whole._arrays())
            writer.note_maker(found.attrs["engine"], found.attrs["device"])
            _Blocks(lambda: {name: found[name].values for name in self.variables}, 0, {}, whole._arrays(), writer)()
        return self._finished(store, summary)

    def _finished(self, store: Store, summary: Summary) -> xr.Dataset:
        arrays = self._arrays()
        if store.generation == 0:  # the summary goes in before the store is first marked finished
            self._store_summary(store, summary)
        store.finish()
        result = open_store(store.url)
        if WORK in store.plan.settings:
            return result
        # Its names were never compared with this call's, and its stored summary follows other rules.
        result = result[list(arrays)].assign_coords(self.table.coords).assign(self.table.data_vars)
        result = self._without_outdated(result.assign_attrs(self.table.attrs))
        return self._without_outdated(self._summarised(result, summary))

    def _without_outdated(self, result: xr.Dataset) -> xr.Dataset:
        outdated = [name for name in map(str, result.data_vars) if self.is_outdated and self.is_outdated(name)]
        return result.assign({name: xr.full_like(result[name], fill_value(result[name].dtype)) for name in outdated})

    def _summarised(self, result: xr.Dataset, summary: Summary) -> xr.Dataset:
        for source, derive in self.derived.items():
            dims = result[source].dims[:-1]
            result = result.assign({name: (dims, values) for name, values in derive(result[source].values).items()})
        return _joined(result, summary(result))

    def _store_summary(self, store: Store, summary: Summary) -> None:
        """The derived variables are as large as the grid, so they are stored first, and the summary reads them back."""
        plan, result = store.plan, open_store(store.url, partial=True)
        sources = stored_arrays(store) if self.derived else {}
        for source, derive in self.derived.items():
            plan = with_derived(store.files, plan, sources[source], derive)
        derived = [store.table_array(name, plan) for name in plan.table if name not in store.plan.table]
        extra = summary(result.assign({each.name: (each.spec.dims, on_demand(each)) for each in derived}))
        store.revise(plan, extra.drop_vars([name for name in extra.coords if name in plan.arrays]))

    def _settings(self, block: Mapping[str, int] | None) -> dict[str, Any]:
        attrs = {name: value for name, value in self.table.attrs.items() if name not in _PATHS}
        return {**self.settings, "blocks": block, WORK: fingerprint([self.table, attrs, self.work])}

    def _create(self, out: Location, arrays: dict[str, ArraySpec], regions: list[dict[str, slice]]) -> Store:
        settings = self._settings(dict(self.block))
        jobs = [{"trials": [r["trial"].start, r["trial"].stop]} if "trial" in r else {} for r in regions]
        return Store.create(out, Plan(self.kind, settings, dict(self.table.attrs), arrays, jobs), self.table)


def _joined(result: xr.Dataset, summary: xr.Dataset) -> xr.Dataset:
    """As bare variables: xarray would otherwise align and compare the coordinates of each one."""
    variables = {name: summary.variables[name] for name in summary.data_vars}
    coords = {name: summary.variables[name] for name in summary.coords if name not in result.coords}
    return (result.assign_coords(coords) if coords else result).assign(variables)


@dataclass(frozen=True)
class _Blocks:
    """Runs a job, and gives or commits its share of each variable. What it leaves out is the fill value."""

    run: Callable[..., Mapping[str, np.ndarray]]
    number: int
    corner: Corner
    arrays: Mapping[str, ArraySpec]
    writer: ShardWriter | None

    def __call__(self, *runner: "Runner") -> tuple[Blocks, Mapping[str, str]]:
        found, blocks = self.run(*runner), {}
        for name, spec in self.arrays.items():
            if not any(at for dim, at in self.corner.items() if dim not in spec.dims):
                shard = tuple(self.corner.get(dim, 0) // size for dim, size in zip(spec.dims, spec.shards))
                shape = [part.stop - part.start for part in spec.region(shard)]
                blocks[name] = (
                    shard,
                    np.reshape(found[name], shape).astype(spec.dtype) if name in found else spec.blank(shape),
                )
        made_by = runner[0].made_by if runner else {}
        if self.writer is None:
            return blocks, made_by
        if made_by:
            self.writer.note_maker(**made_by)
        self.writer.commit_blocks(self.number, blocks)
        return {}, {}
