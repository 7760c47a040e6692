"""Adding Gaussian noise."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from streambank.errors import StreambankError
from streambank.interventions.edits.base import About, Intervention, add
from streambank.interventions.grid import Grid
from streambank.interventions.scope import Scope
from streambank.workers.engine.runs import Edit, Op, Reached
from streambank.workers.jobs.cells import Cell, Trial


@dataclass(eq=False)
class Noise(Intervention):
    """Add Gaussian noise with this standard deviation. A trial gets the same noise in every cell and every retry.

    Within a cell, each token and each layer has noise of its own; and so has each repeat of a prompt.
    """

    sd: float
    seed: int = 0

    def prepare(self, scope: Scope, grid: Grid) -> About:
        sd, seed = self.sd, self.seed
        if not isinstance(sd, Real) or not 0 <= float(sd) < math.inf or not isinstance(seed, Integral) or seed < 0:
            raise StreambankError(
                f"Noise has sd={sd!r} and seed={seed!r}. Give one number from 0 up, and a whole number from 0 up."
            )
        self.sd, self.seed = float(sd), int(seed)
        self.width: int = grid.width
        return About({"sd": self.sd, "seed": self.seed}, seed=self.seed)

    def op(self, trial: Trial, number: int, width: int) -> Op:
        """For the `number`th site of a cell."""

        def draw(reached: Reached) -> np.ndarray:
            streams = (np.random.default_rng([self.seed, *trial.key, number, place]) for place in reached.places)
            return self.sd * np.array([each.standard_normal(width, np.float32) for each in streams])

        return Op(add, draw)

    def edits(self, cell: Cell) -> list[Edit]:
        return [cell.edit(site, self.op(cell.trial, i, self.width)) for i, site in enumerate(cell.sites)]
