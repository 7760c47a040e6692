"""The fast engine: many runs in one unpadded sequence, each computing only what differs from its base.

The model's own forward method runs, with each block wrapped. A run joins the sequence after the layer of its first
edit, so the weights are read once for all, and the last block computes only the tokens that are read.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from streambank.workers.engine.attention import AttentionPlan, Rule
from streambank.workers.engine.runs import EMBED, TOKEN_EMBEDDING, Run, Write
from streambank.workers.model.kernels import faster_forwards
from streambank.workers.model.modules import Scores, Stop, apply_writes, float32_head, forwards, hidden_of, with_hidden

HEAD_VALUES = 1 << 24
_current: ContextVar["_Pass"] = ContextVar("streambank_pass")
AttentionInterface.register("streambank", lambda *args, **options: _current.get().attention(*args, **options))
AttentionMaskInterface.register("streambank", lambda *, mask_function, **_: Rule(mask_function))


class PackedModel:
    """A model, with what is needed to call it on a packed sequence."""

    def __init__(self, model: Any, blocks: torch.nn.ModuleList, output_form: Any) -> None:
        self.model, self.blocks, self.output_form = model, blocks, output_form
        self.kernels = faster_forwards(model)
        self.device = model.get_input_embeddings().weight.device

    def call(self, tokens: np.ndarray, positions: np.ndarray, block: Callable[..., Tensor]) -> Tensor:
        """The model's logits, with `block(layer, forward, hidden, ...)` in place of each block."""

        def wrapped(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return with_hidden(self.output_form, block(layer, forward, *args, **kwargs))

        blocks = [(each, partial(wrapped, layer, each.forward)) for layer, each in enumerate(self.blocks)]
        ids, position_ids = (torch.as_tensor(each, device=self.device).long()[None] for each in (tokens, positions))
        with forwards([*blocks, *self.kernels]), self._our_attention():
            # A padding mask stops transformers from making a packing rule of its own out of the positions.
            inputs = {"position_ids": position_ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
            return self.model(input_ids=ids, **inputs).logits[0]

    @contextlib.contextmanager
    def _our_attention(self) -> Iterator[None]:
        config = self.model.config.get_text_config()
        previous, config._attn_implementation_internal = config._attn_implementation_internal, "streambank"
        try:
            yield
        finally:
            config._attn_implementation_internal = previous

    def unembed(self, hidden: Tensor, choices: np.ndarray) -> Scores:
        """The model's own final norm, unembedding and soft-capping, on the last block's output."""
        step = max(1, HEAD_VALUES // self.model.config.get_text_config().vocab_size)
        parts = []
        for rows, wanted in zip(hidden.split(step), torch.as_tensor(choices).long().split(step)):
            zeros = np.zeros(len(rows), np.int64)
            with float32_head(self.model, wanted):
                parts.append(Scores.of(self.call(zeros, zeros, lambda *_, rows=rows, **__: rows[None]), wanted))
        return Scores.join(parts)


class PackedEngine:
    """Runs passes, and holds the keys, values and residuals of those that are kept."""

    def __init__(self, model: PackedModel, capacity: int = 0) -> None:
        self.model, self.capacity = model, capacity
        self.used = 0
        self.bank: dict[tuple[str, int], Tensor] = {}

    def activations(self, runs: Sequence[Run], layers: Sequence[int], rows: np.ndarray | None, keep: bool) -> Tensor:
        """(layer, row, hidden) for `rows` of the runs' own tokens, laid end to end; for all of them if None."""
        return _Pass(self, runs, max(layers), keep, ()).capture(layers, rows)

    def scores(self, runs: Sequence[Run], choices: np.ndarray, keep: bool, resid: Collection[int] = ()) -> Scores:
        """Read each run's last token. Kept runs can be bases, for edits after the layers `resid`."""
        order = np.argsort([run.after for run in runs], kind="stable")
        top = len(self.model.blocks) - 1
        step = _Pass(self, [runs[i] for i in order], top, keep, resid)
        return self.model.unembed(step.capture([top], step.offsets[1:] - 1)[0], choices[order]).take(np.argsort(order))

    def resid(self, run: Run, layer: int, at: np.ndarray) -> np.ndarray:
        return self.bank["resid", layer][run.slots[at]].float().cpu().numpy()

    def store(self, kind: str, layer: int, start: int, values: Tensor) -> Tensor:
        """Put values in the slots from `start` on, and give all slots up to them."""
        held, stop = self.bank.get((kind, layer)), start + len(values)
        if held is None or len(held) < stop:
            grown = values.new_empty((max(self.capacity, stop if held is None else 3 * stop // 2), *values.shape[1:]))
            if held is not None:
                grown[: len(held)] = held
            held = self.bank[kind, layer] = grown
        held[start:stop] = values
        return held[:stop]


def _subset(value: Any, total: int, rows: slice | Tensor) -> Any:
    """A block's argument, with whatever it holds per token cut down to `rows`."""
    if isinstance(value, Tensor) and total in value.shape[:3]:
        return value[(slice(None),) * value.shape.index(total) + (rows,)]
    if type(value) in (tuple, list):
        return type(value)(_subset(each, total, rows) for each in value)
    if type(value) is dict:
        return {key: _subset(each, total, rows) for key, each in value.items()}
    return value


class _Pass:
    """One trip through the blocks up to `top`, for runs in the order in which they join."""

    def __init__(self, engine: PackedEngine, runs: Sequence[Run], top: int, keep: bool, resid: Collection[int]) -> None:
        self.engine, self.runs, self.top, self.keep, self.resid = engine, runs, top, keep, resid
        self.offsets = np.cumsum([0, *(run.size for run in runs)])
        self.first, self.total = engine.used, int(self.offsets[-1])
        self.afters = np.array([run.after for run in runs])
        self.writes: dict[int, list[tuple[int, Write]]] = defaultdict(list)
        self.inherited = np.zeros(self.total, np.int64)  # the base's slot for each token of a run that joins late
        slots = np.arange(self.first, self.first + self.total)
        for run, start, stop in zip(runs, self.offsets.tolist(), self.offsets[1:].tolist()):
            run.slots = slots[start:stop]
            if run.base is not None:
                run.slots = np.concatenate([run.base.slots[: run.start], run.slots])
                if run.after >= EMBED:
                    self.inherited[start:stop] = run.base.slots[run.start :]
            for write in run.writes:
                self.writes[write.layer].append((start - run.start, write))
        self.plan = AttentionPlan(runs, self.offsets, self.first, None)

    def _joined(self, layer: int) -> int:
        """How many tokens pass through a block."""
        return int(self.offsets[np.searchsorted(self.afters, layer)])

    def capture(self, layers: Sequence[int], rows: np.ndarray | None) -> Tensor:
        model = self.engine.model
        self.layers, self.rows = list(layers), rows
        self.captured: Tensor | None = None
        tokens = np.concatenate([run.tokens[run.start :] for run in self.runs])

        def edit_embedding(_: Any, __: Any, output: Tensor) -> None:
            apply_writes(output[0], self.writes[TOKEN_EMBEDDING])

        token = _current.set(self)
        try:
            with model.model.get_input_embeddings().register_forward_hook(edit_embedding), contextlib.suppress(Stop):
                model.call(tokens, self.plan.position, self._block)
        finally:
            _current.reset(token)
        if self.keep:
            self.engine.used += self.total
        assert self.captured is not None
        return self.captured

    def _block(self, layer: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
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
        wanted = np.unique(self.rows[self.rows < self.active]) if self.rows is not None and layer == self.top else None
        if self.keep and self.active < self.total:  # runs that have not joined have their base's keys here
            for kind in "kv":
                inherited = self.engine.bank[kind, layer][self.inherited[self.active :]]
                self.engine.store(kind, layer, self.first + self.active, inherited)
        if wanted is not None and 2 * len(wanted) < self.active:
            self.keys_only = True
            with contextlib.suppress(Stop):
                run(slice(self.active), self.active)
            if len(wanted):
                self.keys_only, self.plan = False, AttentionPlan(self.runs, self.offsets, self.first, wanted)
                rows = torch.from_numpy(wanted)
                hidden[:, rows] = run(rows, len(rows)).to(hidden)
        elif self.active == self.total:
            hidden = run(slice(None), self.total)
        elif self.active:
            out = run(slice(self.active), self.active)
            hidden = hidden.to(out)
            hidden[:, : self.active] = out
        return self._leave(layer, hidden)

    def _leave(self, layer: int, hidden: Tensor) -> Tensor:
        """After a layer: let runs join, edit, keep and capture."""
        state, engine = hidden[0], self.engine
        start, stop = self._joined(layer), self._joined(layer + 1)
        if stop > start:
            state[start:stop] = engine.bank["resid", layer][self.inherited[start:stop]]
        if layer in self.writes:
            apply_writes(state, self.writes[layer])
        if layer in self.resid:
            engine.store("resid", layer, self.first, state)
        if layer in self.layers:
            values = state if self.rows is None else state[self.rows]
            if self.captured is None:
                self.captured = values.new_empty((len(self.layers), *values.shape))
            if values.itemsize > self.captured.itemsize:
                self.captured = self.captured.to(values.dtype)  # some models widen the stream after the embedding
            self.captured[self.layers.index(layer)] = values
        if layer == self.top:
            raise Stop
        return hidden

    def attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Rule, **options: Any) -> Any:
        self.attended += 1
        if options.get("position_bias") is not None:
            raise NotImplementedError("attention has a position bias")
        if self.keys is None:
            self.keys = self._with_bank("k", k), self._with_bank("v", v)
        if self.keys_only:
            raise Stop
        queries = q[0].transpose(0, 1)
        return self.plan.attend(module, queries, *self.keys, attention_mask, self.layer, self.active, options)[
            None
        ], None

    def _with_bank(self, kind: str, new: Tensor) -> Tensor:
        """(slot, head, dim): the kept slots, then this pass's."""
        new = new[0].transpose(0, 1)
        if self.keep:
            return self.engine.store(kind, self.layer, self.first, new)
        return torch.cat([self.engine.bank[kind, self.layer][: self.first], new]) if self.first else new
