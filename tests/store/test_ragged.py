"""Token ids that are mostly padding are loaded without it, and still act as the padded array."""

import copy
import pickle

import numpy as np
import pytest
import tiny
import xarray as xr

import streambank as sb
from benchmarks.storage import peak_bytes
from streambank.store import ragged
from streambank.store.ragged import Ragged

PADDED = np.array([[5, 0, 7, -1, -1], [-1, -1, -1, -1, -1], [1, -1, 3, 4, 9], [2, -1, -1, -1, -1]], np.int32)


def test_any_index_gives_what_numpy_gives():
    def keys(size):
        lists = [[3, 0, 0, -1], np.arange(size) % 2 == 0, np.array([[1], [2]]), np.arange(0)]
        return [0, -2, slice(None), slice(1, 3), slice(3, 1), slice(-2, 9), slice(None, None, -2), ..., None, *lists]

    pairs = [(rows, columns) for rows in keys(4) for columns in keys(5)]
    for key in [*keys(4), *pairs, *((*pair, last) for pair in pairs for last in (..., None, 0)), PADDED > 2, (), 4]:
        try:
            expected = PADDED[key]
        except IndexError:
            with pytest.raises(IndexError):
                Ragged.of(PADDED)[key]
        else:
            np.testing.assert_array_equal(np.asarray(Ragged.of(PADDED)[key]), expected, str(key), strict=True)


USES = {
    "values": lambda ds: ds.token_id.values,
    "one prompt": lambda ds: ds.token_id.sel(trial=3)[: int(ds.n_tokens[3])],
    "one token": lambda ds: ds.token_id[3, 2].item(),
    "a column": lambda ds: ds.token_id.isel(token=1),
    "by position": lambda ds: ds.token_id.isel(token=ds.token_index),
    "a selection": lambda ds: ds.sel(trial=ds.label == 1).token_id,
    "arithmetic": lambda ds: ds.token_id % 2 == 0,
    "a sum": lambda ds: (ds.token_id >= 0).sum("token") + ds.token_id.max("token") + ds.token_id.mean(),
    "where": lambda ds: ds.token_id.where(ds.token_id > 5),
    "isin": lambda ds: ds.token_id.isin([0, 300]),
    "transposed": lambda ds: ds.token_id.T.astype(float),
    "joined": lambda ds: xr.concat([ds, ds.isel(trial=[1], token=slice(9))], "trial", join="outer").token_id,
    "groups": lambda ds: ds.token_id.groupby("label").max(),
    "pandas": lambda ds: ds.token_id.to_pandas(),
    "copies": lambda ds: pickle.loads(pickle.dumps(copy.deepcopy(ds))).token_id,
    "chunked again": lambda ds: ds.chunk(trial=7).isel(trial=[190, 3, 8, 3]).compute().token_id,
    "a sweep": lambda ds: sb.sweep(ds.isel(trial=[9, 2]), sb.Replace(0), layers=[2], readout=tiny.CHOICES).logits,
    "span tokens": lambda ds: sb.span_tokens(ds.isel(trial=[9, 2]), "answer").span_token_id,
}


def test_a_dataset_acts_as_with_the_padded_array(store, monkeypatch, tmp_path):
    plain = sb.open(store).load()
    monkeypatch.setattr(ragged, "LEAST_PADDED", 0)
    monkeypatch.setattr(ragged, "LEAST_SAVING", 0)
    lazy, loaded = sb.open(store), sb.open(store).load()
    assert isinstance(plain.token_id.data, np.ndarray) and isinstance(loaded.token_id.data, Ragged)
    for name, use in USES.items():
        expected = np.asarray(use(plain))
        for dataset in (loaded,) if name == "one token" else (loaded, lazy):  # dask has no `item`
            np.testing.assert_array_equal(np.asarray(use(dataset)), expected, name, strict=True)
    for i, dataset in enumerate((loaded, lazy)):
        assert dataset.identical(plain) and "token_id" in repr(dataset) and "token_id" in dataset._repr_html_()
        dataset[["token_id"]].reset_coords()[["token_id"]].to_zarr(tmp_path / str(i), consolidated=False)
        np.testing.assert_array_equal(xr.open_zarr(tmp_path / str(i), consolidated=False).token_id, plain.token_id)


def test_one_long_prompt_does_not_fill_the_memory(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", max_position_embeddings=8192)
    rows = [f"red {i}" for i in range(3000)] + [" red" * 7999]
    stored = sb.extract(model, rows, layers=["embed"], positions=["tokens[0]"], all_tokens=False, out=tmp_path / "acts")
    padded = 4 * 3001 * 8000
    for trials in (stored, stored.isel(trial=np.random.default_rng(0).permutation(3001))):
        peak, loaded = peak_bytes(trials.compute)
        assert peak < padded / 5 and loaded.nbytes < padded / 50
        assert np.array_equal(
            loaded.token_id.sel(trial=[3000, 17]), xr.open_zarr(tmp_path / "acts").token_id[[3000, 17]]
        )
