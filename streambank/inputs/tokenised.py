"""Tokenised prompts with their spans and labels, and the table that stores and results keep of them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
import xxhash

from streambank.errors import StreambankError
from streambank.inputs.labels import join_labels, trial_labels
from streambank.inputs.positions import ABSENT, LACKING, Layout
from streambank.store.datasets import lazy_token_ids
from streambank.workers.model.spec import ModelSpec

log = logging.getLogger("streambank")


@dataclass(frozen=True)
class Prompts:
    tokens: list[np.ndarray]
    span_names: list[str]
    spans: np.ndarray  # (trial, span, 2): token ranges
    labels: dict[str, np.ndarray]
    as_typed: np.ndarray | None = None  # from `labels.spellings_of`
    inner: tuple[str, ...] = ()  # the spans that were marked inside others

    @classmethod
    def of(cls, dataset: xr.Dataset) -> "Prompts":
        """The prompts of a store, or of any dataset that has its table."""
        layout = Layout.of(dataset)
        spans = np.array(list(layout.spans.values()), np.int64).reshape(len(layout.spans), 2, len(layout.lengths))
        return cls(
            token_rows(dataset),
            list(layout.spans),
            spans.transpose(2, 0, 1),
            trial_labels(dataset),
            dataset.as_typed.values if "as_typed" in dataset else None,
            tuple(layout.inner),
        )

    def join(self, other: "Prompts") -> "Prompts":
        """These prompts and then the others, with gaps where either lacks a span or a label."""
        names, parts = list(dict.fromkeys([*self.span_names, *other.span_names])), (self, other)
        spans = np.full((len(self) + len(other), len(names), 2), ABSENT, np.int64)
        spans[: len(self), : len(self.span_names)] = self.spans
        spans[len(self) :, [names.index(name) for name in other.span_names]] = other.spans
        spellings = [np.full(len(part), "", object) if part.as_typed is None else part.as_typed for part in parts]
        return Prompts(
            self.tokens + other.tokens,
            names,
            spans,
            join_labels(self.labels, other.labels, (len(self), len(other))),
            None if self.as_typed is None and other.as_typed is None else np.concatenate(spellings),
            tuple(dict.fromkeys(self.inner + other.inner)),
        )

    def take(self, rows: Sequence[int] | np.ndarray) -> "Prompts":
        """Some of the prompts, by their numbers or by a mask."""
        picked = np.arange(len(self))[rows if isinstance(rows, np.ndarray) else list(rows)]
        return replace(
            self,
            tokens=[self.tokens[row] for row in picked],
            spans=self.spans[picked],
            labels={name: values[picked] for name, values in self.labels.items()},
            as_typed=None if self.as_typed is None else self.as_typed[picked],
        )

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
        spans = {name: (self.spans[:, i, 0], self.spans[:, i, 1]) for i, name in enumerate(self.span_names)}
        return Layout(self.lengths, spans, inner=self.inner)

    def table(self, spec: ModelSpec, positions: Mapping[str, str]) -> xr.Dataset:
        """The per-trial coordinates of a store. `token_id` is padded a block at a time, as it is read."""
        longest = int(self.lengths.max())
        padded = lazy_token_ids(
            _Padded(self.tokens, (len(self), longest)),
            (max(1, (1 << 20) // longest), longest),
            self.ids.tolist(),
            self.lengths,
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
        if self.as_typed is not None:
            coords["as_typed"] = "trial", self.as_typed
        if positions:
            layout = self.layout
            index = layout.token_index(positions)
            coords["position"] = np.array(list(positions), object)
            coords["token_index"] = ("trial", "position"), index
            for label, lacking in zip(positions, (index == LACKING).sum(0)):
                if lacking:
                    log.warning(
                        f"{lacking:,} of {len(self):,} trials lack a position, {label!r}: "
                        f"{layout.why_lacking(positions[label])}. Analyses of it will leave them out."
                    )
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
    longest = lengths.max()
    if not np.array_equal(dataset.token.values[:longest], np.arange(longest)):
        raise StreambankError("This dataset has lost some of its tokens. Select trials, but not along `token`.")
    step = max(1, (1 << 24) // ids.shape[1])
    blocks = (ids[at : at + step].values for at in range(0, len(lengths), step))
    return [row[:length].astype(np.int32) for row, length in zip((row for block in blocks for row in block), lengths)]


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
