"""What every analysis asks of a dataset: its activations, which trials count, and whose model it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streambank.errors import StreambankError, listing
from streambank.layers import SITE_DIMS, site_names

DIMS = ("trial", "layer", "position", "hidden")
Data = xr.Dataset | xr.DataArray
BATCH_NOISE = 0.05  # the most that rounding moves an activation, in any dtype
_FEATURES = "streambank_features"
MOST_CHOSEN_COPIES = 4  # trials 0 and 1 twice each may be a list that someone typed


@dataclass(frozen=True)
class Features:
    """Which site some activations are from, and the dimensions that have been flattened into `hidden`."""

    site: str
    sizes: dict[str, int]
    labels: dict[str, Any]  # the numbers of the heads or neurons: a list, or one that a selection has left

    @classmethod
    def of(cls, data: xr.Dataset) -> "Features":
        """Those of a dataset from `as_dataset`."""
        return data.attrs.get(_FEATURES) or cls("resid", {"hidden": data.sizes["hidden"]}, {})

    @property
    def attrs(self) -> dict[str, str]:
        return {} if self.site == "resid" else {"site": self.site}

    @property
    def can_be_massive(self) -> bool:
        """Attention only averages normalised values, so a head that is rarely large is a signal."""
        return self.site in ("resid", "mlp", "neurons")

    def marked(self, data: xr.Dataset) -> xr.Dataset:
        return data.assign_attrs({_FEATURES: self})

    def restored(self, values: xr.DataArray) -> xr.DataArray:
        """With the site's own dimensions in place of `hidden`."""
        flat = values.transpose(..., "hidden")
        shaped = flat.data.reshape(*flat.shape[:-1], *self.sizes.values())
        found = xr.DataArray(shaped, flat.coords, (*flat.dims[:-1], *self.sizes), flat.name, flat.attrs | self.attrs)
        return found.assign_coords(self.labels)


def site_of(values: xr.DataArray) -> str:
    """The site that an array names or, failing that, that its dimensions show."""
    for name in (values.attrs.get("site"), values.name):
        if name in SITE_DIMS:
            return str(name)
    return next((site for site in ("heads", "neurons") if SITE_DIMS[site][-1] in values.dims), "resid")


def stored_sites(data: xr.Dataset) -> list[str]:
    return [site for site in SITE_DIMS if site in data.data_vars and set(data[site].dims) - {"trial"}]


def site_values(data: Data, site: str | None) -> xr.DataArray:
    """A site's activations. If none is named, a dataset gives `resid`, or else the only site that it has."""
    if site is not None and [site] != site_names(site):
        raise StreambankError(f"site is {site!r}. Name one site at a time.")
    if isinstance(data, xr.DataArray):
        if site not in (None, site_of(data)) and site_of(data) != "resid":
            raise StreambankError(f"These activations are {site_of(data)!r}, not {site!r}. Leave `site` out.")
        return data.rename(site or site_of(data))
    stored = stored_sites(data) if isinstance(data, xr.Dataset) else []
    if not stored:
        raise StreambankError("Expected a dataset with `resid`, such as sb.open(path) gives.")
    site = site or (stored[0] if len(stored) == 1 else "resid")
    if site not in stored:
        raise StreambankError(
            f"These data lack the site {site!r}. Give site= as one of: {listing(stored)}; or extract it with sites=."
        )
    return data[site]


def _flattened(data: Data, site: str | None) -> xr.Dataset:
    """The dataset, with one site's activations alone: as `resid`, and with one dimension of features."""
    values = site_values(data, site)
    site = str(values.name)
    dims = ["hidden"] if "hidden" in values.dims else [dim for dim in SITE_DIMS[site] if dim in values.dims]
    if extra := set(values.dims) - {*DIMS, *dims}:
        expected = listing([*DIMS[:3], *SITE_DIMS[site]])
        raise StreambankError(f"`{site}` has the dimension {listing(extra)}; expected {expected}. Select or rename it.")
    if dims[-1:] not in (["hidden"], [SITE_DIMS[site][-1]]):
        raise StreambankError(
            f"`{site}` has no `{SITE_DIMS[site][-1]}` dimension. Keep it, or rename the feature dimension to it."
        )
    if isinstance(data, xr.DataArray):
        data = values.to_dataset().assign_attrs(values.attrs)
    unit_dims = {dim for name in stored_sites(data) for dim in SITE_DIMS[name]} & {"head", "neuron"}
    data = data.drop_vars([*stored_sites(data), *unit_dims], errors="ignore")
    if site == "resid":
        return data.assign(resid=values.variable)
    ordered = values.variable.transpose(..., *dims)
    others = ordered.dims[: -len(dims)]
    flat = xr.Variable((*others, "hidden"), ordered.data.reshape(*ordered.shape[: len(others)], -1), values.attrs)
    labels = {dim: values[dim].values.tolist() for dim in unit_dims if dim in SITE_DIMS[site] and dim in values.coords}
    features = Features(site, {dim: values.sizes[dim] for dim in dims}, {} if dims == ["hidden"] else labels)
    return _without_embed(features.marked(data.assign(resid=flat)))


def _without_embed(data: xr.Dataset) -> xr.Dataset:
    layers = np.atleast_1d(data.layer.values).tolist() if "layer" in data.coords else []
    if "embed" not in layers:
        return data
    if len(layers) == 1:
        raise StreambankError("'embed' is a layer of 'resid' alone. Select a block's number.")
    blocks = data.drop_isel(layer=layers.index("embed"))
    return blocks.assign_coords(layer=blocks.layer.values.astype(np.int64))


def as_dataset(data: Data, site: str | None = None) -> xr.Dataset:
    """A dataset whose `resid` has all of `DIMS`, in that order, each with a coordinate but `hidden`.

    Whichever site is meant takes the name `resid`, so analyses treat all alike. `Features.of` tells which it is.
    """
    data = _flattened(data, site)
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
        shared = {"trial", "layer", "position", "token", "span", "hidden", *data.dims}
        shared |= {"head"} if "head_dim" in data.dims else set()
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
        if not alike or Features.of(other) != Features.of(first):
            raise StreambankError(
                "These sets of trials have different sites, layers, positions or widths. Select the same in each."
            )


def require_finite(values: np.ndarray, where: str) -> None:
    if not np.isfinite(values).all():
        raise StreambankError(f"The activations at {where} hold NaN or inf. Drop those trials, or fix what made them.")


def has_exact(result: xr.Dataset) -> bool:
    """Whether a result says which of its cells are exact. A user's label of that name says something else."""
    return "exact" in result and result["exact"].dtype == bool and "trial" not in result["exact"].dims
