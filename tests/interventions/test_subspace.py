"""`sb.fit_subspace`: its gradient, its split, its scores, and a planted direction."""

from functools import cache, partial

import numpy as np
import planted
import pytest
import reference
import tiny
import torch
import transformers as hf
import xarray as xr

import streambank as sb
from streambank.analysis.pairs import shuffled_targets, split_pairs
from streambank.workers.engine.budget import Budget
from streambank.workers.jobs.swap_loss import SwapLoss

COUNT = 24
DONORS = np.arange(COUNT) ^ 1
CELL = {"layer": 1, "position": "PANL", "readout": tiny.CHOICES}


def tokenized(model, **options):
    return sb.tokenize(model, tiny.make_rows(COUNT), template=tiny.TEMPLATE, **options)


def fit(trials, source=None, **options):
    options = {"donors": DONORS, **CELL, "steps": 3, "batch": 6, "shuffles": 0, **options}
    return sb.fit_subspace(trials, trials if source is None else source, **options)


@pytest.fixture
def steps(monkeypatch):
    """Each step's basis, rows, loss and gradient."""
    seen, method = [], SwapLoss.with_gradient

    def watched(self, basis, rows):
        found = method(self, basis, rows)
        seen.append((basis.clone(), rows, *found))
        return found

    monkeypatch.setattr(SwapLoss, "with_gradient", watched)
    return seen


@cache
def choice_ids(name):
    return [hf.AutoTokenizer.from_pretrained(name).convert_tokens_to_ids("Ġ" + each[1:]) for each in tiny.CHOICES]


def plain_swap(name, trials, row, layer, span, basis):
    """The choices' log-probabilities in the donor, and in the trial after a swap by a hook."""
    model, donor = reference.load(name), DONORS[row]
    choices = choice_ids(name)
    logits, resid = reference.run(name, reference.ids_of(trials, donor))
    at, theirs = (
        reference.span_of(trials, row, span),
        torch.tensor(resid[layer][reference.span_of(trials, donor, span)]),
    )

    def swap(hidden):
        hidden = hidden.clone()
        hidden[0, at] = hidden[0, at] + (theirs - hidden[0, at]) @ basis.T @ basis
        return hidden

    def hook(_, __, out):
        return (swap(out[0]), *out[1:]) if isinstance(out, tuple) else swap(out)

    with reference.blocks(model)[layer].register_forward_hook(hook):
        swapped = model(torch.tensor([reference.ids_of(trials, row)]), use_cache=False).logits[0, -1, choices]
    return torch.tensor(logits[choices]).log_softmax(0), swapped.log_softmax(0)


def divergence(target, swapped):
    return (target.exp() * (target - swapped)).sum()


@pytest.mark.parametrize(
    ("name", "layer", "span", "dtype"),
    [
        ("llama", 1, "PANL", "float32"),
        ("llama", 3, "CC", "float32"),
        ("gpt2", 0, "CC", "float32"),
        ("gemma2", 1, "PANL", "float32"),
        ("bloom", 1, "PANL", "float32"),
        ("bloom", 1, "CC", "bfloat16"),
        ("llama", 1, "CC", "bfloat16"),
        ("mixtral", 2, "CC", "float32"),
        ("every expert", 1, "CC", "bfloat16"),
    ],
)
def test_the_gradient_is_autograds_on_a_plain_pass(models, steps, monkeypatch, tmp_path, name, layer, span, dtype):
    monkeypatch.setattr("streambank.workers.model.widening._is_native", lambda _: False)
    # In bfloat16 a router picks other experts than in float32, unless it must pick them all.
    name = tiny.save_model(tmp_path, "mixtral", num_experts_per_tok=4) if name == "every expert" else models(name)
    trials = tokenized(name, dtype=dtype)
    found = fit(trials, layer=layer, position=span, k=2, steps=2)
    basis, rows, loss, gradient = steps[-1]
    basis.requires_grad_()
    rows = np.array(found.attrs["train"])[rows]
    expected = torch.stack([divergence(*plain_swap(name, trials, row, layer, span, basis)) for row in rows])
    (wanted,) = torch.autograd.grad(expected.mean(), basis)
    tolerance = 1e-4 if dtype == "float32" else 0.2
    assert loss == pytest.approx(expected.mean().item(), rel=tolerance)
    assert (gradient - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(
    ("options", "module", "columns"),
    [
        ({"heads": [3, 1]}, "self_attn.o_proj", [*range(8, 16), *range(24, 32)]),
        ({"site": "neurons"}, "mlp.down_proj", list(range(48))),
        ({"site": "mlp"}, "mlp.down_proj", list(range(32))),
    ],
)
def test_a_site_inside_the_last_block_has_the_gradient_and_scores_of_plain_hooks(
    model, steps, options, module, columns
):
    trials, loaded = tokenized(model), reference.load(model)
    found = fit(trials, layer=3, position="CC", k=2, steps=2, **options)
    part, choices = loaded.model.layers[3].get_submodule(module), choice_ids(model)

    def scores(row, change):
        before = partial(part.register_forward_pre_hook, lambda _, args: change(args[0]))
        after = partial(part.register_forward_hook, lambda _, __, out: change(out))
        with after() if options.get("site") == "mlp" else before():
            return loaded(torch.tensor([reference.ids_of(trials, row)])).logits[0, -1, choices].log_softmax(0)

    def loss(row, basis):
        theirs = []
        target = scores(DONORS[row], theirs.append).detach()

        def swap(values):
            swapped = values.clone()
            swapped[0, -1, columns] += (theirs[0][0, -1] - values[0, -1])[columns] @ basis.T @ basis
            return swapped

        return divergence(target, scores(row, swap))

    basis, rows, _, gradient = steps[-1]
    losses = [loss(found.attrs["train"][row], basis.requires_grad_()) for row in rows]
    (wanted,) = torch.autograd.grad(torch.stack(losses).mean(), basis)
    assert (gradient - wanted).norm() < 1e-3 * wanted.norm()
    fitted = torch.tensor(found.values.reshape(2, -1)[:, columns])
    held = [loss(row, fitted).item() for row in found.attrs["held_out"]]
    assert found.attrs["divergence"] == pytest.approx(np.mean(held), abs=1e-5)


def test_scores_are_those_of_plain_hooks_on_pairs_that_were_not_trained_on(model, tmp_path):
    trials = tokenized(model)
    sb.save_vectors(fit(trials, k=2), tmp_path / "subspace.safetensors")
    found = sb.load_vectors(tmp_path / "subspace.safetensors")
    held, basis = found.attrs["held_out"], torch.tensor(found.values)
    assert np.allclose(basis @ basis.T, np.eye(2), atol=1e-5)
    passes = [plain_swap(model, trials, row, 1, "PANL", basis) for row in held]
    assert found.attrs["divergence"] == pytest.approx(np.mean([divergence(*each).item() for each in passes]), abs=1e-5)
    assert found.attrs["accuracy"] == pytest.approx(np.mean([a.argmax() == b.argmax() for a, b in passes]))
    edit = sb.Replace(trials, donors=DONORS, along=found)
    result = sb.sweep(trials, edit, layers=[1], positions=["PANL"], readout=tiny.CHOICES)
    assert result.trial[~result.overlap].values.tolist() == held and len(held) == COUNT // 4


def test_a_planted_direction_is_found_among_larger_ones(tmp_path):
    """PANL also holds the answer's content, which varies more than its confidence does and is never read."""
    rows = [{"answer": f"a{i:02}"} for i in range(planted.TOPICS)]
    template = "Question:\n**Answer**: {answer}{PANL=\n}**Confidence**:"
    trials = sb.tokenize(planted.save_model(tmp_path, cached=1), rows, template=template)
    cell = {"layer": 2, "position": "PANL", "readout": [" " + name for name in planted.CLASSES]}
    found = sb.fit_subspace(trials, trials, donors=np.roll(trials.trial, 11), steps=100, **cell)
    assert abs(found[0, planted.CACHE]) > 0.99
    assert found.attrs["accuracy"] > 0.9 > 0.5 > max(found.attrs["clean_accuracy"], *found.attrs["control_accuracy"])


def test_a_step_runs_only_what_the_swap_reaches_and_memory_changes_no_result(model, monkeypatch):
    trials, tokens = tokenized(model), {0: 0, 1: 0, 2: 0, 3: 0}
    block, forward = (
        hf.models.llama.modeling_llama.LlamaDecoderLayer,
        hf.models.llama.modeling_llama.LlamaDecoderLayer.forward,
    )

    def counted(self, hidden, *args, **options):
        tokens[self.self_attn.layer_idx] += hidden.shape[1]
        return forward(self, hidden, *args, **options)

    expected = fit(trials, position="CC")  # this also loads and checks the model
    monkeypatch.setattr(block, "forward", counted)
    fit(trials, position="CC", steps=3)
    before = dict(tokens)
    fit(trials, position="CC", steps=6)
    assert [tokens[layer] - 2 * before[layer] for layer in range(4)] == [0, 0, 3 * 6, 3 * 6]
    monkeypatch.setattr(Budget, "bank_tokens", lambda *_: 900)
    assert np.allclose(fit(trials, position="CC"), expected, atol=1e-3)
    assert not np.allclose(fit(trials, position="CC", seed=1), expected, atol=0.1)


def test_a_users_model_is_left_as_it_was(model):
    loaded = hf.AutoModelForCausalLM.from_pretrained(model).train()
    loaded.lm_head.requires_grad_(False)
    before = {name: (weight.clone(), weight.requires_grad) for name, weight in loaded.named_parameters()}
    trials = tokenized(model)
    with torch.inference_mode():
        found = fit(trials, model=loaded)
    xr.testing.assert_allclose(found, fit(trials))
    for name, weight in loaded.named_parameters():
        assert weight.grad is None and weight.equal(before[name][0]) and weight.requires_grad == before[name][1]
    assert all(each.training and "forward" not in vars(each) and not each._forward_hooks for each in loaded.modules())


def test_correct_names_the_target_and_other_models_are_refused(models):
    trials = tokenized(models("llama"))
    found = fit(trials, correct=" red", position="CC", layer=2, k=4, shuffles=2)
    assert found.attrs["shuffled_among"] == "choices" and len(found.attrs["control_accuracy"]) == 2
    held = trials.sel(trial=found.attrs["held_out"])
    edit = sb.Replace(trials, donors=DONORS[held.trial], along=found)
    result = sb.sweep(held, edit, layers=[2], positions=["CC"], readout=tiny.CHOICES)
    assert found.attrs["divergence"] == pytest.approx(
        -torch.tensor(result.logits.values).log_softmax(-1)[..., 2].mean()
    )
    with pytest.raises(sb.StreambankError, match="another model"):
        sb.sweep(tokenized(models("gpt2")), sb.Project(found), readout=tiny.CHOICES)


def test_no_group_is_on_both_sides_and_few_pairs_are_lost():
    random = np.random.default_rng(0)
    for groups, least in ((400, 0.85), (40, 0.4)):
        own, theirs = np.arange(400) % groups, random.integers(groups, size=400)
        train, test = split_pairs(own, theirs, 0.25, 0)
        assert not {*own[train], *theirs[train]} & {*own[test], *theirs[test]}
        assert 100 <= len(test) < 120 and len(train) + len(test) > least * 400


def test_a_shuffle_moves_targets_even_if_they_are_all_alike():
    for targets, among in ((np.eye(2)[np.arange(200) % 2], "pairs"), (np.eye(2)[np.zeros(200, int)], "choices")):
        (shuffled,), found = shuffled_targets(targets, 1, 0)
        assert found == among and 0.4 < (shuffled == targets).mean() < 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 32}, "smaller k"),
        ({"k": 8, "heads": 1}, "smaller k"),
        ({"heads": ["1.2"]}, "plain numbers"),
        ({"site": "pattern"}, "no subspace"),
        ({"k": 0}, "whole number"),
        ({"held_out": 1}, "share of pairs"),
        ({"layer": [1, 2]}, "one layer"),
        ({"layer": 3}, "moves the readout"),
        ({"readout": [" low"]}, "first tokens"),
        ({"donors": [0] * COUNT}, "both sides"),
        ({"groups": "label"}, "both sides"),
        ({"position": "question[8]"}, "lacks this position"),
        ({"source": 0}, "must have its tokens"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(sb.StreambankError, match=message):
        fit(tokenized(model), **options)
