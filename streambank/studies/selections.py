"""Selections of trials and sites that are written down rather than coded."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streambank.analysis.probing.targets import column
from streambank.analysis.sites import stored_sites
from streambank.errors import StreambankError, listing
from streambank.layers import layer_label
from streambank.store.plan import digest
from streambank.studies.config_files import TRUTH_WORDS, Strict
from streambank.values import cell_value, is_missing

_BOUNDS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt}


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


def _meets(values: pd.Series, label: str, wanted: Any) -> np.ndarray:
    if not isinstance(wanted, dict):
        return _is_among(values, label, wanted)
    kept = ~_gaps(values)
    try:
        for test, bound in wanted.items():
            kept &= ~_is_among(values, label, bound) if test == "not" else _BOUNDS[test](values, bound).to_numpy()
    except (KeyError, TypeError):
        raise StreambankError(
            f"Can't test {label!r} with {wanted}. Use {listing([*_BOUNDS, 'not'])}, with values of the column's type."
        ) from None
    return kept


def _is_among(values: pd.Series, label: str, wanted: Any) -> np.ndarray:
    """Which trials have a value, or one of a list of them. One that no trial has is most likely a slip."""
    found = np.zeros(len(values), bool)
    for value in wanted if isinstance(wanted, list) else [wanted]:
        equal = _equals(values, value)
        if value is not None and not equal.any():
            raise StreambankError(
                f"The column {label!r} never has the value {value!r}. It has: "
                f"{listing(map(repr, values.drop_duplicates().tolist()), 10)}. Use one of those, with text in quotes."
            )
        found |= equal
    return found


def _equals(values: pd.Series, value: Any) -> np.ndarray:
    """YAML gives a value its type by its look, so it is read again as the column's type."""
    if value is None:
        return _gaps(values)
    if values.dtype.kind in "biuf":
        number = TRUTH_WORDS.get(value.lower(), cell_value(value)) if isinstance(value, str) else value
        return _gaps(values) if number is None else np.array([each == number for each in values])
    if isinstance(value, bool | int | float):
        return np.array([isinstance(text, str) and _spells(text, value) for text in values])
    return (values == str(value)).to_numpy()


def _spells(text: str, value: bool | float) -> bool:
    found = cell_value(text)
    return found == value and isinstance(found, bool) == isinstance(value, bool)


def _gaps(values: pd.Series) -> np.ndarray:
    return np.array([is_missing(value) if isinstance(value, str) else pd.isna(value) for value in values], bool)


def select_sites(data: xr.Dataset, layers: Sequence[int | str] | None, positions: Sequence[str] | None) -> xr.Dataset:
    if not stored_sites(data):
        raise StreambankError(f"This is a {data.attrs['kind']} result. Give a store of activations.")
    layers = layers and [layer_label(each, data.attrs["n_layers"]) for each in layers]
    for dim, labels in (("layer", layers), ("position", positions)):
        if labels is None:
            continue
        if not labels:
            raise StreambankError(f"`{dim}s` is empty. Name at least one, or leave it out for all.")
        stored = data[dim].values.tolist()
        if unknown := [label for label in labels if label not in stored]:
            raise StreambankError(f"The store has no {dim} {listing(unknown)}. It has: {listing(stored, 100)}.")
        data = data.isel({dim: [stored.index(label) for label in dict.fromkeys(labels)]})
    return data
