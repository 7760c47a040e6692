"""What to compute: a prompt, its edits, and the earlier run that it can build on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

TOKEN_EMBEDDING = -2  # before positions are added
EMBED = -1  # the input of block 0


class Write(NamedTuple):
    """Add `values` to, or put them in, the residual stream of the tokens `at`, after `layer`."""

    layer: int
    at: np.ndarray
    values: np.ndarray  # (len(at), hidden)
    add: bool


class Cut(NamedTuple):
    """Remove the attention edges `blocked[query, key]` in the blocks `layers`."""

    layers: Sequence[int]
    blocked: np.ndarray


@dataclass(eq=False, slots=True)
class Run:
    """A forward pass that equals `base` before the token `start`, and up to the output of the layer `after`."""

    tokens: np.ndarray
    base: "Run | None" = None
    start: int = 0
    after: int = TOKEN_EMBEDDING
    writes: Sequence[Write] = ()
    cut: Cut | None = None
    family: int = 0  # runs of one family share most of their keys, so they are attended together
    slots: np.ndarray = field(init=False)  # where the engine holds each token's keys and values

    @property
    def size(self) -> int:
        return len(self.tokens) - self.start

    def edited(self, writes: Sequence[Write]) -> "Run":
        start = min(int(write.at.min()) for write in writes)
        return Run(self.tokens, self, start, min(write.layer for write in writes), writes, family=self.family)

    def without(self, cut: Cut, start: int) -> "Run":
        return Run(self.tokens, self, start, min(cut.layers) - 1, cut=cut, family=self.family)

    def continued(self, token: int, held: Sequence[Write] = ()) -> "Run":
        """This run with one more token, which the edits `held` apply to as they did to their last token."""
        at = len(self.tokens)
        writes = [Write(write.layer, np.array([at]), write.values[-1:], write.add) for write in held]
        return Run(np.append(self.tokens, token), self, at, writes=writes, family=self.family)


def common_prefix(prompts: Iterable[np.ndarray]) -> int:
    """How many leading tokens all these prompts share."""
    rest = iter(prompts)
    prefix = next(rest)
    for prompt in rest:
        same = prefix[: len(prompt)] == prompt[: len(prefix)]
        prefix = prefix[: len(same) if same.all() else same.argmin()]
        if not len(prefix):
            break
    return len(prefix)


def take_within(sizes: Sequence[int] | np.ndarray, start: int, budget: int) -> slice:
    """As many items from `start` on as fit the budget, and at least one."""
    stop, total = start + 1, sizes[start]
    while stop < len(sizes) and total + sizes[stop] <= budget:
        total, stop = total + sizes[stop], stop + 1
    return slice(start, stop)


def within(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Consecutive slices that each fit the budget."""
    start = 0
    while start < len(sizes):
        yield (part := take_within(sizes, start, budget))
        start = part.stop
