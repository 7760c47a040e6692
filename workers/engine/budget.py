"""How much a worker takes on at once, from the memory that each of its devices has free."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from streambank.workers.engine.attention import FOLD_QUERIES
from streambank.workers.engine.bundles import PADDING_PAIRS, SIZE_STEP
from streambank.workers.engine.caches import CacheBytes
from streambank.workers.engine.runs import Cut, Run, within
from streambank.workers.model.devices import free_bytes
from streambank.workers.model.sites import Site
from streambank.workers.model.sublayers import site_width

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CPU_TOKENS, GPU_TOKENS = 1024, 8192  # in a pass: the fewest at which the matrix products reach their full rate
GPU_SHARE = 1 / 3  # of free memory, for what lasts beyond one layer; the rest is for a layer's own temporaries
CPU_SHARE, CPU_BYTES = 1 / 8, 5 << 27  # other workers share a machine's memory, and a larger bank is no faster
MASK_SHARE = 1 / 5  # of that budget, for a pass's attention masks; the rest is for the bank
CACHE_SHARE = 2 / 5  # half of the bank's, for the model's own cache, where that is used
CPU_LOGITS = 1 << 22  # unembedded at once: larger tensors are mapped anew each time, and their pages faulted in
CPU_LOGIT_ROWS = 64  # or these many rows, since with fewer the product waits for the weights
GRAPH_WIDTHS, GRAPH_PATTERNS = 30, 4  # of the stream and of attention, that a block keeps for a backward pass
LOGIT_BYTES = 12  # for one logit while it is read: its own dtype, float32, and a temporary


class Budget:
    """Every limit is halved when memory runs out, until the job ends."""

    def __init__(self, model: "PreTrainedModel", blocks: nn.ModuleList, key_bytes: Counter[torch.device]) -> None:
        config, self.cache_bytes = model.config.get_text_config(), CacheBytes()
        self.devices = [next(block.parameters()).device for block in blocks]
        self.on_gpu, self.key_bytes, self.scale = self.devices[0].type != "cpu", key_bytes, 1.0
        self.bytes = {device: _share(device) for device in {*self.devices, *key_bytes}}
        self.vocab, self.itemsize = config.vocab_size, model.dtype.itemsize
        self.width = cache(partial(site_width, model, blocks))
        self.heads = heads = getattr(config, "num_attention_heads", 1)
        self.sharing = heads // (getattr(config, "num_key_value_heads", None) or heads)

    @property
    def tokens(self) -> int:
        """In one pass of new prompts."""
        return int((GPU_TOKENS if self.on_gpu else CPU_TOKENS) * self.scale)

    def bank_tokens(self, sites: Collection[Site] = ()) -> int:
        """How many tokens' keys and values, and their values at `sites`, fit on the fullest device."""
        per_token = self.key_bytes.copy()
        for site in sites:
            per_token[self.devices[site.layer]] += self.width(site) * self.itemsize
        room = min(size / max(per_token[device], 1) for device, size in self.bytes.items())
        return int(room * (1 - MASK_SHARE - CACHE_SHARE * any(self.cache_bytes)) * self.scale)

    def cache_share(self, length: int) -> float:
        """How much a run this long takes of the room for the model's own cache."""
        size = self.cache_bytes.state + length * self.cache_bytes.token
        return size / (CACHE_SHARE * min(self.bytes.values()) * self.scale)

    def generations(self, runs: Sequence[Run], steps: int) -> Iterator[slice]:
        """Consecutive runs whose caches fit together, with their twins', after these many more tokens."""
        return within([self.cache_share(len(run.tokens) + steps) * (2 if run.unedited else 1) for run in runs], 1)

    def gradient_tokens(self, length: int) -> int:
        """In one differentiated pass of prompts this long, whose graph holds all layers' temporaries."""
        per_layer = GRAPH_WIDTHS * self.width(Site(0)) * self.itemsize + GRAPH_PATTERNS * self.heads * length * 4
        layers = Counter(self.devices)
        room = min(2 * self.bytes[device] / (count * per_layer) for device, count in layers.items())
        return min(self.tokens, int(room * self.scale))

    def slots_of_logits(self, sites: Collection[Site]) -> int:
        """How many tokens of the bank it costs to keep one row of float32 logits."""
        return 1 + int(4 * self.vocab * self.bank_tokens(sites) / (min(self.bytes.values()) * self.scale))

    @property
    def logit_rows(self) -> int:
        """Unembedded at once. No block runs meanwhile, so they have the memory of a layer's temporaries."""
        on_cpu = max(CPU_LOGITS, CPU_LOGIT_ROWS * self.vocab)
        values = min(self.bytes.values()) / LOGIT_BYTES if self.on_gpu else on_cpu
        return max(1, int(values * self.scale / self.vocab))

    def passes(self, runs: Sequence[Run]) -> Iterator[slice]:
        """Consecutive runs whose tokens and masks both fit. Runs join late, so a pass takes twice the tokens."""
        tokens, mask_bytes = 2 * max(self.tokens, 1), MASK_SHARE * min(self.bytes.values()) * self.scale
        start, share, present = 0, 0.0, set[Run]()
        for i, run in enumerate(runs):
            masks = self._mask_bytes(run) / mask_bytes
            is_spared = run.like is not None and run.like.run in present
            share += max((run.least_size if is_spared else run.size) / tokens, masks)
            if present and share > 1:
                yield slice(start, i)
                start, share, present = i, max(run.size / tokens, masks), set()
            present.add(run)
        if present:
            yield slice(start, len(runs))

    def _mask_bytes(self, run: Run) -> float:
        keys = SIZE_STEP**2 * len(run.tokens) + PADDING_PAIRS * self.on_gpu
        repeats = self.sharing if run.size <= FOLD_QUERIES else 1
        if any(isinstance(edit.op, Cut) and edit.columns is not None for edit in run.edits):
            repeats = self.heads
        # A mask for each of two rules, a knockout's copy of one, and its edges.
        return run.size * keys * repeats * (3 * self.itemsize + 1)


def _share(device: torch.device) -> float:
    if device.type == "cuda":
        return GPU_SHARE * free_bytes(device)
    return min(CPU_SHARE * free_bytes(device), CPU_BYTES)
