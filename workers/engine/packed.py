"""The fast engine: many runs in one unpadded sequence, each computing only what differs from its base.

The model's own forward method runs, with each block wrapped. A run joins the sequence at the site of its first edit,
so the weights are read once for all, and the last block computes only the tokens that are read.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from streambank.workers.engine.attention import AttentionPlan, Rule, padded_pattern
from streambank.workers.engine.bank import Bank, Keys
from streambank.workers.engine.eager import eager_attention, tapping, visit_heads
from streambank.workers.engine.editing import Editing
from streambank.workers.engine.runs import Borrowed, Capture, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.kernels import faster_forwards
from streambank.workers.model.modules import (
    BlockOutput,
    Stop,
    attention_by,
    attributes,
    float32_head,
    hidden_of,
    token_tables,
    with_hidden,
)
from streambank.workers.model.sites import EMBED, Part, Site
from streambank.workers.model.widening import widening

if TYPE_CHECKING:
    from transformers import PreTrainedModel

T = TypeVar("T")
_current: ContextVar["_Pass"] = ContextVar("streambank_pass")
AttentionInterface.register("streambank", lambda *args, **options: _current.get().attention(*args, **options))
AttentionMaskInterface.register("streambank", lambda *, mask_function, **_: Rule(mask_function))


class PackedModel:
    """A model, with what is needed to call it on a packed sequence."""

    def __init__(self, model: "PreTrainedModel", blocks: nn.ModuleList, output_form: BlockOutput) -> None:
        self.model, self.blocks, self.output_form = model, blocks, output_form
        self.tables, self.last = token_tables(model), Site(len(blocks) - 1)
        self.device = model.get_input_embeddings().weight.device
        self.changes = [
            attention_by(model, "streambank"),
            *((module, "forward", forward) for module, forward in faster_forwards(model)),
            # Llama 4 scales queries by their place in the sequence. Prompts short enough to be packed get a scale of 1.
            *((module, "floor_scale", math.inf) for module in blocks.modules() if "floor_scale" in vars(module)),
        ]
        self.heads = model.config.get_text_config().num_attention_heads
        self.has_experts = any(weight.ndim > 2 for weight in blocks.parameters())

    def call(self, tokens: np.ndarray, positions: np.ndarray, block: Callable[..., Tensor]) -> Tensor:
        """The model's logits, with `block(layer, forward, hidden, ...)` in place of each block."""

        def wrapped(layer: int, forward: Callable[..., BlockOutput], *args: object, **kwargs: object) -> BlockOutput:
            return with_hidden(self.output_form, block(layer, forward, *args, **kwargs))

        blocks = [(each, "forward", partial(wrapped, layer, each.forward)) for layer, each in enumerate(self.blocks)]
        ids, position_ids = (upload(each.astype(np.int64)[None], self.device) for each in (tokens, positions))
        # Our own kernels cover every product but the experts'.
        experts = widening(self.model.dtype, self.device) if self.has_experts else contextlib.nullcontext()
        with attributes([*blocks, *self.changes]), experts:
            # A padding mask stops transformers from making a packing rule of its own out of the positions.
            inputs = {"position_ids": position_ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
            return self.model(input_ids=ids, **inputs).logits[0]

    def unembed(self, output: Tensor, targets: Tensor) -> Tensor:
        """The model's own final norm, unembedding and soft-capping, on rows of the last block's output."""
        zeros = np.zeros(len(output), np.int64)
        with float32_head(self.model, targets):
            return self.call(zeros, zeros, lambda *_, **__: output[None]).float()


class PackedEngine:
    """Runs passes, and holds the keys and values of those that are kept."""

    name, reuses_bases = "packed", True

    def __init__(self, model: PackedModel, capacity: int = 0) -> None:
        self.model, self.bank, self.unembed = model, Bank(capacity), model.unembed

    def run(
        self, runs: Sequence[Run], captures: Sequence[Capture], keep: bool = False, sites: Collection[Site] = ()
    ) -> list[Tensor]:
        """One pass. Kept runs can be continued; at `sites` they can also be borrowed from, and taken up by others."""
        return _Pass(self, runs, captures, keep, sites).run()

    def forgetting(self) -> contextlib.AbstractContextManager[None]:
        """The runs that are kept within this block are let go at its end."""
        return self.bank.forgetting()

    def borrow(self, site: Site, wanted: Sequence[Borrowed]) -> Tensor:
        return self.bank.take(site, np.concatenate([run.slots[tokens] for run, tokens in wanted]))


def _subset(value: T, total: int, rows: slice | Tensor) -> T:
    """A block's argument, with whatever it holds per token cut down to `rows`."""
    if isinstance(value, Tensor) and total in value.shape[:3]:
        own = rows if isinstance(rows, slice) else rows.to(value.device)
        return cast(T, value[(slice(None),) * value.shape.index(total) + (own,)])
    if isinstance(value, tuple | list) and type(value) in (tuple, list):
        return cast(T, type(value)(_subset(each, total, rows) for each in value))
    if isinstance(value, dict):
        return cast(T, {key: _subset(each, total, rows) for key, each in value.items()})
    return value


def _start_after_likes(runs: Sequence[Run]) -> None:
    """A run starts where it parts from the one that it is like, if that is in this pass."""
    present = set(runs)
    for run in runs:
        if run.like and run.like.run in present:
            run.start = run.like.until
        else:
            run.like = None


class _Captured:
    """One capture, as it is filled. A value that the pass does not compute is a base's, and comes from the bank."""

    def __init__(self, capture: Capture, runs: Sequence[Run], first_slot: int, last: Site) -> None:
        self.sites, self.runs, self.capture = list(capture.sites) or [last], runs, capture
        self.rows = np.concatenate([run.slots[tokens] for run, tokens in zip(runs, capture.tokens)]) - first_slot
        self.is_own = self.rows >= 0
        self.values: Tensor | None = None

    def fill(self, site: Site, state: Tensor, joined: int, bank: Bank) -> None:
        is_own = self.is_own & (self.rows < joined)
        is_all = len(is_own) == len(state) and is_own.all() and (self.rows[1:] > self.rows[:-1]).all()
        found = state if is_all else state[upload(np.where(is_own, self.rows, 0), state.device)]
        if not is_own.all():
            bases = [(run.base or run).slots for run in self.runs]
            # A base may lack the later tokens, which are not taken.
            slots = np.concatenate([own.take(tokens, mode="clip") for own, tokens in zip(bases, self.capture.tokens)])
            found[upload(np.flatnonzero(~is_own), state.device)] = bank.take(site, slots[~is_own]).to(found)
        self.put(site, found)

    def put(self, site: Site, found: Tensor) -> None:
        if self.values is None:
            self.values = found.new_empty((len(self.sites), *found.shape))
        if found.itemsize > self.values.itemsize:
            self.values = self.values.to(found.dtype)  # some models widen the stream after the embedding
        self.values[self.sites.index(site)] = found


class _Pass:
    """One trip through the blocks, as far as anything is read."""

    def __init__(
        self,
        engine: PackedEngine,
        runs: Sequence[Run],
        captures: Sequence[Capture],
        keep: bool,
        sites: Collection[Site],
    ) -> None:
        self.model, self.bank, self.keep, self.sites = engine.model, engine.bank, keep, sites
        _start_after_likes(runs)
        # A run that takes up its base's stream joins just before a block; the others are there from the start.
        entries = np.array([-1 if run.after is None else run.after.next_block for run in runs])
        order = np.argsort(entries, kind="stable")
        self.runs, self.entries = [runs[i] for i in order], entries[order]
        self.offsets = np.cumsum([0, *(run.size for run in self.runs)])
        self.first, self.total = self.bank.used, int(self.offsets[-1])
        self.inherited = np.zeros(self.total, np.int64)  # the base's slot for each token of a run that joins late
        self.editing = Editing(engine.borrow)
        slots = np.arange(self.first, self.first + self.total)
        for run, start, stop in zip(self.runs, self.offsets.tolist(), self.offsets[1:].tolist()):
            run.slots = slots[start:stop]
            if run.opening is not None:
                run.slots = np.concatenate([run.opening.slots[: run.start], run.slots])
            if run.base is not None and run.after is not None:
                self.inherited[start:stop] = run.base.slots[run.start :]
            if run.edits:
                self.editing.add(run, run.edits_to_apply(), run.start, len(run.tokens), start - run.start)
        self.captured = [_Captured(capture, runs, self.first, self.model.last) for capture in captures]
        self.top = max(site for each in self.captured for site in each.sites)
        self.plan = self._plan(None)
        captured = [site for each in self.captured for site in each.sites]
        self.inner = {site for site in (*sites, *captured, *self.editing.calls) if site.part.is_inner}

    def _plan(self, wanted: np.ndarray | None) -> AttentionPlan:
        on_gpu = self.model.device.type != "cpu"
        return AttentionPlan(self.runs, self.offsets, self.first, wanted, self.editing.cuts, self.model.heads, on_gpu)

    def _joined(self, block: int) -> int:
        """How many tokens pass through a block."""
        return int(self.offsets[np.searchsorted(self.entries, block, "right")])

    def run(self) -> list[Tensor]:
        def edit_table(site: Site, _: nn.Module, __: object, output: Tensor) -> None:
            self.editing.apply(site, output[0])

        with contextlib.ExitStack() as stack, contextlib.suppress(Stop):
            stack.enter_context(tapping(self.model.model, self.model.blocks, self.inner, self._visit_inner))
            stack.callback(_current.reset, _current.set(self))
            for site, table in self.model.tables.items():
                stack.enter_context(table.register_forward_hook(partial(edit_table, site)))
            tokens = np.concatenate([run.tokens[run.start :] for run in self.runs])
            self.model.call(tokens, self.plan.position, self._block)
        if self.keep:
            self.bank.used += self.total
        return [cast(Tensor, each.values) for each in self.captured]

    def _block(
        self, layer: int, forward: Callable[..., BlockOutput], hidden: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        def run(rows: slice | Tensor, count: int) -> Tensor:
            rest, named = (args, kwargs) if count == self.total else _subset((args, kwargs), self.total, rows)
            self.attended = 0
            out = hidden_of(forward(hidden[:, rows], *rest, **named))
            if self.attended != 1:
                raise NotImplementedError(f"block {layer} does not go through transformers' attention interface once")
            return out

        if layer == 0:
            hidden = self._leave(EMBED, hidden.clone())
        self.layer, self.active = layer, self._joined(layer)
        self.keys: tuple[Tensor, Tensor] | None = None
        self.keys_only = False
        if self.keep and self.active < self.total:  # runs that have not joined have their base's keys here
            for name in (Keys(layer, "key"), Keys(layer, "value")):
                self.bank.put(name, self.first + self.active, self.bank.take(name, self.inherited[self.active :]))
        inner = sorted(site for site in self.inner if site.layer == layer)
        wanted = self._wanted() if Site(layer) == self.top and not inner else None
        if wanted is not None and 2 * len(wanted) < self.active:
            self.keys_only = True
            with contextlib.suppress(Stop):
                run(slice(self.active), self.active)
            if len(wanted):
                self.keys_only, self.plan = False, self._plan(wanted)
                rows = upload(wanted, hidden.device)
                hidden[:, rows] = run(rows, len(wanted)).to(hidden)
        elif self.active == self.total:
            hidden = run(slice(None), self.total)
        elif self.active:
            out = run(slice(self.active), self.active)
            hidden = hidden.to(out)
            hidden[:, : self.active] = out
        else:  # no run has joined, so whatever is captured here is a base's
            for site in inner:
                if site in self.bank.held:
                    self._note(site, self.bank.held[site][:1].clone(), 0)
        return self._leave(Site(layer), hidden)

    def _wanted(self) -> np.ndarray | None:
        """The rows that the last block of the pass must compute; None for all."""
        uses = [use for call in self.editing.calls.get(self.top, {}).values() for use in call]
        if not all(use.op.tokenwise for use in uses):
            return None
        needed = [each.rows[each.is_own] for each in self.captured if self.top in each.sites]
        if self.top in self.sites:  # later passes may read what their runs share with these
            needed += [run.slots[run.start : run.lent] - self.first for run in self.runs]
        rows = np.unique(np.concatenate(needed))
        return rows[rows < self.active]

    def _leave(self, site: Site, hidden: Tensor) -> Tensor:
        """At a site of the residual stream: let runs join, edit, keep and capture."""
        state = hidden[0]
        start, stop = self._joined(site.next_block - 1), self._joined(site.next_block)
        if stop > start:
            state[start:stop] = self.bank.take(site, self.inherited[start:stop])
        self.editing.apply(site, state)
        self._note(site, state, stop)
        return hidden

    def _visit_inner(self, site: Site, state: Tensor) -> Tensor:
        """At a site inside a block, which has the rows that have joined."""
        self.editing.apply(site, state)
        self._note(site, state, self.active)
        return state

    def _note(self, site: Site, state: Tensor, joined: int) -> None:
        if site in self.sites:
            self.bank.put(site, self.first, state)
        for captured in self.captured:
            if site in captured.sites:
                captured.fill(site, state, joined, self.bank)
        if site == self.top:
            raise Stop

    def attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Rule, **options: float | None
    ) -> tuple[Tensor, None]:
        self.attended += 1
        if options.get("position_bias") is not None:
            raise NotImplementedError("attention has a position bias")
        if self.inner:
            q, k, v = self._seen(Part.QUERIES, q), self._seen(Part.KEYS, k), self._seen(Part.VALUES, v)
        if self.keys is None:
            self.keys = self._with_bank(Keys(self.layer, "key"), k), self._with_bank(Keys(self.layer, "value"), v)
        if self.keys_only:
            raise Stop
        queries = q[0].transpose(0, 1)
        if (site := Site(self.layer, Part.PATTERN)) in self.inner:
            for captured in self.captured:
                if site in captured.sites:
                    captured.put(site, self._patterns(captured, module, queries, attention_mask, options))
            if site == self.top:
                raise Stop
        found = self.plan.attend(module, queries, *self.keys, attention_mask, self.layer, self.active, options)
        return found[None], None

    def _seen(self, part: Part, values: Tensor) -> Tensor:
        site = Site(self.layer, part)
        return visit_heads(self._visit_inner, site, values) if site in self.inner else values

    def _patterns(
        self, captured: _Captured, module: nn.Module, queries: Tensor, rule: Rule, options: Mapping[str, float | None]
    ) -> Tensor:
        """The attention weights of the captured tokens alone, by the model's own function."""
        assert self.keys is not None and captured.is_own.all()
        device, capture = queries.device, captured.capture
        found = [queries.new_empty((0, self.model.heads * capture.keys))]
        counts = list(map(len, capture.tokens))
        for run, tokens, own in zip(
            captured.runs, capture.tokens, queries[upload(captured.rows, device)].split(counts)
        ):
            if not len(tokens):
                continue
            seen = np.arange(tokens.max() + 1)
            visible = np.ones((self.model.heads, len(tokens), len(seen)), bool)
            for edit in self.editing.cuts.get(run, ()):
                if edit.site.layer == self.layer:
                    visible &= ~edit.blocks_by_head(tokens, seen, self.model.heads)
            allowed = rule.allows(tokens[:, None], seen, device) & upload(visible, device)
            mask = torch.where(allowed, 0, torch.finfo(own.dtype).min).to(own.dtype)
            slots = upload(run.slots[seen], device)
            given = (each.transpose(0, 1)[None] for each in (own, self.keys[0][slots], self.keys[1][slots]))
            _, weights = eager_attention(module, *given, mask[None], **options)
            found.append(padded_pattern(weights[0].transpose(0, 1), capture.keys))
        return torch.cat(found)

    def _with_bank(self, name: Keys, new: Tensor) -> Tensor:
        """(slot, head, dim): the kept slots, then this pass's."""
        new = new[0].transpose(0, 1)
        if not self.keep and not self.first:
            return new
        # Writing into spare slots saves a copy of the kept ones, but would tie the bank to a graph.
        if self.keep or (self.first + len(new) <= len(self.bank.held[name]) and not new.requires_grad):
            return self.bank.put(name, self.first, new)
        return torch.cat([self.bank.held[name][: self.first], new])
