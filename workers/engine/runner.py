"""A loaded model: which engine serves it, and how much it takes at once."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from streambank.errors import StreambankError, listing
from streambank.workers.engine.check import check_fast_path
from streambank.workers.engine.packed import PackedEngine
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import Run, common_prefix, take_within, within
from streambank.workers.model.identity import folder_revision
from streambank.workers.model.kernels import steady_memory
from streambank.workers.model.modules import Scores, find_blocks
from streambank.workers.model.spec import ModelSpec

T = TypeVar("T")
Engine = PackedEngine | PlainEngine
log = logging.getLogger("streambank")
CPU_TOKENS, GPU_TOKENS = 1024, 8192


def load_model(spec: ModelSpec, gpus: int) -> Any:
    from transformers import AutoModelForCausalLM

    if spec.revision.startswith("content-") and (
        not os.path.isdir(spec.name) or folder_revision(Path(spec.name)) != spec.revision
    ):
        raise StreambankError(
            f"This worker lacks {spec.name}, or has other weights there. Use a hub name or a shared folder."
        )
    device = torch.accelerator.current_accelerator(check_available=True)
    placement = "auto" if device and gpus > 1 else device
    try:
        with _no_progress_bar():
            model, report = AutoModelForCausalLM.from_pretrained(
                spec.name, dtype=spec.dtype, device_map=placement, output_loading_info=True, **spec.options
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise StreambankError(
                f"{spec.name} does not fit in memory. Raise gpus_per_worker, or use bfloat16."
            ) from error
        raise StreambankError(f"The weights of {spec.name} did not load: {str(error).splitlines()[0]}") from error
    if report["missing_keys"]:
        raise StreambankError(
            f"The checkpoint of {spec.name} is missing weights, which would be left random: "
            f"{listing(sorted(report['missing_keys']), 5)}. Use a complete causal language model."
        )
    return model


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    from transformers.utils import logging as hf_logging

    was_on = hf_logging.is_progress_bar_enabled()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            hf_logging.enable_progress_bar()


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "out of memory" in text
        or "t allocate memory" in text
    )


class Runner:
    def __init__(self, spec: ModelSpec, gpus: int = 1) -> None:
        self.spec = spec
        steady_memory()
        self.model = load_model(spec, gpus) if spec.loaded is None else spec.loaded
        self.blocks = find_blocks(self.model)
        self.device = self.model.get_input_embeddings().weight.device
        self.budget = CPU_TOKENS if self.device.type == "cpu" else GPU_TOKENS  # tokens per pass
        with self.evaluating():
            self.packed, self.key_bytes = check_fast_path(self.model, self.blocks, spec.name)
        free = (
            torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else psutil.virtual_memory().available
        )
        self._bank_bytes_per_budget = (
            free // 3 if self.device.type == "cuda" else min(free // 8, 1 << 29)
        ) / self.budget

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def engine(self, longest: int, capacity: int = 0) -> Engine:
        """A fresh engine for prompts of up to `longest` tokens."""
        config = self.model.config.get_text_config()
        # Past these lengths a token's result depends on the sequence that it is packed in.
        rope = getattr(config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        limit = switch or getattr(config, "floor_scale", None)
        if self.packed is None or (limit and max(longest, 0 if switch else 2 * self.budget) >= limit):
            return PlainEngine(self.model, self.blocks)
        return PackedEngine(self.packed, capacity)

    def bank_tokens(self, resid_layers: int = 0) -> int:
        """How many tokens' keys, values and residuals may be kept at once."""
        per_token = self.key_bytes + resid_layers * self.spec.hidden * self.model.dtype.itemsize
        return int(self._bank_bytes_per_budget * self.budget / max(per_token, 1))

    def batches(self, sizes: Sequence[int], limit: Callable[[], int], work: Callable[[slice], T]) -> Iterator[T]:
        """Do `work` on consecutive slices that fit `limit()`, halving the token budget when memory runs out."""
        start, first_budget = 0, self.budget
        while start < len(sizes):
            part = take_within(sizes, start, limit())
            try:
                result = work(part)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if part.stop - start == 1 and self.budget <= sizes[start]:
                    self.budget = first_budget
                    raise StreambankError(
                        f"Out of memory on one prompt of {sizes[start]} tokens. Shorten it, or raise gpus_per_worker."
                    ) from error
            else:
                yield result
                start = part.stop
                continue
            self.budget //= 2
            log.info("Out of memory; trying passes of %d tokens.", self.budget)
            release_memory()

    def scores(
        self, engine: Engine, runs: Sequence[Run], choices: np.ndarray, keep: bool, resid: Collection[int] = ()
    ) -> Scores:
        """`engine.scores`, in passes that fit the budget."""
        parts = within([run.size for run in runs], 2 * self.budget)
        found = Scores.join([engine.scores(runs[part], choices[part], keep, resid) for part in parts])
        if not (np.isfinite(found.top_logprob).all() and np.isfinite(found.logits).all()):
            raise StreambankError(
                f"The model gave non-finite logits in {self.spec.dtype}. Use bfloat16 or float32, or a weaker edit."
            )
        return found

    def prefill(
        self, engine: Engine, prompts: Sequence[np.ndarray], choices: np.ndarray, resid: Collection[int] = ()
    ) -> tuple[list[Run], Scores]:
        """The clean pass of a batch, kept, with the prompts' shared prefix run once."""
        shared = min(common_prefix(prompts), min(map(len, prompts)) - 1)
        if shared * (len(prompts) - 1) < 128:
            shared = 0
        prefix = Run(prompts[0][:shared]) if shared else None
        if prefix:
            engine.scores([prefix], choices[:1], True, resid)
        runs = [Run(prompt, prefix, shared, family=i) for i, prompt in enumerate(prompts)]
        return runs, self.scores(engine, runs, choices, True, resid)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


_loaded: dict[tuple[ModelSpec, int], Runner] = {}


def runner_for(spec: ModelSpec, gpus: int) -> Runner:
    """The runner of this process, which keeps the last model that we loaded. A user's own model is not held on to."""
    if spec.loaded is not None:
        return Runner(spec)
    if (spec, gpus) not in _loaded:
        unload()
        _loaded[spec, gpus] = Runner(spec, gpus)
    return _loaded[spec, gpus]


def unload() -> None:
    if _loaded:
        _loaded.clear()
        release_memory()
