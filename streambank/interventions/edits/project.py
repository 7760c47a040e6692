"""Removing a direction or a subspace."""

from dataclasses import dataclass
from typing import Self, Unpack

from streambank.interventions.edits.base import About, Intervention
from streambank.interventions.grid import Grid
from streambank.interventions.registry import Study, VectorKeys
from streambank.interventions.scope import Scope
from streambank.interventions.vectors import Vectors, VectorsLike
from streambank.workers.engine.runs import Edit, Op
from streambank.workers.jobs.cells import Cell


@dataclass(eq=False)
class Project(Intervention):
    """Remove the stream's component along a vector; or, with a `vector` dimension, in the subspace that they span."""

    vectors: VectorsLike

    @classmethod
    def from_study(cls, study: Study, **vectors: Unpack[VectorKeys]) -> Self:  # type: ignore[override]
        return cls(study.vectors(vectors))

    def prepare(self, scope: Scope, grid: Grid) -> About:
        vectors = Vectors(self.vectors, grid.shape)
        scope.admit(vectors.model_ids, "The vectors")
        self.subspaces, self.vectors = vectors.subspaces(grid), None
        axis, controls = vectors.axis() if vectors.has_controls else ({}, {})
        return About({"vectors": vectors.fingerprint}, axis, controls, overlap=vectors.overlap(scope.trials))

    @property
    def is_elementwise(self) -> bool:
        return False

    def edits(self, cell: Cell) -> list[Edit]:
        (which,) = cell.variant or (0,)
        return [
            cell.edit(site, Op(self.subspaces.at(site, cell, piece)[which].within(cell, site).remove), piece)
            for site in cell.sites
            for piece in cell.pieces
        ]
