"""How well the model predicts a span of the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.errors import StreambankError
from streambank.interventions.readouts.base import Measure
from streambank.interventions.scope import Scope
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import Read, Rows

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Loss(Measure):
    """The mean negative log-probability of a span's tokens, in nats. Nothing predicts a prompt's first token."""

    span: str = "tokens"

    per_trial = ("ranges",)

    def prepare(self, scope: Scope) -> None:
        start, stop = scope.layout.spans_first().locate(self.span)
        self.ranges = np.maximum(start, 1), stop
        if not (stop > 1).any():
            raise StreambankError(f"{self.span!r} is the prompt's first token, which has no loss. Try bos=True.")

    def reads(self, trial: Trial) -> Sequence[Read]:
        tokens = np.arange(*(each[trial.number] for each in self.ranges))
        return [Read(tokens - 1, trial.tokens[tokens, None])] if len(tokens) else []

    def measure(self, rows: Rows) -> "Tensor":
        return -rows.log_probabilities(rows.targets)
