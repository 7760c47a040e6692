"""Edits as workers apply them: each turns a trial's clean run into the runs of its cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streambank.workers.engine.runs import TOKEN_EMBEDDING, Cut, Run, Write

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Engine, Runner


@dataclass(frozen=True)
class Trial:
    """A prompt and what the sweep names in it."""

    tokens: np.ndarray
    choices: np.ndarray
    # For each position cell, the tokens of each expression in it; None if the trial lacks one.
    sites: Sequence[Sequence[np.ndarray] | None]
    # The edit's own tokens: Restore's span; Knockout's queries, keys, and spared queries and keys.
    marks: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class Cell:
    trial: Trial
    number: int  # of the trial in its job
    clean: Run
    base: Run
    layers: Sequence[int]
    position: int

    @property
    def site(self) -> Sequence[np.ndarray]:
        site = self.trial.sites[self.position]
        assert site is not None
        return site


def _write(layer: int, site: Sequence[np.ndarray], values: Sequence[np.ndarray], add: bool) -> Write:
    """One write for all of a site's expressions. A token that two of them name is edited once."""
    rows = [each if each.ndim == 2 else each[None].repeat(len(at), 0) for at, each in zip(site, values)]
    if len(site) == 1:
        return Write(layer, site[0], rows[0], add)
    at, first = np.unique(np.concatenate(site), return_index=True)
    return Write(layer, at, np.concatenate(rows)[first], add)


class WorkerEdit:
    variants = 1  # runs per cell
    holds = False  # over generated tokens

    def loaded(self, runner: "Runner") -> "WorkerEdit":
        """This edit, with whatever it must first read or compute on the worker."""
        return self

    def corrupt(self, trial: Trial, clean: Run) -> Run | None:
        """The run that cells build on, if not the clean one."""
        return None

    def joins(self, layers: Sequence[int]) -> Sequence[int]:
        """The layers whose residuals a cell at `layers` needs."""
        return [min(layers)]

    def runs(self, cell: Cell, engine: "Engine") -> list[Run]:
        raise NotImplementedError

    def null(self, cell: Cell, width: int) -> Run:
        """An edit that changes nothing, and recomputes all that the cell does."""
        zero = [np.zeros(width, np.float32)] * len(cell.site)
        return cell.clean.edited([_write(min(cell.layers), cell.site, zero, add=True)])


@dataclass(frozen=True)
class Add(WorkerEdit):
    vectors: dict[int, list[list[np.ndarray]]]  # by layer, position cell and expression: (hidden,)
    strengths: Sequence[float]
    holds: bool = False

    @property
    def variants(self) -> int:  # type: ignore[override]
        return len(self.strengths)

    def runs(self, cell: Cell, engine: "Engine") -> list[Run]:
        unit = [_write(layer, cell.site, self.vectors[layer][cell.position], add=True) for layer in cell.layers]
        return [
            cell.base.edited([Write(each.layer, each.at, each.values * strength, True) for each in unit])
            for strength in self.strengths
        ]


@dataclass(frozen=True)
class Put(WorkerEdit):
    values: dict[int, list[list[np.ndarray]]]  # as `Add.vectors`

    def runs(self, cell: Cell, engine: "Engine") -> list[Run]:
        return [cell.base.edited([_write(i, cell.site, self.values[i][cell.position], False) for i in cell.layers])]


@dataclass(frozen=True)
class Swap(WorkerEdit):
    # Gives, by layer, position cell, expression and trial, the donor's (token, hidden). Called on the worker.
    donors: Any

    def loaded(self, runner: "Runner") -> "Swap":
        return Swap(self.donors())

    def runs(self, cell: Cell, engine: "Engine") -> list[Run]:
        found = {i: [each[cell.number] for each in self.donors[i][cell.position]] for i in cell.layers}
        return [cell.base.edited([_write(layer, cell.site, values, False) for layer, values in found.items()])]


@dataclass(frozen=True)
class Mend(WorkerEdit):
    """Corrupt a span's token embeddings, then put back the clean activation."""

    calibration: Sequence[np.ndarray]  # the span's token ids in each calibration trial
    min_trials: int
    means: Any = None  # (place, hidden), with the pooled mean last

    def loaded(self, runner: "Runner") -> "Mend":
        import torch

        ids = np.concatenate(self.calibration)
        places = np.concatenate([np.arange(len(span)) for span in self.calibration])
        embedding, counts = runner.model.get_input_embeddings(), np.bincount(places)
        sums = np.zeros((len(counts), embedding.weight.shape[1]))
        for at in range(0, len(ids), 4096):
            found = embedding(torch.as_tensor(ids[at : at + 4096], device=runner.device).long())
            np.add.at(sums, places[at : at + 4096], found.float().cpu().numpy())
        enough = counts >= min(self.min_trials, len(self.calibration))
        means = np.vstack([(sums / counts[:, None])[enough], sums.sum(0) / len(ids)])
        return replace(self, means=means.astype(np.float32))

    def corrupt(self, trial: Trial, clean: Run) -> Run:
        (span,) = trial.marks
        means = self.means[np.arange(len(span)).clip(max=len(self.means) - 1)]
        return clean.edited([Write(TOKEN_EMBEDDING, span, means, add=False)])

    def joins(self, layers: Sequence[int]) -> Sequence[int]:
        return layers

    def runs(self, cell: Cell, engine: "Engine") -> list[Run]:
        found = {i: [engine.resid(cell.clean, i, at) for at in cell.site] for i in cell.layers}
        return [cell.base.edited([_write(layer, cell.site, values, False) for layer, values in found.items()])]


class Block(WorkerEdit):
    """Remove attention edges."""

    def joins(self, layers: Sequence[int]) -> Sequence[int]:
        return [min(layers) - 1]

    def runs(self, cell: Cell, engine: "Engine") -> list[Run]:
        queries, keys, spared_queries, spared_keys = cell.trial.marks
        blocked = np.zeros((len(cell.trial.tokens),) * 2, bool)
        blocked[np.ix_(queries, keys)] = True
        blocked[np.ix_(spared_queries, spared_keys)] = False
        return [cell.base.without(Cut(cell.layers, blocked), int(queries.min()))]

    def null(self, cell: Cell, width: int) -> Run:
        nothing = np.broadcast_to(False, (len(cell.trial.tokens),) * 2)
        return cell.clean.without(Cut(cell.layers, nothing), int(cell.trial.marks[0].min()))
