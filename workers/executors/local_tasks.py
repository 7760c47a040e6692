"""Analysis jobs on threads of this process."""

import ctypes
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from streambank.workers.executors.scheduler import Executor, Job

STOP_SECONDS = 3  # the wait for jobs to stop; one that is inside a longer matrix product stops when that ends
_turn = threading.RLock()  # BLAS's thread count is the whole process's, so calls from several threads take turns


def _new_turn() -> None:
    """A forked child has no thread that could release its parent's lock."""
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_new_turn)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Stopped(BaseException):
    """Raised in a job's thread when its call has ended, as KeyboardInterrupt is in the main thread."""


class LocalTasks(Executor):
    """Analysis jobs on threads, as many as the cores and the memory allow, sharing out the BLAS threads."""

    def __init__(self, jobs: Sequence[Job], most: int | None) -> None:
        fit = psutil.virtual_memory().available // max(1, *(job.memory for job in jobs))
        self.width = max(1, min(most or cores(), cores(), len(jobs), fit))
        self.pool = ThreadPoolExecutor(self.width)
        self.started: list[Future[Any]] = []
        self.held: ExitStack | None = None
        self.busy: set[int] = set()  # the threads that are inside a job
        self.closed, self.guard = False, threading.Lock()

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        if self.held is None:  # taken here, where `close` is sure to follow
            self.held = ExitStack()
            self.held.enter_context(_turn)
            self.held.enter_context(threadpool_limits(max(1, cores() // self.width), "blas"))
        self.started = [future for future in self.started if not future.done()]
        if len(self.started) >= self.width:
            return None
        self.started.append(self.pool.submit(self._run, job))
        return self.started[-1]

    def _run(self, job: Job) -> Any:
        with self.guard:
            if self.closed:
                raise _Stopped
            self.busy.add(threading.get_ident())
        try:
            return job.run()
        finally:
            with self.guard:
                self.busy.discard(threading.get_ident())

    def close(self, running: Sequence[Future[Any]]) -> None:
        with self.held or ExitStack():
            with self.guard:
                self.closed = True
                for thread in self.busy:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Stopped))
            self.pool.shutdown(wait=False, cancel_futures=True)
            wait([future for future in self.started if not future.cancelled()], STOP_SECONDS)
