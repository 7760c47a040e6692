"""Running runs for their readouts. Outputs queue up on the device, so that the unembedding is read seldom."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambank.errors import StreambankError
from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import NO_TOKENS, Capture, Run
from streambank.workers.jobs.batch import Batch
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import PreparedReadout, Read, Rows
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Site

CLEAN, CORRUPT = "clean_", "corrupt_"
QUEUED_VALUES = 1 << 26  # of outputs that wait to be unembedded: 12,000 rows at Gemma 3 27B's width


class Entry(NamedTuple):
    """A run, and where its variables go."""

    prefix: str  # of their names, which says what kind of pass it is
    at: tuple[int, ...]  # in them
    trial: Trial
    run: Run


class _Needs:
    """What the readouts of logits need of each run of one trial. A row that several of them read is computed once."""

    def __init__(self, reads: Sequence[Sequence[Read]], columns: Sequence[slice]) -> None:
        wanted = [[(read.continuation, token) for read in own for token in read.tokens.tolist()] for own in reads]
        rows = sorted({row for own in wanted for row in own})
        number = {row: i for i, row in enumerate(rows)}
        self.count = len(rows)
        self.rows = [np.array([number[row] for row in own], np.int64) for own in wanted]  # by readout
        self.targets = np.zeros((len(rows), columns[-1].stop), np.int64)
        for own, numbers, column in zip(reads, self.rows, columns):
            if own and column.stop > column.start:
                self.targets[numbers, column] = np.concatenate(
                    [read.targets for read in own if read.targets is not None]
                )
        self.parts: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}  # tokens and targets, by continuation
        for continuation in dict.fromkeys(row[0] for row in rows):
            numbers = np.array([i for i, row in enumerate(rows) if row[0] == continuation])
            self.parts[continuation] = np.array([rows[i][1] for i in numbers]), self.targets[numbers]


class Reader:
    def __init__(
        self,
        runner: Runner,
        trials: Sequence[Trial],
        readouts: Sequence[PreparedReadout],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`shapes` has the grid of each kind of pass, by the prefix of its variables."""
        self.runner, self.shapes = runner, shapes
        self.of_logits = [each for each in readouts if each.site is None]
        reads = [[each.reads(trial) for trial in trials] for each in self.of_logits]
        widths = [
            max((read.targets.shape[1] for own in each for read in own if read.targets is not None), default=0)
            for each in reads
        ]
        edges = np.cumsum([0, *widths]).tolist()
        self.columns = list(map(slice, edges, edges[1:]))
        self.needs = [_Needs(own, self.columns) for own in zip(*reads)]
        self.at_sites = [
            (each, each.site, [np.concatenate([NO_TOKENS, *(r.tokens for r in each.reads(t))]) for t in trials])
            for each in readouts
            if each.site is not None
        ]
        self.compares = any(each.compares for each in readouts)
        self.found: dict[str, np.ndarray] = {}
        self.clean: dict[tuple[int, int], Tensor] = {}  # logits, by trial and row
        self.entries: list[Entry] = []
        self.outputs: list[Tensor] = []
        self.unembed: Callable[[Tensor, Tensor], Tensor] | None = None

    def sites(self) -> set[Site]:
        """Where clean runs must keep their stream, since a cell may read what comes before its edit."""
        reads_earlier = any(len(needs.parts[()][0]) > 1 for needs in self.needs)
        return {site for _, site, _ in self.at_sites} | (
            {Site(len(self.runner.blocks) - 1)} if reads_earlier else set()
        )

    def continued_tokens(self, trial: Trial) -> list[int]:
        """The length of each continuation of one of the trial's runs."""
        return [len(each) for each in self.needs[trial.number].parts if each]

    def captures(self, entries: Sequence[Entry]) -> list[Capture]:
        numbers = [entry.trial.number for entry in entries]
        tokens, targets = zip(*(self.needs[i].parts[()] for i in numbers))
        at_sites = [Capture([site], [own[i] for i in numbers]) for _, site, own in self.at_sites]
        return [Capture((), tokens, targets), *at_sites]

    def read(
        self,
        batch: Batch,
        entries: Sequence[Entry],
        keep: bool,
        sites: Collection[Site] = (),
        also: Sequence[Capture] = (),
    ) -> None:
        """Run the entries. Their variables are in `found` after the next `flush`. `also` is computed and dropped."""
        if batch.engine.unembed != self.unembed:
            self.flush()
            self.unembed = batch.engine.unembed
        captures = self.captures(entries)
        output, *values = batch.run([entry.run for entry in entries], [*captures, *also], keep, sites)
        for (readout, _, _), capture, found in zip(self.at_sites, captures[1:], values):
            counts = list(map(len, capture.tokens))
            trials = [entry.trial for entry, count in zip(entries, counts) for _ in range(count)]
            measured = readout.measure(Rows(found[0].float(), trials)).cpu().numpy()
            self._reduce(readout, entries, measured, counts, lambda _, count: np.arange(count))
        self.outputs.append(self._with_continuations(batch, entries, output[0]))
        self.entries += entries
        if sum(each.numel() for each in self.outputs) > QUEUED_VALUES:
            self.flush()

    def _with_continuations(self, batch: Batch, entries: Sequence[Entry], output: Tensor) -> Tensor:
        """The output's rows, each entry's followed by those of its continuations."""
        parts = [(i, *part) for i, entry in enumerate(entries) for part in self.needs[entry.trial.number].parts.items()]
        if len(parts) == len(entries):
            return output
        parts.sort(key=lambda part: bool(part[1]))
        owners = np.concatenate([np.full(len(tokens), i) for i, _, (tokens, _) in parts])
        later = parts[len(entries) :]
        runs = [entries[i].run.continued(continuation) for i, continuation, _ in later]
        with batch.engine.forgetting():
            (more,) = batch.run(runs, [Capture((), *zip(*(wanted for _, _, wanted in later)))], keep=False)
        return torch.cat([output, more[0]])[upload(np.argsort(owners, kind="stable"), output.device)]

    def flush(self) -> None:
        if not self.entries:
            return
        assert self.unembed is not None
        entries, output = self.entries, torch.cat(self.outputs)
        needs = [self.needs[entry.trial.number] for entry in entries]
        rows = [(entry, row) for entry, own in zip(entries, needs) for row in range(own.count)]
        targets = upload(np.concatenate([own.targets for own in needs]), output.device)
        step = self.runner.budget.logit_rows
        parts = [
            self._measure(
                self.unembed(output[at : at + step], targets[at : at + step]),
                targets[at : at + step],
                rows[at : at + step],
            )
            for at in range(0, len(rows), step)
        ]
        totals, *measured = (torch.cat(each).cpu().numpy() for each in zip(*parts))
        require_finite(totals, self.runner)
        for i, (readout, found) in enumerate(zip(self.of_logits, measured)):
            self._reduce(readout, entries, found, [own.count for own in needs], lambda t, _, i=i: self.needs[t].rows[i])
        self.entries, self.outputs = [], []

    def _measure(self, logits: Tensor, targets: Tensor, places: Sequence[tuple[Entry, int]]) -> list[Tensor]:
        """Each row's log-sum-exp, then what each readout measures."""
        rows, targets = Rows(logits, [entry.trial for entry, _ in places]), targets.to(logits.device)
        compared = [i for i, readout in enumerate(self.of_logits) if readout.compares]
        for at, (entry, row) in enumerate(places) if compared else ():
            if entry.prefix == CLEAN and any(row in self.needs[entry.trial.number].rows[i] for i in compared):
                self.clean[entry.trial.number, row] = logits[at].clone()
        # A row that no such readout reads is compared with itself, and the outcome is dropped.
        rows.clean = lambda: torch.stack(
            [self.clean.get((entry.trial.number, row), own) for (entry, row), own in zip(places, logits)]
        )
        found = [rows.top()[1]]
        for readout, column in zip(self.of_logits, self.columns):
            rows.targets = targets[:, column]
            found.append(readout.measure(rows))
        return found

    def _reduce(
        self,
        readout: PreparedReadout,
        entries: Sequence[Entry],
        measured: np.ndarray,
        counts: Sequence[int],
        rows_of: Callable[..., np.ndarray],
    ) -> None:
        """`measured` has `counts` rows for each entry, among which `rows_of(trial, count)` are the readout's."""
        starts, alike = np.cumsum(counts) - counts, defaultdict(list)
        for i, entry in enumerate(entries):
            alike[entry.prefix, entry.trial.number].append(i)
        for (prefix, number), members in alike.items():
            if len(rows := rows_of(number, counts[members[0]])):
                variables = readout.reduce(entries[members[0]].trial, measured[starts[members, None] + rows])
                index = tuple(zip(*(entries[i].at for i in members)))
                for name, values in variables.items():
                    self.variable(prefix, name, values)[index] = values

    def variable(self, prefix: str, name: str, like: np.ndarray) -> np.ndarray:
        """One of `found`, made blank if it is new. `like` has some of its values, by run."""
        if prefix + name not in self.found:
            fill = np.nan if like.dtype.kind == "f" else -1
            self.found[prefix + name] = np.full(self.shapes[prefix] + like.shape[1:], fill, like.dtype)
        return self.found[prefix + name]

    def copy(self, prefix: str, cells: tuple[np.ndarray, ...]) -> None:
        """Give these cells the variables that their trials have in another kind of pass."""
        for name, values in list(self.found.items()):
            if name.startswith(prefix):
                self.variable("", name.removeprefix(prefix), values)[cells] = values[cells[0]]


def require_finite(values: np.ndarray, runner: Runner) -> None:
    if not np.isfinite(values).all():
        raise StreambankError(
            f"The model gave non-finite logits in {runner.spec.dtype}. Use bfloat16 or float32, or a weaker edit."
        )
