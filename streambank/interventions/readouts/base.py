"""What every measure is: a readout that gives one number for each pass.

A new one is a dataclass in a file of this folder. It gives `measure`, which runs on the worker, and `reads` if it
looks anywhere but at the next token's logits. As with an edit, `prepare` checks it and sets what those need.
"""

import copy
from collections.abc import Mapping

import numpy as np

from streambank.analysis.metrics import is_result_name
from streambank.errors import StreambankError
from streambank.inputs.labels import label_name
from streambank.interventions.registry import InStudyFiles
from streambank.interventions.scope import Scope
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import PreparedReadout


class Measure(PreparedReadout, InStudyFiles):
    name: str  # its key in `measure=`

    def prepare(self, scope: Scope) -> None:
        """Check itself, and set what `reads` and `measure` need. It is called on a copy."""

    def reduce(self, trial: Trial, measured: np.ndarray) -> Mapping[str, np.ndarray]:
        return {self.name: measured[..., 0].mean(1)}


def prepare_measures(measures: Mapping[str, Measure] | None, scope: Scope) -> list[Measure]:
    measures = measures or {}
    if not isinstance(measures, Mapping) or not all(isinstance(each, Measure) for each in measures.values()):
        raise StreambankError("`measure` maps names to measures, as in measure={'kl': sb.KL()}.")
    found = []
    for name, measure in measures.items():
        others = [each for each in measures if each != name]
        if not str(name).isidentifier() or label_name(name) != name or name == "vector" or is_result_name(name, others):
            raise StreambankError(f"A result can't use {name!r} as a measure's name. Choose another word.")
        found.append(own := copy.copy(measure))
        own.name = name
        own.prepare(scope)
    return found
