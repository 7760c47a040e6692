"""The study's questions, with their right answers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import streambank as sb
from streambank.confidence.grading import as_items, matches
from streambank.confidence.multiple_choice import has_lettered_columns, read_options
from streambank.errors import StreambankError, listing

Grader = str | Callable[[str, dict[str, Any]], bool] | None
PILOT_SHARE = 0.2  # at most, so that a small file keeps most of its questions for the study
FEWEST_QUESTIONS = 10  # which leaves the pilot two
_ANSWER_COLUMNS = ("aliases", "answer.aliases", "answer.value", "answers", "answer", "answerkey", "a")
_GRADES = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0, "yes": 1, "no": 0, "": np.nan, "none": np.nan}


class Questions:
    """The rows of the user's data, as the text to ask and the answers that count as right."""

    def __init__(self, data: Any, question: str | None, answers: str | None, correct: Grader) -> None:
        self.rows, self.correct = sb.read_rows(data), correct
        known = {name.casefold(): name for name in self.rows.columns}
        question = question or next((known[name] for name in ("question", "q") if name in known), None)
        self.columns = (
            [self.rows.find(answers)] if answers else [known[name] for name in _ANSWER_COLUMNS if name in known]
        )
        if not answers and has_lettered_columns(self.rows.columns):  # in which A is an option, and not the answer
            self.columns = [name for name in self.columns if name.casefold() != "a"]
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
            [a for name in self.columns for a in as_items(self.rows.columns[name][i]) if a]
            for i in range(len(self.rows))
        ]
        self.options = read_options(self.rows.columns, self.aliases if correct is None else None)
        if self.options:
            self.texts = [options.ask(text) for options, text in zip(self.options, self.texts)]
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
        if self.options:
            return float(self.options[row].is_right(answer))
        return float(matches(answer, self.aliases[row], self.texts[row]))
