"""A probe grid's scores from its folds: means, the partition, 95% intervals and p-values."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from streambank.analysis.intervals import auroc_interval, r_squared_interval, t_quantile

CHANCE = 0.5  # of an AUROC; an R² has 0
# Each part of the partition, as a sum of scores with these signs; and its range, for AUROCs.
_PARTS = {
    "unique": ({"joint_score": 1, "baseline_score": -1}, (-1, 1)),
    "baseline_unique": ({"joint_score": 1, "score": -1}, (-1, 1)),
    "shared": ({"score": 1, "baseline_score": 1, "joint_score": -1}, (-1.5, 1.5)),
}


class _Interval(NamedTuple):
    low: xr.DataArray
    high: xr.DataArray


def _by_sample_size(scores: xr.DataArray, worth: xr.DataArray) -> _Interval:
    """The interval that any score of this size, from this many trials, has."""
    mean, is_auroc, both = scores.mean("fold", skipna=False), scores.metric == "auroc", [(), ()]
    aurocs = xr.apply_ufunc(auroc_interval, mean.clip(0, 1), worth, output_core_dims=both)
    shares = xr.apply_ufunc(r_squared_interval, mean, worth, scores.sizes["fold"], output_core_dims=both)
    return _Interval(*(auroc.where(is_auroc, share) for auroc, share in zip(aurocs, shares)))


def _report(name: str, scores: xr.DataArray, least: _Interval, limits: tuple[float, float]) -> dict[str, xr.DataArray]:
    """A t interval over folds. A few folds can agree by chance, so it is never narrower than `least`."""
    count, mean, is_auroc = scores.sizes["fold"], scores.mean("fold", skipna=False), scores.metric == "auroc"
    # Folds share training trials, so the variance takes Nadeau and Bengio's correction.
    margin = scores.std("fold", ddof=1, skipna=False) * np.sqrt(1 / count + 1 / (count - 1)) * t_quantile(count - 1)
    low = (mean - margin).clip(max=least.low).clip(min=xr.where(is_auroc, limits[0], -np.inf))
    high = (mean + margin).clip(min=least.high).clip(max=xr.where(is_auroc | (name not in _PARTS), limits[1], np.inf))
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def _signed_sum(terms: dict[str, xr.DataArray], signs: dict[str, int]) -> xr.DataArray:
    first, *others = (sign * terms[name] for name, sign in signs.items())
    return sum(others, first)


def summarise(result: xr.Dataset, worth: xr.DataArray) -> xr.Dataset:
    """`worth` is the number of independent trials behind each score or, for an AUROC, behind each class."""
    names = [str(name).removeprefix("fold_") for name in result.data_vars if str(name).startswith("fold_")]
    by_fold = {name: result[f"fold_{name}"].compute() for name in names}
    least = {name: _by_sample_size(scores, worth) for name, scores in by_fold.items()}
    found: dict[str, xr.DataArray] = {}
    for name, scores in by_fold.items():
        found |= _report(name, scores, least[name], (0, 1))
    for part, (signs, limits) in _PARTS.items() if "joint_score" in by_fold else ():
        scores = _signed_sum(by_fold, signs) - CHANCE * sum(signs.values()) * (result.metric == "auroc")
        # The scores' errors can cancel no further than their sizes allow, and one trial can always move a score.
        uncancelled = _signed_sum({name: (high - low) / 2 for name, (low, high) in least.items()}, signs)
        mean, margin = scores.mean("fold", skipna=False), abs(uncancelled).clip(min=1 / worth)
        found |= _report(part, scores, _Interval(mean - margin, mean + margin), limits)
    if "null_score" in result:
        best = result.null_score.compute().max(["layer", "position"])  # the maximum corrects over the whole grid
        as_good = (~(found["score"] - 1e-9 > best)).sum("shuffle")
        found["p_value"] = ((1 + as_good) / (1 + result.sizes["shuffle"])).where(found["score"].notnull())
    return xr.Dataset(found)
