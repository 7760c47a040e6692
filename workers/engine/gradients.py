"""A pass that autograd can follow. It is packed, on top of kept runs, wherever the fast engine can serve it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from streambank.workers.engine.eager import cut_mask, opened_attention, streaming, tapping
from streambank.workers.engine.editing import Editing
from streambank.workers.engine.packed import PackedEngine, PackedModel, _Pass
from streambank.workers.engine.plain import PlainEngine
from streambank.workers.engine.runner import Engine, Runner
from streambank.workers.engine.runs import Capture, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.kernels import differentiable_forwards
from streambank.workers.model.modules import BlockOutput, attributes, float32_head
from streambank.workers.model.sites import Part, Site
from streambank.workers.model.widening import is_emulated

KEYS_SHARE = 1 / 8  # of a token's memory in the graph, for the gathered keys and values of one that is not computed


class GradientPass:
    """Token t of run i is the row `first_rows[i] + t` of a site, from the token `starts[i]` on."""

    first_rows: np.ndarray
    starts: np.ndarray
    keys = 0  # of each head, in a row of `ATTENTION` or `PATTERN`

    def __init__(self, runner: Runner, engine: Engine, runs: Sequence[Run]) -> None:
        self.model, self.blocks, self.engine, self.runs = runner.model, runner.blocks, engine, runs
        self.values: dict[Site, Tensor] = {}  # of the last `forward`, in its graph
        self.inputs: dict[Site, Tensor] = {}  # what it added at each site: the gradient by this is the site's

    def forward(
        self, output: Capture, sites: Collection[Site] = (), shifts: Mapping[Site, Tensor] | None = None
    ) -> Tensor:
        """The logits of `output`. It fills `values` at `sites`, after the runs' own edits and then the `shifts`."""
        self.values, self.inputs, self.sites, self.shifts = {}, {}, sites, shifts or {}
        targets = upload(np.concatenate(output.targets), self.model.get_input_embeddings().weight.device)
        with _frozen(self.model), torch.enable_grad():
            return self._logits(output, targets)

    def _logits(self, output: Capture, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _input(self, site: Site, state: Tensor) -> Tensor:
        shift = self.shifts[site].to(state) if site in self.shifts else torch.zeros_like(state)
        self.inputs[site] = shift.detach().requires_grad_()
        return self.inputs[site]


class GradientPasses:
    """Which kind of pass serves the gradients at some sites, and how much of it fits in memory."""

    def __init__(self, runner: Runner, engine: Engine, sites: Collection[Site]) -> None:
        self.runner, self.engine = runner, engine
        has_scores = any(site.part == Part.ATTENTION for site in sites)  # fused attention gives no gradient of them
        self.are_packed = isinstance(engine, PackedEngine) and not has_scores

    def size(self, run: Run) -> int:
        """In tokens of the graph."""
        return run.size + int(KEYS_SHARE * run.start) if self.are_packed else len(run.tokens)

    def limit(self, longest: int) -> int:
        """The most tokens in one pass. With 0, each trial has its own."""
        is_alone = isinstance(self.engine, PlainEngine) and not self.engine.pads
        return 0 if is_alone else self.runner.budget.gradient_tokens(longest)

    def of(self, runs: Sequence[Run]) -> GradientPass:
        return (_Packed if self.are_packed else _Padded)(self.runner, self.engine, runs)


class _Packed(GradientPass):
    """The fast engine's pass, which keeps nothing. To be shifted at a site, all runs must have joined before it."""

    def __init__(self, runner: Runner, engine: Engine, runs: Sequence[Run]) -> None:
        super().__init__(runner, engine, runs)
        assert isinstance(engine, PackedEngine)
        self.twin = PackedEngine(_DifferentiableModel(engine.model))
        self.twin.bank = engine.bank
        self.starts, sizes = np.array([run.start for run in runs]), np.array([run.size for run in runs])
        self.first_rows = sizes.cumsum() - sizes - self.starts

    def _logits(self, output: Capture, targets: Tensor) -> Tensor:
        own_tokens = [np.arange(run.start, len(run.tokens)) for run in self.runs]
        captures = [output, *(Capture([site], own_tokens) for site in self.sites)]
        is_widened = self.twin.model.has_experts and is_emulated(self.model.dtype, self.twin.model.device)
        with _WithoutOneDNN() if is_widened else contextlib.nullcontext():
            last, *values = _CopyingPass(self, captures).run()
            self.values = {site: each[0] for site, each in zip(self.sites, values)}
            return self.twin.unembed(last[0], targets)


class _DifferentiableModel(PackedModel):
    """The same model, with those of our faster forward methods that have gradients."""

    def __init__(self, packed: PackedModel) -> None:
        vars(self).update(vars(packed))
        self.changes = [change for change in packed.changes if change[1] != "forward"]
        self.changes += _forwards(self.model)


class _CopyingPass(_Pass):
    """A pass writes in place, and autograd needs what a module was given, or gave, to stay as it was."""

    def __init__(self, owner: _Packed, captures: Sequence[Capture]) -> None:
        super().__init__(owner.twin, owner.runs, captures, False, ())
        self.shifted, self.input = owner.sites, owner._input

    def _block(
        self, layer: int, forward: Callable[..., BlockOutput], hidden: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        def on_copy(given: Tensor, *rest: object, **named: object) -> BlockOutput:
            return forward(given.clone(), *rest, **named)

        return super()._block(layer, on_copy, hidden, *args, **kwargs)

    def _visit_inner(self, site: Site, state: Tensor) -> Tensor:
        return super()._visit_inner(site, state.clone())

    def _note(self, site: Site, state: Tensor, joined: int) -> None:
        if site in self.shifted:
            state += self.input(site, state)
        super()._note(site, state, joined)


class _WithoutOneDNN(TorchFunctionMode):
    """Experts' widened products go to oneDNN's operator, which autograd can't follow. This gives them to torch's."""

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


class _Padded(GradientPass):
    """The model's own forward method on whole runs, padded on the right. A row of `ATTENTION` holds its scores."""

    def __init__(self, runner: Runner, engine: Engine, runs: Sequence[Run]) -> None:
        super().__init__(runner, engine, runs)
        self.keys = max(len(run.tokens) for run in runs)
        self.starts, self.first_rows = np.zeros(len(runs), np.int64), np.arange(len(runs)) * self.keys
        self.editing = Editing(engine.borrow, self.keys)
        for run, first_row in zip(runs, self.first_rows.tolist()):
            self.editing.add(run, run.edits, 0, len(run.tokens), first_row)

    def _logits(self, output: Capture, targets: Tensor) -> Tensor:
        ids = np.array([np.pad(run.tokens, (0, self.keys - len(run.tokens))) for run in self.runs], np.int64)
        rows = np.concatenate([first + tokens for first, tokens in zip(self.first_rows, output.tokens)])
        visited = {*self.sites, *self.editing.sites}

        def only_rows(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return args[0].flatten(0, 1)[upload(rows, args[0].device)][None], *args[1:]

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(tapping(self.model, self.blocks, visited, self._visit))
            hooks.enter_context(opened_attention(self.model, self.blocks, visited, self._visit, self._mask))
            hooks.enter_context(streaming(self.model, self.blocks, partial(self._stream, visited)))
            hooks.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(only_rows))
            hooks.enter_context(float32_head(self.model, targets))
            hooks.enter_context(attributes(_forwards(self.model)))
            return self.model(input_ids=upload(ids, targets.device), use_cache=False).logits[0].float()

    def _stream(self, visited: Collection[Site], site: Site, hidden: Tensor) -> Tensor:
        return self._visit(site, hidden.flatten(0, 1)).reshape(hidden.shape) if site in visited else hidden

    def _visit(self, site: Site, state: Tensor) -> Tensor:
        if site in self.editing.calls:
            state = state.clone()
            self.editing.apply(site, state)
        if site not in self.sites:
            return state
        self.values[site] = state + self._input(site, state)
        return self.values[site].clone()  # the model may write to it

    def _mask(self, layer: int, mask: Tensor) -> Tensor:
        heads, site = self.model.config.get_text_config().num_attention_heads, Site(layer, Part.ATTENTION)
        count, keys = len(self.runs), self.keys
        if self.editing.cuts:
            cuts = [self.editing.cuts.get(run, ()) for run in self.runs]
            masks = [cut_mask(own, np.arange(keys), heads, layer, mask[:1]) for own in cuts]
            mask = torch.cat([each.expand(1, heads, keys, keys) for each in masks])
        if site not in self.sites:
            return mask
        scores = self._visit(site, mask.new_zeros((count * keys, heads * keys)))
        return mask + scores.view(count, keys, heads, keys).transpose(1, 2)


def _forwards(model: nn.Module) -> list[tuple[object, str, object]]:
    return [(module, "forward", forward) for module, forward in differentiable_forwards(model)]


@contextlib.contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """So that no graph is built before the first site, and none for the weights."""
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.requires_grad_(False)
    try:
        yield
    finally:
        for each in trained:
            each.requires_grad_(True)
