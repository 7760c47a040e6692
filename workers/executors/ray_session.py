"""The one module that imports Ray: starting or joining it, and the few calls that the executors need."""

import contextlib
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from streambank.errors import StreambankError
from streambank.workers.executors.scheduler import WorkerLost

log = logging.getLogger("streambank")


@dataclass
class _Private:
    """The Ray that we started."""

    job: Any
    home: str
    watchdog: subprocess.Popen[bytes]


_private: _Private | None = None


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _ray() -> Any:
    with _environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}):  # or Ray uploads the working folder, stores included
        import ray

    return ray


def session() -> Any:
    """A value that changes when Ray is restarted; None when it is not running."""
    ray = _ray()
    return (
        (ray.get_runtime_context().gcs_address, ray.get_runtime_context().get_job_id())
        if ray.is_initialized()
        else None
    )


def is_private() -> bool:
    return _private is not None and _private.job == session()


def joined() -> bool:
    return session() is not None and not is_private()


def _is_inherited() -> bool:
    """Whether Ray was started by a process that this one was forked from, and so has none of its threads here."""
    if "ray" not in sys.modules or session() is None:
        return False
    listener = getattr(_ray()._private.worker.global_worker, "listener_thread", None)
    return listener is not None and not listener.is_alive()


def loopback_environment(home: str) -> dict[str, str]:
    """Variables under which Ray binds only loopback, sends no usage ping and probes no cloud metadata address."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def connect(address: str | None) -> None:
    """Join the cluster at `address`, or the Ray that is running, or else start a private one."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address and address.startswith(("http", "ray://")):
        raise StreambankError(
            f"{address} is not a Ray head's host:port. To send work from afar, use: streambank submit"
        )
    if _is_inherited():
        raise StreambankError(
            "This process was forked from one that uses Ray, which does not survive a fork. "
            'Start it with multiprocessing.get_context("spawn").'
        )
    if address and "ray" in sys.modules and is_private():
        _ray().shutdown()
    if not address and ("ray" not in sys.modules or session() is None):
        _start_private()
    elif session() is None:
        try:
            _ray().init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise StreambankError(f"Can't join a Ray cluster at {address}: {error}") from error


def _start_private() -> None:
    global _private
    real_home, home = os.path.expanduser("~"), tempfile.mkdtemp(prefix="streambank-ray-")
    before = set(psutil.Process().children(recursive=True))
    with _environment(loopback_environment(home)):
        ray = _ray()
        constants = ray._private.ray_constants
        constants.ENABLE_RAY_CLUSTER = False  # in case the user imported Ray before us
        _reload_token()
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(
        constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not constants.IS_WINDOWS_OR_OSX
    )
    started = [str(process.pid) for process in set(psutil.Process().children(recursive=True)) - before]
    command = [sys.executable, "-P", str(Path(__file__).with_name("watchdog.py")), home, *started]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _private = _Private(
        session(), real_home, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet)
    )


def _reload_token() -> None:
    """Ray caches its token and auth mode, perhaps from before we set ours."""
    core = _ray()._raylet
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


def worker_environment() -> dict[str, str]:
    """What a worker must set first. It travels as an argument, because Ray logs and displays runtime environments."""
    from huggingface_hub import get_token

    values = {"HF_TOKEN": get_token(), "HOME": _private.home if _private and is_private() else None}
    return {name: value for name, value in values.items() if value}


def nodes() -> dict[str, dict[str, float]]:
    """The resources of each live node."""
    return {node["NodeID"]: node["Resources"] for node in _ray().nodes() if node["Alive"]}


def head() -> str:
    """The head's node id; empty if no live node says that it is the head."""
    return next((node for node, resources in nodes().items() if "node:__internal_head__" in resources), "")


def _autoscaler_state() -> Any:
    ray = _ray()
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    reply = ray._private.worker.global_worker.gcs_client.get_cluster_status()
    return GetClusterStatusReply.FromString(reply).autoscaling_state


def autoscaler_reports() -> bool:
    """Whether an autoscaler sends its state to the head, as those of version 2 do."""
    return bool(_autoscaler_state().ByteSize())


def autoscaler_refuses_gpus() -> bool:
    """Whether the autoscaler has found that it can't meet a waiting request for one GPU, and is starting no node."""
    state = _autoscaler_state()
    refused = any(dict(request.resources_bundle) == {"GPU": 1} for request in state.infeasible_resource_requests)
    return refused and not state.pending_instances and not state.pending_instance_requests


def demand_nodes(count: int) -> Any:
    """Ask the autoscaler for this many nodes with CPUs in all, until `withdraw` or the end of this program."""
    # A group that has been placed holds what it asked for, so it asks for a sliver.
    return _ray().util.placement_group([{"CPU": 0.001}] * count, "STRICT_SPREAD")


def withdraw(demand: Any) -> None:
    _ray().util.remove_placement_group(demand)


def start(target: Any, *args: Any, node: str | None = None, **options: Any) -> Any:
    """Start a task or an actor, on `node` for as long as that lives."""
    if node:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True)
    return _ray().remote(target).options(**options).remote(*args)


@dataclass
class Outcome:
    """A call's result or its error, and the level and text of each warning that its process has logged."""

    result: Any
    error: Exception | None
    warnings: list[tuple[int, str]]


class _Warnings(logging.Handler):
    """Keeps a worker's warnings, from any thread, until a call ends and takes them to the driver."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.kept: SimpleQueue[tuple[int, str]] = SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.put((record.levelno, record.getMessage()))

    def take(self) -> list[tuple[int, str]]:
        with self.lock or contextlib.nullcontext():
            return [self.kept.get() for _ in range(self.kept.qsize())]


_warnings = _Warnings()


def caught(call: Callable[..., Any], *args: Any) -> Outcome:
    """Runs on a worker. An error is sent as a value, since Ray would wrap it in a class of its own."""
    log.addHandler(_warnings)
    try:
        return Outcome(call(*args), None, _warnings.take())
    except Exception as error:
        if not isinstance(error, StreambankError):
            error.add_note(f"On the worker:\n{traceback.format_exc()}")
        return Outcome(None, error, _warnings.take())


def as_future(reference: Any, warn: Callable[[int, str], None] = log.log) -> Future[Any]:
    """A future of a call under `caught`. It raises the call's own error, or `WorkerLost`."""
    ray, outer = _ray(), Future[Any]()

    def relay(inner: Future[Outcome]) -> None:
        if error := inner.exception():
            kind = RuntimeError if isinstance(error, ray.exceptions.RayTaskError) else WorkerLost
            outer.set_exception(kind(str(error)))
            return
        outcome = inner.result()
        for level, message in outcome.warnings:
            warn(level, message)
        if outcome.error is None:
            outer.set_result(outcome.result)
        else:
            outer.set_exception(outcome.error)

    reference.future().add_done_callback(relay)
    return outer


def kill(actor: Any) -> None:
    _ray().kill(actor)


def cancel(reference: Any) -> None:
    _ray().cancel(reference, force=True)


def dask_scheduler() -> Callable[..., Any]:
    _ray()
    from ray.util.dask import ray_dask_get

    return ray_dask_get


def jobs_client(address: str | None) -> Any:
    _ray()
    from ray.job_submission import JobSubmissionClient

    return JobSubmissionClient(address)
