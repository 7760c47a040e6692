"""Cutting a sweep into jobs by their estimated cost, which is counted in tokens through the whole model."""

import math

import numpy as np

from streambank.interventions.edits.base import Planned
from streambank.interventions.plans import Work
from streambank.store.geometry import evenly_shared
from streambank.workers.executors.scheduler import Job

JOBS = 32  # aimed at, so that eight workers stay evenly busy
JOB_TOKENS = (4096, 400_000)  # enough to fill a few passes; few enough that a lost job costs minutes
JOB_VALUES = 1 << 24  # of one job's results: 64 MiB
CLEAN_PASSES = 30  # that a part of a trial must cost, since each part repeats the clean pass
UNEMBEDDING = 0.25  # about its cost, in tokens


class SweepJobs:
    def __init__(self, work: Work, swept: Planned, depth: int) -> None:
        self.work, self.grid = work, swept.grid
        lengths, present = np.array(list(map(len, work.prompts))), swept.placed.present
        shares = np.array([(depth - min(group).next_block) / depth for group in swept.grid.layers.groups])
        shape, chosen = swept.placed.shape, swept.placed.chosen
        runs = np.full(shape[:2], math.prod(shape[2:])) if chosen is None else chosen.reshape(*shape[:2], -1).sum(2)
        has_null = runs.any(0)
        reached = (lengths[:, None] - swept.grid.positions.first()) * (shares @ runs + shares.max() * has_null)
        each_run = UNEMBEDDING + np.maximum(work.later_tokens() - bool(work.decoding), 0)[:, None]
        self.costs = (present * (reached + (runs.sum(0) + has_null) * each_run))[work.rows]  # (trial, position)
        self.lengths = lengths[work.rows]
        self.cost = int(self.costs.sum() + self.lengths.sum())
        self.passes = int(present[work.rows].sum(0) @ runs.sum(0))

    def block(self, values_per_trial: int) -> dict[str, int]:
        """Blocks of trials that give many jobs of a useful size. Positions are split only if one trial is too much."""
        count, positions = self.costs.shape
        per_job, per_trial = float(np.clip(self.cost / JOBS, *JOB_TOKENS)), self.cost / count
        trials = -(-count // evenly_shared(self.cost / per_job))
        block = {"trial": max(1, min(trials, JOB_VALUES // values_per_trial))}
        if self.grid.positions.is_dimension:
            by_cost = int(per_trial / max(per_job, CLEAN_PASSES * self.lengths.mean()))
            block["position"] = -(-positions // max(1, by_cost, values_per_trial // JOB_VALUES))
        return block

    def at(self, region: dict[str, slice]) -> Job:
        part, cells = region["trial"], region.get("position", slice(None))
        return self.work.job(region, self.costs[part, cells].sum() + self.lengths[part].sum())
