"""Which nodes a Ray cluster may add. Ray has no call that says, so the head's autoscaler and its config are asked."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

Resources = Mapping[str, float]


def fits(node: Resources, request: Resources) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in request.items())


@dataclass(frozen=True)
class NodeType:
    resources: Resources
    most: int


@dataclass(frozen=True)
class Growth:
    """The worker nodes that a cluster can have through its autoscaler. `types` is None where they can't be known."""

    types: tuple[NodeType, ...] | None = ()
    most_workers: int = 0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Growth":
        """From a cluster launcher's config, in which the launcher has filled in each type's resources."""
        most = config.get("max_workers", 2)  # Ray's default
        types = tuple(
            NodeType(kind.get("resources") or {}, count)
            for name, kind in config["available_node_types"].items()
            if (count := kind.get("max_workers", 0 if name == config.get("head_node_type") else most))
        )
        return cls(types if all(kind.resources for kind in types) else None, most)

    def may_add(self, request: Resources) -> bool:
        """Whether a node that meets the request may come. Memory counts only for a type that states its own."""
        if self.types is None:
            return True
        return any(fits({"memory": float("inf"), **kind.resources}, request) for kind in self.types)

    @property
    def knows_memory(self) -> bool:
        """Whether the autoscaler would add a node for a task that asks for memory."""
        return self.types is not None and all("memory" in kind.resources for kind in self.types)

    def most_nodes(self, resource: str) -> list[float]:
        """How much of a resource each worker has, when the cluster has grown to hold the most of it."""
        amounts = [kind.resources.get(resource, 0) for kind in self.types or () for _ in range(kind.most)]
        return sorted(filter(None, amounts), reverse=True)[: self.most_workers]


def growth_seen_from_head(port: str, has_reported: bool) -> Growth:
    """Runs on the head. `port` is the cluster's own; `has_reported` is whether any autoscaler has sent it its state."""
    options = _monitor_options(port)
    if options is None:  # on KubeRay the autoscaler is in a container of its own, and reads its config from Kubernetes
        return Growth(None) if has_reported or "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ else Growth()
    if "--autoscaling-config" not in options:  # it only watches
        return Growth()
    try:
        return Growth.from_config(yaml.safe_load(Path(options["--autoscaling-config"]).expanduser().read_text()))
    except (OSError, KeyError, TypeError, yaml.YAMLError):
        return Growth(None)


def _monitor_options(port: str) -> dict[str, str] | None:
    """The command-line options of the cluster's autoscaler, if that runs on this machine."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if any("autoscaler" in word and word.endswith("monitor.py") for word in words):
                options = dict(word.partition("=")[::2] for word in words)
                if options.get("--gcs-address", "").endswith(f":{port}"):
                    return options
    return None
