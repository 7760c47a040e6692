"""Reading an array through its completion records, so that damage is an error and never a fill value."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from streambank.errors import DamagedStoreError
from streambank.store.files import Files
from streambank.store.shards import (
    ABSENT,
    ArraySpec,
    Index,
    Receipt,
    Tail,
    audit,
    decode_chunk,
    intact,
    parse_tail,
    shard_key,
)

Selector = slice | np.ndarray
CHUNKS_AT_ONCE = 32  # a bucket fetches them side by side, and all are held until they are decoded


def table_key(receipt: Receipt) -> str:
    """Where the driver keeps its own copy of a shard of the table."""
    return f"_records/table/{receipt.checksum}"


@dataclass(frozen=True)
class StoredArray:
    """An array on disk. Indexing is orthogonal: an integer, slice or integer array for each axis."""

    files: Files
    name: str
    spec: ArraySpec
    receipts: Mapping[str, Receipt]
    holes: bool = False  # shards without a record read as the fill value: only for unfinished stores
    from_copy: bool = False
    salt: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.spec.shape)

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.spec.numpy_dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        try:
            return self._read(key)
        except DamagedStoreError:  # an append may have replaced a shard between the reads of its index and its chunks
            return self._read(key)

    def _read(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        wanted = [_indices(each, size) for each, size in zip(key, self.shape)]
        out = np.empty([len(each) for each in wanted], self.dtype)
        by_shard = defaultdict(list)
        grid = self.spec.grid
        for piece in product(*map(_pieces, wanted, self.spec.chunks)):
            chunk, target, source = zip(*piece)
            shard, inner = zip(*map(divmod, chunk, grid))
            by_shard[shard].append((inner, target, source))
        ranges, places = [], []
        for shard, (path, extents) in self._extents(list(by_shard)).items():
            for inner, target, source in by_shard[shard]:
                offset, length = (ABSENT, 0) if extents is None else extents[inner].tolist()
                if offset == ABSENT:
                    out[_outer(target, out.shape)] = self.spec.fill
                else:
                    ranges.append((path, offset, offset + length))
                    places.append((target, source))
        for at in range(0, len(ranges), CHUNKS_AT_ONCE):
            for i, data in enumerate(self.files.read_ranges(ranges[at : at + CHUNKS_AT_ONCE]), at):
                if not intact(data):
                    raise self._damage(ranges[i][0])
                self._decode(data, out, *places[i])
        return out[tuple(0 if isinstance(each, int | np.integer) else slice(None) for each in key)]

    def _decode(self, data: bytes, out: np.ndarray, target: tuple[Selector, ...], source: tuple[Selector, ...]) -> None:
        if self.dtype != object and all(isinstance(each, slice) for each in (*target, *source)):
            view = out[target]
            if view.shape == tuple(self.spec.chunks) and view.flags.c_contiguous:
                decode_chunk(self.spec, data, view)
                return
        chunk = decode_chunk(self.spec, data)
        out[_outer(target, out.shape)] = chunk[_outer(source, chunk.shape)]

    def _extents(self, shards: list[Index]) -> dict[Index, tuple[str, np.ndarray | None]]:
        """Each shard's path and chunk index, checked against its receipt."""
        found: dict[Index, tuple[str, np.ndarray | None]] = {}
        asked = []
        for shard in shards:
            key = shard_key(self.name, shard)
            if receipt := self.receipts.get(key):
                asked.append((shard, table_key(receipt) if self.from_copy else key, receipt))
            elif self.holes:
                found[shard] = key, None
            else:
                raise self._damage(key)
        # One byte more than the tail, so that a file that has grown is noticed too.
        ranges = [(path, receipt.size - self.spec.tail_bytes, receipt.size + 1) for _, path, receipt in asked]
        for (shard, path, receipt), data in zip(asked, self.files.read_ranges(ranges)):
            tail = parse_tail(self.spec, data)
            if tail is None or (tail.checksum, tail.packed_fill) != (receipt.checksum, receipt.packed_fill):
                tail = self.appended_to(path, receipt)
            if tail is None:
                raise self._damage(path)
            found[shard] = path, tail.extents
        return found

    def appended_to(self, key: str, receipt: Receipt) -> Tail | None:
        """A shard may differ from its receipt in one way: it is this store's, sound, and has since gained rows."""
        with contextlib.suppress(FileNotFoundError):
            tail = audit(self.spec, self.files.read(key), self.salt + key) if receipt.fill.rows else None
            if tail and tail.packed_fill > receipt.packed_fill:
                return tail
        return None

    def _damage(self, key: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"Shard {key} of {self.files.url} is missing or damaged (it does not match its checksum). "
            f"Run: streambank verify --repair {self.files.url}"
        )


def _indices(key: Any, size: int) -> np.ndarray:
    if isinstance(key, slice):
        return np.arange(*key.indices(size))
    indices = np.atleast_1d(key)
    if ((indices >= size) | (indices < -size)).any():
        raise IndexError(f"index out of range for an axis of {size}")
    return np.where(indices < 0, indices + size, indices)


def _pieces(indices: np.ndarray, step: int) -> list[tuple[int, Selector, Selector]]:
    """For each chunk that an axis touches: its number, the places in the output, and the places in the chunk."""
    if len(indices) and isinstance(span := _as_slice(indices), slice):
        edges = [span.start, *range((span.start // step + 1) * step, span.stop, step), span.stop]
        return [
            (a // step, slice(a - span.start, b - span.start), slice(a % step, a % step + b - a))
            for a, b in pairwise(edges)
        ]
    chunk = indices // step
    order = np.argsort(chunk, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(chunk[order])) + 1) if len(order) else []
    return [(int(chunk[group[0]]), _as_slice(group), _as_slice(indices[group] % step)) for group in groups]


def _as_slice(indices: np.ndarray) -> Selector:
    return slice(int(indices[0]), int(indices[-1]) + 1) if (np.diff(indices) == 1).all() else indices


def _outer(selectors: tuple[Selector, ...], shape: tuple[int, ...]) -> Any:
    if sum(isinstance(each, np.ndarray) for each in selectors) < 2:
        return selectors
    return np.ix_(*map(_indices, selectors, shape))
