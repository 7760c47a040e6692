"""Reading the user's rows. Values stay as they were typed; nested fields become dotted columns."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from streambank.errors import StreambankError, listing

MAX_ROWS = 2_000_000
MAX_FILE_BYTES = 4 << 30
_TABLES = (".csv", ".tsv", ".txt")
_SUFFIXES = (*_TABLES, ".json", ".jsonl", ".ndjson", ".parquet")


class Typed(str):
    """Text from a file whose format does not say, or would not keep, how a number was written."""


@dataclass(frozen=True)
class Rows:
    columns: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: str) -> str:
        """The column of this name, allowing for letter case where that is unambiguous."""
        matches = [name] if name in self.columns else [c for c in self.columns if c.casefold() == name.casefold()]
        if len(matches) == 1:
            return matches[0]
        raise StreambankError(
            f"The rows have no column {name!r}. They have: {listing(map(repr, self.columns))}. "
            "Use one of those; if the file has no header, name its columns with columns= (--columns)."
        )

    def text(self, name: str) -> list[str]:
        """A column as the text that goes into prompts."""
        found = []
        for row, value in enumerate(self.columns[self.find(name)]):
            if value is None:
                raise StreambankError(f"Row {row} has no value for {name!r}. Fill it in, or drop the row.")
            if isinstance(value, list):
                raise StreambankError(f"In row {row}, {name!r} is a list. Pick one item, as in {name}.0.")
            found.append(str(value))
        return found

    def with_items(self, names: Iterable[str]) -> "Rows":
        """These rows, plus a column for each name such as `answer.0` that picks an item from a list."""
        columns = dict(self.columns)
        for name in names:
            parent, _, item = name.rpartition(".")
            if parent and item.isdecimal() and name not in columns:
                values = self.columns[self.find(parent)]
                columns[name] = [v[int(item)] if isinstance(v, list) and int(item) < len(v) else None for v in values]
        return Rows(columns)

    def take(self, rows: Sequence[int]) -> "Rows":
        return Rows({name: [values[i] for i in rows] for name, values in self.columns.items()})


def read_rows(
    source: Any, *, columns: Sequence[str] | None = None, encoding: str = "utf-8-sig", limit: int | None = None
) -> Rows:
    """Rows from a file, a Hugging Face dataset or its name, a DataFrame, or a list of dicts or of strings.

    `columns` names the columns of a CSV or TSV file that has no header. `limit` keeps the first rows.
    """
    if limit is not None and limit < 1:
        raise StreambankError(f"limit is {limit}. Give a number from 1 up, or leave it out.")
    if isinstance(source, Rows):
        return source if limit is None else source.take(range(min(limit, len(source))))
    if isinstance(source, str | os.PathLike):
        source = _read_named(os.fspath(source), columns, encoding)
    elif hasattr(source, "to_dict") and hasattr(source, "iloc"):
        _require_few(min(len(source), limit or len(source)))
        named_index = [name for name in source.index.names if name is not None and name not in source.columns]
        source = (source.reset_index(named_index) if named_index else source).iloc[:limit].to_dict("records")
    elif isinstance(source, Mapping):
        raise StreambankError(f"The rows are a mapping, with keys {listing(source)}. Pick one split, or give a list.")
    if not isinstance(source, Iterable):
        raise StreambankError(f"The rows are a {type(source).__name__}. Give a file, a DataFrame or a list of dicts.")
    if limit is None and isinstance(source, Sized):
        _require_few(len(source))
    table: dict[str, list[Any]] = {}
    count = 0
    for row in islice(source, limit):
        if not isinstance(row, str | Mapping):
            raise StreambankError(f"Row {count} is a {type(row).__name__}. Each row must be a dict, or a string.")
        for name, value in _flatten({"text": row} if isinstance(row, str) else row, ""):
            column = table.setdefault(name, [])
            if len(column) > count:
                raise StreambankError(f"Row {count} has two fields named {name!r}. Rename one.")
            column.extend([None] * (count - len(column)))
            column.append(value)
        _require_few(count := count + 1)
    if not table:
        raise StreambankError("There are no rows. Check the file, or the selection that made them.")
    return Rows({name: values + [None] * (count - len(values)) for name, values in table.items()})


def _require_few(count: int) -> None:
    if count > MAX_ROWS:
        raise StreambankError(f"There are more than {MAX_ROWS:,} rows. Split them, and add each part with append=True.")


def _flatten(row: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _plain(value)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    missing = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in ("NAType", "NaTType")
    return None if missing else list(value) if isinstance(value, tuple) else value


def _read_named(name: str, columns: Sequence[str] | None, encoding: str) -> Iterable[Any]:
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if not path.exists() and name.lower() in ("triviaqa", "trivia_qa", "mandarjoshi/trivia_qa"):
        return _read_hub("mandarjoshi/trivia_qa", "rc.nocontext", "validation")
    if not path.exists() and suffix not in _SUFFIXES and re.fullmatch(r"[\w-]+/[\w.-]+(:[\w.-]*){0,2}", name):
        return _read_hub(*name.split(":"))
    if not path.is_file():
        raise StreambankError(
            f"There is no file {name}. Give a file, or a Hugging Face dataset as owner/name:config:split."
        )
    if suffix not in _SUFFIXES:
        raise StreambankError(f"Can't read {name}. Save it with one of these endings: {listing(_SUFFIXES)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise StreambankError(
            f"{name} is over {MAX_FILE_BYTES >> 30} GiB. Split it, and add each part with append=True."
        )
    if columns and suffix not in _TABLES:
        raise StreambankError(f"{name} names its own columns. Drop columns= (--columns), which is for CSV and TSV.")
    if suffix == ".parquet":
        return _read_parquet(path)
    try:
        text = path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise StreambankError(
            f"Can't read {name} as {encoding}: {error}. Save it as UTF-8, or name its encoding with "
            "encoding= (--encoding)."
        ) from None
    return _read_table(path, text, columns) if suffix in _TABLES else _read_json(path, text)


def _read_hub(name: str, config: str = "", split: str = "") -> Iterable[Any]:
    try:
        import datasets
    except ImportError:
        raise StreambankError(
            f"There is no file {name}. To load it from Hugging Face, run: pip install datasets"
        ) from None
    try:
        found = datasets.load_dataset(name, config or None, split=split or None)
    except (OSError, ValueError) as error:
        raise StreambankError(f"{name} is not a file, and did not load as a Hugging Face dataset: {error}") from error
    if isinstance(found, Mapping) and len(found) > 1:
        raise StreambankError(f"{name} has the splits {listing(found)}. Name one: {name}:{config}:{next(iter(found))}")
    return next(iter(found.values())) if isinstance(found, Mapping) else found


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise StreambankError(f"{path} is not a readable Parquet file: {error}. Save it again.") from None


def _read_json(path: Path, text: str) -> Iterable[Any]:
    """One JSON value, or several in a row, as JSON Lines has."""
    decoder, space = json.JSONDecoder(parse_float=Typed), re.compile(r"\s*")
    values, at = [], 0
    try:
        while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            if len(values) > MAX_ROWS:
                break
    except json.JSONDecodeError as error:
        raise StreambankError(f"{path} is not valid JSON at line {error.lineno}: {error.msg}. Fix that line.") from None
    if len(values) != 1 or not isinstance(values[0], dict | list):
        return values
    if isinstance(whole := values[0], list):
        return whole
    if path.suffix.lower() != ".json":
        return values
    lists = [key for key, value in whole.items() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if len(lists) != 1:
        raise StreambankError(
            f"{path} is one JSON object, with keys {listing(whole)}, and not one list of rows. "
            "Save the rows as a JSON array of objects, or as JSON Lines."
        )
    return whole[lists[0]]


def _read_table(path: Path, text: str, columns: Sequence[str] | None) -> Iterator[dict[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    if declared := re.match(r"sep=(.)\n", text):
        text = text[declared.end() - 1 :]
    separator = declared[1] if declared else _separator(text, "\t" if path.suffix.lower() == ".tsv" else ",")
    # TSV is written both with CSV's quoting and with none; only the first kind parses strictly.
    quoting = csv.QUOTE_NONE if separator == "\t" and not _is_quoted(text) else csv.QUOTE_MINIMAL
    first = text.lstrip().partition("\n")[0]  # a header like "a, b" shows that such spaces are only layout
    spaced = not columns and first.count(separator) == first.count(separator + " ") > 0
    records = _records(path, text, delimiter=separator, quoting=quoting, skipinitialspace=spaced)
    header = list(columns) if columns else _header(path, records)
    for line, fields in records:
        if len(fields) < len(header) or any(fields[len(header) :]):
            raise StreambankError(
                f"Line {line} of {path} has {len(fields)} fields, but the header has {len(header)}: "
                f"{listing(map(repr, header), 6)}. Remove any title or note around the table, and quote text that "
                f"holds {separator!r}. If the file has no header, name its columns with columns= (--columns)."
            )
        if [field.strip() for field in fields[: len(header)]] == header:
            raise StreambankError(
                f"Line {line} of {path} repeats the column names. Remove that line, or drop columns=."
            )
        yield {name: Typed(field) for name, field in zip(header, fields)}


def _is_quoted(text: str) -> bool:
    try:
        return all(True for _ in csv.reader(io.StringIO(text), delimiter="\t", strict=True))
    except csv.Error:
        return False


def _records(path: Path, text: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), strict=True, **dialect)
    try:
        yield from ((reader.line_num, fields) for fields in reader if any(field.strip() for field in fields))
    except csv.Error as error:
        raise StreambankError(
            f"Line {reader.line_num} of {path} has a stray quote ({error}). Fix its quoting."
        ) from None


def _separator(text: str, usual: str) -> str:
    """The one that splits the most of the first records into as many fields as the first that it splits at all."""

    def fit(separator: str) -> int:
        records = (fields for fields in csv.reader(io.StringIO(text[: 1 << 20]), delimiter=separator) if any(fields))
        widths = [len(fields) for fields in islice(records, 50)]
        width = next((width for width in widths[:4] if width > 1), 0)
        agree = widths.count(width)
        return agree if widths and (widths[0] == width or agree > max(1, 0.8 * (len(widths) - 3))) else 0

    return max(dict.fromkeys(["\t", usual, ";", ",", "|"]), key=lambda each: fit(each) or (each == usual) / 2)


def _header(path: Path, records: Iterator[tuple[int, list[str]]]) -> list[str]:
    names = [field.strip() for field in next(records, (0, []))[1]]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise StreambankError(f"The header of {path} repeats {listing(repeated)}. Give each column its own name.")
    return [name or f"column_{i}" for i, name in enumerate(names) if any(names[i:])]
