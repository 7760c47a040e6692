"""Attention for runs packed into one sequence, each seeing its own tokens and those of its base.

The model's own mask rule decides what a token may see. Indices and masks go to the device once a pass; as runs join,
each layer only takes a larger corner of them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from streambank.errors import StreambankError
from streambank.workers.engine.bundles import Bundle, bundle_runs, group_bundles
from streambank.workers.engine.eager import STARVED, eager_attention
from streambank.workers.engine.runs import Edit, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.widening import is_emulated

FOLD_QUERIES = 256  # up to here, reading each key once is worth a mask that is repeated for the heads that share it
KEY_STEP = 16  # CPU kernels are up to half as fast on other numbers of keys, and CUDA's copy such a mask to align it
# Up to these numbers of keys, two matrix products beat a CPU's fused kernel, which has no fast bfloat16 path.
PRODUCT_KEYS = {torch.bfloat16: 1024, torch.float16: 48, torch.float32: 48}
_FILLER = np.iinfo(np.int32).max


@dataclass(eq=False)
class Rule:
    """A model's mask function, carried to its attention layers in place of a mask."""

    function: Callable[..., Tensor]
    causal_up_to: int = 0

    def allows(self, query: np.ndarray, key: np.ndarray, device: torch.device) -> Tensor:
        zero = torch.zeros((), dtype=torch.long, device=device)
        return self.function(zero, zero, upload(query, device), upload(key, device))

    def is_causal(self, length: int, device: torch.device) -> bool:
        if length > self.causal_up_to:
            first, last = self.allows(np.array([[0], [length - 1]]), np.arange(length), device).cpu().numpy()
            self.causal_up_to = length if last.all() and not first[1:].any() else self.causal_up_to
        return length <= self.causal_up_to


class _Form(NamedTuple):
    """What decides the shape of a layer's masks."""

    rule: Rule
    device: torch.device
    dtype: torch.dtype
    sharing: int  # query heads for each key head
    is_eager: bool  # the model's own attention function is needed, for soft-capping or sinks


class _Corner(NamedTuple):
    """The part of a group whose runs have joined the pass."""

    shape: tuple[int, int, int]  # bundles, queries, keys
    queries: Tensor
    keys: Tensor
    targets: Tensor


class AttentionPlan:
    """How the tokens `wanted` of a pass attend; all, if None. Runs come in the order in which they join the pass."""

    def __init__(
        self,
        runs: Sequence[Run],
        offsets: np.ndarray,
        first_slot: int,
        wanted: np.ndarray | None,
        cuts: Mapping[Run, Sequence[Edit]],
        heads: int,
        on_gpu: bool,
    ) -> None:
        total, self.first_slot, self.heads = int(offsets[-1]), first_slot, heads
        self.run_of = np.repeat(np.arange(len(runs)), np.diff(offsets))
        self.position = np.arange(total) - (offsets[:-1] - [run.start for run in runs])[self.run_of]
        self.row = np.arange(total) if wanted is None else np.full(total, _FILLER)
        if wanted is not None:
            self.row[wanted] = np.arange(len(wanted))
        self.cuts = {i: cuts[run] for i, run in enumerate(runs) if run in cuts}
        bundles, self.shared = bundle_runs(runs, offsets, self.row != _FILLER)
        self.groups = [_Group(self, group) for group in group_bundles(bundles, on_gpu)]

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rule: Rule,
        layer: int,
        active: int,
        options: Mapping[str, float | None],
    ) -> Tensor:
        """Queries (row, head, dim) over keys and values (slot, head, dim), for the pass's first `active` tokens."""
        (rows, heads, _), (_, key_heads, width), device, dtype = q.shape, v.shape, q.device, q.dtype
        is_eager = any(options.get(name) is not None for name in ("softcap", "s_aux"))
        form = _Form(rule, device, torch.float32 if is_emulated(dtype, device) else dtype, heads // key_heads, is_eager)
        out = q.new_empty((rows + 1, heads, width))  # fillers land in the extra row
        for group in self.groups:
            if (corner := group.corner(active, rows, device)) is None:
                continue
            mask, is_folded = group.mask(form, layer, corner)
            keys = corner.keys
            if mask is None and device.type != "cpu":  # flash attention takes no more keys than queries
                keys = keys[:, : corner.shape[1]]
            query, key, value = _gather(q, corner.queries), _gather(k, keys), _gather(v, keys)
            if form.dtype != dtype:
                query, key, value = query.float(), key.float(), value.float()
            key, value = key.transpose(1, 2), value.transpose(1, 2)
            if is_eager:
                found = eager_attention(module, query.transpose(1, 2), key, value, mask, **options)[0]
            else:
                found = (_folded if is_folded else _fused)(form, query, key, value, mask, options.get("scaling"))
            out.index_copy_(0, corner.targets, found.reshape(-1, heads, width).to(dtype))
        return out[:-1]


def padded_pattern(weights: Tensor, keys: int) -> Tensor:
    """(query, head, key) as (query, head times `keys`)."""
    return nn.functional.pad(weights, (0, keys - weights.shape[2])).flatten(1)


def _gather(values: Tensor, index: Tensor) -> Tensor:
    if index.is_cpu:  # the faster there, though it is three calls
        return values.index_select(0, index.flatten()).unflatten(0, index.shape)
    return values[index]


def _fused(form: _Form, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    # Of the fast GPU kernels only flash attention shares keys among heads, and it takes no mask and no float32.
    shares = form.device.type == "cpu" or (mask is None and form.dtype != torch.float32)
    if form.sharing > 1 and not shares:
        key, value = key.repeat_interleave(form.sharing, 1), value.repeat_interleave(form.sharing, 1)
    is_causal, grouped = mask is None, form.sharing > 1 and shares
    query = query.transpose(1, 2)
    out = scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2)


def _by_products(form: _Form, keys: int) -> bool:
    return form.device.type == "cpu" and keys <= PRODUCT_KEYS[form.dtype]


def _folded(form: _Form, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attend with the heads that share keys laid along the query axis, so that each key is read once."""
    query = query.unflatten(2, (-1, form.sharing)).transpose(1, 2).flatten(2, 3)
    if mask is not None and _by_products(form, key.shape[2]):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        out = torch.add(mask, query @ key.transpose(2, 3), alpha=scale).softmax(-1) @ value
    else:
        out = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return out.unflatten(2, (-1, form.sharing)).transpose(1, 2)


def _pad(rows: Sequence[np.ndarray], fill: int, step: int = 1) -> np.ndarray:
    out = np.full((len(rows), -(-max(map(len, rows)) // step) * step), fill, np.int64)
    for target, row in zip(out, rows):
        target[: len(row)] = row
    return out


def _extent(live: np.ndarray, step: int = 1) -> int:
    return (int(np.flatnonzero(live.any(0))[-1]) // step + 1) * step


class _Knockouts(NamedTuple):
    """One knockout of each run of a group, at most."""

    edges: np.ndarray  # (bundle, query, key): those that it removes
    holds: np.ndarray  # (layer, bundle, head or 1, query): where


def _folded_holds(holds: np.ndarray, repeats: int) -> np.ndarray:
    """With each `repeats` heads laid along the query axis, as `_folded` has them."""
    layers, bundles, heads, queries = holds.shape
    if heads == 1:
        return holds.repeat(repeats, 3)
    return (
        holds.reshape(layers, bundles, -1, repeats, queries)
        .swapaxes(3, 4)
        .reshape(*holds.shape[:2], -1, queries * repeats)
    )


class _Group:
    """Bundles of about one size, padded into a batch, in the order in which they join."""

    def __init__(self, plan: AttentionPlan, bundles: Sequence[Bundle]) -> None:
        # A bundle that spans several prompts lists its runs prompt by prompt, so its first query may not join first.
        bundles = sorted(bundles, key=lambda bundle: bundle.queries[bundle.queries >= 0].min())
        self.is_square, self.first_slot = all(bundle.is_square for bundle in bundles), plan.first_slot
        self.tokens = _pad([bundle.queries for bundle in bundles], -1)
        self.slots = _pad([bundle.slots for bundle in bundles], -1, KEY_STEP)
        self.key_position = _pad([bundle.positions for bundle in bundles], 0, KEY_STEP)
        self.owner = _pad([bundle.owners for bundle in bundles], -1, KEY_STEP)
        self.is_real = self.tokens >= 0
        self.run = np.where(self.is_real, plan.run_of[self.tokens], self.owner[:, :1])
        self.position = np.where(self.is_real, plan.position[self.tokens], 0)
        self.row = np.where(self.is_real, plan.row[self.tokens], _FILLER)
        self.shared = plan.shared[self.run]
        self.knockouts = self._knockouts(plan.cuts, plan.heads) if plan.cuts else []
        # Only a token that is cut off from itself can be left with nothing to attend to.
        own_key = self.position[..., None] == self.key_position[:, None] if self.knockouts else False
        self.may_starve = any((each.edges & own_key).any() for each in self.knockouts)
        self._indices: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._corners: dict[torch.device, tuple[int, _Corner | None]] = {}
        self._masks: dict[_Form, Tensor | None] = {}
        self._cuts: dict[tuple[torch.device, int], list[tuple[Tensor, Tensor]]] = {}

    def corner(self, active: int, rows: int, device: torch.device) -> _Corner | None:
        """Queries and keys that have not joined are pointed at ones that have; they are masked, or thrown away."""
        if device not in self._indices:
            self._indices[device] = upload(self.row, device), upload(self.slots.clip(min=0), device)
        if device not in self._corners or self._corners[device][0] != active:
            live, corner = self.is_real & (self.tokens < active), None
            if count := int(live.any(1).sum()):
                n_slots = self.first_slot + active
                present = (self.slots[:count] >= 0) & (self.slots[:count] < n_slots)
                n_queries, n_keys = _extent(live), _extent(present, KEY_STEP)
                all_rows, all_slots = self._indices[device]
                targets, keys = all_rows[:count, :n_queries].clamp(max=rows), all_slots[:count, :n_keys]
                shape = count, n_queries, n_keys
                corner = _Corner(shape, targets.clamp(max=rows - 1), keys.clamp(max=n_slots - 1), targets.flatten())
            self._corners[device] = active, corner
        return self._corners[device][1]

    def mask(self, form: _Form, layer: int, corner: _Corner) -> tuple[Tensor | None, bool]:
        """What to add to the corner's scores, or None for a causal kernel; and whether its heads are folded."""
        is_folded = not form.is_eager and self.tokens.shape[1] <= FOLD_QUERIES
        repeats = form.sharing if is_folded else 1
        if form not in self._masks:
            is_needed = form.is_eager or self.knockouts or (is_folded and _by_products(form, self.slots.shape[1]))
            is_causal = not is_needed and self.is_square and form.rule.is_causal(self.tokens.shape[1], form.device)
            self._masks[form] = None if is_causal else self._whole_mask(form, repeats)
        if (mask := self._masks[form]) is None:
            return None, False
        bundles, queries, keys = corner.shape
        mask, least = mask[:bundles, :, : queries * repeats, :keys], torch.finfo(form.dtype).min
        for knockouts, (edges, holds) in zip(self.knockouts, self._cuts_on(form.device, repeats)):
            if layer < len(knockouts.holds) and knockouts.holds[layer].any():
                cut = edges[:bundles, :, : queries * repeats, :keys] & holds[layer, :bundles, :, : queries * repeats]
                mask = torch.where(cut, least, mask)
                if self.may_starve and bool((cut.any(-1) & (mask == least).all(-1)).any()):
                    raise StreambankError(STARVED)
        return mask, is_folded

    def _whole_mask(self, form: _Form, repeats: int) -> Tensor:
        """(bundle, 1, query times `repeats`, key)."""
        device = form.device
        run, shared = (upload(each.repeat(repeats, 1)[..., None], device) for each in (self.run, self.shared))
        is_shared = torch.arange(self.slots.shape[1], device=device) < shared
        visible = is_shared | (upload(self.owner[:, None], device) == run)
        visible &= form.rule.allows(self.position.repeat(repeats, 1)[..., None], self.key_position[:, None], device)
        least = torch.finfo(form.dtype).min
        return torch.full(visible.shape, least, dtype=form.dtype, device=device).masked_fill_(visible, 0)[:, None]

    def _cuts_on(self, device: torch.device, repeats: int) -> list[tuple[Tensor, Tensor]]:
        if (device, repeats) not in self._cuts:
            self._cuts[device, repeats] = [
                (
                    upload(each.edges[:, None], device).repeat_interleave(repeats, 2),
                    upload(_folded_holds(each.holds, repeats)[..., None], device),
                )
                for each in self.knockouts
            ]
        return self._cuts[device, repeats]

    def _knockouts(self, cuts: Mapping[int, Sequence[Edit]], heads: int) -> list[_Knockouts]:
        found: list[_Knockouts] = []
        depth = 1 + max(edit.site.layer for edits in cuts.values() for edit in edits)
        heads = heads if any(edit.columns is not None for edits in cuts.values() for edit in edits) else 1
        bundles, queries = self.tokens.shape
        for bundle, runs in enumerate(self.run):
            for run in np.unique(runs).tolist():
                by_op = defaultdict(list)  # a knockout is an edit for each of its layers, and they share one op
                for edit in cuts.get(run, ()):
                    by_op[id(edit.op)].append(edit)
                own = np.flatnonzero((runs == run) & self.is_real[bundle])
                for i, edits in enumerate(by_op.values()):
                    if i == len(found):
                        edges = np.zeros((*self.tokens.shape, self.slots.shape[1]), bool)
                        found.append(_Knockouts(edges, np.zeros((depth, bundles, heads, queries), bool)))
                    found[i].edges[bundle, own] = edits[0].blocks(self.position[bundle, own], self.key_position[bundle])
                    for edit in edits:
                        cut_heads = slice(None) if edit.columns is None else edit.columns[:, None]
                        found[i].holds[edit.site.layer, bundle][cut_heads, own] = True
        return found
