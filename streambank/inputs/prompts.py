"""Rows and a template, tokenised once, whole, as the model would see them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
import xxhash

from streambank.errors import StreambankError
from streambank.inputs.labels import labels_of
from streambank.inputs.positions import Layout
from streambank.inputs.rows import Rows, read_rows
from streambank.inputs.templates import Filled, Template
from streambank.inputs.tokenizer import Tokenizer
from streambank.store.datasets import lazy
from streambank.workers.model.spec import ModelSpec

MAX_PROMPT_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Prompts:
    tokens: list[np.ndarray]
    span_names: list[str]
    spans: np.ndarray  # (trial, span, 2): token ranges
    labels: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(tokens) for tokens in self.tokens], np.int64)

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array([xxhash.xxh3_64_hexdigest(tokens.astype("<i4").tobytes()) for tokens in self.tokens], object)

    @property
    def layout(self) -> Layout:
        return Layout(
            self.lengths, {name: (self.spans[:, i, 0], self.spans[:, i, 1]) for i, name in enumerate(self.span_names)}
        )

    def table(self, spec: ModelSpec, positions: Mapping[str, str]) -> xr.Dataset:
        """The per-trial coordinates of a store. `token_id` is padded a block at a time, as it is read."""
        longest = int(self.lengths.max())
        padded = lazy(
            _Padded(self.tokens, (len(self), longest)), (max(1, (1 << 20) // longest), longest), self.ids.tolist()
        )
        coords: dict[str, Any] = {
            "trial": np.arange(len(self)),
            "token": np.arange(longest),
            "span": np.array(self.span_names, object),
            "token_id": (("trial", "token"), padded),
            "n_tokens": ("trial", self.lengths.astype(np.int32)),
            "span_start": (("trial", "span"), self.spans[..., 0].astype(np.int32)),
            "span_stop": (("trial", "span"), self.spans[..., 1].astype(np.int32)),
            "prompt_id": ("trial", self.ids),
            "model_id": ("trial", np.full(len(self), spec.id, object)),
            **{name: ("trial", values) for name, values in self.labels.items()},
        }
        if positions:
            coords["position"] = np.array(list(positions), object)
            coords["token_index"] = ("trial", "position"), self.layout.token_index(positions)
        return xr.Dataset(coords=coords)


@dataclass(frozen=True)
class _Padded:
    rows: list[np.ndarray]
    shape: tuple[int, int]
    ndim = 2
    dtype = np.dtype("int32")

    def __getitem__(self, key: tuple[Any, Any]) -> np.ndarray:
        wanted = np.arange(self.shape[0])[key[0]]
        out = np.full((wanted.size, self.shape[1]), -1, self.dtype)
        for target, row in zip(out, wanted.ravel()):
            target[: len(self.rows[row])] = self.rows[row]
        return out.reshape(*wanted.shape, self.shape[1])[..., key[1]]


def token_rows(dataset: xr.Dataset) -> list[np.ndarray]:
    """Each trial's token ids, without the padding, reading a block of trials at a time."""
    lengths, ids = dataset.n_tokens.values.astype(int), dataset.token_id.transpose("trial", "token").variable
    if ids.shape[1] < lengths.max() or ("token" in dataset.indexes and dataset.token.values[0] != 0):
        raise StreambankError("This dataset has lost some of its tokens. Select trials, but not along `token`.")
    step = max(1, (1 << 24) // ids.shape[1])
    blocks = (ids[at : at + step].values for at in range(0, len(lengths), step))
    return [row[:length].astype(np.int32) for row, length in zip((row for block in blocks for row in block), lengths)]


class Prompting:
    """How rows become prompts: all that `PromptOptions` says, checked before any model is touched."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        template = options.get("template")
        self.template, self.bos = Template("{text}" if template is None else template), options.get("bos")

    @classmethod
    def recorded(cls, attrs: Mapping[str, Any]) -> "Prompting":
        """The prompting that gave trials these attributes."""
        return cls(attrs)

    @property
    def attrs(self) -> dict[str, Any]:
        """What trials and stores say of it."""
        return {"template": self.template.source}

    def settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """What must be equal for a store to be resumed, or appended to."""
        return {"template": self.template.source, "bos": tokenizer.prefix(self.bos, self.template.is_chat)}

    def read(self, source: Any) -> Rows:
        """The rows, checked to have the columns that the prompts need."""
        rows = read_rows(source).with_items(self.template.columns)
        for column in self.template.columns:
            rows.find(column)
        return rows

    def build(self, rows: Rows, tokenizer: Tokenizer, spec: ModelSpec, room: int = 0) -> Prompts:
        """`room` is how many tokens will be generated after each prompt."""
        return build_prompts(rows, self.template, tokenizer, spec, self.bos, room)


def build_prompts(
    rows: Rows, template: Template, tokenizer: Tokenizer, spec: ModelSpec, bos: bool | None, room: int = 0
) -> Prompts:
    rows = rows.with_items(template.columns)
    filled = template.fill(rows, tokenizer.source)
    for row, (text, _) in enumerate(filled):
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise StreambankError(
                f"The prompt of row {row} has {len(text):,} characters; the limit is "
                f"{MAX_PROMPT_CHARACTERS:,}. Shorten it."
            )
    prefix = tokenizer.prefix(bos, template.is_chat)
    from_row = [i for i, piece in enumerate(template.pieces) if piece.column]
    tokens, spans = [], np.zeros((len(filled), len(template.spans), 2), np.int64)
    for at in range(0, len(filled), 512):
        batch: list[Filled] = filled[at : at + 512]
        try:
            encoded = tokenizer.encode(
                [each.text for each in batch], [[each.spans[i] for i in from_row] for each in batch]
            )
        except TypeError:
            raise StreambankError(
                f"A row among {at} to {at + len(batch) - 1} holds a broken Unicode character. Remove it."
            ) from None
        for row, ((ids, offsets), (_, characters)) in enumerate(zip(encoded, batch), at):
            lead = [] if ids[: len(prefix)] == prefix else prefix
            tokens.append(np.array(lead + ids, np.int32))
            require_fits(row, tokens[-1], spec, room)
            if characters and offsets:
                (starts, stops), ranges = np.array(offsets).T, np.array(characters)
                found = np.stack(
                    [np.searchsorted(stops, ranges[:, 0], "right"), np.searchsorted(starts, ranges[:, 1])], 1
                )
                empty = (ranges[:, 0] == ranges[:, 1]) | (found[:, 1] < found[:, 0])
                found[empty, 1] = found[empty, 0]
                spans[row] = found + len(lead)
    return Prompts(tokens, template.spans, spans, labels_of(rows, {rows.find(column) for column in template.columns}))


def require_fits(row: int, tokens: np.ndarray, spec: ModelSpec, room: int) -> None:
    if not len(tokens):
        raise StreambankError(f"The prompt of row {row} is empty. Fill it in, or drop the row.")
    if spec.context and len(tokens) + room > spec.context:
        more = f" and {room} to generate" if room else ""
        raise StreambankError(
            f"The prompt of row {row} has {len(tokens):,} tokens{more}, past the model's context length of "
            f"{spec.context:,}. Shorten it or drop the row; nothing is truncated."
        )
    if tokens.max() >= spec.vocab:
        raise StreambankError(
            f"Row {row} has the token {tokens.max()}, which the model lacks. Use the model's own tokenizer."
        )
