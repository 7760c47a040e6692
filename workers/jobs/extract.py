"""The extraction job: forward passes on this thread, while another copies, compresses and writes."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from streambank.errors import StreambankError
from streambank.store.activations import SiteWriter, TokenWriter, pad_patterns
from streambank.store.geometry import shard_trials, site_arrays
from streambank.store.reader import StoredArray
from streambank.store.store import ShardWriter
from streambank.workers.engine.runs import NO_TOKENS, Capture, Run, shared_tokens
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.model.sites import EMBED, Part, Site

if TYPE_CHECKING:
    from torch import Tensor

    from streambank.workers.engine.runner import Runner
    from streambank.workers.jobs.batch import Batch

QUEUED_BATCHES = 2  # one being written and one ready, so that the model never waits for a slow write
BATCH_BYTES = 2 << 30  # of one batch's activations in float32; a few are held at once


@dataclass(frozen=True)
class ExtractJob:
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

    def __call__(self, runner: "Runner") -> Future[None]:
        import torch

        pool, stage = ThreadPoolExecutor(torch.get_num_threads() + 1), ThreadPoolExecutor(1)
        sink = _Sink(self, pool, runner.spec.dtype)
        queue: deque[Future[None]] = deque()
        try:
            for part, values in sink.compute(runner):
                queue.append(stage.submit(sink.write, part, list(map(_to_host, values))))
                while len(queue) > QUEUED_BATCHES:
                    queue.popleft().result()
            return stage.submit(sink.commit, list(queue), runner.made_by)
        finally:
            stage.submit(pool.shutdown)
            stage.shutdown(wait=False)


def _to_host(values: "Tensor") -> Callable[[], np.ndarray]:
    """A call that gives the values in the model's dtype, and bfloat16 as its bits. Any thread may make it.

    CUDA copies them then, on a stream of their own. Other devices allow only one thread, so they are copied now.
    """
    import torch

    values = values.view(torch.uint16) if values.dtype == torch.bfloat16 else values
    if not values.is_cuda:
        found = values.cpu().numpy()
        return lambda: found
    ready = torch.cuda.current_stream(values.device).record_event()

    def copy() -> np.ndarray:
        with torch.cuda.stream(stream := torch.cuda.Stream(values.device)):
            stream.wait_event(ready)
            return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values).numpy()

    return copy


@dataclass
class _Kept:
    """What a job keeps of one site."""

    name: str
    sites: list[Site]
    shape: tuple[int, ...]  # of one token's values
    every_token: bool
    prefix_tokens: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # those that it keeps, in order
    prefix_values: np.ndarray = field(default_factory=lambda: np.empty(0))

    def capture(self, tokens: Sequence[np.ndarray]) -> Capture:
        return Capture(self.sites, tokens, keys=self.shape[-1] if self.name == "pattern" else 0)


class _Sink:
    """One job's batches, from the model to the store."""

    def __init__(self, job: ExtractJob, pool: ThreadPoolExecutor, dtype: str) -> None:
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
        self.shared = 0

    def _kept(self, name: str, shape: Sequence[int]) -> _Kept:
        if name == "resid":
            sites = sorted({*map(Site.numbered, self.job.layers), *([EMBED] if self.tokens else [])})
            return _Kept(name, sites, tuple(shape), every_token=self.tokens is not None)
        sites = [Site(layer, Part.named(name)) for layer in self.job.layers if layer != EMBED.number]
        own = (shape[0], int(self.lengths.max())) if name == "pattern" else tuple(shape)
        return _Kept(name, sites, own, every_token=False)

    def compute(self, runner: "Runner") -> Iterator[tuple[slice, list["Tensor"]]]:
        """Yield each batch's trials, and the (site, row, width) values of each of `kept`."""
        from streambank.workers.jobs.batch import Batch, borrowed_sites, sources_of

        fixed, trials = self.job.fixed, self.trials
        for each in fixed:
            each.intervention.load(runner, each)
        sources = [sources_of(trial, fixed) for trial in trials]
        longest = max([int(self.lengths.max()), *(len(prompt) for own in sources for prompt in own.values())])
        batch = Batch(
            runner,
            runner.engine(longest, edited=[site for each in fixed for site in each.sites]),
            borrowed_sites(fixed, trials),
        )
        # A user's hook or function may look at the whole prompt, and some models depend on its length.
        if batch.engine.reuses_bases and not fixed and self.tokens is None:
            self.lengths = np.where(self.present, self.index + 1, 1).max(1)  # nothing after the last position is needed
            trials = [trial._replace(tokens=trial.tokens[:length]) for trial, length in zip(trials, self.lengths)]
        prefix = self._prefix(runner, batch, trials) if batch.engine.reuses_bases and not any(sources) else None
        sizes = np.maximum(self.lengths - self.shared, 0) + [sum(map(len, own.values())) for own in sources]

        def forward(part: slice) -> tuple[slice, list["Tensor"]]:
            with batch.engine.forgetting():
                batch.run_sources({key: prompt for own in sources[part] for key, prompt in own.items()}.values())
                runs, positions, every = [], [], []
                for trial, index, present in zip(trials[part], self.index[part], self.present[part]):
                    if len(trial.tokens) > self.shared:
                        runs.append(replace(batch.clean_run(trial, fixed), base=prefix, start=self.shared, family=0))
                        positions.append(index[present & (index >= self.shared)])
                        every.append(np.arange(self.shared, len(trial.tokens)))
                if prefix and not runs:  # it all lies in the prefix, so this gives no rows
                    runs, positions, every = [Run(prefix.tokens[:1])], [NO_TOKENS], [NO_TOKENS]
                captures = [each.capture(every if each.every_token else positions) for each in self.kept]
                return part, list(batch.engine.run(runs, captures))

        most = BATCH_BYTES // (4 * len(self.kept[0].sites) * runner.spec.hidden) if self.tokens else np.inf
        trial_bytes = 4 * self.index.shape[1] * sum(len(each.sites) * math.prod(each.shape) for each in self.kept)
        # A trial whose positions hold a large share of a batch's bytes counts as that share of its tokens.
        sizes = np.maximum(sizes, int(min(runner.budget.tokens, most)) * trial_bytes // BATCH_BYTES)
        yield from runner.batches(sizes.tolist(), lambda: int(min(runner.budget.tokens, most)), forward)

    def _prefix(self, runner: "Runner", batch: "Batch", trials: Sequence[Trial]) -> Run | None:
        """What the store's trials begin with gets a pass of its own, to be the same to the bit in every job."""
        runs = [batch.clean_run(trial, self.job.fixed) for trial in trials]
        longest = max(runs, key=lambda run: len(run.tokens))
        self.shared = min(self.job.prefix, shared_tokens(runs) if self.job.fixed else len(longest.tokens))
        if not self.shared:
            return None
        prefix, positions = Run(longest.tokens[: self.shared], longest.edits), self.index[self.present]
        for each in self.kept:  # inside a block, all of a long prefix would take too much memory
            is_whole = each.name == "resid"
            each.prefix_tokens = np.arange(self.shared) if is_whole else np.unique(positions[positions < self.shared])
        captures = [each.capture([each.prefix_tokens]) for each in self.kept]
        (values,) = runner.batches(
            [self.shared], lambda: self.shared, lambda _: batch.engine.run([prefix], captures, True)
        )
        for each, own in zip(self.kept, values):
            each.prefix_values = _to_host(own)()
        return prefix

    def _rows(self, part: slice) -> np.ndarray:
        """(trial, position): where each position falls among the batch's own tokens."""
        sizes = np.maximum(self.lengths[part] - self.shared, 0)
        return (np.cumsum(sizes) - sizes)[:, None] + self.index[part] - self.shared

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

    def _at_positions(self, kept: _Kept, raw: np.ndarray, part: slice) -> np.ndarray:
        """(trial, layer, position, ...), from the prefix's rows followed by the batch's."""
        index, present = self.index[part], self.present[part]
        late = present & (index >= self.shared)
        own = self._rows(part) if kept.every_token else np.cumsum(late).reshape(late.shape) - 1
        rows = np.where(late, len(kept.prefix_tokens) + own, kept.prefix_tokens.searchsorted(index))[present]
        found = np.full((len(index), len(self.job.layers), index.shape[1], *kept.shape), np.nan, np.float32)
        for at, site in enumerate(kept.sites):
            if site.number in self.job.layers:
                widened = self._widened(kept, raw, at, rows, part)
                found[:, self.job.layers.index(site.number)][present] = widened.reshape(-1, *kept.shape)
        return found

    def _write_tokens(self, kept: _Kept, raw: np.ndarray, part: slice) -> None:
        assert self.tokens is not None
        lengths = self.lengths[part]
        token = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        rows = np.where(token < self.shared, token, self.shared + np.cumsum(token >= self.shared) - 1)
        rows = rows[lengths[: max(self.job.trials.start - self.first - part.start, 0)].sum() :]
        self.tokens.add(lambda layer, start, stop: self._widened(kept, raw, layer, rows[start:stop], part), len(rows))

    def _widened(self, kept: _Kept, raw: np.ndarray, layer: int, rows: np.ndarray, part: slice) -> np.ndarray:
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
