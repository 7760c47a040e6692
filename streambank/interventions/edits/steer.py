"""Adding vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, Unpack

import numpy as np

from streambank.errors import StreambankError
from streambank.interventions.edits.base import About, Intervention, add
from streambank.interventions.grid import Asked, Grid, as_list
from streambank.interventions.registry import Study, VectorKeys
from streambank.interventions.scope import Scope
from streambank.interventions.vectors import Repeated, Vectors, VectorsLike
from streambank.workers.engine.runs import Edit, Op
from streambank.workers.jobs.cells import Cell


@dataclass(eq=False)
class Steer(Intervention):
    """Add `strength` times the vector. Each strength is a cell, and so is each entry of a `vector` dimension.

    `during_generation` also adds it at each generated token.
    """

    vectors: VectorsLike
    strength: float | Sequence[float] = 1.0
    during_generation: bool = False

    @classmethod
    def from_study(  # type: ignore[override]
        cls,
        study: Study,
        strength: float | list[float] = 1.0,
        during_generation: bool = False,
        **vectors: Unpack[VectorKeys],
    ) -> Self:
        return cls(study.vectors(vectors), strength, during_generation)

    def grid(self, scope: Scope, asked: Asked) -> Grid:
        return super().grid(scope, asked._replace(during_generation=asked.during_generation or self.during_generation))

    def prepare(self, scope: Scope, grid: Grid) -> About:
        self.strengths = [float(each) for each in as_list(self.strength)]
        if (
            not self.strengths
            or not np.isfinite(self.strengths).all()
            or len(set(self.strengths)) < len(self.strengths)
        ):
            raise StreambankError(f"strength is {self.strength!r}. Give a number, or a list of distinct numbers.")
        vectors = Vectors(self.vectors, grid.shape)
        scope.admit(vectors.model_ids, "The vectors")
        self.table, self.vectors, self.strength = vectors.table(grid, np.asarray), None, 1.0
        axis, controls = vectors.axis()
        return About(
            {"vectors": vectors.fingerprint, "strength": self.strengths, "during_generation": self.during_generation},
            axes={"strength": np.array(self.strengths), **axis},
            coords=controls,
            overlap=vectors.overlap(scope.trials),
        )

    def edits(self, cell: Cell) -> list[Edit]:
        strength, vector = self.strengths[cell.variant[0]], cell.variant[1] if cell.variant[1:] else 0
        return [
            cell.edit(site, Op(add, Repeated(self.table.at(site, cell, piece), vector, strength)), piece)
            for site in cell.sites
            for piece in cell.pieces
        ]
