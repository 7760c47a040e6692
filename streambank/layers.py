"""The sites that a store can hold, and what a negative layer number means. This module imports only our errors."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from streambank.errors import StreambankError, listing

# Each site's dimensions, after trial, layer and position.
SITE_DIMS = {
    "resid": ("hidden",),
    "attn": ("hidden",),
    "mlp": ("hidden",),
    "heads": ("head", "head_dim"),
    "neurons": ("neuron",),
    "pattern": ("head", "token"),
}


def site_names(sites: Any) -> list[str]:
    """One site's name or several, each once and in the order of `SITE_DIMS`."""
    names = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    if not names or not all(isinstance(name, str) and name in SITE_DIMS for name in names):
        raise StreambankError(f"{sites!r} does not name stored sites. Choose from: {listing(SITE_DIMS)}.")
    return [name for name in SITE_DIMS if name in names]


def layer_label(layer: Any, depth: int) -> Any:
    """A block's number from 0, counting negative numbers back from the model's last block. Names stay as they are."""
    if not isinstance(layer, Integral):
        return layer
    if isinstance(layer, bool) or not -depth <= int(layer) < depth:
        raise StreambankError(
            f"There is no layer {layer}. This model has 0 to {depth - 1}, or -{depth} to -1 from the end, and 'embed'."
        )
    return int(layer) % depth
