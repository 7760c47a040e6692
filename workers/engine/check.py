"""The checks of the faster engines against plain full passes, made once for each loaded model."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from streambank.workers.engine.batched import BatchedEngine, BatchedModel, Shortcuts
from streambank.workers.engine.budget import GPU_TOKENS
from streambank.workers.engine.caches import CacheBytes, examine_cache
from streambank.workers.engine.packed import PackedEngine, PackedModel
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import Borrowed, Capture, Edit, Op, Run
from streambank.workers.model.devices import is_out_of_memory, upload
from streambank.workers.model.modules import (
    BlockOutput,
    Change,
    hidden_of,
    limits_experts,
    mixes_tokens_outside_attention,
    with_hidden,
)
from streambank.workers.model.sites import Site
from streambank.workers.model.widening import widening

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("streambank")
CLOSE = 1e-4  # of the logits' spread: a gap this small needs no explaining
NOISE_TIMES = 4  # a larger one may be this many times what rounding does; sound models reach about 2
LOGITS = 256  # compared in each run
Attempt = Callable[[PackedEngine | PlainEngine], np.ndarray]  # gives some runs' logits


class Batching(NamedTuple):
    model: BatchedModel
    shortcuts: Shortcuts
    cache_bytes: CacheBytes


class _Ample:
    """Limits under which a check's runs all share a call."""

    tokens = GPU_TOKENS

    def cache_share(self, length: int) -> float:
        return 0


class _Reference:
    """What full passes, one run at a time, give for an attempt."""

    def __init__(self, model: "PreTrainedModel", blocks: nn.ModuleList, attempt: Attempt) -> None:
        self.model, self.blocks, self.attempt = model, blocks, attempt
        self.forms: list[BlockOutput] = [torch.empty(0)] * len(blocks)  # each block's output, emptied
        with contextlib.ExitStack() as hooks:
            for layer, block in enumerate(blocks):
                hooks.enter_context(block.register_forward_hook(lambda _, __, out, i=layer: self._note_form(i, out)))
            self.expected = attempt(PlainEngine(model, blocks))

    def _note_form(self, layer: int, output: BlockOutput) -> None:
        if not isinstance(output, Tensor):
            self.forms[layer] = type(output)([None] * len(output))  # type: ignore[list-item]

    @cached_property
    def noise(self) -> float:
        with _rerounded(self.blocks):
            return _size(self.attempt(PlainEngine(self.model, self.blocks)) - self.expected)

    def require_match(self, engine: PackedEngine | PlainEngine) -> None:
        gap = _size(self.attempt(engine) - self.expected)
        if not gap <= CLOSE * self.expected.std(1).mean():  # so that NaN fails
            log.debug("The %s engine differs by %.2g, and rounding alone by %.2g.", engine.name, gap, self.noise)
            if not gap <= NOISE_TIMES * self.noise:
                raise NotImplementedError(f"its logits differ by {gap:.2g}, and rounding explains {self.noise:.2g}")


@contextlib.contextmanager
def _on_failure(level: int, message: str) -> Iterator[None]:
    """Log an error, and go on. Running out of memory says nothing against what was tried, so that is raised."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.log(level, "%s (%s).", message, error)


def check_fast_path(
    model: "PreTrainedModel", blocks: nn.ModuleList, name: str
) -> tuple[PackedModel | None, Counter[torch.device]]:
    """The packed model, if it matches the plain one to within the model's own noise; and its key bytes per token."""
    reference = None if (obstacle := _obstacle(model, blocks)) else _Reference(model, blocks, _Runs(model).packed)
    with _on_failure(logging.WARNING, f"{name} gets plain full passes, which are slower: the fast path failed"):
        if reference is None:
            raise NotImplementedError(obstacle)
        engine = PackedEngine(PackedModel(model, blocks, reference.forms[0]))
        reference.require_match(engine)
        return engine.model, engine.bank.key_bytes()
    return None, Counter()


def _obstacle(model: "PreTrainedModel", blocks: nn.ModuleList) -> str | None:
    """Why a model can't be packed, where that is known without trying."""
    if mixes_tokens_outside_attention(blocks):
        return "its blocks mix tokens outside attention"
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        return "its blocks share keys"
    return "its experts have a capacity" if limits_experts(blocks) else None


def check_batching(
    model: "PreTrainedModel", blocks: nn.ModuleList, kernels: Sequence[Change], with_cache: bool
) -> Batching | None:
    """The most shortcuts with which plain passes match those of one run at a time; None if even a batch does not."""
    if limits_experts(blocks):  # a short check may never fill one
        return None
    runs = _Runs(model)
    reference = _Reference(model, blocks, runs.batched)
    batched = BatchedModel(model, blocks, reference.forms, kernels)
    entries, cache_bytes, candidates = runs.entries(batched), CacheBytes(), []
    if with_cache:
        with _on_failure(logging.DEBUG, "The model's cache is not used"), widening(model.dtype, model.device):
            cache_bytes, counts = examine_cache(model)
            candidates = [Shortcuts(entries, True, count) for count in counts]
    for shortcuts in [*candidates, Shortcuts(entries, True), Shortcuts(entries)]:
        with _on_failure(
            logging.DEBUG, f"Batches fail with pads={shortcuts.pads}, {shortcuts.after_cache} after a cache"
        ):
            reference.require_match(BatchedEngine(batched, shortcuts, _Ample(), eagerly=True))
            return Batching(batched, shortcuts, cache_bytes if shortcuts.after_cache else CacheBytes())
    log.warning("Batches change this model's results, so it gets plain full passes, one prompt at a time.")
    return None


class _Runs:
    """The runs that the checks make."""

    def __init__(self, model: "PreTrainedModel") -> None:
        config, random = model.config.get_text_config(), np.random.default_rng(0)
        self.depth, vocab = config.num_hidden_layers, config.vocab_size
        self.prompts = [random.integers(vocab // 8, vocab // 4, size) for size in (9, 6)]
        self.targets, self.middle = random.permutation(vocab)[None, :LOGITS], Site((self.depth - 1) // 2)

    def packed(self, engine: PackedEngine | PlainEngine) -> np.ndarray:
        """Two prompts of different lengths; then an edit of one, and one more token after the other."""
        a, b = (Run(prompt, family=len(prompt)) for prompt in self.prompts)
        first = self._last(engine, [a, b], True, [self.middle])
        later = self._last(engine, [a.edited([self._swap(4, b)]), b.continued([int(a.tokens[0])])])
        return self._logits(engine, [first, later])

    def batched(self, engine: PackedEngine | PlainEngine) -> np.ndarray:
        """A prompt beside one that is mostly padding; edits of their last tokens; and two steps of generation."""
        a, b = Run(self.prompts[0]), Run(self.prompts[1][:4])
        outputs = [self._last(engine, [a, b], True, [self.middle])]
        cells = [run.edited([self._swap(len(run.tokens) - size, a)]) for run in (b, a) for size in (1, 2)]
        outputs.append(self._last(engine, cells))
        runs = [a, b]
        for token in self.prompts[1][4:].tolist():
            runs = [run.continued([token]) for run in reversed(runs)]  # so that they change rows
            outputs.append(self._last(engine, runs, True))
        return self._logits(engine, outputs)

    def entries(self, model: BatchedModel) -> frozenset[Site]:
        """The sites after which the blocks need nothing of the earlier ones but the stream. Each is tried."""
        sites, found = [Site(layer) for layer in range(self.depth)], set()
        engine, run = BatchedEngine(model, Shortcuts(frozenset(sites)), _Ample()), Run(self.prompts[1])
        with _on_failure(logging.DEBUG, "No block can be skipped"):
            expected = self._last(engine, [run], True, sites).float()
            # Whatever a skipped block may have left behind must be another prompt's; hence also the order below.
            self._last(engine, [Run(self.prompts[0][: len(run.tokens)])])
            for site in reversed(sites):
                with _on_failure(logging.DEBUG, f"The blocks up to {site.layer} can't be skipped"):
                    output = self._last(engine, [run.edited([Edit(site, np.array([0]), Op(torch.clone))])])
                    if (output.float() - expected).norm() <= CLOSE * expected.norm():  # the same shapes round alike
                        found.add(site)
        return frozenset(found)

    def _swap(self, token: int, lender: Run) -> Edit:
        take = Op(lambda _, theirs: theirs, lambda _: Borrowed(lender, np.array([3])))
        return Edit(self.middle, np.array([token]), take)

    def _last(
        self, engine: PackedEngine | PlainEngine, runs: Sequence[Run], keep: bool = False, sites: Collection[Site] = ()
    ) -> Tensor:
        last = Capture((), [np.array([len(run.tokens) - 1]) for run in runs], [self.targets] * len(runs))
        return engine.run(runs, [last], keep, sites)[0][0]

    def _logits(self, engine: PackedEngine | PlainEngine, outputs: list[Tensor]) -> np.ndarray:
        output = torch.cat(outputs)
        logits = engine.unembed(output, upload(self.targets.repeat(len(output), 0), output.device))
        return logits.cpu().numpy()[:, self.targets[0]]


def _size(gaps: np.ndarray) -> float:
    return float(np.sqrt(np.mean(gaps**2)))


def _rerounded(blocks: nn.ModuleList) -> contextlib.ExitStack:
    """Move each block's output by about its last bit, as another batch shape does.

    Batch noise is measured this way because two shapes often share a kernel, and so show none.
    """
    generator, hooks = torch.Generator().manual_seed(0), contextlib.ExitStack()

    def nudge(_: nn.Module, __: object, output: BlockOutput) -> BlockOutput:
        hidden = hidden_of(output)
        jitter = torch.randn(hidden.shape, generator=generator).to(hidden.device) * torch.finfo(hidden.dtype).eps / 2
        return with_hidden(output, (hidden.float() * (1 + jitter)).to(hidden.dtype))

    for block in blocks:
        hooks.enter_context(block.register_forward_hook(nudge))
    return hooks
