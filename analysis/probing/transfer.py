"""Probes that are trained on one set of trials and tested on each of the others."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import xarray as xr

from streambank.analysis.groups import family_keys
from streambank.analysis.prefixes import position_keys
from streambank.analysis.probing.cells import CellJob, read_sites, score
from streambank.analysis.probing.matrices import Device
from streambank.analysis.probing.solvers import predict
from streambank.analysis.probing.targets import column
from streambank.analysis.sites import DIMS, Features, complete_trials, require_same_sites


def joined(sets: Mapping[str, xr.Dataset], columns: Sequence[str]) -> tuple[xr.Dataset, np.ndarray]:
    """The sets' trials end to end, with what tells related ones across sets; and the name of each trial's set."""
    parts = [part.isel(trial=complete_trials(part)) for part in sets.values()]
    require_same_sites(parts)
    names = np.repeat(np.array(list(sets), object), [part.sizes["trial"] for part in parts])
    numbers = np.concatenate([part.trial.values for part in parts])
    data = xr.Dataset(
        {"resid": (DIMS, np.concatenate([part.resid.data for part in parts]))},
        {
            "trial": np.array([f"{number} of {name}" for name, number in zip(names, numbers)], object),
            **{dim: parts[0][dim].values for dim in ("layer", "position")},
        },
    )
    data = Features.of(parts[0]).marked(data)
    own = [name for name in ("prompt_id", "source_trial") if all(name in part for part in parts)]
    for name in [*columns, *own]:
        values = [column(part, name).to_numpy() for part in parts]
        alike = len({each.dtype for each in values}) == 1
        data.coords[name] = "trial", np.concatenate(values, dtype=None if alike else object)
    if (families := family_keys(parts)) is not None:
        data.coords["family_key"] = "trial", families
    keys = [each for each in map(position_keys, parts) if each is not None]
    if len(keys) == len(parts):
        data.coords["prefix_key"] = ("trial", "position"), np.concatenate(keys)
    return data, names


@dataclass(frozen=True)
class TransferJob:
    """Each of the cell's problems is a set. A fold is held out of training in all, so shared prompts can't leak."""

    cell: CellJob

    def __call__(self) -> dict[str, np.ndarray]:
        if not self.cell.problems:
            return {}
        device, folds = Device(self.cell.device), self.cell.fold_count
        with closing(read_sites([self.cell.site], self.cell.wanted)) as raw:
            sets = self.cell.without_massive(raw)
            scores, failed = np.full((len(sets), len(sets), folds), np.nan), np.zeros(len(sets), bool)
            for i, fold in np.ndindex(len(sets), folds):
                fitted = sets[i].fit(raw, fold, [False], device, shuffled=False)
                failed[i] |= not fitted.fits[0].converged.all()
                for j, tested in enumerate(sets):
                    if len(test := np.flatnonzero(tested.folds == fold)):
                        intercept = np.repeat(fitted.fixed[:1], len(test), 0)
                        f = predict(fitted.design, fitted.fits[0], intercept, tested.rows[test])
                        scores[i, j, fold] = score(tested.targets[0], tested.targets[0].values[test, 0], f[:, 0])
                fitted.design.z.close()
        massive = self.cell.wanted.copy()
        massive[np.flatnonzero(massive)[np.concatenate([each.rows for each in sets])]] = False
        return {"fold_score": scores, "failed": failed, "massive": massive}
