"""Heads and neurons as users name them: by number, as (layer, number) or "9.6", and in labelled groups."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from streambank.errors import StreambankError
from streambank.workers.jobs.cells import Units
from streambank.workers.model.sites import columns_of
from streambank.workers.model.spec import ModelSpec

UnitLike = int | str | tuple[int, int] | list[int]
UnitsLike = int | str | Iterable[UnitLike] | Mapping[str, int | str | Iterable[UnitLike]] | None
Group = dict[int | None, list[int]]  # numbers by layer; under None, those of every layer


def read_group(given: object, dim: str, spec: ModelSpec) -> list[tuple[int | None, int]]:
    """Each member's layer, if it names one, and its number."""
    advice = f"Give a list of numbers, as in [3, 5], or of (layer, {dim}) pairs, as in [(9, 6)] or ['9.6']."
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(each, Integral) for each in given):
        raise StreambankError(f"{given} may be two {dim}s, or a layer and a {dim}. {advice}")
    given = np.asarray(given).tolist() if hasattr(given, "shape") else given
    found: list[tuple[int | None, int]] = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        parts = list(map(int, each.split("."))) if isinstance(each, str) and re.fullmatch(r"\d+\.\d+", each) else each
        if isinstance(parts, tuple | list) and len(parts) == 2 and all(map(_is_whole, parts)):
            found.append((spec.site(parts[0]).layer, int(parts[1])))
        elif _is_whole(parts):
            found.append((None, int(parts)))  # type: ignore[arg-type]
        else:
            raise StreambankError(f"{each!r} is not a {dim}. {advice}")
    if len(set(found)) < len(found):
        raise StreambankError(f"A {dim} is named twice. {advice}")
    return found


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def require_units(numbers: Iterable[int], dim: str, count: int) -> None:
    if unknown := [each for each in numbers if not 0 <= each < count]:
        raise StreambankError(f"There is no {dim} {unknown[0]}. This site has {dim}s 0 to {count - 1}.")


@dataclass(frozen=True)
class NamedUnits:
    """The cells along `head` or `neuron`, before the site's size is known."""

    dim: str
    singles: list[int] | None = None  # each is a cell at every layer; with no groups either, all of them are
    groups: dict[str, Group] | None = None

    @classmethod
    def parse(cls, given: UnitsLike, dim: str, spec: ModelSpec, together: bool) -> "NamedUnits":
        if given is None:
            return cls(dim)
        is_labelled = isinstance(given, Mapping)
        labelled = given if isinstance(given, Mapping) else {"": given}
        members = {str(label): read_group(group, dim, spec) for label, group in labelled.items()}
        has_layer = {layer is not None for group in members.values() for layer, _ in group}
        if len(has_layer) != 1 or not all(members.values()):
            raise StreambankError(f"`{dim}s` is empty, or names the layer of only some. Name it for all, or for none.")
        if not is_labelled and not together:
            if has_layer == {False}:
                return cls(dim, singles=[number for _, number in members[""]])
            members = {f"{layer}.{number}": [(layer, number)] for layer, number in members[""]}
        groups: dict[str, Group] = {label: defaultdict(list) for label in members}
        for label, group in members.items():
            for layer, number in group:
                groups[label][layer].append(number)
        return cls(dim, groups=groups)

    @property
    def layers(self) -> list[int]:
        """Those that its members name."""
        return sorted({layer for group in (self.groups or {}).values() for layer in group if layer is not None})

    def sized(self, shape: Mapping[str, int]) -> tuple[np.ndarray, Units]:
        """The cells' labels, and their columns at a site of this shape."""
        count, width = shape[self.dim], shape.get("head_dim", 1)
        if self.groups is None:
            singles = np.arange(count) if self.singles is None else np.array(self.singles)
            require_units(self.singles or (), self.dim, count)
            return singles, Units(width, singles=singles)
        require_units(
            [each for group in self.groups.values() for own in group.values() for each in own], self.dim, count
        )
        columns = [
            {layer: columns_of(np.sort(own), width) for layer, own in group.items()} for group in self.groups.values()
        ]
        return np.array(list(self.groups), object), Units(width, groups=columns)
