"""Templates: text or chat messages with named spans, filled from rows."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streambank.errors import StreambankError
from streambank.inputs.rows import Rows

TemplateLike = str | Sequence[Mapping[str, str]]
_PIECE = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}=]+)(?:=(?P<text>(?:[^{}]|\{\{|\}\}(?=[^{]*\}))*))?\}|[{}]")


class Piece(NamedTuple):
    span: str | None
    column: str | None
    text: str


class Filled(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # character ranges, in the order of `Template.spans`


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

    def fill(self, rows: Rows, tokenizer: Any = None) -> list[Filled]:
        rows = rows.with_items(self.columns)
        values = {column: rows.text(column) for column in self.columns}
        filled = ([_fill(message, values, row) for message in self.messages] for row in range(len(rows)))
        if not self.is_chat:
            return [messages[0] for messages in filled]
        chat = _Chat(tokenizer, self.roles)
        return [chat.render(messages) for messages in filled]


def _fill(pieces: Sequence[Piece], values: Mapping[str, Sequence[str]], row: int) -> Filled:
    parts, spans, at = [], [], 0
    for span, column, text in pieces:
        parts.append(values[column][row] if column else text)
        if span is not None:
            spans.append((at, at + len(parts[-1])))
        at += len(parts[-1])
    return Filled("".join(parts), spans)


class _Chat:
    """A model's chat template, with the places at which it puts each message."""

    def __init__(self, tokenizer: Any, roles: Sequence[str]) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise StreambankError("This model has no chat template. Give the template as one string.")
        self.tokenizer, self.roles = tokenizer, roles
        marks = [f"\ue000{i}\ue001" for i in range(len(roles))]
        parts = re.split("(\ue000\\d+\ue001)", self._apply(marks))
        if parts[1::2] != marks:
            raise StreambankError(
                "This model's chat template drops or reorders messages. Give the template as one string."
            )
        self.scaffold = parts[::2]

    def _apply(self, contents: Sequence[str]) -> str:
        from jinja2 import TemplateError

        messages = [{"role": role, "content": content} for role, content in zip(self.roles, contents)]
        is_open = self.roles[-1] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, continue_final_message=is_open, add_generation_prompt=not is_open
            )
        except TemplateError as error:
            raise StreambankError(f"The model's chat template refuses these messages: {error}") from None

    def render(self, messages: Sequence[Filled]) -> Filled:
        text = self._apply([message.text for message in messages])
        spans, at = [], len(self.scaffold[0])
        for (content, inner), following in zip(messages, self.scaffold[1:]):
            # Many chat templates trim a message's ends.
            lead = len(content) - len(content.lstrip())
            forms = [(0, content), (0, content.rstrip()), (lead, content.lstrip()), (lead, content.strip())]
            found = next(((cut, form) for cut, form in forms if text.startswith(form + following, at)), None)
            if found is None:
                raise StreambankError(
                    f"The chat template rewrites the message {content[:60]!r}, so its spans can't be placed. "
                    "Give the template as one string."
                )
            cut, form = found
            spans += [(at + min(max(a - cut, 0), len(form)), at + min(max(b - cut, 0), len(form))) for a, b in inner]
            at += len(form) + len(following)
        return Filled(text, spans)
