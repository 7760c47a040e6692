"""The table: the variables that the driver writes, kept under `_records` until a store is finished."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from streambank.store.files import Files
from streambank.store.plan import Plan
from streambank.store.reader import StoredArray, table_key
from streambank.store.shards import ArraySpec, Index, Receipt, encode_chunks, pack, shard_key

SHARD_VALUES = 1 << 20
DERIVED_VALUES = 1 << 14  # in a shard: each may be a text of a kilobyte, made from hundreds of tokens
# Turns a block of an array's trials into variables that have all of its dimensions but the last.
Derive = Callable[[np.ndarray], Mapping[str, np.ndarray]]


def with_table(files: Files, plan: Plan, table: xr.Dataset) -> Plan:
    """Store the table's variables under `_records`, and list them in the plan."""
    arrays, shards = dict(plan.arrays), dict(plan.table)
    for label, variable in table.variables.items():
        name = str(label).replace("tokens:", "tokens/")  # the packed group's variables come with this prefix
        variable = variable if variable.ndim else variable.set_dims("scalar")
        dims = [str(dim).removeprefix("tokens:") for dim in variable.dims]
        block = _block(variable.shape, SHARD_VALUES)
        spec = arrays[name] = ArraySpec(dims, variable.shape, _dtype_name(variable.dtype), block, block)
        shards[name] = {}
        for shard in spec.shard_indices():
            shards[name] |= _write_copy(files, plan.salt, name, spec, shard, variable[spec.region(shard)].values)
    coords = dict.fromkeys([*plan.coords, *(str(name).replace("tokens:", "tokens/") for name in table.coords)])
    return replace(plan, arrays=arrays, table=shards, coords=list(coords))


def with_derived(files: Files, plan: Plan, source: StoredArray, derive: Derive) -> Plan:
    """`with_table`, for variables that are worked out from a stored array. Only a shard of each is held at a time."""
    dims, shape = source.spec.dims[:-1], source.shape[:-1]
    block = _block(shape, DERIVED_VALUES)
    arrays: dict[str, ArraySpec] = {}
    shards: dict[str, dict[str, Receipt]] = defaultdict(dict)
    for number, first in enumerate(range(0, shape[0], block[0])):
        shard = (number, *[0] * (len(shape) - 1))
        for name, values in derive(source[first : first + block[0]]).items():
            arrays[name] = ArraySpec(dims, shape, _dtype_name(values.dtype), block, block)
            shards[name] |= _write_copy(files, plan.salt, name, arrays[name], shard, values)
    return replace(plan, arrays=plan.arrays | arrays, table=plan.table | shards)


def _block(shape: Sequence[int], most_values: int) -> list[int]:
    """Whole rows, and at least one."""
    rest = [max(size, 1) for size in shape[1:]]
    return [max(1, min(shape[0], most_values // math.prod(rest))), *rest]


def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.kind in "biuf" else "string"


def _write_copy(
    files: Files, salt: str, name: str, spec: ArraySpec, shard: Index, values: np.ndarray
) -> dict[str, Receipt]:
    if spec.dtype == "string":
        values = np.array([str(value) for value in values.flat], object).reshape(values.shape)
    key = shard_key(name, shard)
    parts, receipt = pack(spec, encode_chunks(spec, values), salt + key)
    files.write(table_key(receipt), parts)
    return {key: receipt}


def short_labels(plan: Plan) -> list[str]:
    """The labels that have fewer values than the store has trials."""
    sizes = {name: plan.arrays[name].shape[0] for name in plan.table if list(plan.arrays[name].dims) == ["trial"]}
    return [name for name, size in sizes.items() if size < sizes.get("trial", 0)]
