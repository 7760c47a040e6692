"""Loading a model's weights on a worker."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from streambank.errors import StreambankError, listing
from streambank.workers.model.checkpoints import folder_revision
from streambank.workers.model.devices import is_out_of_memory
from streambank.workers.model.spec import ModelSpec, auto_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("streambank")
_TOO_BIG = "Raise gpus_per_worker, or use bfloat16."


def load_model(spec: ModelSpec, gpus: int) -> "PreTrainedModel":
    if spec.loaded is not None:
        if offloaded := _offloaded(spec.loaded):
            log.warning("Parts of this model are offloaded from the GPU, which is slow: %s.", listing(offloaded, 3))
        return spec.loaded
    is_folder = spec.revision.startswith("content-")
    if is_folder and (not os.path.isdir(spec.name) or folder_revision(Path(spec.name)) != spec.revision):
        raise StreambankError(
            f"This worker lacks {spec.name}, or has other weights there. Use a hub name or a shared folder."
        )
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None and os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        log.warning("This worker was given a GPU that torch can't use, so %s runs on the CPU.", spec.name)
    placement = "auto" if device and gpus > 1 else device
    try:
        with _no_progress_bar():
            model, report = auto_class(spec.config()).from_pretrained(
                spec.name, dtype=spec.dtype, device_map=placement, output_loading_info=True, **spec.options
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise StreambankError(f"{spec.name} does not fit in memory. {_TOO_BIG}") from error
        raise StreambankError(f"The weights of {spec.name} did not load: {str(error).splitlines()[0]}") from error
    if report["missing_keys"]:
        raise StreambankError(
            f"The checkpoint of {spec.name} is missing weights, which would be left random: "
            f"{listing(sorted(report['missing_keys']), 5)}. Use a complete causal language model."
        )
    if device and (offloaded := _offloaded(model, expected=True)):
        raise StreambankError(
            f"{spec.name} does not fit on {gpus} GPUs: {listing(offloaded, 3)} would run on the CPU. {_TOO_BIG}"
        )
    return model


def _offloaded(model: "PreTrainedModel", expected: bool = False) -> list[str]:
    """The weights that are not on an accelerator, if others are, or all are `expected` to be."""
    on_host = {name: weight.device.type in ("cpu", "meta") for name, weight in model.named_parameters()}
    return [name for name in on_host if on_host[name]] if expected or not all(on_host.values()) else []


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    from transformers.utils import logging as hf_logging

    was_on = hf_logging.is_progress_bar_enabled()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            hf_logging.enable_progress_bar()
