"""Finding a table's row of units, below its header, or of totals, at its end. Neither is a trial."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from streambank.errors import StreambankError, listing
from streambank.inputs.cells import Typed
from streambank.values import cell_value

log = logging.getLogger("streambank")
Table = Mapping[str, Sequence[Any]]
FEWEST_ROWS = 3  # one row can be odd only beside two others
ODD_SHARE = 1 / 3  # of the columns, blank in one row alone: the totals of a question, answer and score reach it
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|(sum|mean|average|avg|overall):?", re.IGNORECASE)
_BRACKETED = re.compile(r"\(.*\)|\[.*\]")


def refuse_summary_rows(name: str, table: Table) -> None:
    """Refuse a first or last row that is beyond doubt no trial, and warn of one that may not be."""
    first_column = next(iter(table.values()))
    if len(first_column) < FEWEST_ROWS or not isinstance(first_column[0], Typed):  # only tables of text have them
        return
    if _holds_units(table):
        raise StreambankError(
            f"The first row of {name} holds units, not a trial: {_shown(table, 0)}. Remove it; or, if it is a trial, "
            "move it further down."
        )
    if _holds_totals(table):
        raise StreambankError(
            f"The last row of {name} holds totals, not a trial: {_shown(table, -1)}. Remove it, or stop before it with "
            f"limit={len(first_column) - 1} (--limit); or, if it is a trial, move it further up."
        )
    for end, at in (("first", 0), ("last", -1)):
        if len(odd := _blank_only_at(table, at)) >= ODD_SHARE * len(table):
            log.warning(
                "The %s row of %s has no %s, unlike the others. If it holds units or totals, remove it: it is read "
                "as a trial.",
                end,
                name,
                listing(map(repr, odd), 6),
            )


def _shown(table: Table, at: int) -> str:
    return listing((repr(cells[at]) for cells in table.values()), 6)


def _blank_only_at(table: Table, at: int) -> list[str]:
    """The columns that one end of the table leaves blank, and all the rows between its ends fill."""
    return [name for name, cells in table.items() if not cells[at].strip() and all(map(str.strip, cells[1:-1]))]


def _holds_units(table: Table) -> bool:
    """The first row has words above numbers, and no text of its own: its other cells are blank or in brackets."""
    units: list[Sequence[str]] = []
    others: list[Sequence[str]] = []
    for cells in table.values():
        is_unit = isinstance(cell_value(cells[0]), str) and _numbers(cells[1:-1])
        (units if is_unit else others).append(cells)
    has_no_text = [not cells[0].strip() or _is_bracketed_alone(cells) for cells in others]
    return bool(units) and all(has_no_text) and any(all(map(str.strip, cells[1:-1])) for cells in others)


def _is_bracketed_alone(cells: Sequence[str]) -> bool:
    return bool(_BRACKETED.fullmatch(cells[0].strip())) and not any(map(_BRACKETED.search, cells[1:]))


def _holds_totals(table: Table) -> bool:
    """The last row has no text but a word such as "Total", and each of its numbers sums up the column above."""
    filled = [cells for cells in table.values() if cells[-1].strip()]
    figures = [cells for cells in filled if not _TOTAL.fullmatch(cells[-1].strip())]
    if not figures or not all(map(_sums_up, figures)):
        return False
    # By chance, a label of 1 can be the sum of those above it, and "total" can be a word in a list of words.
    is_labelled, has_gap = len(figures) < len(filled), bool(_blank_only_at(table, -1))
    stands_out = any(cell_value(cells[-1]) not in _numbers(cells[:-1]) for cells in figures)
    is_sum = any(_is_rounded(cells[-1], sum(_numbers(cells[:-1]))) for cells in figures)
    return (is_labelled and has_gap) or (stands_out and (has_gap or (is_labelled and is_sum)))


def _sums_up(cells: Sequence[str]) -> bool:
    """Whether the last cell is the sum, the mean or the count of those above it."""
    if type(cell_value(cells[-1])) not in (int, float) or not (above := _numbers(cells[:-1])):
        return False
    return any(_is_rounded(cells[-1], each) for each in (sum(above), sum(above) / len(above), len(above)))


def _is_rounded(text: str, exact: float) -> bool:
    """Whether text spells a number, to as many decimals as it shows. A whole number must be exact."""
    decimals = len(text.strip().partition(".")[2])
    return math.isclose(float(text), exact, rel_tol=1e-9, abs_tol=0.51 / 10**decimals if decimals else 0)


def _numbers(cells: Sequence[str]) -> list[float]:
    """The cells' numbers and truth values, less any gaps; none at all if a cell is other text."""
    found = []
    for cell in cells:
        value = cell_value(cell)
        if isinstance(value, str):
            return []
        if value is not None:
            found.append(float(value if isinstance(value, bool) else cell))
    return found
