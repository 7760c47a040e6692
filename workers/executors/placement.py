"""Where jobs run: in this process, on a private Ray, or on a cluster."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streambank.errors import StreambankError
from streambank.store.store import ShardWriter
from streambank.workers.executors import collector
from streambank.workers.executors.local_model import LocalModel
from streambank.workers.executors.local_tasks import LocalTasks
from streambank.workers.executors.scheduler import Executor, Job, run_jobs
from streambank.workers.model.spec import ModelSpec


def _use_one_thread() -> None:
    """In a forked child, OpenMP would wait for ever for the parent's threads."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_use_one_thread)


def local_gpus() -> int:
    import torch

    return torch.cuda.device_count()


@dataclass(frozen=True)
class Placement:
    workers: int | None = None
    address: str | None = None
    gpus_per_worker: int | None = None
    gpu_tasks: bool = False

    def __post_init__(self) -> None:
        for name in ("workers", "gpus_per_worker"):
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < 1):
                raise StreambankError(f"{name} is {value!r}. Give a whole number from 1 up, or leave it out.")

    @classmethod
    def of(cls, options: Mapping[str, Any], gpu_tasks: bool = False) -> "Placement":
        """From a public function's options."""
        return cls(options.get("workers"), options.get("address"), options.get("gpus_per_worker"), gpu_tasks)

    @property
    def on_cluster(self) -> bool:
        if self.address or os.environ.get("RAY_ADDRESS"):
            return True
        if "ray" not in sys.modules:
            return False
        from streambank.workers.executors.ray_session import joined

        return joined()

    def start_early(self) -> None:
        """If model jobs are sure to use a private Ray, start its workers, which then import while the caller plans."""
        if self.workers and self.workers > 1 and not self.gpus_per_worker and not self.on_cluster:
            from streambank.workers.executors import ray_executors, ray_session

            ray_session.connect(None)
            ray_executors.start_actors(self.workers)

    def run(
        self,
        jobs: Sequence[Job],
        label: str,
        unit: str,
        done: Callable[[int, Any], None] = lambda *_: None,
        *,
        model: ModelSpec | None = None,
        stores: Sequence[ShardWriter] = (),
    ) -> None:
        """Run model jobs if `model` is given, else analysis jobs. Every worker must be able to see `stores`."""
        collector.resume()
        if jobs:
            run_jobs(self._executor(jobs, model, stores), jobs, label, unit, done)

    def _executor(self, jobs: Sequence[Job], model: ModelSpec | None, stores: Sequence[ShardWriter]) -> Executor:
        if model is not None and model.loaded is not None:
            if (self.workers or 1) > 1 or self.address:
                raise StreambankError("A loaded model runs in this process. For workers, save it and pass its folder.")
            return LocalModel(model, 1)
        on_cluster = self.on_cluster
        found = local_gpus() if not on_cluster and (model or self.gpu_tasks) else 0
        gpus = self.gpus_per_worker or (_gpus_needed(model) if model and found > 1 else 1)
        if model and not on_cluster and gpus > max(found, 1):
            raise StreambankError(f"Each worker needs {gpus} GPUs, and this machine has {found}. Use a larger one.")
        if on_cluster or (self.workers or found // gpus) > 1:
            from streambank.workers.executors import ray_executors, ray_session

            ray_session.connect(self.address)
            ray_executors.require_shared(stores)
            if model:
                return ray_executors.RayModel(
                    model, len(jobs), self.workers, self.gpus_per_worker or (gpus if found else None), stores
                )
            return ray_executors.RayTasks(jobs, self.workers, self.gpu_tasks, stores)
        return LocalModel(model, gpus) if model else LocalTasks(jobs, 1 if self.gpu_tasks else None)


def _gpus_needed(model: ModelSpec) -> int:
    import torch

    return math.ceil(1.25 * model.weight_bytes() / torch.cuda.get_device_properties(0).total_memory)
