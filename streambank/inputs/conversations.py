"""A column of conversations, in OpenAI's or ShareGPT's form, as prompts with a span for each message."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from streambank.errors import StreambankError, listing
from streambank.inputs.cells import Typed, as_list, plain
from streambank.inputs.chat import Chat, Message
from streambank.inputs.rows import Rows
from streambank.inputs.templates import Filled, each_row

_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
}


class Conversations:
    """Stands in for a `Template`, where each row has its own messages."""

    is_chat = True

    def __init__(self, column: Any) -> None:
        if not isinstance(column, str):
            raise StreambankError(
                "`messages` is the name of a column that holds each row's conversation. "
                "Give one list of messages for all rows as template=."
            )
        self.columns = [column]

    def check(self, rows: Rows) -> None:
        each_row(lambda cell: _messages(cell, self.columns[0]), self._cells(rows))

    def fill(self, rows: Rows, chat: Chat | None) -> list[Filled]:
        assert chat is not None
        return each_row(lambda cell: _render(_messages(cell, self.columns[0]), chat), self._cells(rows))

    def _cells(self, rows: Rows) -> list[Any]:
        return rows.columns[rows.find(self.columns[0])]


def _render(messages: list[Message], chat: Chat) -> Filled:
    text, ranges = chat.render(messages)
    turns: Counter[str] = Counter()
    spans = {}
    for message, characters in zip(messages, ranges):
        role = message.fields["role"]
        turns[role] += 1
        spans[f"{role}#{turns[role]}"] = characters
    # Reasoning and tool calls have no spans, but are the row's text too.
    others = [other for message in messages for other in _texts(message.fields)]
    return Filled(text, spans, ranges, others)


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping | list):
        return [text for each in (value.values() if isinstance(value, Mapping) else value) for text in _texts(each)]
    return [value] if isinstance(value, str) else []


def _messages(cell: Any, column: str) -> list[Message]:
    items = as_list(cell)
    if not items or not all(isinstance(item, Mapping) for item in items):
        raise StreambankError(
            f"{column!r} is {cell!r:.60}, and not a list of messages that each have a role and a content. "
            "Fix it, or drop the row."
        )
    return [_message(item) for item in items]


def _message(item: Mapping[str, Any]) -> Message:
    fields = {key: value for key, value in item.items() if plain(value) is not None}  # Parquet fills gaps with None
    if "role" not in fields and "from" in fields:
        speaker = fields.pop("from")
        if str(speaker).lower() not in _SHAREGPT_ROLES:
            raise StreambankError(f"a message is from {speaker!r}. Use one of: {listing(_SHAREGPT_ROLES)}.")
        fields |= {"role": _SHAREGPT_ROLES[str(speaker).lower()], "content": fields.pop("value", None)}
    content = plain(fields.pop("content", None))
    if not isinstance(fields.get("role"), str) or (content is None and "tool_calls" not in fields):
        raise StreambankError(
            f"the message {dict(item)!r:.80} lacks its speaker or its text. "
            "Give each a role and a content, or ShareGPT's from and value."
        )
    text = None if content is None else _content(content)
    return Message(_as_data(fields), text, [(0, len(text or ""))])


def _content(content: Any) -> str:
    """A message's text. OpenAI's form may give it in parts."""
    if not isinstance(content, list | Mapping):
        return str(content)
    parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if isinstance(content, Mapping) or not all(isinstance(part, str) for part in parts):
        raise StreambankError(f"a message holds {content!r:.60}, which is not all text. Keep only its text.")
    return "".join(map(str, parts))


def _as_data(value: Any) -> Any:
    """A tool call's arguments as `json.load` would give them, for the chat template to print."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {key: _as_data(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_data(each) for each in value]
    return float(value) if isinstance(value, Typed) else value
