"""Generation, from clean or edited runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.workers.engine.runs import Capture
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import PreparedReadout, Rows
from streambank.workers.jobs.sampling import Sampling

if TYPE_CHECKING:
    from torch import Tensor

    from streambank.workers.jobs.batch import Batch
    from streambank.workers.jobs.reader import Entry, Reader


@dataclass(frozen=True)
class Ending:
    """When generation ends before its limit."""

    tokens: frozenset[int]
    texts: Sequence[str]
    pieces: Mapping[int, str]  # the text of each token that can be part of one of those

    def is_reached(self, generated: np.ndarray) -> bool:
        """Whether the last of these tokens is an end token, or completes a stop text."""
        last = int(generated[-1])
        if last in self.tokens or last not in self.pieces:
            return last in self.tokens
        # Each token holds a character at least. One that is no part of a stop text parts its neighbours.
        recent = generated[-max(map(len, self.texts)) :].tolist()
        text = "".join(self.pieces.get(token, "\0") for token in recent)
        return any(stop in text for stop in self.texts)


@dataclass(frozen=True)
class Decoding(PreparedReadout):
    """As a readout it chooses the first token, from the logits that the others read; `finish` does the rest."""

    max_new_tokens: int
    ending: Ending
    sampling: Sampling | None = None  # greedy, if None

    def measure(self, rows: Rows, step: int = 0) -> "Tensor":
        """(row, 2): the token, and the log-probability that the model itself gives it."""
        import torch

        token = rows.top()[0] if self.sampling is None else self.sampling.draw(rows, step)
        return torch.cat([token.float(), rows.log_probabilities(token)], 1)

    def reduce(self, trial: Trial, measured: np.ndarray) -> Mapping[str, np.ndarray]:
        tokens = np.full((len(measured), self.max_new_tokens), -1, np.int32)
        logprobs = np.full(tokens.shape, np.nan, np.float32)
        tokens[:, 0], logprobs[:, 0] = measured[:, 0].T
        return {"generated": tokens, "token_logprob": logprobs}

    def finish(self, reader: "Reader", batch: "Batch", entries: Sequence["Entry"]) -> None:
        """Fill in the later steps of these entries, whose runs are kept."""
        reader.flush()
        for part in batch.budget.generations([entry.run for entry in entries], self.max_new_tokens):
            self._generate(reader, batch, entries[part])

    def _generate(self, reader: "Reader", batch: "Batch", entries: Sequence["Entry"]) -> None:
        from streambank.workers.jobs.reader import require_finite

        tokens, logprobs = (
            [reader.found[entry.prefix + name][entry.at] for entry in entries]
            for name in ("generated", "token_logprob")
        )
        alive = {i: entry.run for i, entry in enumerate(entries)}
        with batch.engine.forgetting():
            for step in range(1, self.max_new_tokens):
                going = [i for i in alive if not self.ending.is_reached(tokens[i][:step])]
                if not (alive := {i: alive[i].continued([tokens[i][step - 1]]) for i in going}):
                    break
                last = [np.array([len(run.tokens) - 1]) for run in alive.values()]
                no_targets = [np.empty((1, 0), np.int64)] * len(alive)
                (output,) = batch.run(list(alive.values()), [Capture((), last, no_targets)], keep=True)
                chosen = self._choose(batch, output[0], [entries[i].trial for i in alive], step)
                require_finite(chosen, reader.runner)
                for i, (token, logprob) in zip(alive, chosen):
                    tokens[i][step], logprobs[i][step] = token, logprob

    def _choose(self, batch: "Batch", output: "Tensor", trials: Sequence[Trial], step: int) -> np.ndarray:
        found, size = [], batch.budget.logit_rows
        for start in range(0, len(trials), size):
            part = output[start : start + size]
            logits = batch.engine.unembed(part, part.new_empty((len(part), 0)).long())
            found.append(self.measure(Rows(logits, trials[start : start + size]), step).cpu().numpy())
        return np.concatenate(found)
