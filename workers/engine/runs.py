"""What to compute: a prompt, its edits, and the earlier run that it can build on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streambank.workers.model.sites import Site

if TYPE_CHECKING:
    from torch import Tensor

NO_TOKENS = np.empty(0, np.int64)


class Reached(NamedTuple):
    """Some of an edit's tokens in one run. `places` counts them among all of the edit's tokens, from 0."""

    run: "Run"
    tokens: np.ndarray
    places: np.ndarray


class Borrowed(NamedTuple):
    """The values that a kept run has at the edit's site. They never leave the device."""

    run: "Run"
    tokens: np.ndarray


class Op(NamedTuple):
    """What an edit does: `function(values)`, or `function(values, operand)`, on float32 (token, width) tensors.

    The ops of a pass that share a function are one call, with their operands laid end to end. An op that is not
    `tokenwise` gets calls of its own: one with all of its tokens in the prompt, and one for each later token.
    """

    function: Callable[..., "Tensor"]
    operand: Callable[[Reached], np.ndarray | Borrowed] | None = None
    tokenwise: bool = True


class Cut(NamedTuple):
    """What an edit of attention does: its tokens can't see `keys`, except along the spared edges."""

    keys: np.ndarray
    spared_queries: np.ndarray = NO_TOKENS
    spared_keys: np.ndarray = NO_TOKENS


class Edit(NamedTuple):
    site: Site
    tokens: np.ndarray  # in order
    op: Op | Cut
    onward: int | None = None  # it also holds for every token from this one on, which is the first after the prompt
    columns: np.ndarray | None = None  # of the site, which are all that the op sees; for a cut, heads. None is all

    def reach(self, run: "Run", start: int, stop: int) -> list[Reached]:
        """Its tokens from `start` up to `stop`, as one item for each call of its op."""
        first, last = self.tokens.searchsorted((start, stop)).tolist()
        calls = [Reached(run, self.tokens[first:last], np.arange(first, last))] if last > first else []
        if self.onward is None or stop <= self.onward:
            return calls
        later = np.arange(max(start, self.onward), stop)
        parts = [later] if isinstance(self.op, Cut) or self.op.tokenwise else later[:, None]
        return calls + [Reached(run, tokens, len(self.tokens) + tokens - self.onward) for tokens in parts]

    def blocks(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """(query, key): the attention edges that it removes in its heads, among these token numbers."""
        assert isinstance(self.op, Cut)
        own = np.isin(queries, self.tokens)
        if self.onward is not None:
            own |= queries >= self.onward
        blocked = np.outer(own, np.isin(keys, self.op.keys))
        if len(self.op.spared_keys):
            blocked &= ~np.outer(np.isin(queries, self.op.spared_queries), np.isin(keys, self.op.spared_keys))
        return blocked

    def blocks_by_head(self, queries: np.ndarray, keys: np.ndarray, heads: int) -> np.ndarray:
        """(head, query, key); with one head for all, if it holds in all."""
        blocked = self.blocks(queries, keys)[None]
        return blocked if self.columns is None else blocked & np.isin(np.arange(heads), self.columns)[:, None, None]


class Like(NamedTuple):
    """Another trial's run of the same cell, which is one computation with this one up to the token `until`."""

    run: "Run"
    until: int


@dataclass(eq=False, slots=True)
class Run:
    """A forward pass. `edits` is complete and in order; the rest only says what need not be computed again.

    It equals `base` before the token `start`, and up to the site `after`, where it takes up the base's stream. The
    base is a kept run; or, without `after`, an earlier run of the same pass.
    """

    tokens: np.ndarray
    edits: tuple[Edit, ...] = ()
    base: "Run | None" = None
    start: int = 0
    after: Site | None = None
    family: int = 0  # runs of one family share most of their keys, so they are attended together
    generated: int = 0  # how many of the tokens follow the prompt
    unedited: "Run | None" = None  # its twin without edits, for edits that borrow from it at every token
    lent: int = 0  # how many of its leading tokens other runs have in place of their own
    like: "Like | None" = None  # which serves only if that run is earlier in the same pass
    slots: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # where the engine holds each token, once it has run

    @property
    def size(self) -> int:
        return len(self.tokens) - self.start

    @property
    def least_size(self) -> int:
        """In a pass that has the run that it is like."""
        return len(self.tokens) - self.like.until if self.like else self.size

    @property
    def opening(self) -> "Run | None":
        """The run that has computed its tokens before `start`."""
        return self.like.run if self.like else self.base

    def edited(self, edits: Sequence[Edit]) -> "Run":
        """This run with more edits, which apply after its own."""
        after = min(edit.site for edit in edits).stream
        start = min(int(edit.tokens[0]) for edit in edits)
        # An op that takes its tokens together must be given them all again.
        for edit in sorted(filter(_is_joint, self.edits), key=lambda edit: -edit.tokens[-1]):
            if edit.tokens[-1] >= start and (after is None or edit.site > after):
                start = min(start, int(edit.tokens[0]))
        return Run(self.tokens, (*self.edits, *edits), self, start, after, self.family, self.generated, self.unedited)

    def continued(self, tokens: Sequence[int]) -> "Run":
        """This run with more tokens."""
        joined, twin = np.append(self.tokens, tokens), self.unedited and self.unedited.continued(tokens)
        return Run(joined, self.edits, self, len(self.tokens), None, self.family, self.generated + len(tokens), twin)

    def edits_to_apply(self) -> Sequence[Edit]:
        """Its edits, less those that the stream it takes up has had. A token table may feed later blocks directly."""
        if self.after is None or self.base is None:
            return self.edits
        inherited = [edit for edit in self.base.edits if edit.site > self.after or edit.site.stream is None]
        return [*inherited, *self.edits[len(self.base.edits) :]]


def _is_joint(edit: Edit) -> bool:
    return isinstance(edit.op, Op) and not edit.op.tokenwise


class Capture(NamedTuple):
    """What an engine is to give of some runs, as (site, row, width), with the runs' rows end to end."""

    sites: Sequence[Site]  # none stands for the model's output, which `Engine.unembed` turns into logits
    tokens: Sequence[np.ndarray]  # for each run
    targets: Sequence[np.ndarray] = ()  # for each run, (row, target): the ids whose logits are wanted in float32
    keys: int = 0  # to which each head's attention pattern is padded

    def of_runs(self, part: slice) -> "Capture":
        return Capture(self.sites, self.tokens[part], self.targets[part], self.keys)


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


def shared_tokens(runs: Sequence[Run]) -> int:
    """For how many leading tokens all these runs are one computation: the same tokens, under the same edits."""
    shared, first = common_prefix(run.tokens for run in runs), runs[0]
    for run in runs[1:] or runs:  # even one run can't be cut within an edit that takes its tokens together
        if len(run.edits) != len(first.edits):
            return 0
        for ours, theirs in zip(first.edits, run.edits):
            alike = isinstance(ours.op, Op) and ours.op.tokenwise and ours.op == theirs.op
            alike = alike and ours.site == theirs.site and ours.columns is theirs.columns
            same = common_prefix([ours.tokens, theirs.tokens]) if alike else 0
            shared = min([shared, *ours.tokens[same : same + 1], *theirs.tokens[same : same + 1]])
    return int(shared)


def take_within(sizes: Sequence[float] | np.ndarray, start: int, budget: float) -> slice:
    """As many items from `start` on as fit the budget, and at least one."""
    stop, total = start + 1, sizes[start]
    while stop < len(sizes) and total + sizes[stop] <= budget:
        total, stop = total + sizes[stop], stop + 1
    return slice(start, stop)


def within(sizes: Sequence[float], budget: float) -> Iterator[slice]:
    """Consecutive slices that each fit the budget."""
    start = 0
    while start < len(sizes):
        yield (part := take_within(sizes, start, budget))
        start = part.stop
