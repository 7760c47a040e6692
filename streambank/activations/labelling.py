"""`sb.add_labels`: new per-trial labels for a finished store."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import StreambankError
from streambank.inputs.labels import label_name, to_array
from streambank.store.datasets import open_store
from streambank.store.files import Location
from streambank.store.store import Store


def add_labels(
    path: Location, labels: Mapping[str, Any] | None = None, *, overwrite: bool = False, **named: Any
) -> xr.Dataset:
    """Add per-trial labels to a finished store, one value for each trial, in the store's order.

    A DataArray is matched to the store by its `trial` coordinate.
    """
    dataset, table = open_store(path), {}
    for name, values in {**(labels or {}), **named}.items():
        if label_name(name) != name or name in dataset.data_vars or name in dataset.dims:
            raise StreambankError(f"A store can't use {name!r} as a label's name. Choose another.")
        if isinstance(values, xr.DataArray) and "trial" in values.indexes:
            values = values.reindex(trial=dataset.trial)
        if np.ndim(values) != 1 or len(values) != dataset.sizes["trial"]:
            raise StreambankError(
                f"{name!r} has shape {np.shape(values)}. Give one value for each of the "
                f"{dataset.sizes['trial']} trials."
            )
        array = to_array(
            [value.item() if isinstance(value, np.generic) else value for value in np.asarray(values, object)]
        )
        if name in dataset and not overwrite and not xr.Variable("trial", array).equals(dataset[name].variable):
            raise StreambankError(
                f"The store already has other values for {name!r}. Pass overwrite=True to replace them."
            )
        table[name] = ("trial", array)
    store = Store(path)
    store.revise(store.plan, xr.Dataset(coords=table))
    store.finish()
    return open_store(path)
