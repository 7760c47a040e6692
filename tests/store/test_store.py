import os
import pickle
import random
import shutil
import threading
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr
import zarr
from stores import snapshot

import streambank as sb
from streambank.store import geometry
from streambank.store.datasets import dask_chunks, lazy, stored_arrays
from streambank.store.files import LocalFiles
from streambank.store.plan import Plan
from streambank.store.reader import StoredArray
from streambank.store.shards import ArraySpec
from streambank.store.store import Store


@pytest.fixture
def copy(store, tmp_path):
    return Path(shutil.copytree(store, tmp_path / "copy.zarr"))


@pytest.mark.parametrize("group", [None, "tokens"])
def test_plain_xarray_reads_the_same_without_warnings(store, group):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        xr.testing.assert_identical(xr.open_zarr(store, group=group).load(), sb.open(store, tokens=bool(group)).load())


def test_the_packed_group_and_the_padded_view(store, ds):
    packed, view = sb.open(store, tokens=True).load(), sb.tokens(ds.sel(trial=[190, 3]))
    assert ds.resid.chunks and view.chunks and view.dims == ("trial", "layer", "token", "hidden")
    assert view.sizes["token"] == int(ds.n_tokens.sel(trial=[190, 3]).max())
    for trial in (190, 3):
        own = packed.isel(packed=packed.packed_trial == trial)
        assert own.packed_token.values.tolist() == list(range(int(ds.n_tokens[trial])))
        np.testing.assert_array_equal(view.sel(trial=trial)[:, : own.sizes["packed"]], own.resid)
    assert packed.resid.isel(packed=packed.packed_trial == -1).isnull().all()
    np.testing.assert_array_equal(sb.tokens(xr.open_zarr(store).sel(trial=[190, 3])), view)
    np.testing.assert_array_equal(
        sb.tokens(ds.where(ds.trial == 3, drop=True).sel(layer=2))[0, 0], view[1, 2, : int(ds.n_tokens[3])]
    )


def test_tokens_of_trials_from_another_store_are_refused(ds, extract, models, tmp_path):
    other = extract(tmp_path, model=models("qwen2"))
    with pytest.raises(sb.StreambankError, match="not from"):
        sb.tokens(xr.concat([ds, other], "trial", join="outer"))


def test_random_indexing_equals_zarr(store):
    ours, plain, draw = stored_arrays(Store(store))["resid"], zarr.open_array(store / "resid"), np.random.default_rng(0)
    whole = plain[:]
    for _ in range(100):
        kinds = [
            [slice(None), slice(int(draw.integers(n)), None, 2), draw.integers(n, size=5), slice(0)]
            for n in whole.shape
        ]
        key = tuple(options[draw.choice(4, p=[0.3, 0.3, 0.37, 0.03])] for options in kinds)
        np.testing.assert_array_equal(ours[key], whole[np.ix_(*(np.arange(n)[k] for n, k in zip(whole.shape, key)))])


def read_everything(path):
    return [sb.open(path, tokens=tokens).load() for tokens in (False, True)]


@pytest.mark.parametrize("harm", ["flip", "flip the tail", "truncate", "empty", "delete", "grow"])
def test_damage_is_an_error_and_repair_redoes_only_that(copy, harm):
    expected, draw = read_everything(copy), random.Random(harm)
    for array in ("resid", "tokens/resid", "tokens/embed", "token_id", "question"):
        shard = draw.choice(sorted(file for file in (copy / array / "c").rglob("*") if file.is_file()))
        data = bytearray(shard.read_bytes())
        if harm.startswith("flip"):
            at = draw.randrange(len(data)) if harm == "flip" else -draw.randint(1, 40)
            data[at] ^= 1 << draw.randrange(8)
        shard.write_bytes({"truncate": data[:-7], "empty": b"", "grow": data + b"x"}.get(harm, data))
        if harm == "delete":
            shard.unlink()
        others = {file: file.stat().st_mtime_ns for file in copy.glob("**/c/**/*") if file.is_file() and file != shard}
        with pytest.raises(sb.DamagedStoreError, match="verify"):
            read_everything(copy)
        assert sb.verify(copy) == sb.verify(copy, repair=True) == [str(shard.relative_to(copy))]
        assert others == {file: file.stat().st_mtime_ns for file in others}
    assert not sb.verify(copy)
    for found, original in zip(read_everything(copy), expected):
        xr.testing.assert_allclose(found, original, atol=1e-4)


def test_a_sound_shard_in_the_wrong_place_is_an_error(copy, ds):
    shutil.copy(copy / "resid/c/0/0/0/0", copy / "resid/c/1/0/0/0")
    with pytest.raises(sb.DamagedStoreError):
        sb.open(copy).load()
    sb.verify(copy, repair=True)
    np.testing.assert_allclose(sb.open(copy).resid, ds.resid, atol=1e-4)


@pytest.mark.parametrize("name", ["_records/job-0.json", "_records/done-0.json", "resid/zarr.json"])
def test_damaged_records_are_found_and_repaired(copy, name):
    (copy / name).write_text((copy / name).read_text().replace("3", "4"))
    assert sb.verify(copy, repair=True) == [name]
    assert not sb.verify(copy)


def test_add_labels(copy, ds):
    shuffled = (ds.trial * 2).isel(trial=np.random.default_rng(0).permutation(200))
    found = sb.add_labels(copy, {"my note": ["=é"] * 200}, double=shuffled)
    assert found.double.values.tolist() == xr.open_zarr(copy).double.values.tolist() == list(range(0, 400, 2))
    assert xr.open_zarr(copy)["my note"].values[0] == "=é"
    for labels, message in [
        ({"label": [5] * 200}, "overwrite"),
        ({"x": [1]}, "200 trials"),
        ({"resid": [1] * 200}, "name"),
    ]:
        with pytest.raises(sb.StreambankError, match=message):
            sb.add_labels(copy, labels)
    assert sb.add_labels(copy, label=[5] * 200, overwrite=True).label.values[0] == 5
    assert not sb.verify(copy)


def test_rival_runs_of_a_job_leave_the_values_of_one(tmp_path):
    spec = ArraySpec(["trial"], [80], "float32", [4], [4])
    plan = Plan("sweep", {}, {}, {"a": spec, "b": spec}, [{}] * 20)
    store = Store.create(tmp_path, plan, xr.Dataset(coords={"trial": np.arange(80)}))

    def rival(value):
        for job in range(20):
            for _ in range(3):  # as the scheduler tries again after an I/O error
                try:
                    store.writer.commit_blocks(job, dict.fromkeys("ab", ((job,), np.full(4, value, np.float32))))
                    break
                except FileNotFoundError:
                    continue

    rivals = [threading.Thread(target=rival, args=[value]) for value in range(4)]
    [thread.start() for thread in rivals]
    [thread.join() for thread in rivals]
    store.finish()
    rival(9)
    found = sb.open(tmp_path).load()
    assert not sb.verify(tmp_path) and (found.a == found.b).all() and (found.a < 4).all()


def test_data_is_synced_before_its_record_appears(extract, tmp_path, monkeypatch):
    events, fsync, link = [], os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), events.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "link", lambda draft, target: (events.append(target), link(draft, target)))
    extract(tmp_path)
    store = Store(tmp_path)
    for job in store.committed():
        before = events[: events.index(tmp_path / f"_records/job-{job}.json")]
        for shard in (tmp_path / key for key in store.job_receipts(job)):
            assert shard.stat().st_ino in before[: before.index(shard)]
            assert shard.parent.stat().st_ino in before[before.index(shard) :]


@pytest.mark.parametrize("trials", [8000, 80_000])
def test_the_plan_at_the_scale_of_gemma_3_27b(trials, tmp_path):
    shape, lengths = geometry.Shape(62, 16, 5376, 62), np.random.default_rng(0).integers(260, 300, trials)
    tracemalloc.start()
    arrays, jobs = geometry.add_trials(geometry.empty_arrays(shape, lengths, lengths), shape, lengths, lengths)
    assert sum(len(list(spec.shard_indices())) for spec in arrays.values()) + len(jobs) < 1.1 * trials
    assert all(job["packed"] % arrays["tokens/embed"].shards[0] == 0 for job in jobs)
    assert geometry.packed_starts(jobs, lengths)[-1] < 1.05 * lengths.sum()
    for name, spec in arrays.items():
        assert 0.9 < 4 * np.prod(spec.chunks) / 2**20 <= 1 and 4 * np.prod(spec.shards) <= 2**30
        array = lazy(StoredArray(LocalFiles(tmp_path), name, spec, {}), dask_chunks(spec), name)
        assert array.npartitions < 70_000 and 4 * np.prod(array.chunksize) <= 2**29
        if name == "resid":
            assert len(pickle.dumps(array[:, 30, 7])) < 50_000
    assert tracemalloc.get_traced_memory()[1] < 100e6
    tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_estimate_of_a_stores_size_is_its_size_on_disk(dtype, tmp_path):
    """Half precision is stored as float32, and still takes about two bytes a value. Here no activation repeats."""
    model = tiny.save_model(tmp_path / "model", "llama", hidden_size=256, num_hidden_layers=2)
    options = {"rows": [f"{i} red" for i in range(100, 356)], "positions": ["tokens[-1]"], "all_tokens": False}
    estimate = sb.extract(model, **options, dtype=dtype, out=tmp_path / "acts", dry_run=True).estimated_bytes
    stored = sb.extract(model, **options, dtype=dtype, out=tmp_path / "acts")
    on_disk = sum(size for _, size in snapshot(tmp_path / "acts/resid/c").values())
    assert on_disk / stored.resid.size < (4 if dtype == "float32" else 2.4)
    assert on_disk <= estimate < 1.2 * on_disk  # it decides whether the disk has room


@pytest.mark.parametrize("name", ["store", "probe", "sweep"])
def test_format_1_opens_whole(name):
    path = Path(__file__).parents[1] / "format-1" / f"{name}.zarr"
    expected = np.load(path.parent / "values.npz")
    assert not sb.verify(path)
    for opened in (sb.open(path), xr.open_zarr(path)):
        for key in [key for key in expected if key.startswith(name)]:
            np.testing.assert_array_equal(opened[key.partition(".")[2]], expected[key])
    if name == "store":
        np.testing.assert_array_equal(sb.tokens(sb.open(path)), expected["tokens"])


def test_a_store_names_what_made_it(tmp_path):
    plan = Plan("sweep", {}, {}, {"a": ArraySpec(["trial"], [3], "float32", [1], [1])}, [{}] * 3)
    store = Store.create(tmp_path, plan, xr.Dataset(coords={"trial": np.arange(3)}))
    for job, maker in enumerate([("plain", "cpu"), ("packed", "NVIDIA A100/80GB"), ("packed", "cpu")]):
        store.writer.note_maker(*maker)
        store.writer.commit_blocks(job, {"a": ((job,), np.zeros(1, np.float32))})
    store.finish()
    for opened in (sb.open(tmp_path), xr.open_zarr(tmp_path)):
        assert (opened.engine, opened.device) == ("packed, plain", "NVIDIA A100/80GB, cpu")
    assert not sb.verify(tmp_path)
