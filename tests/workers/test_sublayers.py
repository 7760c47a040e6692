"""Each site inside a block, as both engines read it, against plain hooks."""

import inside
import numpy as np
import pytest
import tiny
import torch
import transformers as hf

import streambank as sb
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import Capture, Run
from streambank.workers.executors.local_model import runner_of
from streambank.workers.model.sites import Part, Site
from streambank.workers.model.spec import resolve


@pytest.mark.parametrize("kind", tiny.CONFIGS)
@torch.no_grad()
def test_each_site_is_read_or_refused(models, kind):
    runner = runner_of(spec := resolve(models(kind), "float32"))
    prompts, tokens = [np.arange(20, 31), np.arange(40, 47)], [np.array([2, 10]), np.array([6])]
    expected = [inside.run(models(kind), prompt)[1] for prompt in prompts]
    for name in [*inside.MODULES, *inside.IN_ATTENTION]:
        part = Part.named(name)
        capture = Capture([Site(0, part), Site(2, part)], tokens, keys=12 * (name == "pattern"))
        if name not in inside.sites_of(kind):
            with pytest.raises(sb.UnsupportedModelError, match=f"'{name}'"):
                spec.shape(part, [0, 2])
                runner.engine(12).run([Run(each) for each in prompts], [capture])
            continue
        shape = spec.shape(part, [0, 2])
        for engine in (runner.engine(12), PlainEngine(runner.model, runner.blocks)):
            (found,) = engine.run([Run(each) for each in prompts], [capture])
            assert found.shape == (2, 3, np.prod(list(shape.values())) * (capture.keys or 1))
            for values, layer in zip(found, [0, 2]):
                wanted = [seen[name, layer][own] for seen, own in zip(expected, tokens)]
                if name == "pattern":
                    wanted = [each.unflatten(1, (shape["head"], -1)) for each in wanted]
                    wanted = [torch.nn.functional.pad(each, (0, 12 - each.shape[2])).flatten(1) for each in wanted]
                torch.testing.assert_close(values, torch.cat(wanted), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
@pytest.mark.parametrize("site", ["attn", "mlp"])
@torch.no_grad()
def test_a_hybrids_recurrence_or_convolution_is_its_attn(models, kind, site):
    trials = sb.tokenize(models(kind), ["red river stone cloud"])
    options = {"layers": [0, 1], "positions": ["tokens[-2]"], "readout": tiny.CHOICES, "dtype": "float32"}
    result = sb.sweep(trials, sb.Replace(0), site=site, **options)
    for layer in (0, 1):
        logits, _ = inside.run(models(kind), trials.token_id.values[0], {(site, layer): lambda x: x[-2].zero_()})
        np.testing.assert_allclose(result.logits[0, layer, 0], logits[result.choice_token.values[0]], atol=1e-4)


def test_an_mlp_as_wide_as_the_stream_has_neurons(tmp_path):
    spec = resolve(tiny.save_model(tmp_path, "llama", intermediate_size=32), "float32")
    assert spec.shape(Part.NEURONS, [0]) == {"neuron": 32}


@pytest.mark.parametrize(("site", "width"), [("queries", 12), ("keys", 12), ("values", 8)])
@torch.no_grad()
def test_a_head_may_have_wider_queries_and_keys_than_values(tmp_path, monkeypatch, site, width):
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    shape = tiny.SHAPE | latent | {"num_key_value_heads": 4, "first_k_dense_replace": 4}
    monkeypatch.setitem(tiny.CONFIGS, "deepseek", (hf.DeepseekV3Config, shape))
    name = tiny.save_model(tmp_path, "deepseek")
    trials = sb.tokenize(name, ["red river stone"])
    options = {"layers": [1], "positions": ["tokens"], "readout": tiny.CHOICES, "dtype": "float32"}
    result = sb.sweep(trials, sb.Replace(0), site=site, heads=[1], **options)
    logits, _ = inside.run(name, trials.token_id.values[0], {(site, 1): lambda x: x[:, width : 2 * width].zero_()})
    np.testing.assert_allclose(result.logits.squeeze(), logits[result.choice_token.values[0]], atol=1e-4)
