"""Whether a loaded model still computes what its checkpoint does; and a hash of it, if it does not."""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from streambank.store.plan import digest
from streambank.workers.model.checkpoints import commit_of, folder_revision

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Libraries whose modules and hooks treat every token alike, and keep their state where we look for it.
_KNOWN_CODE = {
    *("torch", "transformers", "transformers_modules", "accelerate", "peft"),
    *("bitsandbytes", "torchao", "optimum", "compressed_tensors", "gptqmodel", "hqq"),
}
# Settings and attributes that leave a forward pass's numbers as they are.
_HARMLESS = {
    *("dtype", "torch_dtype", "transformers_version", "architectures", "use_cache", "return_dict", "name_or_path"),
    *("output_hidden_states", "output_attentions", "bos_token_id", "eos_token_id", "pad_token_id", "padding_idx"),
    *("training", "gradient_checkpointing", "max_seq_len_cached", "quantization_config"),
}
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters")
_THIS_PROCESS = secrets.token_hex(8)
_hash_of_digest: dict[bytes, str] = {}


class Identity(NamedTuple):
    revision: str
    variant: str | None = None  # set if it has its checkpoint's weights, and yet rounds in another way


def foreign_code(model: "PreTrainedModel") -> str | None:
    """A tag for the user's own hooks and modules in a model, if it has any. It holds for as long as they stay."""
    everywhere = nn.modules.module
    found = [*everywhere._global_forward_hooks.items(), *everywhere._global_forward_pre_hooks.items()]
    for module in model.modules():
        found += [*module._forward_hooks.items(), *module._forward_pre_hooks.items()]
        forward = getattr(module, "_old_forward", module.forward)  # accelerate wraps it, to move tensors
        found += [
            (id(getattr(forward, "__func__", forward)), forward),
            (id(module), getattr(module, "_hf_hook", nn.Module)),
        ]
    foreign = [number for number, code in found if not _is_known(code)]
    return digest([_THIS_PROCESS, foreign]) if foreign else None


def _is_known(code: object) -> bool:
    while isinstance(code, partial):
        code = code.func
    return (getattr(code, "__module__", None) or "").partition(".")[0] in _KNOWN_CODE


def identify(model: "PreTrainedModel", name: str) -> Identity:
    """The checkpoint's revision, if the model has its weights, settings and modules; else a hash of its own."""
    weights = {key: _tensor_hash(parameter) for key, parameter in model.named_parameters()}
    structure, buffers, borrowed = _structure(model), _buffers(model), _borrowed_weights(model)
    weights |= borrowed
    if not borrowed and (folder := _checkpoint(model, name)) is not None:
        revision = commit_of(folder) or folder_revision(folder)
        saved = _saved(folder, revision, type(model), type(model.config), model.dtype)  # type: ignore[arg-type]
        if saved and _has_structure(structure, saved.structure) and _has_weights(model, weights, saved):
            gaps = {_buffer_gap(key, buffer, saved) for key, buffer in buffers.items()}
            if "changed" not in gaps:
                return Identity(revision, "rounded buffers" if "rounded" in gaps else None)
    adapters = [
        [repr(getattr(module, key, None)) for key in _ADAPTER_STATE]
        for module in model.modules()
        if hasattr(module, "base_layer")
    ]
    held = {key: _tensor_hash(buffer) for key, buffer in buffers.items()}
    return Identity("content-" + digest([weights, held, adapters, structure]))


def _borrowed_weights(model: "PreTrainedModel") -> dict[str, str]:
    """The first name of each weight that the user has put in a second place, which `named_parameters` leaves out."""
    declared = getattr(model, "all_tied_weights_keys", {})
    first_names: dict[int, str] = {}
    found = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        key = re.sub(r"\.(base_layer|original_module)\b", "", key)  # as it was before peft wrapped its module
        first = first_names.setdefault(id(parameter), key)
        if declared.get(key, key) != declared.get(first, first):
            found[key] = first
    return found


def _structure(model: "PreTrainedModel") -> dict[str, dict[str, str]]:
    """The settings, and each module's class and plain attributes, such as an attention's scale."""
    found = {"config": dict(_settings(model.config.to_dict()))}
    for name, module in model.named_modules(remove_duplicate=False):
        plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | None)}
        found[name] = {"class": type(module).__name__, **dict(_settings(plain))}
    return found


def _settings(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if key in _HARMLESS or str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", repr(list(value) if isinstance(value, tuple) else value)


def _has_structure(ours: Mapping[str, Mapping[str, str]], saved: Mapping[str, Mapping[str, str] | None]) -> bool:
    """Loading and running add attributes of their own, so only the checkpoint's are compared."""
    if ours.keys() != saved.keys() or ours["config"] != saved["config"]:
        return False
    return all(module is None or module.items() <= ours[name].items() for name, module in saved.items())


def _buffers(model: "PreTrainedModel") -> dict[str, Tensor]:
    found = dict(model.named_buffers())
    for name, module in model.named_modules():
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            # These rewrite their table as they run, from an original that they keep.
            found = {key: each for key, each in found.items() if not key.startswith(name) or "original" in key}
    return found


class _Saved(NamedTuple):
    """What a checkpoint gives when it is loaded afresh."""

    structure: dict[str, dict[str, str] | None]  # None for a module that a quantizer replaces
    tensors: set[tuple[str, str]]  # the end of each stored tensor's name, and its hash
    buffers: dict[str, Tensor]
    outside_blocks: dict[str, set[str]]  # hashes by `_own_name`, since there the end of a name is only "weight"


def _buffer_gap(key: str, buffer: Tensor, saved: _Saved) -> str | None:
    if (_suffix(key), _tensor_hash(buffer)) in saved.tensors:
        return None
    ours, fresh = buffer.cpu(), saved.buffers.get(key)
    if fresh is None or fresh.shape != ours.shape:
        return "changed"
    if torch.allclose(fresh.double(), ours.double(), rtol=1e-6, atol=0):  # a table may be computed on another device
        return None
    return "rounded" if torch.equal(fresh.to(ours.dtype), ours) else "changed"  # as `model.to(dtype)` leaves it


def _has_weights(model: "PreTrainedModel", hashes: Mapping[str, str], saved: _Saved) -> bool:
    from transformers.core_model_loading import revert_weight_conversion

    for key, found in hashes.items():
        if "." not in _suffix(key) and found not in saved.outside_blocks.get(_own_name(key), {found}):
            return False
    # Loading fuses some tensors, such as a block's experts. They are taken apart again, a module at a time.
    unmatched: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, parameter in model.named_parameters():
        if (_suffix(key), hashes[key]) not in saved.tensors:
            unmatched[key.rpartition(".")[0]][key] = parameter.detach()
    try:
        return all(
            (_suffix(key), _tensor_hash(tensor)) in saved.tensors
            for fused in unmatched.values()
            for key, tensor in revert_weight_conversion(model, fused).items()
        )
    except NotImplementedError:  # some conversions, such as torchao's, have no way back
        return False


def _suffix(key: str) -> str:
    """Loading renames tensors by changing their prefixes, so only the last parts of their names are compared."""
    parts = key.split(".")
    return ".".join(parts[next((i for i, part in enumerate(parts) if part.isdecimal()), -1) :])


def _own_name(key: str) -> str:
    """A tensor's name with only its own module's before it, such as "lm_head.weight"."""
    return ".".join(key.split(".")[-2:])


def _checkpoint(model: "PreTrainedModel", name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if name and Path(name).is_dir():
        return Path(name).resolve() if (Path(name) / "config.json").exists() else None
    try:
        found = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None


@lru_cache(maxsize=4)
def _saved(
    folder: Path,
    revision: str,
    model_class: type["PreTrainedModel"],
    config_class: type["PreTrainedConfig"],
    dtype: torch.dtype,
) -> _Saved | None:
    from accelerate import init_empty_weights
    from safetensors import safe_open

    if (folder / "adapter_config.json").exists():  # loading the folder would add an adapter to these weights
        return None
    config = config_class.from_pretrained(folder)
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        fresh = model_class._from_config(config, dtype=dtype)
    structure: dict[str, dict[str, str] | None] = dict(_structure(fresh))
    if getattr(config, "quantization_config", None):
        structure |= {name: None for name, module in fresh.named_modules() if isinstance(module, nn.Linear)}
    tensors = set()
    outside_blocks: dict[str, set[str]] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in list(file.keys()):
                tensor = file.get_tensor(key)
                forms = {tensor.dtype, dtype} if tensor.is_floating_point() else {tensor.dtype}  # some are never cast
                hashes = {_tensor_hash(tensor.to(form)) for form in forms}
                tensors |= {(_suffix(key), each) for each in hashes}
                if "." not in _suffix(key):
                    outside_blocks.setdefault(_own_name(key), set()).update(hashes)
    return _Saved(structure, tensors, dict(fresh.named_buffers()), outside_blocks)


def _tensor_hash(tensor: Tensor) -> str:
    """A hash of every byte, the same on every device."""
    if tensor.is_meta:  # offloaded, so its values can't be seen: it matches nothing
        return _THIS_PROCESS
    if hasattr(tensor, "__tensor_flatten__"):  # quantized: a wrapper of several plain tensors
        names, settings = tensor.__tensor_flatten__()  # which say, for one, whether its inputs are quantized too
        described = re.sub(r" at 0x\w+", "", repr((type(tensor), settings)))
        return digest([described, *(_tensor_hash(getattr(tensor, name)) for name in names)])
    data = tensor.data.contiguous().reshape(-1).view(torch.uint8)
    if data.is_cpu:
        return xxhash.xxh3_64_hexdigest(data.numpy().data)
    key = _digest_on_device(data)
    if key not in _hash_of_digest:
        _hash_of_digest[key] = _tensor_hash(data.cpu())
    return _hash_of_digest[key]


def _digest_on_device(data: Tensor) -> bytes:
    """Random sums of the bytes, made where they lie, so that a GPU's weights are copied back only once."""
    row, rows_at_once = 1 << 14, 1 << 11  # bytes; each step then widens 32 MiB
    whole = len(data) // row * row
    words = (data if data.storage_offset() % 4 == 0 else data.clone())[:whole].view(torch.int32).view(-1, row // 4)
    factors = torch.randint(1 << 62, (row // 4,), generator=torch.Generator().manual_seed(0)).to(data.device)
    sums = [(part.long() * factors).sum(1).view(torch.uint8) for part in words.split(rows_at_once)]
    return xxhash.xxh3_128_digest(torch.cat([*sums, data[whole:]]).cpu().numpy().data)
