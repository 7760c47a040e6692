"""Model jobs in this process."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from streambank.workers.executors.scheduler import Executor, Job
from streambank.workers.model.spec import ModelSpec


def runner_of(model: Any, gpus: int = 1, threads: int | None = None) -> Any:
    """A `ModelSpec`, loaded in this process. Anything else is a runner already."""
    if not isinstance(model, ModelSpec):
        return model
    import torch

    from streambank.workers.engine.runner import runner_for

    if threads:
        torch.set_num_threads(threads)
    return runner_for(model, gpus)


class LocalModel(Executor):
    """Model jobs on the calling thread. One job may still be writing while the next computes."""

    def __init__(self, spec: ModelSpec, gpus: int) -> None:
        self.spec, self.gpus = spec, gpus
        self.runner: Any = None
        self.started: list[Future[Any]] = []

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        self.started = [future for future in self.started if not future.done()]
        if len(self.started) > 1:
            return None
        self.runner = self.runner or runner_of(self.spec, self.gpus)
        future: Future[Any] = Future()
        try:
            with self.runner.evaluating():
                result = job.run(self.runner)
            if isinstance(result, Future):
                self.started.append(result)
                return result
            future.set_result(result)
        except OSError as error:
            future.set_exception(error)
        return future

    def close(self, running: Sequence[Future[Any]]) -> None:
        wait(running)
