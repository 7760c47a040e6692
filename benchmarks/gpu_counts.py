"""Whether the engine suits a GPU, by counts that need none.

The model has Gemma 3 27B's depth, layer types and sharing of keys, at 1/128 of its width, vocabulary and key size. The
stand-in card has 1/128 of the 29 GB that the real model leaves free on 80 GB, so every batch has its real size.
"""

import contextlib
import tempfile
from unittest import mock

import numpy as np
import torch
import transformers as hf

import streambank as sb
from streambank.workers.engine import attention, budget, packed, runner

from . import fake_gpu
from .common import Row, questions
from .gpu import make_tokenizer
from .sweeps import CHOICES, FIRST, TEMPLATE

SCALE, FREE_BYTES, DEPTH = 128, 29.1e9, 62
SHAPE = {
    "hidden_size": 40,
    "intermediate_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 2048,
    "sliding_window": 1024,
}


class Watch:
    """What the jobs of one call do on the card, after the model's check."""

    def __init__(self, model, counts):
        self.model, self.counts = model, counts
        self.passes = self.unembeddings = self.held = self.budget = 0

    @contextlib.contextmanager
    def watching(self):
        run, unembed, start = packed._Pass.run, packed.PackedModel.unembed, runner.Runner.__init__
        mask_bytes = budget.Budget._mask_bytes

        def counted_run(step):
            self.passes += 1
            masks, whole = [], attention._Group._whole_mask
            with mock.patch.object(attention._Group, "_whole_mask", lambda *a: masks.append(whole(*a)) or masks[-1]):
                found = run(step)
            bank = sum(each.nbytes for each in step.bank.held.values())
            self.held = max(self.held, SCALE * bank + sum(each.nbytes for each in masks))
            return found

        def counted_unembed(*args):
            self.unembeddings += 1
            return unembed(*args)

        def started(own, *args):
            start(own, *args)
            self.counts.clear()
            self.passes, self.unembeddings, self.budget = 0, 0, SCALE * min(own.budget.bytes.values())

        with (
            mock.patch.object(packed._Pass, "run", counted_run),
            mock.patch.object(packed.PackedModel, "unembed", counted_unembed),
            mock.patch.object(runner.Runner, "__init__", started),
            mock.patch.object(budget.Budget, "_mask_bytes", lambda *args: mask_bytes(*args) / SCALE),
        ):
            yield self

    def figures(self):
        layers = self.passes * self.model.config.num_hidden_layers
        return {
            "causal calls": self.counts["causal calls"],
            "refused calls": self.counts["refused causal calls"] + self.counts["refused masked calls"],
            "cuDNN plans": sum(key[0] == "cuDNN plan" for key in self.counts),
            "blocking copies": self.counts["blocking copies"] / layers,
            "torch calls": self.counts["torch calls"] / layers,
            "unembeddings": self.unembeddings,
            "held": self.held,
            "budget": self.budget,
        }


def jobs(model, words, trials, template):
    """Each kind of job, by name. With 14 trials, the last-token sweep has 3,500 runs."""
    rows, depth = questions(None, 8 * trials), model.config.num_hidden_layers
    options = {"tokenizer": words, "template": template}
    data = sb.tokenize(model, rows[:trials], positions=["PANL", "CC"], **options)
    vector, layers = np.linspace(-1, 1, SHAPE["hidden_size"]), range(2, depth, depth // 4)

    def sweep(edit, **more):
        return lambda: sb.sweep(data, edit, readout=CHOICES, model=model, tokenizer=words, **{"layers": layers} | more)

    def extract():
        with tempfile.TemporaryDirectory() as out:
            sb.extract(model, rows, all_tokens=False, out=out, **options)

    held = sb.Project(vector).at(during_generation=True)
    return {
        "extraction": extract,
        "steering grid": sweep(sb.Steer(vector, [-1, 1])),
        "last-token sweep": sweep(sb.Steer(vector, [-2, -1, 1, 2]), layers=None, positions=["CC"]),
        "mean ablation": sweep(sb.Replace(vector)),
        "swap": sweep(sb.Replace(data, donors=np.roll(data.trial, 1))),
        "corrupt and restore": sweep(sb.Restore("answer", data)),
        "knockout": sweep(sb.Knockout("later", "answer", 12)),
        "a held projection, with KL": sweep(sb.Noise(0.1), edits=[held], measure={"kl": sb.KL()}),
        "generating sweep": sweep(sb.Steer(vector, [-2, -1, 1, 2]), generate=3),
        "decoding": lambda: sb.generate(model, rows, tokenizer=words, template=FIRST, max_new_tokens=4),
    }


def measure(trials=14, only=None, free=FREE_BYTES, depth=DEPTH, template=TEMPLATE):
    """Each job's figures, and the torch calls for each layer of a bare pass."""
    torch.manual_seed(0)
    config = hf.Gemma3TextConfig(**SHAPE, num_hidden_layers=depth)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    words, found = make_tokenizer(questions(None, 256)), {}
    with fake_gpu.cards(free=[free / SCALE]) as counts:
        fake_gpu.place(model, model.model.layers, 1)
        ids = torch.arange(20, device="cuda")[None]
        counts.clear()
        with torch.no_grad():
            model(ids, use_cache=False)
        bare = counts["torch calls"] / depth
        for name, job in jobs(model, words, trials, template).items():
            if only is None or name in only:
                with Watch(model, counts).watching() as watch:
                    job()
                    found[name] = watch.figures()
    return found, bare


def run(*_):
    found, bare = measure()
    limits = {
        "refused calls": ("Attention calls that the fast CUDA kernels would refuse", 0),
        "cuDNN plans": ("Attention shapes for which cuDNN would build a plan", 0),
        "blocking copies": ("Blocking host copies per layer", 0.5),
        "torch calls": (f"Torch calls per layer, against {bare:.0f} for a bare pass", 140),
    }
    for key, (case, limit) in limits.items():
        worst = max(found, key=lambda name: found[name][key])
        note = f"the most of {len(found)} kinds of job" + f": {worst}" * bool(found[worst][key])
        yield Row("Fit for a GPU", case, "", "", found[worst][key], "", at_most=limit, note=note)
    reads = found["last-token sweep"]["unembeddings"]
    yield Row("Fit for a GPU", "Reads of the unembedding for 3,500 runs", "", "", reads, "", at_most=4)
    sweep = found["generating sweep"]
    limit = round(sweep["budget"] / 1e9, 1)
    yield Row(
        "Fit for a GPU", "Bank and masks of a generating sweep", "", "", sweep["held"] / 1e9, " GB", at_most=limit
    )
