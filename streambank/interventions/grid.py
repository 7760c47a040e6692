"""The cells of a sweep: its layers, its positions, and their tokens in each trial."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.positions import Layout
from streambank.models import layer_labels
from streambank.workers.jobs.cells import Position, Ranges
from streambank.workers.model.sites import Site
from streambank.workers.model.spec import ModelSpec

Layer = int | str
LayersLike = Layer | Iterable[Layer] | Mapping[str, Iterable[Layer]] | None
PositionsLike = str | Iterable[str] | Mapping[str, str | Iterable[str]] | None


def as_list(value: Any) -> list[Any]:
    value = value.values if hasattr(value, "coords") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


@dataclass(frozen=True)
class Layers:
    labels: np.ndarray
    groups: list[list[Site]]

    @classmethod
    def parse(cls, layers: LayersLike, spec: ModelSpec) -> "Layers":
        if isinstance(layers, Mapping):
            labels = np.array([str(label) for label in layers], object)
            groups = [sorted({spec.site(layer) for layer in as_list(group)}) for group in layers.values()]
        else:
            sites = [spec.site(layer) for layer in as_list(range(spec.n_layers) if layers is None else layers)]
            labels, groups = layer_labels(site.number for site in sites), [[site] for site in sites]
        if not groups or not all(groups) or len(set(labels)) < len(labels):
            raise StreambankError("`layers` is empty, has an empty group, or names a layer twice. Name each cell once.")
        return cls(labels, groups)

    @property
    def sites(self) -> list[Site]:
        return sorted({site for group in self.groups for site in group})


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
