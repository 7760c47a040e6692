"""A readout as a worker sees it: what it needs of a run, and how it reduces that."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from streambank.workers.jobs.cells import PerTrial, Trial
from streambank.workers.model.sites import Site

if TYPE_CHECKING:
    from torch import Tensor

LEAST_EXPONENT = -60  # exp is slow where it underflows, and such terms are far below float32's resolution


class Read(NamedTuple):
    """Tokens at which a readout looks at the model's output, or at its `site`."""

    tokens: np.ndarray
    targets: np.ndarray | None = None  # (token, target): the ids whose logits it wants
    continuation: tuple[int, ...] = ()  # fed after the prompt, for `tokens` that lie beyond it


def last_token(trial: Trial, targets: np.ndarray | None = None) -> Read:
    return Read(np.array([len(trial.tokens) - 1]), None if targets is None else targets[None])


class Rows:
    """Some of what was read, on the device, in float32: logits (row, vocabulary), or a site's (row, width)."""

    targets: "Tensor"  # (row, target): the current readout's own
    clean: Callable[[], "Tensor"]  # the clean pass's logits for the same rows, if the readout `compares`

    def __init__(self, values: "Tensor", trials: Sequence[Trial]) -> None:
        self.values, self.trials = values, trials
        self._top: tuple[Tensor, Tensor] | None = None

    def top(self) -> tuple["Tensor", "Tensor"]:
        """Each row's likeliest token, and the log of its sum of exponentials, both (row, 1)."""
        if self._top is None:
            best, token = self.values.max(1, keepdim=True)
            self._top = token, best + (self.values - best).clamp_(min=LEAST_EXPONENT).exp_().sum(1, keepdim=True).log()
        return self._top

    def log_probabilities(self, ids: "Tensor") -> "Tensor":
        return self.values.gather(1, ids) - self.top()[1]


class PreparedReadout(PerTrial):
    site: Site | None = None  # where it reads; None for the logits
    compares: ClassVar[bool] = False  # it needs `rows.clean`

    def reads(self, trial: Trial) -> Sequence[Read]:
        """What it needs of each of a trial's runs. With none, the trial's variables stay missing."""
        return [last_token(trial)]

    def measure(self, rows: Rows) -> "Tensor":
        """A few numbers for each row, as (row, number), so that little leaves the device."""
        raise NotImplementedError

    def reduce(self, trial: Trial, measured: np.ndarray) -> Mapping[str, np.ndarray]:
        """Its variables, by run, from (run, row, number). The rows are those of `reads`, in order."""
        raise NotImplementedError


class TopToken(PreparedReadout):
    """Every pass has it, so it also tells which passes were run."""

    def measure(self, rows: Rows) -> "Tensor":
        return rows.top()[0].float()  # exact: vocabularies are far below 2 ** 24

    def reduce(self, trial: Trial, measured: np.ndarray) -> Mapping[str, np.ndarray]:
        return {"top_token": measured[:, 0, 0].astype(np.int32)}
