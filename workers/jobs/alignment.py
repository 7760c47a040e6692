"""The job of `sb.fit_subspace`: one subspace, fitted by Adam on batches of pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.errors import StreambankError
from streambank.workers.jobs.cells import Placed, Trial

if TYPE_CHECKING:
    from torch import Tensor

    from streambank.workers.engine.runner import Runner


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    learning_rate: float  # about the angle, in radians, by which the first step turns each direction
    seed: int

    def batches(self, count: int) -> Iterator[np.ndarray]:
        """The pairs of each step. Every pair is used once before any is used again."""
        random, waiting = np.random.default_rng(self.seed), np.empty(0, np.int64)
        for _ in range(self.steps):
            if len(waiting) < self.batch:
                waiting = np.concatenate([waiting, random.permutation(count)])
            yield waiting[: self.batch]
            waiting = waiting[self.batch :]


@dataclass(frozen=True)
class AlignmentJob:
    """Minimises the mean of KL(target || the choices' softmax after a swap within the subspace)."""

    trials: Sequence[Trial]
    swap: Placed  # of the whole site, in one cell
    choices: np.ndarray  # (trial, choice): token ids
    targets: np.ndarray  # (trial, choice): probabilities
    start: np.ndarray  # (direction, width)
    schedule: Schedule

    def __call__(self, runner: "Runner") -> tuple[np.ndarray, np.ndarray]:
        """The orthonormal basis, and each step's loss."""
        import torch

        from streambank.workers.jobs.swap_loss import SwapLoss

        with torch.inference_mode(False), torch.no_grad():
            loss = SwapLoss(runner, self.trials, self.swap, self.choices, self.targets, self.schedule.batch)
            basis = _orthonormal(torch.tensor(self.start, dtype=torch.float32))
            optimiser, losses, has_moved = torch.optim.Adam([basis]), [], False
            rate = self.schedule.learning_rate / basis.shape[1] ** 0.5  # Adam moves each coordinate by about this
            for step, rows in enumerate(self.schedule.batches(len(self.trials))):
                value, gradient = loss.with_gradient(basis, rows)
                losses.append(value)
                has_moved |= bool(gradient.any())
                if not has_moved and (step + 1) * self.schedule.batch >= len(self.trials):
                    break
                basis.grad = gradient - gradient @ basis.T @ basis  # a turn within the subspace changes nothing
                optimiser.param_groups[0]["lr"] = rate * (1 - step / self.schedule.steps)
                optimiser.step()
                basis.copy_(_orthonormal(basis))
        if not has_moved:
            raise StreambankError(
                "No swap at this layer and position moves the readout: the donors have the same values there, or no "
                "later block carries them to the last token. Use another layer or position."
            )
        return basis.numpy(), np.array(losses)


def _orthonormal(vectors: "Tensor") -> "Tensor":
    """The nearest orthonormal rows. Unlike QR's they never flip, which Adam's momentum would not follow."""
    import torch

    left, _, right = torch.linalg.svd(vectors, full_matrices=False)
    return left @ right
