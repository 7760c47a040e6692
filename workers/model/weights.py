"""Single weights and modules of a model, on the CPU, read without loading the rest."""

import copy
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from streambank.errors import UnsupportedModelError
from streambank.workers.model.spec import ModelSpec

_WHOLE = "model.safetensors"
_REMEDY = "Load the model yourself, and pass it as model=."


class Weights:
    """`model` has the modules; their weights come from its checkpoint, unless the user has loaded it."""

    def __init__(self, spec: ModelSpec) -> None:
        if spec.is_hooked or getattr(spec.config(), "quantization_config", None):
            raise UnsupportedModelError(
                f"{spec.name} is quantized or has hooks, so its weights alone do not give its outputs. Use sb.sweep."
            )
        self.spec, self.model = spec, spec.skeleton()
        self._keys: dict[int, str] = {}  # by the weight's id
        self._opened: dict[str, Any] = {}

    def rows(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """Part of one of the model's weights, in float32."""
        if not weight.is_meta:
            return weight.detach()[rows].to("cpu", torch.float32)
        if self.spec.loaded is not None:
            raise UnsupportedModelError("Parts of this model are offloaded to disk. Give its name or folder instead.")
        key = self._keys[id(weight)] if id(weight) in self._keys else self._key_of(weight)
        stored = self._open(self._files[key]).get_slice(key)
        if list(stored.get_shape()) != list(weight.shape):
            raise UnsupportedModelError(f"The checkpoint's {key} is not laid out as the model holds it. {_REMEDY}")
        return stored[rows].to(getattr(torch, self.spec.dtype)).float()  # rounded as it was when the model ran

    def module(self, module: nn.Module) -> nn.Module:
        """A copy of one of the model's modules that works in float32."""
        loaded: dict[int, Any] = {id(each): nn.Parameter(self.rows(each), False) for each in module.parameters()}
        own = copy.deepcopy(module, loaded)
        for each in own.modules():
            vars(each).pop("forward", None)  # accelerate's, which moves inputs to the module's old device
        return own.eval()

    def _key_of(self, weight: Tensor) -> str:
        """Checkpoints differ from their model in the prefixes of names, and hold a tied weight under any of its own."""
        names = [name for name, each in self.model.named_parameters(remove_duplicate=False) if each is weight]
        for name in reversed(names):  # the output's own name comes last
            likeness = {key: _likeness(name, key) for key in self._files}
            best = max(likeness.values())
            found = [key for key in likeness if likeness[key] == best]
            if best > (0, 0) and len(found) == 1:
                return self._keys.setdefault(id(weight), found[0])
        raise UnsupportedModelError(f"Can't find {names[0]} in the checkpoint of {self.spec.name}. {_REMEDY}")

    @cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each weight."""
        is_plain = not getattr(self.spec.config(), "transformers_weights", None)
        if is_plain and not (os.path.isdir(self.spec.name) and self._path("adapter_config.json")):
            if self._path(_WHOLE):
                return dict.fromkeys(self._open(_WHOLE).keys(), _WHOLE)
            if index := self._path(f"{_WHOLE}.index.json"):
                return json.loads(index.read_text())["weight_map"]
        raise UnsupportedModelError(f"{self.spec.name} is not a plain safetensors checkpoint. {_REMEDY}")

    def _path(self, name: str) -> Path | None:
        """From the hub, only the files that are asked for are downloaded."""
        from huggingface_hub import errors, hf_hub_download

        if os.path.isdir(self.spec.name):
            return path if (path := Path(self.spec.name, name)).exists() else None
        try:
            return Path(hf_hub_download(self.spec.name, name, revision=self.spec.options["revision"]))
        except errors.EntryNotFoundError:
            return None

    def _open(self, name: str) -> Any:
        if name not in self._opened:
            if (path := self._path(name)) is None:
                raise UnsupportedModelError(f"The file {name} of {self.spec.name} is missing. Download it again.")
            self._opened[name] = safe_open(path, "pt")
        return self._opened[name]


def _likeness(name: str, key: str) -> tuple[int, int]:
    """Whether a checkpoint's key may be this weight; then how many parts of their prefixes they share."""
    # GPT-NeoX's checkpoints have another name for the output layer.
    ours, theirs = (each.replace("embed_out.", "lm_head.").split(".") for each in (name, key))
    start = next((i for i, part in enumerate(ours) if part.isdecimal()), len(ours) - 1) - 1
    prefix, own = set(ours[:start]), ours[start:]
    # A vision tower has weights of the same names, under a prefix of its own.
    if theirs[-len(own) :] != own or not set(theirs[: -len(own)]) <= {*prefix, "model", "language_model"}:
        return 0, 0
    return 1, len(prefix & set(theirs))
