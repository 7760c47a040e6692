"""The independent answer: plain hooks on a full, unbatched pass, with eager attention. Uses none of streambank."""

import contextlib
from functools import cache

import numpy as np
import torch
import transformers as hf


@cache
def load(name):
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="eager").eval()


def blocks(model):
    return next(child for child in model.get_decoder().children() if isinstance(child, torch.nn.ModuleList))


def ids_of(dataset, row):
    return dataset.token_id.values[row, : int(dataset.n_tokens[row])].tolist()


def span_of(dataset, row, name):
    return list(range(int(dataset.span_start.sel(span=name)[row]), int(dataset.span_stop.sel(span=name)[row])))


@torch.no_grad()
def run(name, ids, edits=None, embedding=None, cut=None):
    """Last-token logits, and the residual stream by layer.

    `edits[layer]` and `embedding` change a (token, hidden) tensor in place; `cut[layer]` lists (query, key) edges.
    """
    model, edits, resid = load(name), edits or {}, {}

    def visit(layer, hidden):
        hidden = hidden.clone()
        if layer in edits:
            edits[layer](hidden[0])
        resid[layer] = hidden[0].numpy().copy()
        return hidden

    def after(layer):
        return lambda _, __, out: (visit(layer, out[0]), *out[1:]) if isinstance(out, tuple) else visit(layer, out)

    def mask(edges):
        def hook(_, args, kwargs):
            changed = kwargs["attention_mask"].clone()
            for query, key in edges:
                changed[..., query, key] = torch.finfo(changed.dtype).min
            return args, kwargs | {"attention_mask": changed}

        return hook

    with contextlib.ExitStack() as hooks:
        if embedding:
            hooks.enter_context(
                model.get_input_embeddings().register_forward_hook(lambda _, __, out: embedding(out[0]))
            )
        first = blocks(model)[0]
        hooks.enter_context(first.register_forward_pre_hook(lambda _, args: (visit("embed", args[0]), *args[1:])))
        for layer, block in enumerate(blocks(model)):
            hooks.enter_context(block.register_forward_hook(after(layer)))
            if layer in (cut or {}):
                attention = next(m for m in block.children() if type(m).__name__.endswith("Attention"))
                hooks.enter_context(attention.register_forward_pre_hook(mask(cut[layer]), with_kwargs=True))
        return model(torch.tensor([ids]), use_cache=False).logits[0, -1].numpy(), resid


def add(at, vector):
    def edit(hidden):
        hidden[at] += torch.tensor(np.asarray(vector), dtype=hidden.dtype)

    return edit


def put(at, values):
    def edit(hidden):
        hidden[at] = torch.tensor(np.asarray(values), dtype=hidden.dtype)

    return edit


def relative_error(found, expected):
    return float((np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())
