"""Scores of held-out predictions."""

import numpy as np


def auroc(y: np.ndarray, scores: np.ndarray) -> float:
    """For (trial, output) labels of 0 or 1 and log-odds: one output, or the mean of each class against the rest.

    Ties count half. It is never flipped, and is NaN if no class has both kinds of trial.
    """
    if y.shape[1] > 1:
        scores = scores - np.logaddexp.reduce(scores, 1, keepdims=True)
    found = []
    for labels, values in zip(y.T.astype(bool), scores.T):
        positive, negative = values[labels], np.sort(values[~labels])
        if len(positive) and len(negative):
            below = np.searchsorted(negative, positive, "left") + np.searchsorted(negative, positive, "right")
            found.append(below.sum() / (2 * len(positive) * len(negative)))
    return float(np.mean(found)) if found else np.nan


def r_squared(y: np.ndarray, predicted: np.ndarray) -> float:
    """NaN if `y` is constant."""
    spread = ((y - y.mean()) ** 2).sum()
    return float(1 - ((y - predicted) ** 2).sum() / spread) if spread else np.nan


def one_hot(codes: np.ndarray, classes: int) -> np.ndarray:
    """Class numbers with a last axis of outputs: one for two classes, else one for each."""
    return (codes[..., None] == (np.arange(classes) if classes > 2 else 1)).astype(np.float32)
