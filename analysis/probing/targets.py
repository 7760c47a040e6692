"""Per-trial columns as probe targets and covariates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from streambank.errors import StreambankError, UnfitTargetError, listing
from streambank.values import is_missing

KINDS = ("continuous", "classes")


@dataclass(frozen=True)
class Target:
    name: str
    values: np.ndarray  # numbers, or class numbers; NaN where missing
    classes: list[str] | None

    @property
    def metric(self) -> str:
        return "r2" if self.classes is None else "auroc"

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.classes and len(self.classes) > 2 else 1

    def within(self, marks: np.ndarray, name: str) -> "Target":
        """This target, missing outside a named set of trials."""
        return replace(self, name=f"{self.name} in {name}", values=np.where(marks, self.values, np.nan))


def column(data: xr.Dataset, name: str) -> pd.Series:
    if not isinstance(name, str) or name not in data or data[name].dims != ("trial",):
        known = [str(key) for key, value in data.variables.items() if value.dims == ("trial",)]
        raise StreambankError(
            f"There is no per-trial column {name!r:.80}. There are: {listing(known, 40)}. "
            "Add one with ds.assign_coords(name=('trial', values)) or sb.add_labels."
        )
    return pd.Series(data[name].values)


def _read(data: xr.Dataset, name: str, as_classes: bool = False) -> pd.Series:
    """A column as numbers if it spells numbers or truth values, else as text; NaN where it is blank or NA."""
    series = column(data, name)
    if not pd.api.types.is_numeric_dtype(series):
        text = series.astype(object).where(series.notna(), "").map(str).str.strip()
        words, missing = text.str.lower(), text.map(is_missing).astype(bool)
        numbers = pd.to_numeric(words.map(lambda word: {"true": "1", "false": "0"}.get(word, word)), errors="coerce")
        spelled = numbers.notna().any() and (numbers.notna() | missing).all()
        odd = text[numbers.isna() & ~missing]
        if len(odd) and not as_classes and words.str.fullmatch(r"[-+]?[\d.,\s]*\d\s*%?").mean() > 0.5:
            raise StreambankError(
                f"{name!r} is mostly numbers, but trial {data.trial.values[odd.index[0]]} has {odd.iloc[0]!r}. Write "
                "numbers as 1234.5 and leave missing ones blank; or, if these are classes, pass kind='classes'."
            )
        # Two spellings of one number, such as 7 and 007, may be two classes.
        if not spelled or numbers[words.str.fullmatch(r"0\d+")].notna().any():
            return text.where(~missing)
        series = numbers
    if np.isinf(series := series.astype(float)).any():
        raise StreambankError(
            f"{name!r} is infinite in trial {data.trial.values[np.isinf(series)][0]}. Set it to NaN, or drop it."
        )
    return series


def read_target(data: xr.Dataset, name: str, kind: str | None, usable: np.ndarray) -> Target:
    if kind not in (None, *KINDS):
        raise StreambankError(f"Unknown kind {kind!r}. Use one of: {listing(KINDS)}.")
    series = _read(data, name, kind == "classes").where(usable)
    numeric, distinct = pd.api.types.is_numeric_dtype(series), series.nunique()
    if distinct < 2:
        state = "is constant" if distinct else "is missing"
        raise UnfitTargetError(
            f"The target {name!r} {state} in these trials, so there is nothing to predict. Check the column."
        )
    if kind == "continuous" and not numeric:
        raise StreambankError(
            f"{name!r} holds text, such as {series.dropna().iloc[0]!r}, so it can't be continuous. Fix those values."
        )
    if kind == "continuous" or (numeric and distinct > 2 and kind is None):
        return Target(name, series.to_numpy(float), None)
    codes, classes = pd.factorize(series, sort=True)
    return Target(name, np.where(codes < 0, np.nan, codes), [f"{c:.15g}" if numeric else c for c in classes])


def read_covariates(data: xr.Dataset, names: Sequence[str]) -> np.ndarray:
    """(trial, column), with a text column as one indicator per value. NaN where missing."""
    columns = [np.empty((data.sizes["trial"], 0))]
    for name in names:
        series = _read(data, name)
        if pd.api.types.is_numeric_dtype(series):
            columns.append(series.to_numpy(float)[:, None])
        elif series.nunique() > min(100, len(series) // 5):
            raise StreambankError(
                f"The covariate {name!r} is text with {series.nunique()} values. Make it numeric, or coarser."
            )
        else:
            columns.append(np.where(series.isna().to_numpy()[:, None], np.nan, pd.get_dummies(series).to_numpy(float)))
    return np.hstack(columns)
