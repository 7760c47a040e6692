"""A sweep job whose cells are estimated from gradients. Its clean and corrupt passes are exact."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.gradients import GradientPass
from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import Run
from streambank.workers.jobs.batch import Batch
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.jobs.changes import Changes
from streambank.workers.jobs.passes import Passes
from streambank.workers.jobs.reader import CLEAN, Entry, require_finite
from streambank.workers.jobs.readouts import PreparedReadout, Rows, TopToken
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Part, Site

STEP = 1e-6  # by which a readout's own arithmetic, in float64, is differenced
NOT_ESTIMATED = ("choice_prob",)  # it would cost a backward pass, and a probability is far from linear


class _Output(NamedTuple):
    """One number of a readout, for all the trials of a pass."""

    name: str
    place: tuple[int, ...]  # in its variable, such as a choice
    measured: Tensor  # what the readout measured, in the graph
    weights: np.ndarray  # of that shape: the number's derivatives


class Estimates(Passes):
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
        super().__init__(runner, trials, readouts, None, fixed, swept)
        self.steps, self.keeps_cells = steps, False

    def _run_cells(
        self, batch: Batch, swept: Placed, clean: Sequence[Entry], bases: Sequence[Entry], room: int
    ) -> None:
        self.runner.engines.add("gradient")
        self.reader.flush()
        pairs = sorted(zip(clean, bases), key=lambda pair: -len(pair[0].trial.tokens))  # so that padding is small
        sizes = [self._tokens(entry.trial) for entry, _ in pairs]

        # A user's hook may take a batch for one prompt, and padding may switch a model's rotary scaling.
        is_alone = self.runner.spec.is_hooked or (self.runner.packed is not None and not batch.engine.reuses_bases)

        def limit() -> int:
            return 0 if is_alone else self.runner.budget.gradient_tokens(max(sizes, default=1))

        for _ in self.runner.batches(sizes, limit, lambda part: self._estimate(batch, swept, pairs[part])):
            pass

    def _tokens(self, trial: Trial) -> int:
        return sum(len(trial.tokens) + len(each) for each in self.reader.needs[trial.number].parts)

    def _estimate(self, batch: Batch, swept: Placed, pairs: Sequence[tuple[Entry, Entry]]) -> None:
        trials = [entry.trial for entry, _ in pairs]
        runs: list[Run] = []
        owners, firsts = [], []  # each run's trial; and its first cell at each position
        for i, (clean, base) in enumerate(pairs):
            columns = np.flatnonzero(swept.present[clean.trial.number]).tolist()
            cells = [swept.cell(clean.trial, swept.positions[each], clean.run, batch.unedited) for each in columns]
            for continuation in self.reader.needs[clean.trial.number].parts:
                firsts += [(len(runs), column, cell) for column, cell in zip(columns, cells)]
                runs.append(base.run.continued(continuation) if continuation else base.run)
                owners.append(i)
        model = GradientPass(self.runner.model, self.runner.blocks, batch.engine.borrow, runs)
        patterns = [Site(site.layer, Part.PATTERN) for site in swept.sites if site.part == Part.ATTENTION]
        outputs = self._forward(model, trials, [*swept.sites, *patterns], {})
        values = {site: each.detach() for site, each in model.values.items()}
        gradients = {} if self.steps else _gradients(model, outputs, swept.sites)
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
            outputs = self._forward(model, trials, changes.sites, changes.shifts(share))
            for site, gradient in _gradients(model, outputs, changes.sites).items():
                rate = 1 / (1 - share) if site.part == Part.ATTENTION else 1  # a cut's scores move by log(1 - share)
                total[site] += gradient.float() * (rate / self.steps)
        return {site: torch.as_tensor(each) for site, each in total.items()}

    @torch.enable_grad()
    def _forward(
        self, model: GradientPass, trials: Sequence[Trial], sites: Collection[Site], shifts: Mapping[Site, Tensor]
    ) -> list[_Output]:
        reader, needs = self.reader, [self.reader.needs[trial.number] for trial in trials]
        tokens = [each for own in needs for each, _ in own.parts.values()]
        wanted = np.concatenate([run * model.length + each for run, each in enumerate(tokens)])
        logits = model.forward(wanted, {*sites, *(site for _, site, _ in reader.at_sites)}, shifts)
        rows = Rows(logits, [trial for trial, own in zip(trials, needs) for _ in range(own.count)])
        targets = upload(np.concatenate([own.targets for own in needs]), logits.device)
        starts, outputs = np.cumsum([0, *(own.count for own in needs)]), []
        for i, (readout, column) in enumerate(zip(reader.of_logits, reader.columns)):
            if not isinstance(readout, TopToken):
                rows.targets = targets[:, column]
                own_rows = [start + own.rows[i] for start, own in zip(starts, needs)]
                outputs += _outputs(readout, readout.measure(rows), trials, own_rows)
        prompts = np.cumsum([0, *(len(own.parts) for own in needs)]) * model.length
        for readout, site, read in reader.at_sites:
            read = [first + read[trial.number] for first, trial in zip(prompts, trials)]
            values = model.values[site][upload(np.concatenate(read), model.values[site].device)].float()
            measured = readout.measure(Rows(values, [trial for trial, own in zip(trials, read) for _ in own]))
            own_rows = np.split(np.arange(len(values)), np.cumsum(list(map(len, read)))[:-1])
            outputs += _outputs(readout, measured, trials, own_rows)
        return outputs

    def _record(
        self,
        swept: Placed,
        trials: Sequence[Trial],
        outputs: Sequence[_Output],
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


def _outputs(
    readout: PreparedReadout, measured: Tensor, trials: Sequence[Trial], rows: Sequence[np.ndarray]
) -> list[_Output]:
    """A readout's numbers. `rows` has each trial's own among those `measured`."""
    values = measured.detach().cpu().numpy().astype(float)
    weights: dict[tuple[str, tuple[int, ...]], np.ndarray] = defaultdict(lambda: np.zeros(values.shape, np.float32))
    for trial, own in zip(trials, rows):
        if not len(own):
            continue
        size = values[own].size
        moved = values[own] + STEP * np.eye(size + 1, size, -1).reshape(-1, *values[own].shape)
        for name, found in readout.reduce(trial, moved).items():
            for index in () if name in NOT_ESTIMATED else np.ndindex(found.shape[1:]):
                slopes = (found[1:, *index] - found[0, *index]) / STEP
                np.add.at(weights[name, index], own, slopes.reshape(values[own].shape))
    return [_Output(name, index, measured, each) for (name, index), each in weights.items()]


def _gradients(model: GradientPass, outputs: Sequence[_Output], sites: Sequence[Site]) -> dict[Site, Tensor]:
    """By site, (output, row, width). Each output takes one backward pass, which serves all trials."""
    inputs = [model.values[site] for site in sites]
    found = [
        torch.autograd.grad(
            each.measured, inputs, upload(each.weights, each.measured.device), retain_graph=True, materialize_grads=True
        )
        for each in outputs
    ]
    return {site: torch.stack(own) for site, own in zip(sites, zip(*found))}
