"""Ridge and L2 logistic regression, each with its penalty chosen inside the training fold.

Ridge minimises |y - Zw - F beta|^2 + penalty * |w|^2, and logistic regression the summed log-loss plus
penalty / 2 * |w|^2: scikit-learn's `alpha`, and 1 / `C`. F holds the intercept and any covariates, unpenalised.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from streambank.analysis.probing.descent import Columns, Loss, chances, flat, logistic, minimise, point, squared
from streambank.analysis.probing.designs import Design, Dual, Smoother
from streambank.analysis.probing.folds import members_by_size
from streambank.analysis.probing.search import PenaltySearch
from streambank.analysis.scoring import auroc

TUNING, FINAL = 1e-3, 1e-7  # tolerances of `minimise`
COLUMN_VALUES = 1 << 22  # predictions in one solve, which shares its passes over the features among them
CLASS_VALUES = 1 << 20  # the same for many classes, where one model already has many outputs to share them among
VALUE_BYTES = 260  # what a solve holds for each prediction, measured in float64
INNER_FOLDS = 3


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
    search: PenaltySearch  # of the earlier folds


def ridge(training: Training, y: np.ndarray, covariates: np.ndarray) -> Fit:
    """Fit each column of y (trial, column), with the covariates where `covariates` is true.

    The penalty is chosen by exact leave-one-group-out error, or by the inner folds where that would not fit in memory.
    """
    design, fixed, penalties = training[:3]
    count, members = y.shape[1], members_by_size(training.groups)
    centre, unit = y.mean(0), np.where(y.std(0) > 0, y.std(0), 1)
    y = (y - centre) / unit
    errors = np.zeros((len(penalties), count))
    steps: Iterable[int] = range(len(penalties))
    leave_out = len(penalties) > 1 and design.can_leave_out(members[-1].shape[1])
    if leave_out and design.is_costly:
        steps = training.search.steps(errors)
    if len(penalties) > 1 and not leave_out:
        batches = _batches(training, y[..., None])
        chosen = np.concatenate([_tune(training, squared, y[:, c, None], covariates[c])[0] for c in batches])
        errors[:] = np.arange(len(penalties))[:, None] != chosen
        steps = np.unique(chosen).tolist()
    smoother_at, least = design.smoother(np.hstack([y, fixed])), np.full(count, np.inf)
    parameters = design.trials if isinstance(design, Dual) else design.raw.width
    theta, beta = np.zeros((parameters, count)), np.zeros((fixed.shape[1], count))
    penalty = np.zeros(count)
    for i in steps:
        smoother = smoother_at(float(penalties[i]))
        blocks = [(rows, smoother.blocks(rows)) for rows in members] if leave_out else []
        for width, group in [(1, np.flatnonzero(~covariates)), (fixed.shape[1], np.flatnonzero(covariates))]:
            own_theta, own_beta, error = _free_fixed(smoother, fixed[:, :width], group, count, blocks)
            errors[i, group] += error
            better = ~(errors[i, group] >= least[group])
            won = group[better]
            least[won], penalty[won] = errors[i, won], penalties[i]
            theta[:, won], beta[:width, won] = own_theta[:, better], own_beta[:, better]
    theta, beta = theta * unit, beta * unit
    beta[0] += centre / fixed[0, 0]
    return Fit(theta[..., None], beta[..., None], penalty, np.ones(count, bool))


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
    step = max(1, COLUMN_VALUES // (INNER_FOLDS * len(training.penalties) * y[:, 0].size))
    return np.split(np.arange(y.shape[1]), np.arange(step, y.shape[1], step))


def _models_at_once(trials: int, outputs: int, models: int) -> int:
    """How many of a batch's inner models go in one solve: all, unless there are many classes."""
    return models if outputs == 1 else min(models, max(1, models // outputs, CLASS_VALUES // (trials * outputs)))


def solver_bytes(trials: int, parameters: int, columns: int, outputs: int, penalties: int) -> int:
    """The most memory that fitting these columns takes, besides the design."""
    each = INNER_FOLDS * penalties
    batch = min(columns, max(1, COLUMN_VALUES // (each * trials * outputs)))
    models = max(batch, _models_at_once(trials, outputs, batch * each if penalties > 1 else 1))
    return trials * outputs * VALUE_BYTES * models + 8 * outputs * (trials + parameters) * (
        2 * columns + batch * penalties
    )


def _free(fixed: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    return ((np.arange(fixed.shape[1])[:, None] == 0) | covariates)[..., None]


def _tune(training: Training, loss: Loss, y: np.ndarray, covariates: np.ndarray) -> tuple[Any, ...]:
    """Solve every penalty on every inner fold. Gives the best penalty's number, parameters and convergence."""
    design, fixed, penalties = training[:3]
    inner = training.inner_folds()
    shape = (y.shape[1], len(penalties), int(inner.max()) + 1)
    targets, numbers, folds = np.indices(shape).reshape(3, -1)
    error, ranking, converged = np.zeros(len(targets)), np.zeros(len(targets)), np.zeros(len(targets), bool)
    sums: list[np.ndarray] = []  # of theta and of beta over the inner folds: (parameter, target, penalty, output)
    step = _models_at_once(len(y), y.shape[2], len(targets))
    for models in np.split(np.arange(len(targets)), np.arange(step, len(targets), step)):
        target, number, fold = targets[models], numbers[models], folds[models]
        weight = (inner[:, None] != fold)[..., None]
        columns = Columns(y[:, target], weight, penalties[number][None, :, None], _free(fixed, covariates[target]))
        found, converged[models] = minimise(design, fixed, loss, columns, None, TUNING)
        error[models] = (((found.f if loss is squared else chances(found.f)) - columns.y) ** 2 * ~weight).sum((0, 2))
        for c, model in enumerate(models) if loss is logistic else ():
            held_out = inner == fold[c]
            ranking[model] = np.nan_to_num(auroc(columns.y[held_out, c], found.f[held_out, c]), nan=0.5)
        parameters = found.theta, found.beta
        sums = sums or [np.zeros((len(each), *shape[:2], y.shape[2]), each.dtype) for each in parameters]
        for total, values in zip(sums, parameters):
            for own in fold == np.arange(shape[2])[:, None]:
                total[:, target[own], number[own]] += values[:, own]
    chosen = np.lexsort((error.reshape(shape).sum(2), -ranking.reshape(shape).sum(2).round(9)))[:, 0]
    theta, beta = (total[:, np.arange(shape[0]), chosen] / shape[2] for total in sums)
    return chosen, theta, beta, converged.reshape(shape).all((1, 2))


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
