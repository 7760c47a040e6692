"""Stand-in GPUs: tensors that compute on the CPU, say that they are on a card, and keep CUDA's rules of placement.

They catch a tensor on the wrong device and take the GPU branches. They show nothing of kernels, streams or speed.
"""

import contextlib
import threading
from unittest import mock

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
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


class Cards(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        name = func.__self__.__name__ if name == "__get__" else name
        operands = tensors(args, kwargs)
        own = where(operands[0]) if operands else CPU
        if func is torch.device:
            return func(*args, **kwargs)
        if own != CPU and name in ("device", "is_cuda", "is_cpu"):
            return {"device": own, "is_cuda": True, "is_cpu": False}[name]
        if own != CPU and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert a tensor on {own} to NumPy")
        if name in ("to", "type_as", "cpu"):
            return move(*args, **kwargs | ({"device": CPU} if name == "cpu" else {}))
        kwargs.pop("pin_memory", None)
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
def cards():
    """Two stand-in GPUs, on this thread and those that it starts."""
    run = threading.Thread.run

    def run_with_cards(thread):
        with Cards():
            run(thread)

    streams = dict.fromkeys(["Stream", "stream", "current_stream"], mock.MagicMock())
    patched = {"mem_get_info": lambda *_: (1 << 30, 1 << 30), "is_current_stream_capturing": lambda: False}
    with (
        mock.patch.object(threading.Thread, "run", run_with_cards),
        mock.patch.multiple(torch.cuda, **patched, **streams),
        Cards(),
    ):
        yield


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
