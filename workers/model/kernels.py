"""Faster ways to compute some of a model's modules, which differ from its own only in rounding."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from streambank.workers.model.widening import Linear, has_onednn, is_emulated, onednn_linear, widened_linear

Forward = Callable[[Tensor], Tensor]
COPY_BYTES = 1 << 30  # the most for a second copy of the weights: free memory says nothing of a container's limit
TYPICAL_ROWS = 1024  # of a pass on a CPU; oneDNN lays a weight out for a number of rows


def faster_forwards(model: nn.Module) -> list[tuple[nn.Module, Forward]]:
    modules = _unchanged(model)
    return [*_fused(modules), *_cpu_linears(modules)]


def differentiable_forwards(model: nn.Module) -> list[tuple[nn.Module, Forward]]:
    """The same, for a pass that is differentiated by its activations. oneDNN's own gradients are wrong."""
    modules = _unchanged(model)
    return [
        *_fused(modules),
        *(
            (module, partial(_Product.apply, widened_linear if widen else onednn_linear, weight, bias))
            for module, weight, bias, widen in _weights(modules)
        ),
    ]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, linear: Linear, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        context.transposed = lambda gradient: linear(gradient, weight.t(), None)
        return linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, context.transposed(gradients[0].contiguous())


def _unchanged(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "forward" not in module.__dict__]


def _fused(modules: list[nn.Module]) -> list[tuple[nn.Module, Forward]]:
    gelu = partial(nn.functional.gelu, approximate="tanh")  # one pass over memory in place of eight
    return [
        *((module, gelu) for module in modules if type(module) is NewGELUActivation),
        *((module, norm) for module in modules if (norm := _fused_norm(module))),
    ]


def _fused_norm(module: nn.Module) -> Forward | None:
    """One kernel in place of ten for an RMS norm on a GPU, if one of the two usual forms gives the module's result."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(weight, Tensor) or not isinstance(eps, float):
        return None
    if weight.device.type != "cuda" or weight.ndim != 1:
        return None
    shape, plain, offset = tuple(weight.shape), weight.detach(), 1 + weight.detach().float()

    def scaled(x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, shape, plain, eps)

    def scaled_about_one(x: Tensor) -> Tensor:  # Gemma's form; 1 + weight needs float32
        return nn.functional.rms_norm(x.float(), shape, offset, eps).to(x.dtype)

    sample = torch.linspace(-1, 3, len(weight), device=weight.device, dtype=weight.dtype)[None]
    expected = module.forward(sample)
    for form in (scaled, scaled_about_one):
        if torch.allclose(form(sample), expected, rtol=4 * torch.finfo(weight.dtype).eps, atol=0):
            return form
    return None


def _cpu_linears(modules: list[nn.Module]) -> list[tuple[nn.Module, Forward]]:
    """Torch's default float32 library runs at half oneDNN's rate on AMD cores.

    A copy of each weight in oneDNN's own layout, if there is room, saves rearranging or widening it at every call.
    """
    linears = _weights(modules)
    size = sum(4 * weight.numel() if widen else weight.nbytes for _, weight, _, widen in linears)
    copy = has_onednn() and size < min(COPY_BYTES, psutil.virtual_memory().available // 8)
    return [(module, _linear(weight, bias, widen, copy)) for module, weight, bias, widen in linears]


def _weights(modules: list[nn.Module]) -> list[tuple[nn.Module, Tensor, Tensor | None, bool]]:
    """The linear layers that we can speed up: each one's (output, input) weight, its bias, and whether to widen it."""
    found = []
    for module in modules:
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if type(module) in (nn.Linear, Conv1D) and type(weight) is nn.Parameter and weight.device.type == "cpu":
            matrix = weight.detach() if type(module) is nn.Linear else weight.detach().t()
            if (widen := is_emulated(weight.dtype, weight.device)) or has_onednn():
                found.append((module, matrix, None if bias is None else bias.detach(), widen))
    return found


def _linear(weight: Tensor, bias: Tensor | None, widen: bool, copy: bool) -> Forward:
    if not copy:
        return partial(widened_linear if widen else onednn_linear, weight=weight, bias=bias)
    if widen:
        wide = _linear(weight.float(), None if bias is None else bias.float(), widen=False, copy=True)
        return lambda x: wide(x.float()).to(x.dtype)
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
    return partial(onednn_linear, weight=laid_out, bias=bias)


def attention_kernels(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keep cuDNN out: it builds a plan for each new shape, in 55 to 440 ms, and our shapes rarely repeat."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def steady_memory() -> None:
    """Settings that keep a process's memory level from pass to pass. They change no result."""
    # oneDNN compiles a kernel for each shape, and by default keeps 1,024 of them. A pass uses a few dozen.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")
    # glibc keeps twice the largest freed block of under 32 MiB. With less, each block faults its temporaries in anew.
    np.empty(31 << 20, np.uint8)
