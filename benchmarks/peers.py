"""Each job as a careful user of a peer would write it: batched, no gradients, last-token logits. No streambank here."""

import contextlib
import inspect
import itertools
import sys
import tempfile
import time
import warnings
from functools import lru_cache

import torch
import transformers
from safetensors.torch import save_file


class Hooks:
    def __init__(self, model, dtype):
        loaded = not isinstance(model, str)
        self.model = model if loaded else transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()
        self.blocks = next(m for m in self.model.get_decoder().children() if isinstance(m, torch.nn.ModuleList))

    def capture(self, ids, mask):
        found = []
        with contextlib.ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(lambda _, __, out: found.append(out)))
            self.model.get_decoder()(input_ids=ids, attention_mask=mask, use_cache=False)
        return found

    def edit(self, inputs, layer, change, embedding=None, cut=None):
        def remove_edges(_, args, kwargs):
            allowed = kwargs["attention_mask"]
            allowed = torch.ones_like(cut["edges"]).tril() if allowed is None else allowed
            return args, kwargs | {"attention_mask": allowed & ~cut["edges"]}

        with contextlib.ExitStack() as hooks:
            if change:
                hooks.enter_context(self.blocks[layer].register_forward_hook(lambda _, __, out: change(out)))
            if embedding:
                hooks.enter_context(
                    self.model.get_input_embeddings().register_forward_hook(lambda _, __, out: embedding(out))
                )
            for i in cut["layers"] if cut else ():
                attention = next(m for m in self.blocks[i].children() if type(m).__name__.endswith("Attention"))
                hooks.enter_context(attention.register_forward_pre_hook(remove_edges, with_kwargs=True))
            return self.model(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]


class NNsight:
    def __init__(self, model, dtype):
        import nnsight

        self.model = nnsight.TransformersModel(
            model, task="text-generation", dtype=getattr(torch, dtype), dispatch=True
        )
        body = self.model.transformer if "gpt2" in model else self.model.model
        self.blocks, self.embedding = (body.h, body.wte) if "gpt2" in model else (body.layers, body.embed_tokens)

    def capture(self, ids, mask):
        found = []
        with self.model.trace(input_ids=ids, attention_mask=mask, use_cache=False) as tracer:
            for block in self.blocks:
                found.append(block.output)
            tracer.stop()
        return found

    def edit(self, inputs, layer, change, embedding=None):
        with self.model.trace(**inputs, logits_to_keep=1, use_cache=False):
            if embedding:
                embedding(self.embedding.output)
            change(self.blocks[layer].output)
            logits = self.model.output.logits.save()
        return logits[:, -1]


class Lens:
    def __init__(self, model, dtype):
        from transformer_lens import TransformerBridge

        self.model = TransformerBridge.boot_transformers(model, dtype=getattr(torch, dtype), device="cpu")

    def capture(self, ids, mask):
        names = [f"blocks.{i}.hook_out" for i in range(self.model.cfg.n_layers)]
        _, cache = self.model.run_with_cache(ids, attention_mask=mask, names_filter=names, stop_at_layer=len(names))
        return [cache[name] for name in names]

    def edit(self, inputs, layer, change, embedding=None):
        hooks = [(f"blocks.{layer}.hook_out", lambda x, hook: change(x))]
        hooks += [("embed.hook_out", lambda x, hook: embedding(x))] if embedding else []
        rest = {key: value for key, value in inputs.items() if key != "input_ids"}
        return self.model.run_with_hooks(inputs["input_ids"], fwd_hooks=hooks, logits_to_keep=1, **rest)[:, -1]


class InterpEngine:
    """Its eager back end. It captures, and adds one vector at a place that all of a batch's prompts have in common."""

    def __init__(self, model, dtype):
        import interp_engine

        self.library = interp_engine
        self.model = interp_engine.load_model(
            model, backend="eager", device="cpu", dtype=dtype, attn_implementation="sdpa"
        )

    def capture(self, ids, mask):
        points = [self.library.Address("resid_post", layer) for layer in range(self.model.n_layers)]
        cache = self.library.capture(self.model, ids, points, attention_mask=mask)
        return [cache[point] for point in points]

    def steer(self, inputs, layer, token, vector):
        others = [each for each in range(inputs["input_ids"].shape[1]) if each != token]
        with self.library.steer(self.model, [self.library.SteerSpec(vector, layer)], position_mask=others):
            return self.model.hf_model(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]


@lru_cache(maxsize=4)
def load(peer, model, dtype):
    kinds = {"plain hooks": Hooks, "nnsight": NNsight, "TransformerLens": Lens, "interp-engine": InterpEngine}
    return kinds[peer](model, dtype)


def device_of(model):
    return "cpu" if isinstance(model, str) else model.device


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def pad(prompts, side, device):
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(p) for p in prompts], batch_first=True, padding_value=-1, padding_side=side
    )
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


@torch.no_grad()
def extract(peer, model, dtype, prompts, batch, sort=False, save=True):
    """Seconds, and the first prompt's (layer, token, hidden). With `save` off it is the bare forward pass."""
    runner, device = load(peer, model, dtype), device_of(model)
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i])) if sort else list(range(len(prompts)))
    first = torch.stack(runner.capture(*pad(prompts[:1], "right", device)))[:, 0].float().cpu()
    with tempfile.TemporaryDirectory() as folder:
        start = clock()
        for at in range(0, len(order), batch):
            ids, mask = pad([prompts[i] for i in order[at : at + batch]], "right", device)
            if save:
                save_file({str(i): x.contiguous() for i, x in enumerate(runner.capture(ids, mask))}, f"{folder}/{at}")
            else:  # padding on the right needs no mask
                runner.model.get_decoder()(input_ids=ids, use_cache=False)
        return clock() - start, first


@torch.no_grad()
def sweep(peer, model, dtype, prompts, cells, choices, batch):
    """Seconds for these cells, and their (cell, trial, choice) logits. Batches are sorted by length."""
    runner, device = load(peer, model, dtype), device_of(model)
    order, seconds = sorted(range(len(prompts)), key=lambda i: len(prompts[i])), 0
    logits = torch.zeros(len(cells), len(prompts), len(choices))
    for rows in torch.tensor(order).split(batch):
        ids, mask = pad([prompts[i] for i in rows], "left", device)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        shift, every = (1 - mask).sum(1).cpu(), torch.arange(len(rows))
        for i, cell in enumerate(cells):

            def change(hidden, cell=cell, rows=rows, shift=shift, every=every):
                at, values = (every, cell["at"][rows] + shift), cell["values"][rows].to(hidden)
                hidden[at] = hidden[at] + values if cell["add"] else values
                return hidden

            def corrupt(hidden, cell=cell, rows=rows, shift=shift):
                for b, row in enumerate(rows):
                    start, values = cell["corrupt"][row]
                    hidden[b, start + shift[b] : start + shift[b] + len(values)] = values.to(hidden)
                return hidden

            more = {"embedding": corrupt} if "corrupt" in cell else {}
            if "edges" in cell:
                edges = torch.zeros(len(rows), 1, ids.shape[1], ids.shape[1], dtype=torch.bool)
                for b, row in enumerate(rows):
                    query, key = cell["edges"][row]
                    edges[b, 0, query + shift[b], key[0] + shift[b] : key[1] + shift[b]] = True
                more = {"cut": {"layers": cell["layers"], "edges": edges.to(device)}}
            start = clock()
            if peer == "interp-engine":
                (token,) = (cell["at"][rows] + shift).unique().tolist()
                found = runner.steer(inputs, cell["layer"], token, cell["values"][0])
            else:
                found = runner.edit(inputs, cell["layer"], None if "edges" in cell else change, **more)
            logits[i, rows] = found[:, choices].float().cpu()
            seconds += clock() - start
    return seconds, logits


@torch.no_grad()
def expert_steering(model, dtype, prompts, layers, from_end, vectors, strengths, choices, together):
    """Seconds for a whole grid, and its (trial, layer, position, strength, choice) logits.

    One clean pass keeps the keys and the stream. A cell then runs only the later layers, on the tokens from its own on.
    `from_end` counts those for each position, and `together` strengths go in one batch.
    """
    runner, device = load("plain hooks", model, dtype), device_of(model)
    ids, mask = pad(prompts, "left", device)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    logits, clean = torch.zeros(len(prompts), len(layers), len(from_end), len(strengths), len(choices)), []
    cache_name = "cache" if "cache" in inspect.signature(runner.model.forward).parameters else "past_key_values"
    start, kept = clock(), transformers.DynamicCache()
    with contextlib.ExitStack() as hooks:
        for block in runner.blocks:
            hooks.enter_context(block.register_forward_hook(lambda _, __, out: clean.append(out)))
        runner.model(**inputs, **{cache_name: kept}, logits_to_keep=1)
    for column, count in enumerate(from_end):
        prefix = [
            [each[:, :, :-count].repeat(together, 1, 1, 1) for each in (held.keys, held.values)] for held in kept.layers
        ]
        rest = {name: each[:, -count:].repeat(together, 1) for name, each in inputs.items()}
        rest["attention_mask"] = mask.repeat(together, 1)
        for (row, layer), first in itertools.product(enumerate(layers), range(0, len(strengths), together)):
            cache = transformers.DynamicCache()
            for i, (keys, values) in enumerate(prefix):
                cache.update(keys[:, :, :0], values[:, :, :0], i)
                cache.layers[i].keys, cache.layers[i].values = keys, values  # `update` would copy them
            times = torch.tensor(strengths[first : first + together]).repeat_interleave(len(prompts))
            stream = clean[layer][:, -count:].repeat(together, 1, 1)
            stream[:, 0] += (times[:, None] * vectors[row, column]).to(stream)
            with skipping(runner.blocks[: layer + 1], stream):
                found = runner.model(**rest, **{cache_name: cache}, logits_to_keep=1).logits[:, -1, choices]
            logits[:, row, column, first : first + together] = found.unflatten(0, (together, -1)).transpose(0, 1).cpu()
    return clock() - start, logits


@contextlib.contextmanager
def skipping(blocks, output):
    for block in blocks:
        block.forward = lambda *_, **__: output
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


@torch.no_grad()
def generate(model, dtype, prompts, steps, batch, steer=None):
    """Seconds, and greedy (trial, step) tokens and log-probabilities, from batched `generate`."""
    runner, device = load("plain hooks", model, dtype), device_of(model)
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    tokens, logprobs = torch.full((len(prompts), steps), -1), torch.zeros(len(prompts), steps)
    start = clock()
    for rows in torch.tensor(order).split(batch):
        ids, mask = pad([prompts[i] for i in rows], "left", device)

        def add(_, __, out, rows=rows, mask=mask):
            if steer and out.shape[1] > 1:
                out[torch.arange(len(rows)), steer["at"][rows] + (1 - mask).sum(1).cpu()] += steer["values"][rows].to(
                    out
                )

        options = {"do_sample": False, "max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
        with runner.blocks[steer["layer"] if steer else 0].register_forward_hook(add):
            out = runner.model.generate(ids, attention_mask=mask, pad_token_id=0, **options)
        best = torch.stack([step.float().log_softmax(-1).max(-1).values for step in out.logits], 1).cpu()
        tokens[rows, : best.shape[1]], logprobs[rows, : best.shape[1]] = out.sequences[:, ids.shape[1] :].cpu(), best
    return clock() - start, tokens, logprobs


def projections(runner, site):
    """The modules whose inputs are each layer's heads or neurons, in plain transformers or nnsight."""
    if hasattr(runner.blocks[0], "attn"):
        return [block.attn.c_proj if site == "heads" else block.mlp.c_proj for block in runner.blocks]
    return [block.self_attn.o_proj if site == "heads" else block.mlp.down_proj for block in runner.blocks]


def lens_names(runner, site):
    return [
        f"blocks.{i}.{'attn.hook_z' if site == 'heads' else 'mlp.hook_post'}" for i in range(runner.model.cfg.n_layers)
    ]


def visiting(peer, runner, site, ids, visits, **options):
    """The logits, with `visits[layer]` called on the values of a site."""
    if peer == "TransformerLens":
        hooks = [(lens_names(runner, site)[i], lambda x, hook, f=visit: f(x) or x) for i, visit in visits.items()]
        return runner.model.run_with_hooks(ids, fwd_hooks=hooks, **options)
    modules = projections(runner, site)
    if peer == "nnsight":
        with runner.model.trace(input_ids=ids, use_cache=False, **options):
            for i, visit in visits.items():
                visit(modules[i].input)
            logits = runner.model.output.logits.save()
        return logits
    with contextlib.ExitStack() as hooks:
        for i, visit in visits.items():
            hooks.enter_context(modules[i].register_forward_pre_hook(lambda _, args, f=visit: f(args[0])))
        return runner.model(input_ids=ids, use_cache=False, **options).logits


@torch.no_grad()
def patch(peer, model, site, ids, donors, choices, cells):
    """Seconds for these (layer, tokens, head or neuron) swaps, all prompts in one batch, and their logits."""
    runner, config, kept = load(peer, model, "float32"), transformers.AutoConfig.from_pretrained(model), {}
    ids, donors, choices = map(torch.tensor, (ids, donors, choices))
    keep = {i: lambda x, i=i: kept.update({i: x.clone()}) for i in range(config.num_hidden_layers)}
    visiting(peer, runner, site, donors, keep, logits_to_keep=1)
    start, found = clock(), []
    for layer, tokens, unit in cells:
        at = slice(tokens, tokens + 1) if isinstance(tokens, int) else slice(*tokens)

        def swap(x, layer=layer, at=at, unit=unit):
            shape = (*ids.shape, config.num_attention_heads, -1) if site == "heads" else x.shape
            x.view(shape)[:, at, unit] = kept[layer].view(shape)[:, at, unit]

        found.append(visiting(peer, runner, site, ids, {layer: swap}, logits_to_keep=1)[:, -1].gather(1, choices))
    return clock() - start, torch.stack(found)


def attribution(peer, model, ids, donors, choices):
    """Seconds for attribution patching of heads on the logit difference, and its (layer, token, head) sums.

    The libraries' tutorials call `backward` on whole logits; plain hooks unembed one token, and leave the weights out.
    """
    runner, config = load(peer, model, "float32"), transformers.AutoConfig.from_pretrained(model)
    ids, donors, choices = map(torch.tensor, (ids, donors, choices))
    options, layers = {"logits_to_keep": 1} if peer == "plain hooks" else {}, range(config.num_hidden_layers)
    theirs, ours, start = [], [], clock()
    with torch.no_grad():
        visiting(peer, runner, "heads", donors, dict.fromkeys(layers, theirs.append), **options)
    logits = visiting(peer, runner, "heads", ids, dict.fromkeys(layers, ours.append), **options)
    metric = (logits[:, -1].gather(1, choices) * torch.tensor([1, -1])).sum()
    if peer == "plain hooks":
        gradients = torch.autograd.grad(metric, ours)
    else:
        for each in ours:
            each.retain_grad()
        metric.backward()
        gradients = [each.grad for each in ours]
    products = torch.stack([((a - b) * gradient).detach() for a, b, gradient in zip(theirs, ours, gradients)])
    found = products.reshape(*products.shape[:3], config.num_attention_heads, -1).sum((1, 4))
    return clock() - start, found


def probe(peer, x, y, label, covariate, folds, threads):
    """Seconds, and mean scores: tuned ridge alone and with the covariate, then a tuned logistic probe."""
    import numpy as np
    from sklearn.linear_model import LinearRegression, LogisticRegressionCV, RidgeCV
    from sklearn.metrics import r2_score, roc_auc_score
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    x, y, label, covariate, folds = (each.numpy() for each in (x, y, label, covariate, folds))
    penalties = 10.0 ** np.arange(7)
    if peer == "himalaya":
        from himalaya.kernel_ridge import KernelRidgeCV
        from himalaya.ridge import RidgeCV as HimalayaCV

    def ridge():
        if peer != "himalaya":
            return RidgeCV(penalties)
        return (KernelRidgeCV if x.shape[1] > len(x) * 0.8 else HimalayaCV)(penalties, cv=3, fit_intercept=True)

    def regression(train, test, z):
        # A covariate scaled far up is as good as unpenalised.
        both = np.column_stack([z, 300 * (covariate - covariate[train].mean())]).astype(z.dtype)
        fits = [(ridge(), z), (ridge(), both), (LinearRegression(), covariate[:, None])]
        return [r2_score(y[test], estimator.fit(f[train], y[train]).predict(f[test])) for estimator, f in fits][:2]

    def classification(train, test, z):
        estimator = LogisticRegressionCV(Cs=1 / penalties[::-1], cv=3, scoring="roc_auc").fit(z[train], label[train])
        return [roc_auc_score(label[test], estimator.decision_function(z[test]))]

    def fold(part, number):
        train, test = folds != number, folds == number
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return part(train, test, StandardScaler().fit(x[train]).transform(x))

    from joblib import Parallel, delayed

    seconds, scores = [], []
    for part in [regression] if peer == "himalaya" else [regression, classification]:
        # One thread with folds in parallel is timed on full rounds, as it would run over a grid of cells.
        count = len(np.unique(folds))
        jobs = [delayed(fold)(part, i % count) for i in range(-(-count // threads) * threads)]
        tries = []
        with Parallel(threads) as parallel:
            parallel(delayed(LogisticRegressionCV)() for _ in range(4 * threads))
            start = clock()
            found = parallel(jobs)[:count]
            tries.append((clock() - start) * count / len(jobs))
        with threadpool_limits(threads):
            start = clock()
            fold(part, 0)
            tries.append((clock() - start) * count)
        seconds.append(min(tries))
        scores += np.mean(found, 0).tolist()
    return seconds, scores


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for line in sys.stdin:
        request = torch.load(line.strip())
        torch.save(globals()[request["function"]](**request["arguments"]), line.strip())
        print("done", file=replies, flush=True)
