"""How stores and results record their model, and how it is found again."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.tokenizer import Tokenizer, tokenizer_for
from streambank.workers.engine.runs import EMBED
from streambank.workers.model.spec import ModelSpec, resolve


def model_attrs(spec: ModelSpec) -> dict[str, Any]:
    return {
        "model": spec.name,
        "revision": spec.revision,
        "dtype": spec.dtype,
        "n_layers": spec.n_layers,
        "hidden": spec.hidden,
    }


def layer_labels(layers: Iterable[int]) -> np.ndarray:
    labels = ["embed" if layer == EMBED else layer for layer in layers]
    return np.array(labels, object if "embed" in labels else np.int64)


def stored_model(attrs: Mapping[str, Any], model: Any, dtype: Any, trust_remote_code: bool) -> ModelSpec:
    """The model that made a store: found from its attributes, or given and checked to be the same."""
    pinned = None if attrs["revision"].startswith("content-") else attrs["revision"]
    is_loaded = model is not None and not isinstance(model, str) and hasattr(model, "config")
    revision = pinned if model is None or model == attrs["model"] else None
    spec = resolve(
        attrs["model"] if model is None else model,
        dtype or (None if is_loaded else attrs["dtype"]),
        revision,
        trust_remote_code,
    )
    if spec.revision != attrs["revision"]:
        raise StreambankError(
            f"These trials come from the model {attrs['model']} ({attrs['revision']}), but {spec.name} has "
            "other weights "
            f"({spec.revision}). Pass the model that made them as model=, or extract again."
        )
    return spec


def open_model(model: Any, options: Mapping[str, Any], weights: bool = True) -> tuple[ModelSpec, Tokenizer]:
    """A model's spec and its tokenizer, from a public function's options. No weights are loaded."""
    trusted = options.get("trust_remote_code", False)
    spec = resolve(model, options.get("dtype"), options.get("revision"), trusted, weights)
    return spec, tokenizer_for(spec, options.get("tokenizer"))
