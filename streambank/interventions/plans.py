"""What sweeps and generation have in common: the work that their jobs are given, and the result that records it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from streambank.inputs.prompts import require_fits
from streambank.interventions.edits.base import Planned
from streambank.interventions.readouts.choices import Choices
from streambank.interventions.scope import Scope, trial_keys
from streambank.models import model_settings
from streambank.workers.engine.prefixes import shared_with_previous
from streambank.workers.engine.runs import Run
from streambank.workers.executors.scheduler import Deferred, Job
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.jobs.decoding import Decoding
from streambank.workers.jobs.readouts import PreparedReadout
from streambank.workers.jobs.results import Results
from streambank.workers.jobs.sweep import SweepJob

Variables = dict[str, tuple[Sequence[str], str]]  # dimensions and dtype, by name


@dataclass(frozen=True)
class Work:
    """All that the jobs of a call are built from. A stored result records its hash, so no option can be left out."""

    prompts: list[np.ndarray]
    rows: np.ndarray  # for each trial of the result, its row here; samples repeat one
    keys: list[tuple[int, int]]  # for each trial of the result
    readouts: Sequence[PreparedReadout]
    decoding: Decoding | None
    fixed: Sequence[Placed]
    swept: Placed | None
    gradient_steps: int | None = None  # if the cells are to be estimated

    @classmethod
    def of(
        cls,
        scope: Scope,
        samples: int,
        readouts: Sequence[PreparedReadout | None],
        decoding: Decoding | None,
        fixed: Sequence[Planned],
        swept: Planned | None = None,
    ) -> "Work":
        rows = np.repeat(np.arange(len(scope.prompts)), samples)
        keys, given = trial_keys(scope.trials.prompt_id.values[rows]), [each for each in readouts if each]
        work = cls(
            scope.prompts, rows, keys, given, decoding, [each.placed for each in fixed], swept.placed if swept else None
        )
        later = work.later_tokens()
        longest = int((scope.layout.lengths + later).argmax())
        require_fits(longest, scope.prompts[longest], scope.spec, int(later[longest]))
        return work

    def later_tokens(self) -> np.ndarray:
        """For each row, the most tokens that follow its prompt."""
        steps = np.full(len(self.prompts), self.decoding.max_new_tokens if self.decoding else 0)
        return np.max([steps, *(each.fed_tokens() for each in self.readouts if isinstance(each, Choices))], 0)

    def own_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """For each trial, the tokens of its prompt that it computes, and those that the trial before it spares it."""
        runs = [Run(self.prompts[row]) for row in self.rows]
        spared = shared_with_previous(runs)
        return np.array([run.size for run in runs]) - spared, spared

    def job(self, region: Mapping[str, slice], cost: float) -> Job:
        return Job(Deferred(lambda: self._job(region["trial"], region.get("position", slice(None)))), cost)

    def _job(self, part: slice, positions: slice) -> SweepJob:
        rows = self.rows[part]
        trials = [Trial(i, self.prompts[row], key) for i, (row, key) in enumerate(zip(rows, self.keys[part]))]
        readouts, fixed = (
            [each.for_trials(rows) for each in self.readouts],
            [each.for_trials(rows) for each in self.fixed],
        )
        swept = self.swept and self.swept.for_positions(positions).for_trials(rows)
        return SweepJob(trials, readouts, self.decoding, fixed, swept, self.gradient_steps)


def choice_variables(choices: Choices | None) -> Variables:
    """By the dimensions that they have besides those of their pass."""
    return {"logits": (["choice"], "float32"), "choice_prob": ([], "float32")} if choices else {}


def shared_attrs(scope: Scope, fixed: Sequence[Planned], choices: Choices | None) -> dict[str, object]:
    return {
        "edits": [each.record() for each in fixed],
        **({"scored": choices.scored} if choices else {}),
        **scope.attrs,
    }


def results_of(
    kind: str,
    scope: Scope,
    settings: Mapping[str, object],
    table: xr.Dataset,
    variables: Variables,
    block: Mapping[str, int],
    work: Work,
    planned: Sequence[Planned],
) -> Results:
    """`settings` are those of this kind of call that a refusal to resume can name."""
    named = {name: table.attrs[name] for name in ("edits", "scored") if name in table.attrs}
    reads = [store for each in planned for store in each.about.reads]
    every = model_settings(scope.spec) | named | dict(settings)
    return Results(kind, every, table, variables, block, reads, work, _rests_on_null_edit)


def _rests_on_null_edit(name: str) -> bool:
    """In a result that doesn't record its work, that edit added zero, and so showed no rounding noise.

    `null_top_token` stays, since it tells which trials count.
    """
    return name.endswith("_floor") or (name.startswith("null_") and name != "null_top_token")
