"""The sites inside a block, found in the model's own modules by their shapes."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from streambank.errors import UnsupportedModelError
from streambank.workers.model.modules import BlockOutput, hidden_of, mixes_tokens_outside_attention, with_hidden
from streambank.workers.model.sites import Part, Site

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Visit = Callable[[Site, Tensor], Tensor]  # is given a site's (row, width) values, and gives those to go on with
SUM_STEPS = 8  # of the dtype, by which a block's parts may miss its output: two additions round by at most one
_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_MIXER_NAMES = ("linear_attn", "mamba", "conv")
# These begin the names of layers that read the stream, and whose output may be as wide as it.
_READERS = ("q", "k", "v", "gate_proj", "up_proj")
_adds_up: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def attention_of(block: nn.Module) -> nn.Module | None:
    found = [child for child in block.children() if type(child).__name__.endswith("Attention")]
    return found[0] if len(found) == 1 else None


def _mixer_of(block: nn.Module) -> nn.Module | None:
    """What a hybrid's block has in place of attention."""
    return next((child for name, child in block.named_children() if name in _MIXER_NAMES), None)


def mlp_of(block: nn.Module) -> nn.Module | None:
    return next((child for name, child in block.named_children() if name in _MLP_NAMES), None)


def own_norm(block: nn.Module, part: Part) -> nn.Module | None:
    """The norm through which `ATTN` or `MLP` passes before it joins the stream, as in Gemma."""
    children = dict(block.named_children())
    after_mlp = children.get("post_feedforward_layernorm", children.get("post_mlp_layernorm"))
    if after_mlp is None or part == Part.MLP:
        return after_mlp
    return children.get("post_self_attn_layernorm", children.get("post_attention_layernorm"))


def features(module: nn.Module) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs, however it holds its weight."""
    for inputs, outputs in (("in_features", "out_features"), ("nx", "nf")):
        if hasattr(module, inputs):
            return getattr(module, inputs), getattr(module, outputs)
    return None


def _linears(module: nn.Module) -> Iterator[tuple[str, nn.Module, tuple[int, int]]]:
    for name, child in module.named_children():
        if sizes := features(child):
            yield name, child, sizes
        else:
            yield from _linears(child)


def last_projection(sublayer: nn.Module | None, hidden: int) -> nn.Module | None:
    """The one linear layer by which a sublayer writes to the stream. A mixture of experts has none."""
    if sublayer is None or any(weight.ndim > 2 for weight in sublayer.parameters()):
        return None
    found = [each for name, each, sizes in _linears(sublayer) if sizes[1] == hidden and not name.startswith(_READERS)]
    return found[0] if len(found) == 1 else None


def _tapped(model: "PreTrainedModel", block: nn.Module, site: Site) -> nn.Module:
    """The module whose input is `HEADS` or `NEURONS`, or whose output is `ATTN` or `MLP`."""
    is_mlp = site.part in (Part.NEURONS, Part.MLP)
    sublayer = mlp_of(block) if is_mlp else attention_of(block)
    found = last_projection(sublayer, model.config.get_text_config().hidden_size)
    if site.part in (Part.ATTN, Part.MLP):
        found = own_norm(block, site.part) or found or sublayer or (None if is_mlp else _mixer_of(block))
    if found is None:
        lacks = "a single MLP" if is_mlp else "attention"
        raise _lacks(model, site.part, f"block {site.layer} does not have {lacks}")
    return found


def _lacks(model: "PreTrainedModel", part: Part, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} has no site {part.label!r}: {reason}. Use another site; every model has 'resid'."
    )


def require_attention_interface(model: "PreTrainedModel", blocks: nn.ModuleList, part: Part) -> None:
    if not model._supports_attention_backend or mixes_tokens_outside_attention(blocks):
        what = f"The site {part.label!r}" if part < Part.ATTENTION else "The site 'pattern' or a Knockout"
        raise UnsupportedModelError(
            f"{what} needs a model whose tokens meet only through transformers' attention interface. This one's do "
            "not; the other edits and sites work with it."
        )


def site_shape(model: "PreTrainedModel", blocks: nn.ModuleList, site: Site) -> dict[str, int]:
    """A token's dimensions at a site inside a block. The model needs no weights."""
    config, part = model.config.get_text_config(), site.part
    if part.is_in_attention:
        require_attention_interface(model, blocks, part)
    if part in (Part.ATTENTION, Part.PATTERN):
        return {"head": config.num_attention_heads}
    module = _tapped(model, blocks[site.layer], Site(site.layer, Part.HEADS) if part.is_in_attention else site)
    if part in (Part.ATTN, Part.MLP):
        return {"hidden": config.hidden_size}
    width, _ = features(module) or (0, 0)
    if part == Part.NEURONS:
        return {"neuron": width}
    heads, attention = config.num_attention_heads, attention_of(blocks[site.layer])
    head_dim = width // heads
    if part in (Part.QUERIES, Part.KEYS):  # in latent attention, such as DeepSeek's, they are wider than the values
        head_dim = getattr(attention, "qk_head_dim", getattr(attention, "head_dim", head_dim))
    sharing = getattr(attention, "num_key_value_groups", 1)
    return {"head": heads // sharing if part in (Part.KEYS, Part.VALUES) else heads, "head_dim": head_dim}


def site_width(model: "PreTrainedModel", blocks: nn.ModuleList, site: Site) -> int:
    if not site.part.is_inner:
        return model.config.get_text_config().hidden_size
    return math.prod(site_shape(model, blocks, site).values())


def tap(model: "PreTrainedModel", blocks: nn.ModuleList, site: Site, visit: Visit) -> RemovableHandle:
    """Hook `HEADS`, `ATTN`, `NEURONS` or `MLP`."""

    def visited(values: Tensor) -> Tensor:
        return visit(site, values.flatten(0, -2)).reshape(values.shape)

    module = _tapped(model, blocks[site.layer], site)
    if site.part in (Part.HEADS, Part.NEURONS):
        return module.register_forward_pre_hook(lambda _, args: (visited(args[0]), *args[1:]))
    return module.register_forward_hook(lambda _, __, out: with_hidden(out, visited(hidden_of(out))))


def require_sums(model: "PreTrainedModel", blocks: nn.ModuleList, part: Part) -> None:
    """`ATTN` and `MLP` are what their names say only if, with a block's input, they add up to its output."""
    if blocks not in _adds_up:
        _adds_up[blocks] = _parts_add_up(model, blocks)
    if not _adds_up[blocks]:
        raise _lacks(model, part, "a block's output is not the sum of its input, its attention and its MLP")


@torch.no_grad()
def _parts_add_up(model: "PreTrainedModel", blocks: nn.ModuleList) -> bool:
    parts: list[Tensor] = []
    agree = []

    def note(_: Site, values: Tensor) -> Tensor:
        parts.append(values.to(torch.float32, copy=True))
        return values

    def begin(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        parts[:] = [(args[0] if args else kwargs["hidden_states"])[0].to(torch.float32, copy=True)]

    def compare(_: nn.Module, __: object, output: BlockOutput) -> None:
        terms = torch.stack([each.to(parts[-1].device) for each in parts])
        gap = (terms.sum(0) - hidden_of(output)[0]).norm()
        agree.append(bool(gap <= SUM_STEPS * torch.finfo(model.dtype).eps * terms.abs().sum(0).norm()))

    hooks = [tap(model, blocks, Site(i, part), note) for i in range(len(blocks)) for part in (Part.ATTN, Part.MLP)]
    try:
        for block in blocks:
            hooks.append(block.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.append(block.register_forward_hook(compare, prepend=True))
        model(input_ids=torch.arange(8, 12, device=model.get_input_embeddings().weight.device)[None], use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return all(agree)
