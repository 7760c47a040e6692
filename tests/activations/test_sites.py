"""The sites inside a block: stored as plain hooks see them, and analysed as the residual stream is."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import tiny
import torch
import xarray as xr
from commands import invoke
from stores import stop_after

import streambank as sb

SITES = ["resid", "attn", "mlp", "heads", "neurons", "pattern"]
ROWS = tiny.make_rows(72)
# By architecture: the modules whose input is `heads` and `neurons`, and whose output is `attn` and `mlp`.
LLAMA = ("self_attn.o_proj", "mlp.down_proj", "self_attn", "mlp")
GEMMA = (*LLAMA[:2], "post_attention_layernorm", "post_feedforward_layernorm")
MODULES = {
    "gpt2": ("attn.c_proj", "mlp.c_proj", "attn", "mlp"),
    "gpt-neox": ("attention.dense", "mlp.dense_4h_to_h", "attention", "mlp"),
    "llama": LLAMA,
    "longrope": LLAMA,
    "gemma2": GEMMA,
    "gemma3-multimodal": GEMMA,
}


def hooked(name, path, ids, edits=None):
    """Each site as (layer, token, ...)."""
    found, hooks = {site: [] for site in SITES}, []

    def first(output):
        return (output[0] if isinstance(output, tuple) else output)[0].numpy().copy()

    for block in reference.blocks(reference.load(path)):
        heads, neurons, attn, mlp = map(block.get_submodule, MODULES[name])
        attention = block.get_submodule(MODULES[name][0].split(".")[0])
        hooks += [
            heads.register_forward_hook(lambda _, args, __: found["heads"].append(first(args).reshape(-1, 4, 8))),
            neurons.register_forward_hook(lambda _, args, __: found["neurons"].append(first(args))),
            attn.register_forward_hook(lambda _, __, out: found["attn"].append(first(out))),
            mlp.register_forward_hook(lambda _, __, out: found["mlp"].append(first(out))),
            attention.register_forward_hook(lambda _, __, out: found["pattern"].append(first(out[1]).swapaxes(0, 1))),
        ]
    resid = reference.run(path, ids, edits)[1]
    for hook in hooks:
        hook.remove()
    return {site: np.stack(values or [resid[layer] for layer in range(4)]) for site, values in found.items()}


def assert_as_hooked(ds, name, path, rows, edits=None):
    for row in rows:
        ids, index = reference.ids_of(ds, row), ds.token_index.values[row]
        present = index < len(ids)
        for site, values in hooked(name, path, ids, edits).items():
            if site in ds:
                stored, expected = ds[site][row].sel(layer=[0, 1, 2, 3]).values, values[:, index[present]]
                padding = [(0, 0)] * (expected.ndim - 1) + [(0, stored.shape[-1] - expected.shape[-1])]
                np.testing.assert_allclose(stored[:, present], np.pad(expected, padding), atol=2e-4, err_msg=site)
                assert np.isnan(stored[:, ~present]).all()


@pytest.fixture(scope="module")
def path(extract, tmp_path_factory):
    positions = ["tokens[1]", "question[9]", "CC"]  # one that all trials share, and one that some lack
    out = tmp_path_factory.mktemp("sites") / "acts"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streambank.store.geometry.CHUNK_BYTES", 4 * 32 * 32)  # shards of 32 trials
        extract(out, ROWS, sites=SITES, positions=positions, layers=["embed", 0, 1, 2, 3])
    return out


@pytest.fixture(scope="module")
def last(path):
    return sb.open(path).sel(position=["CC"]).load()


@pytest.mark.parametrize("name", MODULES)
def test_each_site_equals_plain_hooks(name, models, extract, tmp_path):
    ds = extract(tmp_path, ROWS[:3], model=models(name), sites=SITES, all_tokens=name == "llama").load()
    assert ds.heads.dims[3:] == ("head", "head_dim") and ds.pattern.dims[3:] == ("head", "token")
    assert_as_hooked(ds, name, models(name), range(3))
    xr.testing.assert_identical(xr.open_zarr(tmp_path).load(), ds)


def test_sites_are_stored_under_fixed_edits_and_without_resid(extract, model, tmp_path):
    vector = np.linspace(-1, 1, 32, dtype=np.float32)
    ds = extract(tmp_path, ROWS[:3], sites=["pattern", "mlp"], edits=[sb.Steer(vector).at(1, "tokens")])
    assert list(ds.data_vars) == ["mlp", "pattern"] and not (tmp_path / "tokens").exists()
    assert_as_hooked(ds, "llama", model, range(3), {1: lambda hidden: hidden.add_(torch.from_numpy(vector))})


def test_a_longer_append_widens_the_patterns(path, extract, model, tmp_path, monkeypatch):
    out, before = shutil.copytree(path, tmp_path / "acts"), sb.open(path).load()
    rows = [ROWS[0] | {"question": "red river " * 60}, *tiny.make_rows(30, seed=1)]
    options = {"sites": SITES, "positions": before.position.values.tolist(), "layers": ["embed", 0, 1, 2, 3]}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr("streambank.store.geometry.CHUNK_BYTES", 4 * 32 * 32)
        stop_after(patch, 1)
        extract(out, rows, append=True, **options)
    after = extract(out, rows, append=True, **options).load()
    assert after.sizes["token"] > 128 > 64 >= before.sizes["token"]
    for site in SITES:
        np.testing.assert_array_equal(after[site][:72, ..., : before[site].shape[-1]], before[site])
    assert after.pattern.sel(layer="embed").isnull().all()
    assert_as_hooked(after, "llama", model, [0, 1, 71, 72, 102])
    np.testing.assert_array_equal(xr.open_zarr(out).pattern, after.pattern)

    lost = ["heads/c/0/0/0/0/0", "pattern/c/0/0/0/0/2", "pattern/c/2/0/0/0/0"]
    for key in lost:
        (out / key).write_bytes(b"")
    assert sorted(sb.verify(out, repair=True)) == lost and not sb.verify(out)
    xr.testing.assert_allclose(sb.open(out), after, atol=1e-4)


def test_format_1_with_sites_opens_whole():
    """GPT-2's layer 9 for two prompts, and for a longer one that was appended."""
    path = Path(__file__).parents[1] / "format-1" / "sites.zarr"
    expected = np.load(path.with_suffix(".npz"))
    assert not sb.verify(path)
    for opened in (sb.open(path), xr.open_zarr(path)):
        np.testing.assert_allclose(opened.pattern.values.sum(-1), 1, atol=1e-5)
        for site in SITES:
            np.testing.assert_array_equal(opened[site][..., ::16], expected[site])


def test_attention_is_drawn_with_the_tokens_text(last):
    pattern = sb.attention(last.sel(trial=3, layer=1))
    assert "".join(pattern.token_text.values).startswith(f"<bos>Question: {ROWS[3]['question']}")
    ax = sb.plot(pattern).axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()][-2:] == ["Confidence", ":"]
    np.testing.assert_array_equal(ax.images[0].get_array(), last.pattern[3, 2, 0, :, : int(last.n_tokens[3])])


def test_the_estimate_counts_every_site(path, extract, tmp_path):
    estimate = extract(tmp_path / "a", ROWS, sites=SITES[1:], dry_run=True).estimated_bytes
    ds = sb.open(path)
    values = 4 * 5 * (72 * (3 * 32 + 48) + 4 * int(ds.n_tokens.sum()))
    assert estimate == pytest.approx(3.7 * values, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["head"]}, "Choose from"),
        ({"sites": []}, "Choose from"),
        ({"sites": "mlp", "all_tokens": True}, "Add that site"),
        ({"sites": "mlp", "layers": ["embed", 0]}, "'resid' alone"),
        ({"sites": "heads", "rows": [ROWS[0] | {"head": 1}]}, "needs the name 'head'"),
    ],
)
def test_bad_sites_are_refused(extract, tmp_path, options, message):
    with pytest.raises(sb.StreambankError, match=message):
        extract(tmp_path, **options)


def test_a_column_may_have_the_name_of_a_site_that_is_not_stored(extract, tmp_path):
    rows = [row | {"pattern": "AB"[row["label"]], "head": 1} for row in ROWS[:24]]
    extract(tmp_path, rows[:20], positions=["CC"], layers=[0])
    ds = extract(tmp_path, rows, positions=["CC"], layers=[0], append=True)
    assert sb.probe(ds, "pattern", penalties=1, groups=[]).n == 24


def test_means_and_vectors_keep_a_sites_dimensions(last, tmp_path):
    high, low = last.sel(trial=last.label == 1), last.sel(trial=last.label == 0)
    for site in SITES[1:]:
        gap = (high[site].mean("trial") - low[site].mean("trial")).drop_sel(layer="embed")
        found = sb.steering_vectors(high, low, site=site)
        assert found.dims == gap.dims and found.site == site
        np.testing.assert_allclose(found, gap, atol=1e-5)
    some = last.heads.sel(layer=2, head=[3, 1])
    means = sb.mean_activations(some)
    np.testing.assert_allclose(means, some.mean("trial"), atol=1e-5)
    sb.save_vectors(means, tmp_path / "v.safetensors")
    assert sb.load_vectors(tmp_path / "v.safetensors")["head"].values.tolist() == [3, 1]
    with pytest.raises(sb.StreambankError, match="only the residual stream"):
        sb.save_vectors(sb.mean_activations(last.mlp), tmp_path / "v.gguf")
    with pytest.raises(sb.StreambankError, match="different sites"):
        sb.steering_vectors(high.mlp, low.attn)


def test_each_head_gets_the_probe_of_its_own_values(last, tmp_path):
    data = last.sel(layer=[1, 2]).copy(deep=True)
    data.heads.values[:, 1, 0, 2, 0] += 5 * data["size"].values
    scores = sb.probe(data, "size", site="heads", shuffles=2, out=tmp_path / "scores")
    assert scores.score.dims == ("layer", "position", "head") and scores.site == "heads"
    assert scores.score.argmax(...)["head"] == 2 and scores.score.max() > 0.95
    alone = data.drop_vars(SITES).drop_dims("head").assign(resid=data.heads.isel(head=1, drop=True))
    expected = sb.probe(alone.rename(head_dim="hidden"), "size", keep_massive=True).score
    np.testing.assert_allclose(scores.score.sel(head=1), expected, atol=1e-6)

    train, test = data.isel(trial=slice(50)), data.isel(trial=slice(50, None))
    sb.fit_probe(train, "size", site="heads", layer=2, head=2).save(tmp_path / "probe")
    probe = sb.Probe.load(tmp_path / "probe")
    assert probe.score(test) > 0.95 and probe.direction.any("head_dim").values.tolist() == [0, 0, 1, 0]
    assert sb.fit_probe(train.heads, "size", layer=2).direction.sizes == {"head": 4, "head_dim": 8}
    for other in (test.resid, test.heads.sel(head=1)):
        with pytest.raises(sb.StreambankError, match="the site that it was fitted on"):
            probe.predict(other)


def test_sites_in_commands_and_study_files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(
        "\n".join(["text,y", *(f"{row['question']},{row['size']}" for row in ROWS[:20])])
    )
    assert not invoke("extract", "-m", model, "-d", "rows.csv", "-o", "a.zarr", "--sites", "heads,mlp", "--layers", "1")
    assert not invoke("probe", "a.zarr", "--target", "y", "--site", "heads", "--csv", "scores.csv")
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 5
    study = f"model: {model}\ndata: rows.csv\nout: out\ntemplate: '{{text}}'\n"
    study += "extract: {sites: [heads, mlp], layers: [1]}\nprobes: {y: {target: y, site: heads}}"
    (tmp_path / "study.yaml").write_text(study)
    assert not invoke("run", "study.yaml")
    assert sb.open("out/probe-y.zarr").score.sizes["head"] == 4
