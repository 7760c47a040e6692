"""A probe grid: checking it, and planning its folds and jobs from a dataset."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streambank.analysis.groups import Names
from streambank.analysis.probing.cells import CellJob, Problem, Site, memory_needed
from streambank.analysis.probing.folds import assign_folds, codes, firsts, shuffles
from streambank.analysis.probing.relatives import Relatives
from streambank.analysis.probing.solvers import INNER_FOLDS
from streambank.analysis.probing.targets import Target, column, read_covariates, read_target
from streambank.analysis.sites import Features, complete_trials, model_id
from streambank.errors import StreambankError, UnfitTargetError, listing

log = logging.getLogger("streambank")
PENALTIES = tuple(10.0**power for power in range(7))
Against = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Split:
    """One way of putting the wanted trials in folds, and the targets as it cuts them."""

    groups: np.ndarray
    folds: np.ndarray
    problems: list[Problem]


class ProbeGrid:
    """Every check is made here, before any job runs."""

    def __init__(
        self,
        data: xr.Dataset,
        names: Sequence[str],
        *,
        covariates: Sequence[str] = (),
        against: Against = None,
        groups: Names = None,
        folds: int | str | None = 5,
        penalties: float | Sequence[float] = PENALTIES,
        kind: str | Mapping[str, str] | None = None,
        shuffle_count: int = 0,
        seed: int = 0,
        keep_massive: bool = False,
        sets: np.ndarray | None = None,
    ) -> None:
        """`folds=None` plans one fit on all trials. `sets` names each trial's set, and makes a target for each."""
        model_id(data)
        self.data, self.partition = data, bool(covariates) or against is not None
        self.shuffle_count, self.seed, self._rule = shuffle_count, seed, folds
        self.keep_massive = keep_massive or not Features.of(data).can_be_massive
        self.against = _against_at(data, against)
        if not names or len(set(names)) < len(names) or set(names) & set(covariates):
            raise StreambankError("Name each target once, and not among the covariates.")
        if isinstance(kind, Mapping) and (unknown := set(kind) - set(names)):
            raise StreambankError(f"kind= names {listing(unknown)}, which is not a target. Check the spelling.")
        self.penalties = np.unique(np.asarray(penalties, float))
        if not len(self.penalties) or not ((self.penalties > 0) & np.isfinite(self.penalties)).all():
            raise StreambankError("Penalties must be positive numbers. Give one, or a list to choose from.")
        known = read_covariates(data, covariates)
        usable = complete_trials(data) & ~np.isnan(known).any(1)
        self.targets = [read_target(data, n, kind.get(n) if isinstance(kind, Mapping) else kind, usable) for n in names]
        if sets is not None:
            self.targets = [self.targets[0].within(sets == name, name) for name in pd.unique(sets)]
        self.labelled = np.stack([~np.isnan(target.values) for target in self.targets])
        self.wanted = np.asarray(self.labelled.any(0))
        self.counts = self.labelled.sum(1)
        if (used := self.counts.min() if sets is None else self.counts.sum()) < len(usable):
            log.info("Using %d of %d trials; the rest lack a position, a label or a covariate.", used, len(usable))
        self._covariates = known[self.wanted]
        classes = [np.nan_to_num(t.values[self.wanted], nan=-1) for t in self.targets if t.classes]
        parts = np.zeros(self.wanted.sum()) if sets is None else codes(sets[self.wanted])
        self._strata = np.unique(np.stack([parts, *classes], 1), axis=0, return_inverse=True)[1].ravel()
        self.relatives = Relatives(data, self.wanted, groups)
        self._made: dict[bytes, Split] = {}
        self.base = self._split_for([])
        self.fold_count = 0 if folds is None else int(self.base.folds.max()) + 1
        self.splits = self._split_each_position()

    def _split_each_position(self) -> list[Split | None]:
        """None for a position that has too few different prefixes to be tested without a leak."""
        splits: list[Split | None] = []
        unfit = {}
        other = [self.against["position"]] if self.against and "position" in self.against else []
        for position, label in enumerate(self.data.position.values):
            try:
                splits.append(self._split_for([position, *other]))
            except UnfitTargetError as error:
                splits.append(None)
                unfit[label] = f"Trials with the same tokens up to position {label} must share a fold there. {error}"
        if len(unfit) == len(splits):
            raise UnfitTargetError(next(iter(unfit.values())))
        if unfit:
            log.warning("The scores at %s are NaN. %s", listing(unfit), next(iter(unfit.values())))
        return splits

    def _split_for(self, positions: list[int]) -> Split:
        try:
            return self._split(self.relatives.groups(positions, with_families=True))
        except UnfitTargetError:
            if not self.relatives.families:
                raise
        # The target says which family a trial is of, or the user's folds part families: both are theirs to ask.
        return self._split(self.relatives.groups(positions, with_families=False))

    def _split(self, groups: np.ndarray) -> Split:
        if (key := groups.tobytes()) in self._made:
            return self._made[key]
        folds, problems = self._folds(groups), []
        patterns = codes(np.array([each.tobytes() for each in self.labelled], object))
        for pattern in range(patterns.max() + 1):
            numbers = np.flatnonzero(patterns == pattern).tolist()
            rows = np.flatnonzero(self.labelled[numbers[0], self.wanted])
            count = 0 if self._rule is None else int(folds.max()) + 1
            targets = [self._cut(self.targets[i], rows, groups[rows], folds[rows], count) for i in numbers]
            parts = self._covariates[rows], groups[rows], folds[rows], self._strata[rows]
            problems.append(Problem(rows, numbers, targets, *parts, self.penalties, self.seed))
        self._made[key] = Split(groups, folds, problems)
        return self._made[key]

    def _folds(self, groups: np.ndarray) -> np.ndarray:
        folds = self._rule
        if folds is None:
            return np.zeros(len(groups), np.int64)
        if not isinstance(folds, str):
            if not isinstance(folds, int | np.integer) or not 2 <= folds <= groups.max() + 1:
                raise UnfitTargetError(
                    f"Can't make {folds!r} folds from {groups.max() + 1} distinct prompts or groups. "
                    "Give a number from 2 up to that, or the name of a column of fold ids."
                )
            return assign_folds(groups, self._strata, folds, self.seed)
        found = pd.factorize(column(self.data, folds)[self.wanted], sort=True)[0]
        if found.min() < 0 or found.max() < 1:
            raise StreambankError(f"The column {folds!r} must give every trial a fold, and have two or more. Fix it.")
        if (split := found != found[firsts(groups)]).any():
            raise UnfitTargetError(
                f"The folds in {folds!r} part trial {self.data.trial.values[self.wanted][split][0]} from one with the "
                "same tokens or group, which would leak. Give them one fold, or pass a number of folds."
            )
        return found

    def _cut(self, target: Target, rows: np.ndarray, groups: np.ndarray, folds: np.ndarray, count: int) -> Target:
        """The target on its own trials, with its shuffles, after checking that each fold can be fitted and scored."""
        values = target.values[self.wanted][rows]
        for fold in range(count):
            present = np.unique(values[folds == fold])
            if target.classes and len(present) < len(target.classes):
                lost = next(i for i in range(len(target.classes)) if i not in present)
                raise UnfitTargetError(
                    f"The class {target.classes[lost]!r} of {target.name!r} is too rare for {count} folds: it has "
                    f"{len(np.unique(groups[values == lost]))} distinct trials or groups, and fold {fold} has none. "
                    "Use fewer folds, or merge or drop the class; if the column should be numbers, fix its text."
                )
            if len(present) < 2:
                raise UnfitTargetError(
                    f"The target {target.name!r} is constant in fold {fold}, where R² is undefined. Use "
                    "fewer folds or more trials."
                )
        for fold in range(count or 1) if len(self.penalties) > 1 else ():
            if len(np.unique(groups[folds != fold] if count else groups)) < INNER_FOLDS:
                raise UnfitTargetError(
                    "There are too few distinct trials or groups to choose a penalty. Fix one with penalties=."
                )
        moved = shuffles(values, groups, folds, self.shuffle_count, self.seed)
        return replace(target, values=np.column_stack([values, moved]))

    @property
    def differs_by_position(self) -> bool:
        return any(split is not self.base for split in self.splits)

    def fold_ids(self) -> xr.Variable:
        """Each trial's fold, or -1; by position too, if shared tokens make the folds differ."""
        found = np.full((len(self.wanted), len(self.splits)), -1)
        for position, split in enumerate(self.splits):
            found[self.wanted, position] = split.folds if split else -1
        ids = xr.Variable(("trial", "position"), found)
        return ids[:, 0] if (found == found[:, :1]).all() else ids

    def worth(self) -> np.ndarray:
        """(position, target): how many independent trials are behind a score or, for classes, behind each class."""
        worths = {
            id(split): [_worth(t, self.wanted, split.groups) for t in self.targets] for split in self._made.values()
        }
        return np.array([worths[id(split or self.base)] for split in self.splits])

    def memory(self) -> int:
        width = self.data.sizes["hidden"] * (1 if self.against is None else 2)
        columns = len(self.targets) * (1 + self.partition + self.shuffle_count)
        outputs = max(target.outputs for target in self.targets)
        return memory_needed(int(self.wanted.sum()), width, columns, outputs, len(self.penalties))

    def site(self, layer: int, position: int) -> Site:
        name = f"layer {self.data.layer.values[layer]}, position {self.data.position.values[position]}"
        return Site(self.data.resid.data[:, layer, position], name, bool(self.relatives.constant[position]))

    def job(self, layer: int, position: int, device: str | None) -> CellJob:
        at, split = self.against, self.splits[position]
        other = None if at is None else self.site(at.get("layer", layer), at.get("position", position))
        problems = split.problems if split else []
        own = self.site(layer, position)
        return CellJob(own, other, self.wanted, problems, self.partition, device, self.keep_massive)


def _against_at(data: xr.Dataset, against: Against) -> dict[str, int] | None:
    """Where the baseline's site is along each dimension that it fixes."""
    if against is None:
        return None
    found = {}
    for dim, label in ({"position": against} if isinstance(against, str) else against).items():
        if dim not in ("layer", "position") or label not in data[dim].values.tolist():
            raise StreambankError(
                f"against= names {dim} {label!r}, which these data lack. Give one of their positions."
            )
        found[dim] = data[dim].values.tolist().index(label)
    return found


def _worth(target: Target, wanted: np.ndarray, groups: np.ndarray) -> float:
    """If the target is a property of the groups, each counts once."""
    values = target.values[wanted]
    known = ~np.isnan(values)
    values, first = values[known], firsts(codes(groups[known]))
    if (values == values[first]).all():
        values = values[np.unique(first)]
    if target.classes is None:
        return len(values)
    counts = np.unique(values, return_counts=True)[1]
    return len(counts) ** 2 / (2 * (1 / counts).sum())  # for two classes, the harmonic mean of their sizes
