"""A forked child works, or says why it can't. It never hangs."""

import numpy as np
import pytest
import services
import tiny
import torch
from forks import in_child

import streambank as sb
from streambank.store.files import files_at


@pytest.fixture
def two_threads():
    """OpenMP hangs in a child only if the parent has used a team of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    yield
    torch.set_num_threads(before)


def test_every_job_works_in_a_child(extract, ds, tmp_path, two_threads):
    few = ds.isel(trial=slice(40), layer=[1], position=[0])

    def jobs(out):
        return [
            torch.ones(1 << 20).exp()[:1].numpy(),
            extract(out, tiny.make_rows(20)).resid.values,
            sb.probe(few, "size").score.values,
            sb.sweep(few, sb.Replace(0), readout=tiny.CHOICES).logits.values,
        ]

    expected = jobs(tmp_path / "parent")
    for found, values in zip(in_child(lambda: jobs(tmp_path / "child")), expected, strict=True):
        np.testing.assert_allclose(found, values, atol=1e-4)


def test_a_child_uses_the_bucket_that_its_parent_has_used():
    with services.s3():
        files = files_at("s3://bucket/fork")
        files.write("parent", [b"1"])
        assert in_child(lambda: files.write("child", [files.read("parent"), b"2"])) is True
        assert files.read("child") == b"12"
