"""A model's own cache: holding it, and finding out how far it can be trusted."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAMES = ("cache", "past_key_values", "cache_params")  # the last two in code that ships with a model
_STATES, _KEYS = ("conv_states", "recurrent_states"), ("keys", "values")
# Layers that hold nothing but those. Others pool tokens by their column, which padding moves, and may do so only at
# lengths that no check reaches.
_SIMPLE_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class CacheBytes(NamedTuple):
    """What one run takes of the model's own cache."""

    state: int = 0  # whatever its length
    token: int = 0


@dataclass(eq=False)
class Past:
    """What the cache holds of some rows. They are padded on the left, so that all end in one column."""

    columns: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # under the name by which the model takes it back
    is_masked: bool = True  # the model is told of the padding, and of each token's position

    def advance(self, columns: int, output: dict[str, Any]) -> None:
        """Take the cache from a model's output for these many more columns."""
        self.columns += columns
        self.cache = {name: held for name, held in output.items() if name in _NAMES}
        # Without keys nothing looks back at the padding, and Mamba takes no mask that is longer than its input.
        self.is_masked = self.is_masked and bool(self.tensors(*_KEYS))

    def tensors(self, *names: str) -> list[Tensor]:
        """These attributes of its layers, each of which is a tensor, a dict of them, or absent."""
        held = [getattr(layer, name, None) for cache in self.cache.values() for layer in cache.layers for name in names]
        found = [each for own in held for each in (own.values() if isinstance(own, dict) else [own])]
        return [each for each in found if each is not None]

    def taken(self) -> "Past":
        """The model writes to its cache, so whoever goes on from it leaves this one empty."""
        own, self.cache = replace(self), {}
        return own

    def copied(self) -> "Past":
        return copy.deepcopy(self)

    def select(self, rows: Sequence[int]) -> None:
        for cache in self.cache.values():
            cache.reorder_cache(torch.tensor(rows))


def examine_cache(model: "PreTrainedModel") -> tuple[CacheBytes, list[float]]:
    """Its size, and which numbers of tokens may follow it in one call, the most first. Raises if it is of no use.

    A recurrent state that is lost, or that padding has reached, may change the logits by less than half precision
    rounds them. So those faults are looked for here, in ways that rounding can't hide.
    """
    ids, past = torch.zeros((2, 2), dtype=torch.long, device=model.get_input_embeddings().weight.device), Past()
    mask = torch.tensor([[0, 0], [1, 1]], device=ids.device)  # the first row is all padding
    past.advance(2, model(input_ids=ids, attention_mask=mask, use_cache=True))
    (cache,) = past.cache.values()
    kinds = {type(layer).__name__ for layer in cache.layers}
    if type(cache).__name__ != "DynamicCache" or not kinds <= _SIMPLE_LAYERS:
        raise NotImplementedError(f"it is a {type(cache).__name__} of {sorted(kinds)}")
    if any(state[0].any() for state in past.tensors(*_STATES)):
        raise NotImplementedError("padding changes its state")
    state, keys = (sum(each[0].nbytes for each in past.tensors(*names)) for names in (_STATES, _KEYS))
    counts: list[float] = []
    if _reads_states(model, past, ids[:, :1]):
        counts = [math.inf, 1] if _reads_states(model, past, ids) else [1]
    return CacheBytes(state, keys // past.columns), counts


def _reads_states(model: "PreTrainedModel", past: Past, ids: Tensor) -> bool:
    """Whether NaN in each kind of state reaches the logits of these tokens. Jamba starts afresh if it gets several."""
    for name in filter(past.tensors, _STATES):
        spoiled = past.copied()
        for state in spoiled.tensors(name):
            state.fill_(math.nan)
        if not model(input_ids=ids, use_cache=True, **spoiled.cache).logits[:, 0].isnan().all():
            return False
    return True
