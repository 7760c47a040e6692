"""`make bench-gpu`: the model benchmarks in process, on random weights in real shapes, with no network.

Without a GPU it runs at a tiny size, which only shows that it works.
"""

import gc
import logging
import sys
import time
import traceback
from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from . import extraction, inside, peers, sweeps
from .common import Peers, Row, questions, tables, timed

SECONDS = 570  # of ten minutes, less Python's start
# All parts put 1.1 million tokens through a model, in 1,200 passes. At 400 TFLOP/s and 0.7 ms of launches a layer, that
# is 190 s at 27B and 60 s at 7B. The float32 checks, hashing the weights and writing stores should add 200 s.
LONGEST_PART = 90  # seconds, for steering at 27B. A part starts only if this is left, or as much as any so far took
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
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config(**shape), dtype=getattr(torch, dtype)).eval()
        # Among tokens that are all alike, the likeliest two often tie in bfloat16, and greedy text can't be compared.
        head = model.get_output_embeddings().weight.data
        head *= torch.empty(len(head), 1).log_normal_(0, 0.5)
    return model


def matrix_rate(device, size):
    """Operations a second in a large bfloat16 product."""
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    return 20 * 2 * size**3 / timed(lambda: ([(a @ a).shape for _ in range(20)], peers.clock()), 3)[0]


def parts(label, model, dtype, rows, words, trials, rate=None):
    """Each part by name, as a function that checks its outputs and gives its rows."""
    here = Peers(None)
    stored = extraction.Bench(label, model, dtype, here, words, (4 * trials, 8 * trials))
    inner = inside.Bench(label, model, dtype, words, trials)
    swept = cache(lambda: sweeps.Bench(label, model, dtype, here, rows[:trials], words, (max(trials // 2, 1), trials)))

    def steering():
        yield from swept().steering()
        if rate:
            ours, best = (f"{each / 1e12:.3g} TFLOP/s" for each in (swept().flops, rate))
            yield Row("Share of the matrix rate", label, ours, best, 100 * swept().flops / rate, "%")

    return {
        "extraction": lambda: stored.main(rows[: 16 * trials]),
        "steering": steering,
        "sites": lambda: inner.sites(rows[: 16 * trials]),
        "head sweep": lambda: inner.head_sweep(rows[:trials]),
        "estimates": lambda: inner.estimates(rows[: max(trials // 4, 2)]),
        "sampling": lambda: inner.sampling(rows[:trials]),
        "shared prefix": lambda: stored.shared_prefix(rows[: 16 * trials], rows[-30:]),
        "other edits": lambda: swept().other_edits(),
        "edited generation": lambda: swept().edited_generation(),
        "generation": lambda: swept().generation(rows[: 8 * trials]),
    }


class Schedule:
    """Runs parts while there is time. One that fails does not cost the others their turn on the card."""

    def __init__(self, seconds):
        self.end, self.longest = time.monotonic() + seconds, LONGEST_PART
        self.dropped, self.failed = [], []

    def has_time(self, name):
        if is_late := time.monotonic() + self.longest > self.end:
            self.dropped.append(name)
        return not is_late

    def run(self, label, named):
        rows = []
        for name, part in named.items():
            if not self.has_time(f"{label}: {name}"):
                continue
            start, outcome = time.monotonic(), "checked"
            try:
                rows += part()
            except Exception:
                traceback.print_exc()
                self.failed.append(f"{label}: {name}")
                outcome = "FAILED"
            seconds = time.monotonic() - start
            self.longest = max(self.longest, seconds)
            print(f"{label}: {name} {outcome}, in {seconds:.1f} s.", flush=True)
            release()
        return rows


def release():
    peers.load.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def main():
    logging.getLogger("streambank").addFilter(lambda record: "plain full passes" in record.getMessage())
    schedule, on_gpu = Schedule(SECONDS), torch.cuda.is_available()
    device, rows, found = "cuda" if on_gpu else "cpu", questions(None, 256), []
    words, rate = make_tokenizer(rows), matrix_rate(device, 8192 if on_gpu else 256)

    def run(label, config, shape, dtype, trials):
        release()
        if not schedule.has_time(label):
            return []
        return schedule.run(label, parts(label, build(config, shape, dtype, device), dtype, rows, words, trials, rate))

    # Equality comes first, to 1e-3: the real width in float32, at a depth that any card holds.
    for name, (config, shape) in SHAPES.items():
        run(f"{name} in float32", config, shape | ({"num_hidden_layers": 6} if on_gpu else TINY), "float32", 2)
    for name, (config, shape) in SHAPES.items():
        release()
        if not on_gpu:
            found += run(f"tiny {name}", config, shape | TINY, "bfloat16", 2)
        elif name.startswith("Gemma") and torch.cuda.mem_get_info()[0] < 70e9:
            print(f"{name} needs a card of 80 GB; its speed is not measured.")
        else:
            found += run(f"{name} shape", config, shape, "bfloat16", 16)
    print(f"\nOn {torch.cuda.get_device_name() if on_gpu else 'the CPU, at a tiny size'}:\n\n{tables(found)}")
    if schedule.dropped:
        print(f"Not run, for lack of time: {'; '.join(schedule.dropped)}.")
    if schedule.failed:
        sys.exit(f"Failed: {'; '.join(schedule.failed)}.")


if __name__ == "__main__":
    main()
