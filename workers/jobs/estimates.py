"""A sweep job whose cells are estimated from gradients. Its clean and corrupt passes are exact."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.gradients import GradientPass, GradientPasses
from streambank.workers.engine.prefixes import Prefixes
from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import NO_TOKENS, Capture, Edit, Op, Run
from streambank.workers.jobs.batch import Batch
from streambank.workers.jobs.cells import Cell, Placed, Trial
from streambank.workers.jobs.changes import Changes, edited_from
from streambank.workers.jobs.passes import Passes
from streambank.workers.jobs.reader import CLEAN, Entry, require_finite
from streambank.workers.jobs.readouts import PreparedReadout, Rows
from streambank.workers.jobs.slopes import Measured, Output, gradients_of, outputs_of
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import TOKEN_EMBEDDING, Part, Site


class _Traced(NamedTuple):
    """A trial, as the gradient pass takes it."""

    trial: Trial
    cells: dict[int, Cell]  # the first at each position, by its column
    runs: list[Run]  # the prompt, and the prompt with each continuation that is read


class Estimates(Passes):
    """The gradient pass starts at the first token that is edited or read. Where it can, it is also the clean pass."""

    keeps_cells = False

    def __init__(
        self,
        runner: Runner,
        trials: Sequence[Trial],
        readouts: Sequence[PreparedReadout],
        fixed: Sequence[Placed],
        swept: Placed | None,
        steps: int,
    ) -> None:
        """The gradient is taken at `steps` points on the way to each layer's edits; with 0, before any."""
        assert swept is not None
        super().__init__(runner, trials, readouts, None, fixed, swept)
        self.steps = steps
        # A user's hooks must see an exact sweep's clean calls, and some edits need the clean pass to be made first.
        needs_clean = runner.spec.is_hooked or swept.intervention.borrows_clean or swept.intervention.corrupts
        self.gives_clean: np.ndarray = np.asarray(swept.present.any(1)) & (not needs_clean)  # by trial

    def _read_bases(self, batch: Batch, entries: Sequence[Entry]) -> None:
        if self.gives_clean.any():  # such clean runs are never kept, so none can build on another
            for run in [entry.run for entry in entries if entry.run.base and not len(entry.run.base.slots)]:
                run.base, run.start = None, 0
        if others := [entry for entry in entries if not self.gives_clean[entry.trial.number]]:
            super()._read_bases(batch, others)

    def _run_cells(
        self, batch: Batch, swept: Placed, clean: Sequence[Entry], bases: Sequence[Entry], room: int
    ) -> None:
        self.runner.engines.add("gradient")
        self.reader.flush()
        passes = GradientPasses(self.runner, batch.engine, swept.sites)
        traced = [self._traced(batch, swept, entry, base.run, passes.are_packed) for entry, base in zip(clean, bases)]
        self._run_lenders(batch, traced)
        traced.sort(key=lambda each: -len(each.trial.tokens))  # so that padding is small
        sizes = [sum(map(passes.size, each.runs)) for each in traced]
        longest = max((len(run.tokens) for each in traced for run in each.runs), default=1)
        limit = partial(passes.limit, longest)
        for _ in self.runner.batches(sizes, limit, lambda part: self._estimate(passes, swept, traced[part])):
            pass

    def _traced(self, batch: Batch, swept: Placed, clean: Entry, base: Run, is_packed: bool) -> _Traced:
        trial, parts = clean.trial, self.reader.needs[clean.trial.number].parts
        columns = np.flatnonzero(swept.present[trial.number]).tolist()
        cells = {column: swept.cell(trial, swept.positions[column], clean.run, batch.unedited) for column in columns}
        start = 0
        if is_packed:
            cells, start = edited_from(swept, cells)
            read = [parts[()][0], *(tokens[trial.number] for _, _, tokens in self.reader.at_sites)]
            first = np.concatenate(read).min(initial=start, keepdims=True)
            # A run that is edited there starts earlier, if a fixed edit takes that token together with others.
            start = base.edited([Edit(TOKEN_EMBEDDING, first, Op(torch.clone))]).start
        opening: Run | None = base
        if self.gives_clean[trial.number]:  # so `base` itself is never run
            is_new = start > base.start
            opening = replace(base, tokens=base.tokens[:start], unedited=None) if is_new else base.base
        whole = [base.continued(tokens) if tokens else base for tokens in parts]
        runs = [replace(run, base=opening if start else None, start=start, after=None) for run in whole]
        return _Traced(trial, cells, runs)

    def _run_lenders(self, batch: Batch, traced: Sequence[_Traced]) -> None:
        """Keep what the gradient pass builds on or borrows from, and has not been run."""
        openings = [each.runs[0].base for each in traced]
        if new := [run for run in openings if run and not len(run.slots)]:
            prefixes = Prefixes(batch.unedited.values())
            for run in new:
                prefixes.add(run)
            batch.run(new, [Capture([batch.last], [NO_TOKENS] * len(new))], keep=True)
        if twins := [run.unedited for each in traced for run in each.runs if run.unedited and run.generated]:
            later = [np.arange(run.start, len(run.tokens)) for run in twins]
            batch.run(twins, [Capture([batch.last], later)], keep=True, sites=self.sites)

    def _estimate(self, passes: GradientPasses, swept: Placed, traced: Sequence[_Traced]) -> None:
        trials = [each.trial for each in traced]
        model = passes.of([run for each in traced for run in each.runs])
        owners = [i for i, each in enumerate(traced) for _ in each.runs]
        firsts = [(run, column, cell) for run, i in enumerate(owners) for column, cell in traced[i].cells.items()]
        patterns = [Site(site.layer, Part.PATTERN) for site in swept.sites if site.part == Part.ATTENTION]
        measured = self._forward(model, trials, [*swept.sites, *patterns], {})
        self._record_clean(trials, measured)
        outputs = outputs_of(measured, trials)
        values = {site: each.detach() for site, each in model.values.items()}
        gradients = {} if self.steps else gradients_of(model, outputs, swept.sites)
        effects = np.zeros((len(trials), *swept.shape, len(outputs)), np.float32)
        is_edited = np.zeros(effects.shape[:-1], np.int8)
        for row, *variant in np.ndindex(len(swept.layers), *swept.variants):
            changes = Changes(swept, firsts, (row, *variant), model, values)
            if self.steps and changes.items:
                gradients = self._integrated(model, trials, changes)
            for items, found in changes.effects(gradients, bool(self.steps)):
                for item, own in zip(items, found):
                    units = slice(None) if item.unit is None else slice(item.unit, item.unit + 1)
                    at = (owners[item.run], row, item.column, units, *variant)
                    effects[at] += own
                    is_edited[at] = 1
        require_finite(effects, self.runner)
        self._record(swept, trials, outputs, effects, is_edited)

    def _integrated(self, model: GradientPass, trials: Sequence[Trial], changes: Changes) -> dict[Site, Tensor]:
        """The mean gradient at the middle of each step."""
        total: dict[Site, Tensor | float] = defaultdict(float)
        for share in (np.arange(self.steps) + 0.5) / self.steps:
            outputs = outputs_of(self._forward(model, trials, changes.sites, changes.shifts(share)), trials)
            for site, gradient in gradients_of(model, outputs, changes.sites).items():
                rate = 1 / (1 - share) if site.part == Part.ATTENTION else 1  # a cut's scores move by log(1 - share)
                total[site] += gradient.float() * (rate / self.steps)
        return {site: torch.as_tensor(each) for site, each in total.items()}

    @torch.enable_grad()
    def _forward(
        self, model: GradientPass, trials: Sequence[Trial], sites: Collection[Site], shifts: Mapping[Site, Tensor]
    ) -> list[Measured]:
        reader, needs = self.reader, [self.reader.needs[trial.number] for trial in trials]
        tokens, targets = zip(*(part for own in needs for part in own.parts.values()))
        logits = model.forward(
            Capture((), tokens, targets), {*sites, *(site for _, site, _ in reader.at_sites)}, shifts
        )
        rows = Rows(logits, [trial for trial, own in zip(trials, needs) for _ in range(own.count)])
        require_finite(rows.top()[1].detach().cpu().numpy(), self.runner)
        all_targets = upload(np.concatenate(targets), logits.device)
        starts, found = np.cumsum([0, *(own.count for own in needs)]), []
        for i, (readout, column) in enumerate(zip(reader.of_logits, reader.columns)):
            rows.targets = all_targets[:, column]
            own_rows = [start + own.rows[i] for start, own in zip(starts, needs)]
            found.append(Measured(readout, readout.measure(rows), own_rows))
        prompts = np.cumsum([0, *(len(own.parts) for own in needs[:-1])])  # each trial's first run
        for readout, site, read in reader.at_sites:
            read = [first + read[trial.number] for first, trial in zip(model.first_rows[prompts], trials)]
            values = model.values[site][upload(np.concatenate(read), model.values[site].device)].float()
            measured = readout.measure(Rows(values, [trial for trial, own in zip(trials, read) for _ in own]))
            own_rows = np.split(np.arange(len(values)), np.cumsum(list(map(len, read)))[:-1])
            found.append(Measured(readout, measured, own_rows))
        return found

    def _record_clean(self, trials: Sequence[Trial], measured: Sequence[Measured]) -> None:
        for readout, on_device, rows in measured:
            values = on_device.detach().cpu().numpy()
            for trial, own in zip(trials, rows):
                if len(own) and self.gives_clean[trial.number]:
                    for name, found in readout.reduce(trial, values[own][None]).items():
                        self.reader.variable(CLEAN, name, found)[trial.number] = found[0]

    def _record(
        self,
        swept: Placed,
        trials: Sequence[Trial],
        outputs: Sequence[Output],
        effects: np.ndarray,
        edited: np.ndarray,
    ) -> None:
        reader, numbers = self.reader, np.array([trial.number for trial in trials])
        present = swept.present[numbers]
        effects.swapaxes(1, 2)[~present] = np.nan
        for i, output in enumerate(outputs):
            before = reader.found[self.base_prefix + output.name]
            estimates = before[numbers, *output.place].reshape(-1, *[1] * len(swept.shape)) + effects[..., i]
            at: tuple[Any, ...] = numbers, ..., *output.place
            reader.variable("", output.name, before)[at] = estimates
        reader.variable("", "is_edited", np.empty(0, np.int8))[numbers] = edited
        top = reader.found[f"{CLEAN}top_token"]  # no null edit is run, but this tells which trials have each position
        reader.variable("null_", "top_token", top)[numbers] = np.where(present, top[numbers, None], -1)
