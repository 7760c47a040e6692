"""Maps of heads and neurons, exact, screened and estimated, against the fastest peer."""

import runpy
from pathlib import Path

import numpy as np

import streambank as sb

from .common import MODELS, Row, questions, require_close, timed

PEER_CELLS = 4  # timed, and scaled up: each costs a peer one whole pass
TOP = 20


class Task:
    """Trials of one length, each with a donor and two choices."""

    def __init__(self, name, model, trials, donors, readout):
        self.name, self.model, self.trials, self.donors, self.readout = name, model, trials, donors, readout
        self.ids, self.donor_ids = trials.token_id.values, donors.token_id.values
        self.depth = trials.attrs["n_layers"]

    def sweep(self, **options):
        edit = sb.Replace(self.donors, donors=self.donors.trial)
        return sb.sweep(self.trials, edit, readout=self.readout, dtype="float32", **options)

    def for_peers(self, result):
        choices = result.choice_token.values.tolist()
        return {"model": self.model, "ids": self.ids.tolist(), "donors": self.donor_ids.tolist(), "choices": choices}

    def limit(self, first_tokens, cells_per_layer):
        """The most that skipping can gain over whole passes: a head's cell needs its own block's MLP, and no more."""
        differing = (self.ids != self.donor_ids).argmax(1)
        tokens = np.mean([self.ids.shape[1] - np.maximum(differing, each) for each in first_tokens])
        share = tokens / self.ids.shape[1] * (self.depth / 2 + 1 / 4) / self.depth
        cells = self.depth * cells_per_layer * len(first_tokens)
        return cells / (cells * share + 2)


def indirect_object():
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ioi_circuit.py"))["NAMES"]
    pairs = [(names[i], names[i + 1]) for i in range(8)]
    template = "When {s} and {io} went to the shops, {giver} gave the bag to"
    sets = [[{"s": s, "io": io, "giver": (s, io)[which]} for s, io in pairs] for which in (0, 1)]
    trials, donors = (sb.tokenize(MODELS["GPT-2"], each, template=template, bos=True) for each in sets)
    return Task("GPT-2, 8 prompts of 15 tokens", MODELS["GPT-2"], trials, donors, {"io": " {io}", "s": " {s}"})


def long_prompts(data):
    text = " ".join(f"{row['question']} {row['answer']}." for row in questions(data, 40)).split()
    template = "{before} The code word is {word}. {after} The code word is"
    row = {"before": " ".join(text[:85]), "after": " ".join(text[85:118])}
    trials, donors = (sb.tokenize(MODELS["SmolLM2"], [row | {"word": w}], template=template) for w in ("red", "blue"))
    name = f"SmolLM2, a prompt of {trials.n_tokens.item()} tokens"
    return Task(name, MODELS["SmolLM2"], trials, donors, [" red", " blue"])


def peer_seconds(task, peers, result, site, tokens):
    """The fastest peer's seconds for one cell, with its outputs checked on the largest exact ones."""
    dim = site.removesuffix("s")
    sizes = abs(result.logit_diff_change).where(result.get("exact", True)).to_series()
    cells = sizes.nlargest(PEER_CELLS).index.tolist()
    ours = [result.logits.sel(layer=layer, position=at, **{dim: unit}) for layer, at, unit in cells]
    given = [(layer, at if tokens is None else tokens, unit) for layer, at, unit in cells]
    times = {}
    for peer in peers.names:
        runs = [peers("patch", peer=peer, site=site, cells=given, **task.for_peers(result)) for _ in range(2)]
        require_close(ours, runs[0][1], "float32", f"{site} on {peer}")
        times[peer] = min(seconds for seconds, _ in runs) / len(cells)
    return min(times.items(), key=lambda each: each[1])


def maps(task, peers, is_small):
    length = task.ids.shape[1]
    screen = {"method": "screen", "top": TOP}
    jobs = [
        ("Every head, all tokens at once, exact", "heads", ["tokens"], (0, length), {}, 4 if is_small else None),
        ("Every head at the last token, exact", "heads", ["tokens[-1]"], (length - 1, length), {}, 20),
        ("Every head at every token, screened", "heads", "each", None, screen, 100),
        ("Every neuron at the last token, screened", "neurons", ["tokens[-1]"], (length - 1, length), screen, 1000),
    ]
    for job, site, positions, tokens, options, target in jobs:
        seconds, result = timed(lambda: task.sweep(site=site, positions=positions, **options), 2 if is_small else 1)  # noqa: B023
        peer, each = peer_seconds(task, peers, result, site, tokens)
        theirs = each * result.logit_diff_change.size
        if options:
            count = int((result.exact & (result.logit_diff_change != 0)).sum())
            note = f"{count} cells run; r = {result.screen_agreement.item():.3f}"
        else:
            note = f"limit {task.limit([tokens[0]], result.sizes['head']):.3g}×"
        if options and site == "heads" and is_small:
            sizes = abs(task.sweep(site=site, positions=positions).logit_diff_change.values.ravel())
            assert result.exact.values.ravel()[np.argsort(-sizes)[:TOP]].all()
            note += f"; the {TOP} largest all run"
        against = f"{peer}, {theirs:,.1f} s"
        yield Row(
            "Circuits", f"{job}: {task.name}", f"{seconds:.2f} s", against, theirs / seconds, at_least=target, note=note
        )


def estimates(task, peers):
    options = {"site": "heads", "positions": "each", "method": "gradient"}
    seconds, result = timed(lambda: task.sweep(**options), 3)
    change = result.logits - result.clean_logits
    ours = (change.isel(choice=0) - change.isel(choice=1)).sum("trial").transpose("layer", "position", "head")
    for name, names, target in [("as peers' docs do it", peers.names[1:], 2), ("hand-tuned", ["plain hooks"], None)]:
        times = {}
        for peer in names:
            runs = [peers("attribution", peer=peer, **task.for_peers(result)) for _ in range(3)]
            require_close(ours, runs[0][1], "float32", f"attribution on {peer}")
            times[peer] = min(each for each, _ in runs)
        if times:
            peer = min(times, key=times.get)
            case, against = f"Gradient estimates, {name}: {task.name}", f"{peer}, {times[peer]:.2f} s"
            yield Row("Circuits", case, f"{seconds:.2f} s", against, times[peer] / seconds, at_least=target)


def agreement(task):
    for site, positions in [("heads", ["tokens"]), ("mlp", "each"), ("resid", "each")]:
        options = {"site": site, "positions": positions}
        exact = task.sweep(**options).logit_diff_change.values.ravel()
        found = [task.sweep(**options, method="gradient", steps=steps).logit_diff_change for steps in (0, 2)]
        plain, integrated = (np.corrcoef(each.values.ravel(), exact)[0, 1] for each in found)
        yield Row(
            "Estimates' agreement (r)",
            f"Swaps of {site}: {task.name}",
            "steps=0",
            "exact",
            plain,
            "",
            note=f"steps=2: {integrated:.3f}",
        )


def run(data, peers):
    for is_small, task in [(True, indirect_object()), (False, long_prompts(data))]:
        task.sweep(site="heads", layers=[-1], method="gradient")  # loads the model
        yield from maps(task, peers, is_small)
        yield from estimates(task, peers)
        if is_small:
            yield from agreement(task)
