"""The plain engine: one full forward pass per run, with hooks. It serves any model, and checks the fast engine."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from streambank.errors import UnsupportedModelError
from streambank.workers.engine.attention import padded_pattern
from streambank.workers.engine.eager import cut_mask, opened_attention, streaming, tapping
from streambank.workers.engine.editing import Editing
from streambank.workers.engine.runs import Borrowed, Capture, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.modules import (
    Stop,
    float32_head,
)
from streambank.workers.model.sites import EMBED, Site
from streambank.workers.model.widening import widening

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # the last two in code that ships with a model


class _Progress:
    """How far a run's tokens have been fed to the model, and what was seen of them."""

    def __init__(self) -> None:
        self.stop = 0
        self.cache: dict[str, object] = {}  # the model's own, under the name by which it takes it back
        self.seen: dict[Site, list[Tensor]] = defaultdict(list)

    def at(self, site: Site, tokens: np.ndarray) -> Tensor:
        values = torch.cat(self.seen[site])
        return values[upload(tokens, values.device)]


class PlainEngine:
    """Has the methods of `PackedEngine`, and computes each run from its first token.

    With `stepwise`, tokens after the prompt are fed one at a time through the model's cache, as `generate` does. A
    user's hooks then see the very calls that they would see there.
    """

    name, reuses_bases = "plain", False

    def __init__(self, model: "PreTrainedModel", blocks: nn.ModuleList, stepwise: bool = False) -> None:
        self.model, self.blocks, self.stepwise = model, blocks, stepwise
        self.device = model.get_input_embeddings().weight.device
        self.kept: dict[Run, _Progress] = {}

    def run(
        self, runs: Sequence[Run], captures: Sequence[Capture], keep: bool = False, sites: Collection[Site] = ()
    ) -> list[Tensor]:
        found = [
            self._run(run, [each.of_runs(slice(i, i + 1)) for each in captures], keep, sites)
            for i, run in enumerate(runs)
        ]
        return [torch.cat(parts, 1) for parts in zip(*found)]

    @staticmethod
    def unembed(output: Tensor, targets: Tensor) -> Tensor:
        """This engine's output is the logits already."""
        return output

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        before = dict(self.kept)
        try:
            yield
        finally:
            self.kept = before

    def borrow(self, site: Site, wanted: Sequence[Borrowed]) -> Tensor:
        return torch.cat([self.kept[run].at(site, tokens) for run, tokens in wanted])

    def _run(self, run: Run, captures: Sequence[Capture], keep: bool, sites: Collection[Site]) -> list[Tensor]:
        watched = {*sites, *(site for capture in captures for site in capture.sites)}
        output = next((capture for capture in captures if not capture.sites), None)
        progress, logits = self._resumed(run, watched), []
        prompt, length = len(run.tokens) - run.generated, len(run.tokens)
        for stop in range(max(prompt, progress.stop + 1), length + 1) if self.stepwise else [length]:
            with contextlib.suppress(Stop):
                logits.append(self._feed(run, progress, stop, watched, output, keep))
        found = []
        for capture in captures:
            if capture is output:
                found.append(torch.cat(logits)[None])
            else:
                values = [progress.at(site, capture.tokens[0]) for site in capture.sites]
                if capture.keys:
                    values = [padded_pattern(each.unflatten(1, (-1, length)), capture.keys) for each in values]
                found.append(torch.stack([each.to(values[0].device) for each in values]))
        if keep:
            progress.seen = defaultdict(list, {site: progress.seen[site] for site in sites})
            self.kept[run] = progress
        return found

    def _resumed(self, run: Run, watched: Collection[Site]) -> _Progress:
        """A continuation takes over its base's cache, if no other has."""
        progress, earlier = _Progress(), self.kept.get(run.base) if run.base and run.generated else None
        if earlier and earlier.cache and earlier.stop == run.start and set(watched) <= set(earlier.seen):
            progress.stop, progress.cache, earlier.cache = earlier.stop, earlier.cache, {}
            progress.seen.update({site: list(earlier.seen[site]) for site in watched})
        return progress

    def _feed(
        self, run: Run, progress: _Progress, stop: int, watched: Collection[Site], output: Capture | None, keep: bool
    ) -> Tensor:
        """One call of the model, on the run's tokens up to `stop`. Gives the logits that are wanted among them."""
        start, editing = progress.stop, Editing(self.borrow, stop)
        editing.add(run, run.edits, start, stop, -start)
        config = self.model.config.get_text_config()
        width = config.hidden_size
        last = max(watched) if output is None and not self.stepwise else None

        def leave(site: Site, hidden: Tensor) -> Tensor:
            if hidden.shape[:-1] != (1, stop - start) or (site >= EMBED and hidden.shape[-1] != width):
                raise UnsupportedModelError(
                    f"{type(self.model).__name__} has no single residual stream of {width} numbers a token: its blocks "
                    f"pass on the shape {tuple(hidden.shape)} for {stop - start} tokens. Use another model."
                )
            return visit(site, hidden[0])[None]

        def visit(site: Site, state: Tensor) -> Tensor:
            if site.part.is_in_attention and start:
                raise UnsupportedModelError(
                    f"On a model with hooks, {site.part.label} can't be reached after the prompt. Remove the hooks."
                )
            if site in editing.calls:
                state = state.clone()
                editing.apply(site, state)
            if site in watched:
                progress.seen[site].append(state.clone())
            if site == last:
                raise Stop
            return state

        with contextlib.ExitStack() as hooks:
            sites, heads = {*watched, *editing.sites}, getattr(config, "num_attention_heads", 1)
            cut = partial(cut_mask, editing.cuts[run], np.arange(start, stop), heads)
            hooks.enter_context(tapping(self.model, self.blocks, sites, visit))
            hooks.enter_context(opened_attention(self.model, self.blocks, sites, visit, cut))
            hooks.enter_context(widening(self.model.dtype, self.device))
            hooks.enter_context(streaming(self.model, self.blocks, leave))
            rows = hooks.enter_context(self._unembedding(output, start, stop))
            ids = upload(run.tokens[None, start:stop].astype(np.int64), self.device)
            use_cache = self.stepwise and (keep or run.generated > 0)
            found = self.model(input_ids=ids, use_cache=use_cache, **progress.cache)
        progress.stop = stop
        progress.cache = {name: held for name, held in found.items() if name in _CACHE_NAMES}
        if use_cache and not progress.cache:
            raise UnsupportedModelError("This model has hooks and no cache, so it can't generate. Remove the hooks.")
        return found.logits[0, rows].float()

    @contextlib.contextmanager
    def _unembedding(self, output: Capture | None, start: int, stop: int) -> Iterator[Tensor | slice]:
        """Gives the rows of the model's logits that are wanted. Only those are computed, unless a hook may look."""
        tokens, targets = (output.tokens[0], output.targets[0]) if output else (np.empty(0, int), np.empty((0, 0), int))
        inside = (start <= tokens) & (tokens < stop)
        rows = torch.from_numpy(tokens[inside] - start)
        with contextlib.ExitStack() as hooks:
            if not self.stepwise:
                head = self.model.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][:, rows], *args[1:])))
            given = rows if self.stepwise else slice(None)
            hooks.enter_context(float32_head(self.model, upload(targets[inside], self.device), given))
            yield given
