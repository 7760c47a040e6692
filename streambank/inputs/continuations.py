"""Text that follows a prompt. Many tokenizers treat the start of a text in a way of their own, so it is never alone."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
import xarray as xr

from streambank.errors import StreambankError
from streambank.inputs.tokenizer import Tokenizer

Tokens = tuple[int, ...]
CONTEXT_TOKENS = 8  # of the prompt's end, tokenised again with a choice: no tokenizer's merges reach back further
CHARACTER_BYTES = 4  # the most in UTF-8, and so the most tokens that one character takes
BROKEN = "\ufffd"  # what a part of a character decodes to


class Continuations:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.anchor = self._encode("a")[-1:]  # a word, after which no decoder drops a space
        self.anchor_length = len(tokenizer.decode(self.anchor))

    def _encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.backend.encode(text, add_special_tokens=False).ids)

    def text(self, ids: Sequence[int]) -> str:
        """What these tokens add to a text, with any space that they begin with."""
        return self.tokenizer.decode([*self.anchor, *ids])[self.anchor_length :]

    def token_text(self, prompt: np.ndarray, place: int) -> str:
        """The text of one of a prompt's tokens. One that holds part of a character is shown with all of it."""
        for before, after in sorted(product(range(CHARACTER_BYTES), repeat=2), key=sum):
            text = self.text(prompt[max(place - before, 0) : place + after + 1].tolist())
            if BROKEN not in text:
                return text
        return self.text([int(prompt[place])])

    def pieces_of(self, texts: Sequence[str]) -> dict[int, str]:
        """The text of each token that can hold all or part of one of these texts."""
        if not texts:
            return {}
        backend = self.tokenizer.backend
        decoded = backend.decode_batch([[*self.anchor, i] for i in range(backend.get_vocab_size())], False)
        starts = tuple(text[:n] for text in texts for n in range(1, len(text)))
        ends = tuple(text[n:] for text in texts for n in range(1, len(text)))
        pieces = (each[self.anchor_length :] for each in decoded)
        return {
            token: piece
            for token, piece in enumerate(pieces)
            if piece.endswith(starts) or piece.startswith(ends) or any(t in piece or piece in t for t in texts)
        }

    def tokenize(
        self, prompts: Sequence[np.ndarray], choices: Sequence[Sequence[str]], trials: xr.Dataset
    ) -> list[tuple[Tokens, ...]]:
        """Each trial's choices, as the tokens that they would be after its prompt."""
        is_chat = not isinstance(trials.attrs.get("template"), str) and self.tokenizer.source.chat_template
        opening, space = self._before_reply() if is_chat else ("", "")

        @cache
        def joined(end: Tokens, texts: tuple[str, ...]) -> tuple[Tokens, ...]:
            context = self.tokenizer.decode(end)
            lead = space if context.endswith(opening) or opening.endswith(context) else ""
            return tuple(self._after(context, text if text[:1].isspace() else lead + text) for text in texts)

        return [joined(tuple(prompt[-CONTEXT_TOKENS:].tolist()), tuple(own)) for prompt, own in zip(prompts, choices)]

    def _before_reply(self) -> tuple[str, str]:
        """How a chat that awaits a reply ends, and any space that the template puts between that and the reply."""
        from jinja2 import TemplateError

        chat = [{"role": "user", "content": "\ue000"}, {"role": "assistant", "content": "\ue001"}]
        try:
            waiting = self.tokenizer.source.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
            replied = self.tokenizer.source.apply_chat_template(chat, tokenize=False)
        except (TemplateError, ValueError):  # it wants another form of chat, and says nothing of this one's spaces
            return "", ""
        space = re.match(rf"{re.escape(waiting)}(\s+)\ue001", replied)
        return waiting.rpartition("\ue000")[2], space[1] if space else ""

    def _after(self, context: str, choice: str) -> Tokens:
        before, both = self._encode(context), self._encode(context + choice)
        if both[: len(before)] != before:
            word = context.rstrip()
            if gap := context[len(word) :]:
                remedy = f"End the prompt before its last {gap!r}, and begin each choice with that: {gap + choice!r}."
            else:
                remedy = f"Begin the choice with a space, as in {' ' + choice!r}, or move the prompt's end into it."
            raise StreambankError(
                f"The choice {choice!r} would merge with the last token of a prompt that ends {context[-30:]!r}, so "
                f"the model is never asked for it. {remedy}"
            )
        tokens, source = both[len(before) :], self.tokenizer.source
        if not tokens or (source.unk_token_id in tokens and source.unk_token not in choice):
            raise StreambankError(f"The choice {choice!r} is empty, or not in this model's vocabulary. Use other text.")
        return tokens
