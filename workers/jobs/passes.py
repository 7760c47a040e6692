"""The passes of a sweep job, in an order and in batches that fit a worker's budget."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.prefixes import liken, shared_with_previous
from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import NO_TOKENS, Capture, Edit, Op, Reached, Run
from streambank.workers.jobs.batch import Batch, borrowed_sites, sources_of
from streambank.workers.jobs.cells import Cell, Placed, Trial
from streambank.workers.jobs.decoding import Decoding
from streambank.workers.jobs.reader import CLEAN, CORRUPT, Entry, Reader
from streambank.workers.jobs.readouts import PreparedReadout, TopToken
from streambank.workers.model.sites import Site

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
        shapes: dict[str, tuple[int, ...]] = {CLEAN: (count,), CORRUPT: (count,)}
        if swept:
            shapes["null_"] = count, len(swept.positions)
            shapes[""] = count, *swept.shape
        self.cells_per_trial = math.prod(swept.shape) + len(swept.positions) if swept else 0  # with the null edits
        self.reader = Reader(runner, trials, [TopToken(), *readouts, *([decoding] if decoding else [])], shapes)
        self.sites = self.reader.sites() | borrowed_sites(self.placed, trials) | (_joins(swept) if swept else set())
        self.helper_sites = swept.intervention.helper_sites() if swept else ()
        self.sites |= {site.stream for site in self.helper_sites if site.stream}
        self.unchanged: list[tuple[int, ...]] = []  # the cells that have no edit to make
        self.sources = [sources_of(trial, fixed, swept) for trial in trials]
        self.has_twins = any(each.intervention.follows_unedited and each.during_generation for each in self.placed)
        self.edited = [site for each in self.placed for site in each.sites]
        self.repeated = np.zeros(count, int)  # each trial's leading tokens that the one before it has too
        if runner.packs(self._longest(trials), self.edited):
            self.repeated = shared_with_previous([Run(trial.tokens) for trial in trials])
        self.spared = self.repeated * (not fixed)  # those that are sure to take no slots of their own

    @cached_property
    def keeps_cells(self) -> bool:
        """Whether anything builds on a cell's run."""
        return bool(self.decoding or self.helper_sites or any(map(self.reader.continued_tokens, self.trials)))

    def run(self) -> dict[str, np.ndarray]:
        sizes = list(map(self._slots, self.trials))

        def limit() -> int:  # a sweep leaves half of the bank for the cells that it must keep
            return (self._bank_tokens() - int(self.spared.max())) // (2 if self.swept else 1)

        for _ in self.runner.batches(sizes, limit, lambda part: self._batch(self.trials[part], sum(sizes[part]))):
            pass
        list(self.runner.batches([1], limit, lambda _: self.reader.flush()))
        if self.unchanged:
            self.reader.copy(self.base_prefix, tuple(np.transpose(self.unchanged)))
        return self.reader.found

    @property
    def base_prefix(self) -> str:
        """Of the pass that the cells build on."""
        assert self.swept is not None
        intervention = self.swept.intervention
        return CORRUPT if intervention.corrupts and intervention.builds_on_corruption else CLEAN

    def _longest(self, trials: Sequence[Trial]) -> int:
        """The most tokens in any run of these trials."""
        steps = self.decoding.max_new_tokens if self.decoding else 0
        own = [len(trial.tokens) + max([steps, *self.reader.continued_tokens(trial)]) for trial in trials]
        return max([*own, *(len(prompt) for trial in trials for prompt in self.sources[trial.number].values())])

    def _bank_tokens(self) -> int:
        return self.runner.budget.bank_tokens({*self.sites, *self.helper_sites})

    def _later_slots(self, trial: Trial) -> int:
        """What each of a trial's runs needs of the bank for tokens after the prompt."""
        steps = self.decoding.max_new_tokens if self.decoding else 0
        return max(2 * steps, sum(self.reader.continued_tokens(trial))) if self.has_twins else steps

    def _cell_slots(self, trial: Trial, tokens: int) -> int:
        """What a kept cell that computes these many tokens needs of the bank."""
        return tokens * (2 if self.helper_sites else 1) + self._later_slots(trial)

    def _slots(self, trial: Trial) -> int:
        """What a trial needs of the bank before any of its cells."""
        own = len(trial.tokens) - int(self.spared[trial.number]) + sum(map(len, self.sources[trial.number].values()))
        corrupt = len(trial.tokens) if self.swept and self.swept.intervention.corrupts else 0
        clean_logits = self.runner.budget.slots_of_logits(self.sites) if self.reader.compares else 0
        return own + corrupt + clean_logits + self._later_slots(trial)

    def _batch(self, trials: Sequence[Trial], slots: int) -> None:
        sources = {key: prompt for trial in trials for key, prompt in self.sources[trial.number].items()}
        slots += int(self.spared[trials[0].number])  # the trial before it is not in this batch
        room = 0
        if self.keeps_cells:
            needs = [self._cell_slots(trial, len(trial.tokens)) for trial in trials]
            free = self._bank_tokens() - slots
            room = min(self.cells_per_trial * sum(needs), max(free, *needs))
        batch = Batch(self.runner, self.runner.engine(self._longest(trials), slots + room, self.edited), self.sites)
        batch.run_sources(sources.values())
        clean = [Entry(CLEAN, (t.number,), t, batch.clean_run(t, self.fixed, self.swept)) for t in trials]
        batch.share_prefixes([entry.run for entry in clean])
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
            corrupt = [Entry(CORRUPT, e.at, e.trial, self._corrupted(batch, swept, e)) for e in clean]
            self._read_bases(batch, corrupt)
            bases = corrupt if self.base_prefix == CORRUPT else clean
        self._run_cells(batch, swept, clean, bases, room)

    @staticmethod
    def _corrupted(batch: Batch, swept: Placed, clean: Entry) -> Run:
        cell = swept.cell(clean.trial, swept.positions[0], clean.run, batch.unedited)
        # Where the corruption changes nothing, the run must still compute its last token.
        copied = Edit(min(_joins(swept)), np.array([len(clean.trial.tokens) - 1]), Op(torch.clone))
        return clean.run.edited(swept.intervention.corruption(cell) or [copied])

    def _run_cells(
        self, batch: Batch, swept: Placed, clean: Sequence[Entry], bases: Sequence[Entry], room: int
    ) -> None:
        limit = room if self.keeps_cells else 2 * self.runner.budget.tokens
        pending: list[Entry] = []
        helpers: list[Run] = []
        latest: dict[tuple[str, tuple[int, ...]], Run] = {}  # of each cell, among those that are pending
        size = 0
        for entry, helper in self._cells(batch, swept, clean, bases):
            run, cell = entry.run, (entry.prefix, entry.at[1:])
            if self.repeated[entry.trial.number] > run.start and cell in latest:
                liken(run, latest[cell])
            needed = self._cell_slots(entry.trial, run.size if self.keeps_cells else run.least_size)
            if pending and size + needed > limit:
                self._read_cells(batch, pending, helpers)
                pending, helpers, latest, size = [], [], {}, 0
                run.like = None  # that run has now gone
                needed = self._cell_slots(entry.trial, run.size)
            latest[cell] = run
            pending.append(entry)
            helpers += [helper] if helper else []
            size += needed
        if pending:
            self._read_cells(batch, pending, helpers)

    def _read_cells(self, batch: Batch, entries: Sequence[Entry], helpers: Sequence[Run]) -> None:
        with batch.engine.forgetting():
            if helpers:
                far_enough = Capture([max(self.helper_sites)], [NO_TOKENS] * len(helpers))
                batch.run(helpers, [far_enough], keep=True, sites=self.helper_sites)
            self.reader.read(batch, entries, self.keeps_cells)
            if self.decoding:
                self.decoding.finish(self.reader, batch, entries)

    def _cells(
        self, batch: Batch, swept: Placed, clean: Sequence[Entry], bases: Sequence[Entry]
    ) -> Iterator[tuple[Entry, Run | None]]:
        """Each cell's entry, and its helper run.

        Long runs come layer by layer, so that a pass is full throughout; short ones by trial, to share keys.
        """
        chosen = np.ones(swept.shape, bool) if swept.chosen is None else swept.chosen
        has_cells = chosen.any((0, *range(2, chosen.ndim)))
        long: list[tuple[Cell, int, Run]] = []
        short: list[tuple[Cell, int, Run]] = []
        for entry, base in zip(clean, bases):
            for column in np.flatnonzero(swept.present[entry.trial.number] & has_cells).tolist():
                cell = swept.cell(entry.trial, swept.positions[column], entry.run, batch.unedited)
                is_long = len(entry.trial.tokens) - cell.tokens[0] > SHORT_RUN
                (long if is_long else short).append((cell, column, base.run))
        rows = range(len(swept.layers))
        lowest = min(rows, key=lambda row: min(swept.layers[row]))
        places = cache(lambda row, column: np.argwhere(chosen[row, column]).tolist())
        for (first, column, base), row in [*((each, row) for row, each in product(rows, long)), *product(short, rows)]:
            trial = first.trial
            for unit, *variant in places(row, column):
                cell, at = swept.moved(first, row, unit, tuple(variant)), (trial.number, row, column, unit, *variant)
                if self.helper_sites and (before := swept.intervention.helper_edits(cell)):
                    cell = cell._replace(helper=base.edited(before))
                if edits := swept.intervention.edits(cell):
                    yield Entry("", at, trial, base.edited(edits)), cell.helper
                else:
                    self.unchanged.append(at)
            if row == lowest:
                assert first.clean is not None
                null = self._null(first._replace(sites=swept.layers[row], columns=None))
                yield Entry("null_", (trial.number, column), trial, first.clean.edited([null])), None

    def _null(self, cell: Cell) -> Edit:
        """An edit of no real size, where the cell's own begins. Adding zero would not do: it rounds nothing anew."""
        size = NUDGE * torch.finfo(self.runner.model.dtype).eps
        jitter = np.random.default_rng(cell.trial.key).standard_normal((1, self.runner.spec.hidden), np.float32) * size

        def shares(reached: Reached) -> np.ndarray:
            return jitter.repeat(len(reached.tokens), 0)

        site = min(cell.sites).stream
        assert site is not None
        return cell.edit(site, Op(_nudge, shares))


def _joins(swept: Placed) -> set[Site]:
    """Where cells take up their base's stream. Inside blocks, a cell may have no head at its first layers."""
    sites = swept.sites if swept.sites[0].part.is_inner else [min(group) for group in swept.layers]
    return {site.stream for site in sites if site.stream}


def _nudge(values: Tensor, shares: Tensor) -> Tensor:
    return values + values * shares
