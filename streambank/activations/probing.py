"""`sb.probe` and `sb.fit_probe`, as jobs that each read their own cell."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.analysis.probing import grid as probes
from streambank.analysis.probing.cells import memory_needed
from streambank.analysis.probing.fitted import FitJob, Probe
from streambank.analysis.sites import Data, as_dataset, model_id
from streambank.errors import StreambankError, listing
from streambank.options import (
    ClusterOptions,
    takes_options,
)
from streambank.provenance import stores_behind
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.jobs.results import Results

log = logging.getLogger("streambank")
Names = str | Sequence[str] | None


def _names(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str | xr.DataArray) else list(names)


def _device(gpu: bool, placement: Placement) -> str | None:
    if gpu and not placement.on_cluster:
        import torch

        if not torch.cuda.is_available():
            raise StreambankError(
                "gpu=True, but torch finds no GPU here. Leave it out, or join a cluster with address=."
            )
    return "cuda" if gpu else None


def _probe_inputs(grid: probes.ProbeGrid) -> dict[str, Any]:
    return {
        "activations": fingerprint(grid.data.resid.data),
        "sites": [grid.data.layer.values.tolist(), grid.data.position.values.tolist()],
        "targets": [[each.name, each.metric, fingerprint(each.values)] for each in grid.targets],
        "covariates": fingerprint([problem.covariates for problem in grid.problems]),
        "folds": fingerprint([grid.folds, *(problem.groups for problem in grid.problems)]),
    }


@takes_options
def probe(
    data: Data,
    target: str | Sequence[str],
    *,
    covariates: Names = None,
    against: probes.Against = None,
    groups: Names = None,
    folds: int | str = 5,
    penalties: float | Sequence[float] = probes.PENALTIES,
    kind: str | Mapping[str, str] | None = None,
    shuffles: int = 0,
    seed: int = 0,
    out: Location | None = None,
    gpu: bool = False,
    **options: Unpack[ClusterOptions],
) -> xr.Dataset:
    """Cross-validated linear probes at every layer and position: AUROC for classes, R² for numbers.

    `covariates` (columns) and `against` (another position) make a baseline, and `unique` is what the activations add
    to it. `groups` keeps related trials in one fold. `shuffles` adds p-values, corrected over the grid.
    """
    data, placement = as_dataset(data), Placement.of(options, gpu_tasks=gpu)
    if folds is None or shuffles < 0:
        raise StreambankError("`folds` must be a number or a column's name, and `shuffles` 0 or more.")
    design: dict[str, Any] = {
        "covariates": _names(covariates),
        "against": against,
        "groups": _names(groups),
        "folds": folds,
    }
    grid = probes.ProbeGrid(
        data, _names(target), **design, penalties=penalties, kind=kind, shuffle_count=shuffles, seed=seed
    )
    fold_id = np.full(data.sizes["trial"], -1)
    fold_id[grid.wanted] = grid.folds
    coords = {
        **{dim: data[dim].values for dim in ("trial", "layer", "position")},
        "target": np.array([each.name for each in grid.targets], object),
        "metric": ("target", np.array([each.metric for each in grid.targets], object)),
        "fold": np.arange(grid.fold_count),
        "fold_id": ("trial", fold_id),
        **({"shuffle": np.arange(shuffles)} if shuffles else {}),
    }
    attrs = {key: data.attrs[key] for key in ("model", "revision") if key in data.attrs}
    attrs |= {"covariates": design["covariates"], "penalties": grid.penalties.tolist(), "seed": seed}
    table = xr.Dataset(
        {"n": ("target", grid.counts)}, coords, attrs | {"classes": {t.name: t.classes for t in grid.targets}}
    )
    table = table.isel(target=0) if isinstance(target, str) else table
    cell = ("layer", "position") if isinstance(target, str) else ("layer", "position", "target")
    by_fold = ["penalty", "fold_score", *(["fold_baseline_score", "fold_joint_score"] if grid.partition else [])]
    variables = dict.fromkeys(by_fold, ((*cell, "fold"), "float64"))
    variables |= {"converged": (cell, "bool"), "prediction": ((*cell, "trial"), "float64")}
    variables |= {"null_score": ((*cell, "shuffle"), "float64")} if shuffles else {}
    settings: dict[str, Any] = {
        "against": against,
        "penalties": attrs["penalties"],
        "shuffles": shuffles,
        "seed": seed,
        "cell": cell,
    }
    if out is not None:  # hashing activations that are in memory takes a while
        settings |= _probe_inputs(grid)
    device = _device(gpu, placement)
    memory = memory_needed(data.sizes["trial"], data.sizes["hidden"] * (1 if against is None else 2))
    results = Results("probe", settings, table, variables, {"layer": 1, "position": 1}, stores_behind(data))

    def job(region: dict[str, slice]) -> Job:
        return Job(grid.job(region["layer"].start, region["position"].start, device), memory=memory)

    result = results.compute(job, placement, out, "cells", summary=probes.summarise)
    if failed := int((~result.converged).sum()):
        log.warning(
            "%d probes did not converge, so their scores are unreliable: see `converged`. Use larger penalties.", failed
        )
    return result


@takes_options
def fit_probe(
    data: Data,
    target: str,
    *,
    layer: int | str | None = None,
    position: str | None = None,
    method: str = "linear",
    groups: Names = None,
    penalties: float | Sequence[float] = probes.PENALTIES,
    kind: str | None = None,
    seed: int = 0,
    gpu: bool = False,
    **options: Unpack[ClusterOptions],
) -> Probe:
    """Fit one probe on all trials at one site. `method` is "linear" or "mean_difference"."""
    data, placement = as_dataset(data), Placement.of(options, gpu_tasks=gpu)
    if isinstance(layer, int) and layer < 0:
        layer += data.attrs.get("n_layers", data.sizes["layer"])
    for dim, label in (("layer", layer), ("position", position)):
        if label in data[dim].values.tolist():
            data = data.sel({dim: [label]})
        elif label is not None or data.sizes[dim] > 1:
            raise StreambankError(f"Give {dim}= as one of: {listing(data[dim].values, 100)}.")
    if method not in ("linear", "mean_difference"):
        raise StreambankError(f"Unknown method {method!r}. Use 'linear' or 'mean_difference'.")
    penalties = penalties if method == "linear" else 1
    grid = probes.ProbeGrid(
        data, [target], groups=_names(groups), folds=None, penalties=penalties, kind=kind, seed=seed
    )
    classes = grid.targets[0].classes
    if method == "mean_difference" and len(classes or ()) != 2:
        raise StreambankError(
            f"A difference of means needs a target with two values, and {target!r} has more. Use method='linear'."
        )
    found: dict[str, Any] = {}
    job = Job(
        FitJob(grid.job(0, 0, _device(gpu, placement)), method),
        memory=memory_needed(data.sizes["trial"], data.sizes["hidden"]),
    )
    placement.run([job], "fit", "probes", lambda _, fitted: found.update(fitted), stores=stores_behind(data))
    prompts = " ".join(sorted(set(data.prompt_id.values[grid.wanted]))) if "prompt_id" in data else ""
    return Probe(
        target,
        classes,
        data.layer.values.tolist()[0],
        data.position.values.tolist()[0],
        method,
        model_id(data),
        prompts,
        **found,
    )
