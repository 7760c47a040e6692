"""Extraction to disk, timed through its last commit, against a bare forward pass and the peers."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import streambank as sb
from streambank.inputs.prompts import token_rows

from .common import MODELS, Row, cold_start, questions, require_close, timed

TEMPLATE = "Question: {question}\nAnswer: {answer}{PANL=\n}Confidence{CC=:}"
POSITIONS = ["answer[-1]", "PANL", "CC"]
BARE, PEERS = "Extraction against a bare forward pass", "Extraction against the peers"


@dataclass
class Bench:
    label: str
    model: Any
    dtype: str
    peers: Any
    tokenizer: Any = None
    batches: tuple = (8, 32)

    def ours(self, rows, template=TEMPLATE, repeats=1, **options):
        """Seconds, the prompts, the first trial's values, and stored bytes per value."""
        options = {"positions": POSITIONS, "dtype": self.dtype, "tokenizer": self.tokenizer, **options}
        best = np.inf
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as out:
                seconds, data = timed(
                    lambda out=out: sb.extract(self.model, rows, template=template, out=out, **options)
                )
                best, self.prompts = min(best, seconds), [ids.tolist() for ids in token_rows(data)]
                self.first, self.at = data.resid[0].values, data.token_index.values[0]
                values = data.resid.size + int(data.n_tokens.sum()) * (data.sizes["layer"] + 1) * data.sizes["hidden"]
                self.bytes_per_value = sum(f.stat().st_size for f in Path(out).rglob("*") if f.is_file()) / values
        return best

    def theirs(self, peer, batch, prompts=None, **options):
        common = {"model": self.model, "dtype": self.dtype, "prompts": prompts or self.prompts}
        seconds, first = self.peers("extract", peer=peer, batch=batch, **common, **options)
        if prompts is None or prompts[0] is self.prompts[0]:
            require_close(self.first, first[:, self.at], self.dtype, f"{self.label}, {peer}")
        return seconds

    def bare(self, batches=None, most=None):
        """Sorted batches of the best size. For a large input, every k-th batch, scaled by tokens."""
        found = []
        for batch in batches or self.batches:
            ordered = sorted(self.prompts, key=len)
            step = max(1, len(ordered) // (most or len(ordered)))
            sample = (
                [p for at in range(0, len(ordered), batch * step) for p in ordered[at : at + batch]]
                if step > 1
                else None
            )
            scale = sum(map(len, ordered)) / sum(map(len, sample or ordered))
            found.append(scale * self.theirs("plain hooks", batch, sample, sort=True, save=False))
        return min(found)

    def against_bare(self, case, seconds, bare, target=0.9, job=BARE):
        rate = f"{sum(map(len, self.prompts)) / seconds:,.0f} tokens/s"
        return Row(
            job,
            f"{self.label}, {case}",
            f"{seconds:.3g} s",
            f"bare pass {bare:.3g} s",
            bare / seconds,
            at_least=target,
            note=rate,
        )

    def main(self, rows):
        self.ours(rows[:4])
        seconds, case = self.ours(rows, repeats=2), f"{len(rows):,} prompts"
        yield self.against_bare(case, seconds, self.bare())
        tried = {batch: self.theirs("plain hooks", batch) for batch in self.batches}
        batch = min(tried, key=tried.get)
        found = {"plain hooks": tried[batch]} | {
            name: self.theirs(name, batch) for name in self.peers.residual_names[1:]
        }
        by_length = self.theirs("plain hooks", self.batches[-1], sort=True)
        name = min(found, key=found.get)
        note = ", ".join(f"{other} {found[other]:.3g} s" for other in found if other != name) + f"; batches of {batch}"
        yield Row(
            PEERS,
            self.label,
            f"{seconds:.3g} s",
            f"{name} {found[name]:.3g} s",
            found[name] / seconds,
            at_least=2,
            note=note.lstrip("; "),
        )
        yield Row(PEERS, self.label, f"{seconds:.3g} s", f"length-sorted hooks {by_length:.3g} s", by_length / seconds)

    def shared_prefix(self, rows, examples):
        """Few-shot examples that make up about 80% of the tokens."""
        own = sb.tokenize(self.model, rows, template=TEMPLATE, tokenizer=self.tokenizer).n_tokens.mean()
        shots = [f"Question: {row['question']}\nAnswer: {row['answer']}\n" for row in examples]
        sizes = sb.tokenize(self.model, shots, tokenizer=self.tokenizer).n_tokens.values.cumsum()
        prefix = "".join(shots[: np.abs(sizes - 4 * float(own)).argmin() + 1]).replace("{", "{{").replace("}", "}}")
        seconds = self.ours(rows, prefix + TEMPLATE, all_tokens=False, repeats=2)
        share = 1 - float(own) / np.mean([len(prompt) for prompt in self.prompts])
        job = "Extraction with a shared prefix, named positions only"
        yield self.against_bare(f"prefix {share:.0%}", seconds, self.bare(self.batches[:1], most=64), 3, job)


def command(model, rows, *flags):
    """Seconds and peak memory of `streambank extract`, from a cold start."""
    import pandas as pd

    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(rows).to_csv(f"{folder}/rows.csv", index=False)
        inputs = ["-m", model, "-d", f"{folder}/rows.csv", "-t", TEMPLATE, "-p", ",".join(POSITIONS)]
        return cold_start("extract", *inputs, "-o", f"{folder}/out", *flags)


def run(data, peers):
    rows = questions(data, 20_000)
    for name, model in MODELS.items():
        for dtype in ("float32", "bfloat16"):
            bench = Bench(f"{name}, {dtype}", model, dtype, peers)
            yield from bench.main(rows[1000:1256])
            yield from bench.shared_prefix(rows[2000:2256], rows[:30])


def run_unusual(data, peers):
    rows, model = questions(data, 20_000), MODELS["SmolLM2"]
    bench = Bench("SmolLM2, bfloat16", model, "bfloat16", peers)
    bench.ours(rows[:4])
    yield bench.against_bare("20 prompts", bench.ours(rows[:20], repeats=3), bench.bare((4, 20)))

    def joined(start, count):
        return {"question": " ".join(row["question"] for row in rows[start : start + count]), "answer": "Many"}

    seconds = bench.ours([joined(100 * i, 105) for i in range(4)])
    yield bench.against_bare(
        f"4 prompts of {np.mean([len(p) for p in bench.prompts]):,.0f} tokens", seconds, bench.bare((1,))
    )
    seconds = bench.ours(
        [
            joined(100 * i, int(size))
            for i, size in enumerate(np.random.default_rng(0).permutation(np.geomspace(1, 60, 32)))
        ]
    )
    yield bench.against_bare(
        f"32 prompts of {min(map(len, bench.prompts))} to {max(map(len, bench.prompts)):,} tokens",
        seconds,
        bench.bare((1, 4)),
    )
    for case, chosen in [
        ("TriviaQA lengths", rows[:200]),
        ("one prompt 50 times the rest", [*rows[:199], joined(0, 78)]),
    ]:
        bench.ours(chosen)
        yield Row("Bytes per stored value", f"{bench.label}, {case}", "", "", bench.bytes_per_value, " B", at_most=1.75)
    (small, low), (large, high) = (command(model, rows[:count]) for count in (300, 3000))
    yield Row(
        "Peak memory at ten times the trials",
        bench.label,
        f"3,000 prompts {high / 1e9:.2f} GB",
        f"300 prompts {low / 1e9:.2f} GB",
        high / low,
        at_most=1.2,
    )
    bench.prompts = [ids.tolist() for ids in token_rows(sb.tokenize(model, rows[:3000], template=TEMPLATE))]
    bare = bench.bare((32,), most=400)
    yield bench.against_bare("3,000 prompts, command line from a cold start", large, bare)
    yield bench.against_bare(
        "3,000 prompts, the same on two Ray workers", command(model, rows[:3000], "--workers", "2")[0], bare
    )
    if shutil.disk_usage(tempfile.gettempdir()).free > 40e9:
        bench = Bench("GPT-2, bfloat16", MODELS["GPT-2"], "bfloat16", peers)
        yield bench.against_bare("20,000 prompts", bench.ours(rows), bench.bare((32,), most=600))
