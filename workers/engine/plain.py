"""The plain engine: one full forward pass per run, with hooks. It serves any model, and checks the other engines."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from streambank.errors import UnsupportedModelError
from streambank.workers.engine.caches import Past
from streambank.workers.engine.feeding import Feed, Pieces, Request, Row
from streambank.workers.engine.runs import Borrowed, Capture, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Site

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _already_logits(output: Tensor, targets: Tensor) -> Tensor:
    return output


class PlainEngine:
    """Has the methods of `PackedEngine`, and computes each run from its first token.

    With `stepwise`, tokens after the prompt are fed one at a time through the model's cache, as `generate` does. A
    user's hooks then see the very calls that they would see there.
    """

    name, reuses_bases = "plain", False
    pads = False  # whether runs of different lengths may share a call

    def __init__(self, model: "PreTrainedModel", blocks: nn.ModuleList, stepwise: bool = False) -> None:
        self.model, self.blocks, self.stepwise = model, blocks, stepwise
        self.unembed: Callable[[Tensor, Tensor], Tensor] = _already_logits
        self.kept: dict[Run, Pieces] = {}
        self.cached: dict[Run, tuple[Past, int]] = {}  # a kept run's cache, and its row there

    def run(
        self, runs: Sequence[Run], captures: Sequence[Capture], keep: bool = False, sites: Collection[Site] = ()
    ) -> list[Tensor]:
        request = Request(captures, sites)
        self._compute([Row(run, 0, len(run.tokens), i) for i, run in enumerate(runs)], request, keep)
        if keep:
            self.kept.update({run: dict(request.seen[i]) for i, run in enumerate(runs)})
        return request.found()

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        before = dict(self.kept), dict(self.cached)
        try:
            yield
        finally:
            self.kept, self.cached = before

    def borrow(self, site: Site, wanted: Sequence[Borrowed]) -> Tensor:
        values = [self._values(run, site) for run, _ in wanted]
        return torch.cat([own[upload(tokens, own.device)] for own, (_, tokens) in zip(values, wanted)])

    def _values(self, run: Run, site: Site) -> Tensor:
        pieces = self.kept[run][site]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _base_has(self, run: Run, sites: Collection[Site]) -> bool:
        return run.base in self.kept and all(site in self.kept[run.base] for site in sites)

    def _cache_before(self, run: Run) -> tuple[Past, int] | None:
        """That of the run which this one continues, if no other has taken it over."""
        if run.base not in self.cached or run.start != len(run.base.tokens):
            return None
        return self.cached[run.base] if self.cached[run.base][0].cache else None

    def _resumed(self, row: Row, request: Request) -> Row:
        """The row without the tokens that it has in common with its base, whose values it gets instead."""
        run = row.run
        assert run.base is not None
        for site in request.sites:
            is_whole = run.start == len(run.base.tokens)
            earlier = self.kept[run.base][site] if is_whole else [self._values(run.base, site)[: run.start]]
            request.seen[row.number][site] = list(earlier)
        return row._replace(start=run.start)

    def _compute(self, rows: Sequence[Row], request: Request, keep: bool) -> None:
        for row in rows:
            if self.stepwise:
                self._step_through(row, request, keep)
            else:
                Feed(self.model, self.blocks, self.borrow, [row], request).call()

    def _step_through(self, row: Row, request: Request, keep: bool) -> None:
        run, cached = row.run, self._cache_before(row.run)
        past = Past(is_masked=False) if keep or run.generated else None
        if cached and self._base_has(run, request.watched) and not request.reads_before(row.number, run.start):
            row, past = self._resumed(row, request), cached[0].taken()
        start, prompt = row.start, len(run.tokens) - run.generated
        for stop in range(max(prompt, start + 1), len(run.tokens) + 1):
            step = row._replace(start=start, stop=stop)
            Feed(self.model, self.blocks, self.borrow, [step], request, past).call(whole=True, is_hooked=True)
            if past and not past.cache:
                raise UnsupportedModelError(
                    "This model has hooks and no cache, so it can't generate. Remove the hooks."
                )
            start = stop
        if keep and past:
            self.cached[run] = past, 0
