"""The check of the fast engine against plain full passes, made once for each loaded model."""

import contextlib
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.packed import PackedEngine, PackedModel
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import Run, Write
from streambank.workers.model.modules import hidden_of, with_hidden

log = logging.getLogger("streambank")


def check_fast_path(model: Any, blocks: torch.nn.ModuleList, name: str) -> tuple[PackedModel | None, int]:
    """The packed model, if it matches the plain one to within the model's own noise; and its key bytes per token."""
    random, vocab = np.random.default_rng(0), model.config.get_text_config().vocab_size
    a, b = (random.integers(vocab // 8, vocab // 4, size) for size in (9, 6))
    choices, layer = np.tile(random.permutation(vocab)[:256], (2, 1)), (len(blocks) - 1) // 2

    def attempt(engine: PackedEngine | PlainEngine) -> np.ndarray:
        """Two prompts of different lengths; then an edit of one, and one more token after the other."""
        runs = [Run(a), Run(b, family=1)]
        first = engine.scores(runs, choices, True, [layer])
        swap = Write(layer, np.array([4]), engine.resid(runs[1], layer, np.array([3])), add=False)
        second = engine.scores([runs[0].edited([swap]), runs[1].continued(int(a[0]))], choices, False)
        return np.concatenate([first.logits, second.logits])

    forms: list[Any] = []
    with blocks[0].register_forward_hook(lambda _, __, out: forms.append(with_hidden(out, torch.empty(0)))):
        expected = attempt(PlainEngine(model, blocks))
    try:
        engine = PackedEngine(PackedModel(model, blocks, forms[0]))
        if any(isinstance(module, torch.nn.Conv1d) for module in blocks.modules()):
            raise NotImplementedError("its blocks mix tokens outside attention")
        gap = _size(attempt(engine) - expected)
        if gap > 1e-4 * expected.std(1).mean():
            with _rerounded(blocks):
                noise = _size(attempt(PlainEngine(model, blocks)) - expected)
            log.debug("The fast path differs by %.2g, and rounding alone by %.2g.", gap, noise)
            if gap > 4 * noise:
                raise NotImplementedError(f"its logits differ by {gap:.2g}, and rounding explains {noise:.2g}")
    except Exception as error:
        log.warning("%s gets plain full passes, which are slower: the fast path failed (%s).", name, error)
        return None, 0
    return engine.model, sum(held[0].nbytes for (kind, _), held in engine.bank.items() if kind != "resid")


def _size(gaps: np.ndarray) -> float:
    return float(np.sqrt(np.mean(gaps**2)))


def _rerounded(blocks: torch.nn.ModuleList) -> contextlib.ExitStack:
    """Move each block's output by about its last bit, as another batch shape does.

    Batch noise is measured this way because two shapes often share a kernel, and so show none.
    """
    generator, hooks = torch.Generator().manual_seed(0), contextlib.ExitStack()

    def nudge(_: Any, __: Any, output: Any) -> Any:
        hidden: Tensor = hidden_of(output)
        jitter = torch.randn(hidden.shape, generator=generator).to(hidden.device) * torch.finfo(hidden.dtype).eps / 2
        return with_hidden(output, (hidden.float() * (1 + jitter)).to(hidden.dtype))

    for block in blocks:
        hooks.enter_context(block.register_forward_hook(nudge))
    return hooks
