"""Stand-in GPUs: tensors that compute on the CPU, say that they are on a card, and keep CUDA's rules.

They catch a tensor on the wrong device and a copy that does not wait for its values, take the GPU branches, and count
what would be slow on a real card. They show nothing of speed itself.
"""

import contextlib
import threading
from collections import Counter
from unittest import mock

import numpy as np
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
CARD_BYTES = 80 * 10**9
READ_BACK = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "allclose", "equal"}
ACROSS_DEVICES = {"copy_", "view_as", "expand_as", "is_same_size"}


def where(tensor):
    return tensor.__dict__.get("card", CPU)


def card(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def mark(value, device):
    if isinstance(value, torch.Tensor) and device.type == "cuda":
        value.card = device
    return value


def tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def require_together(name, operands):
    """CUDA lets only a CPU scalar join the tensors of a card."""
    found = {where(each) for each in operands if each.ndim or where(each) != CPU}
    if len(found) > 1:
        raise RuntimeError(f"{name} expected all tensors on one device, and found {sorted(map(str, found))}")
    return found.pop() if found else CPU


def move(tensor, *args, device=None, dtype=None, **_):
    for each in args:
        if isinstance(each, torch.Tensor):
            device, dtype = where(each), each.dtype
        elif isinstance(each, torch.dtype):
            dtype = each
        elif not isinstance(each, bool):
            device = each
    device = where(tensor) if device is None else card(device)
    return mark(tensor.to(dtype or tensor.dtype, copy=device != where(tensor)), device)


class Stream:
    """Work on a stream other than the default must first wait for an event that follows the work it reads."""

    current = threading.local()

    def __init__(self, device=None):
        self.device, self.waited_for = card(0 if device is None else device), {CPU}

    def record_event(self):
        return self.device

    def wait_event(self, event):
        self.waited_for.add(event)


@contextlib.contextmanager
def on_stream(stream):
    Stream.current.stream = stream
    try:
        yield
    finally:
        Stream.current.stream = None


def count_attention(counts, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    """What CUDA's kernels would make of a call, by the rules in torch's source."""
    counts["attention calls"] += 1
    is_half, is_grouped = query.dtype != torch.float32, query.shape[1] != key.shape[1]
    if is_causal:
        counts["causal calls"] += 1
        counts["refused causal calls"] += query.shape[2] != key.shape[2] or (is_grouped and not is_half)
    if attn_mask is not None:
        is_aligned = attn_mask.stride(-1) == 1 and all(step % 8 == 0 for step in attn_mask.stride()[:-1])
        counts["refused masked calls"] += is_grouped or attn_mask.dtype != query.dtype or not is_aligned
    if is_half and torch.backends.cuda.cudnn_sdp_enabled():
        counts["cuDNN plan", tuple(query.shape), tuple(key.shape)] = 1


def is_blocking(name, args, kwargs, own):
    """Whether the host would wait for the card, or for a copy to it."""
    if name in ("to", "cpu"):
        target = kwargs.get("device") or next((a for a in args[1:] if isinstance(a, str | torch.device)), own)
        target = CPU if name == "cpu" else card(target)
        is_async = kwargs.get("non_blocking") and getattr(args[0], "pinned", False)
        return (own == CPU) != (target == CPU) and not is_async
    if name in ("as_tensor", "tensor"):
        return own == CPU and card(kwargs.get("device") or CPU) != CPU
    if name in ("__getitem__", "__setitem__") and own != CPU:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        on_host = [isinstance(i, np.ndarray | list) or (torch.is_tensor(i) and where(i) == CPU) for i in indices]
        return any(on_host)
    return (name in READ_BACK and own != CPU) or (name == "copy_" and where(args[0]) != where(args[1]))


class Cards(TorchFunctionMode):
    def __init__(self, counts):
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        is_call, name = name not in ("__get__", "__len__"), func.__self__.__name__ if name == "__get__" else name
        operands = tensors(args, kwargs)
        own = where(operands[0]) if operands else CPU
        if func is torch.device:
            return func(*args, **kwargs)
        self.counts["torch calls"] += is_call
        self.counts["blocking copies"] += is_blocking(name, args, kwargs, own)
        stream = getattr(Stream.current, "stream", None)
        if is_call and stream and any(where(each) not in stream.waited_for for each in operands):
            raise RuntimeError(f"{name} on a second stream may run before its inputs have been computed")
        if kwargs.get("non_blocking") and name == "copy_" and own == CPU != where(args[1]):
            raise RuntimeError("the host could read this copy before it has arrived")
        if name == "scaled_dot_product_attention" and own != CPU:
            count_attention(self.counts, *args, **kwargs)
        if own != CPU and name in ("device", "is_cuda", "is_cpu"):
            return {"device": own, "is_cuda": True, "is_cpu": False}[name]
        if own != CPU and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert a tensor on {own} to NumPy")
        if func is torch.autograd.grad:  # a graph may span cards
            return tuple(mark(found, where(each)) for found, each in zip(func(*args, **kwargs), args[1]))
        if name in ("to", "type_as", "cpu"):
            return move(*args, **kwargs | ({"device": CPU} if name == "cpu" else {}))
        if kwargs.pop("pin_memory", None):
            found = func(*args, **kwargs)
            found.pinned = True
            return found
        if kwargs.get("device") is not None and (device := card(kwargs["device"])).type != "meta":
            found = func(*args, **kwargs | {"device": CPU})
            return mark(found.clone() if operands else found, device)
        if name in ("__getitem__", "__setitem__"):
            if any(where(index) not in (CPU, own) for index in tensors(args[1])):
                raise RuntimeError(f"indices must be on the CPU, or on {own} with the tensor")
            if not all(each is None or each is ... or isinstance(each, int | slice) for each in tree_leaves(args[1])):
                require_together("index_put_", [args[0], *tensors(args[2:])])
        elif name not in ACROSS_DEVICES:
            own = require_together(name, operands)
        found = func(*args, **kwargs)
        tree_map(lambda each: mark(each, own), found)
        return found


@contextlib.contextmanager
def cards(free=(1 << 30, 1 << 30)):
    """Two stand-in GPUs with this much memory free, on this thread and those that it starts. Gives their counts."""
    run, counts = threading.Thread.run, Counter()

    def run_with_cards(thread):
        with Cards(counts):
            run(thread)

    patched = {
        **{"Stream": Stream, "current_stream": Stream, "stream": on_stream},
        "mem_get_info": lambda device: (free[device.index], CARD_BYTES),
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": lambda *_: mock.Mock(memory_clock_rate=2.6e6, memory_bus_width=5120),
        "get_device_capability": lambda *_: (9, 0),
    }
    with (
        mock.patch.object(threading.Thread, "run", run_with_cards),
        mock.patch.multiple(torch.cuda, **patched),
        Cards(counts),
    ):
        yield counts


def place(model, blocks, count):
    """Put a model on one card, or split it over two with accelerate's own hooks, as `device_map` does."""
    for tensor in (*model.parameters(), *model.buffers()):
        mark(tensor, card(0))
    if count == 1:
        return model
    decoder = model.get_decoder()
    norms = [module for module in decoder.children() if "Norm" in type(module).__name__]
    late = [*blocks[len(blocks) // 2 :], norms[-1]]
    for module in late:
        for tensor in (*module.parameters(), *module.buffers()):
            mark(tensor, card(1))
    for module in [
        *blocks,
        *(each for each in decoder.children() if each is not blocks),
        model.get_output_embeddings(),
    ]:
        hook = AlignDevicesHook(execution_device=card(1 if module in late else 0))
        hook.init_hook = lambda module: module  # the weights are in place already
        add_hook_to_module(module, hook)
    return model
