"""Results with a cell for each head or neuron, of which a plot can name only the largest."""

import numpy as np
import xarray as xr

UNITS = ("head", "neuron")
MOST_BARS = 20  # whose labels fit in a panel


def unit_dim(values: xr.DataArray) -> str | None:
    return next((dim for dim in UNITS if values.sizes.get(dim, 0) > 1), None)


def largest(result: xr.Dataset, metric: str) -> xr.Dataset:
    """The cells of largest magnitude, in order along one dimension, with labels such as "9.6" for layer and head."""
    values = result[metric]
    order = np.argsort(-abs(np.nan_to_num(values.values)), axis=None, kind="stable")[:MOST_BARS]
    places = dict(zip(map(str, values.dims), np.unravel_index(order, values.shape)))
    dims = sorted(places, key=lambda dim: dim != "layer")
    labels = [".".join(map(str, each)) for each in zip(*(values[dim].values[places[dim]] for dim in dims))]
    name = f"{'.'.join(dims)} (the largest {len(order)} of {values.size:,})"
    return result.isel({dim: xr.Variable(name, at) for dim, at in places.items()}).assign_coords({name: labels})
