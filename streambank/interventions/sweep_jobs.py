"""Cutting a sweep into jobs by their estimated cost, which is counted in tokens through the whole model."""

import numpy as np

from streambank.interventions.edits import Planned
from streambank.store.geometry import evenly_shared
from streambank.workers.executors.scheduler import Deferred, Job
from streambank.workers.jobs.edits import Trial
from streambank.workers.jobs.generate import Decoding
from streambank.workers.jobs.sweep import SweepJob

JOB_TOKENS = (4096, 400_000)
JOB_VALUES = 1 << 24
UNEMBEDDING = 0.25  # about its cost, in tokens


class SweepJobs:
    def __init__(
        self, planned: Planned, prompts: list[np.ndarray], choices: np.ndarray, depth: int, decoding: Decoding | None
    ) -> None:
        self.planned, self.prompts, self.choices, self.decoding = planned, prompts, choices, decoding
        self.lengths = np.array([len(prompt) for prompt in prompts])
        variants = len(planned.coords.get("strength", [0]))
        # A knockout recomputes its first layer; the other edits start after theirs.
        shares = [(depth - min(group) - (planned.positions is not None)) / depth for group in planned.layers.groups]
        reached = (self.lengths[:, None] - planned.first) * (sum(shares) * variants + max(shares))
        each_run = UNEMBEDDING + (decoding.max_new_tokens - 1 if decoding else 0)
        self.costs = planned.present * (reached + (len(shares) * variants + 1) * each_run)  # (trial, position)
        self.cost = int(self.costs.sum() + self.lengths.sum())
        self.passes = int(planned.present.sum()) * len(shares) * variants

    def block(self, values_per_trial: int) -> dict[str, int]:
        """Blocks of trials that give many jobs of a useful size. Positions are split only if one trial is too much."""
        count, positions = self.costs.shape
        per_job, per_trial = float(np.clip(self.cost / 32, *JOB_TOKENS)), self.cost / count
        trials = -(-count // evenly_shared(self.cost / per_job))
        block = {"trial": max(1, min(trials, JOB_VALUES // values_per_trial))}
        if self.planned.positions is not None:  # each part repeats the clean pass, so parts stay large beside it
            parts = max(1, int(per_trial / max(per_job, 30 * self.lengths.mean())), values_per_trial // JOB_VALUES)
            block["position"] = -(-positions // parts)
        return block

    def at(self, region: dict[str, slice]) -> Job:
        part, cells = region["trial"], region.get("position", slice(0, 1))
        return Job(Deferred(lambda: self._job(part, cells)), self.costs[part, cells].sum() + self.lengths[part].sum())

    def _job(self, part: slice, cells: slice) -> SweepJob:
        planned, trials = self.planned, []
        for i in range(part.start, part.stop):
            sites = [planned.sites(i, p) if planned.present[i, p] else None for p in range(cells.start, cells.stop)]
            trials.append(Trial(self.prompts[i], self.choices[i], sites, planned.marks(i)))
        return SweepJob(trials, planned.layers.groups, planned.for_job(part, cells), self.decoding)
