"""The sites inside a block, gradient estimates and sampling on a loaded model, against plain hooks and autograd."""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import streambank as sb
from streambank.inputs.prompts import token_rows

from . import extraction, inside_peers, sweeps
from .common import Row, require_close, timed

SITES = ["heads", "neurons", "pattern"]
GRADIENT_BATCH = 2  # prompts: at Gemma 3 27B's shape, the graph of each takes about 4 GB
STEPS, SAMPLES, SAMPLING = 12, 4, {"temperature": 0.8, "top_p": 0.9}
CHECKED_SAMPLES = 32  # each takes a plain pass
EDGE = {"float32": 1e-3, "bfloat16": 0.05}  # of probability, by which rounding may move the edge of the nucleus
MOST_ERRORS = 5  # standard errors, by which fair draws never miss their expected log-probability


@dataclass
class Bench:
    """One head's effect on random weights is near bfloat16's rounding, so effects are checked in float32 only."""

    label: str
    model: Any
    dtype: str
    tokenizer: Any
    batch: int

    def tokenized(self, rows, template):
        trials = sb.tokenize(self.model, rows, template=template, tokenizer=self.tokenizer)
        return trials, [ids.tolist() for ids in token_rows(trials)]

    def ablation(self, trials, **options):
        options |= {"site": "heads", "readout": sweeps.CHOICES[:2], "model": self.model, "tokenizer": self.tokenizer}
        return timed(lambda: sb.sweep(trials, sb.Replace(0), **options))

    def row(self, job, seconds, peer, theirs, note=""):
        return Row(job, self.label, f"{seconds:.3g} s", f"{peer} {theirs:.3g} s", theirs / seconds, note=note)

    def compare_effects(self, ours, theirs, what):
        if self.dtype == "float32":
            require_close(ours, theirs, self.dtype, f"{self.label}, {what}")
        return f"effects agree at r = {np.corrcoef(np.ravel(ours), np.ravel(theirs))[0, 1]:.3f}"

    def sites(self, rows):
        options = {"template": extraction.TEMPLATE, "positions": ["CC"], "sites": SITES, "tokenizer": self.tokenizer}
        with tempfile.TemporaryDirectory() as out:
            seconds, data = timed(lambda: sb.extract(self.model, rows, out=out, **options))
            prompts = [ids.tolist() for ids in token_rows(data)]
            theirs, trials, found = inside_peers.extract(self.model, prompts, 4 * self.batch)
            for site, values in found.items():
                ours = data[site].isel(trial=trials.numpy(), position=0).values
                ours = ours[..., : values.shape[-1]] if site == "pattern" else ours.reshape(values.shape)
                require_close(ours, values.float(), self.dtype, f"{self.label}, {site}")
        yield self.row("Extraction of heads, neurons and patterns", seconds, "length-sorted hooks", theirs)

    def head_sweep(self, rows):
        trials, prompts = self.tokenized(rows, sweeps.TEMPLATE)
        layers = np.unique(np.linspace(0, trials.attrs["n_layers"] - 1, 6).astype(int)).tolist()
        seconds, result = self.ablation(trials, layers=layers, positions=["CC"])
        cells = [(layer, i % result.sizes["head"]) for i, layer in enumerate(layers)][::2]
        choices = result.choice_token.values[0].tolist()
        each, clean, edited = inside_peers.ablate(self.model, prompts, cells, choices, self.batch)
        ours = np.stack([result.logits.sel(layer=layer, position="CC", head=head) for layer, head in cells])
        require_close(ours, edited, self.dtype, f"{self.label}, logits without a head")
        note = self.compare_effects(ours - result.clean_logits.values, (edited - clean).numpy(), "heads' effects")
        yield self.row("Head sweep", seconds, "plain hooks", each * result.logit_diff.size, note)

    def estimates(self, rows):
        trials, prompts = self.tokenized(rows, sweeps.TEMPLATE)
        seconds, result = self.ablation(trials, positions="each", method="gradient")
        choices = result.choice_token.values[0].tolist()
        theirs, found = inside_peers.attribution(self.model, prompts, choices, GRADIENT_BATCH)
        change = (result.logits - result.clean_logits).transpose("choice", "trial", "layer", "position", "head").values
        ours = change[0] - change[1]
        is_token = ~np.isnan(ours)
        note = self.compare_effects(ours[is_token], found.numpy()[is_token], "estimates")
        yield self.row("Gradient estimates of every head and token", seconds, "hand-tuned autograd", theirs, note)

    def sampling(self, rows):
        _, prompts = self.tokenized(rows, sweeps.FIRST)
        options = {"template": sweeps.FIRST, "max_new_tokens": STEPS, "samples": SAMPLES, "tokenizer": self.tokenizer}
        seconds, result = timed(lambda: sb.generate(self.model, rows, **options, **SAMPLING))
        self.check_draws(result.isel(trial=slice(CHECKED_SAMPLES)), prompts)
        theirs = inside_peers.sample(self.model, prompts, STEPS, SAMPLES, **SAMPLING)
        yield self.row("Sampling", seconds, "`generate`", theirs)

    def check_draws(self, result, prompts):
        """Two samplers draw different tokens, so ours are scored by plain passes."""
        generated = result.generated.values
        scores = [
            inside_peers.score_draws(self.model, prompts[i // SAMPLES], drawn[drawn >= 0].tolist(), **SAMPLING)
            for i, drawn in enumerate(generated)
        ]
        logprobs, likelier, mean, variance = torch.cat(scores, 1).numpy()
        require_close(result.token_logprob.values[generated >= 0], logprobs, self.dtype, f"{self.label}, samples")
        if likelier.max() > SAMPLING["top_p"] + EDGE[self.dtype]:
            raise AssertionError(f"{self.label}: a token was drawn from outside the nucleus")
        if (errors := abs((logprobs - mean).sum()) / variance.sum() ** 0.5) > MOST_ERRORS:
            raise AssertionError(f"{self.label}: the draws' log-probability is off by {errors:.1f} standard errors")
