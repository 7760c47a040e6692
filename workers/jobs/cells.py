"""An intervention as a worker sees it: placed on a grid, it gives the edits of each cell."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self, TypeVar, cast

import numpy as np

from streambank.workers.engine.runs import Cut, Edit, Op, Run
from streambank.workers.model.sites import Site

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Runner

T = TypeVar("T")
Ranges = tuple[np.ndarray, np.ndarray]  # each trial's first token, and the one after its last


class Trial(NamedTuple):
    number: int  # in its job
    tokens: np.ndarray
    key: tuple[int, int]  # seeds its random numbers: its prompt's hash, and how many trials had that prompt before it


class PerTrial:
    """Something with data for each trial, of which a job gets only its own share."""

    per_trial: ClassVar[tuple[str, ...]] = ()  # the attributes that hold such data

    def for_trials(self, rows: np.ndarray) -> Self:
        own = copy.copy(self)
        vars(own).update({name: _take(getattr(self, name), rows) for name in self.per_trial})
        return own


def _take(value: T, rows: np.ndarray) -> T:
    if isinstance(value, PerTrial):
        return cast(T, value.for_trials(rows))
    if isinstance(value, list):
        return cast(T, [value[row] for row in rows])
    if isinstance(value, tuple):
        return cast(T, tuple(_take(each, rows) for each in value))
    if isinstance(value, dict):
        return cast(T, {key: _take(each, rows) for key, each in value.items()})
    return value if value is None else cast(T, cast(np.ndarray, value)[rows])


class Position(NamedTuple):
    """One cell along `position`."""

    label: str | int
    expressions: Sequence[str]


class Piece(NamedTuple):
    """The tokens of one of a position's expressions, less those that an earlier one has."""

    expression: str
    tokens: np.ndarray
    places: np.ndarray  # of those, among all of the expression's tokens


@dataclass(frozen=True)
class Units:
    """The cells along `head` or `neuron`: single ones at each layer, or groups."""

    width: int  # of one head or neuron, in its site's columns
    singles: np.ndarray | None = None
    groups: Sequence[Mapping[int | None, np.ndarray]] = ()  # columns by layer; under None, those of every layer

    def __len__(self) -> int:
        return len(self.groups if self.singles is None else self.singles)

    def columns(self, cell: int, sites: Sequence[Site]) -> dict[Site, np.ndarray]:
        """At those of the sites where this cell has any."""
        if self.singles is not None:
            first = self.singles[cell] * self.width
            return dict.fromkeys(sites, np.arange(first, first + self.width))
        group = self.groups[cell]
        return {site: columns for site in sites if (columns := group.get(site.layer, group.get(None))) is not None}


class Cell(NamedTuple):
    """One trial at one point of the grid."""

    trial: Trial
    sites: Sequence[Site]
    position: Position
    pieces: Sequence[Piece]
    tokens: np.ndarray  # of all its pieces, in order
    variant: tuple[int, ...]  # where it is along the intervention's own axes
    during_generation: bool
    clean: Run | None  # what the cell is compared with
    unedited: Mapping[bytes, Run]  # the runs of the intervention's `sources`, by the bytes of their tokens
    columns: Mapping[Site, np.ndarray] | None = None  # those of its heads or neurons; None for all
    helper: Run | None = None  # the run of the intervention's `helper_edits`

    def among(self, is_kept: np.ndarray) -> "Cell":
        """This cell at only some of the prompt's tokens."""
        pieces = [
            Piece(piece.expression, piece.tokens[own], piece.places[own])
            for piece in self.pieces
            if (own := is_kept[piece.tokens]).any()
        ]
        return self._replace(pieces=pieces, tokens=self.tokens[is_kept[self.tokens]])

    def edit(self, site: Site, op: Op | Cut, piece: Piece | None = None) -> Edit:
        """An edit of all the cell's tokens, or of one piece. Generated tokens get what the last token gets."""
        tokens = self.tokens if piece is None else piece.tokens
        goes_on = self.during_generation and tokens[-1] == self.tokens[-1]
        return Edit(
            site, tokens, op, len(self.trial.tokens) if goes_on else None, self.columns[site] if self.columns else None
        )


class PreparedIntervention(PerTrial):
    """What a worker asks of an intervention. Only `edits` must be given."""

    borrows_clean: ClassVar[bool] = False  # its edits take values from `cell.clean`
    follows_unedited: ClassVar[bool] = False  # they take values from `run.unedited`, at generated tokens too
    corrupts: ClassVar[bool] = False  # it has a `corruption`
    builds_on_corruption: ClassVar[bool] = True  # its cells add their edits to that, and not to the clean run

    def load(self, runner: "Runner", placed: "Placed") -> None:
        """Read or compute, once for a job, whatever `edits` needs."""

    def sources(self, trial: Trial) -> Sequence[np.ndarray]:
        """The prompts whose unedited runs its edits borrow from."""
        return ()

    def lent_sites(self) -> Sequence[Site]:
        """Where its edits take values from `cell.clean`, besides its cells' own sites."""
        return ()

    def corruption(self, cell: Cell) -> Sequence[Edit]:
        """The edits of a trial's corrupt pass, from its first cell."""
        return ()

    def helper_sites(self) -> Sequence[Site]:
        """Where its edits take values from `cell.helper`."""
        return ()

    def helper_edits(self, cell: Cell) -> Sequence[Edit]:
        """If it has `helper_sites`: the edits of a run that is made before the cell's own."""
        return ()

    @property
    def is_elementwise(self) -> bool:
        """Whether it does to one column what it would do to it among all of them."""
        return True

    def edits(self, cell: Cell) -> Sequence[Edit]:
        """With none, the cell has the result of the run that it builds on."""
        raise NotImplementedError


@dataclass(frozen=True)
class Placed(PerTrial):
    """An intervention and its cells. A fixed edit has one cell."""

    intervention: PreparedIntervention
    layers: Sequence[Sequence[Site]]
    positions: Sequence[Position]
    variants: tuple[int, ...]  # the sizes of the intervention's own axes
    ranges: dict[str, Ranges]  # by expression
    present: np.ndarray  # (trial, position): whether the edit can be made
    during_generation: bool
    units: Units | None = None
    chosen: np.ndarray | None = None  # of the shape of its cells: those to run, if not all

    per_trial = ("intervention", "ranges", "present")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its cells: layers, positions, heads or neurons (1, if it has none), then its variants."""
        return len(self.layers), len(self.positions), len(self.units) if self.units else 1, *self.variants

    def for_positions(self, part: slice) -> "Placed":
        positions = self.positions[part]
        ranges = {each: self.ranges[each] for position in positions for each in position.expressions}
        chosen = None if self.chosen is None else self.chosen[:, part]
        return replace(self, positions=positions, ranges=ranges, present=self.present[:, part], chosen=chosen)

    @property
    def sites(self) -> list[Site]:
        return sorted({site for group in self.layers for site in group})

    def cell(self, trial: Trial, position: Position, clean: Run | None, unedited: Mapping[bytes, Run]) -> Cell:
        """The first of a trial's cells at a position. `moved` gives the others."""
        pieces: list[Piece] = []
        seen = np.zeros(len(trial.tokens), bool)
        for expression in position.expressions:
            start, stop = (each[trial.number] for each in self.ranges[expression])
            if len(places := np.flatnonzero(~seen[start:stop])):
                pieces.append(Piece(expression, start + places, places))
            seen[start:stop] = True
        tokens, first = np.flatnonzero(seen), (0,) * len(self.variants)
        cell = Cell(trial, (), position, pieces, tokens, first, self.during_generation, clean, unedited)
        return self.moved(cell, 0, 0, first)

    def moved(self, cell: Cell, row: int, unit: int, variant: tuple[int, ...]) -> Cell:
        """The cell of the same trial and position at another layer, head or neuron, and variant."""
        if self.units is None:
            return cell._replace(sites=self.layers[row], variant=variant)
        columns = self.units.columns(unit, self.layers[row])
        return cell._replace(sites=list(columns), variant=variant, columns=columns)
