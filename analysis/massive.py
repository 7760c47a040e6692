"""The rare trials whose activations are so large that they alone would decide a result."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from streambank.errors import listing

log = logging.getLogger("streambank")
RATIO = 10  # ordinary tokens are within three times the median norm; a prompt's first token can be at forty
RARE = 0.15  # more trials than this share are a population, which a result should reflect


def massive_trials(norms: np.ndarray) -> np.ndarray:
    """For (trial, ...) norms, whether each is among a few that are over `RATIO` times their site's median."""
    median = np.median(norms, 0)
    large = (norms > RATIO * median) & (median > 0)
    return large & (large.sum(0) <= max(1, RARE * len(norms)))


def report_massive(trials: Sequence[Any] | np.ndarray) -> list[Any]:
    """Log the trials that were left out at some site, and give each of them once."""
    named = list(dict.fromkeys(np.asarray(trials).tolist()))
    if named:
        log.warning(
            "Left out where their norm is over %d times the median: trial %s. keep_massive=True keeps them.",
            RATIO,
            listing(named, 10),
        )
    return named
