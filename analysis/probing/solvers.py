"""Ridge and L2 logistic regression, each with its penalty chosen inside the training fold.

Ridge minimises |y - Zw - F beta|^2 + penalty * |w|^2, and logistic regression the summed log-loss plus
penalty / 2 * |w|^2: scikit-learn's `alpha`, and 1 / `C`. F holds the intercept and any covariates, unpenalised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streambank.analysis.probing.descent import Columns, Loss, chances, flat, logistic, minimise, point, squared
from streambank.analysis.probing.designs import Design, Smoother
from streambank.analysis.probing.folds import members_by_size
from streambank.analysis.scoring import auroc

TUNING, FINAL = 1e-3, 1e-7  # tolerances of `minimise`
COLUMN_VALUES = 1 << 22


class Fit(NamedTuple):
    theta: np.ndarray  # (parameter, column, output)
    beta: np.ndarray  # (fixed column, column, output)
    penalty: np.ndarray
    converged: np.ndarray


class Training(NamedTuple):
    """What a fold's fits share."""

    design: Design
    fixed: np.ndarray  # orthonormal, the intercept first
    penalties: np.ndarray
    groups: np.ndarray
    inner_folds: Callable[[], np.ndarray]


def ridge(training: Training, y: np.ndarray, covariates: np.ndarray) -> Fit:
    """Fit each column of y (trial, column), with the covariates where `covariates` is true.

    The penalty is chosen by exact leave-one-group-out error, or by the inner folds where that would not fit in memory.
    """
    design, fixed, penalties = training[:3]
    count, members = y.shape[1], members_by_size(training.groups)
    centre, unit = y.mean(0), np.where(y.std(0) > 0, y.std(0), 1)
    y = (y - centre) / unit
    leave_out = len(penalties) > 1 and design.can_leave_out(members[-1].shape[1])
    chosen = np.zeros(count, int)
    if len(penalties) > 1 and not leave_out:
        chosen = np.concatenate(
            [_tune(training, squared, y[:, c, None], covariates[c])[0] for c in _batches(training, y[..., None])]
        )
    least, fit = np.full(count, np.inf), None
    for i, smoother in enumerate(design.smoothers(np.hstack([y, fixed]), penalties)):
        fit = fit or Fit(
            np.zeros((len(smoother.theta), count, 1)),
            np.zeros((fixed.shape[1], count, 1)),
            np.zeros(count),
            np.ones(count, bool),
        )
        blocks = [(rows, smoother.blocks(rows)) for rows in members] if leave_out else []
        for width, group in [(1, np.flatnonzero(~covariates)), (fixed.shape[1], np.flatnonzero(covariates))]:
            theta, beta, error = _free_fixed(smoother, fixed[:, :width], group, count, blocks)
            error = error if leave_out else (chosen[group] != i).astype(float)
            better = ~(error >= least[group])
            won = group[better]
            least[won], fit.penalty[won] = error[better], penalties[i]
            fit.theta[:, won, 0], fit.beta[:width, won, 0] = theta[:, better] * unit[won], beta[:, better] * unit[won]
    assert fit is not None
    fit.beta[0, :, 0] += centre / fixed[0, 0]
    return fit


def _free_fixed(
    smoother: Smoother, fixed: np.ndarray, wanted: np.ndarray, count: int, blocks: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Parameters and leave-out error with `fixed` unpenalised, from a smoother applied to [y, F]."""
    own = slice(count, count + fixed.shape[1])
    left = smoother.residual[:, own]
    inverse = np.linalg.inv(fixed.T @ left)
    beta = inverse @ (fixed.T @ smoother.residual[:, wanted])
    residual, error = smoother.residual[:, wanted] - left @ beta, np.zeros(len(wanted))
    for rows, block in blocks if len(wanted) else ():
        block = block * (1 + 1e-9) - left[rows] @ inverse @ left[rows].swapaxes(1, 2)
        held_out = residual[rows] / block if rows.shape[1] == 1 else np.linalg.solve(block, residual[rows])
        error += (held_out**2).sum((0, 1))
    return smoother.theta[:, wanted] - smoother.theta[:, own] @ beta, beta, error


def logistic_regression(training: Training, y: np.ndarray, covariates: np.ndarray) -> Fit:
    """Fit each column of y (trial, column, output), which is 0 or 1. The penalty is chosen by inner-fold AUROC."""
    design, fixed, penalties = training[:3]
    parts = []
    for batch in _batches(training, y):
        chosen, start, tuned = np.zeros(len(batch), int), None, np.ones(len(batch), bool)
        if len(penalties) > 1:
            chosen, theta, beta, tuned = _tune(training, logistic, y[:, batch], covariates[batch])
            start = point(design, fixed.astype(design.dtype), theta, beta)
        weight = np.ones((design.trials, len(batch), 1))
        columns = Columns(y[:, batch], weight, penalties[chosen][None, :, None], _free(fixed, covariates[batch]))
        found, converged = minimise(design, fixed, logistic, columns, start, FINAL)
        parts.append(Fit(found.theta, found.beta, penalties[chosen], converged & tuned))
    return Fit(*(np.concatenate(each, min(each[0].ndim - 1, 1)) for each in zip(*parts)))


def _batches(training: Training, y: np.ndarray) -> list[np.ndarray]:
    step = max(1, COLUMN_VALUES // (3 * len(training.penalties) * y[:, 0].size))
    return np.split(np.arange(y.shape[1]), np.arange(step, y.shape[1], step))


def _free(fixed: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    return ((np.arange(fixed.shape[1])[:, None] == 0) | covariates)[..., None]


def _tune(training: Training, loss: Loss, y: np.ndarray, covariates: np.ndarray) -> tuple[Any, ...]:
    """Solve every penalty on every inner fold at once. Gives the best penalty's number, parameters and convergence."""
    design, fixed, penalties = training[:3]
    inner = training.inner_folds()
    shape = (y.shape[1], len(penalties), int(inner.max()) + 1)
    target, penalty, fold = np.indices(shape).reshape(3, -1)
    weight = (inner[:, None] != fold)[..., None]
    columns = Columns(y[:, target], weight, penalties[penalty][None, :, None], _free(fixed, covariates[target]))
    found, converged = minimise(design, fixed, loss, columns, None, TUNING)
    error = (
        (((found.f if loss is squared else chances(found.f)) - columns.y) ** 2 * ~weight)
        .sum((0, 2))
        .reshape(shape)
        .sum(2)
    )
    ranking = np.zeros(len(target))
    for c in range(len(target)) if loss is logistic else ():
        held_out = inner == fold[c]
        ranking[c] = np.nan_to_num(auroc(columns.y[held_out, c], found.f[held_out, c]), nan=0.5)
    chosen = np.lexsort((error, -ranking.reshape(shape).sum(2).round(9)))[:, 0]

    def at_best(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), *shape, y.shape[2])[:, np.arange(shape[0]), chosen].mean(2)

    return chosen, at_best(found.theta), at_best(found.beta), converged.reshape(shape).all((1, 2))


def fixed_columns(covariates: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The intercept and the covariates for all trials, made orthonormal on the training ones."""
    centred = covariates - covariates[train].mean(0)
    varies = np.ptp(covariates[train], axis=0) > 0
    centred = centred[:, varies] / centred[train][:, varies].std(0)
    _, sizes, turn = np.linalg.svd(centred[train], full_matrices=False)
    kept = sizes > 1e-7 * sizes.max(initial=0)
    return np.hstack([np.full((len(covariates), 1), len(train) ** -0.5), centred @ turn[kept].T / sizes[kept]])


def predict(design: Design, fit: Fit, fixed: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(row, column, output): values, or log-odds. `fixed` has just these rows."""
    return flat(lambda theta: design.predict(theta, rows), fit.theta) + flat(fixed.__matmul__, fit.beta)
