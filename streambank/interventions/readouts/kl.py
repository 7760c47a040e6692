"""How far an edit moves the next token's distribution."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from streambank.interventions.readouts.base import Measure
from streambank.workers.jobs.readouts import LEAST_EXPONENT, Rows

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class KL(Measure):
    """KL(clean || edited) of the next token, over the whole vocabulary, in nats."""

    compares = True

    def measure(self, rows: Rows) -> "Tensor":
        clean = rows.clean().log_softmax(1)
        gaps = (clean - rows.values.log_softmax(1)).nan_to_num_(nan=0)  # a token that neither can give
        return (clean.clamp_(min=LEAST_EXPONENT).exp_() * gaps).sum(1, keepdim=True).clamp_(min=0)
