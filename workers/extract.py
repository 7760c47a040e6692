"""The extraction job: forward passes on this thread, while another copies, compresses and writes."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import StreambankError
from ..store.activations import PositionWriter, TokenWriter
from ..store.reader import StoredArray
from ..store.store import ShardWriter
from .runs import EMBED, Run

if TYPE_CHECKING:
    from torch import Tensor

    from .runner import Runner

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
            (values,) = runner.batches([shared], int, lambda _: engine.activations([prefix], self.layers, None, True))
            self.prefix_values = self._on_host(values, None)
        sizes = np.maximum(self.lengths - shared, 0)

        def forward(part: slice) -> tuple[slice, "Tensor"]:
            import torch

            runs = [Run(prompt, prefix, shared) for prompt in self.prompts[part] if len(prompt) > shared]
            rows = None if self.tokens else self._rows(part)[self.present[part] & (self.index[part] >= shared)]
            if not runs:
                return part, torch.empty(len(self.layers), 0, runner.spec.hidden)
            return part, engine.activations(runs, self.layers, rows, False)

        most = BATCH_BYTES // (4 * len(self.layers) * runner.spec.hidden) if self.tokens else np.inf
        yield from runner.batches(sizes.tolist(), lambda: int(min(runner.budget, most)), forward)

    def _rows(self, part: slice) -> np.ndarray:
        """(trial, position): where each position falls among the batch's own tokens."""
        sizes = np.maximum(self.lengths[part] - self.shared, 0)
        return (np.cumsum(sizes) - sizes)[:, None] + self.index[part] - self.shared

    def _on_host(self, values: "Tensor", ready: Any) -> "Tensor":
        import torch

        if ready is None:
            return values.cpu()
        with torch.cuda.stream(stream := torch.cuda.Stream(values.device)):
            stream.wait_event(ready)
            return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)

    def write(self, part: slice, values: "Tensor", ready: Any) -> None:
        if self.failed:
            return
        self.failed = True
        own = _Values(self._on_host(values, ready), self)
        prefix = _Values(self.prefix_values, self) if self.shared else own
        index, present = self.index[part], self.present[part]
        late, early = present & (index >= self.shared), present & (index < self.shared)
        sites = np.full((len(index), len(self.job.layers), index.shape[1], values.shape[2]), np.nan, np.float32)
        rows = self._rows(part)[late] if self.tokens else slice(None)
        for i, layer in enumerate(self.job.layers):
            sites[:, i][late] = own.rows(self.layers.index(layer), rows, part)
            sites[:, i][early] = prefix.rows(self.layers.index(layer), index[early], part)
        self.positions.add(sites)
        if self.tokens:
            self._write_tokens(self.tokens, part, own, prefix)
        self.failed = False

    def _write_tokens(self, writer: TokenWriter, part: slice, own: "_Values", prefix: "_Values") -> None:
        lengths = self.lengths[part]
        token = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        late = token >= self.shared
        row = np.where(late, np.cumsum(late) - 1, token)
        skip = int(lengths[: max(self.job.trials.start - self.first - part.start, 0)].sum())

        def source(layer: int, start: int, stop: int) -> np.ndarray:
            at = slice(skip + start, skip + stop)
            if not self.shared:
                return own.rows(layer, at, part)
            out = np.empty((stop - start, own.raw.shape[2]), np.float32)
            out[late[at]] = own.rows(layer, row[at][late[at]], part)
            out[~late[at]] = prefix.rows(layer, row[at][~late[at]], part)
            return out

        writer.add(source, len(token) - skip)

    def commit(self, writes: list[Future[None]]) -> None:
        for write in writes:
            write.result()
        shards = self.positions.close() | (self.tokens.close() if self.tokens else {})
        self.job.writer.commit(self.job.number, shards)


class _Values:
    """Host values in the model's dtype, widened to float32 and checked a piece at a time, without torch's threads."""

    def __init__(self, values: "Tensor", sink: _Sink) -> None:
        import torch

        self.sink = sink
        self.raw = (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()

    def rows(self, layer: int, rows: Any, part: slice) -> np.ndarray:
        found = self.raw[layer, rows]
        if found.dtype == np.uint16:  # bfloat16 is the top half of a float32
            found = np.left_shift(found, 16, dtype=np.uint32).view(np.float32)
        if not np.isfinite(found).all():
            sink = self.sink
            name = "embed" if sink.layers[layer] == EMBED else sink.layers[layer]
            raise StreambankError(
                f"The model gave non-finite activations (NaN or inf) at layer {name}, among trials "
                f"{sink.first + part.start} to {sink.first + part.stop - 1}, in {sink.dtype}. "
                "Use bfloat16 or float32 if this is float16, and check the weights."
            )
        return found.astype(np.float32, copy=False)
