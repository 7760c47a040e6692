"""A model's tokenizer, set up so that offsets are exact and row text never becomes a control token."""

import copy
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import xxhash

from streambank.errors import StreambankError
from streambank.inputs.chat import Range
from streambank.workers.model.spec import ModelSpec

_SPACE_MARKS = ("▁", "Ġ", " ")  # a lone space, in SentencePiece's, byte-level and plain vocabularies


class Tokenizer:
    def __init__(self, source: Any) -> None:
        if not hasattr(source, "backend_tokenizer"):
            raise StreambankError("This tokenizer gives no character offsets. Use a fast one (with a tokenizer.json).")
        self.source = source
        self.backend = copy.deepcopy(source.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = False
        self.backend.post_processor = None  # it may trim spaces off the offsets
        probe = source("a", return_special_tokens_mask=True)
        if 0 not in probe["special_tokens_mask"]:
            raise StreambankError(
                f"The tokenizer of {source.name_or_path} is empty. Save the tokenizer with the model."
            )
        self.opening = probe["input_ids"][: probe["special_tokens_mask"].index(0)]
        added = self.backend.get_added_tokens_decoder()
        self.control = {t.content: (i, t) for i, t in added.items() if t.special}
        # Tokens whose offsets may take in the whitespace beside them.
        self.stripping = {i: t.content for i, t in added.items() if t.lstrip or t.rstrip or t.normalized}
        self.space_marks = {self.backend.token_to_id(mark) for mark in _SPACE_MARKS} - {None}
        names = sorted(self.control, key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def decode(self, ids: Sequence[int], keep_control: bool = True) -> str:
        return self.backend.decode([int(i) for i in ids], skip_special_tokens=not keep_control)

    @cached_property
    def vocabulary(self) -> str:
        """A hash of what each id stands for."""
        pieces = map(self.backend.id_to_token, range(self.backend.get_vocab_size()))
        return xxhash.xxh3_64_hexdigest("\0".join(piece or "" for piece in pieces).encode())

    def prefix(self, bos: bool | None, is_chat: bool) -> list[int]:
        """What goes before a prompt that does not already start with it."""
        if bos and not self.opening and self.source.bos_token_id is None:
            raise StreambankError("This tokenizer has no BOS token. Leave `bos` out.")
        if bos:
            return self.opening or [self.source.bos_token_id]
        return self.opening if bos is None and not is_chat else []

    def controls_in(self, text: str, ranges: Sequence[Range]) -> list[re.Match[str]]:
        """The control tokens of a text that touch any of these ranges, which don't overlap."""
        matches = list(self.control_pattern.finditer(text))
        ordered = sorted((start, stop) for start, stop in ranges if start < stop) if matches else []

        def touches(match: re.Match[str]) -> bool:
            before = bisect_left(ordered, (match.end(), 0))
            return before > 0 and ordered[before - 1][1] > match.start()

        return [match for match in matches if touches(match)]

    def encode(self, texts: Sequence[str], row_text: Sequence[Sequence[Range]]) -> list[tuple[list[int], list[Range]]]:
        """Each text's ids and character offsets. Control tokens that touch `row_text` are read as ordinary text."""
        found = []
        for text, ranges, encoding in zip(texts, row_text, self.backend.encode_batch(texts, add_special_tokens=False)):
            literal = {match.start() for match in self.controls_in(text, ranges)}
            found.append(self._encode_literally(text, literal) if literal else (encoding.ids, encoding.offsets))
        return found

    def _encode_literally(self, text: str, literal: Collection[int]) -> tuple[list[int], list[Range]]:
        """`literal` is where the control tokens start that are to be read as text."""
        backend, aliases, real_ids = self._literal
        text = self.control_pattern.sub(lambda match: match[0] if match.start() in literal else aliases[match[0]], text)
        encoding = backend.encode(text, add_special_tokens=False)
        return [real_ids.get(i, i) for i in encoding.ids], encoding.offsets

    @cached_property
    def _literal(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that knows the control tokens only by private-use aliases of the same length."""
        from tokenizers import AddedToken

        backend = copy.deepcopy(self.backend)
        backend.encode_special_tokens = True
        aliases = {name: chr(0x100000 + n) * len(name) for n, name in enumerate(self.control)}
        tokens = [(aliases[name], i, t) for name, (i, t) in self.control.items()]
        backend.add_tokens(
            [AddedToken(a, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized) for a, _, t in tokens]
        )
        return backend, aliases, {backend.token_to_id(alias): i for alias, i, _ in tokens}


@lru_cache(maxsize=4)
def _load(name: str, commit: str | None, trust_remote_code: bool, stamp: str) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        return Tokenizer(AutoTokenizer.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code))
    except StreambankError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise StreambankError(
            f"There is no tokenizer at {name!r}. Save one with the model, or pass tokenizer=."
        ) from error


def tokenizer_for(spec: ModelSpec, given: Any = None) -> Tokenizer:
    if given is not None and not isinstance(given, str):
        return Tokenizer(given)
    name = given or spec.name
    # A folder's tokenizer files can change while its weights do not.
    stamp = str([f.stat().st_ctime_ns for f in sorted(Path(name).glob("*.j*"))]) if name and Path(name).is_dir() else ""
    commit = None if given else spec.options["revision"]
    return _load(name, commit, spec.trust_remote_code, stamp)
