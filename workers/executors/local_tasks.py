"""Analysis jobs on threads of this process."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from streambank.workers.executors.scheduler import Executor, Job


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
