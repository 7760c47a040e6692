"""The extraction job: forward passes on this thread, while another copies, compresses and writes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from streambank.errors import StreambankError
from streambank.store.activations import PositionWriter, TokenWriter
from streambank.store.reader import StoredArray
from streambank.store.store import ShardWriter
from streambank.workers.engine.runs import NO_TOKENS, Capture, Run, shared_tokens
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.model.sites import EMBED, Site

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

    def __call__(self, runner: "Runner") -> Future[None]:
        import torch

        pool, stage = ThreadPoolExecutor(torch.get_num_threads() + 1), ThreadPoolExecutor(1)
        sink = _Sink(self, pool, runner.spec.dtype)
        queue: deque[Future[None]] = deque()
        try:
            for part, values in sink.compute(runner):
                queue.append(stage.submit(sink.write, part, _to_host(values)))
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


class _Sink:
    """One job's batches, from the model to the store."""

    def __init__(self, job: ExtractJob, pool: ThreadPoolExecutor, dtype: str) -> None:
        self.job, self.dtype, self.failed = job, dtype, False
        self.positions = PositionWriter(job.writer, job.trials.start, pool)
        self.tokens = TokenWriter(job.writer, job.packed, pool) if "tokens/embed" in job.writer.arrays else None
        self.first = self.positions.next_trial  # before the job's own trials, if their shard must be rebuilt
        rows = slice(self.first, job.trials.stop)
        self.index, self.lengths = job.table["token_index"][rows].astype(np.int64), job.table["n_tokens"][rows]
        self.present = self.index < self.lengths[:, None]
        ids = job.table["token_id"][rows, : int(self.lengths.max())]
        skipped = self.first % job.writer.arrays["resid"].shards[0]
        keys = job.keys or [(0, 0)] * (skipped + len(ids))
        self.trials = [
            Trial(i, row[:length], keys[i]) for i, (row, length) in enumerate(zip(ids, self.lengths), skipped)
        ]
        self.sites = sorted({*map(Site.numbered, job.layers), *([EMBED] if self.tokens else [])})
        self.shared = 0
        self.prefix_values = np.empty(0)

    def compute(self, runner: "Runner") -> Iterator[tuple[slice, "Tensor"]]:
        """Yield each batch's trials and its (site, row, hidden) values."""
        from streambank.workers.jobs.batch import Batch, borrowed_sites, sources_of

        fixed, trials = self.job.fixed, self.trials
        for each in fixed:
            each.intervention.load(runner, each)
        sources = [sources_of(trial, fixed) for trial in trials]
        longest = max([int(self.lengths.max()), *(len(prompt) for own in sources for prompt in own.values())])
        batch = Batch(runner, runner.engine(longest), borrowed_sites(fixed, trials))
        # A user's hook or function may look at the whole prompt, and some models depend on its length.
        if batch.engine.reuses_bases and not fixed and self.tokens is None:
            self.lengths = np.where(self.present, self.index + 1, 1).max(1)  # nothing after the last position is needed
            trials = [trial._replace(tokens=trial.tokens[:length]) for trial, length in zip(trials, self.lengths)]
        prefix = self._prefix(runner, batch, trials) if batch.engine.reuses_bases and not any(sources) else None
        sizes = np.maximum(self.lengths - self.shared, 0) + [sum(map(len, own.values())) for own in sources]

        def forward(part: slice) -> tuple[slice, "Tensor"]:
            with batch.engine.forgetting():
                batch.run_sources({key: prompt for own in sources[part] for key, prompt in own.items()}.values())
                runs, tokens = [], []
                for trial, index, present in zip(trials[part], self.index[part], self.present[part]):
                    if len(trial.tokens) > self.shared:
                        runs.append(replace(batch.clean_run(trial, fixed), base=prefix, start=self.shared, family=0))
                        wanted = np.arange(len(trial.tokens)) if self.tokens else index[present]
                        tokens.append(wanted[wanted >= self.shared])
                if prefix and not runs:  # it all lies in the prefix, so this gives no rows
                    runs, tokens = [Run(prefix.tokens[:1])], [NO_TOKENS]
                return part, batch.engine.run(runs, [Capture(self.sites, tokens)])[0]

        most = BATCH_BYTES // (4 * len(self.sites) * runner.spec.hidden) if self.tokens else np.inf
        yield from runner.batches(sizes.tolist(), lambda: int(min(runner.budget.tokens, most)), forward)

    def _prefix(self, runner: "Runner", batch: "Batch", trials: Sequence[Trial]) -> Run | None:
        """What the store's trials begin with gets a pass of its own, to be the same to the bit in every job."""
        runs = [batch.clean_run(trial, self.job.fixed) for trial in trials]
        longest = max(runs, key=lambda run: len(run.tokens))
        self.shared = min(self.job.prefix, shared_tokens(runs) if self.job.fixed else len(longest.tokens))
        if not self.shared:
            return None
        prefix, whole = Run(longest.tokens[: self.shared], longest.edits), Capture(self.sites, [np.arange(self.shared)])
        (values,) = runner.batches(
            [self.shared], lambda: self.shared, lambda _: batch.engine.run([prefix], [whole], True)
        )
        self.prefix_values = _to_host(values[0])()
        return prefix

    def _rows(self, part: slice) -> np.ndarray:
        """(trial, position): where each position falls among the batch's own tokens."""
        sizes = np.maximum(self.lengths[part] - self.shared, 0)
        return (np.cumsum(sizes) - sizes)[:, None] + self.index[part] - self.shared

    def write(self, part: slice, values: Callable[[], np.ndarray]) -> None:
        if self.failed:
            return
        self.failed = True
        raw = values()
        raw = np.concatenate([self.prefix_values, raw], 1) if self.shared else raw  # the prefix's rows come first
        index, present = self.index[part], self.present[part]
        late = present & (index >= self.shared)
        own = self._rows(part) if self.tokens else np.cumsum(late).reshape(late.shape) - 1
        rows = np.where(late, self.shared + own, index)[present]
        sites = np.full((len(index), len(self.job.layers), index.shape[1], raw.shape[2]), np.nan, np.float32)
        for i, layer in enumerate(self.job.layers):
            sites[:, i][present] = self._widened(raw, self.sites.index(Site.numbered(layer)), rows, part)
        self.positions.add(sites)
        if self.tokens:
            lengths = self.lengths[part]
            token = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            rows = np.where(token < self.shared, token, self.shared + np.cumsum(token >= self.shared) - 1)
            rows = rows[lengths[: max(self.job.trials.start - self.first - part.start, 0)].sum() :]
            self.tokens.add(lambda layer, start, stop: self._widened(raw, layer, rows[start:stop], part), len(rows))
        self.failed = False

    def _widened(self, raw: np.ndarray, layer: int, rows: np.ndarray, part: slice) -> np.ndarray:
        """Some rows in float32, checked. It is done a piece at a time, in NumPy, to stay off torch's threads."""
        found = raw[layer].take(rows, 0)
        if found.dtype == np.uint16:  # bfloat16 is the top half of a float32
            found = np.left_shift(found, 16, dtype=np.uint32).view(np.float32)
        if not np.isfinite(found).all():
            raise StreambankError(
                f"The model gave non-finite activations (NaN or inf) at layer {self.sites[layer].label}, among trials "
                f"{self.first + part.start} to {self.first + part.stop - 1}, in {self.dtype}. "
                "Use bfloat16 or float32 if this is float16, and check the weights and any edits."
            )
        return found.astype(np.float32, copy=False)

    def commit(self, writes: list[Future[None]], made_by: Mapping[str, str]) -> None:
        for write in writes:
            write.result()
        shards = self.positions.close() | (self.tokens.close() if self.tokens else {})
        self.job.writer.note_maker(**made_by)
        self.job.writer.commit(self.job.number, shards)
