"""Selections of trials and sites that are written down rather than coded."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.probing.targets import column
from streambank.errors import StreambankError, listing
from streambank.store.plan import digest
from streambank.studies.config_files import Strict

_TESTS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt, "not": operator.ne}


class Selection(Strict):
    """Trials that meet `where` and are not in `exclude`; then `n`, at random or the `top` or `bottom` by a column."""

    where: dict[str, Any] = {}
    exclude: list[str] = []
    n: int | None = None
    top: str | None = None
    bottom: str | None = None
    seed: int = 0

    def rows(self, name: str, data: xr.Dataset, earlier: Mapping[str, np.ndarray]) -> np.ndarray:
        kept = np.ones(data.sizes["trial"], bool)
        for label, wanted in self.where.items():
            kept &= _meets(column(data, label), label, wanted)
        for other in self.exclude:
            if other not in earlier:
                raise StreambankError(f"The selection {name!r} excludes {other!r}, which is not defined above it.")
            kept &= ~data.prompt_id.to_series().isin(data.prompt_id.values[earlier[other]]).to_numpy()
        rows = np.random.default_rng([self.seed, int(digest(name), 16)]).permutation(np.flatnonzero(kept))
        if by := self.top or self.bottom:
            values = column(data, by)
            if (self.top and self.bottom) or self.n is None or values.dtype.kind not in "biuf":
                raise StreambankError(f"The selection {name!r} needs `n`, and one numeric column as `top` or `bottom`.")
            rows = values[rows].dropna().sort_values(ascending=not self.top, kind="stable").index.to_numpy()
        if not 0 < (len(rows) if self.n is None else self.n) <= len(rows):
            raise StreambankError(
                f"The selection {name!r} matches {len(rows)} trials, and n is {self.n}. Loosen it, or change n."
            )
        return np.sort(rows[: self.n])


def _meets(values: Any, label: str, wanted: Any) -> np.ndarray:
    if not isinstance(wanted, dict):
        return values.isin(wanted if isinstance(wanted, list) else [wanted]).to_numpy()
    try:
        return np.all([_TESTS[test](values, bound) for test, bound in wanted.items()], 0) & values.notna().to_numpy()
    except (KeyError, TypeError):
        raise StreambankError(
            f"Can't test {label!r} with {wanted}. Use {listing(_TESTS)}, with values of the column's type."
        ) from None


def select_sites(data: xr.Dataset, layers: Sequence[int | str] | None, positions: Sequence[str] | None) -> xr.Dataset:
    if "resid" not in data:
        raise StreambankError(f"This is a {data.attrs['kind']} result. Give a store of activations.")
    layers = layers and [
        each + data.attrs["n_layers"] if isinstance(each, int) and each < 0 else each for each in layers
    ]
    for dim, labels in (("layer", layers), ("position", positions)):
        stored = data[dim].values.tolist()
        if unknown := [label for label in labels or () if label not in stored]:
            raise StreambankError(f"The store has no {dim} {listing(unknown)}. It has: {listing(stored, 100)}.")
        data = data.isel({dim: [stored.index(label) for label in dict.fromkeys(labels)]}) if labels else data
    return data
