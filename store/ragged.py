"""Token ids in memory without their padding, for trials of which a few are far longer than the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

PADDING = -1
# A plain array is the better one to work with, so it is given up only for a saving that is large in both ways.
LEAST_PADDED = 1 << 22  # ids: 16 MiB
LEAST_SAVING = 4  # times


def is_mostly_padding(lengths: np.ndarray, width: int) -> bool:
    padded = len(lengths) * width
    return padded >= LEAST_PADDED and padded >= LEAST_SAVING * int(lengths.sum())


@dataclass(frozen=True, eq=False, repr=False)
class Ragged(NDArrayOperatorsMixin):
    """Stands for a (trial, token) array that is padded with -1, and holds only what comes before the padding.

    Selecting and joining rows keep it so. Whatever else NumPy, dask or xarray asks of it is done on the padded array.
    """

    ids: np.ndarray  # the rows, end to end
    lengths: np.ndarray
    width: int
    ndim = 2

    @classmethod
    def of(cls, padded: np.ndarray) -> "Ragged":
        is_real = padded != PADDING
        is_kept = np.logical_or.accumulate(is_real[:, ::-1], axis=1)[:, ::-1]  # up to each row's last real id
        return cls(padded[is_kept], np.count_nonzero(is_kept, axis=1), padded.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), self.width

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.ids.dtype

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.lengths.nbytes

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"Ragged(shape={self.shape}, dtype={self.dtype}, padding={PADDING})"

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key, slice(None))
        if len(parts) == 2 or (len(parts) == 3 and parts[2] is ...):  # xarray ends its keys so
            rows, columns = parts[:2]
            are_rows = isinstance(rows, slice) or np.ndim(rows) == 1
            if are_rows and isinstance(columns, slice) and columns.step in (None, 1):
                return self._stretch(rows, range(self.width)[columns])
        return self._padded(key)

    def _stretch(self, rows: Any, columns: range) -> "Ragged":
        lengths = np.clip(self.lengths[rows] - columns.start, 0, len(columns))
        shifts = self._starts[rows] + columns.start - (np.cumsum(lengths) - lengths)
        return Ragged(self.ids[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths, len(columns))

    def _padded(self, key: Any) -> Any:
        """`padded[key]`, without making the rest of the padded array."""
        by_entry = (self._starts[:, None], self.lengths[:, None], np.arange(self.width))
        starts, lengths, columns = (np.asarray(np.broadcast_to(each, self.shape)[key]) for each in by_entry)
        found, is_real = np.full(columns.shape, PADDING, self.dtype), columns < lengths
        found[is_real] = self.ids[starts[is_real] + columns[is_real]]
        return found[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._padded(...), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, Ragged) for each in options.get("out", ())):
            return NotImplemented
        return getattr(ufunc, method)(*_plain(inputs), **options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if function is np.concatenate and _are_joined_by_rows(*args, **options):
            parts = args[0]
            ids, lengths = [part.ids for part in parts], [part.lengths for part in parts]
            return Ragged(np.concatenate(ids), np.concatenate(lengths), self.width)
        if function is np.take and len(args) == 2 and options == {"axis": 0}:
            return self[args[1]]
        return function(*_plain(args), **{name: _plain(value) for name, value in options.items()})

    def copy(self) -> "Ragged":
        """Itself, since it can't be changed."""
        return self

    @property
    def T(self) -> np.ndarray:
        return np.asarray(self).T

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """An array's other methods, such as `astype`."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        padded = np.asarray(self)
        padded.flags.writeable = False  # a change to it would be lost
        return getattr(padded, method)(*args, **options)


def _are_joined_by_rows(parts: Sequence[Any], axis: int | None = 0, *others: Any, **options: Any) -> bool:
    are_alike = all(isinstance(part, Ragged) and part.width == parts[0].width for part in parts)
    return are_alike and (axis == 0 or (axis == 1 and len(parts) == 1)) and not others and not options


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value] if isinstance(value, list) else tuple(map(_plain, value))
    return np.asarray(value) if isinstance(value, Ragged) else value


@dataclass(frozen=True)
class RaggedReader:
    """Reads blocks of padded ids from anything that takes slices, and gives each as `Ragged`."""

    source: Any
    ndim = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def __getitem__(self, key: Any) -> Ragged | np.ndarray:
        block = self.source[key]
        return Ragged.of(block) if np.ndim(block) == 2 else block
