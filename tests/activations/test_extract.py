import shutil

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import xarray as xr
from safetensors.torch import load_file, save_file
from stores import assert_same_activations, snapshot, stop_after

import streambank as sb
from streambank.store.files import LocalFiles
from streambank.store.store import Store
from streambank.workers.engine import runner
from streambank.workers.engine.packed import PackedEngine


@pytest.mark.parametrize("all_tokens", [True, False])
@pytest.mark.parametrize("layers", [["embed", 0, -2], ["embed"], 1])
def test_subsets_and_a_long_shared_prefix(extract, model, tmp_path, layers, all_tokens):
    template, positions = (
        "Say how sure you are. " * 12 + tiny.TEMPLATE,
        {"shared": "tokens[5]", "first": "question[0]", "end": "PANL"},
    )
    data = extract(
        tmp_path, tiny.make_rows(70), template=template, positions=positions, layers=layers, all_tokens=all_tokens
    ).load()
    assert data.layer.values.tolist() == (["embed", 0, 2][: len(layers)] if isinstance(layers, list) else [1])
    for row in (0, 33, 69):
        resid = ref.run(model, ref.ids_of(data, row))[1]
        expected = np.stack([resid[layer] for layer in data.layer.values])
        assert ref.relative_error(data.resid.values[row], expected[:, data.token_index.values[row]]) < 1e-4
        if all_tokens:
            assert ref.relative_error(sb.tokens(data.sel(trial=row)).values[0], expected) < 1e-4
    assert (data.resid.sel(position="shared") == data.resid.sel(position="shared")[0]).all()


def test_bfloat16_is_stored_exactly(extract, model, tmp_path):
    data = extract(tmp_path, tiny.make_rows(5), dtype="bfloat16")
    assert not (data.resid.values.view(np.uint32) & 0xFFFF).any()
    assert (
        ref.relative_error(
            data.resid.values[0, 0], ref.run(model, ref.ids_of(data, 0))[1][0][data.token_index.values[0]]
        )
        < 0.03
    )


def test_a_second_call_does_only_what_is_missing(extract, ds, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        done = stop_after(patch, 1)
        extract(tmp_path)
    with pytest.raises(sb.StreambankError, match="unfinished"):
        sb.open(tmp_path)
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(tmp_path)
    partial = sb.open(tmp_path, partial=True)
    assert 0 < partial.sizes["trial"] < 200
    assert_same_activations(partial, ds.sel(trial=partial.trial))
    before, rest = snapshot(tmp_path), stop_after(monkeypatch, 99)
    assert_same_activations(extract(tmp_path), ds)
    assert sorted(done + rest) == list(range(len(Store(tmp_path).plan.jobs)))
    assert before.items() <= (finished := snapshot(tmp_path)).items()
    extract(tmp_path)
    assert snapshot(tmp_path) == finished


@pytest.mark.parametrize("cuts", [(5, 6, 200), (64, 130, 200)])
def test_append(extract, ds, tmp_path, cuts):
    rows, earlier = tiny.make_rows(200), None
    for start, stop in zip((0, *cuts), cuts):
        data = extract(tmp_path, [row | {f"from{start}": 1} for row in rows[start:stop]], append=True)
        if earlier:
            np.testing.assert_array_equal(data.resid[:start], earlier[1])
            np.testing.assert_array_equal(earlier[0].resid, earlier[1])
        earlier = data, data.resid.values
    assert_same_activations(data, ds)
    assert data.from0.notnull().sum() == cuts[0] and data.question.equals(data.question.copy(data=ds.question.values))
    xr.testing.assert_identical(xr.open_zarr(tmp_path).load(), data.load())
    assert extract(tmp_path, [row | {"from0": 1} for row in rows[: cuts[0]]], append=True).sizes["trial"] == 200
    expected = data.resid.values
    for shard in [*tmp_path.glob("resid/c/*/*/*/*"), *tmp_path.glob("tokens/embed/c/0/*")]:
        shard.unlink()
    assert sb.verify(tmp_path, repair=True) and not sb.verify(tmp_path)
    np.testing.assert_allclose(sb.open(tmp_path).resid, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "bfloat16"}, "dtype"),
        ({"layers": [0]}, "layers"),
        ({"positions": ["CC"]}, "positions"),
        ({"all_tokens": False}, "all_tokens"),
        ({"bos": False}, "bos"),
        ({"template": "A " + tiny.TEMPLATE}, "template"),
        ({"rows": tiny.make_rows(200, seed=1)}, "different rows"),
        ({"rows": [row | {"label": 7} for row in tiny.make_rows(200)]}, "different labels"),
        ({"model": "qwen2"}, "revision"),
    ],
)
def test_a_different_store_is_never_overwritten(extract, models, store, change, message):
    before = snapshot(store)
    with pytest.raises(sb.StreambankError, match=message):
        extract(store, **change | ({"model": models(change["model"])} if "model" in change else {}))
    assert snapshot(store) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"template": "{questoin}"}, "no column 'questoin'"),
        ({"template": "a { b"}, "stray"),
        ({"positions": ["PANEL"]}, "Unknown position"),
        ({"positions": ["CC+1"]}, "No trial has"),
        ({"positions": ["question"]}, r"question\[0\]"),
        ({"layers": [4]}, "no layer 4"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"workers": 0}, "workers"),
        ({"rows": [{"question": "7" * 600, "answer": "red"}]}, "context length"),
        ({"rows": [{"question": "red", "answer": None}]}, "no value"),
        ({"model": "/no/such/model"}, "not a folder"),
    ],
)
def test_bad_input_is_refused_before_weights_load(extract, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(runner, "runner_for", None)
    with pytest.raises(sb.StreambankError, match=message):
        extract(tmp_path / "out", **change)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_a_store_is_left_alone(extract, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(sb.StreambankError, match="not a"):
            extract(out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_estimate_and_a_full_disk(extract, ds, store, tmp_path, monkeypatch):
    planned = extract(tmp_path / "out", dry_run=True).attrs
    assert (planned["trials"], planned["tokens"]) == (200, int(ds.n_tokens.sum()))
    assert planned["estimated_bytes"] == pytest.approx(sum(size for _, size in snapshot(store).values()), rel=0.25)
    monkeypatch.setattr(LocalFiles, "free_bytes", lambda _: 1000)
    with pytest.raises(sb.StreambankError, match="1 kB free"):
        extract(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["no weights", "missing weights", "non-finite"])
def test_faulty_weights(extract, model, tmp_path, fault):
    path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    weights, name = load_file(path), "model.layers.2.mlp.up_proj.weight"
    path.unlink()
    if fault != "no weights":
        weights[name] = torch.full_like(weights[name], torch.inf)
        save_file({key: value for key, value in weights.items() if key != name or fault == "non-finite"}, path)
    with pytest.raises(sb.StreambankError, match=fault):
        extract(tmp_path / "out", model=path.parent)
    assert not (tmp_path / "out" / "zarr.json").exists()


@pytest.mark.parametrize("method", ["extract", "sweep"])
def test_batches_shrink_when_memory_runs_out(extract, ds, tmp_path, monkeypatch, method):
    def job():
        if method == "extract":
            return extract(tmp_path).resid.values
        return sb.sweep(ds.isel(trial=slice(20)), sb.Replace(0), readout=tiny.CHOICES).logits.values

    expected, real, room = ds.resid.values if method == "extract" else job(), PackedEngine.run, [150]

    def tight(self, runs, *args, **options):
        if sum(run.size for run in runs) > room[0]:
            raise torch.OutOfMemoryError
        return real(self, runs, *args, **options)

    monkeypatch.setattr(PackedEngine, "run", tight)
    np.testing.assert_allclose(job(), expected, atol=1e-4)
    room[0], tmp_path = 10, tmp_path.with_name(tmp_path.name + "-again")
    with pytest.raises(sb.StreambankError, match="Out of memory on one prompt"):
        job()
    sb.release()
