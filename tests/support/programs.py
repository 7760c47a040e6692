"""Seeded random programs of edits, each as streambank takes it and as plain hooks do it."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import inside
import numpy as np
import reference as ref
import tiny
import torch
import xarray as xr

import streambank as sb

KINDS = ["steer", "means", "project", "along", "swap", "noise", "apply", "freeze", "restore", "knockout"]
ONWARD = {"steer", "means", "project", "along", "noise", "apply", "freeze", "knockout"}
PLACES = [["question"], ["answer[-1]", "PANL"], ["CC"], ["tokens"], ["FCC", "answer"], ["tokens[1]"]]
CHOICES = {"sure": " high", "unsure": " low river", "seven": " 7", "more": " 75"}
WIDTH, STEPS = 32, 3


def tokens_of(trials, row, expressions):
    ids, found = ref.ids_of(trials, row), set()
    for expression in expressions:
        name, _, index = expression.removesuffix("]").partition("[")
        span = list(range(len(ids))) if name == "tokens" else ref.span_of(trials, row, name)
        found |= {span[int(index)]} if index else set(span)
    return sorted(found)


def centre(values):
    """Depends on all the tokens that it is given, the later ones too."""
    return torch.tanh(values) + values - 0.5 * values.mean(0)


def in_turn(hooks, *args):
    for hook in hooks:
        hook(*args)


def visit_output(place, edits, seen, _, __, out):
    values = (out[0] if isinstance(out, tuple) else out).clone()
    in_turn(edits, values.view(-1, WIDTH))
    seen[place] = values.view(-1, WIDTH).numpy().copy()
    return (values, *out[1:]) if isinstance(out, tuple) else values


@dataclass
class Hooks:
    """What plain hooks are to do to one prompt, in order. A place is a layer, or (site, layer) inside a block."""

    sites: tuple = ()  # inside the blocks, that are seen
    stream: dict = field(default_factory=lambda: defaultdict(list))
    tables: list = field(default_factory=list)
    cut: dict = field(default_factory=lambda: defaultdict(list))

    def run(self, name, ids):
        edits = {layer: partial(in_turn, own) for layer, own in self.stream.items()}
        tables = partial(in_turn, self.tables)
        seen = {}
        with contextlib.ExitStack() as hooks:
            for site, (layer, block) in product(self.sites, enumerate(ref.blocks(ref.load(name)))):
                visit = partial(visit_output, (site, layer), self.stream[site, layer], seen)
                hooks.enter_context(inside.module_of(block, site).register_forward_hook(visit))
            logits, stream = ref.run(name, ids, edits, tables, self.cut, rows=slice(None))
        return logits, stream | seen


class Step:
    """One edit of a program."""

    def __init__(self, draw, kind, trials, inner):
        self.kind, self.trials, self.count = kind, trials, trials.sizes["trial"]
        self.site = [None, *inner][draw.integers(1 + len(inner))] if inner and kind != "knockout" else None
        layers = [0, 1, 2, 3] if kind == "knockout" or self.site else ["embed", 0, 1, 2, 3]
        self.layers = [layers[i] for i in np.sort(draw.permutation(len(layers))[: draw.integers(1, 3)])]
        self.places = PLACES[draw.integers(len(PLACES))]
        self.places = {"swap": ["answer[-1]", "PANL"], "knockout": ["FCC", "CC"]}.get(kind, self.places)
        self.key = ["question", "answer"][draw.integers(2)]
        self.onward = kind in ONWARD and bool(draw.integers(2))
        self.vectors = draw.normal(size=(2, WIDTH)).astype(np.float32) / 3
        self.donors, self.seed = np.roll(np.arange(self.count), 1), int(draw.integers(100))

    def edit(self):
        space = xr.DataArray(self.vectors, dims=("vector", "hidden"))
        return {
            "steer": lambda: sb.Steer(self.vectors[0], 2),
            "means": lambda: sb.Replace(self.vectors[0]),
            "project": lambda: sb.Project(space),
            "along": lambda: sb.Replace(self.vectors.sum(0) + 1, along=space),
            "swap": lambda: sb.Replace(self.trials, donors=self.donors, along=space if self.seed % 2 else None),
            "noise": lambda: sb.Noise(0.3, self.seed),
            "apply": lambda: sb.Apply(centre),
            "freeze": sb.Freeze,
            "restore": lambda: sb.Restore(self.key, self.trials, min_trials=2),
            "knockout": lambda: sb.Knockout(self.places, self.key),
        }[self.kind]()

    def fixed(self):
        return self.edit().at(
            self.layers, None if self.kind == "knockout" else self.places, site=self.site, during_generation=self.onward
        )

    def cell(self):
        self.onward = False
        return {"layers": {"cell": self.layers}} | (
            {} if self.kind == "knockout" else {"positions": {"at": self.places}, "site": self.site}
        )

    def corrupt(self, hooks, row):
        spans = [np.array(ref.ids_of(self.trials, i))[ref.span_of(self.trials, i, self.key)] for i in range(self.count)]
        hooks.tables.append(ref.mean_embeddings(ref.span_of(self.trials, row, self.key), spans, 2))

    def add_to(self, hooks, name, row, ids, clean):
        """`clean` is the stream that Restore puts back."""
        prompt = ref.ids_of(self.trials, row)
        own, later = tokens_of(self.trials, row, self.places), list(range(len(prompt), len(ids))) * self.onward
        if self.kind == "restore":
            self.corrupt(hooks, row)
        for number, layer in enumerate(self.layers):
            if self.kind == "knockout":
                hooks.cut[layer] += [(q, k) for q in own + later for k in ref.span_of(self.trials, row, self.key)]
                continue
            place = (self.site, layer) if self.site else layer
            change = self._change(name, row, ids, place, number, own + later, clean)

            def hook(hidden, change=change):
                for at in [own, *([token] for token in later)] if self.kind == "apply" else [own + later]:
                    hidden[at] = change(hidden[at])

            hooks.stream[place].append(hook)

    def _change(self, name, row, ids, place, number, at, clean):
        unedited = partial(Hooks((self.site,) if self.site else ()).run, name)
        vectors = torch.tensor(self.vectors)
        onto = torch.linalg.pinv(vectors) @ vectors
        if self.kind == "swap":
            donor = self.donors[row]
            theirs = unedited(ref.ids_of(self.trials, donor))[1][place][tokens_of(self.trials, donor, self.places)]
            return lambda x: x + (torch.tensor(theirs) - x) @ (onto if self.seed % 2 else torch.eye(WIDTH))
        if self.kind == "noise":  # the stream that the manual gives: by seed, prompt, repeat, site and token
            seeds = [[self.seed, int(self.trials.prompt_id.values[row], 16), 0, number, i] for i in range(len(at))]
            noise = np.array([np.random.default_rng(each).standard_normal(WIDTH, np.float32) for each in seeds])
            return lambda x: x + 0.3 * torch.tensor(noise)
        if self.kind in ("freeze", "restore"):
            held = torch.tensor((unedited(ids)[1] if self.kind == "freeze" else clean)[place][at])
            return lambda _: held
        return {
            "steer": lambda x: x + 2 * vectors[0],
            "means": lambda x: vectors[0].expand_as(x),
            "project": lambda x: x - x @ onto,
            "along": lambda x: x + (vectors.sum(0) + 1 - x) @ onto,
            "apply": centre,
        }[self.kind]


class Program:
    """Up to three fixed edits and a swept one, read in every way. Some are at the `inner` sites."""

    def __init__(self, name, seed, kinds=KINDS, rows=3, inner=()):
        draw, self.name, self.inner = np.random.default_rng(seed), name, inner
        template = "Say how sure you are. " * int(draw.choice([0, 0, 12])) + tiny.TEMPLATE
        self.trials = sb.tokenize(name, tiny.make_rows(rows, seed), template=template).load()
        self.fixed = [Step(draw, kind, self.trials, inner) for kind in draw.choice(kinds, draw.integers(4))]
        self.swept = Step(draw, kinds[seed % len(kinds)], self.trials, inner)
        self.direction, self.site = draw.normal(size=WIDTH), ["embed", 1, 3][draw.integers(3)]
        self.cell, self.rows = self.swept.cell(), range(rows)

    def sweep(self, **options):
        measure = {"kl": sb.KL(), "loss": sb.Loss("answer"), "seen": sb.Activation(self.site, "answer", self.direction)}
        reading = {"readout": CHOICES, "measure": measure, "generate": STEPS, "edits": [s.fixed() for s in self.fixed]}
        return sb.sweep(self.trials, self.swept.edit(), **self.cell, **reading, **options).squeeze()

    def expected(self, row, later=(), prefix=""):
        """Log-probabilities at each token, and the stream, of the edited, clean or corrupt pass."""
        prompt, hooks = ref.ids_of(self.trials, row), Hooks(self.inner)
        ids = [*prompt, *later]
        for step in self.fixed:
            clean = Hooks(self.inner).run(self.name, prompt)[1] if step.kind == "restore" else None
            step.add_to(hooks, self.name, row, ids, clean)
        if prefix == "corrupt_":
            self.swept.corrupt(hooks, row)
        elif prefix == "":
            clean = self.expected(row, later, "clean_")[1] if self.swept.kind == "restore" else None
            self.swept.add_to(hooks, self.name, row, ids, clean)
        logits, stream = hooks.run(self.name, ids)
        return torch.tensor(logits).double().log_softmax(1).numpy(), stream

    def check(self, result, row, words):
        ids, answer = ref.ids_of(self.trials, row), ref.span_of(self.trials, row, "answer")
        clean = self.expected(row, prefix="clean_")[0][-1]
        for prefix in ["", "clean_", *["corrupt_"] * (self.swept.kind == "restore")]:
            logprobs, stream = self.expected(row, prefix=prefix)
            scores = {}
            for label, text in CHOICES.items():
                choice = words(text, add_special_tokens=False).input_ids
                fed = self.expected(row, choice[:-1], prefix)[0] if choice[1:] else logprobs
                scores[label] = fed[len(ids) - 1 + np.arange(len(choice)), choice].sum()
            scores["seven"] = np.log(np.exp(scores["seven"]) - np.exp(scores["more"]))
            wanted = {
                "logits": list(scores.values()),
                "kl": np.exp(clean) @ (clean - logprobs[-1]),
                "loss": -logprobs[np.array(answer) - 1, np.array(ids)[answer]].mean(),
                "seen": stream[self.site][answer].mean(0) @ self.direction / np.linalg.norm(self.direction),
            }
            for name, values in wanted.items():
                np.testing.assert_allclose(result[prefix + name][row], values, atol=2e-3, err_msg=prefix + name)
            generated = [token for token in result[prefix + "generated"].values[row].tolist() if token >= 0]
            for step, token in enumerate(generated):
                last = self.expected(row, generated[:step], prefix)[0][-1] if step else logprobs[-1]
                assert last[token] > last.max() - 2e-3, (prefix, step)
        assert float(result.kl_change_floor) < 1e-5

    def extract(self, out, model):
        edits = [step.fixed() for step in self.fixed]
        return sb.extract(model, self.trials, edits=edits, layers=["embed", 0, 1, 2, 3], out=out)

    def check_extraction(self, data):
        assert len(data.attrs["edits"]) == len(self.fixed)
        for row, found in zip(self.rows, sb.tokens(data).values):
            seen = self.expected(row, prefix="clean_")[1]
            stream = np.stack([seen[layer] for layer in ["embed", 0, 1, 2, 3]])
            np.testing.assert_allclose(found[:, : stream.shape[1]], stream, atol=5e-3)
            np.testing.assert_allclose(data.resid[row, :, 0], stream[:, -1], atol=5e-3)
