"""A probe grid's scores from its folds: means, the partition, 95% intervals and p-values."""

import numpy as np
import xarray as xr

from streambank.analysis.intervals import LEAST_UNEXPLAINED, Interval, Z, auroc_interval, r_squared_interval, t_quantile

CHANCE = 0.5  # of an AUROC; an R² has 0
GAIN_VARIANCE = 0.7  # of one trial, for each unit of gain; chosen with benchmarks/coverage.py
TIE = 1e-9  # scores this close are equal
# Each part of the partition, as a sum of scores with these signs; and how far from 0 it can be, for AUROCs.
_PARTS = {
    "unique": ({"joint_score": 1, "baseline_score": -1}, 1),
    "baseline_unique": ({"joint_score": 1, "score": -1}, 1),
    "shared": ({"score": 1, "baseline_score": 1, "joint_score": -1}, 1.5),
}


def _by_sample_size(scores: np.ndarray, worth: np.ndarray, is_auroc: np.ndarray) -> Interval:
    """The interval that any score of this size, from this many trials, has."""
    mean = scores.mean(-1)
    low, high = np.where(
        is_auroc, auroc_interval(mean.clip(0, 1), worth), r_squared_interval(mean, worth, scores.shape[-1])
    )
    return low, high


def _over_folds(scores: np.ndarray, least: Interval, limits: tuple[np.ndarray, np.ndarray | int]) -> list[np.ndarray]:
    """The mean and a t interval. A few folds can agree by chance, so it is never narrower than `least`."""
    count, mean = scores.shape[-1], scores.mean(-1)
    # Folds share training trials, so the variance takes Nadeau and Bengio's correction.
    margin = scores.std(-1, ddof=1) * np.sqrt(1 / count + 1 / (count - 1)) * t_quantile(count - 1)
    return [mean, np.minimum(mean - margin, least[0]).clip(*limits), np.maximum(mean + margin, least[1]).clip(*limits)]


def _gain_margin(gain: np.ndarray, worth: np.ndarray, is_auroc: np.ndarray) -> np.ndarray:
    """A gain rests on the trials in which two models differ, so as for a count, its variance grows with it.

    A sample may show no gain where there is one. Only constant activations add exactly nothing to an R².
    """
    unit = Z**2 * GAIN_VARIANCE / worth
    unseen = np.where(is_auroc, unit / 2, np.where(abs(gain) < TIE, LEAST_UNEXPLAINED, 0.5 / worth))
    return unseen + np.sqrt(unseen**2 + unit * abs(gain))


def _signed_sum(terms: dict[str, np.ndarray], signs: dict[str, int]) -> np.ndarray:
    return np.sum([sign * terms[name] for name, sign in signs.items()], 0)


def summarise(result: xr.Dataset, worth: xr.Variable) -> xr.Dataset:
    """`worth` is the number of independent trials behind each score or, for an AUROC, behind each class."""
    cells = {dim: size for dim, size in result.fold_score.sizes.items() if dim != "fold"}
    trials, is_auroc = worth.set_dims(cells).values, result.metric.variable.set_dims(cells).values == "auroc"
    names = [str(name).removeprefix("fold_") for name in result.data_vars if str(name).startswith("fold_")]
    by_fold = {name: result[f"fold_{name}"].transpose(*cells, "fold").values for name in names}
    least = {name: _by_sample_size(scores, trials, is_auroc) for name, scores in by_fold.items()}
    found = {name: _over_folds(by_fold[name], least[name], (np.where(is_auroc, 0, -np.inf), 1)) for name in names}
    for part, (signs, reach) in _PARTS.items() if "joint_score" in by_fold else ():
        scores = _signed_sum(by_fold, signs) - CHANCE * sum(signs.values()) * is_auroc[..., None]
        mean, limit = scores.mean(-1), np.where(is_auroc, reach, np.inf)
        # The scores' own errors can cancel no further than their sizes allow.
        uncancelled = _signed_sum({name: (high - low) / 2 for name, (low, high) in least.items()}, signs)
        margin = np.maximum(_gain_margin(mean, trials, is_auroc), abs(uncancelled))
        found[part] = _over_folds(scores, (mean - margin, mean + margin), (-limit, limit))
    suffixes = ("", "_low", "_high")
    variables = {name + suffix: (tuple(cells), each) for name in found for suffix, each in zip(suffixes, found[name])}
    summary = xr.Dataset(variables)
    if "null_score" in result:
        score = summary.score.variable
        grid = [dim for dim in cells if dim in ("layer", "position", "head")]
        best = result.null_score.variable.compute().max(grid)  # this corrects over the whole grid
        as_good = (~(score - TIE > best)).sum("shuffle")
        summary["p_value"] = ((1 + as_good) / (1 + result.sizes["shuffle"])).where(score.notnull())
    return summary
