"""The logit lens and direct effects, against the whole model's own modules."""

import numpy as np
import pytest
import reference
import tiny
import torch
from test_sites import MODULES

import streambank as sb

ROWS = tiny.make_rows(3)
SITES = ["resid", "attn", "mlp", "heads", "neurons"]


@pytest.fixture(scope="module")
def stored(models, extract, tmp_path_factory):
    def call(name, **options):
        options = {"sites": SITES, "positions": ["PANL", "CC"], "all_tokens": False, **options}
        return extract(tmp_path_factory.mktemp(name), ROWS, model=models(name), **options).load()

    return call


def with_scales_held(model, ids, projection, columns):
    """The logits' change, before any cap, that some inputs of a projection make by the direct path alone."""
    decoder, seen = model.get_decoder(), {}
    final = decoder.ln_f if hasattr(decoder, "ln_f") else decoder.norm
    linear, own = projection
    hooks = [
        each.register_forward_pre_hook(lambda m, args: seen.update({m: args[0][0, -1]})) for each in (final, linear)
    ]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    kept = torch.zeros_like(seen[linear])
    kept[columns] = seen[linear][columns]
    written = linear(kept) - linear(0 * kept)
    if own is not None:
        written = written * (1 + own.weight) / linear(seen[linear]).square().mean().add(own.eps).sqrt()
    if hasattr(decoder, "ln_f"):
        normed = (written - written.mean()) * final.weight / seen[final].var(correction=0).add(final.eps).sqrt()
    else:
        normed = written * (final.weight + (own is not None)) / seen[final].square().mean().add(1e-6).sqrt()
    return (model.get_output_embeddings().weight @ normed).numpy()


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gemma3-multimodal"])
@torch.no_grad()
def test_lens_and_effects_equal_the_whole_models(name, stored, models, monkeypatch):
    ds, path = stored(name, layers=["embed", 0, 1, 2, 3]), models(name)
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    lens = sb.logit_lens(ds, tiny.CHOICES, correct=" high").sel(position="CC")
    effects = sb.direct_effects(ds, tiny.CHOICES, correct=" high", sites=SITES[1:]).sel(position="CC")
    monkeypatch.undo()
    model, ids, tokens = reference.load(path), reference.ids_of(ds, 1), lens.choice_token.values[1]
    contrast = np.array([-0.5, 1, -0.5])
    for layer in ("embed", 1, 3):
        early = torch.from_numpy(reference.run(path, ids)[1][layer])
        logits = np.asarray(reference.run(path, ids, {3: lambda hidden, own=early: hidden.copy_(own)})[0])
        np.testing.assert_allclose(lens.logits.sel(layer=layer)[1], logits[tokens], atol=2e-4)
        assert lens.top_token.sel(layer=layer)[1] == logits.argmax()
    np.testing.assert_allclose(lens.logit_diff, lens.logits.mean("trial").values @ contrast, atol=1e-6)

    heads, neurons, *norms = map(reference.blocks(model)[2].get_submodule, MODULES[name])
    norms = norms if "gemma" in name else [None, None]
    expected = with_scales_held(model, ids, (heads, norms[0]), slice(24, 32))[tokens] @ contrast
    assert effects.head_effect[1, 2, 3] == pytest.approx(expected, abs=1e-4)
    expected = with_scales_held(model, ids, (neurons, norms[1]), slice(5, 6))[tokens] @ contrast
    assert effects.neuron_effect[1, 2, 5] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(effects.head_effect.sum("head"), effects.attn_effect, atol=1e-4)
    assert effects.before_soft_cap == (name == "gemma2")
    if name != "gemma2":
        held = sb.logit_lens(ds, tiny.CHOICES, correct=" high", scale="final").logit_diff.sel(position="CC").values
        np.testing.assert_allclose(np.diff(held), effects.mean_attn_effect + effects.mean_mlp_effect, atol=2e-4)
        assert effects.mean_total_effect == pytest.approx(held[-1], abs=1e-4)


def test_the_lens_finds_an_output_layer_that_the_checkpoint_names_otherwise(stored, models):
    ds = stored("gpt-neox", sites="resid", layers=[3])
    logits = np.asarray(reference.run(models("gpt-neox"), reference.ids_of(ds, 0))[0])
    lens = sb.logit_lens(ds, tiny.CHOICES)
    np.testing.assert_allclose(lens.logits[0, 0, -1], logits[lens.choice_token.values[0]], atol=1e-4)


def test_selections_gaps_and_a_loaded_model(stored, model):
    ds = stored("llama", positions=["question[9]", "CC"])
    whole = sb.direct_effects(ds, tiny.CHOICES)
    assert whole.head_effect[1, :, 0].isnull().all() and whole.n == 1 and (whole.total_effect[:, 1] > 0).all()
    one = sb.direct_effects(ds.sel(trial=1, position="CC", layer=3), tiny.CHOICES, model=reference.load(model))
    np.testing.assert_allclose(one.head_effect.squeeze(), whole.head_effect[1, 3, 1], atol=1e-5)
    assert sb.logit_lens(ds).top_token[1, 0, 0] == -1
    for call, message in [
        (lambda: sb.direct_effects(ds.sel(layer=[0]), tiny.CHOICES), "last layer"),
        (lambda: sb.direct_effects(ds.sel(head=[1, 0, 2, 3]), tiny.CHOICES), "all of `head`"),
        (lambda: sb.direct_effects(ds, [" low"]), "two choices"),
        (lambda: sb.logit_lens(ds, [" low river", " low red"]), "only of the next token"),
        (lambda: sb.direct_effects(ds.assign_attrs(sites=["resid", "heads"]), tiny.CHOICES), "'mlp' or 'attn'"),
    ]:
        with pytest.raises(sb.StreambankError, match=message):
            call()
