"""Random programs of one to four edits, with every readout, against plain hooks on a full pass."""

import contextlib
import os
from collections import Counter
from itertools import product

import inside
import programs
import pytest
import reference as ref
import tiny
import transformers as hf

from benchmarks import fake_gpu
from streambank.workers.engine import attention, batched, budget, runner

SPLIT = ["llama", "gemma3", "gemma2", "qwen3", "gpt-neox", "mixtral"]  # over two cards
HYBRID_WAYS = [("qwen3.5", "gpu"), ("qwen3.5", "hooked"), ("lfm2", "alone"), *product(tiny.HYBRIDS, ["plain"])]
# A model that can't be packed takes the plain way as it is.
WAYS = [(name, way) for name in tiny.CONFIGS for way in ("packed", "plain", "gpu")[name in tiny.PLAIN :]]
# Each architecture meets each way with another swept edit. More seeds: STREAMBANK_SEEDS=20.
CASES = [
    (name, way, i + 101 * repeat)
    for repeat in range(int(os.environ.get("STREAMBANK_SEEDS", 1)))
    for i, (name, way) in enumerate(WAYS + HYBRID_WAYS)
]


@pytest.mark.parametrize(("name", "way", "seed"), CASES)
def test_a_program_equals_plain_hooks(models, name, way, seed, tmp_path, monkeypatch):
    kinds = [kind for kind in programs.KINDS if kind != "knockout" or name not in tiny.NO_KNOCKOUT]
    inner = ("attn", "mlp") if name not in tiny.HYBRIDS and "mlp" in inside.sites_of(name) else ()
    folder, program = models(name), programs.Program(models(name), seed, kinds, inner=inner)
    monkeypatch.setattr(budget, "CPU_TOKENS", [30, 1024][seed % 2])
    monkeypatch.setattr(batched, "LEAST_PASSES", 0)  # so that even a single cell goes on from a cache
    model = tiny.auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    with contextlib.ExitStack() as stack:
        if way == "gpu":
            stack.enter_context(fake_gpu.cards())
            fake_gpu.place(model, ref.blocks(model), 2 if name in SPLIT else 1)
            monkeypatch.setattr(attention, "FOLD_QUERIES", [4, 256][seed % 2])
        if way == "plain":
            monkeypatch.setattr(runner, "check_fast_path", lambda *_: (None, Counter()))
        if way == "alone":
            monkeypatch.setattr(runner, "check_batching", lambda *_, **__: None)
        if way == "hooked":
            model.register_forward_hook(lambda *_: None)
        result = program.sweep(model=model)
        data = program.extract(tmp_path, model)
    is_packed = way != "plain" and name not in tiny.PLAIN
    assert result.attrs["engine"] == ("packed" if is_packed else "plain") or name in ("longrope", "llama4")
    assert result.attrs["device"] == ("cuda" if way == "gpu" else "cpu")
    program.check(result, seed % 3, hf.AutoTokenizer.from_pretrained(folder))
    program.check_extraction(data)
