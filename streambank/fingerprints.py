"""What a job's inputs are, so that a stored result is resumed only for the same ones."""

from typing import Any

import numpy as np
import xarray as xr
import xxhash

from .store.datasets import source_of
from .store.files import files_at
from .store.plan import digest
from .store.store import ShardWriter


def fingerprint(value: Any) -> str:
    """A hash of arrays, or of lists or dicts of them. A lazy array's name stands for its store and its operations."""
    if hasattr(value, "dask"):
        return digest(value.name)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return digest([str(each) for each in value.flat])
    if isinstance(value, np.ndarray):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return digest([value.dtype.str, value.shape, xxhash.xxh3_64_hexdigest(content.data)])
    if isinstance(value, dict):
        return fingerprint([[str(key), each] for key, each in value.items()])
    if isinstance(value, list | tuple):
        return digest([fingerprint(each) for each in value])
    return digest(value.item() if isinstance(value, np.generic) else value)


def stores_behind(*datasets: xr.Dataset) -> list[ShardWriter]:
    """The stores that workers will read, for checking that they can see them."""
    sources = {
        source_of(data)
        for data in datasets
        if "resid" in data and data.resid.chunks and "streambank_format" in data.attrs
    }
    return [ShardWriter(files_at(source), "", {}) for source in sources if source]
