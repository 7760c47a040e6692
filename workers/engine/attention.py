"""Attention for runs packed into one sequence, each seeing its own tokens and those of its base.

Only attention is padded. Runs that share most of their keys form a bundle, which gathers those keys once; bundles of
about one size form a group, which is one batched call. The model's own mask rule decides what a token may see.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from streambank.errors import StreambankError
from streambank.workers.engine.runs import Run, common_prefix

FOLD_QUERIES = 256
KEY_STEP = 16  # attention kernels are up to half as fast on other numbers of keys


@dataclass(eq=False)
class Rule:
    """A model's mask function, carried to its attention layers in place of a mask."""

    function: Callable[..., Tensor]

    def allows(self, query: np.ndarray, key: np.ndarray, device: torch.device) -> Tensor:
        zero = torch.zeros((), dtype=torch.long, device=device)
        return self.function(zero, zero, torch.as_tensor(query, device=device), torch.as_tensor(key, device=device))

    def is_causal(self, length: int, device: torch.device) -> bool:
        seen = self.allows(np.array([[0], [length - 1]]), np.arange(length), device)
        return bool(seen[1].all()) and not bool(seen[0, 1:].any())


class _Bundle(NamedTuple):
    queries: np.ndarray  # tokens of the pass; -1 is a filler
    slots: np.ndarray
    positions: np.ndarray
    owners: np.ndarray
    square: bool  # queries and keys line up, so a causal kernel needs no mask


class _Call(NamedTuple):
    queries: Tensor
    keys: Tensor
    targets: Tensor
    mask: Tensor | None
    folded: bool


def _pad(rows: Sequence[np.ndarray], fill: int, step: int = 1) -> np.ndarray:
    out = np.full((len(rows), -(-max(map(len, rows)) // step) * step), fill, np.int64)
    for target, row in zip(out, rows):
        target[: len(row)] = row
    return out


def _extent(live: Any, step: int = 1) -> int:
    return (int(np.flatnonzero(live)[-1]) // step + 1) * step


class AttentionPlan:
    """How the tokens `wanted` of a pass attend. Runs come in the order in which they join the pass."""

    def __init__(self, runs: Sequence[Run], offsets: np.ndarray, first_slot: int, wanted: np.ndarray | None) -> None:
        self.runs, self.first_slot = runs, first_slot
        total = int(offsets[-1])
        self.run_of = np.repeat(np.arange(len(runs)), np.diff(offsets))
        self.position = np.arange(total) - (offsets[:-1] - [run.start for run in runs])[self.run_of]
        self.row = np.arange(total) if wanted is None else np.full(total, -1)
        if wanted is not None:
            self.row[wanted] = np.arange(len(wanted))
        self.shared = np.zeros(len(runs), np.int64)  # how many of its bundle's leading keys a run sees
        sized = defaultdict(list)
        for members in self._members():
            bundle = self._bundle(members, offsets)
            if len(bundle.queries):
                size = [int(math.log(len(each) + 4, 1.25)) for each in (bundle.queries, bundle.slots)]
                sized[bundle.square, *size].append(bundle)
        self.groups = [_Group(self, bundles) for bundles in sized.values()]
        self.cuts = [(i, run.cut) for i, run in enumerate(runs) if run.cut is not None]
        self._calls: dict[tuple[Rule, torch.device], tuple[Any, list[_Call]]] = {}

    def _members(self) -> list[list[int]]:
        bundles: list[list[int]] = []
        extra = 0
        for i in sorted(range(len(self.runs)), key=lambda i: self.runs[i].family):
            run = self.runs[i]
            if bundles and run.start:
                lead = self.runs[bundles[-1][0]]
                sibling = lead.base is run.base
                shared = min(lead.start, run.start) if sibling else common_prefix([lead.slots, run.slots])
                own = len(run.slots) - shared
                if own <= shared and extra + own <= max(64, shared // 2):
                    bundles[-1].append(i)
                    self.shared[i], extra = shared, extra + own
                    continue
            bundles.append([i])
            extra = run.size
        return bundles

    def _bundle(self, members: list[int], offsets: np.ndarray) -> _Bundle:
        lead = self.runs[members[0]]
        queries = np.concatenate([np.arange(offsets[i], offsets[i + 1]) for i in members])
        queries = queries[self.row[queries] >= 0]
        slots = [self.runs[i].slots[self.shared[i] :] for i in members]
        positions = np.concatenate([np.arange(self.shared[i], len(self.runs[i].slots)) for i in members])
        square = len(members) == 1 and len(queries) == lead.size >= 7 * lead.start and lead.cut is None
        if square:
            queries = np.concatenate([np.full(lead.start, -1), queries])
        return _Bundle(queries, np.concatenate(slots), positions, np.repeat(members, list(map(len, slots))), square)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, rule: Rule, layer: int, active: int, options: dict[str, Any]
    ) -> Tensor:
        """Queries (row, head, dim) over keys and values (slot, head, dim), for the pass's first `active` tokens."""
        eager = any(options.get(name) is not None for name in ("softcap", "s_aux"))
        cutting = [i for i, cut in self.cuts if layer in cut.layers]
        state, calls = self._calls.get((rule, q.device), (None, []))
        if state != (active, cutting, eager):
            fold = 0 if eager else q.shape[1] // k.shape[1]
            calls = [call for group in self.groups if (call := group.call(rule, active, cutting, fold, q))]
            self._calls[rule, q.device] = (active, cutting, eager), calls
        out = q.new_empty((len(q) + 1, q.shape[1], v.shape[2]))  # fillers land in the extra row
        for call in calls:
            query = q.index_select(0, call.queries.flatten()).unflatten(0, call.queries.shape)
            key, value = (
                each.index_select(0, call.keys.flatten()).unflatten(0, call.keys.shape).transpose(1, 2)
                for each in (k, v)
            )
            if eager:
                attention = sys.modules[type(module).__module__].eager_attention_forward
                found = attention(module, query.transpose(1, 2), key, value, call.mask, **options)[0]
            else:
                found = (_folded if call.folded else _fused)(query, key, value, call.mask, options.get("scaling"))
            out.index_copy_(0, call.targets, found.flatten(0, 1))
        return out[:-1]


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    if mask is not None and query.device.type != "cpu":  # the GPU kernels that take a mask can't share keys among heads
        key, value = (each.repeat_interleave(query.shape[2] // key.shape[1], 1) for each in (key, value))
    options: dict[str, Any] = {"is_causal": mask is None, "scale": scale, "enable_gqa": query.shape[2] > key.shape[1]}
    return scaled_dot_product_attention(query.transpose(1, 2), key, value, mask, **options).transpose(1, 2)


def _by_products(query: Tensor, keys: int) -> bool:
    """Whether two matrix products beat the fused kernel, which on a CPU has no fast bfloat16 path."""
    return query.device.type == "cpu" and keys <= (1024 if query.dtype == torch.bfloat16 else 48)


def _folded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attend with the heads that share keys laid along the query axis, so that each key is read once."""
    length = query.shape[1]
    query = query.unflatten(2, (key.shape[1], -1)).transpose(1, 2).flatten(2, 3)
    if mask is not None and _by_products(query, key.shape[2]):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        out = torch.add(mask, query @ key.transpose(2, 3), alpha=scale).softmax(-1) @ value
    else:
        out = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return out.unflatten(2, (length, -1)).transpose(1, 2).flatten(2, 3)


class _Group:
    """Bundles of about one size, padded into a batch."""

    def __init__(self, plan: AttentionPlan, bundles: Sequence[_Bundle]) -> None:
        self.square = bundles[0].square
        self.tokens = _pad([bundle.queries for bundle in bundles], -1)
        self.slots = _pad([bundle.slots for bundle in bundles], -1, KEY_STEP)
        self.key_position = _pad([bundle.positions for bundle in bundles], 0, KEY_STEP)
        self.owner = _pad([bundle.owners for bundle in bundles], -1, KEY_STEP)
        real = self.tokens >= 0
        self.run = np.where(real, plan.run_of[self.tokens], self.owner[:, :1])
        self.position = np.where(real, plan.position[self.tokens], 0)
        self.row = np.where(real, plan.row[self.tokens], -1)
        self.shared, self.runs, self.first_slot = plan.shared[self.run], plan.runs, plan.first_slot
        self._allowed: dict[tuple[Rule, torch.device, bool], Tensor | None] = {}
        self._blocked: np.ndarray | None = None

    def call(self, rule: Rule, active: int, cutting: list[int], fold: int, q: Tensor) -> _Call | None:
        """This group's indices and mask, cut down to the runs that have joined. `fold` is 0 for eager attention."""
        live = (self.tokens >= 0) & (self.tokens < active)
        rows = np.flatnonzero(live.any(1))
        if not len(rows):
            return None
        slots = self.slots[rows]
        present = (slots >= 0) & (slots < self.first_slot + active)
        n_queries, n_keys = _extent(live[rows].any(0)), _extent(present.any(0), KEY_STEP)
        live, row = live[rows, :n_queries], self.row[rows, :n_queries]
        mask = self._mask(
            rule, q.device, not fold or (self.tokens.shape[1] <= FOLD_QUERIES and _by_products(q, self.slots.shape[1]))
        )
        folded = mask is not None and bool(fold) and n_queries <= FOLD_QUERIES
        if mask is not None:
            mask = mask[rows, :n_queries, :n_keys]
            if cutting:
                cut = self._cut()[rows, :n_queries, :n_keys] & np.isin(self.run[rows, :n_queries], cutting)[..., None]
                mask = mask & ~torch.as_tensor(cut, device=q.device)
                if not mask.any(-1).cpu().numpy()[live].all():
                    raise StreambankError("This knockout leaves a token with nothing to attend to. Narrow `key`.")
            mask = torch.where(mask, q.new_zeros(()), q.new_full((), torch.finfo(q.dtype).min))[:, None]
            mask = mask.repeat_interleave(fold, 2) if folded else mask
        indices = np.where(live, row, 0), np.where(present, slots, 0)[:, :n_keys], np.where(live, row, len(q)).ravel()
        queries, keys, targets = (torch.as_tensor(each, device=q.device) for each in indices)
        return _Call(queries, keys, targets, mask, folded)

    def _mask(self, rule: Rule, device: torch.device, needed: bool) -> Tensor | None:
        if (rule, device, needed) not in self._allowed:
            mask = None
            if needed or not self.square or not rule.is_causal(self.tokens.shape[1], device):
                own = self.owner[:, None] == self.run[..., None]
                visible = own | (np.arange(self.slots.shape[1]) < self.shared[..., None])
                allowed = rule.allows(self.position[..., None], self.key_position[:, None], device)
                mask = allowed & torch.as_tensor(visible, device=device)
            self._allowed[rule, device, needed] = mask
        return self._allowed[rule, device, needed]

    def _cut(self) -> np.ndarray:
        if self._blocked is None:
            self._blocked = np.zeros((*self.tokens.shape, self.slots.shape[1]), bool)
            for b, runs in enumerate(self.run):
                for i in np.unique(runs):
                    if (cut := self.runs[i].cut) is not None:
                        mine, keys = runs == i, self.key_position[b].clip(max=len(cut.blocked) - 1)
                        self._blocked[b, mine] = cut.blocked[self.position[b, mine]][:, keys]
        return self._blocked
