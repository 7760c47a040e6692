"""Prompts that share prefixes in groups, against batched passes of whole prompts.

The limit is all of the prompts' tokens over their distinct prefixes, each of which costs one token.
"""

import numpy as np
import torch

import streambank as sb
from streambank.inputs.prompts import token_rows

from . import extraction, sweeps
from .common import MODELS, Row, questions, timed

JOB, SHARE = "Prefixes shared in groups", 0.85


def distinct_prefixes(prompts):
    ordered = sorted(prompts)
    shared = [sum(np.cumprod([a == b for a, b in zip(*pair)])) for pair in zip(ordered, ordered[1:])]
    return sum(map(len, prompts)) - sum(shared)


def answers(rows, sentences):
    """Four answers to each question, which comes after some others as its context."""
    return [
        {"question": " ".join(row["question"] for row in rows[at : at + sentences]), "answer": rows[at + i]["answer"]}
        for at in range(0, len(rows) - 4, sentences)
        for i in range(4)
    ]


def turns(rows, count):
    """Each chat, up to each of its turns."""
    found = []
    for at in range(0, len(rows), count):
        said = ""
        for row in rows[at : at + count]:
            found.append({"question": said + row["question"], "answer": row["answer"]})
            said += f"{row['question']}\nAnswer: {row['answer']}\nQuestion: "
    return found


def row(case, seconds, theirs, against, limit):
    note = f"limit {limit:.3g}×, {theirs / seconds / limit:.0%} of it"
    least = round(SHARE * limit, 1)
    return Row(JOB, case, f"{seconds:.3g} s", f"{against} {theirs:.3g} s", theirs / seconds, at_least=least, note=note)


def extractions(bench, rows):
    cases = {
        "four answers a question": answers(rows[:132], 1),
        "four answers a passage": answers(rows[200:392], 8),
        "chats of seven turns": turns(rows[400:540], 7),
    }
    bench.ours(rows[:4])
    for case, chosen in cases.items():
        seconds = bench.ours(chosen, repeats=2, all_tokens=False)
        limit = sum(map(len, bench.prompts)) / distinct_prefixes(bench.prompts)
        yield row(f"{bench.label}, {case}", seconds, bench.bare(most=128), "bare pass", limit)


def samples(bench, rows, count=16, steps=4):
    """`generate` reads the prompt again for each sample. Draws differ, so equality is checked on the greedy tokens."""
    options = {"template": sweeps.FIRST, "max_new_tokens": steps, "dtype": bench.dtype}
    rows = [
        row | {"question": " ".join(each["question"] for each in rows[i : i + 6])} for i, row in enumerate(rows[:16])
    ]
    seconds, result = timed(lambda: sb.generate(bench.model, rows, temperature=1.0, samples=count, **options), 2)
    prompts = [ids.tolist() for ids in token_rows(sb.tokenize(bench.model, rows, template=sweeps.FIRST))]
    common = {"model": bench.model, "dtype": bench.dtype, "prompts": prompts, "steps": steps}
    theirs, tokens, _ = min((bench.peers("generate", batch=n, **common) for n in (8, 16)), key=lambda found: found[0])
    sweeps.require_same_tokens(sb.generate(bench.model, rows, **options).generated.values, tokens, bench.dtype)
    decode = result.sizes["trial"] * (steps - 1 + steps * 0.27)  # SmolLM2's unembedding is 0.27 of its blocks
    limit = (count * sum(map(len, prompts)) + decode) / (distinct_prefixes(prompts) + decode)
    yield row(f"{bench.label}, {count} samples a prompt", seconds, count * theirs, "`generate`", limit)


def steering(bench, rows):
    """An edit early in a passage, whose four answers then share the edited tokens too."""
    trials = sb.tokenize(bench.model, answers(rows[:40], 8), template=extraction.TEMPLATE, dtype=bench.dtype)
    prompts, layers = [ids.tolist() for ids in token_rows(trials)], [2, 10, 18]
    vector = np.random.default_rng(0).standard_normal(trials.attrs["hidden"], np.float32)
    grid = {"layers": layers, "positions": ["tokens[3]"], "readout": sweeps.CHOICES}
    seconds, result = timed(lambda: sb.sweep(trials, sb.Steer(vector, [1, 2]), **grid), 2)
    cell = {"layer": 10, "at": torch.full([len(prompts)], 3), "values": torch.tensor(vector).repeat(len(prompts), 1)}
    common = {"model": bench.model, "dtype": bench.dtype, "prompts": prompts, "cells": [cell | {"add": True}]}
    choices = result.choice_token.values[0].tolist()
    tries = [bench.peers("sweep", peer="plain hooks", choices=choices, batch=n, **common) for n in (4, 16)]
    theirs, logits = min(tries, key=lambda found: found[0])
    sweeps.require_same_logits(result.logits.values[None, :, 1, 0, 0], logits, bench.dtype, bench.label)
    whole, distinct = sum(map(len, prompts)), distinct_prefixes(prompts)
    later = [1 - (layer + 1) / trials.attrs["n_layers"] for layer in layers]
    limit = 6 * whole / (distinct * (1 + 2 * sum(later)) + whole * later[0])  # a null edit is each trial's own
    yield row(f"{bench.label}, steering in a shared passage", seconds, 6 * theirs, "plain hooks", limit)


def run(data, peers):
    rows = questions(data, 600)
    for dtype in ("float32", "bfloat16"):
        bench = extraction.Bench(f"SmolLM2, {dtype}", MODELS["SmolLM2"], dtype, peers)
        yield from extractions(bench, rows)
        yield from samples(bench, rows)
        yield from steering(bench, rows)
