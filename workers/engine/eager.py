"""The inside of a block in a plain pass: hooks on its modules, and the model's own eager attention laid open."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from streambank.workers.model.modules import attention_by, attributes
from streambank.workers.model.sites import Part, Site
from streambank.workers.model.sublayers import Visit, require_attention_interface, require_sums, tap

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Masking = Callable[[int, Tensor], Tensor]  # gives a layer's additive mask (prompt, head or 1, query, key) from its own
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
        seen(Part.PATTERN, weights)
        return found, weights

    token = _attend.set(attend)
    try:
        with attributes([attention_by(model, "streambank_eager")]):
            yield
    finally:
        _attend.reset(token)
