"""95% intervals that stay inside their metric's range."""

from typing import Any, NamedTuple

import numpy as np

from streambank.analysis.errors import Estimate

TAIL = 0.025
Interval = tuple[np.ndarray, np.ndarray]


class Range(NamedTuple):
    """The values that a metric can take in one trial."""

    low: float = -np.inf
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


def unseen_share(count: Any) -> np.ndarray:
    """The largest share of a population that a sample of this size may well have missed."""
    return 1 - TAIL ** (1 / np.maximum(count, 1))


def mean_interval(estimate: Estimate, limits: Range) -> Interval:
    """A t interval, lengthened on the side of a long tail by the first term of the Cornish-Fisher expansion."""
    if limits is RATE:
        return rate_interval(estimate)
    t = t_quantile(estimate.clusters - 1)
    lean = estimate.skew * (2 * t**2 + 1) / 6
    least = unseen_share(estimate.clusters) * limits.jump
    below, above = (np.maximum(estimate.error * (t + np.maximum(side, 0)), least) for side in (-lean, lean))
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
