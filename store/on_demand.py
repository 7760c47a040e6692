"""A stored array that is read when it is used, and then acts as NumPy's: `.item()` works, as it does not with dask."""

from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from streambank.store.reader import StoredArray


class _Backend(BackendArray):
    def __init__(self, array: StoredArray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        return np.asarray(self.array[key], self.dtype)


def on_demand(array: StoredArray) -> Any:
    """Data for an xarray variable, wrapped as `xarray.open_dataset` wraps a file's."""
    unread: Any = indexing.LazilyIndexedArray(_Backend(array))
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(unread))
