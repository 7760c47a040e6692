"""The sweep job: one clean pass per batch of trials, then every cell on top of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.workers.engine.runs import Run
from streambank.workers.jobs.edits import Cell, Trial, WorkerEdit
from streambank.workers.jobs.generate import Decoding

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Engine, Runner
    from streambank.workers.model.modules import Scores

_Planned = tuple[str, tuple[int, ...], Run]  # a variable's prefix, an index into it, and the run that fills it


@dataclass(frozen=True)
class SweepJob:
    """Gives blocks with the axes (trial, layer, position, variant), or those of them that the variable has."""

    trials: Sequence[Trial]
    layers: Sequence[Sequence[int]]
    edit: WorkerEdit
    decoding: Decoding | None

    def __call__(self, runner: "Runner") -> dict[str, np.ndarray]:
        sweep = _Sweep(self, runner)
        sizes = [len(trial.tokens) for trial in self.trials]
        # Half of the bank is left for corrupt runs and generation.
        for _ in runner.batches(sizes, lambda: runner.bank_tokens(len(sweep.resid)) // 2, sweep.batch):
            pass
        return sweep.found


class _Sweep:
    def __init__(self, job: SweepJob, runner: "Runner") -> None:
        self.job, self.runner, self.edit = job, runner, job.edit.loaded(runner)
        self.resid = {layer for layers in job.layers for layer in self.edit.joins(layers)}
        self.choices = np.stack([trial.choices for trial in job.trials])
        n, positions = len(job.trials), len(job.trials[0].sites)
        grid = (n, len(job.layers), positions, self.edit.variants)
        self.shapes = {"": grid, "null_": (n, positions), "clean_": (n,), "corrupt_": (n,)}
        self.found: dict[str, np.ndarray] = {}

    def batch(self, part: slice) -> None:
        trials, numbers = self.job.trials[part], range(part.start, part.stop)
        prompts = [trial.tokens for trial in trials]
        steps = self.job.decoding.max_new_tokens if self.job.decoding else 0
        engine = self.runner.engine(max(map(len, prompts)) + steps, sum(map(len, prompts)))
        clean, scores = self.runner.prefill(engine, prompts, self.choices[part], self.resid)
        self._record(engine, [("clean_", (i,), run) for i, run in zip(numbers, clean)], scores)
        corrupt = {
            i: run
            for i, trial, base in zip(numbers, trials, clean)
            if any(trial.sites) and (run := self.edit.corrupt(trial, base))
        }
        if corrupt:
            scores = self.runner.scores(engine, list(corrupt.values()), self.choices[list(corrupt)], True, self.resid)
            self._record(engine, [("corrupt_", (i,), run) for i, run in corrupt.items()], scores)
        pending: list[_Planned] = []
        size = 0
        for planned in self._cells(engine, dict(zip(numbers, clean)), corrupt):
            if pending and size + planned[2].size + steps > 2 * self.runner.budget:
                self._run(engine, pending)
                pending, size = [], 0
            pending.append(planned)
            size += planned[2].size + steps
        if pending:
            self._run(engine, pending)

    def _cells(self, engine: "Engine", clean: dict[int, Run], corrupt: dict[int, Run]) -> Iterator[_Planned]:
        """Long runs come layer by layer, so that a pass is full throughout; short ones by trial, to share keys."""
        layers = list(enumerate(self.job.layers))
        lowest = min(layers, key=lambda each: min(each[1]))[0]
        long: list[tuple[int, int]] = []
        short: list[tuple[int, int]] = []
        for i in clean:
            for p, site in enumerate(self.job.trials[i].sites):
                if site is not None:
                    (long if len(clean[i].tokens) - site[0][0] > 16 else short).append((i, p))
        order = [(*each, layer) for layer in layers for each in long] + [
            (*each, layer) for each in short for layer in layers
        ]
        for i, p, (row, group) in order:
            cell = Cell(self.job.trials[i], i, clean[i], corrupt.get(i, clean[i]), group, p)
            if row == lowest:
                yield "null_", (i, p), self.edit.null(cell, self.runner.spec.hidden)
            for variant, run in enumerate(self.edit.runs(cell, engine)):
                yield "", (i, row, p, variant), run

    def _run(self, engine: "Engine", planned: list[_Planned]) -> None:
        mark = engine.used
        choices = self.choices[[index[0] for _, index, _ in planned]]
        scores = self.runner.scores(engine, [run for *_, run in planned], choices, keep=self.job.decoding is not None)
        self._record(engine, planned, scores)
        engine.used = mark

    def _record(self, engine: "Engine", planned: list[_Planned], scores: "Scores") -> None:
        values = {"logits": scores.logits, "top_token": scores.top_token, "choice_prob": scores.choice_prob}
        if self.job.decoding:
            mark, runs = engine.used, [run for *_, run in planned]
            held = [run.writes if self.edit.holds else () for run in runs]
            values["generated"] = self.job.decoding(self.runner, engine, runs, scores, held)[0]
            engine.used = mark
        for prefix in {prefix for prefix, _, _ in planned}:
            rows = [row for row, each in enumerate(planned) if each[0] == prefix]
            index = tuple(zip(*(planned[row][1] for row in rows)))
            for name, found in values.items():
                if prefix + name not in self.found:
                    fill = np.nan if found.dtype.kind == "f" else -1
                    self.found[prefix + name] = np.full(self.shapes[prefix] + found.shape[1:], fill, found.dtype)
                self.found[prefix + name][index] = found[rows]
