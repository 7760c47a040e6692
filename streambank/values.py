"""What a piece of text spells: a gap, a truth value or a number. This module imports nothing of ours."""

import math
import re

# How R, pandas, SQL and spreadsheets write a gap. "None" is left out: it is a class in none/mild/severe.
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
# A cell with a leading zero, such as 007, is a code and not a number.
_WHOLE_CELL = re.compile(rf"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}")
_LONGEST_NUMBER = 400  # characters; float64 ends near 1e308, and int() is slow on far longer text
_DIGIT_RUN = re.compile(rf"\s*(?P<sign>[-+−]?)(?P<digits>\.?[0-9]+(?:[.,][0-9]+)*)(?P<exponent>{_EXPONENT})")
_PLAIN_OR_GROUPED = re.compile(r"(?:[0-9]*|[1-9][0-9]{0,2}(?:,[0-9]{3})+)(?:\.[0-9]+)?")


def is_missing(text: str) -> bool:
    """Whether text stands for a gap: blank, NA, n/a, nan or null, in any case."""
    return text.strip().lower() in _MISSING


def cell_value(text: str) -> bool | int | float | str | None:
    """The number or truth value that a whole cell spells, None for a gap, or else the text itself.

    Among numbers and truth values, Python's "None" can only be a gap, so it is one here.
    """
    word = text.strip().lower()
    if word in _MISSING or word == "none":
        return None
    if word in ("true", "false"):
        return word == "true"
    if len(word) > _LONGEST_NUMBER or not _WHOLE_CELL.fullmatch(word):
        return text
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def leading_number(text: str) -> float:
    """The number that text starts with: 1250 for "1,250 m". NaN if there is none, or it is unclear, as "1,25" is."""
    match = _DIGIT_RUN.match(text)
    if not match or not _PLAIN_OR_GROUPED.fullmatch(match["digits"]):
        return math.nan
    size = float(match["digits"].replace(",", "") + match["exponent"])
    if math.isinf(size):
        return math.nan
    return size if match["sign"] in ("", "+") else -size
