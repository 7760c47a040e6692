"""Control tokens in the user's rows stay text. These are the cases in which that may not be meant, or can't be done."""

import re
from collections.abc import Sequence

from streambank.errors import StreambankError
from streambank.inputs.chat import DEFAULT_DATE, Chat
from streambank.inputs.templates import Filled
from streambank.inputs.tokenizer import Tokenizer


def refuse_unplaced_controls(tokenizer: Tokenizer, prompt: Filled) -> None:
    """Where the row's text can't be told from the chat template's, a control token in it can't be kept as text."""
    for text in prompt.unplaced:
        if control := tokenizer.control_pattern.search(text):
            raise StreambankError(
                f"a message holds the control token {control[0]!r} outside its content. Remove it, or pass "
                "control_tokens=True (--control-tokens) to read it as the model's own."
            )


def refuse_rendered_chats(prompts: Sequence[Filled], tokenizer: Tokenizer) -> None:
    """A row that is a whole chat, control tokens and all, may be meant as that chat or as text about one."""
    source, openings = tokenizer.source, None
    for row, prompt in enumerate(prompts):
        if not (controls := tokenizer.controls_in(prompt.text, prompt.from_row)):
            continue
        if openings is None:
            openings = Chat(source, {}, DEFAULT_DATE).openings() if source.chat_template else ()
        if _looks_rendered(prompt, controls, openings, tokenizer):
            raise StreambankError(
                f"Row {row} looks like a prompt that is already rendered: it holds the control token "
                f"{controls[0][0]!r}. Pass control_tokens=True (--control-tokens) to read such tokens as the model's "
                "own, or control_tokens=False (--no-control-tokens) to spell them out as text. "
                "For spans by turn, give the conversation itself, with messages=."
            )


def _looks_rendered(
    prompt: Filled, controls: Sequence[re.Match[str]], openings: tuple[str, ...], tokenizer: Tokenizer
) -> bool:
    """Whether the row's text opens the prompt: as a chat does, with BOS, or with one of several control tokens."""
    bos = tokenizer.source.bos_token or ""

    def has_words_before(index: int) -> bool:
        return bool(tokenizer.control_pattern.sub("", prompt.text[:index]).strip())

    if has_words_before(min(start for start, _ in prompt.from_row)):
        return False
    if prompt.text.removeprefix(bos).lstrip().startswith(openings):
        return True
    return not has_words_before(controls[0].start()) and (len(controls) > 1 or controls[0][0] == bos)
