"""A model's files, in a folder or on the hub, read without loading it."""

import hashlib
import json
import os
from collections import Counter
from functools import lru_cache
from pathlib import Path

import xxhash

from streambank.errors import StreambankError, listing
from streambank.store.plan import digest

_INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def locate(name: str | os.PathLike[str], revision: str | None = None) -> tuple[str, str | None]:
    """A model's absolute folder or hub name, and its hub commit if it has one."""
    from huggingface_hub import hf_hub_download

    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            hint = "Load the adapter with peft and pass the model." if (path / "adapter_config.json").exists() else ""
            raise StreambankError(f"{path} has no config.json, so it is not a Hugging Face model folder. {hint}")
        return str(path.resolve()), commit_of(path.resolve())
    try:
        return str(name), Path(hf_hub_download(str(name), "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        raise StreambankError(
            f"{str(name)!r} is not a folder, and the Hugging Face hub did not give a model of that name "
            f"({type(error).__name__}). Check the spelling; for a gated model, accept its terms and set HF_TOKEN."
        ) from error


def commit_of(folder: Path) -> str | None:
    """The commit, if this is a folder of the hub's cache."""
    return folder.name if folder.parent.name == "snapshots" and len(folder.name) == 40 else None


def _weights(folder: Path) -> list[Path]:
    return [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]


def _indexed(folder: Path) -> set[Path]:
    """The files that the folder's indexes name."""
    maps = [json.loads(index.read_text()).get("weight_map", {}) for index in folder.glob("*.index.json")]
    return {folder / name for weight_map in maps for name in weight_map.values()}


def require_weights(folder: Path) -> None:
    if not _weights(folder) and not _indexed(folder):
        raise StreambankError(f"{folder} holds no weights (model.safetensors). Download or save the whole model there.")
    for index in folder.glob(_INDEX):
        names = set(json.loads(index.read_text())["weight_map"].values())
        if lost := sorted(name for name in names if not (folder / name).exists()):
            raise StreambankError(f"{folder} lacks the weight files {listing(lost)}. Download the model again.")


@lru_cache(maxsize=256)
def _file_hash(path: Path, *changed: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def folder_revision(folder: Path) -> str:
    """A hash of every file that decides what the model computes.

    The tokenizer and the end tokens are not among them: a store records the tokens that they lead to.
    """
    config, indexed = folder / "config.json", {path for path in _indexed(folder) if path.exists()}
    files = {config, *_weights(folder), *indexed, *folder.glob("adapter_*.*"), *folder.glob("*quant*.json")}
    settings = json.loads(config.read_text())
    if "auto_map" in settings:
        files |= set(folder.glob("*.py"))
    if "transformers_weights" in settings:
        files.add(folder / settings["transformers_weights"])
    if indexed != set(_weights(folder)):  # the index chooses among them
        files |= set(folder.glob("*.index.json"))
    return "content-" + digest([_file_hash(f, f.stat().st_size, f.stat().st_ctime_ns) for f in sorted(files)])


def stored_bytes(name: str, commit: str | None) -> Counter[str]:
    """The bytes of a checkpoint's tensors, by safetensors' name for their dtype. Only headers are read."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    folder = (
        Path(name) if os.path.isdir(name) else Path(hub.hf_hub_download(name, "config.json", revision=commit)).parent
    )
    is_here = any(folder.glob("*.safetensors")) and all(path.exists() for path in _indexed(folder))
    try:
        if is_here or os.path.isdir(name):
            found = hub.get_local_safetensors_metadata(folder)
        else:
            found = hub.get_safetensors_metadata(name, revision=commit)
    except (FileNotFoundError, errors.NotASafetensorsRepoError):
        return Counter()
    sizes: Counter[str] = Counter()
    for file in found.files_metadata.values():
        for tensor in file.tensors.values():
            sizes[tensor.dtype] += tensor.data_offsets[1] - tensor.data_offsets[0]
    return sizes


def stored_dtype(name: str, commit: str | None) -> str:
    """The dtype of most of a checkpoint's weights, for a config that gives none."""
    sizes = stored_bytes(name, commit)
    return _DTYPES[max(_DTYPES, key=lambda dtype: sizes[dtype])]
