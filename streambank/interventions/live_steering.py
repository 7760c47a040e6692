"""Steering a user's own model, in their own code."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from streambank.errors import StreambankError
from streambank.interventions.grid import as_list
from streambank.interventions.vectors import Vectors, VectorsLike
from streambank.models import other_models
from streambank.workers.model.modules import BlockOutput, find_blocks, hidden_of, with_hidden
from streambank.workers.model.sites import EMBED
from streambank.workers.model.spec import resolve


@contextlib.contextmanager
def steering(
    model: Any, vectors: VectorsLike, *, strength: float = 1.0, layers: Any = None, allow_other_model: bool = False
) -> Iterator[None]:
    """Within this block, add `strength` times the vectors at every token that `model` computes.

    `layers` defaults to those that the vectors are labelled with. The model is left as it was found.
    """
    spec = resolve(model)
    checked = Vectors(vectors, {"hidden": spec.hidden})
    other_models(spec, checked.model_ids, "The vectors", allow_other_model)
    array = checked.array
    is_one = array.sizes.get("position", 1) == array.sizes.get("vector", 1) == 1
    if spec.loaded is None or not is_one or (layers is None and "layer" not in array.coords):
        raise StreambankError("Give a loaded model, one vector of one position (.sel(position=...)), and their layers.")
    blocks, names = find_blocks(spec.loaded), as_list(array.position) if "position" in array.dims else []

    def shifted(vector: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return (hidden.float() + vector.to(hidden.device)).to(hidden.dtype)

    def before(vector: torch.Tensor, _: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return shifted(vector, args[0]), *args[1:]

    def after(vector: torch.Tensor, _: torch.nn.Module, __: object, output: BlockOutput) -> BlockOutput:
        return with_hidden(output, shifted(vector, hidden_of(output)))

    with contextlib.ExitStack() as hooks:
        for site in {spec.site(each) for each in as_list(array.layer if layers is None else layers)}:
            vector = strength * torch.from_numpy(checked.at(site, names)[0])
            if site == EMBED:
                hooks.enter_context(blocks[0].register_forward_pre_hook(partial(before, vector)))
            else:
                hooks.enter_context(blocks[site.layer].register_forward_hook(partial(after, vector)))
        yield
