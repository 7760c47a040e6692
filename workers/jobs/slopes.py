"""The gradients of readouts: by autograd up to what they measure, and by differences through their own arithmetic."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.gradients import GradientPass
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import PreparedReadout, TopToken
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Site

STEP = 1e-6  # by which a readout's own arithmetic, in float64, is differenced
NOT_ESTIMATED = ("choice_prob",)  # it would cost a backward pass, and a probability is far from linear


class Measured(NamedTuple):
    """What a readout measured in a pass."""

    readout: PreparedReadout
    values: Tensor  # in the graph
    rows: Sequence[np.ndarray]  # each trial's own


class Output(NamedTuple):
    """One number of a readout, for all the trials of a pass."""

    name: str
    place: tuple[int, ...]  # in its variable, such as a choice
    measured: Tensor  # what the readout measured, in the graph
    weights: np.ndarray  # of that shape: the number's derivatives


def outputs_of(measured: Sequence[Measured], trials: Sequence[Trial]) -> list[Output]:
    return [output for each in measured if not isinstance(each.readout, TopToken) for output in _numbers(each, trials)]


def _numbers(found_by: Measured, trials: Sequence[Trial]) -> list[Output]:
    """A readout's numbers, with the slopes of its own arithmetic."""
    readout, measured, rows = found_by
    values = measured.detach().cpu().numpy().astype(float)
    weights: dict[tuple[str, tuple[int, ...]], np.ndarray] = defaultdict(lambda: np.zeros(values.shape, np.float32))
    for trial, own in zip(trials, rows):
        if not len(own):
            continue
        size = values[own].size
        moved = values[own] + STEP * np.eye(size + 1, size, -1).reshape(-1, *values[own].shape)
        for name, found in readout.reduce(trial, moved).items():
            for index in () if name in NOT_ESTIMATED else np.ndindex(found.shape[1:]):
                slopes = (found[1:, *index] - found[0, *index]) / STEP
                np.add.at(weights[name, index], own, slopes.reshape(values[own].shape))
    return [Output(name, index, measured, each) for (name, index), each in weights.items()]


def gradients_of(model: GradientPass, outputs: Sequence[Output], sites: Sequence[Site]) -> dict[Site, Tensor]:
    """By site, (output, row, width). Each output takes one backward pass, which serves all trials."""
    inputs = [model.inputs[site] for site in sites]
    found = [
        torch.autograd.grad(
            each.measured, inputs, upload(each.weights, each.measured.device), retain_graph=True, materialize_grads=True
        )
        for each in outputs
    ]
    return {site: torch.stack(own) for site, own in zip(sites, zip(*found))}
