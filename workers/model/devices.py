"""Moving data to a model's devices, and their memory."""

import gc

import numpy as np
import psutil
import torch
from torch import Tensor

_OUT_OF_MEMORY = ("out of memory", "t allocate memory", "_status_alloc_failed")


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """An array on a device, to be read and not written. On CUDA the host does not wait for the copy."""
    host = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if device.type != "cuda":
        return host.to(device)
    return torch.empty(values.shape, dtype=host.dtype, pin_memory=True).copy_(host).to(device, non_blocking=True)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in text for each in _OUT_OF_MEMORY)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
