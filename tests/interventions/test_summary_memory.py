"""A stored sweep's texts and summary are made a block at a time. Drawn tokens stand in for the model's."""

import numpy as np
import pytest
import tiny
import xarray as xr
from transformers import AutoTokenizer

import streambank as sb
from benchmarks.storage import drawn_tokens, generating_sweep_peak
from streambank.analysis import metrics
from streambank.store import datasets, tables
from streambank.workers.jobs.sweep import SweepJob


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (tables, datasets):
        monkeypatch.setattr(module, "DERIVED_VALUES", 2000)
    monkeypatch.setattr(metrics, "BLOCK_VALUES", (4000, 4000))


def test_ten_times_the_grid_takes_no_more_memory(model, small_blocks):
    trials = sb.tokenize(model, tiny.make_rows(250), template=tiny.TEMPLATE)
    generating_sweep_peak(trials.isel(trial=[0, 1]), 1, 1, 1)  # loads the model
    small, large = (generating_sweep_peak(trials, 4, strengths, 1) for strengths in (5, 50))
    assert large < 1.5 * small


def test_stored_texts_are_the_tokens_own(model, small_blocks, monkeypatch, tmp_path):
    monkeypatch.setattr(SweepJob, "__call__", drawn_tokens)
    trials = sb.tokenize(model, tiny.make_rows(50), template=tiny.TEMPLATE)
    found = sb.sweep(trials, sb.Steer(1, np.arange(25)), generate=2, out=tmp_path)
    tokens, words = found.generated.values.reshape(-1, 2), AutoTokenizer.from_pretrained(model)
    has_no_end = (tokens != words.eos_token_id).all(1)
    assert found.completion.values.ravel()[has_no_end].tolist() == words.batch_decode(tokens[has_no_end].tolist())
    again = sb.open(tmp_path)
    assert again.completion[41, 3, 0, 7].item() == found.completion.values[41, 3, 0, 7]
    xr.testing.assert_equal(again.number.isel(trial=[30, 2], strength=[9, 1]), found.number[[30, 2], :, :, [9, 1]])
    is_number = found.number.notnull()
    assert is_number.any() and (is_number >= found.completion.str.match("[0-9]+$")).all()
    np.testing.assert_allclose(found.mean_number, found.number.mean("trial"))
    np.testing.assert_allclose(found.unparsed_rate, 1 - is_number.mean("trial"))
    assert (xr.open_zarr(tmp_path).completion.values == found.completion.values).all() and not sb.verify(tmp_path)
    (tmp_path / "completion/c/1/0/0/0").unlink()
    with pytest.raises(sb.DamagedStoreError):
        sb.open(tmp_path).load()
