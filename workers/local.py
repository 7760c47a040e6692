"""Executors that need no Ray."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from .scheduler import Executor, Job
from .spec import ModelSpec


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def runner_of(model: Any, gpus: int = 1, threads: int | None = None) -> Any:
    """A `ModelSpec`, loaded in this process. Anything else is a runner already."""
    if not isinstance(model, ModelSpec):
        return model
    import torch

    from .runner import runner_for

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


class LocalTasks(Executor):
    """Analysis jobs on threads, as many as the cores and the memory allow, sharing out the BLAS threads."""

    def __init__(self, jobs: Sequence[Job], most: int | None) -> None:
        fit = psutil.virtual_memory().available // max(1, *(job.memory for job in jobs))
        self.width = max(1, min(most or cores(), cores(), len(jobs), fit))
        self.pool = ThreadPoolExecutor(self.width)
        self.limits = threadpool_limits(max(1, cores() // self.width), "blas")
        self.started: list[Future[Any]] = []

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        self.started = [future for future in self.started if not future.done()]
        if len(self.started) >= self.width:
            return None
        self.started.append(self.pool.submit(job.run))
        return self.started[-1]

    def close(self, running: Sequence[Future[Any]]) -> None:
        self.pool.shutdown(wait=False)
        self.limits.restore_original_limits()
