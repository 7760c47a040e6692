"""What every analysis asks of a dataset: its activations, which trials count, and whose model it is."""

from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, listing

DIMS = ("trial", "layer", "position", "hidden")
Data = xr.Dataset | xr.DataArray


def as_dataset(data: Data) -> xr.Dataset:
    """A dataset whose `resid` has all of `DIMS`, in that order, each with a coordinate but `hidden`."""
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name="resid").assign_attrs(data.attrs)
    if not isinstance(data, xr.Dataset) or "resid" not in data:
        raise StreambankError("Expected a dataset with `resid`, such as sb.open(path) gives.")
    if extra := set(data.resid.dims) - set(DIMS):
        raise StreambankError(
            f"`resid` has the dimension {listing(extra)}; expected {listing(DIMS)}. Select or rename it."
        )
    if "hidden" not in data.resid.dims:
        raise StreambankError("`resid` has no `hidden` dimension. Keep it, or rename the feature dimension to it.")
    data = with_trial_dim(data)
    resid = data.resid
    for dim in ("layer", "position"):
        if dim not in resid.dims:
            resid = resid.expand_dims(dim)
    data = data.drop_vars(["resid", *(dim for dim in ("layer", "position") if dim in data and dim not in data.dims)])
    data = data.assign(resid=resid.transpose(*DIMS))
    return data.assign_coords({dim: np.arange(data.sizes[dim]) for dim in DIMS[:3] if dim not in data.coords})


def with_trial_dim(data: xr.Dataset) -> xr.Dataset:
    """Undo the selection of one trial by a scalar, and refuse an empty selection."""
    if "trial" not in data.dims:
        if "trial" not in data.coords:
            raise StreambankError("This dataset has no `trial` dimension. Pass trials, not a summary of them.")
        shared = {"trial", "layer", "position", "token", "span", "hidden"}
        own = {k: v.set_dims(("trial", *v.dims)) for k, v in data.coords.variables.items() if k not in shared}
        data = data.drop_vars(list(own)).expand_dims("trial").assign_coords(own)
    if not data.sizes["trial"]:
        raise StreambankError("The selection has no trials. Check the condition that made it.")
    return data


def load(array: Any) -> np.ndarray:
    """The values of a slice, computed by the job that calls this and not by a dask pool of its own."""
    return np.asarray(array.compute(scheduler="synchronous") if hasattr(array, "compute") else array)


def complete_trials(data: xr.Dataset) -> np.ndarray:
    """Whether each trial has every position."""
    if "token_index" in data and "n_tokens" in data:
        has = data.token_index.variable < data.n_tokens.variable
    else:
        has = data.resid.variable.isel(layer=0, hidden=0).notnull()
    found = has.all([dim for dim in has.dims if dim != "trial"]).values
    if not found.any():
        raise StreambankError("No trial has all of these positions. Select fewer with .sel(position=...).")
    return found


def model_id(*parts: xr.Dataset) -> str | None:
    ids = {str(each) for part in parts if "model_id" in part for each in np.unique(part.model_id.values)}
    if len(ids) > 1:
        raise StreambankError("These trials come from different models. Use the trials of one model at a time.")
    return next(iter(ids), None)


def same_in_every_trial(*parts: xr.Dataset) -> np.ndarray:
    """For each position, whether every trial has the same tokens up to it: any difference there is rounding."""
    same = np.zeros(parts[0].sizes["position"], bool)
    if not all("token_index" in part and "token_id" in part for part in parts):
        return same
    index = np.concatenate([part.token_index.transpose("trial", ...).values.reshape(-1, len(same)) for part in parts])
    for position in np.flatnonzero((index == index[0]).all(0)):
        heads = [part.token_id.isel(token=slice(int(index[0, position]) + 1)).variable for part in parts]
        first = heads[0].isel(trial=0).compute()
        same[position] = all(bool((head == first).all()) for head in heads)
    return same


def require_finite(values: np.ndarray, where: str) -> None:
    if not np.isfinite(values).all():
        raise StreambankError(f"The activations at {where} hold NaN or inf. Drop those trials, or fix what made them.")
