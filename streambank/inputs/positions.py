"""Position expressions, such as `answer[-1]` or `PANL+1`, resolved to tokens in each trial."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, listing

LACKING = np.iinfo(np.int32).max  # the token_index of a position that a trial lacks
PositionsLike = str | Sequence[str] | Mapping[str, str]
_EXPRESSION = re.compile(r"(?P<name>.+?)(?:\[\s*(?P<index>-?\d+)\s*\])?(?:\s*(?P<sign>[+-])\s*(?P<offset>\d+))?")


@dataclass(frozen=True)
class Layout:
    """Where the named things are in each trial. A range with stop <= start is one that the trial lacks."""

    lengths: np.ndarray
    spans: Mapping[str, tuple[np.ndarray, np.ndarray]]
    stored: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: xr.Dataset) -> "Layout":
        def by_name(variable: str, dim: str) -> dict[str, np.ndarray]:
            if variable not in dataset:
                return {}
            names = np.atleast_1d(dataset[dim].values)
            values = dataset[variable].transpose(..., "trial").values.reshape(len(names), dataset.sizes["trial"])
            return dict(zip(map(str, names), np.nan_to_num(values, nan=LACKING).astype(np.int64)))

        starts, stops = by_name("span_start", "span"), by_name("span_stop", "span")
        spans = {name: (starts[name], stops[name]) for name in starts}
        return cls(dataset.n_tokens.values.astype(np.int64), spans, by_name("token_index", "position"))

    def spans_first(self) -> "Layout":
        """This layout, in which a name that is both a span and a stored position's label means the span."""
        return replace(self, stored={label: index for label, index in self.stored.items() if label not in self.spans})

    def ranges(self, expression: str) -> tuple[np.ndarray, np.ndarray]:
        """Each trial's (start, stop) of an expression; (0, 0) where it is lacking."""
        if not isinstance(expression, str):
            raise StreambankError(
                f"The position {expression!r} is not text. For a token's number, write 'tokens[{expression}]'."
            )
        start, stop = self._range(expression.strip())
        present = (start >= 0) & (start < stop) & (stop <= self.lengths)
        return np.where(present, start, 0), np.where(present, stop, 0)

    def locate(self, expression: str) -> tuple[np.ndarray, np.ndarray]:
        """`ranges`, or an error if every trial lacks the position."""
        start, stop = self.ranges(expression)
        if not stop.any():
            raise StreambankError(
                f"No trial has the position {expression!r}: it is empty, outside the prompt, or on a token that two "
                "spans share. `streambank tokens` shows how a prompt is split."
            )
        return start, stop

    def _range(self, expression: str) -> tuple[np.ndarray, np.ndarray]:
        names = [*self.stored, *self.spans, "tokens"]
        match = _EXPRESSION.fullmatch(expression)
        parts = {"name": expression} if expression in names or not match else match.groupdict()
        name = str(parts["name"])
        if name in self.stored and not (name in self.spans and parts.get("index")):
            start, stop = self.stored[name], self.stored[name] + 1
        elif name in self.spans:
            start, stop = self.spans[name]
        elif name == "tokens":
            start, stop = np.zeros_like(self.lengths), self.lengths
        else:
            raise StreambankError(
                f"Unknown position {expression!r}. Start from one of: {listing(dict.fromkeys(names))}; "
                "as in answer[0], answer[-1], PANL+1 or tokens[-1]."
            )
        present, inside = (start < stop) & (stop <= self.lengths), (start, stop)
        if index := parts.get("index"):
            start = (stop if index.startswith("-") else start) + int(index)
            stop = start + 1
            present &= (start >= inside[0]) & (stop <= inside[1])
        if name != "tokens":
            present &= ~self._shared(start, stop)
        if offset := parts.get("offset"):
            start = stop - 1 + int(offset) if parts["sign"] == "+" else start - int(offset)
            stop = start + 1
        return start, np.where(present, stop, start)

    def _shared(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Whether a range holds a token that two spans share. Spans are in the order of the text."""
        shared, reach = np.zeros(len(start), bool), np.zeros_like(start)
        for first, last in self.spans.values():
            shared |= np.maximum(first, start) < np.minimum(np.minimum(last, reach), stop)
            reach = np.maximum(reach, np.where(first < last, last, 0))
        return shared

    def token_index(self, positions: Mapping[str, str]) -> np.ndarray:
        """(trial, position) for positions that are one token each."""
        columns = []
        for expression in positions.values():
            start, stop = self.locate(expression)
            if (stop - start > 1).any():
                raise StreambankError(
                    f"The position {expression!r} is {(stop - start).max()} tokens in trial {(stop - start).argmax()}, "
                    f"and a stored position is one token. Use {expression}[0] or {expression}[-1]."
                )
            columns.append(np.where(stop > start, start, LACKING))
        return np.stack(columns, 1).astype(np.int32)


def labelled(positions: PositionsLike) -> dict[str, str]:
    """Expressions by label."""
    if isinstance(positions, Mapping):
        found = {str(label): expression for label, expression in positions.items()}
    else:
        found = {str(each): each for each in ([positions] if isinstance(positions, str) else positions)}
    if not found:
        raise StreambankError("`positions` is empty. Name at least one, such as 'tokens[-1]'.")
    return found
