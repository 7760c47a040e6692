"""A model's chat template, applied by transformers, and the place at which it puts each message's text."""

import datetime
import difflib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from streambank.errors import StreambankError, listing

Range = tuple[int, int]
DEFAULT_DATE = datetime.date(2024, 7, 26)  # what Llama 3's templates print where they have no clock
_PROMPTS_REPLY = "add_generation_prompt"
_ARGUMENTS = {_PROMPTS_REPLY, "continue_final_message", "chat_template"}  # for transformers, not for the template
_TAG = re.compile("\U000ff000(\\d+)\U000ff001")  # private-use characters, which no template looks for


class Message(NamedTuple):
    fields: Mapping[str, Any]  # all but the content: the role, and perhaps tool calls
    text: str | None
    spans: Sequence[Range]  # characters of `text`


def visible(text: str, start: int, stop: int) -> Range:
    """A range without the whitespace at its ends, unless that is all it has."""
    part = text[start:stop]
    if not part.strip():
        return start, stop
    return stop - len(part.lstrip()), start + len(part.rstrip())


class Chat:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], date: datetime.date) -> None:
        if not (getattr(tokenizer, "chat_template", None) or options.get("chat_template")):
            raise StreambankError("This model has no chat template. Give the template as one string.")
        self.tokenizer = tokenizer
        try:
            source = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        except ValueError:
            raise StreambankError(
                f"This model has the chat templates {listing(tokenizer.chat_template)}, and no default. "
                "Name one, as in chat={'chat_template': ...}."
            ) from None
        _require_read(options, source)
        self.is_dated = "strftime_now" in source
        self.options = {**options, "chat_template": _stopped_clock(source, date) + source if self.is_dated else source}

    def openings(self) -> tuple[str, ...]:
        """The first words of a rendered conversation, after any BOS."""
        found = []
        for roles in (["user"], ["system", "user"]):
            with suppress(StreambankError):
                text = self.apply([{"role": role} for role in roles], [_tag(0)] * len(roles))
                found += text.partition(_tag(0))[0].removeprefix(self.tokenizer.bos_token or "").split()[:1]
        return tuple(found)

    def render(self, messages: Sequence[Message]) -> tuple[str, list[Range]]:
        """The whole text, and the characters of each message's spans in it."""
        rendered = _Rendered(self, messages)
        return rendered.text, [span for number in range(len(messages)) for span in rendered.spans(number)]

    def apply(self, fields: Sequence[Mapping[str, Any]], contents: Sequence[str | None]) -> str:
        from jinja2 import TemplateError

        messages = [{**others, "content": content} for others, content in zip(fields, contents)]
        has_reply = fields[-1]["role"] == "assistant"
        can_continue = has_reply and contents[-1] is not None and not fields[-1].get("tool_calls")
        is_open = self.options.get("continue_final_message", can_continue and not self.options.get(_PROMPTS_REPLY))
        ending = {"continue_final_message": is_open, _PROMPTS_REPLY: not has_reply and not is_open}
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **ending | self.options)
        except (TemplateError, TypeError, ValueError) as error:
            if is_open and "does not appear in the chat" in str(error):
                raise StreambankError(
                    "the chat template drops or rewrites part of the last message, such as its thinking, so that "
                    "it can't be left open. Remove that part, or pass chat={'continue_final_message': False}."
                ) from None
            raise StreambankError(f"the model's chat template refuses these messages: {error}") from None


class _Rendered:
    """One conversation's text, and where each of its messages ends in it."""

    def __init__(self, chat: Chat, messages: Sequence[Message]) -> None:
        self.messages, self.contents = messages, [message.text for message in messages]
        self.with_contents = partial(chat.apply, [message.fields for message in messages])
        self.text = self.with_contents(self.contents)
        self.ends = self._find_ends()

    def _find_ends(self) -> dict[int, int]:
        """Where each message's visible text ends, found by rendering again with a tag at each end.

        The tags count only if they change nothing else: a template may treat an empty message in its own way.
        """
        cores = {i: content.strip() for i, content in enumerate(self.contents) if content is not None}
        spoken = {i: core for i, core in cores.items() if core}
        for numbers in (cores, spoken):
            tagged = [_with_tag(each or "", i) if i in numbers else each for i, each in enumerate(self.contents)]
            with suppress(StreambankError):
                parts = _TAG.split(self.with_contents(tagged))
                if "".join(parts[::2]) == self.text:
                    return dict(zip(map(int, parts[1::2]), accumulate(map(len, parts[::2]))))
        # The template looks at how a message ends. Text that stands only once in the whole leaves no doubt.
        return {i: self.text.index(core) + len(core) for i, core in spoken.items() if self.text.count(core) == 1}

    def spans(self, number: int) -> list[Range]:
        """The characters of one message's spans."""
        message, content = self.messages[number], self.contents[number] or ""
        if number not in self.ends:
            if content.strip():
                raise _dropped(message, content)
            return [(0, 0)] * len(message.spans)
        place, found = _placing(content, self.text, self.ends[number]), []
        for span in message.spans:
            start, stop = visible(content, *span)
            if not content[start:stop].strip():
                found.append(self._blank_span(number, span, place(start)))
                continue
            first, last = place(start), place(stop - 1)
            if first is None or last is None:
                raise _dropped(message, content[start:stop])
            found.append((first, last + 1))
        return found

    def _blank_span(self, number: int, span: Range, first: int | None) -> Range:
        """A span of whitespace or of nothing, which would start at `first`. It is empty if the template trims it."""
        content, (start, stop), end = self.contents[number] or "", span, self.ends[number]
        if first is None:
            return end, end
        is_kept = start < stop and self.text.startswith(content[start:stop], first)
        if is_kept and not (content[:start].strip() and content[stop:].strip()):
            # At a message's edge, the template's own whitespace may stand where the span would.
            without = [*self.contents[:number], content[:start] + content[stop:], *self.contents[number + 1 :]]
            is_kept = self.with_contents(without) != self.text
        if is_kept:
            return first, first + stop - start
        edge = min(max(first, end - len(content.strip())), end)
        return edge, edge


def _tag(number: int) -> str:
    return f"\U000ff000{number}\U000ff001"


def _with_tag(content: str, number: int) -> str:
    end = len(content.rstrip())
    return content[:end] + _tag(number) + content[end:]


def _dropped(message: Message, lost: str) -> StreambankError:
    return StreambankError(
        f"the chat template drops or rewrites the {message.fields['role']}'s text {lost[:60]!r}, so that it can't be "
        "placed. Remove what is dropped, such as an earlier turn's thinking, or give the template as one string."
    )


def _placing(content: str, text: str, end: int) -> Callable[[int], int | None]:
    """Where each character of a message stands in the whole text, in which its visible part ends at `end`."""
    core, shift = content.strip(), end - len(content.rstrip())
    if text.endswith(core, 0, end):
        return lambda index: index + shift
    # Templates change the whitespace around a thinking block, and quote a tool's answer as JSON.
    places, at = {}, end
    for index in reversed(range(len(content.rstrip()))):
        character = content[index]
        while not character.isspace() and at and text[at - 1].isspace():
            at -= 1
        forms = json.dumps(character, ensure_ascii=False)[1:-1], character
        if form := next((form for form in forms if text.endswith(form, 0, at)), None):
            places[index] = at - 1
            at -= len(form)
        elif not character.isspace():
            break
    return places.get


def _stopped_clock(source: str, date: datetime.date) -> str:
    """A Jinja macro that takes the place of transformers' clock. A function can't be passed to a template."""
    codes = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _require_read(options: Mapping[str, Any], source: str) -> None:
    """Refuse an option that the template never reads, which would otherwise be dropped in silence."""
    words = set(re.findall(r"\w+", source))
    for name, value in options.items():
        is_met = name == "enable_thinking" and not value and "think" not in source  # it has none to turn off
        if name not in words and name not in _ARGUMENTS and not is_met:
            close = difflib.get_close_matches(name, sorted(words | _ARGUMENTS))
            remedy = f"Did you mean {listing(close)}?" if close else "Leave it out of `chat`."
            raise StreambankError(f"This model's chat template has no option {name!r}. {remedy}")
