"""Batched plain passes: which shortcuts a model gets, and that they save work and change no result."""

import math

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf

import streambank as sb
from streambank.workers.engine import batched, budget
from streambank.workers.engine.check import check_batching
from streambank.workers.executors.local_model import runner_of
from streambank.workers.model.spec import resolve

ALL = [0, 1, 2, 3]
ROWS = tiny.make_rows(6)


def shortcuts_of(model, dtype="float32"):
    found = runner_of(resolve(model, dtype)).batching.shortcuts
    return sorted(site.layer for site in found.entries), found.pads, found.after_cache


@pytest.fixture
def hybrid(models, monkeypatch):
    """A loaded hybrid's trials, and the (rows, tokens) of each call of a block from then on."""
    trials, calls = sb.tokenize(models("lfm2"), ROWS, template=tiny.TEMPLATE).load(), []
    kind = type(runner_of(resolve(models("lfm2"))).blocks[0])
    forward = kind.forward

    def counted(block, hidden, *args, **options):
        calls.append(hidden.shape[:2])
        return forward(block, hidden, *args, **options)

    monkeypatch.setattr(kind, "forward", counted)
    return trials, calls


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("qwen3.5", "float32", (ALL, True, math.inf)),
        ("bloom", "float32", (ALL, True, math.inf)),
        ("gemma4-shared", "float32", ([3], True, math.inf)),  # its last blocks take keys from the first
        ("mamba", "float32", (ALL, True, 1)),
        ("jamba", "bfloat16", (ALL, True, 1)),  # several tokens lose its state, by less than bfloat16 rounds
    ],
)
def test_each_model_gets_the_shortcuts_that_hold_for_it(models, name, dtype, expected):
    assert shortcuts_of(models(name), dtype) == expected


def test_a_cache_that_padding_reaches_is_not_used(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, "lfm2", conv_bias=True), dtype="bfloat16")
    assert shortcuts_of(model, None)[2] == math.inf
    ref.blocks(model)[0].conv.in_proj.bias.data += 1e-3
    assert shortcuts_of(model, None) == (ALL, True, 0)


def test_a_model_that_looks_ahead_is_not_padded(tmp_path):
    folder = tiny.save_model(tmp_path, "gemma3", use_bidirectional_attention=True)
    assert shortcuts_of(folder) == (ALL, False, 0)
    trials = sb.tokenize(folder, ROWS[:3], template=tiny.TEMPLATE)
    result = sb.sweep(trials, sb.Steer(0.3), layers=[1], positions=["PANL"], readout=tiny.CHOICES).squeeze()
    for row in range(3):
        expected = ref.run(folder, ref.ids_of(trials, row), {1: ref.add(ref.span_of(trials, row, "PANL"), 0.3)})[0]
        np.testing.assert_allclose(result.logits[row], expected[result.choice_token.values[row]], atol=1e-3)


def test_a_model_whose_prompts_affect_each_other_gets_one_at_a_time(models, monkeypatch, caplog):
    model = hf.AutoModelForCausalLM.from_pretrained(models("lfm2"))
    kind = type(ref.blocks(model)[0].feed_forward)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda mlp, x: forward(mlp, x + x.mean(0)))
    with torch.no_grad():
        assert check_batching(model, ref.blocks(model), [], with_cache=True) is None
    assert "one prompt at a time" in caplog.text


def test_experts_with_a_capacity_get_one_prompt_at_a_time(models):
    model = hf.AutoModelForCausalLM.from_pretrained(models("mixtral"))
    ref.blocks(model)[0].mlp.expert_capacity = 64
    runner = runner_of(resolve(model))
    assert runner.packed is None and runner.batching is None


def test_a_packed_model_is_not_checked_for_batches_when_it_loads(model):
    assert "batching" not in vars(runner_of(resolve(hf.AutoModelForCausalLM.from_pretrained(model))))


@pytest.mark.parametrize(("position", "most"), [("tokens[0]", 0.65), ("CC", 0.2)])
def test_cells_skip_what_they_share_with_the_clean_run(hybrid, position, most):
    trials, calls = hybrid
    sb.sweep(trials, sb.Steer(0.1, strength=[-2, -1, 1, 2]), positions=[position], readout=tiny.CHOICES)
    cells, depth = 16, 4
    assert sum(map(math.prod, calls)) < most * cells * depth * int(trials.n_tokens.sum())
    assert len(calls) < cells * len(ROWS) / 2


def generate(models):
    return sb.generate(models("lfm2"), ROWS, template=tiny.TEMPLATE, max_new_tokens=6)


def test_generation_goes_on_from_the_cache_in_batches(models, hybrid):
    _, calls = hybrid
    generate(models)
    assert [rows for rows, tokens in calls if tokens == 1] == [len(ROWS)] * 5 * 4
    assert sum(rows for rows, tokens in calls if tokens > 1) == 2 * len(ROWS) * 4


def test_generation_keeps_its_caches_within_the_budget(models, hybrid, monkeypatch):
    (_, calls), expected = hybrid, generate(models)
    calls.clear()
    monkeypatch.setattr(budget.Budget, "cache_share", lambda *_: 0.4)
    np.testing.assert_allclose(generate(models).token_logprob, expected.token_logprob, atol=1e-4)
    assert [rows for rows, tokens in calls if tokens == 1] == [2] * 3 * 5 * 4


def test_calls_shrink_when_memory_runs_out(hybrid, monkeypatch):
    trials, calls = hybrid

    def sweep():
        return sb.sweep(trials, sb.Steer(0.1), layers=[0, 2], positions=["PANL"], readout=tiny.CHOICES, generate=2)

    expected, call = sweep(), batched.Feed.call

    def tight(feed, *args, **options):
        if len(feed.rows) * feed.columns > 120:
            raise torch.OutOfMemoryError
        call(feed, *args, **options)

    assert max(map(math.prod, calls)) > 120
    monkeypatch.setattr(batched.Feed, "call", tight)
    found = sweep()
    np.testing.assert_allclose(found.logits, expected.logits, atol=1e-4)
    np.testing.assert_array_equal(found.generated, expected.generated)
