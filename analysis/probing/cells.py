"""One probe job: read a cell once, and cross-validate every target, partition and shuffle on it."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from streambank.analysis.massive import massive_trials
from streambank.analysis.probing.descent import chances
from streambank.analysis.probing.designs import Design, is_dual, make_design
from streambank.analysis.probing.folds import assign_folds, codes
from streambank.analysis.probing.matrices import BLOCK_BYTES, SPILL_BYTES, Device, Matrix, row_blocks
from streambank.analysis.probing.search import PenaltySearch
from streambank.analysis.probing.solvers import (
    INNER_FOLDS,
    Fit,
    Training,
    fixed_columns,
    logistic_regression,
    predict,
    ridge,
    solver_bytes,
)
from streambank.analysis.probing.targets import Target
from streambank.analysis.scoring import auroc, one_hot, r_squared
from streambank.analysis.sites import BATCH_NOISE, load, require_finite


@dataclass(frozen=True)
class Site:
    values: Any  # (trial, hidden), perhaps lazy
    name: str
    constant: bool  # every trial has the same tokens up to here


def read_sites(sites: Sequence[Site], wanted: np.ndarray) -> Matrix:
    """The wanted trials, with the sites side by side."""

    def read(site: Site, rows: slice) -> np.ndarray:
        values = load(site.values[rows])
        values = (values if wanted[rows].all() else values[wanted[rows]]).astype(
            np.result_type(values, np.float32), copy=False
        )
        require_finite(values, site.name)
        if site.constant and len(values) and values.var(0).mean() < BATCH_NOISE**2 * (values**2).mean():
            return np.zeros_like(values)
        return values

    blocks = row_blocks(len(wanted), sum(site.values.shape[1] for site in sites))
    found = ([read(site, rows) for site in sites] for rows in blocks)
    return Matrix((parts[0] if len(parts) == 1 else np.hstack(parts) for parts in found), spill=len(blocks) > 1)


def memory_needed(trials: int, width: int, columns: int, outputs: int, penalties: int) -> int:
    """For a cell with this many columns of labels, each with `outputs` predictions for a trial."""
    side = trials if is_dual(trials * 4 // 5, width) else width
    cell = 4 * trials * width
    return (
        (4 * cell if cell <= SPILL_BYTES else 8 * BLOCK_BYTES)
        + 40 * side**2
        + solver_bytes(trials, width, columns, outputs, penalties)
    )


@dataclass(frozen=True)
class Problem:
    """Targets that are known on the same trials, and so can share each fold's algebra."""

    rows: np.ndarray  # among the trials that are read
    numbers: list[int]  # of the targets
    targets: list[Target]  # their values are (row, 1 + shuffle): the labels, then each shuffle of them
    covariates: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    strata: np.ndarray
    penalties: np.ndarray
    seed: int
    _inner: dict[int, np.ndarray] = field(default_factory=dict, compare=False)

    def only(self, kept: np.ndarray) -> "Problem":
        """The same problem on some of its rows."""
        if kept.all():
            return self
        per_row = {name: getattr(self, name)[kept] for name in ("rows", "covariates", "groups", "folds", "strata")}
        targets = [replace(target, values=target.values[kept]) for target in self.targets]
        return replace(self, targets=targets, _inner={}, **per_row)

    def _inner_folds(self, fold: int) -> np.ndarray:
        if fold not in self._inner:
            train = self.folds != fold
            self._inner[fold] = assign_folds(self.groups[train], self.strata[train], INNER_FOLDS, self.seed + 1)
        return self._inner[fold]

    def fit(
        self,
        raw: Matrix,
        fold: int,
        models: Sequence[bool],
        device: Device,
        shuffled: bool,
        search: PenaltySearch | None = None,
    ) -> "FoldFit":
        """Fit all trials outside a fold: one model with, or without, the covariates for each of `models`."""
        try:
            return FoldFit(self, raw, fold, models, device, shuffled, search or PenaltySearch(), precise=False)
        except device.xp.linalg.LinAlgError:  # float32 was too coarse for this data
            return FoldFit(self, raw, fold, models, device, shuffled, PenaltySearch(), precise=True)


class FoldFit:
    """For each target, a `Fit` whose columns are the models, then the shuffles."""

    def __init__(
        self,
        problem: Problem,
        raw: Matrix,
        fold: int,
        models: Sequence[bool],
        device: Device,
        shuffled: bool,
        search: PenaltySearch,
        precise: bool,
    ) -> None:
        train = np.flatnonzero(problem.folds != fold)
        penalties = problem.penalties if raw.width else problem.penalties[-1:]
        self.design: Design = make_design(raw, problem.rows[train], penalties.min(), device, precise)
        self.fixed = fixed_columns(problem.covariates, train)
        groups = codes(problem.groups[train])
        inner_folds = partial(problem._inner_folds, fold)
        training = Training(self.design, self.fixed[train], penalties, groups, inner_folds, search)
        shuffles = problem.targets[0].values.shape[1] - 1 if shuffled else 0
        self.labels = [0] * len(models) + list(range(1, shuffles + 1))
        uses = np.array([*models, *[False] * shuffles])
        self.fits: dict[int, Fit] = {}
        for classes in {len(target.classes or ()) for target in problem.targets}:
            alike = [i for i, target in enumerate(problem.targets) if len(target.classes or ()) == classes]
            y = np.hstack([problem.targets[i].values[train][:, self.labels] for i in alike])
            if classes:
                fit = logistic_regression(training, one_hot(y, classes), np.tile(uses, len(alike)))
            else:
                fit = ridge(training, y, np.tile(uses, len(alike)))
            for i, own in zip(alike, np.split(np.arange(y.shape[1]), len(alike))):
                self.fits[i] = Fit(fit.theta[:, own], fit.beta[:, own], fit.penalty[own], fit.converged[own])


@dataclass(frozen=True)
class CellJob:
    site: Site
    against: Site | None
    wanted: np.ndarray
    problems: Sequence[Problem]
    partition: bool
    device: str | None
    keep_massive: bool

    @property
    def fold_count(self) -> int:
        return int(self.problems[0].folds.max()) + 1

    def without_massive(self, *sites: Matrix) -> list[Problem]:
        """The problems, less the trials that are massive at any of the sites."""
        if self.keep_massive:
            return list(self.problems)
        norms = np.stack([site.row_norms() for site in sites], 1)
        return [problem.only(np.all(~massive_trials(norms[problem.rows]), axis=1)) for problem in self.problems]

    def __call__(self) -> dict[str, np.ndarray]:
        """A position that can't be tested has no problems, and gives nothing."""
        found: dict[str, np.ndarray] = {}
        if not self.problems:
            return found
        with ExitStack() as stack:
            own = stack.enter_context(closing(read_sites([self.site], self.wanted)))
            if self.against is None:
                validate = partial(self._validate, found, self.without_massive(own))
                validate(own, {"score": False} | ({"joint_score": True} if self.partition else {}))
                if self.partition:
                    validate(Matrix([np.empty((own.rows, 0))], spill=False), {"baseline_score": True})
                return found
            other = both = own  # one site twice would only halve the penalty
            if self.against.name != self.site.name:
                other = stack.enter_context(closing(read_sites([self.against], self.wanted)))
                both = stack.enter_context(closing(_side_by_side(own, other)))
            validate = partial(self._validate, found, self.without_massive(own, other))
            validate(own, {"score": False})
            validate(other, {"baseline_score": True})
            validate(both, {"joint_score": True})
        return found

    def _validate(
        self, found: dict[str, np.ndarray], problems: list[Problem], raw: Matrix, models: dict[str, bool]
    ) -> None:
        first, device = problems[0], Device(self.device)
        targets, folds = sum(len(problem.targets) for problem in problems), self.fold_count
        shuffles = first.targets[0].values.shape[1] - 1
        found.setdefault("converged", np.ones(targets, bool))
        found |= {f"fold_{name}": np.full((targets, folds), np.nan) for name in models}
        if main := "score" in models:
            found["penalty"], found["null_score"] = np.zeros((targets, folds)), np.zeros((targets, shuffles))
            found["prediction"] = np.full((targets, len(self.wanted)), np.nan)
        for problem in problems:
            search = PenaltySearch()
            for fold in range(folds):
                if not len(test := np.flatnonzero(problem.folds == fold)):  # it held only massive trials
                    continue
                fitted = problem.fit(raw, fold, list(models.values()), device, main, search)
                for i, (number, target) in enumerate(zip(problem.numbers, problem.targets)):
                    fit = fitted.fits[i]
                    f = predict(fitted.design, fit, fitted.fixed[test], problem.rows[test])
                    scores = [
                        score(target, target.values[test, label], f[:, c]) for c, label in enumerate(fitted.labels)
                    ]
                    found["converged"][number] &= fit.converged.all()
                    for name, value in zip(models, scores):
                        found[f"fold_{name}"][number, fold] = value
                    if main:
                        found["penalty"][number, fold] = fit.penalty[0]
                        found["null_score"][number] += np.divide(scores[len(models) :], folds)
                        trials = np.flatnonzero(self.wanted)[problem.rows[test]]
                        found["prediction"][number, trials] = readable(target.classes, f[:, 0])
                fitted.design.z.close()
                del fitted


def _side_by_side(left: Matrix, right: Matrix) -> Matrix:
    width = left.width + right.width
    pairs = zip(_reblock(left, width), _reblock(right, width))
    return Matrix(map(np.hstack, pairs), spill=len(row_blocks(left.rows, width)) > 1)


def _reblock(matrix: Matrix, width: int) -> Any:
    return (np.vstack(list(matrix.take(np.arange(rows.start, rows.stop)))) for rows in row_blocks(matrix.rows, width))


def score(target: Target, y: np.ndarray, f: np.ndarray) -> float:
    return r_squared(y, f[:, 0]) if target.classes is None else auroc(one_hot(y, len(target.classes)), f)


def readable(classes: Sequence[str] | None, f: np.ndarray) -> np.ndarray:
    """Outputs as one number a trial: the value, the second class's probability, or the likeliest class's number."""
    return f[:, 0] if classes is None else chances(f)[:, 0] if len(classes) == 2 else f.argmax(1)
