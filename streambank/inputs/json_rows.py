"""Rows from JSON: an array, values one after another as in JSON Lines, or an object that wraps one array."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TextIO

from streambank.errors import StreambankError, listing
from streambank.inputs.cells import Typed

_CHUNK = 1 << 16  # characters read at a time
_LONGEST_WORD = 16  # text that is cut within `-Infinity` or a pair of \u escapes fails up to this far before the cut
_VISIBLE = re.compile(r"\S")


def read_json(path: Path, opener: Callable[[], AbstractContextManager[TextIO]], one_per_line: bool) -> Iterator[Any]:
    with opener() as stream:
        scanner = _Scanner(path, stream)
        if not scanner.peek():
            return
        if scanner.peek() == "[" and not one_per_line:
            yield from scanner.items()
            if scanner.peek():
                raise scanner.invalid("more text after the array")
            return
        first = scanner.value()
        if not scanner.peek() and isinstance(first, list):
            yield from first
        elif not scanner.peek() and isinstance(first, dict) and not one_per_line:
            yield from _unwrapped(path, first)
        else:
            yield first
            while scanner.peek():
                yield scanner.value()


def _unwrapped(path: Path, whole: dict[str, Any]) -> list[Any]:
    lists = [value for value in whole.values() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if len(lists) != 1:
        raise StreambankError(
            f"{path} is one JSON object, with keys {listing(whole)}, and not one list of rows. "
            "Save the rows as a JSON array of objects, or as JSON Lines."
        )
    return lists[0]


class _Scanner:
    """Decodes one value at a time, holding little more of the file than that value."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path, self.stream = path, stream
        self.decoder = json.JSONDecoder(parse_float=Typed)
        self.text, self.at, self.lines_before = "", 0, 0

    def peek(self) -> str:
        """Move to the next visible character, and give it; "" at the end of the file."""
        while not (found := _VISIBLE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.at = self.decoder.raw_decode(self.text, self.at)
                return value
            except json.JSONDecodeError as error:
                may_be_cut = error.pos >= len(self.text) - _LONGEST_WORD or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    self.at = error.pos
                    raise self.invalid(error.msg) from None
            except (RecursionError, ValueError) as error:  # nested too deeply, or a number of thousands of digits
                raise self.invalid(str(error)) from None

    def items(self) -> Iterator[Any]:
        """The items of the array that starts here."""
        self.at += 1
        if self.peek() != "]":
            yield self.value()
        while self.peek() == ",":
            self.at += 1
            yield self.value()
        if self.peek() != "]":
            raise self.invalid("Expecting ',' or ']'")
        self.at += 1

    def invalid(self, fault: str) -> StreambankError:
        line = self.lines_before + self.text.count("\n", 0, self.at) + 1
        return StreambankError(f"{self.path} is not valid JSON at line {line}: {fault}. Fix that line.")

    def _read_more(self) -> bool:
        # A long value is decoded again after each read, so reads grow with it to keep the total linear.
        more = self.stream.read(max(_CHUNK, 3 * (len(self.text) - self.at)))
        if more:
            self.lines_before += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
