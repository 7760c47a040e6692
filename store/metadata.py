"""The `zarr.json` documents through which plain Zarr and xarray see a finished store."""

from collections.abc import Collection, Mapping
from typing import Any

from streambank.store.shards import BLOCK_BYTES, LEVEL, ArraySpec

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


def array_attrs(name: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Activations name their model themselves, so that what is computed from them does too."""
    if name in ("resid", "tokens/resid", "tokens/embed"):
        return {"revision": attrs["revision"]}
    if name in attrs.get("sites", ()):
        return {"revision": attrs["revision"], "site": name}
    return {}


def _array(spec: ArraySpec, attrs: dict[str, Any]) -> dict[str, Any]:
    text = spec.dtype == "string"
    blosc = {
        "cname": "lz4",
        "clevel": LEVEL,
        "shuffle": "bitshuffle",
        "typesize": 1 if text else spec.numpy_dtype.itemsize,
        "blocksize": BLOCK_BYTES,
    }
    serializer = {"name": "vlen-utf8", "configuration": {}} if text else _BYTES
    sharding = {
        "chunk_shape": list(spec.chunks),
        "codecs": [serializer, {"name": "blosc", "configuration": blosc}, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(spec.shape),
        "data_type": spec.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(spec.shards)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": "NaN" if spec.numpy_dtype.kind == "f" else spec.fill,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": list(spec.dims),
        "attributes": attrs,
    }


def documents(
    arrays: Mapping[str, ArraySpec], coords: Collection[str], attrs: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Every node's metadata by key, consolidated, with the root last."""
    nodes = {name: _array(spec, array_attrs(name, attrs)) for name, spec in arrays.items()}
    nodes["_records"] = {"zarr_format": 3, "node_type": "group", "attributes": {}}
    for prefix in ["tokens/", ""]:
        members = {name.removeprefix(prefix): node for name, node in nodes.items() if name.startswith(prefix)}
        # xarray separates these names by spaces, so it sees a label with a space in its name as a data variable.
        named = [name for name in members if prefix + name in coords and name.split("/") == name.split()]
        if members:
            nodes[prefix.rstrip("/")] = {
                "zarr_format": 3,
                "node_type": "group",
                "attributes": {**attrs, "coordinates": " ".join(named)},
                "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members},
            }
    return {f"{name}/zarr.json".lstrip("/"): node for name, node in nodes.items()}
