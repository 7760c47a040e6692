"""Hashes that tell whether two models have the same weights."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from streambank.store.plan import digest

_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters")


@lru_cache(maxsize=256)
def _file_hash(path: Path, *changed: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def folder_revision(folder: Path) -> str:
    """A hash of every byte of the configuration and the weights."""
    files = sorted([folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    return "content-" + digest([_file_hash(f, f.stat().st_size, f.stat().st_ctime_ns) for f in files])


def _tensor_hash(tensor: Any) -> str:
    import torch

    if tensor.is_meta:  # offloaded to disk
        return "meta"
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    whole = len(data) // 8192 * 8192
    # Row and column sums of the bits are made where the tensor lies, and change with any real edit.
    words = (data if data.storage_offset() % 8 == 0 else data.clone())[:whole].view(torch.int64).view(-1, 1024)
    parts = words.sum(0), words.sum(1), data[whole:]
    return xxhash.xxh3_64_hexdigest(b"".join(part.cpu().numpy().tobytes() for part in parts))


def loaded_revision(model: Any, name: str) -> str:
    """The revision of the checkpoint that a model came from, if it still equals it; else a hash of its own."""
    hashes = {key: _tensor_hash(parameter) for key, parameter in model.named_parameters()}
    folder = _checkpoint(model, name)
    if folder is not None:
        revision = folder.name if folder.parent.name == "snapshots" else folder_revision(folder)
        saved = _saved_hashes(folder, revision, model.dtype)
        # Loading renames tensors by changing their prefixes, so the last parts of their names are compared.
        if all((_suffix(key), value) in saved for key, value in hashes.items()):
            return revision
    adapters = [
        [repr(getattr(m, key, None)) for key in _ADAPTER_STATE] for m in model.modules() if hasattr(m, "base_layer")
    ]
    return "content-" + digest([hashes, adapters, model.config.to_json_string()])


def _suffix(key: str) -> str:
    parts = key.split(".")
    return ".".join(parts[next((i for i, part in enumerate(parts) if part.isdecimal()), -1) :])


def _checkpoint(model: Any, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if name and Path(name).is_dir():
        return Path(name).resolve() if (Path(name) / "config.json").exists() else None
    try:
        found = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None


@lru_cache(maxsize=4)
def _saved_hashes(folder: Path, revision: str, dtype: Any) -> set[tuple[str, str]]:
    from safetensors import safe_open

    found = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {(_suffix(key), _tensor_hash(file.get_tensor(key).to(dtype))) for key in list(file.keys())}
    return found
