"""Multiple-choice questions, as MMLU holds them: the options, and which of them an answer picks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from streambank.confidence.grading import as_items, matches
from streambank.errors import StreambankError

_LIST_COLUMNS = ("choices", "options", "choices.text")
# A capital alone, or marked off from what follows: the A of "A whale" is an article.
_LETTER = re.compile(r"\(?([A-Z])(?:[.):](?:\s|$)|$)")


@dataclass(frozen=True)
class Options:
    texts: list[str]
    right: int | None

    def ask(self, question: str) -> str:
        return "\n".join([question, *(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts))])

    def is_right(self, answer: str) -> bool:
        """An answer picks an option by its letter, or by its text. One that names several picks none."""
        letter = _LETTER.match(answer)
        if letter and letter[1] in LETTERS[: len(self.texts)]:
            return LETTERS.index(letter[1]) == self.right
        exact = [i for i, text in enumerate(self.texts) if text.strip().rstrip(".").casefold() == answer.casefold()]
        named = exact or [i for i, text in enumerate(self.texts) if matches(answer, [text], "")]
        return named == [self.right]


def has_lettered_columns(columns: Mapping[str, Any]) -> bool:
    return {"a", "b"} <= {name.casefold() for name in columns}


def read_options(columns: Mapping[str, Sequence[Any]], keys: Sequence[list[str]] | None) -> list[Options] | None:
    """Each row's options, from a list or from columns A, B and so on; None if the questions are open."""
    known = {name.casefold(): values for name, values in columns.items()}
    if listed := next((name for name in _LIST_COLUMNS if name in known), None):
        rows = [as_items(cell) for cell in known[listed]]
    elif has_lettered_columns(columns):
        count = next((i for i, letter in enumerate(LETTERS.lower()) if letter not in known), len(LETTERS))
        cells = zip(*(known[letter] for letter in LETTERS.lower()[:count]))
        rows = [[str(cell) for cell in row[: _last_filled(row)]] for row in cells]
    else:
        return None
    for number, texts in enumerate(rows):
        if not 2 <= len(texts) <= len(LETTERS):
            raise StreambankError(
                f"Row {number} has {len(texts)} options, and a multiple-choice question has 2 to {len(LETTERS)}. "
                "Give them as a list; or, if the questions are open, rename that column."
            )
    if keys is None or not all(keys):  # the user grades these, or will be told of a row without an answer
        return [Options(texts, None) for texts in rows]
    return [Options(*pair) for pair in zip(rows, _right_options(rows, [key[0] for key in keys]))]


def _last_filled(cells: Sequence[Any]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if any(as_items(cell))), default=0)


def _right_options(rows: Sequence[list[str]], keys: Sequence[str]) -> list[int]:
    """The keys may be letters, texts, or numbers from 0 or from 1. Every way that fits all rows must agree."""
    labels = [
        lambda texts: list(LETTERS[: len(texts)]),
        lambda texts: list(LETTERS[: len(texts)].lower()),
        lambda texts: [text.strip() for text in texts],
        lambda texts: [str(i) for i in range(len(texts))],
        lambda texts: [str(i + 1) for i in range(len(texts))],
    ]
    readings = {
        tuple(label(texts).index(key) for texts, key in zip(rows, keys))
        for label in labels
        if all(key in label(texts) for texts, key in zip(rows, keys))
    }
    if len(readings) != 1:
        raise StreambankError(
            f"Can't tell which option each right answer names (row 0 has {keys[0]!r}): they fit "
            f"{'several ways' if readings else 'no one way'} of naming options. Give each as a letter, from A."
        )
    return list(readings.pop())
