"""The passes of a sweep job, in an order and in batches that fit a worker's budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import Capture, Edit, Op, Reached, Run, common_prefix
from streambank.workers.jobs.batch import LEAST_SAVING, Batch, borrowed_sites, sources_of
from streambank.workers.jobs.cells import Cell, Placed, Trial
from streambank.workers.jobs.decoding import Decoding
from streambank.workers.jobs.reader import CLEAN, Entry, Reader
from streambank.workers.jobs.readouts import PreparedReadout, TopToken

SHORT_RUN = 16  # tokens; up to here, sharing a trial's keys saves more than keeping a pass full at every layer
# The null edit's SD, in steps of the dtype. It moves about a quarter of the values by one step, which is enough for all
# later rounding to fall anew, and too little to have an effect of its own.
NUDGE = 0.2


class Passes:
    def __init__(
        self,
        runner: Runner,
        trials: Sequence[Trial],
        readouts: Sequence[PreparedReadout],
        decoding: Decoding | None,
        fixed: Sequence[Placed],
        swept: Placed | None,
    ) -> None:
        self.runner, self.trials, self.decoding, self.fixed, self.swept = runner, trials, decoding, fixed, swept
        self.placed = [*fixed, *([swept] if swept else [])]
        for each in self.placed:
            each.intervention.load(runner, each)
        count = len(trials)
        shapes: dict[str, tuple[int, ...]] = {CLEAN: (count,), "corrupt_": (count,)}
        if swept:
            shapes["null_"] = count, len(swept.positions)
            shapes[""] = count, len(swept.layers), len(swept.positions), *swept.variants
        self.cells_per_trial = math.prod(shapes.get("", (count, 0))[1:]) + math.prod(
            shapes.get("null_", (count, 0))[1:]
        )
        self.reader = Reader(runner, trials, [TopToken(), *readouts, *([decoding] if decoding else [])], shapes)
        joins = {min(group).stream for group in swept.layers} if swept else set()
        self.sites = self.reader.sites() | borrowed_sites(self.placed, trials) | {site for site in joins if site}
        self.sources = [sources_of(trial, fixed, swept) for trial in trials]
        self.has_twins = any(each.intervention.follows_unedited and each.during_generation for each in self.placed)
        self.keeps_cells = decoding is not None or any(map(self.reader.continued_tokens, trials))
        self.shared = 0 if fixed else min(common_prefix(t.tokens for t in trials), *(len(t.tokens) - 1 for t in trials))

    def run(self) -> dict[str, np.ndarray]:
        budget, sizes = self.runner.budget, list(map(self._slots, self.trials))

        def limit() -> int:  # a sweep leaves half of the bank for the cells that it must keep
            return (budget.bank_tokens(self.sites) - self.shared) // (2 if self.swept else 1)

        for _ in self.runner.batches(sizes, limit, lambda part: self._batch(self.trials[part], sum(sizes[part]))):
            pass
        list(self.runner.batches([1], limit, lambda _: self.reader.flush()))
        return self.reader.found

    def _later_slots(self, trial: Trial) -> int:
        """What each of a trial's runs needs of the bank for tokens after the prompt."""
        steps = self.decoding.max_new_tokens if self.decoding else 0
        return max(2 * steps, sum(self.reader.continued_tokens(trial))) if self.has_twins else steps

    def _slots(self, trial: Trial) -> int:
        """What a trial needs of the bank before any of its cells."""
        own = len(trial.tokens) - self.shared + sum(map(len, self.sources[trial.number].values()))
        corrupt = len(trial.tokens) if self.swept and self.swept.intervention.corrupts else 0
        clean_logits = self.runner.budget.slots_of_logits(self.sites) if self.reader.compares else 0
        return own + corrupt + clean_logits + self._later_slots(trial)

    def _batch(self, trials: Sequence[Trial], slots: int) -> None:
        sources = {key: prompt for trial in trials for key, prompt in self.sources[trial.number].items()}
        slots += self.shared + LEAST_SAVING
        room = 0
        if self.keeps_cells:
            needs = [len(trial.tokens) + self._later_slots(trial) for trial in trials]
            free = self.runner.budget.bank_tokens(self.sites) - slots
            room = min(self.cells_per_trial * sum(needs), max(free, *needs))
        steps = self.decoding.max_new_tokens if self.decoding else 0
        lengths = [len(t.tokens) + max([steps, *self.reader.continued_tokens(t)]) for t in trials]
        engine = self.runner.engine(max([*lengths, *map(len, sources.values())]), slots + room)
        batch = Batch(self.runner, engine, self.sites)
        batch.run_sources(sources.values())
        clean = [Entry(CLEAN, (t.number,), t, batch.clean_run(t, self.fixed, self.swept)) for t in trials]
        batch.share_prefixes([e.run for e in clean], [*self.reader.captures(clean), *self._edited_tokens(batch, clean)])
        self._read_bases(batch, clean)
        if self.swept:
            self._sweep(batch, self.swept, clean, room)
        if self.reader.compares:
            self.reader.flush()
            self.reader.clean.clear()

    def _edited_tokens(self, batch: Batch, entries: Sequence[Entry]) -> list[Capture]:
        """The last block computes only what is captured; cells that edit its output need their tokens there too."""
        if not self.swept or batch.last not in self.swept.sites:
            return []
        tokens = []
        for entry in entries:
            ranges = [np.arange(*(each[entry.trial.number] for each in ends)) for ends in self.swept.ranges.values()]
            tokens.append(np.unique(np.concatenate(ranges)))
        return [Capture([batch.last], tokens)]

    def _read_bases(self, batch: Batch, entries: Sequence[Entry]) -> None:
        self.reader.read(batch, entries, True, self.sites, self._edited_tokens(batch, entries))
        if self.decoding:
            self.decoding.finish(self.reader, batch, entries)

    def _sweep(self, batch: Batch, swept: Placed, clean: Sequence[Entry], room: int) -> None:
        clean = [entry for entry in clean if swept.present[entry.trial.number].any()]
        bases = clean
        if swept.intervention.corrupts and clean:
            corruption = swept.intervention.corruption
            bases = [Entry("corrupt_", e.at, e.trial, e.run.edited(corruption(e.trial))) for e in clean]
            self._read_bases(batch, bases)
        limit = room if self.keeps_cells else 2 * self.runner.budget.tokens
        pending: list[Entry] = []
        size = 0
        for entry in self._cells(batch, swept, clean, bases):
            needed = entry.run.size + self._later_slots(entry.trial)
            if pending and size + needed > limit:
                self._read_cells(batch, pending)
                pending, size = [], 0
            pending.append(entry)
            size += needed
        if pending:
            self._read_cells(batch, pending)

    def _read_cells(self, batch: Batch, entries: Sequence[Entry]) -> None:
        with batch.engine.forgetting():
            self.reader.read(batch, entries, self.keeps_cells)
            if self.decoding:
                self.decoding.finish(self.reader, batch, entries)

    def _cells(self, batch: Batch, swept: Placed, clean: Sequence[Entry], bases: Sequence[Entry]) -> Iterator[Entry]:
        """Long runs come layer by layer, so that a pass is full throughout; short ones by trial, to share keys."""
        long: list[tuple[Cell, int, Run]] = []
        short: list[tuple[Cell, int, Run]] = []
        for entry, base in zip(clean, bases):
            for column in np.flatnonzero(swept.present[entry.trial.number]).tolist():
                cell = swept.cell(entry.trial, swept.positions[column], entry.run, batch.unedited)
                is_long = len(entry.trial.tokens) - cell.tokens[0] > SHORT_RUN
                (long if is_long else short).append((cell, column, base.run))
        rows, variants = range(len(swept.layers)), list(np.ndindex(*swept.variants))
        lowest = min(rows, key=lambda row: min(swept.layers[row]))
        for (first, column, base), row in [*((each, row) for row, each in product(rows, long)), *product(short, rows)]:
            trial = first.trial
            for variant in variants:
                cell = first._replace(sites=swept.layers[row], variant=variant)
                yield Entry(
                    "", (trial.number, row, column, *variant), trial, base.edited(swept.intervention.edits(cell))
                )
            if row == lowest:
                assert cell.clean is not None
                yield Entry("null_", (trial.number, column), trial, cell.clean.edited([self._null(cell)]))

    def _null(self, cell: Cell) -> Edit:
        """An edit of no real size, where the cell's own begins. Adding zero would not do: it rounds nothing anew."""
        size = NUDGE * torch.finfo(self.runner.model.dtype).eps
        jitter = np.random.default_rng(cell.trial.key).standard_normal((1, self.runner.spec.hidden), np.float32) * size

        def shares(reached: Reached) -> np.ndarray:
            return jitter.repeat(len(reached.tokens), 0)

        site = min(cell.sites).stream
        assert site is not None
        return cell.edit(site, Op(_nudge, shares))


def _nudge(values: Tensor, shares: Tensor) -> Tensor:
    return values + values * shares
