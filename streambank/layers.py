"""What a negative layer number means. This module imports only our errors."""

from numbers import Integral
from typing import Any

from streambank.errors import StreambankError


def layer_label(layer: Any, depth: int) -> Any:
    """A block's number from 0, counting negative numbers back from the model's last block. Names stay as they are."""
    if not isinstance(layer, Integral):
        return layer
    if isinstance(layer, bool) or not -depth <= int(layer) < depth:
        raise StreambankError(
            f"There is no layer {layer}. This model has 0 to {depth - 1}, or -{depth} to -1 from the end, and 'embed'."
        )
    return int(layer) % depth
