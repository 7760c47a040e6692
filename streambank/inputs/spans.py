"""Spans of a prompt's characters: those marked inside others, and the tokens that each holds."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from streambank.errors import StreambankError, listing
from streambank.inputs.chat import Range, visible
from streambank.inputs.positions import split_number
from streambank.inputs.rows import Rows
from streambank.inputs.templates import Filled, each_row
from streambank.inputs.tokenizer import Tokenizer


def _pick(ranges: Sequence[Range], number: int) -> Range | None:
    """The one at a place that counts from 1, or back from -1."""
    return ranges[number - (number > 0)] if abs(number) <= len(ranges) else None


class InnerSpans:
    """The option `inside`: {"subject": "prompt"} marks the column `subject`'s text within the span `prompt`."""

    def __init__(self, inside: Any) -> None:
        if not isinstance(inside, Mapping) or not all(isinstance(name, str) for name in (*inside, *inside.values())):
            raise StreambankError("`inside` maps a column to the span that holds its text: {'subject': 'prompt'}.")
        self.outer = dict(inside)
        self.columns = [split_number(name)[0] for name in inside]

    def mark(self, rows: Rows, prompts: Sequence[Filled]) -> None:
        """Add these spans to each row's prompt."""
        for name, column in zip(self.outer, self.columns):
            each_row(partial(self._mark, name), rows.text(column), prompts)

    def _mark(self, name: str, wanted: str, prompt: Filled) -> None:
        if name in prompt.spans or name == "tokens":
            raise StreambankError(f"{name!r} already names a span. For the one inside, write '{name}#1'.")
        outer, (column, number), wanted = self.outer[name], split_number(name), wanted.strip()
        start, stop = _named_range(prompt.spans, outer)
        if not wanted:
            prompt.spans[name] = start, start
            return
        found = _occurrences(wanted, prompt.text[start:stop])
        if number is None and len(found) > 1:
            raise StreambankError(
                f"{column!r} ({wanted!r:.60}) occurs {len(found)} times in {outer!r}. "
                f"In `inside`, write '{column}#1' for the first or '{column}#-1' for the last."
            )
        if not (picked := _pick(found, number or 1)):
            raise StreambankError(
                f"{name!r} ({wanted!r:.60}) is not in {outer!r} ({prompt.text[start:stop]!r:.80}). "
                "Spell it as it stands there, or drop the row."
            )
        prompt.spans[name] = start + picked[0], start + picked[1]


def _named_range(spans: Mapping[str, Range], name: str) -> Range:
    if name in spans:
        return spans[name]
    stem, number = split_number(name)
    numbered = [characters for each, characters in spans.items() if split_number(each)[0] == stem]
    found = _pick(numbered, number or 1) if number or len(numbered) == 1 else None
    if not found:
        raise StreambankError(f"there is no span {name!r} to look inside. Use one of: {listing(spans)}.")
    return found


def _occurrences(wanted: str, text: str) -> list[Range]:
    """As a whole word, or else anywhere: not every language puts spaces between words."""
    pattern = re.escape(wanted)
    words = [match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", text)]
    return words or [match.span() for match in re.finditer(pattern, text)]


def token_ranges(prompt: Filled, ids: Sequence[int], offsets: Sequence[Range], tokenizer: Tokenizer) -> list[Range]:
    """The tokens of each span: those from its first visible character to its last, or else those of its whitespace."""
    text = prompt.text

    def holds(token: int, start: int, stop: int) -> bool:
        """Whether a token whose offsets overlap these characters really stands for any of them."""
        first, last = offsets[token]
        if ids[token] in tokenizer.space_marks:  # one that the tokenizer invented borrows the next token's offsets
            return token + 1 == len(ids) or offsets[token + 1][0] >= last
        if content := tokenizer.stripping.get(ids[token]):
            at = text.find(content, first, last)
            return at < 0 or (at < stop and start < at + len(content))
        # A space at the end of a span belongs to the word that follows it.
        return not (text[stop - 1] == " " and stop in word_starts and last > stop)

    characters = [visible(text, *span) for span in prompt.spans.values()]
    word_starts = {start for start, stop in characters if start < stop and not text[start].isspace()}
    found = []
    for start, stop in characters:
        first = bisect_right(offsets, start, key=itemgetter(1))
        last = max(first, bisect_left(offsets, stop, key=itemgetter(0))) if start < stop else first
        while first < last and not holds(first, start, stop):
            first += 1
        while first < last and not holds(last - 1, start, stop):
            last -= 1
        found.append((first, last))
    return found
