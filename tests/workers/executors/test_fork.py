"""A forked child works, or says why it can't. It never hangs."""

import numpy as np
import pytest
import services
import tiny
import torch
from forks import in_child

import streambank as sb


@pytest.fixture
def two_threads():
    """OpenMP hangs in a child only if the parent has used a team of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    yield
    torch.set_num_threads(before)


def test_every_job_works_in_a_child(extract, ds, two_threads):
    few = ds.isel(trial=slice(40), layer=[1], position=[0])

    def jobs(out):
        return [
            torch.ones(1 << 20).exp()[:1].numpy(),
            extract(out, tiny.make_rows(20)).resid.values,
            sb.probe(few, "size").score.values,
            sb.sweep(few, sb.Replace(0), readout=tiny.CHOICES).logits.values,
        ]

    with services.s3():
        expected = jobs("s3://bucket/parent")
        for found, values in zip(in_child(lambda: jobs("s3://bucket/child")), expected, strict=True):
            np.testing.assert_allclose(found, values, atol=1e-4)
        np.testing.assert_array_equal(in_child(lambda: sb.open("s3://bucket/parent").resid.values), expected[1])
