"""The write path: a job's activations, compressed as they arrive and written as shards fill."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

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
    """Appends trials to `resid`. A job that starts inside a shard keeps the rows that the shard already has."""

    def __init__(self, writer: ShardWriter, first: int, pool: Executor) -> None:
        self.writer, self.pool, self.spec = writer, pool, writer.arrays["resid"]
        self.shard, inside = divmod(first, self.spec.shards[0])
        self.block = np.empty(self.spec.shards, np.float32)
        self.filled = 0
        self.written: dict[str, Receipt] = {}
        key = shard_key("resid", (self.shard, 0, 0, 0))
        found = writer.existing("resid", (self.shard, 0, 0, 0)) if inside else None
        if found and found.fill.append >= writer.previous_append:  # an earlier one may hold an abandoned append's rows
            self.filled = min(found.fill.rows, inside)
            old = StoredArray(writer.files, "resid", self.spec, {key: found}, salt=writer.salt)
            self.block[: self.filled] = old[first - inside : first - inside + self.filled]
        self.next_trial = first - inside + self.filled

    def add(self, trials: Sequence[np.ndarray] | np.ndarray) -> None:
        for values in trials:
            self.block[self.filled] = values
            self.filled += 1
            if self.filled == len(self.block):
                self._flush()

    def _flush(self) -> None:
        views = split_chunks(self.spec, self.block[: self.filled])
        chunks = dict(zip(views, self.pool.map(partial(encode_chunk, self.spec), views.values())))
        self.written |= self.writer.put("resid", (self.shard, 0, 0, 0), chunks, self.filled)
        self.filled, self.shard = 0, self.shard + 1

    def close(self) -> dict[str, Receipt]:
        if self.filled:
            self._flush()
        return self.written
