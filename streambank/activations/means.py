"""Means and steering vectors of stored activations, as jobs that each read one layer."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.analysis import vectors
from streambank.analysis.groups import Names, joint_group_ids
from streambank.analysis.massive import report_massive
from streambank.analysis.prefixes import same_in_every_trial
from streambank.analysis.probing import folds
from streambank.analysis.sites import (
    Data,
    Features,
    as_dataset,
    complete_trials,
    model_id,
    require_same_sites,
    site_values,
    stored_sites,
    with_trial_dim,
)
from streambank.errors import StreambankError, listing
from streambank.inputs.positions import LACKING, Layout, PositionsLike, labelled
from streambank.options import (
    ClusterOptions,
    takes_options,
)
from streambank.provenance import stores_behind
from streambank.store.padded import token_view
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.jobs.results import Results

JOB_BYTES = 256 << 20  # a few chunks in float64


def _complete(site: str | None, *parts: Data) -> list[xr.Dataset]:
    """The trials of each part that have every position, after checking that the parts are alike."""
    datasets = [data.isel(trial=complete_trials(data)) for data in (as_dataset(part, site) for part in parts)]
    model_id(*datasets)
    require_same_sites(datasets)
    return datasets


def _layer_means(
    parts: Sequence[xr.Dataset], members: np.ndarray, keep_massive: bool, placement: Placement
) -> tuple[xr.Dataset, list[Any]]:
    """The means of groups of trials, which `members` marks; and the massive trials that were left out."""
    keep_massive = keep_massive or not Features.of(parts[0]).can_be_massive
    coords = {dim: parts[0][dim].values for dim in ("layer", "position")}
    coords |= {"group": np.arange(len(members)), "hidden": np.arange(parts[0].sizes["hidden"])}
    coords["trial"] = np.concatenate([part.trial.values for part in parts])
    variables = {
        "mean": (("layer", "group", "position", "hidden"), "float64"),
        "norm": (("layer", "position"), "float64"),
        "massive": (("layer", "trial", "position"), "bool"),
    }
    results = Results("means", {}, xr.Dataset(coords=coords), variables, {"layer": 1}, stores_behind(*parts))

    def job(region: dict[str, slice]) -> Job:
        layer = region["layer"].start
        values = [part.resid.data[:, layer] for part in parts]
        return Job(vectors.LayerMeans(values, members, coords["layer"][layer], keep_massive), memory=JOB_BYTES)

    means = results.compute(job, placement, None, "layers").drop_vars("hidden")
    return means, report_massive(means.trial.values[means.massive.any(["layer", "position"]).values])


def _like(values: xr.DataArray, data: Data, features: Features) -> xr.DataArray:
    """With the site's own dimensions, and without those that the input did not have."""
    dims = site_values(data, features.site).dims
    return features.restored(values).squeeze([dim for dim in ("layer", "position") if dim not in dims])


@takes_options
def mean_activations(
    data: Data, *, site: str | None = None, keep_massive: bool = False, **options: Unpack[ClusterOptions]
) -> xr.DataArray:
    """The mean (layer, position, hidden) over the trials that have every position: a mean-ablation baseline.

    Another `site`, or an array such as `ds.heads`, gives that site's dimensions in place of `hidden`.
    Rare trials of massive norm are left out, and named in `attrs["massive_trials"]`, unless `keep_massive`.
    """
    parts = _complete(site, data)
    everyone = np.ones((1, parts[0].sizes["trial"]), bool)
    means, massive = _layer_means(parts, everyone, keep_massive, Placement.of(options))
    found = vectors.with_provenance(means["mean"].isel(group=0, drop=True), "means", *parts)
    return _like(found, data, Features.of(parts[0])).assign_attrs(massive_trials=massive)


@takes_options
def steering_vectors(
    high: Data,
    low: Data,
    *,
    site: str | None = None,
    scale: float | None = None,
    shuffles: int = 0,
    groups: Names = None,
    seed: int = 0,
    keep_massive: bool = False,
    **options: Unpack[ClusterOptions],
) -> xr.DataArray:
    """The mean of `high` less the mean of `low`, as (layer, position, hidden), or with another `site`'s dimensions.

    `scale=0.03` gives each vector 3% of the mean norm of these trials at its site. `shuffles` adds a `vector`
    dimension: the real one, then that many controls of equal norm, from labels shuffled with `groups` kept whole.
    Rare trials of massive norm are left out, and named in `attrs["massive_trials"]`, unless `keep_massive`.
    """
    if scale is not None and not 0 < scale < np.inf:
        raise StreambankError(
            f"scale is {scale}. Give a positive share of the residual norm, or None for the raw difference."
        )
    if not isinstance(shuffles, int | np.integer) or shuffles < 0:
        raise StreambankError(f"shuffles is {shuffles!r}. Give the number of controls: 19 can show p = 0.05.")
    parts = _complete(site, high, low)
    labels = np.repeat([True, False], [part.sizes["trial"] for part in parts])[None]
    if shuffles:
        labels = np.vstack([labels, _shuffled(labels[0], joint_group_ids(parts, groups), shuffles, seed)])
    members = np.stack([labels, ~labels], 1).reshape(2 * len(labels), -1)
    means, massive = _layer_means(parts, members, keep_massive, Placement.of(options))
    if means["mean"].isel(group=[0, 1]).isnull().any():
        raise StreambankError(
            f"One side has only trials of massive norm ({listing(massive)}). Pass keep_massive=True if that is meant."
        )
    found = vectors.differences(means, scale, same_in_every_trial(*parts)).transpose("vector", ...)
    if shuffles:
        names = np.array(["real", *(f"shuffle {i}" for i in range(1, shuffles + 1))], object)
        found = found.assign_coords(vector=names, control=("vector", names != "real"))
    found = vectors.with_provenance(found if shuffles else found.isel(vector=0), "vectors", *parts)
    return _like(found, high, Features.of(parts[0])).assign_attrs(massive_trials=massive)


def _shuffled(labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(shuffle, trial): the labels as they might have fallen by chance."""
    if not groups.any():
        raise StreambankError("These trials are all one prompt or group, so their labels can't be shuffled. Add more.")
    return folds.shuffles(labels, groups, np.zeros(len(labels), int), count, seed).T.astype(bool)


def span_means(dataset: xr.Dataset, spans: PositionsLike) -> xr.Dataset:
    """These trials, with `resid` as the mean over the stored tokens of each span. Probe it as you would positions."""
    dataset = with_trial_dim(dataset)
    layout, named = Layout.of(dataset), labelled(spans)
    ranges = [layout.locate(expression) for expression in named.values()]
    resid = xr.Variable.concat([token_view(dataset, None, each).variable[:, :, 0] for each in ranges], "position")
    last = np.stack([np.where(stop > start, stop - 1, LACKING) for start, stop in ranges], 1).astype(np.int32)
    kept = dataset.drop_vars([*stored_sites(dataset), "position", "token_index", "layer"], errors="ignore")
    coords = {"layer": np.atleast_1d(dataset.layer.values), "position": np.array(list(named), object)}
    kept = kept.assign_coords(coords).assign(resid=resid.transpose("trial", "layer", "position", "hidden"))
    return kept.assign_coords(token_index=(("trial", "position"), last))
