"""Half precision on a processor that has no instructions for it.

There, torch's half-precision products run at about a sixth of float32's rate. We widen their inputs to float32 and
round the result back. That is the arithmetic of a native product, which also sums in float32.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
TILE_VALUES = 1 << 20  # of a weight, widened at once: they stay in cache, and smaller tiles cost more in calls
FEW_ROWS = 3  # up to here a product is bound by reading the weight, and torch's own is the faster
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "conv1d", "scaled_dot_product_attention"}


def has_onednn() -> bool:
    """These operators are private to torch, so a build may lack them."""
    names = "_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported", "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in names)


@cache
def _is_native(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return has_onednn() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if not has_onednn() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    # oneDNN also claims bfloat16 on AVX-512 cores that only emulate it, at about half of float32's rate.
    return torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_avx512_bf16_supported()


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products in this dtype are to be widened."""
    return device.type == "cpu" and dtype in (torch.bfloat16, torch.float16) and not _is_native(dtype)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, with the weight widened a tile at a time."""
    outputs, inputs = weight.shape
    if x.numel() <= FEW_ROWS * inputs and weight.is_contiguous():
        return functional.linear(x, weight, bias)
    linear: Linear = onednn_linear if has_onednn() else functional.linear
    wide, step = x.float(), max(16, TILE_VALUES // inputs // 16 * 16)
    out = x.new_empty((*x.shape[:-1], outputs))
    for start in range(0, outputs, step):
        tile = slice(start, start + step)
        out[..., tile] = linear(wide, weight[tile].float(), None if bias is None else bias[tile].float())
    return out


def _widened_experts(x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """`grouped_mm`: the rows up to each offset meet one expert's weight."""
    out, stops = x.new_zeros((len(x), weights.shape[2])), offs.tolist()
    for weight, start, stop in zip(weights, [0, *stops], stops):
        if stop > start:
            out[start:stop] = widened_linear(x[start:stop], weight.t())
    return out


class _Widening(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        name, kwargs = func.__name__, kwargs or {}
        is_product = name in _PRODUCTS or name in ("linear", "_grouped_mm")
        if not is_product or types or not args or args[0].dtype != self.dtype or "out" in kwargs:
            return func(*args, **kwargs)
        if name == "linear":
            return widened_linear(*args, **kwargs)
        if name == "_grouped_mm":
            return _widened_experts(args[0], args[1], kwargs["offs"])
        named = {key: self._widen(value) for key, value in kwargs.items()}
        return func(*map(self._widen, args), **named).to(self.dtype)

    def _widen(self, value: Tensor) -> Tensor:
        return value.float() if isinstance(value, Tensor) and value.dtype == self.dtype else value


def widening(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Within this block, every product is widened if it needs to be. That costs a few microseconds a torch call."""
    return _Widening(dtype) if is_emulated(dtype, device) else contextlib.nullcontext()
