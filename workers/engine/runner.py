"""A loaded model: which engine serves it, and what happens when memory runs out."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import torch

from streambank.errors import StreambankError
from streambank.workers.engine.batched import BatchedEngine, Shortcuts
from streambank.workers.engine.budget import Budget
from streambank.workers.engine.check import Batching, check_batching, check_fast_path
from streambank.workers.engine.packed import PackedEngine, PackedModel
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runs import take_within
from streambank.workers.model.devices import is_out_of_memory, release_memory
from streambank.workers.model.kernels import attention_kernels, faster_forwards, steady_memory
from streambank.workers.model.loading import load_model
from streambank.workers.model.lock import MODEL_LOCK
from streambank.workers.model.modules import find_blocks
from streambank.workers.model.sites import Part, Site
from streambank.workers.model.spec import ModelSpec

T = TypeVar("T")
Engine = PackedEngine | PlainEngine
log = logging.getLogger("streambank")


class Runner:
    def __init__(self, spec: ModelSpec, gpus: int = 1) -> None:
        self.spec = spec
        steady_memory()
        self.model = load_model(spec, gpus)
        self.blocks = find_blocks(self.model)
        self.device = self.model.get_input_embeddings().weight.device
        self.packed, key_bytes = self._fast_path()
        self.budget = Budget(self.model, self.blocks, key_bytes)
        if self.packed is None and self.batching:
            self.budget.cache_bytes = self.batching.cache_bytes
        self.engines: set[str] = set()  # those that the current job has used

    def _fast_path(self) -> tuple[PackedModel | None, Counter[torch.device]]:
        if self.spec.is_hooked:
            log.warning("This model has hooks or modules of your own, so it gets plain full passes, which are slower.")
            return None, Counter()
        with self._checking():
            return check_fast_path(self.model, self.blocks, self.spec.name)

    @cached_property
    def batching(self) -> Batching | None:
        """How plain passes may be batched. A packed model is checked for that only once a job needs them."""
        if self.spec.is_hooked:
            return None
        with self._checking():
            if self.packed:  # its kernels may hold a second copy of the weights, so they are shared
                kernels = [change for change in self.packed.changes if change[1] == "forward"]
            else:
                kernels = [(module, "forward", forward) for module, forward in faster_forwards(self.model)]
            return check_batching(self.model, self.blocks, kernels, with_cache=self.packed is None)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            with self._undisturbed():
                yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise StreambankError(
                f"Out of memory: {self.spec.name} leaves no room for even a short prompt. Raise gpus_per_worker, or "
                "free some memory."
            ) from error

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        own_dtype = torch.autocast(self.device.type, enabled=False)  # the caller's would change every number
        with MODEL_LOCK, torch.inference_mode(False), torch.no_grad(), own_dtype, attention_kernels(self.device):
            training = [module for module in self.model.modules() if module.training]
            self.model.eval()
            try:
                yield
            finally:
                for module in training:
                    module.training = True

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """One job's turn with the model, which is left as it was found. Each job starts with the whole budget."""
        with self._undisturbed():
            self.budget.scale, self.engines = 1.0, set()
            yield

    @property
    def made_by(self) -> dict[str, str]:
        """The engine and the device of the current job, as results record them."""
        is_named = self.device.type == "cuda" and torch.cuda.is_available()
        device = f"cuda ({torch.cuda.get_device_name(self.device)})" if is_named else self.device.type
        return {"engine": ", ".join(sorted(self.engines)), "device": device}

    def engine(self, longest: int, capacity: int = 0, edited: Iterable[Site] = ()) -> Engine:
        """A fresh engine for prompts of up to `longest` tokens, with room to keep `capacity` tokens."""
        engine: Engine
        if self.packed and self.packs(longest, edited):
            engine = PackedEngine(self.packed, capacity)
        else:
            engine = self._plain_engine(longest)
        self.engines.add(engine.name)
        return engine

    def packs(self, longest: int, edited: Iterable[Site]) -> bool:
        """Whether the fast engine serves such prompts and edits."""
        edits_pattern = any(site.part == Part.PATTERN for site in edited)  # fused attention has none to edit
        return self.packed is not None and not edits_pattern and longest < self._switch_length()

    def _plain_engine(self, longest: int) -> PlainEngine:
        if self.batching is None:
            return PlainEngine(self.model, self.blocks, stepwise=self.spec.is_hooked)
        shortcuts = self.batching.shortcuts
        if longest >= self._switch_length():  # padding and a cache both change the length that the model sees
            shortcuts = Shortcuts(shortcuts.entries)
        return BatchedEngine(self.batching.model, shortcuts, self.budget)

    def _switch_length(self) -> float:
        """From this length on, a token's result depends on the sequence that it is computed in."""
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # or one for each type of layer
        lengths = [each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"]
        if any(each.get("rope_type") == "dynamic" for each in kinds):
            lengths.append(config.max_position_embeddings + 1)
        return min([*lengths, getattr(config, "floor_scale", None) or float("inf")])

    def batches(self, sizes: Sequence[int], limit: Callable[[], int], work: Callable[[slice], T]) -> Iterator[T]:
        """Do `work` on consecutive slices that fit `limit()`, halving the budget when memory runs out."""
        start = 0
        while start < len(sizes):
            part = take_within(sizes, start, limit())
            try:
                result = work(part)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if part.stop - start == 1 and self.budget.tokens <= sizes[start]:
                    raise StreambankError(
                        f"Out of memory on one prompt of {sizes[start]} tokens. Shorten it, or raise gpus_per_worker."
                    ) from error
            else:
                yield result
                start = part.stop
                continue
            self.budget.scale /= 2
            log.info("Out of memory; trying passes of %d tokens.", self.budget.tokens)
            release_memory()


_loaded: dict[tuple[ModelSpec, int], Runner] = {}


def runner_for(spec: ModelSpec, gpus: int) -> Runner:
    """The runner of this process, which keeps the last model that we loaded. A user's own model is not held on to."""
    with MODEL_LOCK:
        if spec.loaded is not None:
            return Runner(spec)
        if (spec, gpus) not in _loaded:
            unload()
            _loaded[spec, gpus] = Runner(spec, gpus)
        return _loaded[spec, gpus]


def unload() -> None:
    with MODEL_LOCK:
        if _loaded:
            _loaded.clear()
            release_memory()
