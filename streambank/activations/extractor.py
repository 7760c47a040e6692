"""Running a store's extraction jobs, for a first call, an append or a repair."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from streambank.activations.layout import JOB_TABLE
from streambank.inputs.tokenizer import Tokenizer
from streambank.interventions.edits.base import Fixed, Planned, plan_fixed
from streambank.interventions.scope import Scope, trial_keys
from streambank.store.damage import jobs_to_do
from streambank.store.geometry import shard_trials
from streambank.store.plan import Plan
from streambank.store.store import Store
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Deferred, Job
from streambank.workers.jobs.extract import ExtractJob
from streambank.workers.model.spec import ModelSpec

# What edits may read of a store's table.
_TRIAL_TABLE = (
    "trial",
    "prompt_id",
    "token_id",
    "n_tokens",
    "span",
    "span_start",
    "span_stop",
    "position",
    "token_index",
)


@dataclass(frozen=True)
class Extractor:
    spec: ModelSpec
    placement: Placement
    tokenizer: Tokenizer | None = None  # needed only with edits
    edits: Fixed | Iterable[Fixed] | None = None
    allow_other_model: bool = False

    def plan_edits(self, trials: xr.Dataset) -> tuple[list[Planned], Scope]:
        assert self.tokenizer is not None
        scope = Scope(self.spec, self.tokenizer, trials, self.allow_other_model, has_edits=True)
        return plan_fixed(self.edits, scope), scope

    def finish(self, store: Store) -> None:
        """Run the jobs that a store lacks, from its own plan, and finish it. A pending append stays as it is."""
        self.run(store, store.plan, jobs_to_do(store), partial(_planned_trials, store))
        store.finish()

    def run(self, store: Store, plan: Plan, numbers: list[int], trials: Callable[[], xr.Dataset]) -> None:
        """Run these jobs of a plan. `trials` gives all of that plan's, if the edits need them."""
        if not numbers:
            return
        table = {name: store.table_array(name, plan) for name in JOB_TABLE}
        fixed: list[Planned] = []
        keys: list[tuple[int, int]] = []
        if self.edits:
            fixed, scope = self.plan_edits(trials().assign_attrs(store.plan.attrs))
            keys = trial_keys(scope.trials.prompt_id.values)

        def build(number: int) -> ExtractJob:
            job, block = plan.jobs[number], shard_trials(plan.arrays)
            start, stop = job["trials"]
            first = start // block * block  # a job may have to rebuild its first shard's earlier trials
            own = [each.placed.for_trials(np.arange(first, stop)) for each in fixed]
            place = number, range(start, stop), job["packed"], plan.settings["layers"], job["prefix"]
            return ExtractJob(*place, store.writer_of(number), table, own, keys[first:stop], job.get("pads_from"))

        lengths = table["n_tokens"][:]
        costs = [int(lengths[slice(*plan.jobs[number]["trials"])].sum()) for number in numbers]
        jobs = [Job(Deferred(partial(build, number)), cost) for number, cost in zip(numbers, costs)]
        stores = [store.writer, *(read for each in fixed for read in each.about.reads)]
        self.placement.run(jobs, "extract", "tokens", model=self.spec, stores=stores)


def _planned_trials(store: Store) -> xr.Dataset:
    """All the trials of a store, finished or not."""
    names = [name for name in store.plan.table if name in _TRIAL_TABLE]
    return xr.Dataset(coords={name: (store.plan.arrays[name].dims, store.table_array(name)[:]) for name in names})
