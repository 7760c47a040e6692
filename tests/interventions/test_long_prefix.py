import numpy as np
import tiny
import torch

import streambank as sb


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
