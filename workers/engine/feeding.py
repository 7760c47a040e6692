"""One call of the model's own forward method, with hooks, on some tokens of some runs."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from streambank.errors import UnsupportedModelError
from streambank.workers.engine.attention import padded_pattern
from streambank.workers.engine.caches import Past
from streambank.workers.engine.eager import cut_mask, opened_attention, streaming, tapping
from streambank.workers.engine.editing import Borrow, Editing
from streambank.workers.engine.runs import Capture, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.modules import Change, Stop, attributes, float32_head
from streambank.workers.model.sites import EMBED, Site
from streambank.workers.model.widening import widening

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Pieces = dict[Site, list[Tensor]]  # a run's (token, width) values, in pieces that it may share with its base


class Row(NamedTuple):
    """A run's tokens from `start` up to `stop`."""

    run: Run
    start: int
    stop: int
    number: int  # of the run, in its request


class Request:
    """What is wanted of some runs. Feeds fill it in, in any order."""

    def __init__(self, captures: Sequence[Capture] = (), sites: Collection[Site] = ()) -> None:
        self.captures, self.sites = captures, sites
        self.watched = {*sites, *(site for capture in captures for site in capture.sites)}
        self.seen: dict[int, Pieces] = defaultdict(lambda: defaultdict(list))  # at `sites`, by the run's number
        self.first_places = [np.cumsum([0, *map(len, capture.tokens)]) for capture in captures]
        self.parts: list[list[tuple[np.ndarray, Tensor]]] = [[] for _ in captures]  # some places, and their values

    def reads_before(self, number: int, token: int) -> bool:
        return any((capture.tokens[number] < token).any() for capture in self.captures)

    def found(self) -> list[Tensor]:
        """Each capture, as (site, row, width)."""
        found = []
        for parts in self.parts:
            places, values = np.concatenate([each for each, _ in parts]), [each for _, each in parts]
            joined = values[0] if len(values) == 1 else torch.cat(values, 1)
            is_in_order = (places[1:] > places[:-1]).all()
            found.append(joined if is_in_order else joined[:, upload(np.argsort(places), joined.device)])
        return found


class _Share:
    """The part of a capture that one feed computes."""

    def __init__(self, capture: Capture, first_places: np.ndarray, rows: Sequence[Row], origins: np.ndarray) -> None:
        self.capture, self.values = capture, dict[Site, Tensor]()
        places, indices, targets = [], [], []
        for row, origin in zip(rows, origins):
            tokens = capture.tokens[row.number]
            own = np.flatnonzero((row.start <= tokens) & (tokens < row.stop))
            places.append(first_places[row.number] + own)
            indices.append(origin + tokens[own])
            if not capture.sites:
                targets.append(capture.targets[row.number][own])
        self.places, self.indices, self.targets = np.concatenate(places), np.concatenate(indices), targets

    def stacked(self, keys: int) -> Tensor:
        """An attention pattern was computed with `keys` columns for each head."""
        values = [self.values[site] for site in self.capture.sites]
        if self.capture.keys:
            values = [padded_pattern(each.unflatten(1, (-1, keys)), self.capture.keys) for each in values]
        return torch.stack([each.to(values[0].device) for each in values])


class Feed:
    """The rows are padded on the right, where a causal model needs no mask; with a `past`, on the left.

    A caller that is `skipping` the blocks up to the site `entry` must `note` the watched sites among them.
    """

    def __init__(
        self,
        model: "PreTrainedModel",
        blocks: nn.ModuleList,
        borrow: Borrow,
        rows: Sequence[Row],
        request: Request,
        past: Past | None = None,
        entry: Site | None = None,
    ) -> None:
        self.model, self.blocks, self.rows, self.request = model, blocks, rows, request
        self.past, self.entry, self.config = past, entry, model.config.get_text_config()
        self.device = model.get_input_embeddings().weight.device
        self.starts, self.stops = np.array([row.start for row in rows]), np.array([row.stop for row in rows])
        self.columns = int((self.stops - self.starts).max())
        self.first_tokens = self.starts if past is None else self.stops - self.columns  # those of column 0
        self.origins = np.arange(len(rows)) * self.columns - self.first_tokens  # where each token 0 is in a state
        self.editing = Editing(borrow, int(self.stops.max()))
        for row, origin in zip(rows, self.origins.tolist()):
            self.editing.add(row.run, replace(row.run, after=entry).edits_to_apply(), row.start, row.stop, origin)
        self.shares = [_Share(*each, rows, self.origins) for each in zip(request.captures, request.first_places)]
        self.last: Site | None = None

    def call(self, whole: bool = False, is_hooked: bool = False, skipping: Sequence[Change] = ()) -> None:
        """It ends at the last watched site, unless logits are wanted, or the `whole` pass, as to fill a cache."""
        output = next((share for share in self.shares if not share.capture.sites), None)
        if output is None and not whole:
            self.last = max([*self.request.watched, *([self.entry] if self.entry else [])])
        with contextlib.ExitStack() as hooks, contextlib.suppress(Stop):
            sites = {*self.request.watched, *self.editing.sites}
            hooks.enter_context(tapping(self.model, self.blocks, sites, self._visit))
            hooks.enter_context(opened_attention(self.model, self.blocks, sites, self._visit, self._mask))
            hooks.enter_context(widening(self.model.dtype, self.device))
            hooks.enter_context(streaming(self.model, self.blocks, self._leave))
            hooks.enter_context(attributes(skipping))  # not earlier: `tapping` may try the whole model
            wanted = hooks.enter_context(self._unembedding(output, is_hooked))
            found = self.model(**self._inputs())
            if self.past is not None:
                self.past.advance(self.columns, found)
        for share, parts in zip(self.shares, self.request.parts):
            values = share.stacked(self.columns) if share.capture.sites else found.logits[:1, wanted].float()
            parts.append((share.places, values))

    def _inputs(self) -> dict[str, object]:
        ids = np.zeros(len(self.rows) * self.columns, np.int64)
        for row, origin in zip(self.rows, self.origins):
            ids[origin + row.start : origin + row.stop] = row.run.tokens[row.start : row.stop]
        inputs = {"input_ids": upload(ids.reshape(-1, self.columns), self.device), "use_cache": self.past is not None}
        if self.past is None:
            return inputs
        if self.past.is_masked:
            positions = self.first_tokens[:, None] + np.arange(-self.past.columns, self.columns)
            inputs["attention_mask"] = upload((positions >= 0).astype(np.int64), self.device)
            if "position_ids" in inspect.signature(self.model.forward).parameters:
                inputs["position_ids"] = upload(positions[:, self.past.columns :].clip(0), self.device)
        return inputs | self.past.cache

    def _leave(self, site: Site, hidden: Tensor) -> Tensor:
        if self.entry and EMBED <= site < self.entry:
            return hidden
        width = self.config.hidden_size
        if hidden.shape[:-1] != (len(self.rows), self.columns) or (site >= EMBED and hidden.shape[-1] != width):
            raise UnsupportedModelError(
                f"{type(self.model).__name__} has no single residual stream of {width} numbers a token: its blocks "
                f"pass on the shape {tuple(hidden.shape)} for {self.columns} tokens. Use another model."
            )
        return self._visit(site, hidden.flatten(0, 1)).reshape(hidden.shape)

    def _visit(self, site: Site, state: Tensor) -> Tensor:
        if site.part.is_in_attention and self.starts.any():
            raise UnsupportedModelError(
                f"On a model with hooks, {site.part.label} can't be reached after the prompt. Remove the hooks."
            )
        if site in self.editing.calls:
            state = state.clone()
            self.editing.apply(site, state)
        self.note(site, state)
        if site == self.last:
            raise Stop
        return state

    def note(self, site: Site, state: Tensor) -> None:
        """Take what is wanted from a site's (row times column, width) values."""
        for share in self.shares:
            if site in share.capture.sites:
                share.values[site] = state[upload(share.indices, state.device)]
        if site in self.request.sites:
            own = state.clone()
            for row, origin in zip(self.rows, self.origins.tolist()):
                self.request.seen[row.number][site].append(own[origin + row.start : origin + row.stop])

    def _mask(self, layer: int, mask: Tensor) -> Tensor:
        cuts = [self.editing.cuts.get(row.run, ()) for row in self.rows]
        if not any(edit.site.layer == layer for own in cuts for edit in own):
            return mask
        heads, queries = self.config.num_attention_heads, self.first_tokens[:, None] + np.arange(self.columns)
        # The rows have one mask, since none that is padded on the left has its attention opened.
        masks = [cut_mask(own, tokens, heads, layer, mask[:1]) for own, tokens in zip(cuts, queries)]
        return torch.cat(torch.broadcast_tensors(*masks))

    @contextlib.contextmanager
    def _unembedding(self, output: _Share | None, is_hooked: bool) -> Iterator[Tensor | slice]:
        """Gives the columns of the logits that are wanted. Only those are computed, unless a hook may look."""
        assert output is None or len(self.rows) == 1
        indices, targets = (output.indices, output.targets[0]) if output else (np.empty(0, int), np.empty((0, 0), int))
        columns = torch.from_numpy(indices)
        with contextlib.ExitStack() as hooks:
            if not is_hooked:
                head = self.model.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][:, columns], *args[1:])))
            given = columns if is_hooked else slice(None)
            hooks.enter_context(float32_head(self.model, upload(targets, self.device), given))
            yield given
