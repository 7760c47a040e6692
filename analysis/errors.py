"""Means over trials that are not independent, and their standard errors: a cluster jackknife."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from streambank.analysis.probing.folds import codes, link


class Estimate(NamedTuple):
    """A mean in each cell, and what an interval needs to know of it."""

    mean: np.ndarray
    error: np.ndarray
    skew: np.ndarray  # of the mean
    trials: np.ndarray
    clusters: np.ndarray  # how many of equal size the clusters are worth
    own_clusters: np.ndarray  # the same, leaving donors aside


class _Spread(NamedTuple):
    variance: np.ndarray
    skew: np.ndarray
    clusters: np.ndarray


class _Partition:
    def __init__(self, keys: np.ndarray) -> None:
        numbers = codes(keys)
        self.order = np.argsort(numbers, kind="stable")
        self.starts = np.flatnonzero(np.diff(numbers[self.order], prepend=-1))

    def _sums(self, values: np.ndarray) -> np.ndarray:
        if len(self.starts) == len(values):
            return values
        return np.add.reduceat(values[self.order], self.starts, dtype=float)

    def spread(self, residuals: np.ndarray, known: np.ndarray) -> _Spread:
        """From how far the mean moves when each cluster is left out. For single trials, the variance is s²/n."""
        sizes, total = self._sums(known), known.sum(0)
        count = (sizes > 0).sum(0)
        moves = self._sums(residuals) / (total - sizes)
        squares = moves * moves
        sum_of_squares = squares.sum(0)
        return _Spread(
            np.where(count > 1, sum_of_squares * (count - 1) / count, np.nan),
            np.nan_to_num((squares * moves).sum(0) / sum_of_squares**1.5),
            total**2 / (sizes * sizes).sum(0),
        )


@dataclass(frozen=True)
class Clusters:
    """Trials that share a prompt or a group; crossed with those that share a donor."""

    own: _Partition
    donors: _Partition | None = None
    both: _Partition | None = None

    @classmethod
    def of(cls, result: xr.Dataset) -> "Clusters":
        names = ("prompt_id", "group_id", "donor_prompt_id", "donor")
        labels = {name: result.variables[name].values for name in names if name in result}
        prompts = labels["prompt_id"]
        keys = [prompts, *([labels["group_id"]] if "group_id" in labels else [])]
        if "donor_prompt_id" in labels:
            keys += _mutual_pairs(prompts, labels["donor_prompt_id"])
        own = link(keys, len(prompts))
        donated = labels.get("donor_prompt_id", labels.get("donor"))
        # One donor for all is a fixed value, as a steering vector is, and the error is for that donor.
        if donated is None or not (donors := codes(donated)).any():
            return cls(_Partition(own))
        return cls(_Partition(own), _Partition(donors), _Partition(own * len(own) + donors))

    def estimate(self, values: np.ndarray) -> Estimate:
        """The mean of (trial, ...) over trials, skipping NaN."""
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore", divide="ignore"):
            mean = np.where(known, values, 0).sum(0) / known.sum(0)
            residuals = np.where(known, values - mean, 0)
            spread = own = self.own.spread(residuals, known)
            if self.donors and self.both:
                spread = _crossed(own, self.donors.spread(residuals, known), self.both.spread(residuals, known))
        return Estimate(mean, np.sqrt(spread.variance), spread.skew, known.sum(0), spread.clusters, own.clusters)


def _crossed(own: _Spread, donors: _Spread, both: _Spread) -> _Spread:
    """Each way's variance, less what both count; and never less than either way alone."""
    variance = np.maximum(own.variance + donors.variance - both.variance, np.maximum(own.variance, donors.variance))
    skew = np.where(donors.variance > own.variance, donors.skew, own.skew)
    return _Spread(variance, skew, np.minimum(own.clusters, donors.clusters))


def _mutual_pairs(prompts: np.ndarray, donors: np.ndarray) -> list[np.ndarray]:
    """A key that joins A-from-B to B-from-A, if each prompt has one donor: a pair patched both ways is one sample."""
    own, other = np.split(codes(np.concatenate([prompts, donors])), 2)
    base = 2 * len(own)
    if len(np.unique(own * base + other)) > len(np.unique(own)):
        return []
    return [np.minimum(own, other) * base + np.maximum(own, other)]
