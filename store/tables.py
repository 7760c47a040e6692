"""The table: the variables that the driver writes, kept under `_records` until a store is finished."""

import math
from dataclasses import replace

import numpy as np
import xarray as xr

from streambank.store.files import Files
from streambank.store.plan import Plan
from streambank.store.reader import table_key
from streambank.store.shards import ArraySpec, encode_chunks, pack, shard_key

SHARD_VALUES = 1 << 20


def with_table(files: Files, plan: Plan, table: xr.Dataset) -> Plan:
    """Store the table's variables under `_records`, and list them in the plan."""
    arrays, shards = dict(plan.arrays), dict(plan.table)
    for label, variable in table.variables.items():
        name = str(label).replace("tokens:", "tokens/")  # the packed group's variables come with this prefix
        variable = variable if variable.ndim else variable.set_dims("scalar")
        dims = [str(dim).removeprefix("tokens:") for dim in variable.dims]
        dtype = variable.dtype.name if variable.dtype.kind in "biuf" else "string"
        rest = [max(size, 1) for size in variable.shape[1:]]
        block = [max(1, min(variable.shape[0], SHARD_VALUES // math.prod(rest))), *rest]
        spec = arrays[name] = ArraySpec(dims, variable.shape, dtype, block, block)
        shards[name] = {}
        for shard in spec.shard_indices():
            values = variable[spec.region(shard)].values
            if dtype == "string":
                values = np.array([str(value) for value in values.flat], object).reshape(values.shape)
            key = shard_key(name, shard)
            parts, receipt = pack(spec, encode_chunks(spec, values), plan.salt + key)
            files.write(table_key(receipt), parts)
            shards[name][key] = receipt
    coords = dict.fromkeys([*plan.coords, *(str(name).replace("tokens:", "tokens/") for name in table.coords)])
    return replace(plan, arrays=arrays, table=shards, coords=list(coords))


def short_labels(plan: Plan) -> list[str]:
    """The labels that have fewer values than the store has trials."""
    sizes = {name: plan.arrays[name].shape[0] for name in plan.table if list(plan.arrays[name].dims) == ["trial"]}
    return [name for name, size in sizes.items() if size < sizes.get("trial", 0)]
