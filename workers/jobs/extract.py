"""The extraction job: forward passes on this thread, while another copies, compresses and writes."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from streambank.workers.jobs.extract_sink import Assignment, Sink

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Runner

QUEUED_BATCHES = 2  # one being written and one ready, so that the model never waits for a slow write


class ExtractJob(Assignment):
    def __call__(self, runner: "Runner") -> Future[None]:
        import torch

        from streambank.workers.jobs.extract_passes import ExtractPasses, to_host

        pool, stage = ThreadPoolExecutor(torch.get_num_threads() + 1), ThreadPoolExecutor(1)
        sink = Sink(self, pool, runner.spec.dtype)
        queue: deque[Future[None]] = deque()
        try:
            for part, values in ExtractPasses(runner, sink.trials, sink.index, sink.kept, self.fixed, self.prefix):
                queue.append(stage.submit(sink.write, part, list(map(to_host, values))))
                while len(queue) > QUEUED_BATCHES:
                    queue.popleft().result()
            return stage.submit(sink.commit, list(queue), runner.made_by)
        finally:
            stage.submit(pool.shutdown)
            stage.shutdown(wait=False)
