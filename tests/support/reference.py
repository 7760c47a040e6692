"""The independent answer: plain hooks on a full, unbatched pass, with eager attention. Uses none of streambank."""

import contextlib
from functools import cache

import numpy as np
import tiny
import torch
import transformers as hf


@cache
def load(name):
    loader = tiny.auto_class(hf.AutoConfig.from_pretrained(name))
    return loader.from_pretrained(name, dtype="float32", attn_implementation="eager").eval()


def blocks(model):
    return next(each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))


def tables(model):
    return [m for name, m in model.named_modules() if m is model.get_input_embeddings() or name.endswith("_per_layer")]


def ids_of(dataset, row):
    return dataset.token_id.values[row, : int(dataset.n_tokens[row])].tolist()


def span_of(dataset, row, name):
    return list(range(int(dataset.span_start.sel(span=name)[row]), int(dataset.span_stop.sel(span=name)[row])))


@torch.no_grad()
def run(name, ids, edits=None, embedding=None, cut=None, rows=-1):
    """The logits of `rows`, and the residual stream by layer.

    `edits[layer]` changes a (token, hidden) tensor in place, and so does `embedding(table, tensor)` for each table of
    tokens. `cut[layer]` lists (query, key) edges.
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
        for table in tables(model) if embedding else ():
            hooks.enter_context(table.register_forward_hook(lambda table, _, out: embedding(table, out[0])))
        first = blocks(model)[0]
        hooks.enter_context(first.register_forward_pre_hook(lambda _, args: (visit("embed", args[0]), *args[1:])))
        for layer, block in enumerate(blocks(model)):
            hooks.enter_context(block.register_forward_hook(after(layer)))
            if layer in (cut or {}):
                attention = next(m for m in block.children() if type(m).__name__.endswith("Attention"))
                hooks.enter_context(attention.register_forward_pre_hook(mask(cut[layer]), with_kwargs=True))
        return model(torch.tensor([ids]), use_cache=False).logits[0, rows].numpy(), resid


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


def mean_embeddings(span, calibration, least):
    """For `embedding=`: the span becomes the mean at each place, or over all places where under `least` reach it."""

    def edit(table, hidden):
        looked_up = [table.forward(torch.tensor(ids)) for ids in calibration]
        for place, token in enumerate(span):
            reaching = [each[place] for each in looked_up if len(each) > place]
            hidden[token] = (torch.stack(reaching) if len(reaching) >= least else torch.cat(looked_up)).mean(0)

    return edit
