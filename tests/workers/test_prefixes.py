"""Prompts that begin alike in groups: each shared prefix runs once, and every number is a plain pass's."""

import numpy as np
import pytest
import reference
import tiny

import streambank as sb
from streambank.workers.engine import budget, packed
from streambank.workers.engine.runner import Runner


def families(seed, shuffled=False):
    """Four answers to each question, the turns of two chats, a repeat, and one prompt that is like no other."""
    draw = np.random.default_rng(seed)

    def words(low, high):
        return "".join(f" {word}" for word in draw.choice(tiny.WORDS, draw.integers(low, high)))

    texts = [question + words(1, 4) for question in [words(20, 60) for _ in range(4)] for _ in range(4)]
    for _ in range(2):
        turns = [words(10, 40) for _ in range(4)]
        texts += ["".join(turns[: count + 1]) for count in range(4)]
    texts += [texts[3], words(3, 6)]
    return [{"text": texts[i]} for i in (draw.permutation(len(texts)) if shuffled else range(len(texts)))]


def distinct_prefixes(trials):
    prompts = [tuple(reference.ids_of(trials, row)) for row in range(trials.sizes["trial"])]
    return len({prompt[: end + 1] for prompt in prompts for end in range(len(prompt))})


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass of the packed engine."""
    sizes, run = [], packed._Pass.run
    monkeypatch.setattr(packed._Pass, "run", lambda self: sizes.append(self.total) or run(self))
    return sizes


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("call", ["extract", "generate"])
def test_each_shared_prefix_runs_once(model, passes, tmp_path, call, shuffled):
    rows, options = families(0, shuffled), {"template": "{text}"}
    sb.generate(model, rows[:1], max_new_tokens=1, **options)  # a model's first use has passes of its own
    passes.clear()
    if call == "extract":
        trials = sb.extract(model, rows, out=tmp_path, **options)
    else:
        trials = sb.generate(model, rows, max_new_tokens=2, **options)
        passes.pop()  # the second token's
    least = distinct_prefixes(trials)
    assert least < 0.45 * trials.n_tokens.sum()
    assert least <= sum(passes) <= (1.15 if shuffled else 1.02) * least


@pytest.mark.parametrize(
    ("name", "pass_tokens", "bank_tokens", "shuffled"),
    [("llama", 1024, 9999, False), ("llama", 150, 9999, True), ("gemma3", 150, 330, False), ("gpt2", 40, 330, True)],
)
def test_stored_values_equal_plain_hooks(models, monkeypatch, tmp_path, name, pass_tokens, bank_tokens, shuffled):
    """With small passes a prefix comes from an earlier one, and with a small bank that fills up."""
    monkeypatch.setattr(budget, "CPU_TOKENS", pass_tokens)
    monkeypatch.setattr(budget.Budget, "bank_tokens", lambda *_: bank_tokens)
    monkeypatch.setattr("streambank.workers.jobs.extract_passes.LEAST_SAVING", 12)
    rows, positions = families(pass_tokens, shuffled), ["tokens[1]", "tokens[15]", "tokens[-2]", "tokens[-1]"]
    options = {"template": "{text}", "positions": positions}
    whole = sb.extract(models(name), rows, out=tmp_path / "whole", **options)
    tokens = sb.tokens(whole).values
    for row in range(len(rows)):
        ids = reference.ids_of(whole, row)
        expected = np.stack(
            [values for layer, values in reference.run(models(name), ids)[1].items() if layer != "embed"]
        )
        np.testing.assert_allclose(tokens[row, -4:, : len(ids)], expected, atol=2e-4)

    def inside(folder, sites):
        return sb.extract(models(name), rows, out=tmp_path / folder, sites=sites, all_tokens=False, **options)

    kinds = [["resid"], ["resid", "heads", "neurons"], ["pattern", "attn"]]
    found = [inside(f"shared-{i}", sites) for i, sites in enumerate(kinds)]
    monkeypatch.setattr(Runner, "_switch_length", lambda _: 0)
    plain = inside("plain", ["resid", "heads", "neurons", "pattern", "attn"])
    assert plain.attrs["engine"] != found[0].attrs["engine"]
    for sites, store in zip(kinds, found):
        for site in sites:
            np.testing.assert_allclose(store[site], plain[site], atol=2e-4)


@pytest.mark.parametrize(("seed", "pass_tokens"), [(1, 1024), (2, 60)])
def test_sweeps_equal_plain_passes(model, monkeypatch, seed, pass_tokens):
    monkeypatch.setattr(budget, "CPU_TOKENS", pass_tokens)
    rows = families(seed, shuffled=seed == 2)[:14]
    trials = sb.tokenize(model, rows, template="{text}")
    vector = np.random.default_rng(seed).standard_normal(32)
    measure = {"loss": sb.Loss("text"), "early": sb.Activation(layer=2, position="tokens[2]", along=vector)}
    grid = {"layers": [0, 3], "positions": ["tokens[2]", "tokens[-1]"], "readout": [" low river", " high"]}
    sweeps = [
        (sb.Steer(vector, 1), {"measure": measure}),
        (sb.Steer(vector, 1), {"generate": 2, "edits": [sb.Project(vector).at(layers=[1], positions="tokens")]}),
        (sb.Replace(trials, np.roll(range(len(rows)), 1)), {"edits": [sb.Steer(vector, 1).at(1, "tokens[-3]")]}),
        (
            sb.Project(vector),
            {"measure": measure, "site": "mlp", "layers": [0, 2], "positions": ["tokens", "tokens[5]"]},
        ),
        (sb.Replace(0), {"layers": ["embed", 1], "generate": 3, "temperature": 0.5, "samples": 2, "readout": None}),
        (sb.Replace(trials, np.roll(range(len(rows)), 5)), {"heads": [1], "measure": measure}),
    ]
    fast = [sb.sweep(trials, edit, **grid | more) for edit, more in sweeps]
    monkeypatch.setattr(Runner, "_switch_length", lambda _: 0)
    for found, (edit, more) in zip(fast, sweeps):
        plain = sb.sweep(trials, edit, **grid | more)
        for name in {"logits", "clean_logits", "loss", "clean_loss", "early", "generated"} & set(plain):
            np.testing.assert_allclose(found[name], plain[name], atol=2e-4)


def test_an_edit_within_a_shared_prefix_runs_once(model, passes):
    trials, vector = sb.tokenize(model, families(0)[:4], template="{text}"), np.ones(32)
    options = {"layers": [0, 1], "positions": ["tokens[1]"], "generate": 1, "temperature": 1.0}
    sb.sweep(trials.isel(trial=[0]), sb.Steer(vector, 1), **options)
    passes.clear()
    sb.sweep(trials, sb.Steer(vector, 1), samples=3, **options)
    # The clean pass and both cells run each prefix once, and a repeat's last token. Each null edit is its trial's own.
    assert sum(passes) <= 3 * (distinct_prefixes(trials) + 8) + 3 * trials.n_tokens.sum()
