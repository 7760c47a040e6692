"""Users' own models, and the ways out to their other tools."""

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf
import xarray as xr

import streambank as sb


def state(model):
    hooks = [
        (m.training, "forward" in m.__dict__, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    return hooks, model.config._attn_implementation, [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3-multimodal"])
def test_a_loaded_model_is_the_same_model_until_it_changes(models, extract, tmp_path, name):
    loaded = hf.AutoModelForCausalLM.from_pretrained(models(name)).train()
    loaded(torch.tensor([[5]]))
    before, data = state(loaded), extract(tmp_path / "named", tiny.make_rows(4), model=models(name))
    xr.testing.assert_allclose(extract(tmp_path / "loaded", tiny.make_rows(4), model=loaded), data)
    found, expected = (sb.sweep(data, sb.Replace(0), readout=tiny.CHOICES, model=each) for each in (loaded, None))
    xr.testing.assert_allclose(found.logits, expected.logits)
    assert state(loaded) == before
    loaded.get_input_embeddings().weight.data[7, 3] += 1e-3
    with pytest.raises(sb.StreambankError, match="other weights"):
        sb.sweep(data, sb.Replace(0), readout=tiny.CHOICES, model=loaded)


def test_a_peft_adapter(model, ds, extract, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(model), config)
    before, data = state(adapted), extract(tmp_path / "on", tiny.make_rows(2), model=adapted)
    assert state(adapted) == before and data.model_id[0] != ds.model_id[0]
    with adapted.disable_adapter():
        off = extract(tmp_path / "off", tiny.make_rows(2), model=adapted)
    assert off.model_id[0] != data.model_id[0]
    np.testing.assert_allclose(off.resid, ds.resid[:2], atol=1e-4)
    expected = adapted(torch.tensor([ref.ids_of(data, 1)]), output_hidden_states=True).hidden_states[2][0, -1]
    np.testing.assert_allclose(data.resid.sel(trial=1, layer=1, position="CC"), expected.detach(), atol=1e-4)


def test_vectors_save_load_and_steer_a_users_generate(model, ds, tmp_path):
    import gguf

    vectors = sb.steering_vectors(ds.sel(trial=[0, 1]), ds.sel(trial=[2, 3]), scale=0.5)
    sb.save_vectors(vectors, tmp_path / "v.safetensors")
    xr.testing.assert_identical(sb.load_vectors(tmp_path / "v.safetensors"), vectors)
    with pytest.raises(sb.StreambankError, match="one position"):
        sb.save_vectors(vectors, tmp_path / "v.gguf")
    vectors = vectors.sel(position="CC")
    sb.save_vectors(vectors, tmp_path / "v.gguf")
    saved = {tensor.name: tensor.data.tolist() for tensor in gguf.GGUFReader(tmp_path / "v.gguf").tensors}
    assert saved == {f"direction.{layer}": vectors.sel(layer=layer).values.tolist() for layer in (1, 2, 3)}
    loaded, ids = hf.AutoModelForCausalLM.from_pretrained(model), ref.ids_of(ds, 5)
    before = state(loaded)
    with sb.steering(loaded, vectors.sel(layer=1), strength=2):
        out = loaded.generate(torch.tensor([ids]), max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    expected = ref.run(model, out.sequences[0, :-1].tolist(), {1: ref.add(slice(None), 2 * vectors.sel(layer=1))})[0]
    np.testing.assert_allclose(out.logits[1][0], expected, atol=1e-3)
    assert state(loaded) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_token_dataset_has_each_token_once(ds, workers):
    chosen = ds.sel(trial=ds.label == 1)
    tokens = sb.TokenDataset(chosen, layer=-1, batch_size=300, skip=3, buffer_bytes=200_000)
    batches = list(torch.utils.data.DataLoader(tokens, batch_size=None, num_workers=workers))
    found, expected = torch.cat(batches).numpy(), sb.tokens(chosen, layers=[3]).values[:, 0, 3:].reshape(-1, 32)
    expected = expected[~np.isnan(expected[:, 0])]
    assert sorted(map(bytes, found)) == sorted(map(bytes, expected)) and not np.array_equal(found, expected)
    assert sum(len(batch) != 300 for batch in batches) <= max(workers, 1)
    assert not torch.equal(next(iter(tokens)), next(iter(tokens)))
