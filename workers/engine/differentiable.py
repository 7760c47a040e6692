"""Passes that autograd can follow, on top of runs that an engine has kept."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from streambank.workers.engine.packed import PackedEngine, PackedModel, _Pass
from streambank.workers.engine.runner import Engine
from streambank.workers.engine.runs import Capture, Run
from streambank.workers.model.kernels import differentiable_forwards
from streambank.workers.model.modules import BlockOutput
from streambank.workers.model.sites import Site
from streambank.workers.model.widening import is_emulated


class _DifferentiableModel(PackedModel):
    """The same model, with those of our faster forward methods that have gradients."""

    def __init__(self, packed: PackedModel) -> None:
        vars(self).update(vars(packed))
        self.changes = [change for change in packed.changes if change[1] != "forward"]
        self.changes += [(module, "forward", forward) for module, forward in differentiable_forwards(self.model)]


class _CopyingPass(_Pass):
    """A pass writes in place, and autograd needs what a module was given, or gave, to stay as it was."""

    def _block(
        self, layer: int, forward: Callable[..., BlockOutput], hidden: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        def on_copy(given: Tensor, *rest: object, **named: object) -> BlockOutput:
            return forward(given.clone(), *rest, **named)

        return super()._block(layer, on_copy, hidden, *args, **kwargs)

    def _visit_inner(self, site: Site, state: Tensor) -> Tensor:
        return super()._visit_inner(site, state.clone())


class _DifferentiableEngine(PackedEngine):
    def __init__(self, engine: PackedEngine) -> None:
        super().__init__(_DifferentiableModel(engine.model))
        self.bank = engine.bank

    def run(
        self, runs: Sequence[Run], captures: Sequence[Capture], keep: bool = False, sites: Collection[Site] = ()
    ) -> list[Tensor]:
        return _CopyingPass(self, runs, captures, keep, sites).run()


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
    with torch.enable_grad(), _WithoutOneDNN() if is_emulated(dtype, device) else contextlib.nullcontext():
        yield _DifferentiableEngine(engine) if isinstance(engine, PackedEngine) else engine
