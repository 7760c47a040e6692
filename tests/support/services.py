"""Ray clusters with fake GPUs, and an S3 server that can be made to fail. All stay on loopback."""

import contextlib
import json
import logging
import os
import socket
import sys
import tempfile
import threading
from unittest import mock

import psutil

from streambank.workers.executors.ray_session import loopback_environment

NODE = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 100 << 20}
# Ray's workers otherwise give way to every other test's process; and no test reads its metrics.
LEAN_RAY = {"RAY_worker_niceness": "0", "RAY_enable_metrics_collection": "0"}


class FlakyS3:
    """Fails the next `failures` requests; with `after`, only once it has carried them out.

    Conditional puts can be "ignored" or "rejected". If `conflicts` is a set, each key's first put gets a 409.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.app, self.lock = DomainDispatcherApplication(create_backend_app), threading.Lock()
        self.failures, self.status, self.after = 0, "500 Internal Server Error", False
        self.conditions, self.conflicts = "honoured", None

    def __call__(self, environ, respond):
        with self.lock:  # S3's conditional writes are atomic; moto's are only under a lock
            if self.conditions == "ignored":
                environ.pop("HTTP_IF_NONE_MATCH", None)
            if self.conditions == "rejected" and "HTTP_IF_NONE_MATCH" in environ:
                return self._refuse(environ, respond, "501 Not Implemented", "NotImplemented")
            path = environ["PATH_INFO"]
            if self.conflicts is not None and environ["REQUEST_METHOD"] == "PUT" and path not in self.conflicts:
                self.conflicts.add(path)
                if not path.endswith("/"):
                    return self._refuse(environ, respond, "409 Conflict", "ConditionalRequestConflict")
            if self.failures <= 0:
                return list(self.app(environ, respond))
            self.failures -= 1
            return self._refuse(environ, respond, self.status, "InternalError", self.after)

    def _refuse(self, environ, respond, status, code, carry_out=False):
        if carry_out:
            list(self.app(environ, lambda *_: None))
        else:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()]


@contextlib.contextmanager
def s3():
    import fsspec
    from moto.moto_api._internal.models import moto_api_backend
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = FlakyS3()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
    }
    with mock.patch.dict(os.environ, environment):
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        fsspec.filesystem("s3").mkdir("bucket")
        try:
            yield app
        finally:
            server.shutdown()
            moto_api_backend.reset()  # its buckets are global to the process


@contextlib.contextmanager
def _head(options, environment):
    """A head that this process is not yet connected to."""
    import streambank as sb

    with tempfile.TemporaryDirectory() as home:
        path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
        with mock.patch.dict(os.environ, loopback_environment(home) | LEAN_RAY | path | environment):
            import ray
            from ray.cluster_utils import Cluster

            ray.shutdown()
            with mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False):
                quick = {
                    "health_check_initial_delay_ms": 0,
                    "health_check_period_ms": 1000,
                    "health_check_failure_threshold": 5,
                }
                head = NODE | {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, "_system_config": quick}
                nodes = Cluster(initialize_head=True, head_node_args=head | options)
                try:
                    yield nodes
                finally:
                    sb.release()
                    ray.shutdown()
                    for process in _added_by_autoscaler(nodes):
                        with contextlib.suppress(psutil.Error):
                            process.kill()
                    nodes.shutdown()


def _added_by_autoscaler(nodes):
    """The autoscaler, and all that it has started."""
    monitors = [psutil.Process(each.process.pid) for each in nodes.head_node.all_processes.get("monitor", [])]
    return [process for monitor in monitors for process in [monitor, *monitor.children(recursive=True)]]


def _join(nodes):
    import ray

    ray.init(nodes.address, logging_level=logging.ERROR, log_to_driver=False)


@contextlib.contextmanager
def cluster(dashboard=False):
    """A head with no CPUs, and two worker nodes. This process is connected to it."""
    with _head({"include_dashboard": dashboard, "dashboard_port": 0}, {}) as nodes:
        for _ in range(2):
            nodes.add_node(**NODE)
        _join(nodes)
        yield nodes


@contextlib.contextmanager
def autoscaled_cluster(config_file, types, **head):
    """A head and Ray's own autoscaler, whose nodes are local processes. `types` gives each one's resources and most."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    head_id, head_type = "f" * 51 + "00000", "ray.head.default"  # as the fake provider names them
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "head_node_id": head_id,
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
        "launch_multiple": True,
    }
    kinds = {head_type: {"resources": {"CPU": head.get("num_cpus", 0)}, "node_config": {}, "max_workers": 0}}
    for name, (resources, most) in types.items():
        resources = resources | {"object_store_memory": NODE["object_store_memory"]}
        kinds[name] = {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
    steps = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    config = {
        "cluster_name": "test",
        "max_workers": sum(most for _, most in types.values()),
        "idle_timeout_minutes": 5,
        "provider": provider,
        "head_node_type": head_type,
        "available_node_types": kinds,
        **{"auth": {}, "file_mounts": {}, "cluster_synced_files": [], "upscaling_speed": 1.0},
        **{f"{step}_commands": [] for step in steps},
    }
    config_file.write_text(json.dumps(config))
    environment = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": head_id,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id,
        "RAY_NODE_TYPE_NAME": head_type,
    }
    options = {"gcs_server_port": port, "autoscaling_config": str(config_file), "no_monitor": False}
    with _head(options | head, environment) as nodes:
        _join(nodes)
        yield nodes


def lose_nodes(nodes, most=None):
    """Kill nodes that the autoscaler added, with all their processes, as a spot market would."""
    raylets = [process for process in _added_by_autoscaler(nodes) if _is_live_raylet(process)]
    for raylet in raylets[:most]:
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _is_live_raylet(process):
    with contextlib.suppress(psutil.Error):
        return process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
    return False
