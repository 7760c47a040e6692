"""The user's rows, as columns. Values stay as they were typed; nested fields become dotted columns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from streambank.errors import StreambankError, listing
from streambank.inputs.cells import is_index, item_at, matching, plain
from streambank.inputs.row_files import Reading, is_json, read_named
from streambank.inputs.summary_rows import refuse_summary_rows

MAX_ROWS = 2_000_000
MAX_CELLS = 30_000_000  # a short cell takes about 110 bytes, so these take about 3 GB


@dataclass(frozen=True)
class Rows:
    columns: dict[str, list[Any]]
    from_json: bool = False  # where truth values are typed `true` and `false`

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {listing(self.columns)}>"

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: str) -> str:
        """The column of this name, allowing for letter case where that is unambiguous."""
        if (column := matching(name, list(self.columns))) is not None:
            return column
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
                raise StreambankError(
                    f"In row {row}, {name!r} is a list. Pick one item, as in {name}.0; for a conversation, "
                    f"give messages={name!r} (--messages) in place of a template."
                )
            if isinstance(value, Mapping):
                raise StreambankError(
                    f"In row {row}, {name!r} is an object. Pick one field: {listing(f'{name}.{key}' for key in value)}."
                )
            found.append(self.as_typed(value))
        return found

    def as_typed(self, value: Any) -> str:
        return str(value).lower() if self.from_json and isinstance(value, bool) else str(value)

    def with_items(self, names: Iterable[str]) -> "Rows":
        """These rows, plus a column for each name such as `aliases.0` or `messages.-1.content` that enters a list."""
        columns = dict(self.columns)
        for name in names:
            steps = name.split(".")
            if matching(name, list(columns)) is not None:
                continue
            for at in range(1, len(steps)):
                parent = matching(".".join(steps[:at]), list(self.columns))
                if parent is not None and is_index(steps[at]):
                    columns[name] = [item_at(value, steps[at:]) for value in self.columns[parent]]
                    break
        return replace(self, columns=columns)

    def take(self, rows: Sequence[int]) -> "Rows":
        return replace(self, columns={name: [values[i] for i in rows] for name, values in self.columns.items()})


def read_rows(
    source: Any,
    *,
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
    limit: int | None = None,
    sheet: str | None = None,
    needs: Sequence[str] = (),
) -> Rows:
    """Rows from a file, a Hugging Face dataset or its name, a DataFrame, or a list of dicts or of strings.

    `columns` names the columns of a table that has no header. `limit` reads only the first rows. `sheet` picks one
    sheet of a workbook. `needs` names columns that the table has, by which its header is found below a title.
    """
    if limit is not None and limit < 1:
        raise StreambankError(f"limit is {limit}. Give a number from 1 up, or leave it out.")
    if isinstance(source, Rows):
        return source if limit is None else source.take(range(min(limit, len(source))))
    if isinstance(source, str | os.PathLike):
        name, needs = os.fspath(source), [needs] if isinstance(needs, str) else needs
        records = read_named(name, Reading(columns, encoding, limit, sheet, needs))
        table = _as_columns(records, limit)
        if not is_json(name):
            refuse_summary_rows(name, table)
        return Rows(table, is_json(name))
    if hasattr(source, "iloc") and source.ndim == 2:
        _require_few(min(len(source), limit or len(source)), source.shape[1])
        named_index = [name for name in source.index.names if name is not None and name not in source.columns]
        source = (source.reset_index(named_index) if named_index else source).iloc[:limit].to_dict("records")
    elif isinstance(source, Mapping):
        raise StreambankError(f"The rows are a mapping, with keys {listing(source)}. Pick one split, or give a list.")
    if not isinstance(source, Iterable):
        raise StreambankError(f"The rows are a {type(source).__name__}. Give a file, a DataFrame or a list of dicts.")
    return Rows(_as_columns(source, limit))


def _as_columns(records: Iterable[Any], limit: int | None) -> dict[str, list[Any]]:
    if limit is None and isinstance(records, Sized):
        _require_few(len(records), 1)
    table: dict[str, list[Any]] = {}
    count = 0
    for record in islice(records, limit):
        for name, value in _flatten(_as_fields(record, count), ""):
            if name not in table:
                _require_few(count, len(table))
                table[name] = []
            column = table[name]
            if len(column) > count:
                raise StreambankError(f"Row {count} has two fields named {name!r}. Rename one.")
            if len(column) < count:
                column.extend([None] * (count - len(column)))
            column.append(value)
        count += 1
        _require_few(count, len(table))
    if not table:
        raise StreambankError("There are no rows. Check the file, or the selection that made them.")
    for column in table.values():
        column.extend([None] * (count - len(column)))
    return table


def _as_fields(record: Any, row: int) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list) and record and all(isinstance(each, Mapping) for each in record):
        return {"messages": record}
    raise StreambankError(
        f"Row {row} is a {type(record).__name__}. Each row must be a dict, a string, or a list of messages."
    )


def _require_few(rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise StreambankError(f"There are more than {MAX_ROWS:,} rows. Split them, and add each part with append=True.")
    if rows * columns > MAX_CELLS:
        raise StreambankError(
            f"The rows have more than {MAX_CELLS:,} cells, in {columns:,} columns. Drop the columns that you don't "
            "need, or split the rows and add each part with append=True."
        )


def _flatten(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if not isinstance(value, str) and isinstance(value, Mapping):  # the first test is far quicker
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", plain(value)
