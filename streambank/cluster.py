"""Using Ray for xarray's own computations, and letting go of workers."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def dask_on_ray(address: str | None = None) -> Iterator[None]:
    """Within this block, xarray computes on Ray: the cluster at `address`, or a private one."""
    import dask

    from streambank.workers.executors import ray_session

    ray_session.connect(address)
    with dask.config.set(scheduler=ray_session.dask_scheduler()):
        yield


def release() -> None:
    """Unload the model that this process keeps, and end the Ray workers that keep theirs."""
    if runner := sys.modules.get("streambank.workers.engine.runner"):
        runner.unload()
    if executors := sys.modules.get("streambank.workers.executors.ray_executors"):
        executors.pool.drop(lambda _: True)
