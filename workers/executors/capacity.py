"""What a Ray cluster has and may get, and waiting for a node that it lacks."""

import logging
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from streambank.errors import StreambankError
from streambank.workers.executors import ray_session as ray
from streambank.workers.executors.node_types import Growth, Resources, fits, growth_seen_from_head

log = logging.getLogger("streambank")
LOOK_SECONDS = 1.0  # between questions to the head, which every driver shares
REMIND_SECONDS = 60.0  # between log lines during a wait; a cloud takes minutes to start a node
GRACE_SECONDS = 60.0  # for a lost node to come back, on a cluster that can't add one


@lru_cache(maxsize=1)
def _growth_of(session: Any) -> Growth:
    port = session[0].rpartition(":")[2]
    look = ray.start(ray.caught, growth_seen_from_head, port, ray.autoscaler_reports(), node=ray.head(), num_cpus=0)
    return ray.as_future(look).result()


class Capacity:
    """One call's view of the cluster."""

    def __init__(self) -> None:
        self.growth = Growth() if ray.is_private() else _growth_of(ray.session())
        self.nodes, self.head = ray.nodes(), ray.head()
        self._looked = time.monotonic()

    def look(self, now: bool = False) -> bool:
        """Bring `nodes` up to date if that is due, and say whether it was."""
        due = now or time.monotonic() - self._looked >= LOOK_SECONDS
        if due:
            self.nodes, self._looked = ray.nodes(), time.monotonic()
        return due

    def fitting(self, request: Resources) -> dict[str, Resources]:
        return {node: resources for node, resources in self.nodes.items() if fits(resources, request)}

    def room(self, resource: str, slots: Callable[[float], int]) -> int:
        """How many workers to ask for, if a node with some amount of a resource holds `slots(amount)`.

        It is as many as the grown cluster holds. Where that can't be known, it is one more than fits now.
        """
        amounts = {node: resources.get(resource, 0) for node, resources in self.nodes.items()}
        live = sum(map(slots, amounts.values()))
        if self.growth.types is None:
            return live + 1
        return max(live, sum(map(slots, [amounts.get(self.head, 0), *self.growth.most_nodes(resource)])))


class Watch:
    """Says so when no node meets a request, and raises if none can come: at once, or if such nodes stay lost."""

    def __init__(self, capacity: Capacity, request: Resources, remedy: str) -> None:
        self.capacity, self.request, self.remedy = capacity, request, remedy
        self.last_met: float | None = None
        self.reminded: float | None = None
        self()

    def __call__(self) -> None:
        now = time.monotonic()
        self.capacity.look()
        if self.capacity.fitting(self.request):
            self.last_met, self.reminded = now, None
            return
        asked = " and ".join(
            f"{amount / 2**30:.1f} GiB of memory" if name == "memory" else f"{amount:g} {name}"
            for name, amount in self.request.items()
        )
        may_return = self.last_met is not None and now - self.last_met < GRACE_SECONDS
        if not may_return and not self.capacity.growth.may_add(self.request):
            raise StreambankError(f"No node of this Ray cluster has {asked}, or can be added. {self.remedy}")
        if self.reminded is None or now - self.reminded > REMIND_SECONDS:
            self.reminded = now
            if self.last_met is None:
                log.info("Waiting for Ray to add a node with %s.", asked)
            else:
                log.warning("The last node with %s is lost. Waiting for Ray to add one.", asked)
