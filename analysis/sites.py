"""What every analysis asks of a dataset: its activations, which trials count, and whose model it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streambank.errors import StreambankError, listing

DIMS = ("trial", "layer", "position", "hidden")
Data = xr.Dataset | xr.DataArray
BATCH_NOISE = 0.05  # the most that rounding moves an activation, in any dtype
MOST_CHOSEN_COPIES = 4  # trials 0 and 1 twice each may be a list that someone typed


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
    refuse_selection_by_flags(data)
    return data


def refuse_selection_by_flags(data: xr.Dataset) -> None:
    """`ds.sel(trial=column)` takes a column of 0 and 1 for trial numbers, and gives many copies of those two trials."""
    if "trial" not in data.coords or data.sizes["trial"] <= MOST_CHOSEN_COPIES or data.trial.dtype.kind not in "iuf":
        return
    numbers, first, which = np.unique(data.trial.values, return_index=True, return_inverse=True)
    if numbers.tolist() != [0, 1]:
        return
    columns = [pd.Series(coord.values) for coord in data.coords.values() if coord.dims == ("trial",)]
    if all(values.equals(values[first[which]].reset_index(drop=True)) for values in columns):
        raise StreambankError(
            f"These {len(which)} trials are copies of trials 0 and 1, as ds.sel(trial=ds.label) gives when the column "
            "holds 0 and 1. Select with ds.sel(trial=ds.label == 1). If the copies are meant, number them anew with "
            f"assign_coords(trial=range({len(which)}))."
        )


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


def require_same_sites(parts: Sequence[xr.Dataset]) -> None:
    first = parts[0]
    for other in parts[1:]:
        alike = all(other.indexes[dim].equals(first.indexes[dim]) for dim in ("layer", "position"))
        if not alike or other.sizes["hidden"] != first.sizes["hidden"]:
            raise StreambankError(
                "These sets of trials have different layers, positions or widths. Select the same in each."
            )


def require_finite(values: np.ndarray, where: str) -> None:
    if not np.isfinite(values).all():
        raise StreambankError(f"The activations at {where} hold NaN or inf. Drop those trials, or fix what made them.")
