"""The write path: a job's activations, compressed as they arrive and written as shards fill."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import partial

import numpy as np

from streambank.store.geometry import shard_columns, site_arrays
from streambank.store.reader import StoredArray
from streambank.store.shards import Index, Receipt, encode_chunk, shard_key, split_chunks
from streambank.store.store import ShardWriter

# Gives rows [start, stop) of one layer in float32, so that no more than a chunk is ever widened at once.
Rows = Callable[[int, int, int], np.ndarray]


class TokenWriter:
    """Appends tokens to the packed group from a shard boundary. Layer 0 is the embedding; the stored layers follow."""

    def __init__(self, writer: ShardWriter, packed: int, pool: Executor) -> None:
        self.writer, self.pool = writer, pool
        embed = writer.arrays["tokens/embed"]
        self.rows, self.per_shard = embed.chunks[0], embed.grid[0]
        self.layers = 1 + (writer.arrays["tokens/resid"].shape[0] if "tokens/resid" in writer.arrays else 0)
        self.shard = packed // embed.shards[0]
        self.pending = np.empty((self.layers, self.rows, embed.shape[1]), np.float32)  # a chunk's first rows
        self.filled = 0
        self.encoded: list[list[bytes]] = []
        self.writes: list[Future[dict[str, Receipt]]] = []

    def add(self, source: Rows, count: int) -> None:
        at = 0
        while at < count:
            take = min(self.rows - self.filled, count - at)
            parts = list(self.pool.map(partial(self._take, source, at, take), range(self.layers)))
            at, self.filled = at + take, (self.filled + take) % self.rows
            if not self.filled:
                self.encoded.append(parts)
                if len(self.encoded) == self.per_shard:
                    self._flush()

    def _take(self, source: Rows, at: int, count: int, layer: int) -> bytes:
        values = source(layer, at, at + count)
        if count < self.rows:
            self.pending[layer, self.filled : self.filled + count] = values
            values = self.pending[layer]
        return self._encode(values) if self.filled + count == self.rows else b""

    def _encode(self, values: np.ndarray) -> bytes:
        return encode_chunk(self.writer.arrays["tokens/embed"], values)

    def _flush(self) -> None:
        for write in self.writes[:-2]:  # at most two shards wait for the disk
            write.result()
        embed: dict[Index, bytes] = {(i, 0): row[0] for i, row in enumerate(self.encoded)}
        resid: dict[Index, bytes] = {
            (layer, i, 0): part for i, row in enumerate(self.encoded) for layer, part in enumerate(row[1:])
        }
        self.writes.append(self.pool.submit(self.writer.put, "tokens/embed", (self.shard, 0), embed))
        if resid:
            self.writes.append(self.pool.submit(self.writer.put, "tokens/resid", (0, self.shard, 0), resid))
        self.encoded, self.shard = [], self.shard + 1

    def close(self) -> dict[str, Receipt]:
        if self.filled:
            self.encoded.append(list(self.pool.map(self._encode, self.pending[:, : self.filled])))
        if self.encoded:
            self._flush()
        return {key: receipt for write in self.writes for key, receipt in write.result().items()}


class PositionWriter:
    """Appends trials to one column of a site's shards. A job that starts inside a shard keeps the rows that it has."""

    def __init__(self, writer: ShardWriter, first: int, pool: Executor, name: str = "resid", column: int = 0) -> None:
        self.writer, self.pool, self.name, self.column, self.spec = writer, pool, name, column, writer.arrays[name]
        self.shard, inside = divmod(first, self.spec.shards[0])
        self.block = np.empty(self.spec.shards, np.float32)
        self.filled = 0
        self.written: dict[str, Receipt] = {}
        found = writer.existing(name, self._index) if inside else None
        if found and found.fill.append >= writer.previous_append:  # an earlier one may hold an abandoned append's rows
            self.filled = min(found.fill.rows, inside)
            self.block[: self.filled] = self._rows_of(found)
        self.next_trial = first - inside + self.filled

    @property
    def _index(self) -> Index:
        return (self.shard, *[0] * (len(self.spec.dims) - 2), self.column)

    def _rows_of(self, found: Receipt) -> np.ndarray:
        """The shard's first rows, with any padding that lies beyond the array's end."""
        whole = replace(self.spec, shape=[(at + 1) * size for at, size in zip(self._index, self.spec.shards)])
        receipts = {shard_key(self.name, self._index): found}
        trials, *rest = whole.region(self._index)
        old = StoredArray(self.writer.files, self.name, whole, receipts, salt=self.writer.salt)
        return old[slice(trials.start, trials.start + self.filled), *rest]

    def add(self, trials: Iterable[np.ndarray]) -> None:
        for values in trials:
            self.block[self.filled] = values
            self.filled += 1
            if self.filled == len(self.block):
                self._flush()

    def _flush(self) -> None:
        views = split_chunks(self.spec, self.block[: self.filled])
        chunks = dict(zip(views, self.pool.map(partial(encode_chunk, self.spec), views.values())))
        self.written |= self.writer.put(self.name, self._index, chunks, self.filled)
        self.filled, self.shard = 0, self.shard + 1

    def close(self) -> dict[str, Receipt]:
        if self.filled:
            self._flush()
        return self.written


class SiteWriter:
    """Appends trials to every site. It starts at the first trial that any of their shards lacks."""

    def __init__(self, writer: ShardWriter, first: int, pool: Executor) -> None:
        self.columns = [
            PositionWriter(writer, first, pool, name, column)
            for name, spec in site_arrays(writer.arrays).items()
            for column in range(shard_columns(spec))
        ]
        self.next_trial = min(each.next_trial for each in self.columns)

    def add(self, first: int, sites: Mapping[str, np.ndarray]) -> None:
        """Each site's (trial, layer, position, ...) values, from the trial `first` on."""
        for each in self.columns:
            width, new = each.spec.shards[-1], sites[each.name][max(each.next_trial - first, 0) :]
            each.add(_columns(values, each.column * width, width) for values in new)

    def close(self) -> dict[str, Receipt]:
        return {key: receipt for each in self.columns for key, receipt in each.close().items()}


def _columns(values: np.ndarray, start: int, width: int) -> np.ndarray:
    """A stretch of the last dimension. Beyond its end, a pattern is 0, or NaN where all of it is."""
    own = values[..., start : start + width]
    if own.shape[-1] == width:
        return own
    padding = np.broadcast_to(0 * values[..., :1], (*values.shape[:-1], width - own.shape[-1]))
    return np.concatenate([own, padding], -1)


def pad_patterns(writer: ShardWriter, known: np.ndarray, start: int, pool: Executor) -> dict[str, Receipt]:
    """Write the columns from `start` on for the store's first trials. `known` is (trial, layer, position)."""
    written: dict[str, Receipt] = {}
    for column in range(start, shard_columns(writer.arrays["pattern"])):
        padding = PositionWriter(writer, 0, pool, "pattern", column)
        padding.add(np.where(each, 0, np.nan)[..., None, None] for each in known)
        written |= padding.close()
    return written
