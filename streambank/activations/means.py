"""Means and steering vectors of stored activations, as jobs that each read one layer."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import xarray as xr

from streambank.analysis import vectors
from streambank.analysis.sites import Data, as_dataset, complete_trials, model_id, same_in_every_trial
from streambank.errors import StreambankError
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


@takes_options
def mean_activations(data: Data, **options: Unpack[ClusterOptions]) -> xr.DataArray:
    """The mean (layer, position, hidden) over the trials that have every position: a mean-ablation baseline."""
    means, parts = _layer_means([data], Placement.of(options))
    return _like(vectors.with_provenance(means["mean"].isel(group=0, drop=True), "means", *parts), data)


@takes_options
def steering_vectors(
    high: Data, low: Data, *, scale: float | None = None, **options: Unpack[ClusterOptions]
) -> xr.DataArray:
    """The mean of `high` less the mean of `low`, as (layer, position, hidden).

    `scale=0.03` gives each vector 3% of the mean residual norm of these trials at its site.
    """
    if scale is not None and not 0 < scale < np.inf:
        raise StreambankError(
            f"scale is {scale}. Give a positive share of the residual norm, or None for the raw difference."
        )
    means, parts = _layer_means([high, low], Placement.of(options))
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
