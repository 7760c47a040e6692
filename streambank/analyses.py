"""Analyses of stored activations, as jobs that each read their own slice."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .analysis import probes, vectors
from .analysis.cells import memory_needed
from .analysis.fitted import FitJob, Probe
from .analysis.sites import Data, as_dataset, complete_trials, model_id, same_in_every_trial
from .errors import StreambankError, listing
from .fingerprints import fingerprint, stores_behind
from .positions import LACKING, Layout, PositionsLike, labelled
from .store.files import Location
from .store.padded import token_view
from .workers.placement import Placement
from .workers.results import Results
from .workers.scheduler import Job

log = logging.getLogger("streambank")
Names = str | Sequence[str] | None


def _names(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str | xr.DataArray) else list(names)


def _layer_means(parts: Sequence[Data], placement: Placement) -> tuple[xr.Dataset, list[xr.Dataset]]:
    datasets = [as_dataset(part) for part in parts]
    datasets = [data.isel(trial=complete_trials(data)) for data in datasets]
    first = datasets[0]
    model_id(*datasets)
    for other in datasets[1:]:
        if other.sizes["hidden"] != first.sizes["hidden"] or not all(
            other.indexes[d].equals(first.indexes[d]) for d in ("layer", "position")
        ):
            raise StreambankError("The two groups have different layers, positions or widths. Select the same in both.")
    coords = {dim: first[dim].values for dim in ("layer", "position")}
    table = xr.Dataset(coords=coords | {"group": np.arange(len(parts)), "hidden": np.arange(first.sizes["hidden"])})
    dims = ("layer", "group", "position", "hidden")
    results = Results(
        "means",
        {},
        table,
        {"mean": (dims, "float64"), "norm": (dims[:3], "float64")},
        {"layer": 1},
        stores_behind(*datasets),
    )

    def job(region: dict[str, slice]) -> Job:
        layer = region["layer"].start
        return Job(
            vectors.LayerMeans([data.resid.data[:, layer] for data in datasets], coords["layer"][layer]),
            memory=256 << 20,
        )

    return results.compute(job, placement, None, "layers").drop_vars("hidden"), datasets


def _like(values: xr.DataArray, data: Data) -> xr.DataArray:
    """Without the dimensions that the input did not have."""
    dims = data.dims if isinstance(data, xr.DataArray) else data.resid.dims
    return values.squeeze([dim for dim in ("layer", "position") if dim not in dims])


def mean_activations(data: Data, *, workers: int | None = None, address: str | None = None) -> xr.DataArray:
    """The mean (layer, position, hidden) over the trials that have every position: a mean-ablation baseline."""
    means, parts = _layer_means([data], Placement(workers, address))
    return _like(vectors.with_provenance(means["mean"].isel(group=0, drop=True), "means", *parts), data)


def steering_vectors(
    high: Data, low: Data, *, scale: float | None = None, workers: int | None = None, address: str | None = None
) -> xr.DataArray:
    """The mean of `high` less the mean of `low`, as (layer, position, hidden).

    `scale=0.03` gives each vector 3% of the mean residual norm of these trials at its site.
    """
    if scale is not None and not 0 < scale < np.inf:
        raise StreambankError(
            f"scale is {scale}. Give a positive share of the residual norm, or None for the raw difference."
        )
    means, parts = _layer_means([high, low], Placement(workers, address))
    found = vectors.difference(means, [part.sizes["trial"] for part in parts], scale, same_in_every_trial(*parts))
    return _like(vectors.with_provenance(found, "vectors", *parts), high)


def span_means(dataset: xr.Dataset, spans: PositionsLike) -> xr.Dataset:
    """These trials, with `resid` as the mean over the stored tokens of each span. Probe it as you would positions."""
    layout, named = Layout.of(dataset), labelled(spans)
    ranges = [layout.locate(expression) for expression in named.values()]
    resid = xr.Variable.concat([token_view(dataset, None, each).variable[:, :, 0] for each in ranges], "position")
    last = np.stack([np.where(stop > start, stop - 1, LACKING) for start, stop in ranges], 1).astype(np.int32)
    kept = dataset.drop_vars(["resid", "position", "token_index", "layer"], errors="ignore")
    coords = {"layer": np.atleast_1d(dataset.layer.values), "position": np.array(list(named), object)}
    kept = kept.assign_coords(coords).assign(resid=resid.transpose("trial", "layer", "position", "hidden"))
    return kept.assign_coords(token_index=(("trial", "position"), last))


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
    workers: int | None = None,
    address: str | None = None,
) -> xr.Dataset:
    """Cross-validated linear probes at every layer and position: AUROC for classes, R² for numbers.

    `covariates` (columns) and `against` (another position) make a baseline, and `unique` is what the activations add
    to it. `groups` keeps related trials in one fold. `shuffles` adds p-values, corrected over the grid.
    """
    data, placement = as_dataset(data), Placement(workers, address, gpu_tasks=gpu)
    if folds is None or shuffles < 0:
        raise StreambankError("`folds` must be a number or a column's name, and `shuffles` 0 or more.")
    options: dict[str, Any] = {
        "covariates": _names(covariates),
        "against": against,
        "groups": _names(groups),
        "folds": folds,
    }
    grid = probes.ProbeGrid(
        data, _names(target), **options, penalties=penalties, kind=kind, shuffle_count=shuffles, seed=seed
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
    attrs |= {"covariates": options["covariates"], "penalties": grid.penalties.tolist(), "seed": seed}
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
    workers: int | None = None,
    address: str | None = None,
) -> Probe:
    """Fit one probe on all trials at one site. `method` is "linear" or "mean_difference"."""
    data, placement = as_dataset(data), Placement(workers, address, gpu_tasks=gpu)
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
