"""Greedy generation, from clean or edited runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streambank.workers.engine.runs import Run, Write, common_prefix

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Engine, Runner
    from streambank.workers.model.modules import Scores


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_tokens: frozenset[int]

    def __call__(
        self, runner: "Runner", engine: "Engine", runs: Sequence[Run], first: "Scores", held: Sequence[Sequence[Write]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """(run, step) tokens and log-probabilities, padded with -1 and NaN. The runs are kept; `first` is theirs."""
        tokens = np.full((len(runs), self.max_new_tokens), -1, np.int32)
        logprobs = np.full(tokens.shape, np.nan, np.float32)
        alive, scores = dict(enumerate(runs)), first
        for step in range(self.max_new_tokens):
            tokens[list(alive), step], logprobs[list(alive), step] = scores.top_token, scores.top_logprob
            alive = {
                i: run.continued(token, held[i])
                for (i, run), token in zip(alive.items(), scores.top_token.tolist())
                if token not in self.stop_tokens
            }
            if not alive or step + 1 == self.max_new_tokens:
                break
            scores = runner.scores(engine, list(alive.values()), np.empty((len(alive), 0), np.int64), keep=True)
        return tokens, logprobs


@dataclass(frozen=True)
class GenerateJob:
    prompts: list[np.ndarray]
    choices: np.ndarray
    decoding: Decoding

    def __call__(self, runner: "Runner") -> dict[str, np.ndarray]:
        steps, shared = self.decoding.max_new_tokens, common_prefix(self.prompts)
        sizes = [len(prompt) - shared + steps for prompt in self.prompts]

        def work(part: slice) -> tuple[np.ndarray, ...]:
            prompts = self.prompts[part]
            engine = runner.engine(max(map(len, prompts)) + steps, sum(sizes[part]) + shared)
            runs, first = runner.prefill(engine, prompts, self.choices[part])
            return *self.decoding(runner, engine, runs, first, [()] * len(runs)), first.logits, first.choice_prob

        found = map(np.concatenate, zip(*runner.batches(sizes, runner.bank_tokens, work)))
        return dict(zip(["generated", "token_logprob", "logits", "choice_prob"], found))
