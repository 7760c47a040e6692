"""The check of the fast engine against plain full passes, made once for each loaded model."""

import contextlib
import logging
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from streambank.workers.engine.packed import PackedEngine, PackedModel
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import Borrowed, Capture, Edit, Op, Run
from streambank.workers.model.devices import is_out_of_memory, upload
from streambank.workers.model.modules import BlockOutput, hidden_of, mixes_tokens_outside_attention, with_hidden
from streambank.workers.model.sites import Site

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("streambank")
CLOSE = 1e-4  # of the logits' spread: a gap this small needs no explaining
NOISE_TIMES = 4  # a larger one may be this many times what rounding does; sound models reach about 2
LOGITS = 256  # compared in each run


def check_fast_path(
    model: "PreTrainedModel", blocks: nn.ModuleList, name: str
) -> tuple[PackedModel | None, Counter[torch.device]]:
    """The packed model, if it matches the plain one to within the model's own noise; and its key bytes per token."""
    forms: list[BlockOutput] = []
    with blocks[0].register_forward_hook(lambda _, __, out: forms.append(with_hidden(out, torch.empty(0)))):
        expected = _attempt(PlainEngine(model, blocks), model, len(blocks))
    try:
        if mixes_tokens_outside_attention(blocks):
            raise NotImplementedError("its blocks mix tokens outside attention")
        if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
            raise NotImplementedError("its blocks share keys")
        engine = PackedEngine(PackedModel(model, blocks, forms[0]))
        gap = _size(_attempt(engine, model, len(blocks)) - expected)
        if not gap <= CLOSE * expected.std(1).mean():  # so that NaN fails
            with _rerounded(blocks):
                noise = _size(_attempt(PlainEngine(model, blocks), model, len(blocks)) - expected)
            log.debug("The fast path differs by %.2g, and rounding alone by %.2g.", gap, noise)
            if not gap <= NOISE_TIMES * noise:
                raise NotImplementedError(f"its logits differ by {gap:.2g}, and rounding explains {noise:.2g}")
    except Exception as error:
        if is_out_of_memory(error):  # that says nothing against the fast path
            raise
        log.warning("%s gets plain full passes, which are slower: the fast path failed (%s).", name, error)
        return None, Counter()
    return engine.model, engine.bank.key_bytes()


def _attempt(engine: PackedEngine | PlainEngine, model: "PreTrainedModel", depth: int) -> np.ndarray:
    """Logits for two prompts of different lengths; then for an edit of one, and one more token after the other."""
    random, vocab = np.random.default_rng(0), model.config.get_text_config().vocab_size
    a, b = (Run(random.integers(vocab // 8, vocab // 4, size), family=size) for size in (9, 6))
    targets, site = random.permutation(vocab)[None, :LOGITS], Site((depth - 1) // 2)
    swap = Edit(site, np.array([4]), Op(lambda _, theirs: theirs, lambda _: Borrowed(b, np.array([3]))))
    outputs: list[torch.Tensor] = []
    for runs in ([a, b], [a.edited([swap]), b.continued([int(a.tokens[0])])]):
        last = Capture((), [np.array([len(run.tokens) - 1]) for run in runs], [targets] * 2)
        outputs.append(engine.run(runs, [last], not outputs, () if outputs else [site])[0][0])
    output = torch.cat(outputs)
    logits = engine.unembed(output, upload(targets.repeat(len(output), 0), output.device))
    return logits.cpu().numpy()[:, targets[0]]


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
