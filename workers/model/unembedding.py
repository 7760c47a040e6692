"""From the residual stream to logits, through the model's own final norm and whatever follows its output layer."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from streambank.errors import UnsupportedModelError
from streambank.workers.model.lock import MODEL_LOCK
from streambank.workers.model.modules import attributes, find_blocks
from streambank.workers.model.weights import Weights

VOCABULARY_BLOCK = 8192  # rows of the output layer in float32 at a time: 176 MB at a width of 5,376
LARGE = 1e4  # beside values of this size, a norm's epsilon is nothing
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "final_norm", "norm_f")


class Norm:
    """A norm as `gain * centred(x) * scale(x) + bias`, so that its scale can be held. All are measured from it."""

    def __init__(self, module: nn.Module, width: int) -> None:
        self.module = module
        self.bias = module(torch.zeros(1, width))[0]
        self.centres = bool(torch.allclose(module(torch.ones(1, width))[0], self.bias, atol=1e-3))
        signs = self._centred(torch.arange(width) % 2 * 2.0 - 1)
        self.gain = (module(LARGE * signs[None])[0] - self.bias) * signs.square().mean().sqrt() / signs
        ramp = torch.linspace(-1, 3, width)[None]
        if not torch.allclose(self.held(ramp, self.scale(ramp)), module(ramp), rtol=1e-3, atol=1e-3):
            raise UnsupportedModelError(f"{type(module).__name__} is not a layer norm or an RMS norm. Use sb.sweep.")

    def _centred(self, values: Tensor) -> Tensor:
        return values - values.mean(-1, keepdim=True) if self.centres else values

    def scale(self, values: Tensor) -> Tensor:
        unscaled = self.gain * self._centred(values)
        product = ((self.module(values) - self.bias) * unscaled).sum(-1, keepdim=True)
        return product / unscaled.square().sum(-1, keepdim=True).clamp(min=torch.finfo().tiny)

    def held(self, values: Tensor, scale: Tensor) -> Tensor:
        return self.gain * self._centred(values) * scale + self.bias

    def pulled_back(self, directions: Tensor, scale: Tensor) -> Tensor:
        """The directions that read from its input what these read from its output, less the bias."""
        return self._centred(directions * self.gain) * scale


class _Decoded:
    """Stands for a decoder's output, of which only the hidden states are given."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> None:
        return None


class Unembedding:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.model = weights, weights.model
        self.head, blocks = self.model.get_output_embeddings(), find_blocks(self.model)
        self.decoder = next(each for each in self.model.modules() if any(own is blocks for own in each.children()))
        norms = [each for name, each in self.decoder.named_children() if name in _FINAL_NORMS]
        self.hidden = weights.spec.hidden
        if len(norms) != 1 or type(self.head) is not nn.Linear or self.head.in_features != self.hidden:
            raise self._unsupported()
        self.norm = Norm(weights.module(norms[0]), self.hidden)
        self.bias = torch.zeros(len(self.head.weight)) if self.head.bias is None else weights.rows(self.head.bias)

    def _unsupported(self) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{type(self.model).__name__} does not end in one norm and one linear layer. Use sb.sweep instead."
        )

    def logits(self, normed: Tensor) -> Tensor:
        """(row, vocabulary), after any scaling or soft-capping."""

        def head(hidden: Tensor) -> Tensor:
            blocks = [slice(at, at + VOCABULARY_BLOCK) for at in range(0, len(self.bias), VOCABULARY_BLOCK)]
            parts = [hidden.float() @ self.weights.rows(self.head.weight, block).T for block in blocks]
            return torch.cat(parts, -1) + self.bias

        return self._after_decoder(normed, head)

    def vectors(self, tokens: list[int]) -> Tensor:
        """These tokens' rows of the output layer."""
        return torch.cat([self.weights.rows(self.head.weight, slice(token, token + 1)) for token in tokens])

    @cached_property
    def response(self) -> tuple[float, bool]:
        """The factor by which the model scales small logits, and whether it caps large ones."""
        small, large = self._after_decoder(torch.tensor([[1 / LARGE, LARGE]]), lambda hidden: hidden)[0].tolist()
        return small * LARGE, not math.isclose(large / LARGE, small * LARGE, rel_tol=0.01)

    def _after_decoder(self, normed: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """The model's own forward pass, with its decoder giving `normed`, and `head` as its output layer."""

        def decoded(*_: Any, **__: Any) -> _Decoded:
            return _Decoded(normed[None])

        inner = [each for each in (self.model.base_model, self.decoder) if each is not self.model]
        changes = [(self.head, "forward", head), *((each, "forward", decoded) for each in inner)]
        try:
            with MODEL_LOCK, torch.no_grad(), attributes(changes):
                ids = torch.zeros((1, len(normed)), dtype=torch.long)
                return type(self.model).forward(self.model, input_ids=ids, return_dict=True).logits[0].float().cpu()
        except (AttributeError, TypeError, NotImplementedError) as error:
            raise self._unsupported() from error
