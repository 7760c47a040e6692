"""How well stated confidence matches accuracy."""

from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.errors import Estimate
from streambank.analysis.intervals import auroc_interval, rate_interval
from streambank.analysis.scoring import auroc
from streambank.errors import StreambankError


def calibration(confidence: Any, correct: Any, bins: int = 10) -> xr.Dataset:
    """Expected calibration error over equal bins of [0, 1], AUROC with its interval, and the curve for `sb.plot`.

    Trials where either is NaN are left out; `n` counts the rest.
    """
    if all(isinstance(each, xr.DataArray) and "trial" in each.indexes for each in (confidence, correct)) and (
        not confidence.indexes["trial"].equals(correct.indexes["trial"])
    ):
        raise StreambankError(
            "`confidence` and `correct` are for different trials. Select the same ones, in one order."
        )
    stated, right = np.asarray(confidence, float), np.asarray(correct, float)
    if stated.ndim != 1 or stated.shape != right.shape:
        raise StreambankError(
            f"`confidence` has shape {stated.shape} and `correct` {right.shape}. Give one of each per trial."
        )
    known = ~np.isnan(stated + right)
    stated, right = stated[known], right[known]
    if not len(stated) or stated.min() < 0 or stated.max() > 1 or not np.isin(right, (0, 1)).all():
        raise StreambankError(
            "Calibration needs confidences from 0 to 1, and `correct` of 0 or 1. Divide percentages by 100."
        )
    which = np.minimum((stated * bins + 1e-6).astype(int), bins - 1)
    count = np.bincount(which, minlength=bins)
    accuracy, mean = (np.bincount(which, each, bins) / np.where(count, count, np.nan) for each in (right, stated))
    error = np.sqrt(accuracy * (1 - accuracy) / count.clip(1))
    low, high = rate_interval(Estimate(accuracy, error, np.zeros(bins), count, count, count))
    curve = {
        "count": count,
        "accuracy": accuracy,
        "mean_confidence": mean,
        "accuracy_se": error,
        "accuracy_low": low,
        "accuracy_high": high,
    }
    summary = {
        "ece": np.nansum(count * np.abs(accuracy - mean)) / len(stated),
        **_auroc(right, stated),
        "n": len(stated),
    }
    return xr.Dataset(
        {name: ("bin", values) for name, values in curve.items()} | summary, {"bin": (np.arange(bins) + 0.5) / bins}
    )


def _auroc(right: np.ndarray, stated: np.ndarray) -> dict[str, float]:
    """With a score interval, which has width even when a few trials happen to be in perfect order."""
    area = auroc(right[:, None], stated[:, None])
    low = high = np.nan
    if not np.isnan(area):
        per_class = 2 * right.sum() * (1 - right).sum() / len(right)  # the harmonic mean of the classes' sizes
        low, high = map(float, auroc_interval(np.array(area), per_class))
    return {"auroc": area, "auroc_low": low, "auroc_high": high}
