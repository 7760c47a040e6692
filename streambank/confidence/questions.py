"""The study's questions, and the grading of answers to them."""

import ast
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import streambank as sb
from streambank.errors import StreambankError, listing

Grader = str | Callable[[str, dict[str, Any]], bool] | None
PILOT_SHARE = 0.2  # at most, so that a small file keeps most of its questions for the study
FEWEST_QUESTIONS = 10  # which leaves the pilot two
_ANSWER_COLUMNS = ("aliases", "answer.aliases", "answer.value", "answers", "answer", "a")
_HEDGE = re.compile(
    r"\b(maybe|probably|perhaps|possibly|presumably|unsure|not sure|not certain|i (think|believe|guess)|"
    r"i (do not|don['’]t) know|(might|may|could) be)\b",
    re.IGNORECASE,
)
_GRADES = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0, "yes": 1, "no": 0, "": np.nan, "none": np.nan}


def normalise(text: str) -> str:
    """Without case, accents, punctuation or articles; but a text that is only an article keeps it."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    words = re.findall(r"\d+(?:\.\d+)+|[^\W_]+", re.sub(r"(?<=\d),(?=\d{3})|['’]", "", letters))
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def matches(answer: str, aliases: Sequence[str], question: str) -> bool:
    """Whether the answer is an alias, or holds one as whole words that it could not have copied from the question."""
    said, asked = f" {normalise(answer)} ", f" {normalise(question)} "
    wanted = [f" {alias} " for alias in map(normalise, aliases) if alias]
    return any(alias == said or (alias in said and alias not in asked) for alias in wanted)


def hedges(answer: str) -> bool:
    return bool(_HEDGE.search(answer))


def _aliases(value: Any) -> list[str]:
    if isinstance(value, str) and re.fullmatch(r"""\[\s*['"].*['"]\s*\]""", value.strip(), re.DOTALL):
        try:
            value = ast.literal_eval(value.strip())  # a list, as a CSV file holds one
        except (ValueError, SyntaxError):
            return [value]
    return [
        str(each) for each in (value if isinstance(value, list) else [value]) if each is not None and str(each).strip()
    ]


class Questions:
    """The rows of the user's data, as the text to ask and the answers that count as right."""

    def __init__(self, data: Any, question: str | None, answers: str | None, correct: Grader) -> None:
        self.rows, self.correct = sb.read_rows(data), correct
        known = {name.casefold(): name for name in self.rows.columns}
        question = question or next((known[name] for name in ("question", "q") if name in known), None)
        self.columns = (
            [self.rows.find(answers)] if answers else [known[name] for name in _ANSWER_COLUMNS if name in known]
        )
        if question is None or not (self.columns or correct):
            raise StreambankError(
                f"Can't tell which of these columns holds the {'right answers' if question else 'questions'}: "
                f"{listing(map(repr, self.rows.columns))}. Name it with --{'answers' if question else 'question'}; "
                "if the file has no header, use --columns question,answer."
            )
        self.texts = [text.strip() for text in self.rows.text(question)]
        if "" in self.texts:
            raise StreambankError(f"Row {self.texts.index('')} has no question. Fill it in, or drop the row.")
        self.aliases = [
            [a for name in self.columns for a in _aliases(self.rows.columns[name][i])] for i in range(len(self.rows))
        ]
        self.grades = None
        if isinstance(correct, str):
            words = [str(value).strip().lower() for value in self.rows.columns[self.rows.find(correct)]]
            if unknown := set(words) - set(_GRADES):
                raise StreambankError(
                    f"The column {correct!r} holds {listing(unknown, 3)}. Use true or false, 1 or 0, or blank."
                )
            self.grades = [_GRADES[word] for word in words]
        elif correct is None and [] in self.aliases:
            raise StreambankError(f"Row {self.aliases.index([])} has no right answer. Fill it in, or drop the row.")
        keys = pd.Series([" ".join(text.casefold().split()).rstrip("?. ") for text in self.texts])
        self.distinct = np.flatnonzero(~keys.duplicated())
        self.duplicates = len(keys) - len(self.distinct)

    def sample(self, pilot: int, most: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Questions for the pilot, and others for the study, with their row numbers and in the file's order."""
        if len(self.distinct) < FEWEST_QUESTIONS:
            raise StreambankError(
                f"There are {len(self.distinct)} distinct questions. Give {FEWEST_QUESTIONS} or more; a verdict takes "
                "some hundreds."
            )
        shuffled = np.random.default_rng(seed).permutation(self.distinct)
        cut = min(pilot, int(PILOT_SHARE * len(shuffled)))
        piloted, asked = (
            pd.DataFrame({"row": rows, "question": [self.texts[i] for i in rows]})
            for rows in (np.sort(shuffled[:cut]), np.sort(shuffled[cut : cut + most]))
        )
        return piloted, asked

    def grade(self, row: int, answer: str) -> float:
        if self.grades is not None:
            return self.grades[row]
        if callable(self.correct):
            found = self.correct(answer, {name: values[row] for name, values in self.rows.columns.items()})
            return np.nan if found is None else float(bool(found))
        return float(matches(answer, self.aliases[row], self.texts[row]))
