"""Templates: text or chat messages with named spans, filled from rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from streambank.errors import StreambankError
from streambank.inputs.chat import Chat, Message, Range
from streambank.inputs.rows import Rows

T = TypeVar("T")
TemplateLike = str | Sequence[Mapping[str, str]]
_PIECE = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}=]+)(?:=(?P<text>(?:[^{}]|\{\{|\}\}(?=[^{]*\}))*))?\}|[{}]")


class Piece(NamedTuple):
    span: str | None
    column: str | None
    text: str


class Filled(NamedTuple):
    """One row's prompt. Ranges are of characters."""

    text: str
    spans: dict[str, Range]
    from_row: Sequence[Range]
    unplaced: Sequence[str] = ()  # text of the row that stands somewhere outside `from_row`


def each_row(step: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """`step` of each row's items, with the row's number put before any error."""
    found = []
    for row, items in enumerate(zip(*columns)):
        try:
            found.append(step(*items))
        except StreambankError as error:
            raise StreambankError(f"In row {row}, {error}") from None
    return found


def _parse(text: str) -> list[Piece]:
    pieces, at = [], 0
    for match in _PIECE.finditer(text):
        pieces.append(Piece(None, None, text[at : match.start()]))
        at = match.end()
        if name := (match["name"] or "").strip():
            literal = match["text"]
            pieces.append(Piece(name, name if literal is None else None, re.sub(r"([{}])\1", r"\1", literal or "")))
        elif match[0] in ("{{", "}}"):
            pieces.append(Piece(None, None, match[0][0]))
        else:
            raise StreambankError(
                f"The template has a stray {match[0]!r} at character {match.start()}. "
                "Write {column} or {NAME=text}, and double a brace to mean the brace itself."
            )
    return [*pieces, Piece(None, None, text[at:])]


class Template:
    """`{column}` is a span filled from the row; `{NAME=text}` is a span of literal text."""

    def __init__(self, template: TemplateLike) -> None:
        self.is_chat = not isinstance(template, str)
        messages: Any = [{"role": "", "content": template}] if isinstance(template, str) else template
        if (
            not isinstance(messages, Sequence)
            or not messages
            or not all(
                isinstance(m, Mapping) and set(m) == {"role", "content"} and isinstance(m["content"], str)
                for m in messages
            )
        ):
            raise StreambankError("A template is a string, or a list of messages that each have a role and a content.")
        self.source = template if isinstance(template, str) else [dict(message) for message in messages]
        self.roles = [message["role"] for message in messages]
        self.messages = [_parse(message["content"]) for message in messages]
        self.pieces = [piece for message in self.messages for piece in message if piece.span is not None]
        names = [str(piece.span) for piece in self.pieces]
        if "tokens" in names:
            raise StreambankError(
                "`tokens` names the whole prompt, so it can't name a span. Rename that span or column."
            )
        counts = Counter(names)
        self.spans = [
            name if counts[name] == 1 else f"{name}#{names[: i + 1].count(name)}" for i, name in enumerate(names)
        ]
        self.columns = list(dict.fromkeys(piece.column for piece in self.pieces if piece.column))

    def check(self, rows: Rows) -> None:
        for column in self.columns:
            rows.find(column)

    def fill(self, rows: Rows, chat: Chat | None = None) -> list[Filled]:
        rows = rows.with_items(self.columns)
        values = {column: rows.text(column) for column in self.columns}

        def filled(row: int) -> Filled:
            contents = [_fill(message, values, row) for message in self.messages]
            if chat is None:
                text, ranges = contents[0]
            else:
                text, ranges = chat.render([Message({"role": role}, *each) for role, each in zip(self.roles, contents)])
            from_row = [characters for characters, piece in zip(ranges, self.pieces) if piece.column]
            return Filled(text, dict(zip(self.spans, ranges)), from_row)

        return each_row(filled, range(len(rows)))


def _fill(pieces: Sequence[Piece], values: Mapping[str, Sequence[str]], row: int) -> tuple[str, list[Range]]:
    parts, spans, at = [], [], 0
    for span, column, text in pieces:
        parts.append(values[column][row] if column else text)
        if span is not None:
            spans.append((at, at + len(parts[-1])))
        at += len(parts[-1])
    return "".join(parts), spans
