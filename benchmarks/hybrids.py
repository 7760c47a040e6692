"""A model that can't be packed, against batched plain hooks: random weights in the shape of a small Qwen 3.5."""

import tempfile

import torch
import transformers as hf

import streambank as sb

from . import extraction, sweeps
from .common import Row, questions
from .gpu import build, make_tokenizer

SHAPE = {  # 134 million weights. Three blocks of four are recurrent
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 96,
    "linear_value_head_dim": 96,
    "vocab_size": 42000,
    "tie_word_embeddings": True,
}
TARGET = 1.8


def steering(bench):
    def vectors(layer, position):
        return 5 * bench.vectors.sel(layer=layer, position=position).values

    grids = {
        "Steering grid": {"layers": bench.layers, "positions": sweeps.POSITIONS},
        "Last-token sweep": {"positions": ["CC"]},
    }
    for job, grid in grids.items():
        seconds, result = bench.sweep(sb.Steer(bench.vectors, sweeps.STRENGTHS), **grid)
        cells = bench.cells(grid["positions"], vectors, add=True, strength=5)
        (theirs,) = bench.against(result, cells, ["plain hooks"]).values()
        yield Row(
            job, bench.label, f"{seconds:.3g} s", f"plain hooks {theirs:.3g} s", theirs / seconds, at_least=TARGET
        )


def extracting(bench, rows):
    seconds = bench.ours(rows)
    theirs = min(bench.theirs("plain hooks", batch) for batch in bench.batches)
    yield Row(
        extraction.PEERS, bench.label, f"{seconds:.3g} s", f"plain hooks {theirs:.3g} s", theirs / seconds, at_least=1
    )


def run(data, peers, shape=SHAPE):
    rows = questions(data, 64)
    with tempfile.TemporaryDirectory() as folder:  # a saved model is loaded and checked once, as a user's would be
        torch.manual_seed(0)
        build(hf.Qwen3_5TextConfig, shape, "float32", "cpu").save_pretrained(folder)
        make_tokenizer(rows).save_pretrained(folder)
        for dtype in ("float32", "bfloat16"):
            label = f"Qwen 3.5 shape, {dtype}"
            yield from steering(sweeps.Bench(label, folder, dtype, peers, rows[:4], batches=(4,)))
            yield from extracting(extraction.Bench(label, folder, dtype, peers), rows)
        sb.release()
