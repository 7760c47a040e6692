"""Rows from a table of text: its separator, its quoting, and the header below any title."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from streambank.errors import StreambankError, listing
from streambank.inputs.cells import Typed
from streambank.values import cell_value

Record = tuple[int, list[str]]  # a line's number, and its fields
_HEAD = 50  # records that are searched for the header and the separator
_HEAD_CHARACTERS = 1 << 20  # enough for that many long records
_SAMPLE = 10_000  # records past a limit that are searched for stray quotes, so that the limit seldom changes a row
_LONGEST_FIELD = 2**31 - 1  # the most that the csv module takes everywhere
_SHARED_CELLS = 4096  # distinct recent values of which one copy is kept, since labels repeat


def read_delimited(
    path: Path,
    opener: Callable[[], AbstractContextManager[TextIO]],
    usual: str,
    columns: Sequence[str] | None,
    needs: Sequence[str],
    limit: int | None,
) -> Iterator[dict[str, Any]]:
    """The rows of a CSV or TSV file. `usual` is the separator that its ending suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    with opener() as stream:
        head = stream.readlines(_HEAD_CHARACTERS)
    declared = re.fullmatch(r"sep=(.)\n", head[0]) if head else None
    separators = [declared[1]] if declared else list(dict.fromkeys(["\t", usual, ";", ",", "|"]))
    skipped = 1 if declared else 0
    if not columns:
        skipped += _title_lines(head[skipped : skipped + _HEAD], separators, needs)
    head = head[skipped:]
    separator = max(separators, key=lambda each: _fit(head, each) or (each == usual) / 2)
    first = next((line for line in head if line.strip()), "")  # a header like "a, b" shows that spaces are only layout
    spaced = not columns and first.count(separator) == first.count(separator + " ") > 0
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":
        with opener() as stream:
            if not _is_quoted(path, islice(stream, skipped, None), limit):
                quoting = csv.QUOTE_NONE
    with opener() as stream:
        lines = islice(stream, skipped, None)
        reader = csv.reader(lines, strict=True, delimiter=separator, quoting=quoting, skipinitialspace=spaced)
        try:
            yield from _named(path, ((skipped + reader.line_num, fields) for fields in reader), columns, separator)
        except csv.Error as error:
            raise StreambankError(
                f"Line {skipped + reader.line_num} of {path} has a stray quote ({error}). Fix its quoting."
            ) from None


def read_grid(
    path: Path, lines: Iterator[list[str]], columns: Sequence[str] | None, needs: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The rows of a sheet, whose lines may stop short of their last empty cells."""
    head = list(islice(lines, _HEAD))
    skipped = 0 if columns else _header_line(head, needs)
    head = head[skipped:]
    width = max([len(columns or ()), *map(len, head)])
    padded = (cells + [""] * (width - len(cells)) for cells in chain(head, lines))
    return _named(path, enumerate(padded, skipped + 1), columns, None)


def _named(
    path: Path, records: Iterable[Record], columns: Sequence[str] | None, separator: str | None
) -> Iterator[dict[str, Any]]:
    """Each record's fields by the name of their column."""
    filled = ((line, fields) for line, fields in records if any(map(str.strip, fields)))
    header = list(columns) if columns else _names(path, next(filled, (0, []))[1])
    typed = lru_cache(_SHARED_CELLS)(Typed)
    for line, fields in filled:
        if len(fields) < len(header) or any(fields[len(header) :]):
            quote = f", and quote text that holds {separator!r}" if separator else ""
            raise StreambankError(
                f"Line {line} of {path} has {len(fields)} fields, but the header has {len(header)}: "
                f"{listing(map(repr, header), 6)}. Remove any title or note around the table{quote}. "
                "To find the header below a title, give sb.read_rows some of its names as needs=. "
                "If the file has no header, name its columns with columns= (--columns)."
            )
        if fields[0].strip() == header[0] and [field.strip() for field in fields[: len(header)]] == header:
            raise StreambankError(
                f"Line {line} of {path} repeats the column names. Remove that line, or drop columns=."
            )
        yield dict(zip(header, map(typed, fields)))


def _names(path: Path, fields: list[str]) -> list[str]:
    names = [field.strip() for field in fields]
    while names and not names[-1]:
        names.pop()
    if repeated := sorted(name for name, count in Counter(names).items() if name and count > 1):
        raise StreambankError(f"The header of {path} repeats {listing(repeated)}. Give each column its own name.")
    return [name or f"column_{i}" for i, name in enumerate(names)]


def _title_lines(head: Sequence[str], separators: Sequence[str], needs: Sequence[str]) -> int:
    """How many lines stand above the header. Each is split alone, so that a quote in a title does no harm."""

    def split(line: str) -> list[str]:
        ways = [next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in separators]
        return max(ways, key=lambda fields: (_has_columns(fields, needs), len(fields)))

    return _header_line([split(line) for line in head], needs)


def _header_line(head: Sequence[list[str]], needs: Sequence[str]) -> int:
    """Which of the first lines is beyond doubt the header, since it names the needed columns; otherwise 0."""
    lines = [[field for field in fields if field.strip()] for fields in head]
    naming = [at for at, names in enumerate(lines) if needs and _has_columns(names, needs)]
    if not naming:
        return 0
    at = naming[0]
    below = next((number for number in range(at + 1, len(lines)) if lines[number]), at)
    if len(lines[at]) == 1 < len(lines[below]) and below in naming:  # a title that is also a column's name
        at = below
    above = [names for names in lines[:at] if names]
    # One word can also be a value, in a table that lacks the column.
    stands_out = len(needs) > 1 or all(len(names) < len(lines[at]) for names in above)
    follows_title = len(above) == 1 or not lines[at - 1]
    all_words = all(isinstance(cell_value(name), str) for name in lines[at])
    return at if stands_out or (follows_title and all_words) else 0


def _has_columns(fields: Sequence[str], needs: Sequence[str]) -> bool:
    """`aliases.0` needs the column `aliases`."""
    names = tuple(f"{field.strip().casefold()}." for field in fields)
    return all(f"{need.casefold()}.".startswith(names) for need in needs)


def _fit(head: Sequence[str], separator: str) -> int:
    """How many of the first records a separator splits into as many fields as the first that it splits at all."""
    records = (fields for fields in csv.reader(head, delimiter=separator) if any(fields))
    widths = [len(fields) for fields in islice(records, _HEAD)]
    width = next((width for width in widths[:4] if width > 1), 0)  # a title of up to three lines may come first
    agree = widths.count(width)
    return agree if widths and (widths[0] == width or agree > max(1, 0.8 * (len(widths) - 3))) else 0


def _is_quoted(path: Path, lines: Iterable[str], limit: int | None) -> bool:
    """Whether a TSV file uses CSV's quoting. Many use none, and then a quote is part of the text.

    Stray quotes either fail to parse, or pair up and join lines that are each a whole row.
    """
    tabs: list[int] = []  # in each line of the record that is being read

    def counted() -> Iterator[str]:
        for line in lines:
            tabs.append(line.count("\t"))
            yield line

    reader, width = csv.reader(counted(), delimiter="\t", strict=True), 0
    try:
        for fields in islice(reader, limit and limit + _SAMPLE):
            width = width or (len(fields) if any(fields) else 0)
            whole_rows = tabs[0] == tabs[-1] == width - 1
            if whole_rows and width == 1 and len(tabs) > 1:
                raise StreambankError(
                    f"Lines {reader.line_num - len(tabs) + 1} to {reader.line_num} of {path} are one quoted text, or "
                    f"{len(tabs)} rows with stray quotes. Save the file as CSV or JSON Lines, which leave no doubt."
                )
            if whole_rows and (len(tabs) > 1 or 0 < len(fields) < width):
                return False
            tabs.clear()
    except csv.Error:
        return False
    return True
