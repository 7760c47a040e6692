"""The independent answer for the sites in a block: hooks on modules that are named here. Uses none of streambank."""

import contextlib
import sys
from unittest import mock

import reference as ref
import torch

MODULES = {  # the first that a block has
    "heads": ["self_attn.o_proj", "attn.c_proj", "attention.dense", "self_attention.dense"],
    "neurons": ["mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"],
    "attn": ["self_attn", "attn", "attention", "self_attention.dense", "linear_attn", "mamba", "conv"],
    "mlp": ["post_feedforward_layernorm", "mlp.dense_4h_to_h", "mlp", "feed_forward"],
}
IN_ATTENTION = ["queries", "keys", "values", "pattern"]
EXPERTS = ["mixtral", "gpt-oss", "llama4"]


def sites_of(kind):
    lacking = {"mamba": [*MODULES, *IN_ATTENTION], "bloom": IN_ATTENTION} | dict.fromkeys(EXPERTS, ["neurons"])
    lacking |= dict.fromkeys(["gemma4", "gemma4-shared"], ["attn", "mlp"])  # it has a third sublayer, and a scale
    return [site for site in [*MODULES, *IN_ATTENTION] if site not in lacking.get(kind, [])]


def module_of(block, site):
    named = dict(block.named_modules())
    if site == "attn" and "post_feedforward_layernorm" in named:
        return named["post_attention_layernorm"]
    return next((named[name] for name in MODULES[site] if name in named), None)


def run(name, ids, edits=None, cuts=None, rows=-1):
    """The logits of `rows`, and the (token, width) values at each (site, layer), with their gradients retained.

    `edits[site, layer]` changes such a tensor in place. `cuts[layer]` lists (head, query, key) edges.
    """
    model, edits, seen = ref.load(name), edits or {}, {}
    blocks = ref.blocks(model)

    def visit(site, layer, values):
        flat = values.reshape(len(ids), -1).clone()
        if (site, layer) in edits:
            edits[site, layer](flat)
        if flat.requires_grad:
            flat.retain_grad()
        seen[site, layer] = flat
        return flat.reshape(values.shape)

    def before(site, layer):
        return lambda _, args: (visit(site, layer, args[0]), *args[1:])

    def after(site, layer):
        return lambda _, __, out: (
            (visit(site, layer, out[0]), *out[1:]) if type(out) is tuple else visit(site, layer, out)
        )

    source = sys.modules[type(blocks[0]).__module__]
    own = getattr(source, "eager_attention_forward", None)

    def attend(module, q, k, v, attention_mask, **options):
        layer = next(i for i, block in enumerate(blocks) if module in block.children())
        q, k, v = (visit(site, layer, x.transpose(1, 2)).transpose(1, 2) for site, x in zip(IN_ATTENTION, (q, k, v)))
        mask = attention_mask.repeat(1, q.shape[1], 1, 1)
        for edge in (cuts or {}).get(layer, ()):
            mask[0][edge] = torch.finfo(mask.dtype).min
        found, weights = own(module, q, k, v, mask, **options)
        weights = visit("pattern", layer, weights.transpose(1, 2)).transpose(1, 2)
        if ("pattern", layer) in edits:
            shared = v[:, torch.arange(q.shape[1]) // (q.shape[1] // v.shape[1])]
            found = torch.einsum("bhqk,bhkd->bqhd", weights, shared).contiguous()
        return found, weights

    with contextlib.ExitStack() as hooks:
        if own:
            hooks.enter_context(mock.patch.object(source, "eager_attention_forward", attend))
        for layer, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(after("resid", layer)))
            for site in MODULES:
                if (module := module_of(block, site)) is not None and site in ("heads", "neurons"):
                    hooks.enter_context(module.register_forward_pre_hook(before(site, layer)))
                elif module is not None:
                    hooks.enter_context(module.register_forward_hook(after(site, layer)))
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0, rows], seen
