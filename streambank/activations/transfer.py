"""`sb.probe_transfer`: train on one set of trials, and test on another, for every pair of sets."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.activations.probing import cell_jobs, warn_of_failed_fits, with_tokens
from streambank.analysis.groups import Names, as_names, column_keys
from streambank.analysis.massive import report_massive
from streambank.analysis.probing.grid import PENALTIES, ProbeGrid
from streambank.analysis.probing.summary import summarise
from streambank.analysis.probing.transfer import TransferJob, joined
from streambank.analysis.sites import Data, Features, model_id
from streambank.errors import StreambankError
from streambank.options import ClusterOptions, takes_options
from streambank.provenance import stores_behind
from streambank.workers.executors.placement import Placement
from streambank.workers.jobs.results import Results

MOST_SETS = 100  # more is a column of ids, given by mistake


def _sets(data: Data | Mapping[Any, Data], by: str | None, site: str | None) -> dict[str, xr.Dataset]:
    is_one = isinstance(data, xr.Dataset | xr.DataArray)
    if is_one == (by is None) or not (is_one or isinstance(data, Mapping)):
        raise StreambankError("Give a mapping from names to sets of trials; or one dataset, with by= as a column.")
    if isinstance(data, xr.Dataset | xr.DataArray):
        whole = with_tokens(data, site)
        (labels,) = column_keys(whole, by)
        chosen: Mapping[Any, Any] = {label: labels == label for label in sorted(set(labels))}
    else:
        chosen = data
    if not 2 <= len(set(map(str, chosen))) == len(chosen) <= MOST_SETS:
        raise StreambankError(f"There are {len(chosen)} sets. Give from 2 to {MOST_SETS}, each with its own name.")
    return {str(name): whole.isel(trial=each) if is_one else with_tokens(each, site) for name, each in chosen.items()}


@takes_options
def probe_transfer(
    data: Data | Mapping[Any, Data],
    target: str,
    *,
    by: str | None = None,
    site: str | None = None,
    groups: Names = None,
    folds: int | str = 5,
    penalties: float | Sequence[float] = PENALTIES,
    kind: str | None = None,
    seed: int = 0,
    keep_massive: bool = False,
    allow_other_model: bool = False,
    gpu: bool = False,
    **options: Unpack[ClusterOptions],
) -> xr.Dataset:
    """`score` (layer, position, train, test): a probe from each set of trials, on the held-out folds of each.

    `data` maps names to sets, or is one dataset that the column `by` divides. All sets share their folds, so a prompt
    that is in several is never tested by a probe that saw it. `allow_other_model` is for sets from other checkpoints.
    """
    placement, sets = Placement.of(options, gpu_tasks=gpu), _sets(data, by, site)
    models = {name: model_id(part) for name, part in sets.items()}
    other_model = len(set(filter(None, models.values()))) > 1
    if other_model and not allow_other_model:
        raise StreambankError("These sets come from different models. If that is meant, pass allow_other_model=True.")
    if folds is None or not isinstance(target, str):
        raise StreambankError("`target` must be one column's name, and `folds` a number or a column's name.")
    trials, names = joined(sets, [target, *as_names(groups), *([folds] if isinstance(folds, str) else [])])
    grid = ProbeGrid(
        trials,
        [target],
        groups=groups,
        folds=folds,
        penalties=penalties,
        kind=kind,
        seed=seed,
        keep_massive=keep_massive,
        sets=names,
    )
    labels, first = np.array(list(sets), object), grid.targets[0]
    coords = {dim: trials[dim].values for dim in ("trial", "layer", "position")}
    coords |= {"train": labels, "test": labels, "fold": np.arange(grid.fold_count)}
    coords |= {"target": np.array(target, object), "metric": np.array(first.metric, object)}
    attrs = {"classes": {target: first.classes}, "seed": seed, "models": models, "other_model": other_model}
    attrs |= Features.of(trials).attrs
    table = xr.Dataset({"n": ("test", grid.counts)}, coords, attrs).assign_coords(fold_id=grid.fold_ids())
    cell = ("layer", "position")
    variables = {
        "fold_score": ((*cell, "train", "test", "fold"), "float64"),
        "failed": ((*cell, "train"), "bool"),
        "massive": ((*cell, "trial"), "bool"),
    }
    results = Results("transfer", {}, table, variables, dict.fromkeys(cell, 1), stores_behind(*sets.values()))
    job = cell_jobs(grid, gpu, placement, TransferJob)
    worth = xr.Variable(("position", "test"), grid.worth())
    result = results.compute(job, placement, None, "cells", summary=lambda found: summarise(found, worth))
    result = result.assign(converged=~result.failed).drop_vars("failed")
    warn_of_failed_fits(result)
    return result.assign_attrs(massive_trials=report_massive(result.trial.values[result.massive.any(cell).values]))
