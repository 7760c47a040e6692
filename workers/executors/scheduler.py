"""Running a list of repeatable jobs: order, retry and progress, for every executor."""

import errno
import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

log = logging.getLogger("streambank")
ATTEMPTS = 4
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES}


@dataclass(frozen=True)
class Job:
    """`run` takes the model's runner, or nothing if it is an analysis. It may return a future of its result."""

    run: Callable[..., Any]
    cost: float = 1  # in the progress bar's unit; the dearest jobs go first
    memory: int = 0


@dataclass(frozen=True)
class Deferred:
    """A job's `run`, built only when it is called or sent to a worker, so that waiting jobs take no memory."""

    build: Callable[[], Callable[..., Any]]

    def __call__(self, *runner: Any) -> Any:
        return self.build()(*runner)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.build(),)


class WorkerLost(RuntimeError):
    """A worker died under a job."""


class Executor:
    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        """Start a job, or give None if no worker is free. `waiting` counts it and those behind it."""
        raise NotImplementedError

    def poll(self) -> None:
        """Raise if waiting is hopeless."""

    def close(self, running: Sequence[Future[Any]]) -> None:
        """End this list of jobs, and any that still run."""


def settle(result: Any) -> Any:
    return result.result() if isinstance(result, Future) else result


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, WorkerLost) or (isinstance(error, OSError) and error.errno not in _LASTING)


def run_jobs(executor: Executor, jobs: Sequence[Job], label: str, unit: str, done: Callable[[int, Any], None]) -> None:
    """Run every job, passing its number and result to `done`. Lost workers and I/O errors are tried again."""
    queue = deque(sorted(range(len(jobs)), key=lambda i: -jobs[i].cost))
    running: dict[Future[Any], int] = {}
    failures: Counter[int] = Counter()
    progress = _Progress(label, sum(round(job.cost) for job in jobs), unit)
    try:
        while queue or running:
            executor.poll()
            future = executor.submit(jobs[queue[0]], len(queue)) if queue else None
            if future is not None:
                running[future] = queue.popleft()
            elif not running:
                time.sleep(0.02)
            for finished in wait(running, 0 if future else 0.1, FIRST_COMPLETED).done:
                number, error = running.pop(finished), finished.exception()
                if error is None:
                    done(number, finished.result())
                    progress.add(round(jobs[number].cost))
                    continue
                failures[number] += 1
                if not _may_pass(error) or failures[number] == ATTEMPTS:
                    raise error
                log.warning("%s: trying a job again after %s: %s", label, type(error).__name__, error)
                time.sleep(0.1 * 2 ** failures[number])
                queue.append(number)
    finally:
        progress.close()
        executor.close(list(running))


class _Progress:
    """A bar in a terminal or a notebook; a plain line now and then in a log."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        from tqdm import auto, tqdm

        self.meter, self.label, self.total, self.unit = tqdm.format_meter, label, total, f" {unit}"
        self.count, self.began = 0, time.monotonic()
        self.logged = self.began
        live = (sys.stderr.isatty() or "ipykernel" in sys.modules) and log.isEnabledFor(logging.INFO)
        self.bar = (
            auto.tqdm(total=total, desc=label, unit=self.unit, unit_scale=total > 9999, smoothing=0) if live else None
        )

    def add(self, count: int) -> None:
        self.count += count
        now = time.monotonic()
        if self.bar is not None:
            self.bar.update(count)
        elif now - self.logged > 30 or self.count == self.total:
            self.logged = now
            shape = "{desc}: {n:,} of {total:,}{unit}, {rate_noinv_fmt}, {elapsed} gone, {remaining} left"
            log.info(
                self.meter(
                    self.count, self.total, now - self.began, prefix=self.label, unit=self.unit, bar_format=shape
                )
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
