"""The sites of a plain pass: hooks on the model's modules, and its own eager attention laid open."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from streambank.errors import StreambankError
from streambank.workers.engine.runs import Edit
from streambank.workers.model.devices import upload
from streambank.workers.model.modules import BlockOutput, attention_by, attributes, hidden_of, token_tables, with_hidden
from streambank.workers.model.sites import EMBED, Part, Site
from streambank.workers.model.sublayers import Visit, require_attention_interface, require_sums, tap

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Masking = Callable[[int, Tensor], Tensor]  # gives a layer's additive mask (prompt, head or 1, query, key) from its own
Arguments = tuple[tuple[Tensor, ...], dict[str, Tensor]]
STARVED = "This knockout leaves a token with nothing to attend to. Narrow `key`."
_attend: ContextVar[Callable[..., tuple[Tensor, Tensor]]] = ContextVar("streambank_eager")
AttentionInterface.register("streambank_eager", lambda *args, **options: _attend.get()(*args, **options))
AttentionMaskInterface.register("streambank_eager", eager_mask)


def eager_attention(module: nn.Module, *args: Tensor | None, **options: object) -> tuple[Tensor, Tensor]:
    """The model's own function of queries, keys, values and a mask. It gives the heads' outputs, and their weights."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


def visit_heads(visit: Visit, site: Site, values: Tensor) -> Tensor:
    """Visit values that are (prompt, head, token, width)."""
    by_token = values.transpose(1, 2)
    return visit(site, by_token.flatten(2).flatten(0, 1)).reshape(by_token.shape).transpose(1, 2)


def cut_mask(edits: Sequence[Edit], queries: np.ndarray, heads: int, layer: int, mask: Tensor) -> Tensor:
    """One prompt's mask at a layer, less the edges that these edits remove."""
    keys = np.arange(-mask.shape[-1], 0) + queries[-1] + 1  # a sliding window's cache has only the last ones
    least = torch.finfo(mask.dtype).min
    for edit in edits:
        if edit.site.layer == layer:
            mask = torch.where(upload(edit.blocks_by_head(queries, keys, heads), mask.device), least, mask)
            if bool((mask <= least).all(-1).any()):
                raise StreambankError(STARVED)
    return mask


@contextlib.contextmanager
def streaming(model: "PreTrainedModel", blocks: nn.ModuleList, leave: Visit) -> Iterator[None]:
    """Pass each table's output and each site of the stream through `leave`, as (prompt, token, width)."""

    def after(site: Site, _: nn.Module, __: object, given: BlockOutput) -> BlockOutput:
        return with_hidden(given, leave(site, hidden_of(given)))

    def before(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Arguments:
        if args:
            return (leave(EMBED, args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": leave(EMBED, kwargs["hidden_states"])}

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(blocks[0].register_forward_pre_hook(before, with_kwargs=True))
        for site, module in [*token_tables(model).items(), *((Site(i), block) for i, block in enumerate(blocks))]:
            hooks.enter_context(module.register_forward_hook(partial(after, site)))
        yield


@contextlib.contextmanager
def tapping(model: "PreTrainedModel", blocks: nn.ModuleList, sites: Collection[Site], visit: Visit) -> Iterator[None]:
    """Visit those of the sites that lie between a block's modules."""
    for part in {site.part for site in sites} & {Part.ATTN, Part.MLP}:
        require_sums(model, blocks, part)
    with contextlib.ExitStack() as hooks:
        for site in sites:
            if site.part.is_inner and not site.part.is_in_attention:
                hooks.enter_context(tap(model, blocks, site, visit))
        yield


@contextlib.contextmanager
def opened_attention(
    model: "PreTrainedModel", blocks: nn.ModuleList, sites: Collection[Site], visit: Visit, masking: Masking
) -> Iterator[None]:
    """Visit those of the sites that lie inside attention. Without any, the model attends as it would have."""
    if not (inside := [site for site in sites if site.part.is_in_attention]):
        yield
        return
    require_attention_interface(model, blocks, inside[0].part)
    layer_of = {module: layer for layer, block in enumerate(blocks) for module in block.modules()}

    def attend(
        module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor, **options: object
    ) -> tuple[Tensor, Tensor]:
        def seen(part: Part, values: Tensor) -> Tensor:
            site = Site(layer_of[module], part)
            return visit_heads(visit, site, values) if site in sites else values

        q, k, v = seen(Part.QUERIES, q), seen(Part.KEYS, k), seen(Part.VALUES, v)
        found, weights = eager_attention(module, q, k, v, masking(layer_of[module], attention_mask), **options)
        if Site(layer_of[module], Part.PATTERN) in sites:
            weights = seen(Part.PATTERN, weights)
            found = (weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)).transpose(1, 2).contiguous()
        return found, weights

    token = _attend.set(attend)
    try:
        with attributes([attention_by(model, "streambank_eager")]):
            yield
    finally:
        _attend.reset(token)
