"""A differentiable pass of the model's own forward method, on a batch that is padded on the right."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from streambank.workers.engine.eager import cut_mask, opened_attention, streaming, tapping
from streambank.workers.engine.editing import Borrow, Editing
from streambank.workers.engine.runs import Run
from streambank.workers.model.devices import upload
from streambank.workers.model.kernels import differentiable_forwards
from streambank.workers.model.modules import attributes
from streambank.workers.model.sites import Part, Site

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class GradientPass:
    """Token t of run i is the row `i * length + t` of a site. At `ATTENTION`, a row holds its scores, head by head."""

    def __init__(self, model: "PreTrainedModel", blocks: nn.ModuleList, borrow: Borrow, runs: Sequence[Run]) -> None:
        self.model, self.blocks, self.runs = model, blocks, runs
        self.length = max(len(run.tokens) for run in runs)
        self.editing = Editing(borrow, self.length)
        for i, run in enumerate(runs):
            self.editing.add(run, run.edits, 0, len(run.tokens), i * self.length)
        self.values: dict[Site, Tensor] = {}  # of the last `forward`, in its graph
        self.shifts: Mapping[Site, Tensor] = {}

    def forward(self, rows: np.ndarray, sites: Collection[Site], shifts: Mapping[Site, Tensor]) -> Tensor:
        """The logits of these rows. It fills `values` at `sites`, after the runs' own edits and then the `shifts`."""
        self.values, self.sites, self.shifts = {}, sites, shifts
        device = self.model.get_input_embeddings().weight.device
        ids = np.array([np.pad(run.tokens, (0, self.length - len(run.tokens))) for run in self.runs], np.int64)
        visited = {*sites, *self.editing.sites}

        def only_rows(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return args[0].flatten(0, 1)[upload(rows, args[0].device)][None], *args[1:]

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(tapping(self.model, self.blocks, visited, self._visit))
            hooks.enter_context(opened_attention(self.model, self.blocks, visited, self._visit, self._mask))
            hooks.enter_context(streaming(self.model, self.blocks, partial(self._stream, visited)))
            hooks.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(only_rows))
            hooks.enter_context(attributes((each, "forward", own) for each, own in differentiable_forwards(self.model)))
            hooks.enter_context(_frozen(self.model))
            hooks.enter_context(torch.enable_grad())
            return self.model(input_ids=upload(ids, device), use_cache=False).logits[0].float()

    def _stream(self, visited: Collection[Site], site: Site, hidden: Tensor) -> Tensor:
        return self._visit(site, hidden.flatten(0, 1)).reshape(hidden.shape) if site in visited else hidden

    def _visit(self, site: Site, state: Tensor) -> Tensor:
        if site in self.editing.calls:
            state = state.clone()
            self.editing.apply(site, state)
        if site in self.shifts:
            state = state + self.shifts[site].to(state)
        if site not in self.sites:
            return state
        self.values[site] = state if state.requires_grad else state.detach().requires_grad_()
        return self.values[site].clone()  # the model may write to it

    def _mask(self, layer: int, mask: Tensor) -> Tensor:
        heads, site = self.model.config.get_text_config().num_attention_heads, Site(layer, Part.ATTENTION)
        shape = len(self.runs), heads, self.length, self.length
        if self.editing.cuts:
            cuts = [self.editing.cuts.get(run, ()) for run in self.runs]
            cut = [cut_mask(own, np.arange(self.length), heads, layer, mask[:1]) for own in cuts]
            mask = torch.cat([each.expand(1, *shape[1:]) for each in cut])
        if site not in self.sites:
            return mask
        scores = self._visit(site, mask.new_zeros((shape[0] * self.length, heads * self.length)))
        return mask + scores.view(shape[0], self.length, heads, self.length).transpose(1, 2)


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
