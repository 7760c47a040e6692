"""On a stand-in GPU: how runs are put together into passes and attention calls, and the benchmark's own checks."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference as ref
import tiny
import transformers as hf

import streambank as sb
from benchmarks import fake_gpu, gpu, inside
from benchmarks.common import questions
from streambank.workers.engine import attention, budget
from streambank.workers.jobs.sampling import Sampling

VECTOR = np.linspace(-1, 1, 32)


def sweep_on_a_card(folder, row, edit, free=1 << 30, **grid):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    trials = sb.tokenize(folder, [row], template=tiny.TEMPLATE)
    with fake_gpu.cards(free=[free]):
        fake_gpu.place(model, ref.blocks(model), 1)
        result = sb.sweep(trials, edit, model=model, readout=tiny.CHOICES, **grid)
    assert result.attrs["engine"] == "packed"
    return ref.ids_of(trials, 0), result


def test_runs_that_start_early_and_late_share_a_call(model):
    """The early run could do without a mask, and the late one can't."""
    grid = {"layers": [0], "positions": ["tokens[0]", "tokens[-3]"]}
    ids, result = sweep_on_a_card(model, tiny.make_rows(1)[0], sb.Steer(VECTOR), **grid)
    for found, token in zip(result.logits.squeeze().values, (0, -3), strict=True):
        expected = ref.run(model, ids, {0: ref.add(token, VECTOR)})[0][result.choice_token[0]]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_masks_keep_within_their_share_of_a_card(model, monkeypatch):
    sizes, free, whole_mask = [], 30_000_000, attention._Group._whole_mask

    def watched(*arguments):
        mask = whole_mask(*arguments)
        sizes.append(mask.nbytes)
        return mask

    monkeypatch.setattr(attention._Group, "_whole_mask", watched)
    row, grid = {"question": "red river " * 150, "answer": "red"}, {"layers": [0], "positions": ["tokens[100]"]}
    sweep_on_a_card(model, row, sb.Steer(VECTOR, range(1, 7)), free, **grid)
    assert 400_000 < max(sizes) <= budget.MASK_SHARE * budget.GPU_SHARE * free


def test_the_benchmark_checks_sites_gradients_and_samples_on_a_card(monkeypatch):
    rows, (config, shape) = questions(None, 8), gpu.SHAPES["Qwen 2.5 7B"]
    model = gpu.build(config, shape | gpu.TINY | {"num_hidden_layers": 2, "initializer_range": 0.1}, "float32", "cpu")
    bench = inside.Bench("tiny", model, "float32", gpu.make_tokenizer(rows), 2)
    with fake_gpu.cards():
        fake_gpu.place(model, ref.blocks(model), 1)
        for part in (bench.sites, bench.head_sweep, bench.estimates, bench.sampling):
            assert next(part(rows[:2])).value > 0
        draw = Sampling.draw
        monkeypatch.setattr(Sampling, "draw", lambda _, *given: draw(Sampling(0.2, 0.9, 0), *given))
        with pytest.raises(AssertionError, match="standard errors"):
            next(bench.sampling(rows[:2]))


def test_the_benchmark_goes_on_after_a_failure_and_drops_what_it_has_no_time_for(monkeypatch):
    clock = [0]
    monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(gpu, "release", lambda: None)

    def slow():
        clock[0] += 200
        return ["row"]

    schedule = gpu.Schedule(570)
    assert schedule.run("m", {"a": lambda: 1 / 0, "b": slow, "c": slow, "d": slow}) == ["row", "row"]
    assert schedule.failed == ["m: a"] and schedule.dropped == ["m: d"]
