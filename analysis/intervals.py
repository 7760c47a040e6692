"""95% intervals that stay inside their metric's range."""

from typing import Any, NamedTuple

import numpy as np

from streambank.analysis.errors import Estimate

TAIL, Z = 0.025, 1.959964  # of a 95% interval
LEAST_UNEXPLAINED = 1e-6  # the solvers' own precision
HALVINGS = 30  # of a bisection, which leave an error of 1e-9
Interval = tuple[np.ndarray, np.ndarray]


class Range(NamedTuple):
    """The values that a metric can take in one trial."""

    low: Any = -np.inf
    high: float = np.inf
    jump: Any = 0.0  # for a metric that moves in steps, the largest: trials may all agree, and the next one differ

    @property
    def of_change(self) -> "Range":
        return Range(self.low - self.high, self.high - self.low, self.jump)


RATE = Range(0.0, 1.0, 1.0)


def t_quantile(freedom: Any) -> np.ndarray:
    from scipy.special import stdtrit

    distinct, which = np.unique(np.maximum(freedom, 1.0), return_inverse=True)
    return stdtrit(distinct, 1 - TAIL)[which].reshape(np.shape(freedom))


def standard_error(estimate: Estimate) -> np.ndarray:
    """The jackknife's, scaled up where the donors are few, so that as many errors cover as `n` would suggest."""
    return estimate.error * t_quantile(estimate.clusters - 1) / t_quantile(estimate.own_clusters - 1)


def unseen_share(count: Any) -> np.ndarray:
    """The largest share of a population that a sample of this size may well have missed."""
    return 1 - TAIL ** (1 / np.maximum(count, 1))


def mean_interval(estimate: Estimate, limits: Range) -> Interval:
    """A t interval, lengthened on the side of a long tail by the first two terms of Hall's transformation."""
    if limits is RATE:
        return rate_interval(estimate)
    t, least = t_quantile(estimate.clusters - 1), unseen_share(estimate.clusters) * limits.jump

    def reach(skew: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Towards one side, with this much room on the other. A sample often misses a long tail, so values that
        crowd against a limit are taken to be at least as skewed as a gamma distribution."""
        crowding = np.divide(2 * estimate.error, room, out=np.zeros(np.shape(room)), where=room > 0)
        lean = np.maximum(skew, crowding) * (2 * t**2 + 1) / 6
        lean = np.minimum(lean, t)  # beyond this, with very few clusters, the expansion does not hold
        return np.maximum(estimate.error * (t + lean + 5 / 3 * lean**2 / t), least)

    below, above = reach(-estimate.skew, limits.high - estimate.mean), reach(estimate.skew, estimate.mean - limits.low)
    low, high = np.maximum(estimate.mean - below, limits.low), np.minimum(estimate.mean + above, limits.high)
    return np.minimum(low, estimate.mean), np.maximum(high, estimate.mean)  # rounding can put a mean past its limit


def rate_interval(estimate: Estimate) -> Interval:
    """Korn and Graubard's: the exact binomial interval, for the number of independent trials that these are worth."""
    from scipy.special import betaincinv

    rate, variance = estimate.mean, estimate.error**2
    with np.errstate(invalid="ignore", divide="ignore"):
        worth = np.minimum(rate * (1 - rate) / variance, estimate.trials)
    worth = worth * (t_quantile(estimate.trials - 1) / t_quantile(estimate.clusters - 1)) ** 2
    worth = np.where((rate == 0) | (rate == 1) | np.isnan(variance), estimate.clusters, worth)
    hits, misses = rate * worth, (1 - rate) * worth
    low = np.where(rate == 0, 0, betaincinv(hits, misses + 1, TAIL))
    return low, np.where(rate == 1, 1, betaincinv(hits + 1, misses, 1 - TAIL))


def auroc_interval(auroc: np.ndarray, per_class: np.ndarray) -> Interval:
    """Newcombe's score interval: the true values from which this AUROC is within 1.96 of their own errors."""

    def is_plausible(true: np.ndarray) -> np.ndarray:
        spread = 1 + (per_class - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return (auroc - true) ** 2 <= Z**2 * true * (1 - true) * spread / per_class**2

    def edge(outside: Any) -> np.ndarray:
        inside = auroc
        for _ in range(HALVINGS):
            middle = (inside + outside) / 2
            plausible = is_plausible(middle)
            inside, outside = np.where(plausible, middle, inside), np.where(plausible, outside, middle)
        return inside

    return edge(0.0), edge(1.0)


def r_squared_interval(score: np.ndarray, trials: np.ndarray, folds: int) -> Interval:
    """For a mean of folds' R², if errors are normal: an interval on the logarithm of the share left unexplained.

    A fold's variance is taken about its own mean, which makes that share too large in a small fold.
    """
    unexplained = np.maximum(1 - score, LEAST_UNEXPLAINED)
    freedom = np.maximum(trials - 3 * folds, 0)  # the inverse of a variance of m values has a mean only for m > 3
    unbiased = unexplained * freedom / (freedom + folds * (1 + 2 * np.maximum(score, 0)))
    count = np.maximum(freedom, trials / 2)
    # The second term is what remains with no signal: the error of each fold's mean.
    spread = np.exp(Z * np.sqrt(4 * np.maximum(1 - unbiased, 0) / count + 2 * folds / count**2))
    return 1 - unexplained * spread, np.maximum(1 - unbiased / spread, score)
