"""Drawing the next token, with random numbers that depend only on the seed, the trial and the step."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.workers.jobs.readouts import Rows

if TYPE_CHECKING:
    from torch import Tensor

FIRST_NUCLEUS = 256  # tokens sorted at first; most nuclei are smaller, and sorting a whole vocabulary is slow
NUCLEUS_GROWTH = 16  # so that the third try takes any vocabulary nearly whole


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int

    def draw(self, rows: Rows, step: int) -> "Tensor":
        """(row, 1) tokens, by the Gumbel-max trick: among blocks of the vocabulary, then inside the winning block.

        That is an exact draw from two square roots of the vocabulary in random numbers, which the host can make for
        any device. Unlike a draw along the cumulative sum, it changes only when the likely tokens' odds do.
        """
        import torch

        from streambank.workers.model.devices import upload

        scores = self._within_nucleus(rows.values / self.temperature)
        side = math.isqrt(scores.shape[1] - 1) + 1
        padded = torch.nn.functional.pad(scores, (0, side * side - scores.shape[1]), value=-math.inf)
        blocks = padded.view(-1, side, side)
        draws = [np.random.default_rng([self.seed, *trial.key, step]).gumbel(size=(2, side)) for trial in rows.trials]
        noise = upload(np.array(draws, np.float32), scores.device)
        block = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
        inside = (blocks[torch.arange(len(block), device=scores.device), block] + noise[:, 1]).argmax(1)
        return (block * side + inside)[:, None]

    def _within_nucleus(self, scores: "Tensor") -> "Tensor":
        """Leave only the likeliest tokens that together reach `top_p`."""
        if self.top_p >= 1:
            return scores
        total, count = scores.logsumexp(1, keepdim=True), FIRST_NUCLEUS
        while True:
            best = scores.topk(min(count, scores.shape[1])).values
            reached = (best - total).exp().cumsum(1)
            if count >= scores.shape[1] or bool((reached[:, -1] >= self.top_p).all()):
                break
            count *= NUCLEUS_GROWTH
        last = (reached < self.top_p).sum(1, keepdim=True).clamp(max=best.shape[1] - 1)
        return scores.masked_fill(scores < best.gather(1, last), -math.inf)
