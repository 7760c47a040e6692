"""Phase 0: the model's answers, their log-probabilities, and the confidence that it states with them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from streambank.confidence.context import Context
from streambank.confidence.formats import Format, continued
from streambank.confidence.grading import hedges
from streambank.confidence.questions import Questions

RATING_TOKENS = 8  # enough for the longest class, or to tell "0" from "0.95"
BASELINES: dict[str, Callable[[np.ndarray], float]] = {  # summaries of the answer's tokens' log-probabilities
    "logprob": np.mean,
    "logprob_least": np.min,
    "logprob_greatest": np.max,
    "logprob_variance": np.var,
    "logprob_first": lambda values: values[0],
    "logprob_last": lambda values: values[-1],
}


@dataclass(frozen=True)
class Answers:
    every: pd.DataFrame  # a row for each question asked
    plain: pd.DataFrame  # those that are neither empty nor hedged; `phase0` is NaN where no rating was stated

    @property
    def counts(self) -> dict[str, int]:
        return {
            "questions asked": len(self.every),
            "empty answers, left out": int((self.every.answer == "").sum()),
            "hedged answers, left out": int(self.every.hedged.sum()),
            "answers cut at the token limit, kept": int(self.plain.cut_short.sum()),
            "answers without a grade": int(self.plain.correct.isna().sum()),
        }


@dataclass
class Answering:
    """Puts one set of questions to the model. Formats with the same `answer_prompt` share their answers."""

    context: Context
    questions: Questions
    asked: pd.DataFrame
    prefix: str = ""  # of the stores' names
    _by_prompt: dict[str, pd.DataFrame] = field(default_factory=dict)

    def answers(self, form: Format) -> Answers:
        name, key = f"{self.prefix}{form.name}", repr(form.answer_prompt)
        if key not in self._by_prompt:
            self._by_prompt[key] = self._answer(f"{name}-answers", form)
        every = self._by_prompt[key]
        plain = every[(every.answer != "") & ~every.hedged].reset_index(drop=True).assign(phase0=np.nan)
        if form.stated_prompt is not None and len(plain):
            prompt = continued(form.answer_prompt, form.stated_prompt)
            said = self.context.generate(f"{name}-stated", plain[["question", "answer"]], prompt, RATING_TOKENS)
            plain["phase0"] = [form.rating(text) for text in said.completion.values]
        return Answers(every, plain)

    def _answer(self, name: str, form: Format) -> pd.DataFrame:
        context = self.context
        found = context.generate(name, self.asked, form.answer_prompt, context.settings.answer_tokens)
        # Some tokenizers fuse a final full stop with the newline after it, which would leave the trial without PANL.
        trimmed = [text.rstrip().rstrip(". ") for text in found.completion.values]
        texts = [text.strip() for text in trimmed]
        dropped = context.count_tokens(list(found.completion.values)) - context.count_tokens(trimmed)
        table = self.asked.assign(
            answer=texts,
            correct=[self.questions.grade(row, text) for row, text in zip(self.asked.row, texts)],
            cut_short=~found.stopped.values,
            hedged=list(map(hedges, texts)),
            **_baselines(found, found.n_generated.values - dropped.clip(0)),
        )
        context.out.table(f"tables/{name}.csv", table)
        return table


def _baselines(found: xr.Dataset, lengths: np.ndarray) -> dict[str, list[float]]:
    own = [row[: max(1, length)].astype(float) for row, length in zip(found.token_logprob.values, lengths)]
    return {name: [float(summary(values)) for values in own] for name, summary in BASELINES.items()}
