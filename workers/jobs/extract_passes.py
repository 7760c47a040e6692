"""The passes of an extraction job: its trials in order, each built on an earlier one that it begins like."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.prefixes import Prefixes, shared_with_previous
from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import NO_TOKENS, Run, shared_tokens
from streambank.workers.jobs.batch import Batch, borrowed_sites, sources_of
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.jobs.extract_sink import Kept

BATCH_BYTES = 2 << 30  # of one batch's activations in float32; a few are held at once
CAPTURED_TIMES = 4  # a pass gives at most this many times the tokens that it may compute, so memory stays level
LEAST_LENT = 12  # tokens; unrelated prompts often have a few first words in common, which is no reason to keep a pass
LEAST_SAVING = 128  # tokens that a pass must spare later ones, to be worth its room in the bank


def to_host(values: Tensor) -> Callable[[], np.ndarray]:
    """A call that gives the values in the model's dtype, and bfloat16 as its bits. Any thread may make it.

    CUDA copies them then, on a stream of their own. Other devices allow only one thread, so they are copied now.
    """
    values = values.view(torch.uint16) if values.dtype == torch.bfloat16 else values
    if not values.is_cuda:
        found = values.cpu().numpy()
        return lambda: found
    ready = torch.cuda.current_stream(values.device).record_event()

    def copy() -> np.ndarray:
        with torch.cuda.stream(stream := torch.cuda.Stream(values.device)):
            stream.wait_event(ready)
            return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values).numpy()

    return copy


class ExtractPasses:
    def __init__(
        self,
        runner: Runner,
        trials: Sequence[Trial],
        index: np.ndarray,
        kept: Sequence[Kept],
        fixed: Sequence[Placed],
        common: int,
    ) -> None:
        """`index` has the (trial, position) tokens. All of the store's trials begin with the same `common` tokens."""
        self.runner, self.index, self.kept, self.fixed = runner, index, kept, fixed
        self.lengths = np.array([len(trial.tokens) for trial in trials])
        self.present, self.every_token = index < self.lengths[:, None], any(each.every_token for each in kept)
        for each in fixed:
            each.intervention.load(runner, each)
        self.sources = [sources_of(trial, fixed) for trial in trials]
        self.longest = max([int(self.lengths.max()), *(len(each) for own in self.sources for each in own.values())])
        self.borrowed = borrowed_sites(fixed, trials)
        self.batch = self._new_batch(0)
        # A user's hook or function may look at the whole prompt, and some models depend on its length.
        if self.batch.engine.reuses_bases and not fixed and not self.every_token:
            self.lengths = np.where(self.present, index + 1, 1).max(1)  # nothing after the last position is needed
        self.trials = [trial._replace(tokens=trial.tokens[:length]) for trial, length in zip(trials, self.lengths)]
        self.shared, self.spared = 0, np.zeros(len(trials), int)
        self.prefix: Run | None = None  # the run of the first `shared` tokens
        self.loans: list[tuple[int, int, int]] = []  # a trial, a later one that begins like it, and the tokens spared
        if self.batch.engine.reuses_bases and not any(self.sources):
            self._plan_sharing(common)
        self.scale: float | None = None  # of the budget for which the bank was made

    def _new_batch(self, capacity: int) -> Batch:
        edited = [site for each in self.fixed for site in each.sites]
        return Batch(self.runner, self.runner.engine(self.longest, capacity, edited), self.borrowed)

    def _plan_sharing(self, common: int) -> None:
        runs = [self.batch.clean_run(trial, self.fixed) for trial in self.trials]
        longest = max(runs, key=lambda run: len(run.tokens))
        self.shared = min(common, shared_tokens(runs) if self.fixed else len(longest.tokens))
        if self.shared:
            self.prefix = Run(longest.tokens[: self.shared], longest.edits)
        latest = list(map(self._latest_start, range(len(runs))))
        self.spared = np.minimum(shared_with_previous(runs), latest)
        prefixes, number = Prefixes(), {run: i for i, run in enumerate(runs)}
        for i, run in enumerate(runs):
            prefixes.add(run, latest[i])
            if run.base and run.start - self.shared >= LEAST_LENT:
                self.loans.append((number[run.base], i, run.start - self.shared))

    def _positions(self, row: int) -> np.ndarray:
        """Those of a trial's positions that lie after the common prefix."""
        return self.index[row][self.present[row] & (self.index[row] >= self.shared)]

    def _latest_start(self, row: int) -> int:
        """The bank keeps no attention patterns, so a trial computes the tokens at which it needs one."""
        needs_patterns = any(each.name == "pattern" for each in self.kept)
        return int(min([self.lengths[row], *(self._positions(row) if needs_patterns else ())]))

    def __iter__(self) -> Iterator[tuple[slice, list[Tensor]]]:
        """Each batch's trials, and the (site, row, width) values of each of `kept`."""
        most = BATCH_BYTES // (4 * len(self.kept[0].sites) * self.runner.spec.hidden) if self.every_token else np.inf
        budget = self.runner.budget
        sizes = np.maximum(self.lengths - np.maximum(self.spared, self.shared), 0)
        sizes += [sum(map(len, own.values())) for own in self.sources]
        # A trial whose values are a large share of what a batch may hold counts as that share of its tokens.
        trial_bytes = 4 * self.index.shape[1] * sum(len(each.sites) * math.prod(each.shape) for each in self.kept)
        tokens = int(min(budget.tokens, most))
        sizes = np.maximum(sizes, tokens * trial_bytes // BATCH_BYTES)
        if self.every_token:
            sizes = np.maximum(sizes, (self.lengths - self.shared) * tokens // min(most, CAPTURED_TIMES * tokens))
        return self.runner.batches(sizes.tolist(), lambda: int(min(budget.tokens, most)), self._forward)

    def _begin(self) -> None:
        """Make a new bank, which fits the budget as it now is and holds only the common prefix."""
        self.bank_sites = [site for each in self.kept if each.name != "pattern" for site in each.sites]
        is_lending = sum(tokens for _, _, tokens in self.loans) >= LEAST_SAVING
        self.capacity = min(self.runner.budget.bank_tokens(self.bank_sites), int(self.lengths.sum())) * is_lending
        self.batch = self._new_batch(self.capacity)
        self.lenders: list[Run] = []
        if self.prefix:
            self._run_prefix(self.prefix)
        self.scale = self.runner.budget.scale

    def _run_prefix(self, prefix: Run) -> None:
        """What the store's trials begin with gets a pass of its own, to be the same to the bit in every job."""
        positions = self.index[self.present]
        for each in self.kept:  # inside a block, all of a long prefix would take too much memory
            each.shared, is_whole = self.shared, each.name == "resid"
            each.prefix_tokens = np.arange(self.shared) if is_whole else np.unique(positions[positions < self.shared])
        values = self.batch.engine.run([prefix], [each.capture([each.prefix_tokens]) for each in self.kept], True)
        for each, own in zip(self.kept, values):
            each.prefix_values = to_host(own)()

    def _forward(self, part: slice) -> tuple[slice, list[Tensor]]:
        if self.scale != self.runner.budget.scale:
            self._begin()
        if not any(self.sources):
            return part, self._values(part)
        with self.batch.engine.forgetting():
            self.batch.run_sources({key: each for own in self.sources[part] for key, each in own.items()}.values())
            return part, self._values(part)

    def _values(self, part: slice) -> list[Tensor]:
        rows = [row for row in range(part.start, part.stop) if self.lengths[row] > self.shared]
        if not rows:  # it all lies in the common prefix
            no_rows = [each.capture([NO_TOKENS]) for each in self.kept]
            return self.batch.engine.run([Run(self.trials[0].tokens[:1])], no_rows)
        runs, lends = self._runs(rows), self._lends(part)
        if lends and self.lenders and not self._fits(runs):
            self._begin()
            runs = self._runs(rows)
        positions, every = list(map(self._positions, rows)), [np.arange(self.shared, len(run.tokens)) for run in runs]
        captures = [each.capture(every if each.every_token else positions) for each in self.kept]
        if not lends or not self._fits(runs):
            return self.batch.engine.run(runs, captures)
        for run in runs:
            run.lent = len(run.tokens)
        self.lenders += runs
        return self.batch.engine.run(runs, captures, True, self.bank_sites)

    def _runs(self, rows: Sequence[int]) -> list[Run]:
        clean = [self.batch.clean_run(self.trials[row], self.fixed) for row in rows]
        runs = [replace(run, base=self.prefix, start=self.shared, family=0) for run in clean]
        if self.batch.engine.reuses_bases:
            prefixes = Prefixes(self.lenders)
            for row, run in zip(rows, runs):
                prefixes.add(run, self._latest_start(row))
        return runs

    def _lends(self, part: slice) -> bool:
        """Whether later passes gain enough from this one."""
        spared: dict[int, int] = {}
        for lender, borrower, tokens in self.loans:
            if part.start <= lender < part.stop <= borrower:
                spared[lender] = max(spared.get(lender, 0), tokens)
        return sum(spared.values()) >= LEAST_SAVING

    def _fits(self, runs: Sequence[Run]) -> bool:
        return self.shared + sum(run.size for run in (*self.lenders, *runs)) <= self.capacity
