"""Steering vectors as safetensors files and as llama.cpp control vectors."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.sites import site_of
from streambank.errors import StreambankError

log = logging.getLogger("streambank")


def save_vectors(vectors: xr.DataArray, path: Any, *, model_hint: str = "llama") -> None:
    """Write a `.safetensors` file that `load_vectors` reads, or a `.gguf` control vector for llama.cpp.

    `model_hint` is llama.cpp's name for the architecture.
    """
    from safetensors.numpy import save_file

    path = Path(path)
    if not isinstance(vectors, xr.DataArray) or not {"hidden", "head_dim", "neuron"} & set(vectors.dims):
        raise StreambankError(
            "Expected a DataArray with a `hidden`, `head_dim` or `neuron` dimension, as sb.steering_vectors gives."
        )
    if path.suffix == ".gguf":
        return _save_gguf(vectors, path, model_hint)
    if path.suffix != ".safetensors":
        raise StreambankError(f"Can't tell the format of {path.name}. End it with .safetensors or .gguf.")
    coords = {name: [coord.dims, coord.values.tolist()] for name, coord in vectors.coords.items()}
    about = json.dumps({"dims": vectors.dims, "coords": coords, "attrs": vectors.attrs})
    save_file({"vectors": np.ascontiguousarray(vectors.values, np.float32)}, path, {"streambank_vectors": about})


def load_vectors(path: Any) -> xr.DataArray:
    """Read vectors that `save_vectors` wrote as safetensors."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            values, about = file.get_tensor("vectors"), json.loads(file.metadata()["streambank_vectors"])
    except (SafetensorError, KeyError, TypeError, OSError) as error:
        raise StreambankError(
            f"{path} holds no vectors ({error}). Give a .safetensors file from sb.save_vectors."
        ) from None
    coords = {
        name: (dims, np.array(labels, object if np.array(labels).dtype.kind == "U" else None))
        for name, (dims, labels) in about["coords"].items()
    }
    return xr.DataArray(values, coords, about["dims"], "vectors", about["attrs"])


def _save_gguf(vectors: xr.DataArray, path: Path, model_hint: str) -> None:
    """llama.cpp adds `direction.N` to the output of block N, counting from 0, and has no `direction.0`."""
    if (site := site_of(vectors)) != "resid":
        raise StreambankError(f"llama.cpp steers only the residual stream, not {site!r}. Save these as .safetensors.")
    try:
        from gguf import GGUFWriter
    except ImportError:
        raise StreambankError("Writing GGUF needs the gguf package. Run: pip install gguf") from None
    vectors = vectors.squeeze([dim for dim in vectors.dims if dim != "hidden" and vectors.sizes[dim] == 1])
    if "layer" not in vectors.coords or set(vectors.dims) - {"layer", "hidden"}:
        raise StreambankError(
            "A control vector has one direction for each layer. Select one position with .sel(position=...)."
        )
    vectors = (vectors if "layer" in vectors.dims else vectors.expand_dims("layer")).transpose("layer", "hidden")
    layers = dict(zip(vectors.layer.values.tolist(), vectors.values.astype(np.float32)))
    usable = {layer: vector for layer, vector in layers.items() if layer not in ("embed", 0)}
    if not usable:
        raise StreambankError("llama.cpp can't steer the embedding or block 0. Select a layer from 1 up.")
    if len(usable) < len(layers):
        log.warning("llama.cpp can't steer the embedding or block 0, so %s holds the layers from 1 up.", path.name)
    writer = GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", model_hint)
    writer.add_uint32("controlvector.layer_count", len(usable))
    for layer, vector in usable.items():
        writer.add_tensor(f"direction.{layer}", vector)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
