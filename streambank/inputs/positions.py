"""Position expressions, such as `answer[-1]`, `PANL+1` or `tokens[-5:]`, resolved to tokens in each trial."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, listing

LACKING = np.iinfo(np.int32).max  # the token_index of a position that a trial lacks
ABSENT = -1  # the start and stop of a span that a trial does not have at all, such as a third turn
PositionsLike = str | Sequence[str] | Mapping[str, str]
Ranges = tuple[np.ndarray, np.ndarray]
_MOST_IN_A_SLICE = 4096  # stored positions; for more, a store of every token is the better form
_NUMBER = r"-?\d{1,9}"
_EXPRESSION = re.compile(
    rf"(?P<name>.+?)(?:\[\s*(?:(?P<index>{_NUMBER})|(?P<slice>(?:{_NUMBER})?\s*:\s*(?:{_NUMBER})?))\s*\])?"
    r"(?:(?<!#)\s*(?P<sign>[+-])\s*(?P<offset>\d{1,9}))?"
)


@dataclass(frozen=True)
class Layout:
    """Where the named things are in each trial. A range with stop <= start is one that the trial lacks."""

    lengths: np.ndarray
    spans: Mapping[str, Ranges]
    stored: Mapping[str, np.ndarray] = field(default_factory=dict)
    inner: Collection[str] = ()  # spans that were marked inside others

    @classmethod
    def of(cls, dataset: xr.Dataset) -> "Layout":
        def by_name(variable: str, dim: str, gap: int) -> dict[str, np.ndarray]:
            """Where xr.concat has joined stores, a name that one of them lacks is NaN."""
            if variable not in dataset:
                return {}
            names = np.atleast_1d(dataset[dim].values)
            values = dataset[variable].transpose(..., "trial").values.reshape(len(names), dataset.sizes["trial"])
            return dict(zip(map(str, names), np.nan_to_num(values.astype(float), nan=gap).astype(np.int64)))

        starts, stops = by_name("span_start", "span", ABSENT), by_name("span_stop", "span", ABSENT)
        return cls(
            dataset.n_tokens.values.astype(np.int64),
            {name: (starts[name], stops[name]) for name in starts},
            by_name("token_index", "position", LACKING),
            tuple(dataset.attrs.get("inside") or ()),
        )

    def spans_first(self) -> "Layout":
        """This layout, in which a name that is both a span and a stored position's label means the span."""
        return replace(self, stored={label: index for label, index in self.stored.items() if not self.span(label)})

    def span(self, name: str) -> Ranges | None:
        """A span's tokens. `user#-1` is each trial's last `user`, and `user` will do where no trial has two."""
        if name in self.spans:
            return self.spans[name]
        stem, number = split_number(name)
        numbered: list[Ranges] = []
        while (each := f"{stem}#{len(numbered) + 1}") in self.spans:
            numbered.append(self.spans[each])
        if number is None:
            return numbered[0] if len(numbered) == 1 else None
        if not numbered:
            return None
        starts, stops = (np.stack(side) for side in zip(*numbered))
        counts = (starts != ABSENT).sum(0)
        has = abs(number) <= counts
        picked = np.where(has, number - 1 if number > 0 else counts + number, 0), np.arange(len(counts))
        return np.where(has, starts[picked], ABSENT), np.where(has, stops[picked], ABSENT)

    def ranges(self, expression: str) -> Ranges:
        """Each trial's (start, stop) of an expression; (0, 0) where it is lacking."""
        start, stop, faults = self._resolve(expression)
        lacking = np.any(list(faults.values()), 0)
        return np.where(lacking, 0, start), np.where(lacking, 0, stop)

    def locate(self, expression: str) -> Ranges:
        """`ranges`, or an error if every trial lacks the position."""
        start, stop = self.ranges(expression)
        if not stop.any():
            raise StreambankError(
                f"No trial has the position {expression!r}: {self.why_lacking(expression)}. "
                "`streambank tokens` shows how a prompt is split."
            )
        return start, stop

    def why_lacking(self, expression: str) -> str:
        """Why trials lack a position, with how many do and the first of them for each reason; "" if none does."""
        reasons, explained = [], np.zeros(len(self.lengths), bool)
        for reason, where in self._resolve(expression)[2].items():
            rows = np.flatnonzero(where & ~explained)
            explained |= where
            if len(rows) and len(self.lengths) == 1:
                reasons.append(reason)
            elif len(rows):
                reasons.append(f"{reason} in {len(rows):,} (first in row {rows[0]})")
        return "; ".join(reasons)

    def _resolve(self, expression: str) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Each trial's start and stop and, for each reason to lack the position, the trials that it holds for."""
        if not isinstance(expression, str):
            raise StreambankError(
                f"The position {expression!r} is not text. For a token's number, write 'tokens[{expression}]'."
            )
        expression = expression.strip()
        match = _EXPRESSION.fullmatch(expression)
        is_name = expression in self.stored or expression in self.spans
        parts = {"name": expression} if is_name or not match else match.groupdict()
        name, index, cut = str(parts["name"]), parts.get("index"), parts.get("slice")
        span = self.span(name)
        if name in self.stored and not (span and (index or cut)):
            start, stop = self.stored[name], self.stored[name] + 1
            faults = {f"{name!r} was lacking when it was stored": start == LACKING}
        elif span:
            start, stop = span
            faults = {f"there is no {name!r}": start == ABSENT, f"{name!r} is empty": stop <= start}
        elif name == "tokens":
            start, stop, faults = np.zeros_like(self.lengths), self.lengths, {}
        else:
            raise StreambankError(
                f"Unknown position {expression!r}. Start from one of: "
                f"{listing(dict.fromkeys([*self.stored, *self.spans, 'tokens']))}; "
                "as in answer[0], answer[-1], PANL+1 or tokens[-5:]."
            )
        if index or cut:
            start, stop = _item(start, stop, int(index)) if index else _slice(start, stop, *_bounds(str(cut)))
            faults[f"{name!r} has too few tokens"] = stop <= start
        if name != "tokens":
            faults["two spans share the token"] = self._is_shared(start, stop)
        if offset := parts.get("offset"):
            start = stop - 1 + int(offset) if parts["sign"] == "+" else start - int(offset)
            stop = start + 1
        faults["it falls outside the prompt"] = (start < 0) | (stop > self.lengths)
        return start, stop, faults

    def _is_shared(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Whether a range holds a token that two spans share."""
        first, last = self._overlaps
        return (np.maximum(first, start) < np.minimum(last, stop)).any(0)

    @cached_property
    def _overlaps(self) -> Ranges:
        """(span, trial): the tokens that each span shares with those that come before it in the text."""
        outer = [ranges for name, ranges in self.spans.items() if name not in self.inner]
        starts, stops = (
            np.array([ranges[side] for ranges in outer], np.int64).reshape(-1, len(self.lengths)) for side in (0, 1)
        )
        order = np.argsort(starts, 0)
        starts, stops = np.take_along_axis(starts, order, 0), np.take_along_axis(stops, order, 0)
        reach = np.maximum.accumulate(stops, 0)
        return starts[1:], np.minimum(stops[1:], reach[:-1])

    def token_index(self, positions: Mapping[str, str]) -> np.ndarray:
        """(trial, position) for positions that are one token each."""
        columns = []
        for expression in positions.values():
            start, stop = self.locate(expression)
            if (stop - start > 1).any():
                name = expression.partition("[")[0]
                raise StreambankError(
                    f"The position {expression!r} is {(stop - start).max()} tokens in trial {(stop - start).argmax()}, "
                    f"and a stored position is one token. Use {name}[0] or {name}[-1]."
                )
            columns.append(np.where(stop > start, start, LACKING))
        return np.stack(columns, 1).astype(np.int32)


def split_number(name: str) -> tuple[str, int | None]:
    """("user", -1) for `user#-1`, and ("user", None) for `user`."""
    match = re.fullmatch(r"(.+)#(-?[1-9]\d{0,8})", name)
    return (match[1], int(match[2])) if match else (name, None)


def _item(start: np.ndarray, stop: np.ndarray, index: int) -> Ranges:
    """One token of each range, or none where the range is too short."""
    at = (stop if index < 0 else start) + index
    return at, at + ((start <= at) & (at < stop))


def _slice(start: np.ndarray, stop: np.ndarray, first: int | None, last: int | None) -> Ranges:
    """A part of each range. As in Python, it is cut short where the range is."""

    def place(bound: int) -> np.ndarray:
        return np.clip((stop if bound < 0 else start) + bound, start, stop)

    return start if first is None else place(first), stop if last is None else place(last)


def _bounds(cut: str) -> tuple[int | None, int | None]:
    first, last = (int(bound) if bound.strip() else None for bound in cut.split(":"))
    return first, last


def labelled(positions: PositionsLike) -> dict[str, str]:
    """Expressions by label."""
    if isinstance(positions, Mapping):
        found = {str(label): expression for label, expression in positions.items()}
    else:
        found = {str(each): each for each in ([positions] if isinstance(positions, str) else positions)}
    if not found:
        raise StreambankError("`positions` is empty. Name at least one, such as 'tokens[-1]'.")
    return found


def labelled_tokens(positions: PositionsLike) -> dict[str, str]:
    """`labelled`, for positions to be stored: a slice of fixed length, such as `tokens[-5:]`, is each of its tokens."""
    found = {}
    for label, expression in labelled(positions).items():
        match = _EXPRESSION.fullmatch(expression.strip()) if isinstance(expression, str) else None
        indices = _fixed_indices(*_bounds(match["slice"])) if match and match["slice"] and not match["offset"] else ()
        if not match or not indices:
            found[label] = expression
            continue
        if len(indices) > _MOST_IN_A_SLICE:
            raise StreambankError(f"{expression!r} is over {_MOST_IN_A_SLICE:,} positions. Use sb.tokens to read them.")
        stem = match["name"] if label == expression else label
        found |= {f"{stem}[{index}]": f"{match['name']}[{index}]" for index in indices}
    return found


def _fixed_indices(first: int | None, last: int | None) -> range:
    """A slice's indices, if both of its ends count from the same side; otherwise none."""
    if first is not None and first < 0:
        return range(first, last or 0) if last is None or last < 0 else range(0)
    return range(first or 0, last or 0)
