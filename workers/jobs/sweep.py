"""The job of sweeps and generation: a clean pass for each batch of trials, then every cell on top of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.jobs.decoding import Decoding
from streambank.workers.jobs.readouts import PreparedReadout

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Runner


@dataclass(frozen=True)
class SweepJob:
    """Gives each readout's variables for each kind of pass. With nothing `swept`, there is only the clean one."""

    trials: Sequence[Trial]
    readouts: Sequence[PreparedReadout]
    decoding: Decoding | None
    fixed: Sequence[Placed]
    swept: Placed | None
    gradient_steps: int | None = None  # if the cells are to be estimated

    def __call__(self, runner: "Runner") -> dict[str, np.ndarray]:
        from streambank.workers.jobs.estimates import Estimates
        from streambank.workers.jobs.passes import Passes

        passes: Passes
        if self.gradient_steps is None:
            passes = Passes(runner, self.trials, self.readouts, self.decoding, self.fixed, self.swept)
        else:
            passes = Estimates(runner, self.trials, self.readouts, self.fixed, self.swept, self.gradient_steps)
        found = passes.run()
        return found if self.swept else {name.removeprefix("clean_"): values for name, values in found.items()}
