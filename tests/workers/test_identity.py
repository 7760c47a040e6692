"""A model is its checkpoint only for as long as it computes the same."""

import json
import shutil

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf

import streambank as sb
from benchmarks import fake_gpu
from streambank.workers.model.spec import resolve


def load(folder, **options):
    return tiny.auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs) * 2


@pytest.mark.parametrize("name", [*tiny.CONFIGS, "real-gpt2"])
def test_a_loaded_model_is_its_checkpoint_even_after_use(models, name):
    loaded = load(models(name))
    loaded.generation_config.pad_token_id = loaded.config.pad_token_id = 1
    loaded(torch.arange(50)[None], output_hidden_states=True)
    assert resolve(loaded) == resolve(models(name))


CHANGES = {
    "a hook": lambda m: m.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * 0),
    "a pre-hook": lambda m: m.model.norm.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "another forward": lambda m: setattr(m.model.layers[1].mlp, "forward", lambda x: x),
    "a wrapper": lambda m: setattr(m.model.layers[1], "mlp", Wrapped(m.model.layers[1].mlp)),
    "a removed norm": lambda m: setattr(m.model.layers[1], "input_layernorm", torch.nn.Identity()),
    "another activation": lambda m: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.ReLU()),
    "an attribute": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 0.0),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "a setting": lambda m: setattr(m.config, "rms_norm_eps", 1.0),
    "negated weights": lambda m: m.model.layers[1].mlp.down_proj.weight.data[:, 1::2].neg_(),
    "swapped blocks": lambda m: setattr(m.model, "layers", m.model.layers[::-1]),
    "another block's MLP": lambda m: setattr(m.model.layers[2], "mlp", m.model.layers[0].mlp),
    "a tied head": lambda m: setattr(m.lm_head, "weight", m.model.embed_tokens.weight),
    "the embedding copied into the head": lambda m: m.lm_head.weight.data.copy_(m.model.embed_tokens.weight),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_neither_resumes_nor_repairs_its_checkpoints_store(model, extract, tmp_path, change):
    loaded, rows = load(model), tiny.make_rows(3)
    extract(tmp_path, rows, model=loaded)
    CHANGES[change](loaded)
    with pytest.raises(sb.StreambankError, match="revision"):
        extract(tmp_path, rows, model=loaded)
    shutil.rmtree(tmp_path / "resid/c")
    with pytest.raises(sb.StreambankError, match="revision|other weights"):
        sb.verify(tmp_path, repair=True, model=loaded)


def test_models_that_share_weights_in_different_ways_differ(model):
    revisions = set()
    for source in (0, 1):
        loaded = load(model)
        loaded.model.layers[2].mlp = loaded.model.layers[source].mlp
        revisions.add(resolve(loaded).revision)
    assert len(revisions) == 2


def test_weights_have_one_identity_on_every_device(model):
    loaded = load(model)
    with fake_gpu.cards():
        fake_gpu.place(loaded, ref.blocks(loaded), 2)
        assert resolve(loaded) == resolve(model)
        loaded.lm_head.weight.data[:, 1::2].neg_()
        assert resolve(loaded).revision != resolve(model).revision


def test_a_model_cast_after_loading_keeps_its_vectors_but_not_its_stores(model, extract, tmp_path):
    data, cast = extract(tmp_path, tiny.make_rows(3), dtype="bfloat16"), load(model).to(torch.bfloat16)
    assert sb.sweep(data, sb.Replace(sb.mean_activations(data)), model=cast, readout=tiny.CHOICES).n == 3
    with pytest.raises(sb.StreambankError, match="rounded buffers"):
        extract(tmp_path, tiny.make_rows(3), model=cast)


def test_the_files_that_decide_a_folders_output_decide_its_identity(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "notes.md").write_text("mine")
    seen = [resolve(folder).revision]
    assert seen == [resolve(model).revision]
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {}}
    index = {"weight_map": {"lm_head.weight": "more/part.safetensors"}}
    (folder / "more").mkdir()
    for name, text in [
        *[("adapter_config.json", json.dumps({"lora_alpha": alpha})) for alpha in (1, 2)],
        ("config.json", json.dumps(config)),
        ("modeling.py", "scale = 2"),
        ("model.safetensors.index.json", json.dumps(index)),
        ("more/part.safetensors", "other weights"),
    ]:
        (folder / "more/part.safetensors").touch()
        (folder / name).write_text(text)
        assert (revision := resolve(folder).revision) not in seen, name
        seen.append(revision)


@pytest.mark.parametrize("name", ["llama", "gemma3", "mamba"])
def test_a_users_hook_means_what_it_does_in_transformers(models, tmp_path, name):
    """It indexes the last token of each call: the prompt's, and then each generated one."""
    loaded, size = load(models(name)), [3.0]

    def hook(_, __, out):
        out[0, -1] += size[0] * torch.linspace(-1, 1, 32)

    ref.blocks(loaded)[1].register_forward_hook(hook)
    prompt = {"template": "Say how sure you are. " * 9 + tiny.TEMPLATE}
    keep = {"positions": ["PANL", "tokens[-2]"], "all_tokens": False, "out": tmp_path / "early"}
    rows = tiny.make_rows(4)
    early, data = sb.extract(loaded, rows, **prompt, **keep), sb.extract(loaded, rows, **prompt, out=tmp_path / "all")
    generated = sb.generate(loaded, rows, **prompt, max_new_tokens=4, readout=[" 12", " 34"])
    swept = sb.sweep(data, sb.Steer(0), model=loaded, layers=[0], generate=4)
    for row in range(4):
        ids, seen = torch.tensor([ref.ids_of(data, row)]), []
        with ref.blocks(loaded)[2].register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0][0])):
            out = loaded.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        np.testing.assert_allclose(sb.tokens(data)[row, 1, : ids.shape[1]], seen[0], atol=1e-4)
        np.testing.assert_allclose(early.resid[row, 1], seen[0][early.token_index.values[row]], atol=1e-4)
        best = torch.cat(out.logits).log_softmax(1).max(1)
        np.testing.assert_allclose(generated.token_logprob[row, : len(out.logits)], best.values, atol=1e-4)
        assert swept.generated[row].values.ravel().tolist()[: len(out.logits)] == best.indices.tolist()
    size[0] = 1.0
    with pytest.raises(sb.StreambankError, match="hooks"):
        sb.extract(loaded, rows, **prompt, **keep)
    with pytest.raises(sb.StreambankError, match="hooks"):
        sb.sweep(data, sb.Steer(0), readout=tiny.CHOICES)


def test_steering_blocks_nest_and_leave_the_identity_as_it_was(model, ds):
    loaded, vector = load(model), sb.mean_activations(ds).sel(position="CC", layer=[1])
    few, grid = ds.isel(trial=[0, 1]), {"layers": [2], "positions": ["CC"], "readout": tiny.CHOICES}
    with sb.steering(loaded, vector), sb.steering(loaded, vector):
        found = sb.sweep(few, sb.Replace(0), model=loaded, **grid)
    expected = sb.sweep(few, sb.Replace(0), edits=[sb.Steer(vector, 2).at(layers=1)], **grid)
    np.testing.assert_allclose(found.clean_logits, expected.clean_logits, atol=1e-4)
    assert found.attrs["revision"] != expected.attrs["revision"] == resolve(loaded).revision
