"""Faster ways to compute some of a model's modules, which differ from its own only in rounding."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

Forward = Callable[[Tensor], Tensor]
COPY_BYTES = 1 << 30  # the most for a second copy of the weights: free memory says nothing of a container's limit


def faster_forwards(model: nn.Module) -> list[tuple[nn.Module, Forward]]:
    modules = [module for module in model.modules() if "forward" not in module.__dict__]
    gelu = partial(nn.functional.gelu, approximate="tanh")  # one pass over memory in place of eight
    linears: list[Any] = [module for module in modules if _suits_onednn(module)] if _has_onednn() else []
    copy = sum(module.weight.nbytes for module in linears) < min(COPY_BYTES, psutil.virtual_memory().available // 8)
    return [
        *((module, gelu) for module in modules if type(module) is NewGELUActivation),
        *((module, _onednn(module, copy)) for module in linears),
    ]


def _has_onednn() -> bool:
    """These operators are private to torch, so a build may lack them."""
    names = "_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported"
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in names)


def _suits_onednn(module: Any) -> bool:
    if type(module) not in (nn.Linear, Conv1D) or type(module.weight) is not nn.Parameter:
        return False
    if module.weight.device.type != "cpu":
        return False
    dtype = module.weight.dtype
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(module: Any, copy: bool) -> Forward:
    """Torch's default float32 library runs at half oneDNN's rate on AMD cores.

    A copy of the weight in oneDNN's own layout saves rearranging it at every call.
    """
    weight = module.weight.detach() if type(module) is nn.Linear else module.weight.detach().t()
    if copy:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, weight, module.bias, "none", [], "")


def steady_memory() -> None:
    """Settings that keep a process's memory level from pass to pass. They change no result."""
    # oneDNN compiles a kernel for each shape, and by default keeps 1,024 of them. A pass uses a few dozen.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")
    # glibc keeps twice the largest freed block of under 32 MiB. With less, each block faults its temporaries in anew.
    np.empty(31 << 20, np.uint8)
