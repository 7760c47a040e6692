"""The plain engine: one full forward pass per run, with hooks. It serves any model, and checks the fast engine."""

import contextlib
import inspect
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streambank.errors import UnsupportedModelError
from streambank.workers.engine.runs import EMBED, TOKEN_EMBEDDING, Run, Write
from streambank.workers.model.modules import Scores, Stop, apply_writes, float32_head, hidden_of, with_hidden


class PlainEngine:
    """Has the methods of `PackedEngine`, and ignores what a run shares with its base."""

    def __init__(self, model: Any, blocks: torch.nn.ModuleList) -> None:
        self.model, self.blocks = model, blocks
        self.used = 0
        self.kept: dict[Run, dict[int, Tensor]] = {}
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}

    def activations(self, runs: Sequence[Run], layers: Sequence[int], rows: np.ndarray | None, keep: bool) -> Tensor:
        parts = []
        for run in runs:
            seen: dict[int, Tensor] = {}
            with contextlib.suppress(Stop):
                self._forward(run, layers, seen, stop=max(layers))
            parts.append(torch.stack([seen[layer][run.start :].to(seen[layers[0]].device) for layer in layers]))
        joined = torch.cat(parts, 1)
        return joined if rows is None else joined[:, rows]

    def scores(self, runs: Sequence[Run], choices: np.ndarray, keep: bool, resid: Collection[int] = ()) -> Scores:
        parts = []
        for run, wanted in zip(runs, torch.as_tensor(choices).long()[:, None]):
            with float32_head(self.model, wanted):
                logits = self._forward(run, resid, self.kept.setdefault(run, {}) if resid else {})
            parts.append(Scores.of(logits[-1:], wanted))
        return Scores.join(parts)

    def resid(self, run: Run, layer: int, at: np.ndarray) -> np.ndarray:
        return self.kept[run][layer][at].float().cpu().numpy()

    def _forward(self, run: Run, layers: Collection[int], seen: dict[int, Tensor], stop: int | None = None) -> Tensor:
        writes = _all_writes(run)

        def leave(layer: int, hidden: Tensor) -> Tensor:
            if hidden.shape[:-1] != (1, len(run.tokens)):
                raise UnsupportedModelError(f"{type(self.model).__name__} has no single residual stream per token.")
            hidden = hidden.clone()
            apply_writes(hidden[0], [(0, write) for write in writes if write.layer == layer])
            if layer in layers:
                seen[layer] = hidden[0].clone()
            if layer == stop:
                raise Stop
            return hidden

        def after(layer: int, _: Any, __: Any, output: Any) -> Any:
            return with_hidden(output, leave(layer, hidden_of(output)))

        def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (leave(EMBED, args[0]), *args[1:]), kwargs
            return args, {**kwargs, "hidden_states": leave(EMBED, kwargs["hidden_states"])}

        embedding = self.model.get_input_embeddings()
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.blocks[0].register_forward_pre_hook(before, with_kwargs=True))
            for layer, module in [(TOKEN_EMBEDDING, embedding), *enumerate(self.blocks)]:
                hooks.enter_context(module.register_forward_hook(partial(after, layer)))
            ids = torch.as_tensor(run.tokens, device=embedding.weight.device).long()[None]
            return self.model(input_ids=ids, use_cache=False, **self.options).logits[0]


def _all_writes(run: Run | None) -> list[Write]:
    writes: list[Write] = []
    while run is not None:
        if run.cut is not None:
            raise UnsupportedModelError(
                "Knockout needs a model whose attention goes through transformers' attention interface, and that "
                "passes the fast path's check. This one does not; the other edits work with it."
            )
        writes, run = [*run.writes, *writes], run.base
    return writes
