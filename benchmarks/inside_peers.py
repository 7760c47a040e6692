"""Plain hooks and autograd inside the blocks of a loaded model in Llama's layout. No streambank here.

Batches are padded on the right, which needs no mask.
"""

import contextlib
import tempfile

import torch
from safetensors.torch import save_file

from .peers import clock, pad


def batches(prompts, size, device):
    """Each batch's trials, their ids, and the index of each one's last token. They are sorted by length."""
    order = torch.tensor(sorted(range(len(prompts)), key=lambda i: len(prompts[i])))
    for rows in order.split(size):
        ids, mask = pad([prompts[i] for i in rows], "right", device)
        yield rows, ids, (torch.arange(len(rows), device=device), mask.sum(1) - 1)


@contextlib.contextmanager
def before(modules, visit):
    """`visit(layer, values)` is given each module's input, and may give another."""
    with contextlib.ExitStack() as hooks:
        for layer, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args, i=layer: visit(i, args[0])))
        yield


def projections(model, name):
    return {layer: block.get_submodule(name) for layer, block in enumerate(model.model.layers)}


def last_logits(model, ids, last, choices):
    hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state[last]
    return hidden.float() @ model.lm_head.weight[choices].float().T


@torch.no_grad()
def extract(model, prompts, batch):
    """Seconds to save the last token's heads, neurons and patterns; and the first batch's, by site, with its trials."""
    seen, first, attention = {}, None, model.config._attn_implementation

    def keep(site, values):
        seen.setdefault(site, []).append(values[last])

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as hooks:
        model.set_attn_implementation("eager")
        hooks.callback(model.set_attn_implementation, attention)
        hooks.enter_context(before(projections(model, "self_attn.o_proj"), lambda _, x: keep("heads", x)))
        hooks.enter_context(before(projections(model, "mlp.down_proj"), lambda _, x: keep("neurons", x)))
        for each in projections(model, "self_attn").values():
            hooks.enter_context(each.register_forward_hook(lambda _, __, out: keep("pattern", out[1].transpose(1, 2))))
        start = clock()
        for rows, ids, last in batches(prompts, batch, model.device):  # noqa: B007
            seen.clear()
            model.model(input_ids=ids, use_cache=False)
            found = {site: torch.stack(layers, 1).cpu() for site, layers in seen.items()}
            save_file(found, f"{folder}/{rows[0]}")
            first = first or (rows, found)
        return clock() - start, *first


@torch.no_grad()
def ablate(model, prompts, cells, choices, batch):
    """Seconds for each (layer, head) that is zeroed at the last token; clean logits; and (cell, trial, choice) ones."""
    modules, heads = projections(model, "self_attn.o_proj"), model.config.num_attention_heads
    clean, edited = torch.zeros(len(prompts), len(choices)), torch.zeros(len(cells), len(prompts), len(choices))
    seconds = 0
    for rows, ids, last in batches(prompts, batch, model.device):
        clean[rows] = last_logits(model, ids, last, choices).cpu()
        start = clock()
        for i, (layer, head) in enumerate(cells):

            def zero(_, values, at=(*last, head)):
                values.unflatten(2, (heads, -1))[at] = 0

            with before({layer: modules[layer]}, zero):
                edited[i, rows] = last_logits(model, ids, last, choices).cpu()
        seconds += clock() - start
    return seconds / len(cells), clean, edited


def attribution(model, prompts, choices, batch):
    """Seconds, and what zeroing does to the two choices' difference to first order: (trial, layer, token, head)."""
    modules, heads = projections(model, "self_attn.o_proj"), model.config.num_attention_heads
    found, seen = torch.zeros(len(prompts), len(modules), max(map(len, prompts)), heads), []
    model.requires_grad_(False)
    start = clock()
    for rows, ids, last in batches(prompts, batch, model.device):
        seen.clear()
        with before(modules, lambda _, x: seen.append(x if x.requires_grad else x.requires_grad_())):
            logits = last_logits(model, ids, last, choices)
        gradients = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), seen)
        products = [(x.detach().float() * slope).unflatten(2, (heads, -1)).sum(3) for x, slope in zip(seen, gradients)]
        found[rows, :, : ids.shape[1]] = -torch.stack(products, 1).cpu()
    return clock() - start, found


@torch.no_grad()
def sample(model, prompts, steps, samples, **settings):
    """Seconds for `generate` to sample from all these prompts in one batch."""
    ids, mask = pad(prompts, "left", model.device)
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": samples, "max_new_tokens": steps}
    start = clock()
    model.generate(ids, attention_mask=mask, pad_token_id=0, **options, **settings)
    return clock() - start


@torch.no_grad()
def score_draws(model, prompt, drawn, temperature, top_p):
    """By drawn token: its log-probability; the share of likelier tokens; and a fair draw's mean and variance."""
    ids = torch.tensor([[*prompt, *drawn[:-1]]], device=model.device)
    logprobs = model(input_ids=ids, logits_to_keep=len(drawn), use_cache=False).logits[0].float().log_softmax(1)
    own = logprobs.gather(1, torch.tensor(drawn, device=model.device)[:, None])
    ranked = logprobs.sort(1, descending=True).values
    odds = (ranked / temperature).softmax(1)
    likelier = (odds * (ranked > own)).sum(1)
    odds = odds * (odds.cumsum(1) - odds < top_p)
    odds = odds / odds.sum(1, keepdim=True)
    mean = (odds * ranked).sum(1)
    variance = (odds * (ranked - mean[:, None]).square()).sum(1)
    return torch.stack([own[:, 0], likelier, mean, variance]).cpu()
