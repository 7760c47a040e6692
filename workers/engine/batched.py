"""The plain engine with shortcuts: runs share a call, skip the blocks before their edits, and go on from a cache.

The model's own attention, masks and cache do the work, so it serves models that can't be packed. `check.py` finds out
which of the shortcuts leave a model's results as they are.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from streambank.workers.engine.caches import Past
from streambank.workers.engine.feeding import Feed, Request, Row
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import Capture, Op, Run, within
from streambank.workers.model.modules import BlockOutput, Change, attributes, float32_head, with_hidden
from streambank.workers.model.sites import EMBED, Part, Site
from streambank.workers.model.widening import widening

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Key = TypeVar("Key", bound=Hashable)
PADDING_SHARE = 1 / 12  # of a full call's tokens: more padding than this costs more than another call
PREFIX_CALLS = 4  # a cache is filled with this many calls' tokens, since every later step reads the weights once for it
LEAST_PASSES = 1.5  # over a prefix that its cache must save: it costs one to fill, and some copying
LEAST_PREFIX = 1 / 4  # of a run's tokens, for that copying to be repaid


class Shortcuts(NamedTuple):
    """What may be done with a model, besides giving it runs of one length together."""

    entries: frozenset[Site] = frozenset()  # where a run may take up its base's stream
    pads: bool = False
    after_cache: float = 0  # how many tokens may follow a cache in one call: none, one, or any number


class Limits(Protocol):
    """What the engine asks of a `Budget`."""

    @property
    def tokens(self) -> int: ...

    def cache_share(self, length: int) -> float: ...


class BatchedModel:
    """A model, with what is needed to call it without some of its blocks."""

    def __init__(
        self, model: "PreTrainedModel", blocks: nn.ModuleList, forms: Sequence[BlockOutput], kernels: Sequence[Change]
    ) -> None:
        """`forms` has each block's output, emptied. `kernels` are our faster forward methods."""
        self.model, self.blocks, self.forms, self.kernels = model, blocks, forms, kernels

    def faster(self) -> contextlib.AbstractContextManager[None]:
        return attributes(() if torch.is_grad_enabled() else self.kernels)  # oneDNN's gradients are wrong

    def skipping(self, count: int, stream: Tensor) -> list[Change]:
        """With these changes the first `count` blocks compute nothing, and give this stream."""

        def giving(form: BlockOutput) -> Callable[..., BlockOutput]:
            return lambda *_, **__: with_hidden(form, stream)

        return [(block, "forward", giving(form)) for block, form in zip(self.blocks, self.forms[:count])]

    def unembed(self, output: Tensor, targets: Tensor) -> Tensor:
        """The model's own final norm, unembedding and soft-capping, on rows of the last block's output."""
        device, head = self.model.get_input_embeddings().weight.device, self.model.get_output_embeddings()
        ids = torch.zeros((len(output), 1), dtype=torch.long, device=device)
        with (
            self.faster(),
            attributes(self.skipping(len(self.blocks), output[:, None])),
            widening(self.model.dtype, device),
            head.register_forward_pre_hook(lambda _, args: (args[0].transpose(0, 1).contiguous(), *args[1:])),
            float32_head(self.model, targets),
        ):
            return self.model(input_ids=ids, use_cache=False).logits[0].float()


class BatchedEngine(PlainEngine):
    """Each run takes the shortcuts that hold for it, so any run that the plain engine takes will do."""

    def __init__(self, model: BatchedModel, shortcuts: Shortcuts, limits: Limits, eagerly: bool = False) -> None:
        """With `eagerly` it goes on from a cache wherever it may, even if that saves nothing."""
        super().__init__(model.model, model.blocks)
        self.batched, self.shortcuts, self.limits, self.eagerly = model, shortcuts, limits, eagerly
        self.unembed, self.pads = model.unembed, shortcuts.pads

    def run(
        self, runs: Sequence[Run], captures: Sequence[Capture], keep: bool = False, sites: Collection[Site] = ()
    ) -> list[Tensor]:
        last = [Site(len(self.blocks) - 1)]
        with self.batched.faster():
            return super().run(runs, [each._replace(sites=each.sites or last) for each in captures], keep, sites)

    def _compute(self, rows: Sequence[Row], request: Request, keep: bool) -> None:
        may_resume = [row for row in rows if self._may_resume(row, request)]
        stepping = [row for row in may_resume if row.run.size == 1 and self._cache_before(row.run)]
        for past, own in _grouped(stepping, lambda row: self._cache_of(row)[0]).items():
            self._step(own, past, request, keep)
        others = _without(may_resume, stepping)
        holds = keep and self._can_hold(others)
        resuming = others if holds or self.eagerly else self._gaining(others, request)
        for own in _grouped(resuming, lambda row: row.run.size).values():
            self._after_prefixes(own, request, holds)
        whole = _without(rows, [*stepping, *resuming])
        for entry, own in _grouped(whole, lambda row: self._entry(row.run, request)).items():
            for batch in self._batches(own, request):
                self._feed(batch, request, None, entry)

    def _feed(
        self, rows: Sequence[Row], request: Request, past: Past | None, entry: Site | None, holds: bool = False
    ) -> None:
        """One call. If it `holds` its cache, the runs' continuations go on from that."""
        feed = Feed(self.model, self.blocks, self.borrow, rows, request, past, entry)
        if entry is None:
            feed.call(whole=holds)
        else:
            for site in _skipped(request.watched, entry):
                feed.note(site, self._of_bases(rows, site).flatten(0, 1))
            feed.call(skipping=self.batched.skipping(entry.next_block, self._of_bases(rows, entry)))
        if holds and past:
            self.cached.update({row.run: (past, i) for i, row in enumerate(rows)})

    def _of_bases(self, rows: Sequence[Row], site: Site) -> Tensor:
        """(row, column, width), padded on the right."""
        values = [self._values(_base(row), site)[row.start : row.stop] for row in rows]
        return pad_sequence(values, batch_first=True)

    def _entry(self, run: Run, request: Request) -> Site | None:
        """The last site at which a run can take up its base's stream."""
        if run.after is None or run.base not in self.kept:
            return None
        usable = [site for site in self.kept[run.base] if site in self.shortcuts.entries and site <= run.after]
        for entry in sorted(usable, reverse=True):
            skipped = _skipped(request.watched, entry)
            if self._base_has(run, skipped) and not _has_pattern(skipped):
                return entry
        return None

    def _batches(self, rows: Sequence[Row], request: Request) -> Iterator[Sequence[Row]]:
        """A pattern is as wide as its call, so a run whose pattern is kept or edited gets a call of its own."""
        if _has_pattern([*request.sites, *(edit.site for row in rows for edit in row.run.edits)]):
            return ([row] for row in rows)
        padding = PADDING_SHARE * self.limits.tokens if self.pads else 0
        return _alike(rows, self.limits.tokens, padding, lambda _: 0)

    def _may_resume(self, row: Row, request: Request) -> bool:
        """Whether a cache of its base's first tokens can stand for its own."""
        run = row.run
        if not run.start or run.size > self.shortcuts.after_cache:
            return False
        opens_attention = any(site.part.is_in_attention for site in (*request.watched, *(e.site for e in run.edits)))
        joint = [edit.tokens for edit in run.edits if isinstance(edit.op, Op) and not edit.op.tokenwise]
        splits_an_op = any(tokens[0] < run.start <= tokens[-1] for tokens in joint)
        if opens_attention or splits_an_op or request.reads_before(row.number, run.start):
            return False
        return self._base_has(run, request.sites)

    def _gaining(self, rows: Sequence[Row], request: Request) -> list[Row]:
        """Those that are the cheaper for a cache of their prefix."""
        gaining = []
        for own in _grouped(rows, _prefix).values():
            entries = [self._entry(row.run, request) for row in own]
            passes = sum(1 - entry.next_block / len(self.blocks) if entry else 1 for entry in entries)
            if passes >= LEAST_PASSES and own[0].run.start >= LEAST_PREFIX * own[0].stop:
                gaining += own
        return gaining

    def _can_hold(self, rows: Sequence[Row]) -> bool:
        """Whether these are steps of generation, and there is room to keep their caches for the next."""
        if not rows or not all(row.run.start == len(_base(row).tokens) for row in rows):
            return False
        runs = [*(row.run for row in rows), *(run for run, (past, _) in self.cached.items() if past.cache)]
        return len(runs) == 1 or sum(self.limits.cache_share(len(run.tokens)) for run in runs) <= 1

    def _cache_of(self, row: Row) -> tuple[Past, int]:
        return self.cached[_base(row)]

    def _step(self, rows: Sequence[Row], past: Past, request: Request, keep: bool) -> None:
        """One more token for rows of one cache. Its other rows have ended."""
        own = past.taken()
        own.select([self._cache_of(row)[1] for row in rows])
        self._feed([self._resumed(row, request) for row in rows], request, own, None, keep)

    def _after_prefixes(self, rows: Sequence[Row], request: Request, holds: bool) -> None:
        """Compute each prefix once, and then these runs, which have equally many tokens after theirs."""
        followers, size = _grouped(rows, _prefix), rows[0].run.size
        tokens = PREFIX_CALLS * self.limits.tokens
        for prefixes in _alike(followers, tokens, PADDING_SHARE * tokens, self.limits.cache_share):
            past = Past()
            Feed(self.model, self.blocks, self.borrow, prefixes, Request(), past).call(whole=True)
            place = {prefix: i for i, prefix in enumerate(prefixes)}
            later = [row for prefix in prefixes for row in followers[prefix]]
            share = max(size / max(self.limits.tokens, 1), self.limits.cache_share(past.columns + size))
            for entry, own in _grouped(later, lambda row: self._entry(row.run, request)).items():
                for part in within([share] * len(own), 1):
                    copied = past.copied()
                    copied.select([place[_prefix(row)] for row in own[part]])
                    self._feed([self._resumed(row, request) for row in own[part]], request, copied, entry, holds)


def _base(row: Row) -> Run:
    assert row.run.base is not None
    return row.run.base


def _prefix(row: Row) -> Row:
    """The tokens of its base that a run has too."""
    return Row(_base(row), 0, row.run.start, 0)


def _skipped(sites: Iterable[Site], entry: Site) -> list[Site]:
    return [site for site in sites if EMBED <= site < entry]


def _has_pattern(sites: Iterable[Site]) -> bool:
    return any(site.part == Part.PATTERN for site in sites)


def _without(rows: Sequence[Row], others: Sequence[Row]) -> list[Row]:
    numbers = {row.number for row in others}
    return [row for row in rows if row.number not in numbers]


def _grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _alike(
    rows: Iterable[Row], tokens: int, padding: float, cache_share: Callable[[int], float]
) -> Iterator[Sequence[Row]]:
    """Batches of rows that begin at token 0, each within these many tokens, this much padding, and one cache."""
    batch: list[Row] = []
    total = 0
    for row in sorted(rows, key=lambda row: -row.stop):
        count, longest = len(batch) + 1, (batch[0] if batch else row).stop
        total += row.stop
        if batch and (total > tokens or count * longest - total > padding or count * cache_share(longest) > 1):
            yield batch
            batch, total = [], row.stop
        batch.append(row)
    yield batch
