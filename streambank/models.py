"""How stores and results record their model, and how it is found again."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.tokenizer import Tokenizer, tokenizer_for
from streambank.store.files import Location
from streambank.store.plan import digest
from streambank.store.store import Store
from streambank.workers.model.sites import Site
from streambank.workers.model.spec import ModelSpec, commit_in, resolve


def model_attrs(spec: ModelSpec) -> dict[str, Any]:
    return {
        "model": spec.name,
        "revision": spec.revision,
        "dtype": spec.dtype,
        "n_layers": spec.n_layers,
        "hidden": spec.hidden,
    }


def layer_labels(layers: Iterable[int]) -> np.ndarray:
    labels = [Site.numbered(layer).label for layer in layers]
    return np.array(labels, object if "embed" in labels else np.int64)


def stored_model(attrs: Mapping[str, Any], model: Any, dtype: Any, trust_remote_code: bool) -> ModelSpec:
    """The model that made a store: found from its attributes, or given and checked to be the same."""
    pinned = commit_in(attrs["revision"])
    is_loaded = model is not None and not isinstance(model, str) and hasattr(model, "config")
    revision = pinned if model is None or model == attrs["model"] else None
    spec = resolve(
        attrs["model"] if model is None else model,
        dtype or (None if is_loaded else attrs["dtype"]),
        revision,
        trust_remote_code,
    )
    if attrs["revision"] not in spec.revisions:
        raise StreambankError(
            f"These trials come from the model {attrs['model']} ({attrs['revision']}), but {spec.name} has "
            "other weights, settings or hooks "
            f"({spec.revision}). Pass the model that made them as model=, or extract again."
        )
    return spec


def open_model(
    model: Any, options: Mapping[str, Any], out: Location | None = None, weights: bool = True
) -> tuple[ModelSpec, Tokenizer]:
    """A model's spec and its tokenizer, from a public function's options. No weights are loaded."""
    trusted = options.get("trust_remote_code", False)
    spec = resolve(model, options.get("dtype"), options.get("revision"), trusted, weights)
    store = Store.find(out) if out is not None and spec.dtype_is_guessed else None
    if store and "edits" not in store.plan.settings:  # such a store is from when that guess was always float32
        spec = replace(spec, dtype=store.plan.settings.get("dtype", spec.dtype))
    return spec, tokenizer_for(spec, options.get("tokenizer"))


def model_settings(spec: ModelSpec) -> dict[str, Any]:
    """What must be equal of a model for a store to be resumed."""
    return {"revision": spec.revision, "dtype": spec.dtype, "model_variant": spec.variant}


def other_models(spec: ModelSpec, model_ids: Iterable[str | None], what: str, allowed: bool) -> set[str]:
    """Those of these ids that are not this model's. Having any is an error, unless the caller has allowed it."""
    others = {each for each in model_ids if each} - set(map(digest, spec.revisions))
    if others and not allowed:
        raise StreambankError(
            f"{what} come from another model than {spec.name}, and different models' activations mean different "
            "things. Use its own; or, to compare checkpoints, pass allow_other_model=True."
        )
    return others
