"""Rows from a file or a Hugging Face dataset, one at a time, so that only those that are wanted are read."""

import datetime
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from streambank.errors import StreambankError, listing
from streambank.inputs.json_rows import read_json
from streambank.inputs.tables import read_delimited, read_grid

MAX_FILE_BYTES = 1 << 30  # once decompressed; rows of short text take about four times their size in memory
_DELIMITED = (".csv", ".tsv", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
_FORMATS = (*_DELIMITED, *_JSON, *_WORKBOOKS, ".parquet")
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_PARQUET_BATCH = 1024  # rows: few enough that long texts fit in memory, and that a small limit reads little


@dataclass(frozen=True)
class Reading:
    """The options of `read_rows`."""

    columns: Sequence[str] | None
    encoding: str
    limit: int | None
    sheet: str | None
    needs: Sequence[str]


def _endings(path: Path) -> tuple[str, str | None]:
    """A file's format and its compression: (".csv", "gzip") for rows.csv.gz."""
    codec = _CODECS.get(path.suffix.lower())
    return (Path(path.stem) if codec else path).suffix.lower(), codec


def is_json(name: str) -> bool:
    return _endings(Path(name))[0] in _JSON


def read_named(name: str, reading: Reading) -> Iterable[Any]:
    path = Path(name).expanduser()
    suffix, codec = _endings(path)
    if not path.exists() and name.lower() in ("triviaqa", "trivia_qa", "mandarjoshi/trivia_qa"):
        return _read_hub("mandarjoshi/trivia_qa", "rc.nocontext", "validation")
    if not path.exists() and suffix not in _FORMATS and re.fullmatch(r"[\w-]+/[\w.-]+(:[\w.-]*){0,2}", name):
        return _read_hub(*name.split(":"))
    if not path.is_file():
        raise StreambankError(
            f"There is no file {name}. Give a file, or a Hugging Face dataset as owner/name:config:split."
        )
    if suffix not in (_DELIMITED + _JSON if codec else _FORMATS):
        raise StreambankError(
            f"Can't read {name}. Save it with one of these endings: {listing(_FORMATS)}. "
            f"A text file's may be followed by {listing(_CODECS)}."
        )
    if reading.limit is None:
        _require_small(path, path.stat().st_size)
    if reading.columns and suffix not in _DELIMITED + _WORKBOOKS:
        raise StreambankError(f"{name} names its own columns. Drop columns= (--columns), which is for tables.")
    if reading.sheet is not None and suffix not in _WORKBOOKS:
        raise StreambankError(f"{name} has no sheets. Drop sheet= (--sheet), which is for Excel workbooks.")
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in _WORKBOOKS:
        return _read_workbook(path, reading)
    opener = partial(_open_text, path, codec, reading.encoding)
    if suffix in _JSON:
        return read_json(path, opener, one_per_line=suffix != ".json")
    usual = "\t" if suffix == ".tsv" else ","
    return read_delimited(path, opener, usual, reading.columns, reading.needs, reading.limit)


def _require_small(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise StreambankError(
            f"{path} holds over {MAX_FILE_BYTES >> 30} GiB. Take its first rows with limit= (--limit), or split it "
            "and add each part with append=True."
        )


class _Capped(io.RawIOBase):
    """A stream that refuses to go past the size limit, which a compressed file's own size does not show."""

    def __init__(self, path: Path, stream: Any) -> None:
        self.path, self.stream, self.size = path, stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.stream.readinto(buffer)
        self.size += count
        _require_small(self.path, self.size)
        return count


@contextmanager
def _open_text(path: Path, codec: str | None, encoding: str) -> Iterator[TextIO]:
    import pyarrow

    try:
        with pyarrow.input_stream(str(path), compression=codec) as stream:
            yield io.TextIOWrapper(io.BufferedReader(_Capped(path, stream)), encoding)
    except (UnicodeError, LookupError) as error:
        raise StreambankError(
            f"Can't read {path} as {encoding}: {error}. Save it as UTF-8, or name its encoding with "
            "encoding= (--encoding)."
        ) from None
    except OSError as error:
        raise StreambankError(
            f"Can't read {path}: {error}. Check that the file is whole, and is what its ending says."
        ) from None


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

    size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH):
            size += batch.nbytes
            _require_small(path, size)
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise StreambankError(f"{path} is not a readable Parquet file: {error}. Save it again.") from None


def _read_workbook(path: Path, reading: Reading) -> Iterator[Any]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # they are about styles, which we don't read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet = _pick_sheet(path, book, reading.sheet)
            yield from read_grid(path, _sheet_lines(sheet), reading.columns, reading.needs)
    except (BadZipFile, KeyError, OSError, ParseError) as error:
        raise StreambankError(f"{path} is not a readable Excel workbook: {error}. Save it again as .xlsx.") from None


def _pick_sheet(path: Path, book: Any, name: str | None) -> Any:
    if name is None:
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        found = [sheet for sheet in shown if any(map(any, _sheet_lines(sheet)))] or shown[:1]
    else:
        found = [sheet for sheet in book.worksheets if sheet.title == name]
    if len(found) != 1:
        raise StreambankError(
            f"{path} has the sheets {listing(map(repr, book.sheetnames))}. Name one with sheet= (--sheet)."
        )
    return found[0]


def _sheet_lines(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    return ([_as_shown(cell) for cell in cells] for cells in sheet.iter_rows())


def _as_shown(cell: Any) -> str:
    """A cell as text, with the zeros of a format such as 000 or 0.00, but never rounded."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and re.fullmatch(r"0+(\.0+)?", zeros := cell.number_format):
        padded = f"{value:0{len(zeros)}.{len(zeros.partition('.')[2])}f}"
        return padded if float(padded) == value else str(value)
    return str(value)
