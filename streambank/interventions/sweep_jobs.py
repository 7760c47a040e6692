"""Cutting a sweep into jobs by their estimated cost, which is counted in tokens through the whole model."""

import math
from dataclasses import replace

import numpy as np

from streambank.interventions.grid import Grid
from streambank.interventions.plans import Work
from streambank.store.geometry import evenly_shared, least_job_tokens
from streambank.workers.executors.scheduler import Job

JOBS = 32  # aimed at, so that eight workers stay evenly busy
JOB_TOKENS = (4096, 400_000)  # enough to fill a few passes; few enough that a lost job costs minutes
JOB_VALUES = 1 << 24  # of one job's results: 64 MiB
CLEAN_PASSES = 30  # that a part of a trial must cost, since each part repeats the clean pass
GRADIENT_PASS = 3  # plain ones: forward, and backward for two choices
UNEMBEDDING = 0.25  # about its cost, in tokens


class SweepJobs:
    def __init__(self, work: Work, grid: Grid, depth: int, values_per_trial: int) -> None:
        assert work.swept is not None
        self.work, self.grid, self.depth, self.values_per_trial = work, grid, depth, values_per_trial
        lengths, present = np.array(list(map(len, work.prompts))), work.swept.present
        shares = np.array([(depth - min(group).next_block) / depth for group in grid.layers.groups])
        shape, chosen = work.swept.shape, work.swept.chosen
        runs = np.full(shape[:2], math.prod(shape[2:])) if chosen is None else chosen.reshape(*shape[:2], -1).sum(2)
        if work.gradient_steps is None:
            has_null = runs.any(0)
            reached = (lengths[:, None] - grid.positions.first()) * (shares @ runs + shares.max() * has_null)
            each_run = UNEMBEDDING + np.maximum(work.later_tokens() - bool(work.decoding), 0)[:, None]
            costs = reached + (runs.sum(0) + has_null) * each_run
        else:
            passes = 1 + work.gradient_steps * len(shares) * math.prod(work.swept.variants)
            costs = GRADIENT_PASS * passes * lengths[:, None] / shape[1]
        self.costs = (present * costs)[work.rows]  # (trial, position)
        self.own, self.spared = work.own_tokens()
        self.cost = int(self.costs.sum() + self.own.sum())
        self.passes = int(present[work.rows].sum(0) @ runs.sum(0))

    def of_cells(self, chosen: np.ndarray) -> "SweepJobs":
        """The jobs that run these cells exactly."""
        assert self.work.swept is not None
        swept = replace(self.work.swept, chosen=chosen.reshape(self.work.swept.shape))
        return SweepJobs(
            replace(self.work, swept=swept, gradient_steps=None), self.grid, self.depth, self.values_per_trial
        )

    @property
    def block(self) -> dict[str, int]:
        """Blocks of trials that give many jobs of a useful size. Positions are split only if one trial is too much."""
        (count, positions), values_per_trial = self.costs.shape, self.values_per_trial
        per_job = float(np.clip(self.cost / JOBS, least_job_tokens(JOB_TOKENS[0], self.spared), JOB_TOKENS[1]))
        per_trial = self.cost / count
        trials = -(-count // evenly_shared(self.cost / per_job))
        block = {"trial": max(1, min(trials, JOB_VALUES // values_per_trial))}
        if self.grid.positions.is_dimension:
            by_cost = int(per_trial / max(per_job, CLEAN_PASSES * (self.own + self.spared).mean()))
            by_cost *= self.work.gradient_steps is None  # one backward pass serves all positions
            block["position"] = -(-positions // max(1, by_cost, values_per_trial // JOB_VALUES))
        return block

    def at(self, region: dict[str, slice]) -> Job:
        part, cells = region["trial"], region.get("position", slice(None))
        return self.work.job(region, self.costs[part, cells].sum() + self.own[part].sum())
