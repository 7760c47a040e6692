"""Executors on Ray: long-lived actors for model jobs, tasks for analysis jobs."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import threadpool_limits

from streambank.errors import StreambankError
from streambank.store.store import ShardWriter
from streambank.workers.executors import ray_session as ray
from streambank.workers.executors.local_model import runner_of
from streambank.workers.executors.scheduler import Executor, Job, WorkerLost, settle
from streambank.workers.model.spec import ModelSpec

log = logging.getLogger("streambank")
IDLE_SECONDS = 120.0  # after which a shared cluster gets a worker's GPUs back
GRACE_SECONDS = 60.0  # for a node to come back when the last suitable one is lost


class _Worker:
    """The actor. It computes one job at a time, while the one before may still be writing."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self.lane = ThreadPoolExecutor(1)

    def ready(self) -> None:
        pass

    def run(self, spec: ModelSpec, gpus: int, threads: int, stores: Sequence[ShardWriter], job: Any) -> Any:
        def compute() -> Any:
            _see(stores)
            runner = runner_of(spec, gpus, threads)
            with runner.evaluating():
                return job(runner)

        return ray.caught(lambda: settle(self.lane.submit(compute).result()))


def _task(environment: dict[str, str], threads: int, job: Callable[[], Any]) -> Any:
    os.environ.update(environment)
    with threadpool_limits(threads):  # a reused process keeps its old thread count otherwise
        return ray.caught(job)


def _see(stores: Sequence[ShardWriter]) -> None:
    for store in stores:
        store.require_visible()


def require_shared(stores: Sequence[ShardWriter]) -> None:
    """Have each node look for the stores, before any of them starts work."""
    if stores and not ray.is_private():
        nodes = [node for node, resources in ray.nodes().items() if resources.get("CPU") or resources.get("GPU")]
        for look in [ray.as_future(ray.start(ray.caught, _see, stores, node=node, num_cpus=0)) for node in nodes]:
            if not isinstance(look.exception(), WorkerLost | OSError):
                look.result()


def _kinds() -> list[tuple[dict[str, float], int]]:
    """Every kind of node that is here or may come, with how many there can be."""
    return [*((resources, 1) for resources in ray.nodes().values()), *ray.possible_nodes()]


class _Watch:
    """Turns a wait for a node that can never come into an error: at once, or if such nodes stay lost."""

    def __init__(self, request: dict[str, float], remedy: str) -> None:
        self.request, self.remedy = request, remedy
        self.looked, self.met = -float("inf"), False
        self()

    def __call__(self) -> bool:
        """Look at the cluster if that is due, and say whether it was."""
        if time.monotonic() - self.looked < GRACE_SECONDS:
            return False
        met = any(all(node.get(name, 0) >= n for name, n in self.request.items()) for node, _ in _kinds())
        if not met and not self.met:
            asked = (
                f"{n / 2**30:.1f} GiB of memory" if k == "memory" else f"{n:g} {k}" for k, n in self.request.items()
            )
            raise StreambankError(
                f"No node of this Ray cluster has {' and '.join(asked)}, or can be added. {self.remedy}"
            )
        self.looked, self.met = time.monotonic(), met
        return True


@dataclass(eq=False)
class _Actor:
    handle: Any
    session: Any
    gpus: int
    node: str | None
    ready: Future[None]
    jobs: list[Future[Any]] = field(default_factory=list)
    used: float = field(default_factory=time.monotonic)

    def touch(self, _: Future[Any]) -> None:
        self.used = time.monotonic()

    @property
    def load(self) -> int:
        return sum(not job.done() for job in self.jobs)

    @property
    def idle(self) -> bool:
        return self.ready.done() and not self.load and time.monotonic() - self.used > IDLE_SECONDS

    @property
    def lost(self) -> bool:
        return any(isinstance(job.exception(), WorkerLost) for job in [self.ready, *self.jobs] if job.done())


class _Pool:
    """This program's actors. They outlive a call, so that models stay loaded."""

    def __init__(self) -> None:
        self.actors: list[_Actor] = []
        self.lock = threading.RLock()
        self.reaper: threading.Thread | None = None

    def drop(self, unwanted: Callable[[_Actor], bool]) -> None:
        with self.lock:
            for actor in [actor for actor in self.actors if unwanted(actor)]:
                self.actors.remove(actor)
                if actor.session == ray.session():
                    ray.kill(actor.handle)

    def reap_when_idle(self) -> None:
        def reap() -> None:
            while True:
                time.sleep(1)
                self.drop(lambda actor: actor.idle and ray.joined())

        if self.reaper is None:
            self.reaper = threading.Thread(target=reap, daemon=True)
            self.reaper.start()


pool = _Pool()


class RayModel(Executor):
    """One actor per `gpus` GPUs, or per node if the cluster has no GPUs. Actors pull jobs as they fall free."""

    def __init__(
        self, spec: ModelSpec, jobs: int, workers: int | None, gpus: int | None, stores: Sequence[ShardWriter]
    ) -> None:
        self.spec, self.jobs, self.workers, self.stores = spec, jobs, workers, stores
        self.gpus = gpus or int(any(node.get("GPU") for node, _ in _kinds()))
        request = {"GPU": float(self.gpus)} if self.gpus else {"CPU": 1.0}
        self.watch = _Watch(request, "Lower gpus_per_worker, or add a larger node.")
        self.environment, session = ray.worker_environment(), ray.session()
        self.looked = -float("inf")
        self.failed_starts = 0
        self.nodes: dict[str, dict[str, float]] = {}
        pool.drop(lambda actor: actor.session != session or actor.gpus != self.gpus)
        pool.reap_when_idle()

    def _resize(self, waiting: int) -> None:
        """Replace lost actors, and ask for as many as there are jobs and the cluster has or may get room for."""
        for actor in pool.actors:
            if actor.ready.done() and (error := actor.ready.exception()):
                self.failed_starts += 1
                if self.failed_starts > 3 * len(pool.actors) + 3:
                    raise StreambankError(f"Workers do not start. Is streambank installed on every node? {error}")
        if not any(actor.lost for actor in pool.actors) and time.monotonic() - self.looked < 1:
            return
        self.looked, live = time.monotonic(), ray.nodes()
        pool.drop(lambda actor: actor.lost or (actor.node is not None and actor.node not in live))
        nodes = {node: found for node, found in live.items() if found.get("GPU" if self.gpus else "CPU")}
        kinds = [(found, 1) for found in nodes.values()] if not self.gpus else _kinds()
        room = sum(count * (int(found.get("GPU", 0)) // self.gpus if self.gpus else 1) for found, count in kinds)
        wanted = min(self.workers or max(room, 1), waiting + sum(actor.load for actor in pool.actors))
        while len(pool.actors) < wanted:
            crowd = Counter(actor.node for actor in pool.actors)
            node = None if self.gpus else min(nodes, key=lambda n: crowd[n] / nodes[n]["CPU"], default=None)
            # An idle actor holds no CPUs, so that analysis tasks can use them all.
            options = {"num_gpus": self.gpus, "num_cpus": int(not self.gpus and not node), "max_concurrency": 2}
            handle = ray.start(_Worker, self.environment, node=node, **options)
            pool.actors.append(_Actor(handle, ray.session(), self.gpus, node, ray.as_future(handle.ready.remote())))
            pool.actors[-1].ready.add_done_callback(pool.actors[-1].touch)
        self.nodes = nodes

    def _threads(self, actor: _Actor, team: Sequence[_Actor]) -> int:
        if self.gpus:
            shares = [found.get("CPU", 1) * self.gpus / found["GPU"] for found in self.nodes.values()]
        else:
            sharing = min(self.jobs, sum(other.node == actor.node for other in team))
            shares = [self.nodes.get(actor.node or "", {}).get("CPU", 1) / sharing]
        return max(1, int(min(shares, default=1)))

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        with pool.lock:
            self._resize(waiting)
            team = sorted(pool.actors, key=lambda actor: not actor.ready.done())[: self.workers]
            ready = [actor for actor in team if actor.ready.done() and not actor.lost]
            actor = min(ready, key=lambda actor: actor.load, default=None)
            # A second job hides the gap between jobs, but the last few go to whoever is free first.
            if actor is None or actor.load >= (2 if waiting > len(team) else 1):
                return None
            call = actor.handle.run.remote(
                self.spec, max(self.gpus, 1), self._threads(actor, team), self.stores, job.run
            )
            future = ray.as_future(call)
            future.add_done_callback(actor.touch)
            actor.jobs, actor.used = [*(each for each in actor.jobs if not each.done()), future], time.monotonic()
            return future

    def poll(self) -> None:
        if self.watch() and not any(actor.ready.done() for actor in pool.actors):
            log.info("Waiting for Ray to free or add a node with %s.", self.watch.request)

    def close(self, running: Sequence[Future[Any]]) -> None:
        cut_short = {future for future in running if not future.done()}
        starting = self.gpus and ray.joined()  # a pending actor would make the autoscaler add a node
        pool.drop(lambda a: a.lost or bool(starting and not a.ready.done()) or bool(cut_short & set(a.jobs)))


class RayTasks(Executor):
    """One task per job, each declaring its memory."""

    def __init__(self, jobs: Sequence[Job], workers: int | None, gpus: bool) -> None:
        self.gpus, self.environment = int(gpus), ray.worker_environment()
        request = {"CPU": 1.0, "memory": float(max(job.memory for job in jobs)), **({"GPU": 1.0} if gpus else {})}
        self.watch = _Watch(request, "Use fewer trials, or add a larger node.")
        if gpus:
            pool.drop(lambda actor: bool(actor.gpus) and not actor.load)
        slots = sum(count * node.get("GPU" if gpus else "CPU", 0) for node, count in _kinds())
        self.width = workers or int(min(2 * slots, 4096))
        smallest = min((node["CPU"] for node in ray.nodes().values() if node.get("CPU")), default=1)
        self.threads = 1 if gpus else max(1, int(min(smallest // min(self.width, len(jobs)), smallest)))
        self.running: dict[Future[Any], Any] = {}

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        self.running = {future: task for future, task in self.running.items() if not future.done()}
        if len(self.running) >= self.width:
            return None
        options: dict[str, Any] = {
            "num_cpus": self.threads,
            "num_gpus": self.gpus,
            "memory": job.memory or None,
            "max_retries": 0,
        }
        task = ray.start(_task, self.environment, self.threads, job.run, **options)
        future = ray.as_future(task)
        self.running[future] = task
        return future

    def poll(self) -> None:
        self.watch()

    def close(self, running: Sequence[Future[Any]]) -> None:
        for future, task in self.running.items():
            if not future.done():
                ray.cancel(task)
