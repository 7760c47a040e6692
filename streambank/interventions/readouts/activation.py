"""Reading the residual stream along a vector or a probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np

from streambank.analysis.probing.fitted import Probe
from streambank.errors import StreambankError
from streambank.interventions.readouts.base import Measure
from streambank.interventions.registry import Study, VectorKeys
from streambank.interventions.scope import Scope
from streambank.interventions.vectors import Vectors, VectorsLike
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import Read, Rows
from streambank.workers.model.sites import Part

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Activation(Measure):
    """The stream at one layer and position, after any edit there: its mean, if the position is a span.

    `along` a vector, it is the component in that direction. On a probe it is the probe's output, a value or log-odds,
    and the layer and position default to the probe's own. `of` names another site than the stream.
    """

    layer: int | str | None = None
    position: str | None = None
    along: VectorsLike = None
    of: str = "resid"

    per_trial = ("ranges",)

    @classmethod
    def from_study(  # type: ignore[override]
        cls,
        study: Study,
        layer: int | str,
        position: str,
        probe: str | None = None,
        of: str = "resid",
        **vectors: Unpack[VectorKeys],
    ) -> Self:
        if probe is not None and vectors:
            raise StreambankError("Give `activation` a probe or vectors, not both.")
        study.site = of
        along = study.vectors(vectors) if probe is None else study.probe(probe, layer, position)
        return cls(layer, position, along, of)

    def prepare(self, scope: Scope) -> None:
        probe = self.along if isinstance(self.along, Probe) else None
        layer = probe.layer if probe and self.layer is None else self.layer
        position = probe.position if probe and self.position is None else self.position
        if layer is None or position is None or self.along is None:
            raise StreambankError("Give Activation a layer, a position, and a vector or a probe to read it `along`.")
        self.site = scope.spec.site(layer, Part.named(self.of))
        if self.site.part == Part.PATTERN:
            raise StreambankError("Activation can't read attention weights. Extract them with sites=['pattern'].")
        vectors = Vectors(self.along, scope.spec.shape(self.site.part, [self.site.layer]))
        scope.admit(vectors.model_ids, "The vectors")
        self.ranges = scope.layout.locate(position)
        found = vectors.at(self.site, [position])
        if len(found) > 1 or not found.any():
            raise StreambankError(
                "Activation reads along one direction, and was given several, or one of no length. Select one vector, "
                "or use a probe of a number or of two classes."
            )
        self.weights = found.T if probe else found.T / np.linalg.norm(found)
        self.layer, self.position, self.along = layer, position, None
        self.intercept = float(probe.intercept[0]) if probe else 0.0

    def reads(self, trial: Trial) -> Sequence[Read]:
        return [Read(np.arange(*(each[trial.number] for each in self.ranges)))]

    def measure(self, rows: Rows) -> "Tensor":
        from streambank.workers.model.devices import upload

        return rows.values @ upload(self.weights, rows.values.device) + self.intercept
