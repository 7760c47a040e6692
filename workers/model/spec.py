"""Which model a job means: resolved once, on the driver, without loading weights."""

import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from streambank.errors import StreambankError, listing
from streambank.layers import layer_label
from streambank.store.plan import digest
from streambank.workers.model.checkpoints import folder_revision, locate, require_weights, stored_bytes, stored_dtype
from streambank.workers.model.lock import MODEL_LOCK
from streambank.workers.model.sites import EMBED, Part, Site

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

DTYPES = ("float32", "bfloat16", "float16")
HOOKS = "+hooks-"  # joins a revision and the tag of the user's own code in the model
_REMOTE_CODE = "If you trust the code that it ships, pass trust_remote_code=True."


class Pinned(TypedDict):
    revision: str | None
    trust_remote_code: bool


@dataclass(frozen=True)
class ModelSpec:
    name: str  # a hub name, or an absolute folder
    revision: str  # a hub commit, or "content-" and a hash; then `HOOKS` and a tag, if it has any
    dtype: str
    n_layers: int
    hidden: int
    vocab: int
    context: int | None
    trust_remote_code: bool = False
    loaded: "PreTrainedModel | None" = field(default=None, compare=False, repr=False)
    variant: str | None = None  # what else decides its numbers, and so whether a store may be resumed
    dtype_is_guessed: bool = field(default=False, compare=False)  # neither the caller nor the config gave one

    @property
    def id(self) -> str:
        return digest(self.revision)

    @property
    def is_hooked(self) -> bool:
        return HOOKS in self.revision

    @property
    def revisions(self) -> set[str]:
        """Those whose trials and vectors this model takes: its own, and that of itself without hooks."""
        return {self.revision, self.revision.partition(HOOKS)[0]}

    @property
    def options(self) -> Pinned:
        """Arguments of `from_pretrained` that pin this model."""
        return {"revision": commit_in(self.revision), "trust_remote_code": self.trust_remote_code}

    def site(self, layer: int | str, part: Part = Part.RESID) -> Site:
        """The site that a user means by a layer."""
        label = layer_label(layer, self.n_layers)
        if label == "embed" and part != Part.RESID:
            raise StreambankError(f"'embed' comes before the blocks, so it has no {part.label}. Use block numbers.")
        if label == "embed":
            return EMBED
        if not isinstance(label, int):
            raise StreambankError(f"There is no layer {layer!r}. Use a block's number, -1 for the last, or 'embed'.")
        return Site(label, part)

    def shape(self, part: Part, layers: Iterable[int]) -> dict[str, int]:
        """A token's dimensions at one part of these blocks."""
        if not part.is_inner:
            return {"hidden": self.hidden}
        from streambank.workers.model.modules import find_blocks
        from streambank.workers.model.sublayers import site_shape

        blocks = find_blocks(model := self.skeleton())
        shapes = {layer: site_shape(model, blocks, Site(layer, part)) for layer in layers}
        first = next(iter(shapes.values()))
        if others := [layer for layer, shape in shapes.items() if shape != first]:
            raise StreambankError(
                f"The {part.label} of layer {listing(others)} are not {first}, as the others' are. Take layers of one "
                "size at a time."
            )
        return first

    def config(self) -> "PreTrainedConfig":
        from transformers import AutoConfig

        return self.loaded.config if self.loaded is not None else AutoConfig.from_pretrained(self.name, **self.options)

    def skeleton(self) -> "PreTrainedModel":
        """The model without weights, to be read and not changed."""
        return _skeleton(self) if self.loaded is None else self.loaded

    def weight_bytes(self) -> int:
        if self.loaded is not None:
            from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper

            tensors = [*self.loaded.parameters(), *self.loaded.buffers()]
            inner = [
                getattr(each, name) for each in tensors if is_wrapper(each) for name in each.__tensor_flatten__()[0]
            ]
            return sum(each.nbytes for each in [*tensors, *inner] if not is_wrapper(each))
        is_quantized = getattr(self.config(), "quantization_config", None)
        if is_quantized and (stored := stored_bytes(self.name, self.options["revision"]).total()):
            return stored
        return sum(each.numel() for each in self.skeleton().parameters()) * (4 if self.dtype == "float32" else 2)


@lru_cache(maxsize=1)
def _skeleton(spec: ModelSpec) -> "PreTrainedModel":
    import torch

    config = spec.config()
    with MODEL_LOCK, torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=spec.trust_remote_code)


def commit_in(revision: str) -> str | None:
    """The hub commit that a revision names, if it names one."""
    return None if revision.startswith("content-") else revision.partition(HOOKS)[0]


def auto_class(config: "PreTrainedConfig") -> type["PreTrainedModel"]:
    """Some language models, such as Mistral Small 3, load only together with their vision tower."""
    import transformers as hf

    kind = type(config)
    with_images = kind not in hf.MODEL_FOR_CAUSAL_LM_MAPPING and kind in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return hf.AutoModelForImageTextToText if with_images else hf.AutoModelForCausalLM


def resolve(
    model: object,
    dtype: object = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    weights: bool = True,
) -> ModelSpec:
    """Pin a hub name, a folder or a loaded model. `weights=False` is for work that needs only the tokenizer."""
    asked = str(dtype).removeprefix("torch.") if dtype else None
    if asked and asked not in DTYPES:
        raise StreambankError(f"Unknown dtype {asked!r}. Use one of: {listing(DTYPES)}.")
    with MODEL_LOCK:
        if isinstance(model, str | os.PathLike):
            return _resolve_named(model, asked, revision, trust_remote_code, weights)
        return _resolve_loaded(_unwrap(model), asked, trust_remote_code, weights)


def _resolve_named(
    model: str | os.PathLike[str], dtype: str | None, revision: str | None, trusted: bool, weights: bool
) -> ModelSpec:
    from transformers import AutoConfig

    name, commit = locate(model, revision)
    try:
        config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise StreambankError(f"transformers can't read {name}: {str(error).splitlines()[0]} {_REMOTE_CODE}") from error
    shape = _shape(config, name)
    if weights and os.path.isdir(name):
        require_weights(Path(name))
    revision = commit or (folder_revision(Path(name)) if weights else "content-")
    given = dtype or config.dtype or config.get_text_config().dtype
    dtype = str(given or (stored_dtype(name, commit) if weights else "float32")).removeprefix("torch.")
    return ModelSpec(name, revision, dtype, *shape, trusted, dtype_is_guessed=not given)


def _resolve_loaded(model: "PreTrainedModel", dtype: str | None, trusted: bool, weights: bool) -> ModelSpec:
    from streambank.workers.model.identity import foreign_code, identify

    own, name = str(model.dtype).removeprefix("torch."), model.config.name_or_path
    if dtype and dtype != own:
        raise StreambankError(f"The loaded model is {own}, not {dtype}. Load it with dtype={dtype!r}, or drop dtype.")
    name = os.path.abspath(name) if os.path.isdir(name) else name
    shape = _shape(model.config, name)
    revision, variant = identify(model, name) if weights else ("content-", None)
    if tag := foreign_code(model):
        # The same hook may do something else in the next call, so no call resumes another's store.
        revision, variant = revision + HOOKS + tag, f"hooks, which may have changed ({secrets.token_hex(4)})"
    return ModelSpec(name, revision, own, *shape, trusted, model, variant)


def _shape(config: "PreTrainedConfig", name: str) -> tuple[int, int, int, int | None]:
    """Depth, width, vocabulary and context length."""
    if getattr(config, "is_encoder_decoder", False):
        raise StreambankError(f"{name} is an encoder-decoder model. streambank needs a decoder-only one.")
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    return text.num_hidden_layers, text.hidden_size, text.vocab_size, context if context and context > 0 else None


def _unwrap(model: object) -> "PreTrainedModel":
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise StreambankError("Prompt-tuning adapters add hidden tokens, which is not supported. LoRA and its kin are.")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise StreambankError(
            f"`model` is a {type(model).__name__}. Give a hub name, a folder, or a model from AutoModelForCausalLM."
        )
    return model
