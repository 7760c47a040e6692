"""A two-node Ray with fake GPUs, and an S3 server that can be made to fail. Both stay on loopback."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
from unittest import mock

from streambank.workers.executors.ray_session import loopback_environment

NODE = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 100 << 20}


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


@contextlib.contextmanager
def cluster(dashboard=False):
    """A head with no CPUs, and two worker nodes. This process is connected to it."""
    import streambank as sb

    with tempfile.TemporaryDirectory() as home:
        path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
        with mock.patch.dict(os.environ, loopback_environment(home) | path):
            import ray
            from ray.cluster_utils import Cluster

            ray.shutdown()
            with mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False):
                head = NODE | {"num_cpus": 0, "num_gpus": 0, "include_dashboard": dashboard, "dashboard_port": 0}
                quick = {
                    "health_check_initial_delay_ms": 0,
                    "health_check_period_ms": 1000,
                    "health_check_failure_threshold": 5,
                }
                nodes = Cluster(initialize_head=True, head_node_args=head | {"_system_config": quick})
                try:
                    for _ in range(2):
                        nodes.add_node(**NODE)
                    ray.init(nodes.address, logging_level=logging.ERROR, log_to_driver=False)
                    yield nodes
                finally:
                    sb.release()
                    ray.shutdown()
                    nodes.shutdown()
