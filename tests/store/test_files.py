"""Servers and disks that differ from a plain one."""

import errno
import os

import fsspec
import numpy as np
import pytest
import services
import tiny

import streambank as sb
from streambank.store.files import files_at
from streambank.studies.outputs import Outputs


@pytest.fixture(scope="module")
def server():
    with services.s3() as app:
        yield app


@pytest.fixture
def calls(extract, ds):
    """Each kind of store, made at a path."""
    few = ds.isel(trial=slice(40), layer=[1], position=[0])
    return [lambda out: extract(out, tiny.make_rows(5)).resid, lambda out: sb.probe(few, "size", out=out).score]


def test_a_folder_from_the_console_is_empty_and_conflicts_pass(server, calls, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "conflicts", set())
    monkeypatch.setattr("streambank.store.files.CONFLICT_PAUSES", [0])
    for i, call in enumerate(calls):
        fsspec.filesystem("s3").call_s3("put_object", Bucket="bucket", Key=f"made{i}/", Body=b"")
        np.testing.assert_allclose(call(f"s3://bucket/made{i}/"), call(tmp_path / str(i)), atol=1e-5)
        assert not sb.verify(f"s3://bucket/made{i}")
    Outputs("s3://bucket/made").write("table.csv", b"1")
    assert {"/bucket/made0/_records/plan-0.json", "/bucket/made/table.csv"} <= server.conflicts


@pytest.mark.parametrize("conditions", ["ignored", "rejected"])
def test_a_server_without_conditional_puts_is_refused_before_any_work(server, calls, monkeypatch, conditions):
    monkeypatch.setattr(server, "conditions", conditions)
    for call in calls:
        with pytest.raises(sb.StreambankError, match="conditional puts"):
            call(f"s3://bucket/{conditions}")
    assert not files_at(f"s3://bucket/{conditions}").sizes()


def test_a_disk_without_hard_links(extract, calls, ds, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    expected = calls[1](None)
    monkeypatch.setattr(os, "link", refuse)
    np.testing.assert_allclose(calls[1](tmp_path / "probe"), expected)
    calls[0](tmp_path / "acts")
    np.testing.assert_allclose(
        extract(tmp_path / "acts", tiny.make_rows(9), append=True).resid, ds.resid[:9], atol=1e-4
    )
    assert not sb.verify(tmp_path / "acts")
    files = files_at(tmp_path)
    assert files.write("a", [b"1"]) and not files.write("a", [b"2"]) and files.read("a") == b"1"
