"""A probe grid: checking and planning it from a dataset, and summarising its folds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streambank.analysis.prefixes import same_in_every_trial
from streambank.analysis.probing.cells import INNER_FOLDS, CellJob, Problem, Site
from streambank.analysis.probing.folds import assign_folds, codes, link, shuffles
from streambank.analysis.probing.targets import Target, column, read_covariates, read_target
from streambank.analysis.sites import complete_trials, load, model_id
from streambank.errors import StreambankError, UnfitTargetError, listing

log = logging.getLogger("streambank")
PENALTIES = tuple(10.0**power for power in range(7))
Against = str | Mapping[str, Any] | None


class ProbeGrid:
    """Every check is made here, before any job runs."""

    def __init__(
        self,
        data: xr.Dataset,
        names: Sequence[str],
        *,
        covariates: Sequence[str] = (),
        against: Against = None,
        groups: Sequence[str] = (),
        folds: int | str | None = 5,
        penalties: float | Sequence[float] = PENALTIES,
        kind: str | Mapping[str, str] | None = None,
        shuffle_count: int = 0,
        seed: int = 0,
    ) -> None:
        """`folds=None` plans one fit on all trials."""
        model_id(data)
        self.data, self.partition = data, bool(covariates) or against is not None
        self.against = {"position": against} if isinstance(against, str) else against
        for dim, label in (self.against or {}).items():
            if dim not in ("layer", "position") or label not in data[dim].values.tolist():
                raise StreambankError(
                    f"against= names {dim} {label!r}, which these data lack. Give one of their positions."
                )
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
        labelled = np.stack([~np.isnan(target.values) for target in self.targets])
        self.wanted = np.asarray(labelled.any(0))
        self.counts = labelled.sum(1)
        if self.counts.min() < len(usable):
            log.info(
                "Using %d of %d trials; the rest lack a position, a label or a covariate.",
                self.counts.min(),
                len(usable),
            )
        self.constant = same_in_every_trial(data.drop_vars("resid").isel(trial=self.wanted))
        linked = self._groups(groups)
        classes = [np.nan_to_num(t.values[self.wanted], nan=-1) for t in self.targets if t.classes]
        strata = np.unique(np.stack([np.zeros(len(linked)), *classes], 1), axis=0, return_inverse=True)[1].ravel()
        self.folds = self._folds(folds, linked, strata, seed)
        self.fold_count = 0 if folds is None else int(self.folds.max()) + 1
        self.problems = []
        patterns = codes(np.array([each.tobytes() for each in labelled], object))
        for pattern in range(patterns.max() + 1):
            numbers = np.flatnonzero(patterns == pattern).tolist()
            rows = np.flatnonzero(labelled[numbers[0], self.wanted])
            targets = [self._cut(self.targets[i], rows, linked[rows], shuffle_count, seed) for i in numbers]
            parts = known[self.wanted][rows], linked[rows], self.folds[rows], strata[rows]
            self.problems.append(Problem(rows, numbers, targets, *parts, self.penalties, seed))

    def _groups(self, names: Sequence[str]) -> np.ndarray:
        data, keys = self.data, []
        for name in names:
            series = column(data, name)[self.wanted]
            if (series.isna() | (series == "")).any():
                raise StreambankError(
                    f"The column {name!r} has gaps, so it can't say which trials belong together. Fill them."
                )
            keys.append(series.to_numpy())
        if "prompt_id" in data:
            return link([data.prompt_id.values[self.wanted], *keys], int(self.wanted.sum()))
        # Without prompts, equal activations give duplicates away; unless so few differ that they can't be trials.
        sample = load(data.resid.data[:, -1, :, :256]).reshape(len(self.wanted), -1)[self.wanted]
        rows = pd.util.hash_pandas_object(pd.DataFrame(sample), index=False).to_numpy()
        return link([rows] * (len(np.unique(rows)) >= 20) + keys, len(rows))

    def _folds(self, folds: int | str | None, groups: np.ndarray, strata: np.ndarray, seed: int) -> np.ndarray:
        if folds is None:
            return np.zeros(len(groups), np.int64)
        if not isinstance(folds, str):
            if not isinstance(folds, int | np.integer) or not 2 <= folds <= groups.max() + 1:
                raise UnfitTargetError(
                    f"Can't make {folds!r} folds from {groups.max() + 1} distinct prompts or groups. "
                    "Give a number from 2 up to that, or the name of a column of fold ids."
                )
            return assign_folds(groups, strata, folds, seed)
        found = pd.factorize(column(self.data, folds)[self.wanted], sort=True)[0]
        if found.min() < 0 or found.max() < 1:
            raise StreambankError(f"The column {folds!r} must give every trial a fold, and have two or more. Fix it.")
        if (split := found != found[np.unique(groups, return_index=True)[1]][groups]).any():
            raise StreambankError(
                f"The folds in {folds!r} part trial {self.data.trial.values[self.wanted][split][0]} from an identical "
                "prompt or its group, which would leak. Give them one fold, or pass a number of folds."
            )
        return found

    def _cut(self, target: Target, rows: np.ndarray, groups: np.ndarray, count: int, seed: int) -> Target:
        """The target on its own trials, with its shuffles, after checking that each fold can be fitted and scored."""
        values, folds = target.values[self.wanted][rows], self.folds[rows]
        for fold in range(self.fold_count):
            present = np.unique(values[folds == fold])
            if target.classes and len(present) < len(target.classes):
                lost = next(i for i in range(len(target.classes)) if i not in present)
                raise UnfitTargetError(
                    f"The class {target.classes[lost]!r} of {target.name!r} is too rare for "
                    f"{self.fold_count} folds: it has "
                    f"{len(np.unique(groups[values == lost]))} distinct trials or groups, and fold {fold} has none. "
                    "Use fewer folds, or merge or drop the class; if the column should be numbers, fix its text."
                )
            if len(present) < 2:
                raise UnfitTargetError(
                    f"The target {target.name!r} is constant in fold {fold}, where R² is undefined. Use "
                    "fewer folds or more trials."
                )
        for fold in range(self.fold_count or 1) if len(self.penalties) > 1 else ():
            if len(np.unique(groups[folds != fold] if self.fold_count else groups)) < INNER_FOLDS:
                raise UnfitTargetError(
                    "There are too few distinct trials or groups to choose a penalty. Fix one with penalties=."
                )
        return replace(target, values=np.column_stack([values, shuffles(values, groups, folds, count, seed)]))

    def site(self, layer: int, position: int) -> Site:
        name = f"layer {self.data.layer.values[layer]}, position {self.data.position.values[position]}"
        return Site(self.data.resid.data[:, layer, position], name, bool(self.constant[position]))

    def job(self, layer: int, position: int, device: str | None) -> CellJob:
        other = None
        if self.against is not None:
            at = {dim: self.data[dim].values.tolist().index(label) for dim, label in self.against.items()}
            other = self.site(at.get("layer", layer), at.get("position", position))
        return CellJob(self.site(layer, position), other, self.wanted, self.problems, self.partition, device)


def summarise(result: xr.Dataset) -> xr.Dataset:
    """Means over folds, the partition, 95% intervals, and p-values against the shuffles."""
    from scipy.special import stdtrit

    count = result.sizes["fold"]
    by_fold = {str(name)[5:]: result[name].compute() for name in result.data_vars if str(name).startswith("fold_")}
    if "joint_score" in by_fold:
        own, baseline, joint = (by_fold[name] for name in ("score", "baseline_score", "joint_score"))
        chance = 0.5 * (result.metric == "auroc")
        by_fold |= {
            "unique": joint - baseline,
            "baseline_unique": joint - own,
            "shared": own + baseline - joint - chance,
        }
    found: dict[str, xr.DataArray] = {}
    for name, scores in by_fold.items():
        # Folds share training trials, so the variance takes Nadeau and Bengio's correction.
        margin = stdtrit(count - 1, 0.975) * scores.std("fold", ddof=1) * np.sqrt(1 / count + 1 / (count - 1))
        mean = scores.mean("fold", skipna=False)
        found |= {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin}
    if "null_score" in result:
        best = result.null_score.compute().max(["layer", "position"])  # the maximum corrects over the whole grid
        found["p_value"] = (1 + (~(found["score"] - 1e-9 > best)).sum("shuffle")) / (1 + result.sizes["shuffle"])
    return xr.Dataset(found)
