"""What the fast engine keeps of earlier runs, on the device: a slot for each token."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Site


class Keys(NamedTuple):
    """Names a block's attention keys, or its values."""

    layer: int
    kind: Literal["key", "value"]


class Bank:
    def __init__(self, capacity: int) -> None:
        """`capacity` is the number of slots that the caller expects to need."""
        self.capacity, self.used = capacity, 0
        self.held: dict[Keys | Site, Tensor] = {}

    def put(self, name: Keys | Site, start: int, values: Tensor) -> Tensor:
        """Put values in the slots from `start` on, and give all slots up to them."""
        held, stop = self.held.get(name), start + values.shape[0]
        if held is None or held.shape[0] < stop:
            grown = values.new_empty((max(self.capacity, stop), *values.shape[1:]))
            if held is not None:
                grown[: len(held)] = held
            held = self.held[name] = grown
        held[start:stop] = values
        return held[:stop]

    def take(self, name: Keys | Site, slots: np.ndarray) -> Tensor:
        held = self.held[name]
        return held[upload(slots, held.device)]

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        used = self.used
        try:
            yield
        finally:
            self.used = used

    def key_bytes(self) -> Counter[torch.device]:
        """What one token's keys and values take on each device."""
        found: Counter[torch.device] = Counter()
        for name, held in self.held.items():
            found[held.device] += held[0].nbytes if isinstance(name, Keys) else 0
        return found
