"""The cells of a sweep: its layers, its positions, and their tokens in each trial."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.positions import Layout
from streambank.interventions.units import NamedUnits, UnitsLike
from streambank.models import layer_labels
from streambank.store.fingerprints import fingerprint
from streambank.workers.jobs.cells import Position, Ranges, Units
from streambank.workers.model.sites import Part, Site
from streambank.workers.model.spec import ModelSpec

Layer = int | str
LayersLike = Layer | Iterable[Layer] | Mapping[str, Iterable[Layer]] | None
PositionsLike = str | Iterable[str] | Mapping[str, str | Iterable[str]] | None


def as_list(value: Any) -> list[Any]:
    value = value.values if hasattr(value, "coords") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


class Asked(NamedTuple):
    """Where an edit is to be made, in the caller's words."""

    layers: LayersLike = None
    positions: PositionsLike = None
    during_generation: bool = False
    site: str | None = None
    heads: UnitsLike = None
    neurons: UnitsLike = None
    together: bool = False  # the heads or neurons are one cell, and not one each
    is_fixed: bool = False

    @property
    def part(self) -> Part:
        implied = "heads" if self.heads is not None else "neurons" if self.neurons is not None else "resid"
        return Part.named(implied if self.site is None else self.site)

    def units(self, spec: ModelSpec) -> NamedUnits | None:
        dim = "neuron" if self.part == Part.NEURONS else "head" if Part.QUERIES <= self.part <= Part.HEADS else None
        given = {"head": self.heads, "neuron": self.neurons}
        if wrong := [name for name, each in given.items() if each is not None and name != dim]:
            raise StreambankError(f"The site {self.part.label!r} has no {wrong[0]}s. Use site='{wrong[0]}s'.")
        if dim is None or (self.together and given[dim] is None):
            return None
        return NamedUnits.parse(given[dim], dim, spec, self.together)

    def in_one_cell(self, spec: ModelSpec) -> "Asked":
        """With its layers and positions as one group each; by default, every block and the whole prompt."""
        if any(isinstance(each, Mapping) for each in (self.layers, self.positions, self.heads, self.neurons)):
            raise StreambankError("This edit has one cell. Give it plain lists, without labels.")
        units = self._replace(together=True).units(spec)
        layers = range(spec.n_layers) if self.layers is None and not (units and units.layers) else self.layers
        positions = {"fixed": "tokens" if self.positions is None else as_list(self.positions)}
        grouped = None if layers is None else {"fixed": as_list(layers)}
        return self._replace(layers=grouped, positions=positions, together=True)


@dataclass(frozen=True)
class Layers:
    labels: np.ndarray
    groups: list[list[Site]]
    is_dimension: bool = True  # heads that name their own layers have one group, and their result no `layer`

    @classmethod
    def parse(cls, layers: LayersLike, spec: ModelSpec, part: Part = Part.RESID) -> "Layers":
        if isinstance(layers, Mapping):
            labels = np.array([str(label) for label in layers], object)
            groups = [sorted({spec.site(layer, part) for layer in as_list(group)}) for group in layers.values()]
        else:
            sites = [spec.site(layer, part) for layer in as_list(range(spec.n_layers) if layers is None else layers)]
            labels, groups = layer_labels(site.number for site in sites), [[site] for site in sites]
        if not groups or not all(groups) or len(set(labels)) < len(labels):
            raise StreambankError("`layers` is empty, has an empty group, or names a layer twice. Name each cell once.")
        return cls(labels, groups)

    @property
    def sites(self) -> list[Site]:
        return sorted({site for group in self.groups for site in group})

    def without_dimension(self) -> "Layers":
        return replace(self, is_dimension=False)


@dataclass(frozen=True)
class Positions:
    cells: list[Position]
    ranges: dict[str, Ranges]  # by expression
    is_dimension: bool = True  # an edit that names its own tokens has one cell, and its result no `position`

    @classmethod
    def parse(cls, positions: PositionsLike, layout: Layout) -> "Positions":
        if isinstance(positions, str) and positions == "each":
            cells = [Position(i, [f"tokens[{i}]"]) for i in range(layout.lengths.max())]
        elif isinstance(positions, Mapping):
            cells = [Position(str(label), as_list(group)) for label, group in positions.items()]
        else:
            named = (list(layout.stored) or ["tokens[-1]"]) if positions is None else as_list(positions)
            cells = [Position(str(each), as_list(each)) for each in named]
        if not cells or not all(cell.expressions for cell in cells) or len({cell.label for cell in cells}) < len(cells):
            raise StreambankError(
                "`positions` is empty, or names one twice. Name each once, as in ['tokens[-1]'], or use 'each'."
            )
        return cls(cells, {each: layout.locate(each) for cell in cells for each in cell.expressions})

    def without_dimension(self) -> "Positions":
        return replace(self, is_dimension=False)

    @property
    def is_each(self) -> bool:
        return isinstance(self.cells[0].label, int)

    @property
    def labels(self) -> np.ndarray:
        return np.array([cell.label for cell in self.cells], np.int64 if self.is_each else object)

    def present(self, ranges: Mapping[str, Ranges] | None = None) -> np.ndarray:
        """(trial, position): whether each has tokens; in the trials' own ranges, or in these."""
        has = {expression: stop > start for expression, (start, stop) in (ranges or self.ranges).items()}
        return np.stack([np.all([has[each] for each in cell.expressions], 0) for cell in self.cells], 1)

    def first(self) -> np.ndarray:
        """(trial, position): the first token that is edited."""
        return np.stack([np.min([self.ranges[each][0] for each in cell.expressions], 0) for cell in self.cells], 1)


@dataclass(frozen=True)
class Grid:
    layers: Layers
    positions: Positions
    during_generation: bool
    shape: Mapping[str, int]  # of a token's values at its sites
    units: Units | None = None
    unit_axis: Mapping[str, np.ndarray] = field(default_factory=dict)  # `head` or `neuron`, if cells differ in that

    @classmethod
    def parse(cls, asked: Asked, positions: Positions, spec: ModelSpec) -> "Grid":
        part, named = asked.part, asked.units(spec)
        if named and named.layers:
            if asked.layers is not None:
                raise StreambankError(f"These {named.dim}s name their own layers. Leave `layers` out.")
            layers = Layers.parse({"named": named.layers}, spec, part).without_dimension()
        else:
            layers = Layers.parse(asked.layers, spec, part)
        grid = cls(layers, positions, asked.during_generation, spec.shape(part, [site.layer for site in layers.sites]))
        if named is None:
            return grid
        labels, units = named.sized(grid.shape)
        return replace(grid, units=units, unit_axis={} if asked.together else {named.dim: labels})

    @property
    def part(self) -> Part:
        """As users name it."""
        first = self.layers.sites[0].part
        return {Part.EMBED: Part.RESID, Part.ATTENTION: Part.PATTERN}.get(first, first)

    @property
    def width(self) -> int:
        return math.prod(self.shape.values())

    @property
    def axes(self) -> dict[str, np.ndarray]:
        """The dimensions that its cells give a result, and their labels."""
        layer = {"layer": self.layers.labels} if self.layers.is_dimension else {}
        position = {"position": self.positions.labels} if self.positions.is_dimension else {}
        return {**layer, **position, **self.unit_axis}

    @property
    def settings(self) -> dict[str, object]:
        """What a store records of it, besides its layers and positions."""
        if self.part == Part.RESID or (self.layers.sites[0].part == Part.ATTENTION and self.units is None):
            return {}
        return {"site": self.part.label, "units": self.units and fingerprint(self.units)}
