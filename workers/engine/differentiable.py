"""Passes that autograd can follow, on top of runs that an engine has kept."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from streambank.workers.engine.packed import PackedEngine, PackedModel
from streambank.workers.engine.runner import Engine
from streambank.workers.model.kernels import differentiable_forwards
from streambank.workers.model.modules import BlockOutput
from streambank.workers.model.widening import is_emulated


class _DifferentiableModel(PackedModel):
    """The same model, with those of our faster forward methods that have gradients."""

    def __init__(self, packed: PackedModel) -> None:
        vars(self).update(vars(packed))
        self.changes = [change for change in packed.changes if change[1] != "forward"]
        self.changes += [(module, "forward", forward) for module, forward in differentiable_forwards(self.model)]

    def call(self, tokens: np.ndarray, positions: np.ndarray, block: Callable[..., Tensor]) -> Tensor:
        def on_copy(layer: int, forward: Callable[..., BlockOutput], *args: object, **kwargs: object) -> Tensor:
            """A pass writes into the stream that it gave to a block, and the block's gradient needs it as it was."""
            return block(layer, lambda hidden, *rest, **named: forward(hidden.clone(), *rest, **named), *args, **kwargs)

        return super().call(tokens, positions, on_copy)


class _WithoutOneDNN(TorchFunctionMode):
    """Widened products go to oneDNN's operator, which autograd can't follow. This gives them to torch's own."""

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        if func.__name__.startswith("_linear_pointwise"):
            return torch.nn.functional.linear(*args[:3])
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def differentiating(engine: Engine, dtype: torch.dtype, device: torch.device) -> Iterator[Engine]:
    """A twin of the engine that shares its kept runs, and whose outputs have gradients. It must keep no run itself."""
    twin = copy.copy(engine)
    if isinstance(twin, PackedEngine):
        twin.model = _DifferentiableModel(twin.model)
        twin.unembed = twin.model.unembed
    with torch.enable_grad(), _WithoutOneDNN() if is_emulated(dtype, device) else contextlib.nullcontext():
        yield twin
