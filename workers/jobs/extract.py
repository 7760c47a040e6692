"""The extraction job: forward passes on this thread, while another copies, compresses and writes."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from streambank.errors import StreambankError
from streambank.store.activations import PositionWriter, TokenWriter
from streambank.store.reader import StoredArray
from streambank.store.store import ShardWriter
from streambank.workers.engine.runs import EMBED, Run

if TYPE_CHECKING:
    from torch import Tensor

    from streambank.workers.engine.runner import Runner

QUEUED_BATCHES = 2
BATCH_BYTES = 2 << 30


@dataclass(frozen=True)
class ExtractJob:
    number: int
    trials: range
    packed: int
    layers: list[int]
    prefix: int  # leading tokens that every trial of the store shares
    writer: ShardWriter
    table: dict[str, StoredArray]

    def __call__(self, runner: "Runner") -> Future[None]:
        import torch

        pool, stage = ThreadPoolExecutor(torch.get_num_threads() + 1), ThreadPoolExecutor(1)
        sink = _Sink(self, pool, runner.spec.dtype)
        queue: deque[Future[None]] = deque()
        try:
            for part, values in sink.compute(runner):
                ready = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None
                queue.append(stage.submit(sink.write, part, values, ready))
                while len(queue) > QUEUED_BATCHES:
                    queue.popleft().result()
            return stage.submit(sink.commit, list(queue))
        finally:
            stage.submit(pool.shutdown)
            stage.shutdown(wait=False)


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
        if self.tokens is None:  # nothing after the last position is needed
            self.lengths = np.where(self.present, self.index + 1, 1).max(1)
        ids = job.table["token_id"][rows, : int(self.lengths.max())]
        self.prompts = [row[:length] for row, length in zip(ids, self.lengths)]
        self.layers = [EMBED, *(layer for layer in job.layers if layer != EMBED)] if self.tokens else job.layers
        self.shared = min(job.prefix, int(self.lengths.max()))
        self.prefix_values: Any = None

    def compute(self, runner: "Runner") -> Any:
        """Yield each batch's trials and its (layer, row, hidden) values."""
        engine, shared = runner.engine(int(self.lengths.max())), self.shared
        prefix = Run(max(self.prompts, key=len)[:shared]) if shared else None
        if prefix:  # a pass of its own, so that its values are the same to the bit in every job
            (values,) = runner.batches(
                [shared], lambda: shared, lambda _: engine.activations([prefix], self.layers, None, True)
            )
            self.prefix_values = self._on_host(values, None)
        sizes = np.maximum(self.lengths - shared, 0)

        def forward(part: slice) -> tuple[slice, "Tensor"]:
            runs = [Run(prompt, prefix, shared) for prompt in self.prompts[part] if len(prompt) > shared]
            rows = None if self.tokens else self._rows(part)[self.present[part] & (self.index[part] >= shared)]
            if not runs:
                return part, values[:, :0]
            return part, engine.activations(runs, self.layers, rows, False)

        most = BATCH_BYTES // (4 * len(self.layers) * runner.spec.hidden) if self.tokens else np.inf
        yield from runner.batches(sizes.tolist(), lambda: int(min(runner.budget, most)), forward)

    def _rows(self, part: slice) -> np.ndarray:
        """(trial, position): where each position falls among the batch's own tokens."""
        sizes = np.maximum(self.lengths[part] - self.shared, 0)
        return (np.cumsum(sizes) - sizes)[:, None] + self.index[part] - self.shared

    def _on_host(self, values: "Tensor", ready: Any) -> np.ndarray:
        """The values in the model's dtype; bfloat16 as its bits. A GPU copies them on a stream of their own."""
        import torch

        if ready is not None:
            with torch.cuda.stream(stream := torch.cuda.Stream(values.device)):
                stream.wait_event(ready)
                values = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
        return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).cpu().numpy()

    def write(self, part: slice, values: "Tensor", ready: Any) -> None:
        if self.failed:
            return
        self.failed = True
        raw = self._on_host(values, ready)
        raw = np.concatenate([self.prefix_values, raw], 1) if self.shared else raw  # the prefix's rows come first
        index, present = self.index[part], self.present[part]
        late = present & (index >= self.shared)
        own = self._rows(part) if self.tokens else np.cumsum(late).reshape(late.shape) - 1
        rows = np.where(late, self.shared + own, index)[present]
        sites = np.full((len(index), len(self.job.layers), index.shape[1], raw.shape[2]), np.nan, np.float32)
        for i, layer in enumerate(self.job.layers):
            sites[:, i][present] = self._widened(raw, self.layers.index(layer), rows, part)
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
            name = "embed" if self.layers[layer] == EMBED else self.layers[layer]
            raise StreambankError(
                f"The model gave non-finite activations (NaN or inf) at layer {name}, among trials "
                f"{self.first + part.start} to {self.first + part.stop - 1}, in {self.dtype}. "
                "Use bfloat16 or float32 if this is float16, and check the weights."
            )
        return found.astype(np.float32, copy=False)

    def commit(self, writes: list[Future[None]]) -> None:
        for write in writes:
            write.result()
        shards = self.positions.close() | (self.tokens.close() if self.tokens else {})
        self.job.writer.commit(self.job.number, shards)
