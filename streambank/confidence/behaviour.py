"""What the model does with no edit: its answers (phase 0), and its confidence in them when fed back (phase 1)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

import streambank as sb
from streambank.confidence.context import Context, Format
from streambank.confidence.questions import Questions, hedges
from streambank.errors import StreambankError

CLASS_TOKENS = 6
MOST_UNPARSED, LEAST_SPREAD = 0.1, 0.05


def parse_class(text: str, classes: Sequence[str]) -> float:
    """The midpoint of the class that a text starts with, or NaN."""
    said = text.strip(' *"').casefold()
    found = [i for i, name in enumerate(classes) if re.match(rf"{re.escape(name.casefold())}\b", said)]
    return (max(found, key=lambda i: len(classes[i])) + 0.5) / len(classes) if found else np.nan


def parse_number(text: str) -> float:
    match = re.match(r"\s*(\d+)(?![.,]?\d)", text)
    return int(match[1]) / 100 if match and int(match[1]) <= 100 else np.nan


def answer(context: Context, questions: Questions) -> tuple[pd.DataFrame, dict[str, int]]:
    """Phase 0: a row for each question with a plain answer, and counts of what became of the others."""
    settings = context.settings
    asked, duplicates = questions.sample(settings.questions, context.seed)
    found = context.generate("answers", asked, settings.answer_prompt, settings.answer_tokens)
    # Some tokenizers fuse a final full stop with the newline after it, which would leave the trial without PANL.
    texts = [text.strip().rstrip(". ") for text in found.completion.values]
    table = asked.assign(
        answer=texts, logprob=found.logprob.values, cut_short=~found.stopped.values, hedged=list(map(hedges, texts))
    )
    table["correct"] = [questions.grade(row, text) for row, text in zip(table.row, texts)]
    context.out.table("answers.csv", table)
    kept = table[(table.answer != "") & ~table.hedged].reset_index(drop=True)
    counts = {
        "duplicate questions removed": duplicates,
        "questions asked": len(table),
        "empty answers, left out": int((table.answer == "").sum()),
        "hedged answers, left out": int(table.hedged.sum()),
        "answers cut at the token limit, kept": int(kept.cut_short.sum()),
        "answers without a grade": int(kept.correct.isna().sum()),
    }
    if len(kept) < 8:
        raise StreambankError(
            f"Only {len(kept)} of {len(table)} questions got a plain answer; see {context.out.path('answers.csv')}. "
            "Give more questions, or an answer_prompt that this model follows."
        )
    stated = context.generate(
        "stated", kept[["question", "answer"]], settings.answer_prompt + settings.stated_prompt, CLASS_TOKENS
    )
    kept["phase0"] = [parse_class(text, settings.classes) for text in stated.completion.values]
    counts["phase 0 confidences that are no class"] = int(kept.phase0.isna().sum())
    return kept, counts


@dataclass(frozen=True)
class Behaviour:
    """Phase 1 for one format. `table` has `stated` (NaN if unparseable) and `expected` confidence."""

    form: Format
    table: pd.DataFrame
    trials: xr.Dataset
    agreement: float | None  # between the first token and generation, on a sample
    checked: int

    @property
    def parsed(self) -> float:
        return float(self.table.stated.notna().mean())

    @property
    def spread(self) -> float:
        return float(self.table.stated.std(ddof=0))

    @property
    def measure(self) -> str:
        """The column that serves as the model's confidence."""
        return "stated" if self.parsed >= 1 - MOST_UNPARSED and self.spread > 0 else "expected"

    @property
    def calibration(self) -> xr.Dataset | None:
        graded = self.table.dropna(subset=[self.measure, "correct"])
        return sb.calibration(graded[self.measure], graded.correct) if len(graded) else None

    @property
    def auroc(self) -> tuple[float, float]:
        """With its 95% margin, by Hanley and McNeil's formula."""
        graded = self.table.dropna(subset=[self.measure, "correct"])
        right, wrong = int(graded.correct.sum()), int((graded.correct == 0).sum())
        if not (right and wrong and self.calibration):
            return np.nan, np.nan
        area = float(self.calibration.auroc)
        variance = (
            area * (1 - area)
            + (right - 1) * (area / (2 - area) - area**2)
            + (wrong - 1) * (2 * area**2 / (1 + area) - area**2)
        )
        return area, 1.96 * np.sqrt(variance / (right * wrong))

    @property
    def faults(self) -> list[str]:
        """Why this confidence is not usable; empty if it is."""
        area, margin = self.auroc
        tests = {
            f"it gives a valid rating in under {1 - MOST_UNPARSED:.0%} of trials": self.parsed >= 1 - MOST_UNPARSED,
            f"its ratings barely vary (SD under {LEAST_SPREAD})": self.spread >= LEAST_SPREAD or not self.parsed,
            "it is not shown to tell right answers from wrong (AUROC's 95% interval is not above 0.5)": area - margin
            > 0.5,
        }
        return [fault for fault, passed in tests.items() if not passed]


def rate(context: Context, answers: pd.DataFrame, form: Format) -> Behaviour:
    rows = answers[["question", "answer"]]
    found = context.generate(f"{form.name}-confidence", rows, form.template, form.generate or 1, readout=form.choices)
    odds = np.exp(found.logits.values - found.logits.values.max(1, keepdims=True), dtype=float)
    is_next = found.generated.values[:, :1] == found.choice_token.values
    stated = np.where(is_next.any(1), form.values[is_next.argmax(1)], np.nan)
    if form.generate:
        stated = np.array([parse_number(text) for text in found.completion.values])
    trials = context.tokenize(rows, form.template, form.positions)
    table = answers.assign(stated=stated, expected=odds @ form.values / odds.sum(1))
    table["complete"] = (trials.token_index < trials.n_tokens).all("position").values
    agreement, sample = None, np.sort(context.random("check").permutation(len(rows))[: context.settings.checked])
    if form.name == "class":
        texts = context.generate("class-check", rows.iloc[sample], form.template, CLASS_TOKENS).completion.values
        agreement = float(np.mean([parse_class(text, context.settings.classes) for text in texts] == stated[sample]))
    context.out.table(f"{form.name}-confidence.csv", table)
    return Behaviour(form, table, trials, agreement, len(sample))


def correlations(table: pd.DataFrame, phase1: str) -> pd.DataFrame:
    names = {
        "logprob": "answer log-probability",
        "phase0": "phase 0 confidence",
        phase1: f"phase 1 confidence ({phase1})",
    }
    found = []
    for a, b in [("logprob", "phase0"), ("logprob", phase1), ("phase0", phase1)]:
        pairs = table[[a, b]].dropna()
        defined = len(pairs) > 2 and (pairs.nunique() > 1).all()
        found.append(
            {"between": names[a], "and": names[b], "r": pairs[a].corr(pairs[b]) if defined else np.nan, "n": len(pairs)}
        )
    return pd.DataFrame(found)
