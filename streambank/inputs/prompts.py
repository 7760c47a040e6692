"""Rows and the prompt options, tokenised once, whole, as the model would see them."""

import datetime
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, listing
from streambank.inputs.chat import DEFAULT_DATE, Chat
from streambank.inputs.control_tokens import refuse_rendered_chats, refuse_unplaced_controls
from streambank.inputs.conversations import Conversations
from streambank.inputs.given_tokens import given_prompts, require_tokens
from streambank.inputs.labels import labels_of, spellings_of
from streambank.inputs.positions import ABSENT
from streambank.inputs.rows import Rows, read_rows
from streambank.inputs.spans import InnerSpans, token_ranges
from streambank.inputs.templates import Filled, Template, each_row
from streambank.inputs.tokenised import Prompts, require_fits, token_rows
from streambank.inputs.tokenizer import Tokenizer
from streambank.options import PromptOptions, pick
from streambank.workers.model.spec import ModelSpec

__all__ = ["Prompting", "Prompts", "require_fits", "token_rows"]
MAX_PROMPT_CHARACTERS = 1_000_000
_MOST_SPANS = 100_000_000  # over all rows, each of which has room for every name: 1.6 GB
_BATCH = 512  # prompts encoded at once: enough to use every core, while their offsets take little memory


class Prompting:
    """How rows become prompts: all that `PromptOptions` says, checked before any model is touched."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.given = {name: value for name, value in pick(options, PromptOptions).items() if value is not None}
        self.form = _form(self.given.get("template"), self.given.get("messages"))
        if not self.form.is_chat and (self.given.get("chat") or self.given.get("chat_date")):
            raise StreambankError(
                "`chat` and `chat_date` are for the model's chat template. Give messages=, or a template that is a "
                "list of messages."
            )
        self.chat_options = _as_json(self.given.get("chat", {}))
        self.date = _as_date(self.given.get("chat_date", DEFAULT_DATE))
        self.inner = InnerSpans(self.given.get("inside", {}))
        self.bos, self.control_tokens = self.given.get("bos"), self.given.get("control_tokens")
        self.inherited: dict[str, Any] | None = None  # the attributes of rows that were tokens already

    @classmethod
    def recorded(cls, attrs: Mapping[str, Any]) -> "Prompting":
        """The prompting that gave trials these attributes."""
        return cls(attrs)

    @property
    def columns(self) -> list[str]:
        """The columns that the prompts need."""
        return list(dict.fromkeys([*self.form.columns, *self.inner.columns]))

    @property
    def attrs(self) -> dict[str, Any]:
        """What trials and stores say of it."""
        if self.inherited is not None:
            return self.inherited
        found = {
            "template": self.form.source if isinstance(self.form, Template) else None,
            "messages": self.given.get("messages"),
            "chat": self.chat_options or None,
            "chat_date": self.date.isoformat() if self.form.is_chat else None,
            "inside": self.inner.outer or None,
            "control_tokens": self.control_tokens,
        }
        return {name: value for name, value in found.items() if value is not None}

    def settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """What must be equal for a store to be resumed, or appended to."""
        if self.inherited is not None:
            return self.inherited | {"given_tokens": True}
        found, chat = self.attrs, self._chat(tokenizer)
        if chat and not chat.is_dated:
            del found["chat_date"]
        if not self.control_tokens:
            found.pop("control_tokens", None)
        return found | {"bos": tokenizer.prefix(self.bos, self.form.is_chat)}

    def read(self, source: Any) -> Rows | xr.Dataset:
        """The rows, checked to have the columns that the prompts need; or trials, checked to have their tokens."""
        if isinstance(source, xr.Dataset):
            if self.given:
                raise StreambankError(
                    f"These trials already have their tokens, so {listing(self.given)} can't apply. Leave that out; "
                    "or, to build new prompts from their labels, pass a DataFrame of those."
                )
            self.inherited = pick(source.attrs, PromptOptions)
            return require_tokens(source)
        rows = read_rows(source, needs=self.columns).with_items(self.columns)
        self.form.check(rows)
        for column in self.inner.columns:
            rows.find(column)
        return rows

    def build(self, rows: Rows | xr.Dataset, tokenizer: Tokenizer, spec: ModelSpec, room: int = 0) -> Prompts:
        """The prompts of what `read` gave. `room` is how many tokens will be generated after each."""
        if isinstance(rows, xr.Dataset):
            return given_prompts(rows, tokenizer, spec, room)
        filled = self.form.fill(rows, self._chat(tokenizer))
        each_row(_require_short, filled)
        self.inner.mark(rows, filled)
        if self.control_tokens:
            filled = [prompt._replace(from_row=()) for prompt in filled]
        elif self.form.is_chat:
            each_row(partial(refuse_unplaced_controls, tokenizer), filled)
        elif self.control_tokens is None:
            refuse_rendered_chats(filled, tokenizer)
        tokens, names, spans = _tokenise(filled, tokenizer, tokenizer.prefix(self.bos, self.form.is_chat), spec, room)
        labels = labels_of(rows, {rows.find(column) for column in self.columns})
        return Prompts(tokens, names, spans, labels, spellings_of(rows, labels), tuple(self.inner.outer))

    def _chat(self, tokenizer: Tokenizer) -> Chat | None:
        return Chat(tokenizer.source, self.chat_options, self.date) if self.form.is_chat else None


def _form(template: Any, messages: Any) -> Template | Conversations:
    if messages is None:
        return Template("{text}" if template is None else template)
    if template is not None:
        raise StreambankError("Give `template` or `messages`, not both: each row's messages are its whole prompt.")
    return Conversations(messages)


def _as_json(options: Any) -> dict[str, Any]:
    """The chat template's options, as a store records them."""
    try:
        return json.loads(json.dumps({**options}))
    except (TypeError, ValueError):
        raise StreambankError(
            "`chat` is a mapping of the chat template's options, such as {'enable_thinking': False}, with values that "
            "JSON can hold. Give a tool as its JSON schema."
        ) from None


def _as_date(date: Any) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(date))
    except ValueError:
        raise StreambankError(f"`chat_date` is {date!r}. Give a day, as in '2025-01-31'.") from None


def _require_short(prompt: Filled) -> None:
    if len(prompt.text) > MAX_PROMPT_CHARACTERS:
        raise StreambankError(
            f"the prompt has {len(prompt.text):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
        )


def _tokenise(
    prompts: Sequence[Filled], tokenizer: Tokenizer, prefix: list[int], spec: ModelSpec, room: int
) -> tuple[list[np.ndarray], list[str], np.ndarray]:
    """Each prompt's ids, the names of all their spans, and those spans' tokens (trial, span, 2)."""
    names = list(dict.fromkeys(name for prompt in prompts for name in prompt.spans))
    if len(prompts) * len(names) > _MOST_SPANS:
        raise StreambankError(
            f"{len(prompts):,} rows with up to {len(names):,} spans each are too many. Drop the longest conversations."
        )
    numbers = {name: number for number, name in enumerate(names)}
    tokens, spans = [], np.full((len(prompts), len(names), 2), ABSENT, np.int64)
    for at in range(0, len(prompts), _BATCH):
        batch = prompts[at : at + _BATCH]
        try:
            encoded = tokenizer.encode([prompt.text for prompt in batch], [prompt.from_row for prompt in batch])
        except TypeError:
            raise StreambankError(
                f"A row among {at} to {at + len(batch) - 1} holds a broken Unicode character. Remove it."
            ) from None
        for row, ((ids, offsets), prompt) in enumerate(zip(encoded, batch), at):
            lead = [] if ids[: len(prefix)] == prefix else prefix
            tokens.append(np.array(lead + ids, np.int32))
            require_fits(row, tokens[-1], spec, room)
            for name, (first, last) in zip(prompt.spans, token_ranges(prompt, ids, offsets, tokenizer)):
                spans[row, numbers[name]] = first + len(lead), last + len(lead)
    return tokens, names, spans
