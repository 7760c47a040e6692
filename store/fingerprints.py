"""Hashes of what a job is given, so that a stored result is resumed only for the same."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
import xxhash

from streambank.store.plan import digest


def fingerprint(value: Any) -> str:
    """A hash of plain values and arrays, or of containers and dataclasses of them. Anything else is an error.

    A lazy array's name stands for its store and its operations. A dataclass's fields that have their default are left
    out, so that adding one keeps the hashes that stores already hold; so are those with `compare=False`.
    """
    if isinstance(value, xr.Dataset | xr.DataArray):
        variables = value.variables if isinstance(value, xr.Dataset) else {"": value.variable, **value.coords.variables}
        return fingerprint({name: [variables[name].dims, variables[name].data] for name in sorted(variables, key=str)})
    if hasattr(value, "dask"):
        return digest(value.name)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return digest([str(each) for each in value.flat])
    if isinstance(value, np.ndarray):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return digest([value.dtype.str, value.shape, xxhash.xxh3_64_hexdigest(content.data)])
    if dataclasses.is_dataclass(value):
        declared = {field.name: field for field in dataclasses.fields(value)}
        held = sorted(vars(value).items())
        return fingerprint({name: each for name, each in held if not _is_left_out(each, declared.get(name))})
    if isinstance(value, Mapping):
        return fingerprint([[str(key), each] for key, each in value.items()])
    if isinstance(value, set | frozenset):
        return digest(sorted(map(fingerprint, value)))
    if isinstance(value, list | tuple | range):
        return digest([fingerprint(each) for each in value])
    return digest(value.item() if isinstance(value, np.generic) else value)


def _is_left_out(value: Any, field: dataclasses.Field[Any] | None) -> bool:
    return field is not None and (not field.compare or (type(value) is type(field.default) and value == field.default))
