"""Intervention sweeps and generation, against peers that run a full pass for each cell.

A peer's cost is the same for every cell, so it is timed on one cell at each of a few layers, and scaled to the grid.
The arithmetic limit is the ratio of multiply-adds in the linear layers, with our clean pass and null edits counted.
"""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import streambank as sb
from streambank.confidence.prompts import CLASSES
from streambank.inputs.prompts import token_rows
from streambank.workers.executors.local_model import runner_of
from streambank.workers.model.spec import resolve

from .common import MODELS, Row, questions, require_close, timed

RULES = (
    "Rate the chance that the answer is correct, using one of these classes:\n"
    + "".join(
        f"- {name}" + f" ({i / 10:.1f}-{(i + 1) / 10:.1f})" * (i not in (3, 6)) + "\n" for i, name in enumerate(CLASSES)
    )
    + "Give no reasons at all. Use this format:\n"
)
TEMPLATE = (
    "Answer this trivia question as briefly as you can, and do not explain.\n"
    "Question: {question}\n**Answer**: {answer}{PANL=\n}"
    + RULES
    + "**Confidence**{FCC=:} $CLASS\n\n\n**Confidence**{CC=:}"
)
FIRST = RULES + "**Answer**: $ANSWER\n**Confidence**: $CLASS\n\nQuestion: {question}\n**Answer**:"
POSITIONS, STRENGTHS = ["PANL", "PANL+1", "FCC", "CC"], [-5, -2, 2, 5]
CHOICES = [" No", " Really", " Less", " Better", " Very", " Almost"]


def require_same_tokens(ours, theirs, dtype):
    agree = ((ours == theirs.numpy()) | (ours < 0))[:, : None if dtype == "float32" else 1].mean()
    if agree < (0.99 if dtype == "float32" else 0.6):
        raise AssertionError(f"in {dtype}, only {agree:.0%} of generated tokens agree")


def require_same_logits(ours, theirs, dtype, what):
    # Peers give logits in the model's dtype, whose steps are up to 1 at the size of GPT-2's. Ours are float32.
    rounding = np.std(ours - torch.tensor(ours).to(getattr(torch, dtype)).float().numpy())
    if dtype != "float32":  # rounding shifts all of GPT-2's logits together, by several units
        ours, theirs = ours - ours.mean(-1, keepdims=True), theirs - theirs.mean(-1, keepdim=True)
    require_close(ours, theirs, dtype, what, rounding)


@dataclass
class Bench:
    label: str
    model: Any
    dtype: str
    peers: Any
    rows: list
    tokenizer: Any = None
    batches: tuple = (4, 16)

    def __post_init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.options = {"dtype": self.dtype, "tokenizer": self.tokenizer}
        inputs = {"template": TEMPLATE, "positions": POSITIONS, "all_tokens": False, "out": self.folder.name}
        self.data = sb.extract(self.model, self.rows, **inputs, **self.options).load()
        self.prompts, self.depth = [ids.tolist() for ids in token_rows(self.data)], self.data.attrs["n_layers"]
        self.lengths = self.data.n_tokens.values
        self.layers = np.unique(((np.arange(6) + 0.5) * self.depth / 6).astype(int)).tolist()
        halves = (self.data.isel(trial=slice(i, None, 2)) for i in (0, 1))
        self.vectors, self.means = sb.steering_vectors(*halves, scale=0.03), sb.mean_activations(self.data)
        skeleton = resolve(self.model, self.dtype, weights=False).skeleton()
        head = skeleton.get_output_embeddings().weight.numel()
        blocks = next(m for m in skeleton.get_decoder().children() if isinstance(m, torch.nn.ModuleList))
        self.block_size = sum(p.numel() for p in blocks[0].parameters())
        self.head = head / self.block_size
        self.common = {"model": self.model, "dtype": self.dtype, "prompts": self.prompts}
        self.batch = None

    def at(self, position):
        return self.data.token_index.sel(position=position).values.astype(np.int64)

    def work(self, layer, start):
        """Our blocks times tokens for a cell: the last block's other tokens need only their attention inputs."""
        tokens, blocks = self.lengths - start, self.depth - 1 - layer
        return float(np.sum(tokens * max(blocks - 1, 0) + (blocks > 0) * (1 + 0.15 * (tokens - 1)) + self.head))

    def limit(self, layers, starts, variants, extra=0):
        ours = self.work(-1, 0) + extra + sum(self.work(min(layers), start) for start in starts)
        ours += variants * sum(self.work(layer, start) for layer in layers for start in starts)
        self.multiply_adds = ours * self.block_size
        return len(layers) * len(starts) * variants * float(np.sum(self.lengths * self.depth + self.head)) / ours

    def sweep(self, edit, repeats=1, **options):
        return timed(
            lambda: sb.sweep(self.data, edit, readout=CHOICES, model=self.model, **self.options, **options), repeats
        )

    def against(self, result, cells, names):
        """Each peer's seconds for the whole grid, once its logits for the sample of `cells` match ours."""
        cells = cells[:: -(-len(cells) // 2)]
        sample = [cell for _, cell in cells]
        ours = np.stack([result.logits.sel(where).values for where, _ in cells])
        common = self.common | {"choices": result.choice_token.values[0].tolist()}
        if self.batch is None:
            self.peers("sweep", peer="plain hooks", cells=sample[:1], batch=self.batches[0], **common)
            self.batch = min(
                self.batches,
                key=lambda n: self.peers("sweep", peer="plain hooks", cells=sample[:1], batch=n, **common)[0],
            )
        found = {}
        for name in names:
            seconds, logits = self.peers("sweep", peer=name, cells=sample, batch=self.batch, **common)
            require_same_logits(ours, logits, self.dtype, f"{self.label}, {name}")
            found[name] = seconds / len(sample) * result.top_token[0].size
        return found

    def against_expert(self, job, seconds, result):
        """The whole grid, by a script that reuses the prefix's keys and skips earlier layers."""
        layers, positions = result.layer.values.tolist(), result.position.values.tolist()
        vectors = self.vectors.sel(layer=layers, position=positions).transpose("layer", "position", "hidden")
        grid = {
            "layers": layers,
            "from_end": [int(self.lengths[0] - self.at(position)[0]) for position in positions],
            "vectors": torch.tensor(vectors.values),
            "strengths": STRENGTHS,
            "choices": result.choice_token.values[0].tolist(),
        }
        tries = [self.peers("expert_steering", together=n, **grid, **self.common) for n in (1, len(STRENGTHS))]
        theirs, logits = min(tries, key=lambda found: found[0])
        require_same_logits(result.logits.values, logits, self.dtype, f"{self.label}, an expert's script")
        return Row(job, self.label, f"{seconds:.3g} s", f"expert's script {theirs:.3g} s", theirs / seconds, at_least=1)

    def cells(self, positions, values, layers=None, add=False, strength=None, **more):
        found = []
        for i, layer in enumerate(layers or self.layers):
            position = positions[i % len(positions)]
            vectors = np.broadcast_to(values(layer, position), (len(self.prompts), self.data.sizes["hidden"]))
            cell = {
                "layer": layer,
                "at": torch.tensor(self.at(position)),
                "values": torch.tensor(vectors),
                "add": add,
                **more,
            }
            found.append(({"layer": layer, "position": position} | ({"strength": strength} if strength else {}), cell))
        return found

    def row(self, job, seconds, peers, limit, target=None, share=None):
        """The target is a ratio, or a `share` of the limit."""
        name = min(peers, key=peers.get)
        others = ", ".join(f"{other} {peers[other]:.3g} s" for other in peers if other != name)
        ratio = peers[name] / seconds
        note = "; ".join(filter(None, [f"limit {limit:.3g}×, {ratio / limit:.0%} of it", others]))
        least = round(share * limit, 1) if share else target
        return Row(job, self.label, f"{seconds:.3g} s", f"{name} {peers[name]:.3g} s", ratio, at_least=least, note=note)

    def steering(self):
        edit = sb.Steer(self.vectors, STRENGTHS)

        def vector(layer, position):
            return 5 * self.vectors.sel(layer=layer, position=position).values

        def cells(positions, layers=None):
            return self.cells(positions, vector, layers, add=True, strength=5)

        seconds, result = self.sweep(edit, layers=self.layers, positions=POSITIONS)
        limit = self.limit(self.layers, [self.at(p) for p in POSITIONS], 4)
        self.flops = 2 * self.multiply_adds / seconds
        names = self.peers.residual_names
        yield self.row("Steering grid", seconds, self.against(result, cells(POSITIONS), names), limit, share=0.95)
        yield self.against_expert("Steering grid", seconds, result)
        seconds, result = self.sweep(edit, 3, positions=["CC"])
        limit = self.limit(range(self.depth), [self.at("CC")], 4)
        yield self.row("Last-token sweep", seconds, self.against(result, cells(["CC"]), names), limit, share=0.95)
        yield self.against_expert("Last-token sweep", seconds, result)
        for layer in (self.layers[0], self.depth // 2):
            seconds, result = self.sweep(sb.Steer(self.vectors, 5), 3, layers=[layer], positions=["PANL"])
            edited = min(self.against(result, cells(["PANL"], [layer]), ["plain hooks"])["plain hooks"] for _ in "123")
            limit = 2 * self.limit([layer], [self.at("PANL")], 1)
            yield self.row(f"One cell, at layer {layer}", seconds, {"clean and edited passes": 2 * edited}, limit, 1.2)

    def other_edits(self):
        positions, count = ["PANL", "PANL+1", "CC"], len(self.prompts)
        grid, starts = {"layers": self.layers, "positions": positions}, [self.at(p) for p in positions]
        resid, donors = self.data.resid, np.roll(np.arange(count), 1)
        begin, end = (self.data[name].sel(span="answer").values.astype(int) for name in ("span_start", "span_stop"))
        model = runner_of(resolve(self.model, self.dtype)).model
        ids = torch.tensor([t for ids, a, b in zip(self.prompts, begin, end) for t in ids[a:b]], device=model.device)
        places = np.concatenate([np.arange(n) for n in end - begin])
        embedded = model.get_input_embeddings()(ids).detach().float().cpu()
        means = torch.stack([embedded[places == i].mean(0) for i in range(places.max() + 1)])
        corrupt = [(int(a), means[: b - a]) for a, b in zip(begin, end)]
        edits = {
            "Mean ablation": (sb.Replace(self.means), lambda i, at: self.means.sel(layer=i, position=at).values, {}),
            "Swap": (sb.Replace(self.data, donors), lambda i, at: resid.sel(layer=i, position=at).values[donors], {}),
            "Patching": (
                sb.Restore("answer", self.data, 1),
                lambda i, at: resid.sel(layer=i, position=at).values,
                {"corrupt": corrupt},
            ),
        }
        for job, (edit, values, more) in edits.items():
            seconds, result = self.sweep(edit, **grid)
            limit = self.limit(self.layers, starts, 1, self.work(-1, begin) if more else 0)
            yield self.row(
                job,
                seconds,
                self.against(result, self.cells(positions, values, **more), self.peers.names),
                limit,
                share=0.9,
            )
        window = max(2, self.depth // 5)
        seconds, result = self.sweep(sb.Knockout("PANL", "answer", window), layers=self.layers)
        edges = [(int(q), (int(a), int(b))) for q, a, b in zip(self.at("PANL"), begin, end)]
        windows = [
            [i for i in range(at - window // 2, at - window // 2 + window) if 0 <= i < self.depth] for at in self.layers
        ]
        cells = [
            ({"layer": at}, {"layer": at, "layers": layers, "edges": edges}) for at, layers in zip(self.layers, windows)
        ]
        limit = self.limit([layers[0] - 1 for layers in windows], starts[:1], 1)
        yield self.row("Knockout", seconds, self.against(result, cells, ["plain hooks"]), limit, share=0.9)

    def generation(self, rows):
        steps = 12
        seconds, result = timed(
            lambda: sb.generate(self.model, rows, template=FIRST, max_new_tokens=steps, **self.options)
        )
        prompts = [ids.tolist() for ids in token_rows(sb.tokenize(self.model, rows, template=FIRST, **self.options))]
        sample = prompts[: 2 * self.batches[-1]]
        tries = [
            self.peers("generate", **self.common | {"prompts": sample}, steps=steps, batch=n)
            for n in (self.batches[-1], len(sample))
        ]
        theirs, tokens, logprobs = min(tries, key=lambda found: found[0])
        require_same_tokens(result.generated.values[: len(sample)], tokens, self.dtype)
        require_close(
            np.exp(result.token_logprob[: len(sample), 0] / 8),
            np.exp(logprobs[:, 0].numpy() / 8),
            "bfloat16",
            self.label,
        )
        total, shared = (
            sum(map(len, prompts)),
            next(i for i, column in enumerate(zip(*prompts)) if len(set(column)) > 1),
        )
        decode = len(prompts) * (steps - 1 + steps * self.head / self.depth)
        limit = (total + decode) / (total - shared * (len(prompts) - 1) + decode)
        yield self.row("Answer generation", seconds, {"`generate`": theirs * total / sum(map(len, sample))}, limit, 2)

    def edited_generation(self):
        edit, layer = sb.Steer(self.vectors, [5]), self.layers[len(self.layers) // 2]
        seconds, result = self.sweep(edit, layers=self.layers, positions=["PANL", "CC"], generate=4)
        (_, steer), *_ = self.cells(["PANL"], lambda i, at: 5 * self.vectors.sel(layer=i, position=at).values, [layer])
        theirs, tokens, _ = self.peers("generate", **self.common, steps=4, batch=self.batch, steer=steer)
        require_same_tokens(result.generated.sel(layer=layer, position="PANL", strength=5).values, tokens, self.dtype)
        cells, decode = 2 * len(self.layers), 3 * len(self.prompts) * (self.depth + self.head)
        full = float(np.sum(self.lengths * self.depth + self.head))
        limit = self.limit(self.layers, [self.at("PANL"), self.at("CC")], 1, (cells + 3) * decode) * (1 + decode / full)
        yield self.row("Generation under steering", seconds, {"`generate`": theirs * cells}, limit)


def run(data, peers):
    for name, dtype in [("SmolLM2", "float32"), ("SmolLM2", "bfloat16"), ("GPT-2", "float32"), ("GPT-2", "bfloat16")]:
        bench = Bench(f"{name}, {dtype}", MODELS[name], dtype, peers, questions(data, 8), batches=(4, 8))
        yield from bench.steering()
        if name == "SmolLM2":
            yield from bench.other_edits()
            yield from bench.edited_generation()
        bench.batches = (16,)
        yield from bench.generation(questions(data, 128))
