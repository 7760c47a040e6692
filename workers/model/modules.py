"""The parts of a Hugging Face decoder that we touch, and changes that leave it as they found it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn

from streambank.errors import StreambankError
from streambank.workers.model.sites import LAYER_EMBEDDING, TOKEN_EMBEDDING, Site

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BlockOutput = Tensor | tuple[Tensor, ...] | list[Tensor]
Output = TypeVar("Output", bound=BlockOutput)
Change = tuple[object, str, object]  # an attribute's owner, its name, and another value for it
_ABSENT = object()


class Stop(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


def find_blocks(model: "PreTrainedModel") -> nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    for module in [*model.get_decoder().modules(), *model.modules()]:
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise StreambankError(
        f"{type(model).__name__} has no list of {depth} blocks, so its residual stream can't be found."
    )


def token_tables(model: "PreTrainedModel") -> dict[Site, nn.Module]:
    """Each module that looks a token's id up. Together they are all that the model knows of the token."""
    tables = {TOKEN_EMBEDDING: model.get_input_embeddings()}
    for name, module in model.named_modules():
        if name.endswith("embed_tokens_per_layer"):
            tables[LAYER_EMBEDDING] = module
    return tables


def mixes_tokens_outside_attention(blocks: nn.ModuleList) -> bool:
    return any(isinstance(module, nn.Conv1d) for module in blocks.modules())


def limits_experts(blocks: nn.ModuleList) -> bool:
    """Whether an expert may turn tokens away once it is full, so that a token's result depends on its batch."""
    return any("capacity" in name for module in blocks.modules() for name in vars(module))


def hidden_of(output: BlockOutput) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Output, hidden: Tensor) -> Output:
    """A block's output in the same form, with another residual stream."""
    form: BlockOutput = output
    return cast(Output, hidden if isinstance(form, Tensor) else type(form)([hidden, *form[1:]]))


@contextlib.contextmanager
def attributes(changes: Iterable[Change]) -> Iterator[None]:
    """Give objects other attributes for a while, such as another `forward`."""
    saved = []
    try:
        for owner, name, value in changes:
            saved.append((owner.__dict__, name, owner.__dict__.get(name, _ABSENT)))
            owner.__dict__[name] = value
        yield
    finally:
        for held, name, previous in reversed(saved):
            if previous is _ABSENT:
                del held[name]
            else:
                held[name] = previous


def attention_by(model: "PreTrainedModel", implementation: str) -> Change:
    """The change, for `attributes`, that gives a model another attention function."""
    return model.config.get_text_config(), "_attn_implementation_internal", implementation


@contextlib.contextmanager
def float32_head(model: "PreTrainedModel", targets: Tensor, rows: Tensor | slice = slice(None)) -> Iterator[None]:
    """Unembed the `targets` (row, target) of these rows in float32, ahead of any soft-capping or hook."""

    def refine(head: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.dtype == torch.float32 or type(head) is not nn.Linear or head.weight.is_meta:
            return output.float()
        output, wanted = output.float(), targets.to(output.device)
        own = rows if isinstance(rows, slice) else rows.to(output.device)
        exact = torch.einsum("rch,rh->rc", head.weight[wanted].float(), inputs[0][0, own].float())
        numbers = torch.arange(output.shape[1], device=output.device)[own]
        output[0, numbers[:, None], wanted] = exact if head.bias is None else exact + head.bias[wanted]
        return output

    with model.get_output_embeddings().register_forward_hook(refine, prepend=True):
        yield
