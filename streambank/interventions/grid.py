"""The cells of a sweep: its layers, its positions, and their tokens in each trial."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.positions import Layout
from streambank.models import layer_labels
from streambank.workers.model.spec import ModelSpec

Ranges = tuple[np.ndarray, np.ndarray]


def as_list(value: Any) -> list[Any]:
    value = value.values if hasattr(value, "coords") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


@dataclass(frozen=True)
class Layers:
    labels: np.ndarray
    groups: list[list[int]]

    @classmethod
    def parse(cls, layers: Any, spec: ModelSpec) -> "Layers":
        if isinstance(layers, Mapping):
            labels = np.array([str(label) for label in layers], object)
            groups = [sorted({spec.layer(layer) for layer in as_list(group)}) for group in layers.values()]
        else:
            numbers = [spec.layer(layer) for layer in as_list(range(spec.n_layers) if layers is None else layers)]
            labels, groups = layer_labels(numbers), [[number] for number in numbers]
        if not groups or not all(groups) or len(set(labels)) < len(labels):
            raise StreambankError("`layers` is empty, has an empty group, or names a layer twice. Name each cell once.")
        return cls(labels, groups)


@dataclass(frozen=True)
class Positions:
    labels: np.ndarray
    groups: list[list[str]]
    ranges: dict[str, Ranges]  # by expression

    @classmethod
    def parse(cls, positions: Any, layout: Layout) -> "Positions":
        if isinstance(positions, str) and positions == "each":
            labels = np.arange(layout.lengths.max())
            groups = [[f"tokens[{i}]"] for i in labels]
        else:
            positions = list(layout.stored) if positions is None else positions
            cells = (
                positions.items() if isinstance(positions, Mapping) else [(each, each) for each in as_list(positions)]
            )
            labels, groups = (
                np.array([str(label) for label, _ in cells], object),
                [as_list(group) for _, group in cells],
            )
        if not groups or not all(groups) or len(set(labels)) < len(labels):
            raise StreambankError(
                "`positions` is empty, or names one twice. Name each once, as in ['tokens[-1]'], or use 'each'."
            )
        return cls(labels, groups, {each: layout.locate(each) for group in groups for each in group})

    @property
    def each(self) -> bool:
        return self.labels.dtype.kind == "i"

    def present(self) -> np.ndarray:
        """(trial, position)."""
        return np.stack([np.all([self.ranges[e][1] > self.ranges[e][0] for e in group], 0) for group in self.groups], 1)

    def first(self) -> np.ndarray:
        """(trial, position): the first token that is edited."""
        return np.stack([np.min([self.ranges[e][0] for e in group], 0) for group in self.groups], 1)

    def tokens(self, trial: int, position: int) -> list[np.ndarray]:
        return [np.arange(self.ranges[e][0][trial], self.ranges[e][1][trial]) for e in self.groups[position]]
