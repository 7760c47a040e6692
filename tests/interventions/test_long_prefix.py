import os

import numpy as np
import pytest
import tiny
import torch

import streambank as sb
from streambank.workers.engine.runner import Runner


def test_prompts_with_a_long_shared_opening_give_what_each_gives_alone(model, monkeypatch):
    """Their runs share bundles, in which a later prompt's run may join the pass before an earlier one's."""
    template = "red green blue river " * 30 + tiny.TEMPLATE
    trials = sb.tokenize(model, tiny.make_rows(24), template=template)
    grid = {"layers": [0, 1, 3], "positions": ["answer-1", "PANL", "PANL+1", "CC"], "readout": tiny.CHOICES}
    # A row that is never written must show, whatever the memory happened to hold.
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda tensor, shape: tensor.new_full(shape, 50))
    together = sb.sweep(trials, sb.Replace(0), **grid).logits.values
    alone = [sb.sweep(trials.isel(trial=[row]), sb.Replace(0), **grid).logits.values[0] for row in range(24)]
    np.testing.assert_allclose(together, alone, atol=1e-4)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAMBANK_SEEDS", 1))))
def test_bundles_of_any_edit_equal_plain_passes(model, monkeypatch, seed):
    draw = np.random.default_rng(seed)
    template = "red green blue river " * draw.integers(10, 30) + tiny.TEMPLATE
    trials, donors = sb.tokenize(model, tiny.make_rows(8, seed), template=template), np.roll(range(8), 1)
    positions = {"positions": ["answer[-1]", "PANL+1", "CC"]}
    sweeps = [
        (sb.Replace(trials, donors), {"heads": {"a": [(2, 1)], "b": [(0, 0), (3, 3)]}, **positions}),
        (sb.PathPatch(trials, donors, {"values": [(2, 0), (2, 1)]}), {"heads": [1], "layers": [1, 0], **positions}),
        (sb.Knockout("later", "answer"), {"heads": [2], "layers": [3, 0], "generate": 2}),
        (sb.Restore("answer", noise=0.5), {"site": "mlp", "layers": [2, 0], "whole": True, **positions}),
    ]
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda tensor, shape: tensor.new_full(shape, 50))
    fast = [sb.sweep(trials, edit, readout=[" low river", " high"], **more).logits for edit, more in sweeps]
    monkeypatch.setattr(Runner, "_switch_length", lambda _: 0)
    for found, (edit, more) in zip(fast, sweeps):
        np.testing.assert_allclose(
            found, sb.sweep(trials, edit, readout=[" low river", " high"], **more).logits, atol=1e-4
        )
