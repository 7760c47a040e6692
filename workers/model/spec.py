"""Which model a job means: resolved once, on the driver, without loading weights."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streambank.errors import StreambankError, listing
from streambank.store.plan import digest
from streambank.workers.model.identity import folder_revision, loaded_revision

DTYPES = ("float32", "bfloat16", "float16")
_REMOTE_CODE = "If you trust the code that it ships, pass trust_remote_code=True."


@dataclass(frozen=True)
class ModelSpec:
    name: str  # a hub name, or an absolute folder
    revision: str  # a hub commit, or "content-" and a hash of the weights
    dtype: str
    n_layers: int
    hidden: int
    vocab: int
    context: int | None
    trust_remote_code: bool = False
    loaded: Any = field(default=None, compare=False, repr=False)

    @property
    def id(self) -> str:
        return digest(self.revision)

    @property
    def options(self) -> dict[str, Any]:
        """Arguments of `from_pretrained` that pin this model."""
        commit = None if self.revision.startswith("content-") else self.revision
        return {"revision": commit, "trust_remote_code": self.trust_remote_code}

    def layer(self, layer: Any) -> int:
        """A block's number; -1 stands for "embed" in the result."""
        if layer == "embed":
            return -1
        if isinstance(layer, bool) or not hasattr(layer, "__index__") or not -self.n_layers <= layer < self.n_layers:
            raise StreambankError(
                f"There is no layer {layer!r}: this model has blocks 0 to {self.n_layers - 1}. "
                "Use one of those, -1 for the last, or 'embed'."
            )
        return int(layer) % self.n_layers

    def skeleton(self) -> Any:
        """The model without weights."""
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        if self.loaded is not None:
            return self.loaded
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(self.name, **self.options)
            return AutoModelForCausalLM.from_config(config, trust_remote_code=self.trust_remote_code)

    def weight_bytes(self) -> int:
        return sum(p.numel() for p in self.skeleton().parameters()) * (4 if self.dtype == "float32" else 2)


def locate(name: str | os.PathLike[str], revision: str | None = None) -> tuple[str, str | None]:
    """A model's absolute folder or hub name, and its hub commit if it has one."""
    from huggingface_hub import hf_hub_download

    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            hint = "Load the adapter with peft and pass the model." if (path / "adapter_config.json").exists() else ""
            raise StreambankError(f"{path} has no config.json, so it is not a Hugging Face model folder. {hint}")
        path = path.resolve()
        return str(path), path.name if path.parent.name == "snapshots" and len(path.name) == 40 else None
    try:
        return str(name), Path(hf_hub_download(str(name), "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        raise StreambankError(
            f"{str(name)!r} is not a folder, and the Hugging Face hub did not give a model of that name "
            f"({type(error).__name__}). Check the spelling; for a gated model, accept its terms and set HF_TOKEN."
        ) from error


def resolve(
    model: Any, dtype: Any = None, revision: str | None = None, trust_remote_code: bool = False, weights: bool = True
) -> ModelSpec:
    """Pin a hub name, a folder or a loaded model. `weights=False` is for work that needs only the tokenizer."""
    from transformers import AutoConfig

    dtype = dtype and str(dtype).removeprefix("torch.")
    if dtype and dtype not in DTYPES:
        raise StreambankError(f"Unknown dtype {dtype!r}. Use one of: {listing(DTYPES)}.")
    if isinstance(model, str | os.PathLike):
        name, commit = locate(model, revision)
        try:
            config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise StreambankError(
                f"transformers can't read {name}: {str(error).splitlines()[0]} {_REMOTE_CODE}"
            ) from error
        if weights and os.path.isdir(name):
            _require_weights(Path(name))
        revision, loaded = commit or (folder_revision(Path(name)) if weights else "content-"), None
        dtype = dtype or str(config.dtype or config.get_text_config().dtype or "float32").removeprefix("torch.")
    else:
        loaded = _unwrap(model)
        config, own = loaded.config, str(loaded.dtype).removeprefix("torch.")
        if dtype and dtype != own:
            raise StreambankError(
                f"The loaded model is {own}, not {dtype}. Load it with dtype={dtype!r}, or drop dtype."
            )
        name, dtype = config.name_or_path, own
        name = os.path.abspath(name) if os.path.isdir(name) else name
        revision = loaded_revision(loaded, name) if weights else "content-"
    if getattr(config, "is_encoder_decoder", False):
        raise StreambankError(f"{name} is an encoder-decoder model. streambank needs a decoder-only one.")
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    shape = text.num_hidden_layers, text.hidden_size, text.vocab_size, context if context and context > 0 else None
    return ModelSpec(name, revision, dtype, *shape, trust_remote_code, loaded)


def _unwrap(model: Any) -> Any:
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise StreambankError("Prompt-tuning adapters add hidden tokens, which is not supported. LoRA and its kin are.")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise StreambankError(
            f"`model` is a {type(model).__name__}. Give a hub name, a folder, or a model from AutoModelForCausalLM."
        )
    return model


def _require_weights(folder: Path) -> None:
    if not [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        raise StreambankError(f"{folder} holds no weights (model.safetensors). Download or save the whole model there.")
    for index in folder.glob("model.safetensors.index.json"):
        if lost := sorted(
            f for f in set(json.loads(index.read_text())["weight_map"].values()) if not (folder / f).exists()
        ):
            raise StreambankError(f"{folder} lacks the weight files {listing(lost)}. Download the model again.")
