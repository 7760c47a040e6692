"""Laying an extraction job's values out as the store has them, and writing them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from streambank.errors import StreambankError
from streambank.store.activations import SiteWriter, TokenWriter, pad_patterns
from streambank.store.geometry import shard_trials, site_arrays
from streambank.store.reader import StoredArray
from streambank.store.store import ShardWriter
from streambank.workers.engine.runs import NO_TOKENS, Capture
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.model.sites import EMBED, Part, Site


@dataclass(frozen=True)
class Assignment:
    """The part of a store that one job fills."""

    number: int
    trials: range
    packed: int
    layers: list[int]
    prefix: int  # leading tokens that every trial of the store shares
    writer: ShardWriter
    table: dict[str, StoredArray]
    fixed: Sequence[Placed] = ()  # for the trials from the start of the first one's shard on
    keys: Sequence[tuple[int, int]] = ()  # of those trials
    pads_from: int | None = None  # the first column of the patterns' shards that earlier trials lack


@dataclass
class Kept:
    """What a job keeps of one site."""

    name: str
    sites: list[Site]
    shape: tuple[int, ...]  # of one token's values
    every_token: bool
    shared: int = 0  # leading tokens that all trials have in common, and that no batch holds
    prefix_tokens: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # those of them that it keeps, in order
    prefix_values: np.ndarray = field(default_factory=lambda: np.empty(0))

    def capture(self, tokens: Sequence[np.ndarray]) -> Capture:
        return Capture(self.sites, tokens, keys=self.shape[-1] if self.name == "pattern" else 0)


class Sink:
    """One job's batches, from the model to the store."""

    def __init__(self, job: Assignment, pool: ThreadPoolExecutor, dtype: str) -> None:
        self.job, self.pool, self.dtype, self.failed = job, pool, dtype, False
        self.positions = SiteWriter(job.writer, job.trials.start, pool)
        self.tokens = TokenWriter(job.writer, job.packed, pool) if "tokens/embed" in job.writer.arrays else None
        self.first = self.positions.next_trial  # before the job's own trials, if their shard must be rebuilt
        rows = slice(self.first, job.trials.stop)
        self.index, self.lengths = job.table["token_index"][rows].astype(np.int64), job.table["n_tokens"][rows]
        self.present = self.index < self.lengths[:, None]
        ids = job.table["token_id"][rows, : int(self.lengths.max())]
        skipped = self.first % shard_trials(job.writer.arrays)
        keys = job.keys or [(0, 0)] * (skipped + len(ids))
        self.trials = [
            Trial(i, row[:length], keys[i]) for i, (row, length) in enumerate(zip(ids, self.lengths), skipped)
        ]
        self.kept = [self._kept(name, spec.shape[3:]) for name, spec in site_arrays(job.writer.arrays).items()]

    def _kept(self, name: str, shape: Sequence[int]) -> Kept:
        if name == "resid":
            sites = sorted({*map(Site.numbered, self.job.layers), *([EMBED] if self.tokens else [])})
            return Kept(name, sites, tuple(shape), every_token=self.tokens is not None)
        sites = [Site(layer, Part.named(name)) for layer in self.job.layers if layer != EMBED.number]
        own = (shape[0], int(self.lengths.max())) if name == "pattern" else tuple(shape)
        return Kept(name, sites, own, every_token=False)

    def _rows(self, kept: Kept, part: slice) -> np.ndarray:
        """(trial, position): where each position falls among the batch's own tokens."""
        sizes = np.maximum(self.lengths[part] - kept.shared, 0)
        return (np.cumsum(sizes) - sizes)[:, None] + self.index[part] - kept.shared

    def write(self, part: slice, values: Sequence[Callable[[], np.ndarray]]) -> None:
        if self.failed:
            return
        self.failed, sites = True, {}
        for each, fetch in zip(self.kept, values):
            raw = np.concatenate([each.prefix_values, fetch()], 1) if len(each.prefix_tokens) else fetch()
            sites[each.name] = self._at_positions(each, raw, part)
            if each.every_token:
                self._write_tokens(each, raw, part)
        self.positions.add(self.first + part.start, sites)
        self.failed = False

    def _at_positions(self, kept: Kept, raw: np.ndarray, part: slice) -> np.ndarray:
        """(trial, layer, position, ...), from the prefix's rows followed by the batch's."""
        index, present = self.index[part], self.present[part]
        late = present & (index >= kept.shared)
        own = self._rows(kept, part) if kept.every_token else np.cumsum(late).reshape(late.shape) - 1
        rows = np.where(late, len(kept.prefix_tokens) + own, kept.prefix_tokens.searchsorted(index))[present]
        found = np.full((len(index), len(self.job.layers), index.shape[1], *kept.shape), np.nan, np.float32)
        for at, site in enumerate(kept.sites):
            if site.number in self.job.layers:
                widened = self._widened(kept, raw, at, rows, part)
                found[:, self.job.layers.index(site.number)][present] = widened.reshape(-1, *kept.shape)
        return found

    def _write_tokens(self, kept: Kept, raw: np.ndarray, part: slice) -> None:
        assert self.tokens is not None
        lengths = self.lengths[part]
        token = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        rows = np.where(token < kept.shared, token, kept.shared + np.cumsum(token >= kept.shared) - 1)
        rows = rows[lengths[: max(self.job.trials.start - self.first - part.start, 0)].sum() :]
        self.tokens.add(lambda layer, start, stop: self._widened(kept, raw, layer, rows[start:stop], part), len(rows))

    def _widened(self, kept: Kept, raw: np.ndarray, layer: int, rows: np.ndarray, part: slice) -> np.ndarray:
        """Some rows in float32, checked. It is done a piece at a time, in NumPy, to stay off torch's threads."""
        found = raw[layer].take(rows, 0)
        if found.dtype == np.uint16:  # bfloat16 is the top half of a float32
            found = np.left_shift(found, 16, dtype=np.uint32).view(np.float32)
        if not np.isfinite(found).all():
            raise StreambankError(
                f"The model gave non-finite activations (NaN or inf) at layer {kept.sites[layer].label}, among trials "
                f"{self.first + part.start} to {self.first + part.stop - 1}, in {self.dtype}. "
                "Use bfloat16 or float32 if this is float16, and check the weights and any edits."
            )
        return found.astype(np.float32, copy=False)

    def _known_earlier(self) -> np.ndarray:
        """(trial, layer, position): where the trials of the shards before this job's have a pattern."""
        block, table = shard_trials(self.job.writer.arrays), self.job.table
        rows = slice(self.job.trials.start // block * block)
        present = table["token_index"][rows] < table["n_tokens"][rows][:, None]
        return present[:, None] & (np.array(self.job.layers) != EMBED.number)[:, None]

    def commit(self, writes: list[Future[None]], made_by: Mapping[str, str]) -> None:
        for write in writes:
            write.result()
        shards = self.positions.close() | (self.tokens.close() if self.tokens else {})
        if self.job.pads_from is not None:
            shards |= pad_patterns(self.job.writer, self._known_earlier(), self.job.pads_from, self.pool)
        self.job.writer.note_maker(**made_by)
        self.job.writer.commit(self.job.number, shards)
