"""Random programs of one to four edits, with every readout, against plain hooks on a full pass."""

import contextlib
import os

import programs
import pytest
import reference as ref
import tiny
import transformers as hf

from benchmarks import fake_gpu
from streambank.workers.engine import attention, budget

SPLIT = ["llama", "gemma3", "gemma2", "qwen3", "gpt-neox", "mixtral"]  # over two cards
WAYS = ["packed", "plain", "gpu"]
# Each architecture meets each way with another swept edit. More seeds: STREAMBANK_SEEDS=20.
CASES = [
    (name, way, 3 * i + j + 101 * repeat)
    for repeat in range(int(os.environ.get("STREAMBANK_SEEDS", 1)))
    for i, name in enumerate(tiny.CONFIGS)
    for j, way in enumerate(WAYS)
]


@pytest.mark.parametrize(("name", "way", "seed"), CASES)
def test_a_program_equals_plain_hooks(models, name, way, seed, tmp_path, monkeypatch):
    kinds = [kind for kind in programs.KINDS if kind != "knockout" or name not in tiny.NO_KNOCKOUT]
    folder, program = models(name), programs.Program(models(name), seed, kinds)
    monkeypatch.setattr(budget, "CPU_TOKENS", [30, 1024][seed % 2])
    model = tiny.auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    with contextlib.ExitStack() as stack:
        if way == "gpu":
            stack.enter_context(fake_gpu.cards())
            fake_gpu.place(model, ref.blocks(model), 2 if name in SPLIT else 1)
            monkeypatch.setattr(attention, "FOLD_QUERIES", [4, 256][seed % 2])
        if way == "plain":
            monkeypatch.setattr("streambank.workers.engine.runner.Runner._switch_length", lambda _: 0)
        result = program.sweep(model=model)
        data = program.extract(tmp_path, model)
    is_packed = way != "plain" and name not in tiny.PLAIN
    assert result.attrs["engine"] == ("packed" if is_packed else "plain") or name in ("longrope", "llama4")
    assert result.attrs["device"] == ("cuda" if way == "gpu" else "cpu")
    program.check(result, seed % 3, hf.AutoTokenizer.from_pretrained(folder))
    program.check_extraction(data)
