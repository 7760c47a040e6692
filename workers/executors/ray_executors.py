"""Executors on Ray: long-lived actors for model jobs, tasks for analysis jobs."""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from streambank.errors import StreambankError
from streambank.workers.executors import collector
from streambank.workers.executors import ray_session as ray
from streambank.workers.executors.capacity import LOOK_SECONDS, REMIND_SECONDS, Capacity, Watch
from streambank.workers.executors.local_model import runner_of
from streambank.workers.executors.scheduler import Executor, Job, WorkerLost, settle
from streambank.workers.model.spec import ModelSpec

if TYPE_CHECKING:  # it brings xarray, which a worker imports only once it needs to
    from streambank.store.store import ShardWriter

Stores = Sequence["ShardWriter"]
log = logging.getLogger("streambank")
IDLE_SECONDS = 120.0  # after which a shared cluster gets a worker's GPUs back
MOST_TASKS = 4096  # sent to Ray at once; each takes some of the driver's memory


@cache
def _import_engine() -> None:
    """On an actor: torch, transformers and all else that a model job needs."""
    collector.pause()
    try:
        for name in ("engine.runner", "jobs.results"):
            import_module(f"streambank.workers.{name}")
    finally:
        collector.resume()


class _Worker:
    """The actor. It computes one job at a time, while the one before may still be writing."""

    def __init__(self, environment: dict[str, str], imports_first: bool) -> None:
        os.environ.update(environment)
        self.lane = ThreadPoolExecutor(1)
        if imports_first:
            _import_engine()

    def ready(self) -> ray.Outcome:
        return ray.Outcome(None, None, [])

    def run(self, spec: ModelSpec, gpus: int, threads: int, stores: Stores, job: Any) -> Any:
        def compute() -> Any:
            _see(stores)
            if isinstance(spec, ModelSpec):
                _import_engine()
            runner = runner_of(spec, gpus, threads)
            with runner.evaluating():
                return job(runner)

        return ray.caught(lambda: settle(self.lane.submit(compute).result()))


def _task(environment: dict[str, str], threads: int, stores: Stores, job: Callable[[], Any]) -> Any:
    def compute() -> Any:
        _see(stores)  # its node may have joined since `require_shared`
        return job()

    os.environ.update(environment)
    with threadpool_limits(threads):  # a reused process keeps its old thread count otherwise
        return ray.caught(compute)


def _see(stores: Stores) -> None:
    for store in stores:
        store.require_visible()


def require_shared(stores: Stores) -> None:
    """Have each node look for the stores, before any of them starts work."""
    if stores and not ray.is_private():
        nodes = [node for node, resources in ray.nodes().items() if resources.get("CPU") or resources.get("GPU")]
        for look in [ray.as_future(ray.start(ray.caught, _see, stores, node=node, num_cpus=0)) for node in nodes]:
            if not isinstance(look.exception(), WorkerLost | OSError):
                look.result()


class _RayExecutor(Executor):
    def __init__(self, workers: int | None, stores: Stores) -> None:
        self.workers, self.stores = workers, stores
        self.capacity, self.environment = Capacity(), ray.worker_environment()
        self.warned: set[str] = set()

    def warn(self, level: int, message: str) -> None:
        """Log a worker's warning, once however many workers give it."""
        if message not in self.warned:
            self.warned.add(message)
            log.log(level, "%s", message)


@dataclass(eq=False)
class _Actor:
    handle: Any
    session: Any
    gpus: int
    node: str | None
    ready: Future[None]
    jobs: list[Future[Any]] = field(default_factory=list)
    used: float = field(default_factory=time.monotonic)
    spec: ModelSpec | None = None  # of its last job, and so the model that it holds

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
        self.inherited: list[_Actor] = []
        self.lock = threading.RLock()
        self.reaper: threading.Thread | None = None

    def drop(self, unwanted: Callable[[_Actor], bool]) -> None:
        with self.lock:
            for actor in [actor for actor in self.actors if unwanted(actor)]:
                self.actors.remove(actor)
                if actor.session == ray.session():
                    ray.kill(actor.handle)

    def disown(self) -> None:
        """In a forked child, where the actors are the parent's. Their handles stay alive: freeing one calls Ray."""
        self.inherited += self.actors
        self.actors, self.lock, self.reaper = [], threading.RLock(), None

    def reap_when_idle(self) -> None:
        def reap() -> None:
            while True:
                time.sleep(1)
                self.drop(lambda actor: actor.idle and ray.joined())

        if self.reaper is None:
            self.reaper = threading.Thread(target=reap, daemon=True)
            self.reaper.start()


pool = _Pool()
os.register_at_fork(after_in_child=pool.disown)


class RayModel(_RayExecutor):
    """One actor per `gpus` GPUs, or per node if the cluster can have no GPUs. Actors pull jobs as they fall free.

    Actors that wait for room are what makes an autoscaler add GPU nodes. An actor without GPUs holds no CPUs, so that
    analysis tasks can use them all, and its nodes are asked for apart from it. With no `spec`, it only starts actors.
    """

    def __init__(
        self, spec: ModelSpec | None, jobs: int, workers: int | None, gpus: int | None, stores: Stores
    ) -> None:
        super().__init__(workers, stores)
        self.spec, self.jobs = spec, jobs
        self.resized, self.reminded, self.failed_starts = -math.inf, time.monotonic(), 0
        self.demand: Any = None
        self.demanded, self.trying_gpus = 0, False
        if gpus or self.capacity.fitting({"GPU": 1}):
            self._use(gpus or 1)
        elif self.capacity.growth.types is None:  # only asking for a GPU tells, unless an earlier call has asked
            self.trying_gpus = not any(actor.session == ray.session() and not actor.gpus for actor in pool.actors)
            self._use(int(self.trying_gpus))
        else:
            self._use(int(self.capacity.growth.may_add({"GPU": 1})))
        pool.reap_when_idle()

    def _use(self, gpus: int) -> None:
        self.gpus, session = gpus, ray.session()
        self.request = {"GPU": float(gpus)} if gpus else {"CPU": 1.0}
        self.watch = Watch(self.capacity, self.request, "Lower gpus_per_worker, or add a larger node.")
        pool.drop(lambda actor: actor.session != session or actor.gpus != gpus)

    def _gpus_will_not_come(self) -> bool:
        if ray.autoscaler_reports():
            return ray.autoscaler_refuses_gpus()
        return bool(self.capacity.fitting({"CPU": 1}).keys() - {self.capacity.head})  # nothing says; it has CPU workers

    def resize(self, waiting: int) -> None:
        """Replace lost actors, and ask for as many as there are jobs and the cluster has or may get room for."""
        for actor in pool.actors:
            if actor.ready.done() and (error := actor.ready.exception()):
                self.failed_starts += 1
                if self.failed_starts > 3 * len(pool.actors) + 3:
                    raise StreambankError(f"Workers do not start. Is streambank installed on every node? {error}")
        if not any(actor.lost for actor in pool.actors) and time.monotonic() - self.resized < LOOK_SECONDS:
            return
        self.resized = time.monotonic()
        self.capacity.look(now=True)
        pool.drop(lambda actor: actor.lost or (actor.node is not None and actor.node not in self.capacity.nodes))
        self.trying_gpus = self.trying_gpus and not self.capacity.fitting({"GPU": 1})
        if self.trying_gpus and self._gpus_will_not_come():
            log.warning("This Ray cluster offers no GPU, so the model runs on CPUs.")
            self.trying_gpus = False
            self._use(0)
        jobs = waiting + sum(actor.load for actor in pool.actors)
        if self.gpus:
            room = self.capacity.room("GPU", lambda gpus: int(gpus) // self.gpus)
            # A second trial request could be refused only for passing the cluster's maximum.
            wanted = 1 if self.trying_gpus else min(self.workers or room, jobs)
            for _ in range(wanted - len(pool.actors)):
                self._start(None)
        else:
            self._fill_nodes(jobs)

    def _fill_nodes(self, jobs: int) -> None:
        """Start actors without GPUs: one on each node, or `workers` of them once the cluster can grow no more."""
        nodes, room = self.capacity.fitting(self.request), self.capacity.room("CPU", lambda cpus: int(cpus >= 1))
        wanted = min(self.workers or room, jobs)
        growing = len(nodes) < min(wanted, room)
        self._demand_nodes(min(wanted, room) if growing else 0)
        while nodes and len(pool.actors) < (len(nodes) if growing else wanted):
            crowd = Counter(actor.node for actor in pool.actors)
            self._start(min(nodes, key=lambda node: crowd[node] / nodes[node]["CPU"]))

    def _demand_nodes(self, count: int) -> None:
        if count != self.demanded:
            if self.demanded:
                ray.withdraw(self.demand)
            self.demand, self.demanded = ray.demand_nodes(count) if count else None, count

    def _start(self, node: str | None) -> None:
        # A label, where an affinity would let Ray put the actor elsewhere until it has heard of a new node.
        place: dict[str, Any] = {"label_selector": {"ray.io/node-id": node}} if node else {"num_gpus": self.gpus}
        handle = ray.start(_Worker, self.environment, self.spec is None, num_cpus=0, max_concurrency=2, **place)
        actor = _Actor(handle, ray.session(), self.gpus, node, ray.as_future(handle.ready.remote()))
        actor.ready.add_done_callback(actor.touch)
        pool.actors.append(actor)

    def _threads(self, actor: _Actor, team: Sequence[_Actor]) -> int:
        nodes = self.capacity.fitting(self.request)
        if self.gpus:
            shares = [found.get("CPU", 1) * self.gpus / found["GPU"] for found in nodes.values()]
        else:
            sharing = min(self.jobs, sum(other.node == actor.node for other in team))
            shares = [nodes.get(actor.node or "", {}).get("CPU", 1) / sharing]
        return max(1, int(min(shares, default=1)))

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        with pool.lock:
            self.resize(waiting)
            team = sorted(pool.actors, key=lambda actor: not actor.ready.done())[: self.workers]
            ready = [actor for actor in team if actor.ready.done() and not actor.lost]
            actor = min(ready, key=lambda actor: (actor.load, actor.spec != self.spec), default=None)
            # A second job hides the gap between jobs, but the last few go to whoever is free first.
            if actor is None or actor.load >= (2 if waiting > len(team) else 1):
                return None
            call = actor.handle.run.remote(
                self.spec, max(self.gpus, 1), self._threads(actor, team), self.stores, job.run
            )
            future = ray.as_future(call, self.warn)
            future.add_done_callback(actor.touch)
            actor.jobs = [*(each for each in actor.jobs if not each.done()), future]
            actor.used, actor.spec = time.monotonic(), self.spec
            return future

    def poll(self) -> None:
        self.watch()
        if any(actor.ready.done() for actor in pool.actors) or not self.capacity.fitting(self.request):
            self.reminded = time.monotonic()
        elif time.monotonic() - self.reminded > REMIND_SECONDS:
            self.reminded = time.monotonic()
            log.info("Waiting for other programs to free a node of this Ray cluster.")

    def close(self, running: Sequence[Future[Any]]) -> None:
        self._demand_nodes(0)
        cut_short = {future for future in running if not future.done()}
        starting = self.gpus and ray.joined()  # a pending actor would make the autoscaler add a node
        pool.drop(lambda a: a.lost or bool(starting and not a.ready.done()) or bool(cut_short & set(a.jobs)))


def start_actors(count: int) -> None:
    """Fill the pool ahead of any job, with actors that import their libraries at once."""
    with pool.lock:
        RayModel(None, count, count, None, ()).resize(count)


class RayTasks(_RayExecutor):
    """One task per job, each holding its memory. Tasks that wait are what makes an autoscaler add nodes."""

    def __init__(self, jobs: Sequence[Job], workers: int | None, gpus: bool, stores: Stores) -> None:
        super().__init__(workers, stores)
        self.gpus, self.jobs = int(gpus), len(jobs)
        self.request = {"CPU": 1.0, "memory": float(max(job.memory for job in jobs)), **({"GPU": 1.0} if gpus else {})}
        self.watch = Watch(self.capacity, self.request, "Use fewer trials, or add a larger node.")
        if gpus:
            pool.drop(lambda actor: bool(actor.gpus) and not actor.load)
        self.running: dict[Future[Any], Any] = {}

    def _width(self) -> int:
        """How many tasks to have on Ray at once: two for each place, so that no worker waits for the driver."""
        if not self.capacity.growth.knows_memory and not self.capacity.fitting(self.request):
            return 1  # until there is a node to measure
        return self.workers or min(2 * self.capacity.room("GPU" if self.gpus else "CPU", int), MOST_TASKS)

    def _resources(self, job: Job, width: int) -> tuple[int, dict[str, Any]]:
        """A task's threads, and what it asks of Ray."""
        nodes = self.capacity.fitting(self.request).values()
        smallest = int(min((node["CPU"] for node in nodes), default=1))
        threads = 1 if self.gpus else max(1, smallest // min(width, self.jobs))
        if self.capacity.growth.knows_memory or not job.memory:
            return threads, {"num_cpus": threads, "memory": job.memory or None}
        # The autoscaler would add no node for a task that names memory, so it holds that share of the CPUs instead.
        share = max((math.ceil(node["CPU"] * job.memory / node["memory"]) for node in nodes), default=1)
        return threads, {"num_cpus": max(threads, min(share, smallest))}

    def submit(self, job: Job, waiting: int) -> Future[Any] | None:
        self.running = {future: task for future, task in self.running.items() if not future.done()}
        if len(self.running) >= (width := self._width()):
            return None
        threads, resources = self._resources(job, width)
        arguments = self.environment, threads, self.stores, job.run
        task = ray.start(_task, *arguments, num_gpus=self.gpus, max_retries=0, **resources)
        future = ray.as_future(task, self.warn)
        self.running[future] = task
        return future

    def poll(self) -> None:
        self.watch()

    def close(self, running: Sequence[Future[Any]]) -> None:
        for future, task in self.running.items():
            if not future.done():
                ray.cancel(task)
