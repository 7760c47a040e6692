"""`make bench-gpu`: the model benchmarks in process, on random weights in real shapes, with no network.

Without a GPU it runs at a tiny size, which only shows that it works.
"""

import logging

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import streambank as sb

from . import extraction, peers, sweeps
from .common import Peers, Row, questions, tables, timed

SHAPES = {
    "Qwen 2.5 7B": (
        hf.Qwen2Config,
        {
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "vocab_size": 152064,
        },
    ),
    "Gemma 3 27B": (
        hf.Gemma3TextConfig,
        {
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "num_hidden_layers": 62,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "head_dim": 128,
            "sliding_window": 1024,
            "query_pre_attn_scalar": 168,
            "vocab_size": 262208,
        },
    ),
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
}


def make_tokenizer(rows):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [sweeps.TEMPLATE + sweeps.FIRST + "".join(sweeps.CHOICES)] * 20 + [
        f"{row['question']} {row['answer']}" for row in rows
    ]
    backend.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=2048, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False),
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend)


def build(config, shape, dtype, device):
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(config(**shape), dtype=getattr(torch, dtype)).eval()


def matrix_rate(device, size):
    """Operations a second in a large bfloat16 product."""
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    return 20 * 2 * size**3 / timed(lambda: ([(a @ a).shape for _ in range(20)], peers.clock()), 3)[0]


def measure(label, model, dtype, rows, words, trials, rate=None):
    here, batches = Peers(None), (max(trials // 2, 1), trials)
    bench = extraction.Bench(label, model, dtype, here, words, (4 * trials, 8 * trials))
    yield from bench.main(rows[: 16 * trials])
    yield from bench.shared_prefix(rows[: 16 * trials], rows[-30:])
    bench = sweeps.Bench(label, model, dtype, here, rows[:trials], words, batches)
    yield from bench.steering()
    if rate:
        yield Row(
            "Share of the matrix rate",
            label,
            f"{bench.flops / 1e12:.3g} TFLOP/s",
            f"{rate / 1e12:.3g} TFLOP/s",
            100 * bench.flops / rate,
            "%",
        )
    yield from bench.other_edits()
    yield from bench.edited_generation()
    yield from bench.generation(rows[: 8 * trials])


def main():
    logging.getLogger("streambank").addFilter(lambda record: "plain full passes" in record.getMessage())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, found = questions(None, 256), []
    words, rate = make_tokenizer(rows), matrix_rate(device, 8192 if device == "cuda" else 256)
    torch.manual_seed(0)
    for name, (config, shape) in SHAPES.items():
        # Equality, to 1e-3: the real width in float32, at a depth that any card holds.
        small = shape | ({"num_hidden_layers": 6} if device == "cuda" else TINY)
        list(measure(name, build(config, small, "float32", device), "float32", rows, words, 2))
        print(f"{name}: every job equals plain hooks in float32 on {device}.", flush=True)
        peers.load.cache_clear()
        if device == "cuda":
            torch.cuda.empty_cache()
            if name.startswith("Gemma") and torch.cuda.mem_get_info()[0] < 70e9:
                print(f"{name} needs a card of 80 GB; its speed is not measured.")
                continue
        model = build(config, shape if device == "cuda" else small, "bfloat16", device)
        found += measure(
            f"{name} shape" if device == "cuda" else f"tiny {name}",
            model,
            "bfloat16",
            rows,
            words,
            16 if device == "cuda" else 2,
            rate,
        )
        del model
        peers.load.cache_clear()
        sb.release()
    print(f"\nOn {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU, at a tiny size'}:\n\n{tables(found)}")


if __name__ == "__main__":
    main()
