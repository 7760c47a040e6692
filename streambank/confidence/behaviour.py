"""Phase 1: the model's confidence when its answer is fed back, and whether that confidence is usable."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

import streambank as sb
from streambank.confidence.answers import RATING_TOKENS, Answers
from streambank.confidence.context import Context
from streambank.confidence.formats import Format

LEAST_VALID, LEAST_SPREAD = 0.9, 0.05
FEWEST_ANSWERS = 8  # to fill a high and a low group, for building and for testing, with two trials each
FEWEST_CLASSES = 5  # with fewer, the class alone is too coarse to rank trials or to probe


@dataclass(frozen=True)
class Calibration:
    """How one column of confidences matches the grades."""

    confidence: pd.Series
    correct: pd.Series

    @cached_property
    def curve(self) -> xr.Dataset | None:
        return sb.calibration(self.confidence, self.correct) if sum(self.counts) else None

    @property
    def counts(self) -> tuple[int, int]:
        """Of right and of wrong answers that have a confidence."""
        grades = self.correct[self.confidence.notna()]
        return int((grades == 1).sum()), int((grades == 0).sum())

    @property
    def ece(self) -> float:
        return np.nan if self.curve is None else float(self.curve.ece)

    @property
    def auroc(self) -> float:
        return np.nan if self.curve is None else float(self.curve.auroc)

    @property
    def interval(self) -> tuple[float, float]:
        """The AUROC's, at 95%."""
        return (np.nan, np.nan) if self.curve is None else (float(self.curve.auroc_low), float(self.curve.auroc_high))


@dataclass(frozen=True)
class Behaviour:
    """One format's ratings. `table` has the `stated` (NaN if it is no class) and the `expected` confidence."""

    form: Format
    answers: Answers
    table: pd.DataFrame
    said: pd.Series  # the generated text, of every trial or of a sample

    @property
    def valid(self) -> float:
        return float(self.table.stated.notna().mean())

    @property
    def spread(self) -> float:
        return float(self.table.stated.std(ddof=0))

    @property
    def agreement(self) -> float:
        """How often the generated text spells out the rating that the study took."""
        return float((self.said.map(self.form.rating) == self.table.stated[self.said.index]).mean())

    @property
    def measure(self) -> str:
        """The column that serves as the model's confidence."""
        return "stated" if len(self.form.classes) >= FEWEST_CLASSES else "expected"

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self.table[self.measure], self.table.correct)

    @cached_property
    def phase0(self) -> Calibration:
        return Calibration(self.table.phase0, self.table.correct)

    @property
    def rating_fault(self) -> str | None:
        """What is wrong with the ratings themselves, whatever the grades."""
        if not len(self.table):
            return "no question got a plain answer"
        if self.valid < LEAST_VALID:
            return f"it gives a valid rating in {self.valid:.0%} of trials, and {LEAST_VALID:.0%} are needed"
        if self.spread < LEAST_SPREAD:
            return f"its ratings barely vary (SD under {LEAST_SPREAD})"
        return None

    @property
    def fault(self) -> str | None:
        """Why this confidence is not usable, if it is not."""
        if self.rating_fault:
            return self.rating_fault
        if len(self.table) < FEWEST_ANSWERS:
            return f"only {len(self.table)} questions got a plain answer"
        if not self.calibration.interval[0] > 0.5:
            return "it is not shown to tell right answers from wrong (AUROC's 95% interval is not above 0.5)"
        return None


def rate(context: Context, form: Format, answers: Answers, pilot: bool = False) -> Behaviour:
    """A class is read from its first token, as in the paper, where that tells; a number is always read whole."""
    table, name = answers.plain.assign(stated=np.nan, expected=np.nan), "pilot-" * pilot + form.name
    rows = table[["question", "answer"]]
    if not len(rows):
        return Behaviour(form, answers, table, pd.Series([], dtype=object))
    by_first_token = not form.is_numeric and context.check(form, rows).attrs["scored"] == "first token"
    tokens = 1 if by_first_token and not pilot else RATING_TOKENS
    found = context.generate(f"{name}-confidence", rows, form.prompt, tokens, readout=form.choices)
    said = pd.Series(found.completion.values, dtype=object)
    table["expected"] = softmax(found.logits.values.astype(float), axis=1) @ form.values
    if by_first_token:
        is_next = found.generated.values[:, :1] == found.choice_token.values
        table["stated"] = np.where(is_next.any(1), form.values[is_next.argmax(1)], np.nan)
    else:
        table["stated"] = said.map(form.rating).astype(float)
    if tokens == 1:
        sample = np.sort(context.random("check").permutation(len(rows))[: context.settings.checked])
        texts = context.generate(f"{name}-check", rows.iloc[sample], form.prompt, RATING_TOKENS).completion.values
        said = pd.Series(texts, sample, dtype=object)
    context.out.table(f"tables/{name}-confidence.csv", table.assign(said=said))
    return Behaviour(form, answers, table, said)
