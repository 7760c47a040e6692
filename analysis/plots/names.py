"""The names of cells and tokens, in titles, legends and ticks."""

from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.plots.canvas import drawable, literal
from streambank.analysis.tables import TOKEN_TEXT

LONGEST_TOKEN = 24  # letters; a longer label would leave its panel no room


def cell_name(dim: str, label: Any) -> str:
    """A name speaks for itself; a number needs its dimension."""
    if dim in ("position", "target", "condition") and isinstance(label, str):
        return literal(label)
    if (dim, label) == ("layer", "all"):  # a knockout's window
        return "all layers"
    return literal(f"{dim} {label:g}" if isinstance(label, float | np.floating) else f"{dim} {label}")


def has_token_text(values: xr.Dataset | xr.DataArray, dim: str) -> bool:
    return TOKEN_TEXT in values.coords and values[TOKEN_TEXT].dims == (dim,)


def token_label(text: str) -> str:
    """Without the spaces around it; a token of spaces alone has a dot for each."""
    shown = drawable(text.strip(" ")) or "·" * len(text)
    return shown if len(shown) <= LONGEST_TOKEN else shown[: LONGEST_TOKEN - 1] + "…"


def with_token_labels(result: xr.Dataset) -> xr.Dataset:
    """With each position named for its token's text and its number, if the text is known."""
    if TOKEN_TEXT not in result.coords or "position" not in result.coords:
        return result
    if result[TOKEN_TEXT].dims != result.position.dims:
        return result
    numbers = [str(label).removeprefix("tokens[").removesuffix("]") for label in np.ravel(result.position)]
    labels = [f"{token_label(text)} ({number})" for text, number in zip(np.ravel(result[TOKEN_TEXT]), numbers)]
    return result.assign_coords(
        position=(result.position.dims, np.array(labels, object).reshape(result.position.shape))
    )
