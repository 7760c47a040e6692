"""Holding activations at the values that they have without any edit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streambank.interventions.edits.base import Intervention, put
from streambank.workers.engine.runs import Borrowed, Edit, Op, Reached
from streambank.workers.jobs.cells import Cell, Trial


@dataclass(eq=False)
class Freeze(Intervention):
    """Keep the values of the run that has no edits at all, so that earlier edits don't pass through here."""

    follows_unedited = edits_patterns = True

    def sources(self, trial: Trial) -> Sequence[np.ndarray]:
        return [trial.tokens]

    def edits(self, cell: Cell) -> list[Edit]:
        def unedited(reached: Reached) -> Borrowed:
            return Borrowed(reached.run.unedited or cell.unedited[cell.trial.tokens.tobytes()], reached.tokens)

        return [cell.edit(site, Op(put, unedited)) for site in cell.sites]
