"""The runs of some trials on one engine: those without edits, those under the fixed edits, and passes of them."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.prefixes import Prefixes
from streambank.workers.engine.runner import Engine, Runner
from streambank.workers.engine.runs import NO_TOKENS, Capture, Edit, Run
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.model.sites import Site


def sources_of(trial: Trial, fixed: Sequence[Placed], swept: Placed | None = None) -> dict[bytes, np.ndarray]:
    """The prompts that must be run without edits for a trial, by the bytes of their tokens."""
    placed = [*fixed, *([swept] if swept else [])]
    prompts = [prompt for each in placed for prompt in each.intervention.sources(trial)]
    if any(each.intervention.borrows_clean for each in fixed):
        prompts.append(trial.tokens)
    return {prompt.tobytes(): prompt for prompt in prompts}


def borrowed_sites(placed: Sequence[Placed], trials: Sequence[Trial]) -> set[Site]:
    """Where these interventions take values from other runs."""
    borrowing = [
        each for each in placed if each.intervention.borrows_clean or any(map(each.intervention.sources, trials))
    ]
    return {site for each in borrowing for site in (*each.sites, *each.intervention.lent_sites())}


class Batch:
    def __init__(self, runner: Runner, engine: Engine, sites: Collection[Site]) -> None:
        """`sites` are where the runs that others build on, or borrow from, keep their stream."""
        self.budget, self.engine, self.sites, self.last = runner.budget, engine, sites, Site(len(runner.blocks) - 1)
        self.unedited: dict[bytes, Run] = {}
        self.prefixes = Prefixes()

    def run_sources(self, prompts: Collection[np.ndarray]) -> None:
        runs = [Run(prompt, family=-1 - i) for i, prompt in enumerate(prompts)]
        self.unedited, self.prefixes = {run.tokens.tobytes(): run for run in runs}, Prefixes()
        if runs:
            self.share_prefixes(runs)
            self.run(runs, [self._lendable(runs)], keep=True, sites=self.sites)

    def _lendable(self, runs: Sequence[Run]) -> Capture:
        """The last block computes only what is captured, and any of these runs' tokens may be borrowed."""
        is_kept = self.last in self.sites
        return Capture([self.last], [np.arange(run.start, len(run.tokens)) if is_kept else NO_TOKENS for run in runs])

    def clean_run(self, trial: Trial, fixed: Sequence[Placed], swept: Placed | None = None) -> Run:
        """A trial under the fixed edits."""
        own = self.unedited.get(trial.tokens.tobytes())
        edits: list[Edit] = []
        for each in fixed:
            cell = each.cell(trial, each.positions[0], own, self.unedited)
            edits += [*each.intervention.corruption(cell), *each.intervention.edits(cell)]
        placed = [*fixed, *([swept] if swept else [])]
        is_followed = any(each.intervention.follows_unedited and each.during_generation for each in placed)
        return Run(trial.tokens, tuple(edits), family=trial.number, unedited=own if is_followed else None)

    def share_prefixes(self, runs: Sequence[Run]) -> None:
        """Let each of these new runs build on an earlier one. They must then be run in order, and kept."""
        if self.engine.reuses_bases:
            for run in runs:
                self.prefixes.add(run)

    def run(
        self, runs: Sequence[Run], captures: Sequence[Capture], keep: bool, sites: Collection[Site] = ()
    ) -> list[Tensor]:
        """`engine.run`, in passes that fit the budget."""
        if twins := [run.unedited for run in runs if run.unedited and run.generated]:
            self.run(twins, [self._lendable(twins)], keep=True, sites=self.sites)
        parts = [
            self.engine.run(runs[part], [capture.of_runs(part) for capture in captures], keep, sites)
            for part in self.budget.passes(runs)
        ]
        return parts[0] if len(parts) == 1 else [torch.cat(each, 1) for each in zip(*parts)]
