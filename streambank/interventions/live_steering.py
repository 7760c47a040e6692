"""Steering a user's own model, in their own code."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from streambank.errors import StreambankError
from streambank.interventions.edits import checked_vectors, vector_at
from streambank.interventions.grid import as_list
from streambank.workers.engine.runs import EMBED
from streambank.workers.model.modules import find_blocks, hidden_of, with_hidden
from streambank.workers.model.spec import resolve


@contextlib.contextmanager
def steering(model: Any, vectors: Any, *, strength: float = 1.0, layers: Any = None) -> Iterator[None]:
    """Within this block, add `strength` times the vectors at every token that `model` computes.

    `layers` defaults to those that the vectors are labelled with. The model is left as it was found.
    """
    spec = resolve(model)
    vectors = checked_vectors(vectors, spec)
    if (
        spec.loaded is None
        or vectors.sizes.get("position", 1) > 1
        or (layers is None and "layer" not in vectors.coords)
    ):
        raise StreambankError(
            "Give a loaded model, the vectors of one position (.sel(position=...)), and their layers."
        )
    vectors = vectors.squeeze("position") if "position" in vectors.dims else vectors
    blocks = find_blocks(spec.loaded)

    def shifted(vector: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return (hidden.float() + vector.to(hidden.device)).to(hidden.dtype)

    with contextlib.ExitStack() as hooks:
        for layer in {spec.layer(each) for each in as_list(vectors.layer if layers is None else layers)}:
            shift = partial(shifted, strength * torch.from_numpy(vector_at(vectors, layer, ())))
            if layer == EMBED:
                hook = blocks[0].register_forward_pre_hook(lambda _, args, f=shift: (f(args[0]), *args[1:]))
            else:
                hook = blocks[layer].register_forward_hook(
                    lambda _, __, out, f=shift: with_hidden(out, f(hidden_of(out)))
                )
            hooks.enter_context(hook)
        yield
