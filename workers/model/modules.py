"""The parts of a Hugging Face decoder that we touch, and hooks that leave it as they found it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from streambank.errors import StreambankError
from streambank.workers.engine.runs import Write


class Stop(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class Scores(NamedTuple):
    """What is read at the last token of each run."""

    logits: np.ndarray  # (run, choice)
    top_token: np.ndarray
    top_logprob: np.ndarray
    choice_prob: np.ndarray

    @classmethod
    def of(cls, logits: Tensor, choices: Tensor) -> "Scores":
        logits = logits.float()
        chosen = logits.gather(1, choices.to(logits.device))
        best, top = logits.max(1)
        # exp is slow where it underflows, and those terms are far below float32's resolution.
        total = best + logits.sub_(best[:, None]).clamp_(min=-60).exp_().sum(1).log()
        parts = chosen, top.int(), best - total, (chosen - total[:, None]).exp().sum(1)
        return cls(*(part.cpu().numpy() for part in parts))

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*map(np.concatenate, zip(*parts)))

    def take(self, rows: Any) -> "Scores":
        return Scores(*(part[rows] for part in self))


def find_blocks(model: Any) -> nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    for module in [*model.get_decoder().modules(), *model.modules()]:
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise StreambankError(
        f"{type(model).__name__} has no list of {depth} blocks, so its residual stream can't be found."
    )


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, hidden: Tensor) -> Any:
    """A block's output in the same form, with another residual stream."""
    return hidden if isinstance(output, Tensor) else type(output)([hidden, *output[1:]])


def apply_writes(state: Tensor, writes: Sequence[tuple[int, Write]]) -> None:
    """Edit (token, hidden) in place. Each write comes with the row of its token 0. Sums are made in float32."""
    for add in (False, True):
        if chosen := [(row, write) for row, write in writes if write.add == add]:
            at = torch.from_numpy(np.concatenate([row + write.at for row, write in chosen])).to(state.device)
            values = torch.from_numpy(np.concatenate([write.values for _, write in chosen])).to(state.device)
            state[at] = (state[at].float() + values if add else values).to(state.dtype)


@contextlib.contextmanager
def forwards(replacements: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Give modules other `forward` methods for a while."""
    saved = []
    try:
        for module, forward in replacements:
            saved.append((module.__dict__, module.__dict__.get("forward")))
            module.__dict__["forward"] = forward
        yield
    finally:
        for attributes, previous in reversed(saved):
            if previous is None:
                del attributes["forward"]
            else:
                attributes["forward"] = previous


@contextlib.contextmanager
def float32_head(model: Any, choices: Tensor) -> Iterator[None]:
    """Unembed the last rows' `choices` in float32, ahead of any soft-capping that the model applies."""

    def refine(head: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.dtype == torch.float32 or type(head) is not nn.Linear or head.weight.is_meta:
            return output.float()
        output, wanted = output.float(), choices.to(output.device)
        exact = torch.einsum("rch,rh->rc", head.weight[wanted].float(), inputs[0][0, -len(wanted) :].float())
        output[0, -len(wanted) :].scatter_(1, wanted, exact if head.bias is None else exact + head.bias[wanted])
        return output

    with model.get_output_embeddings().register_forward_hook(refine):
        yield
