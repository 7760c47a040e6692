"""`sb.probe` and `sb.fit_probe`, as jobs that each read their own cell."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.analysis.groups import Names, as_names
from streambank.analysis.massive import massive_trials, report_massive
from streambank.analysis.probing import grid as probes
from streambank.analysis.probing.cells import CellJob
from streambank.analysis.probing.fitted import FitJob, Probe, key_texts
from streambank.analysis.probing.heads import EachHead, head_labels, one_head
from streambank.analysis.probing.summary import summarise
from streambank.analysis.sites import Data, Features, as_dataset, load, model_id
from streambank.errors import StreambankError, listing
from streambank.layers import layer_label
from streambank.options import (
    ClusterOptions,
    takes_options,
)
from streambank.provenance import stores_behind
from streambank.store.datasets import open_store
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.store.plan import WORK
from streambank.store.store import Store
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.jobs.results import Results

log = logging.getLogger("streambank")
CELL = ("layer", "position")


def _device(gpu: bool, placement: Placement) -> str | None:
    if gpu and not placement.on_cluster:
        import torch

        if not torch.cuda.is_available():
            raise StreambankError(
                "gpu=True, but torch finds no GPU here. Leave it out, or join a cluster with address=."
            )
    return "cuda" if gpu else None


def with_tokens(data: Data, site: str | None = None) -> xr.Dataset:
    """`as_dataset`, with the tokens that selecting `resid` alone has dropped: the folds depend on them."""
    data = as_dataset(data, site)
    source = data.prompt_id.encoding.get("source") if "prompt_id" in data else None
    if source is None or "token_id" in data or "token_index" not in data:
        return data
    try:
        stored = open_store(source, partial=True)
    except StreambankError:  # the store has gone since these were loaded; equal activations will have to tell
        return data
    rows = dict(zip(stored.prompt_id.values, range(stored.sizes["trial"])))
    if not all(prompt in rows for prompt in data.prompt_id.values):
        return data
    own = stored.isel(trial=[rows[prompt] for prompt in data.prompt_id.values])
    names = ("token_id", "n_tokens", "span", "span_start", "span_stop")
    return data.assign_coords({name: own[name].variable for name in names})


def cell_jobs(
    grid: probes.ProbeGrid, gpu: bool, placement: Placement, run: Callable[[CellJob], Any] = lambda cell: cell
) -> Callable[[dict[str, slice]], Job]:
    """The job for each cell's region. `run` makes what it runs from the cell."""
    device, memory = _device(gpu, placement), grid.memory()
    return lambda region: Job(run(grid.job(region["layer"].start, region["position"].start, device)), memory=memory)


def warn_of_failed_fits(result: xr.Dataset) -> None:
    if failed := int((~result.converged & result.score.notnull()).sum()):
        log.warning(
            "%d probes did not converge, so their scores are unreliable: see `converged`. Use larger penalties.", failed
        )


def _named_inputs(grid: probes.ProbeGrid, out: Location) -> dict[str, Any]:
    """The inputs that a refusal to resume can name. The last two are None where they change nothing."""
    base = grid.base
    return {
        "activations": fingerprint(grid.data.resid.data),
        "sites": [grid.data.layer.values.tolist(), grid.data.position.values.tolist()],
        "targets": [[each.name, each.metric, fingerprint(each.values)] for each in grid.targets],
        "covariates": fingerprint([problem.covariates for problem in base.problems]),
        "folds": fingerprint([base.folds, *(problem.groups for problem in base.problems)]),
        "folds by position": fingerprint([each and each.groups for each in grid.splits])
        if grid.differs_by_position
        else None,
        "massive trials": "left out" if _massive_trials_matter(grid, out) else None,
    }


def _massive_trials_matter(grid: probes.ProbeGrid, out: Location) -> bool:
    """A store that does not record its work kept all trials, which comes to the same if none is massive."""
    if grid.keep_massive:
        return False
    if (store := Store.find(out)) is None or WORK in store.plan.settings:
        return True
    norms = load((grid.data.resid.data**2).sum(-1) ** 0.5)
    return any(massive_trials(norms[labelled]).any() for labelled in grid.labelled)


def _table(grid: probes.ProbeGrid, covariates: list[str]) -> xr.Dataset:
    data = grid.data
    coords = {
        **{dim: data[dim].values for dim in ("trial", *CELL)},
        "target": np.array([each.name for each in grid.targets], object),
        "metric": ("target", np.array([each.metric for each in grid.targets], object)),
        "fold": np.arange(grid.fold_count),
        "fold_id": grid.fold_ids(),
        **({"shuffle": np.arange(grid.shuffle_count)} if grid.shuffle_count else {}),
    }
    if heads := head_labels(data):
        coords["head"] = np.array(heads)
    attrs = {key: data.attrs[key] for key in ("model", "revision") if key in data.attrs} | Features.of(data).attrs
    attrs |= {"covariates": covariates, "penalties": grid.penalties.tolist(), "seed": grid.seed}
    attrs["classes"] = {each.name: each.classes for each in grid.targets}
    return xr.Dataset({"n": ("target", grid.counts)}, coords, attrs)


def _summary(grid: probes.ProbeGrid, result: xr.Dataset) -> xr.Dataset:
    """The scores, and `massive`: the trials that a cell was given and made no prediction for."""
    targets: dict[str, Any] = {} if "target" in result.dims else {"target": 0}
    worth = xr.Variable(("position", "target"), grid.worth()).isel(targets)
    tested = xr.Variable("position", [split is not None for split in grid.splits])
    given = xr.Variable(("target", "trial"), grid.labelled).isel(targets) & tested
    massive = (result.prediction.variable.isnull() & given).any([] if targets else ["target"])
    return summarise(result, worth).assign(massive=massive.compute())


@takes_options
def probe(
    data: Data,
    target: str | Sequence[str],
    *,
    site: str | None = None,
    covariates: Names = None,
    against: probes.Against = None,
    groups: Names = None,
    folds: int | str = 5,
    penalties: float | Sequence[float] = probes.PENALTIES,
    kind: str | Mapping[str, str] | None = None,
    shuffles: int = 0,
    seed: int = 0,
    keep_massive: bool = False,
    out: Location | None = None,
    gpu: bool = False,
    **options: Unpack[ClusterOptions],
) -> xr.Dataset:
    """Cross-validated linear probes at every layer and position: AUROC for classes, R² for numbers.

    Another `site`, or an array such as `ds.mlp`, is probed in place of `resid`; each head gets a probe of its own.
    `covariates` (columns) and `against` (another position) make a baseline, and `unique` is what the activations add
    to it. `groups` keeps related trials in one fold. `shuffles` adds p-values, corrected over the grid.
    Rare trials of massive norm are left out at that site, and marked in `massive`, unless `keep_massive`.
    """
    data, placement = with_tokens(data, site), Placement.of(options, gpu_tasks=gpu)
    if folds is None or shuffles < 0:
        raise StreambankError("`folds` must be a number or a column's name, and `shuffles` 0 or more.")
    grid = probes.ProbeGrid(
        data,
        as_names(target),
        covariates=as_names(covariates),
        against=against,
        groups=groups,
        folds=folds,
        penalties=penalties,
        kind=kind,
        shuffle_count=shuffles,
        seed=seed,
        keep_massive=keep_massive,
    )
    table = _table(grid, as_names(covariates))
    table = table.isel(target=0) if isinstance(target, str) else table
    heads = head_labels(data)
    sites = (*CELL, "head") if heads else CELL
    cell = sites if isinstance(target, str) else (*sites, "target")
    by_fold = ["penalty", "fold_score", *(["fold_baseline_score", "fold_joint_score"] if grid.partition else [])]
    variables = dict.fromkeys(by_fold, ((*cell, "fold"), "float64"))
    variables |= {"converged": (cell, "bool"), "prediction": ((*cell, "trial"), "float64")}
    variables |= {"null_score": ((*cell, "shuffle"), "float64")} if shuffles else {}
    settings = {"against": against, "penalties": table.penalties, "shuffles": shuffles, "seed": seed, "cell": cell}
    if out is not None:  # hashing activations that are in memory takes a while
        settings |= _named_inputs(grid, out)
    work = [grid.wanted, grid.splits, grid.relatives.constant, grid.against, grid.partition, keep_massive]
    results = Results("probe", settings, table, variables, dict.fromkeys(CELL, 1), stores_behind(data), work=work)
    job = cell_jobs(grid, gpu, placement, lambda whole: EachHead(whole, len(heads)) if heads else whole)
    result = results.compute(job, placement, out, "cells", summary=partial(_summary, grid))
    warn_of_failed_fits(result)
    return result.assign_attrs(massive_trials=report_massive(result.trial.values[result.massive.any(sites).values]))


@takes_options
def fit_probe(
    data: Data,
    target: str,
    *,
    layer: int | str | None = None,
    position: str | None = None,
    site: str | None = None,
    head: int | None = None,
    method: str = "linear",
    groups: Names = None,
    penalties: float | Sequence[float] = probes.PENALTIES,
    kind: str | None = None,
    seed: int = 0,
    keep_massive: bool = False,
    gpu: bool = False,
    **options: Unpack[ClusterOptions],
) -> Probe:
    """Fit one probe on all trials at one site. `method` is "linear" or "mean_difference".

    At the site "heads", it reads all of the layer's heads together, unless `head` names one.
    """
    data, placement = with_tokens(data, site), Placement.of(options, gpu_tasks=gpu)
    among_heads = [] if head is None else head_labels(data)
    data = data if head is None else one_head(data, head)
    if layer not in data.layer.values.tolist():
        layer = layer_label(layer, data.attrs.get("n_layers", data.sizes["layer"]))
    for dim, label in (("layer", layer), ("position", position)):
        if label in data[dim].values.tolist():
            data = data.sel({dim: [label]})
        elif label is not None or data.sizes[dim] > 1:
            raise StreambankError(f"Give {dim}= as one of: {listing(data[dim].values, 100)}.")
    if method not in ("linear", "mean_difference"):
        raise StreambankError(f"Unknown method {method!r}. Use 'linear' or 'mean_difference'.")
    penalties = penalties if method == "linear" else 1
    grid = probes.ProbeGrid(
        data, [target], groups=groups, folds=None, penalties=penalties, kind=kind, seed=seed, keep_massive=keep_massive
    )
    classes = grid.targets[0].classes
    if method == "mean_difference" and len(classes or ()) != 2:
        raise StreambankError(
            f"A difference of means needs a target with two values, and {target!r} has more. Use method='linear'."
        )
    found: dict[str, Any] = {}
    job = Job(FitJob(grid.job(0, 0, _device(gpu, placement)), method), memory=grid.memory())
    placement.run([job], "fit", "probes", lambda _, fitted: found.update(fitted), stores=stores_behind(data))
    prompts = " ".join(sorted(set(map(str, data.prompt_id.values[grid.wanted])))) if "prompt_id" in data else ""
    prefixes = key_texts(np.unique(grid.relatives.keys[grid.relatives.telling]))
    massive = report_massive(data.trial.values[found.pop("massive")])
    return Probe(
        target,
        classes,
        data.layer.values.tolist()[0],
        data.position.values.tolist()[0],
        method,
        model_id(data),
        prompts,
        prefixes=" ".join(prefixes),
        massive_trials=massive,
        features=Features.of(data),
        among_heads=among_heads,
        **found,
    )
