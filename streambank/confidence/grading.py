"""Reading answers: whether one is right, and whether it hedges."""

import ast
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_HEDGE = re.compile(
    r"\b(maybe|probably|perhaps|possibly|presumably|unsure|not sure|not certain|i (think|believe|guess)|"
    r"i (do not|don['’]t) know|(might|may|could) be)\b",
    re.IGNORECASE,
)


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


def as_items(value: Any) -> list[str]:
    """The texts in a cell, which may hold one or a list. A gap is an empty text."""
    if isinstance(value, str) and re.fullmatch(r"""\[\s*['"].*['"]\s*\]""", value.strip(), re.DOTALL):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.strip())  # a list, as a CSV file holds one
    return ["" if each is None else str(each).strip() for each in (value if isinstance(value, list) else [value])]
