"""The figure that plots are drawn on, and its style."""

import io
from collections.abc import Collection
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from streambank.errors import StreambankError, listing

MOST_PANELS = 60  # more can't be read, and take minutes to draw
# Okabe and Ito's colours, which readers with any common kind of colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
STYLE: Any = {
    "text.parse_math": False,  # labels are users' text
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "streambank",
}


class Plot(Figure):
    """A figure that shows itself in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.write(buffer, format="png")
        return buffer.getvalue()

    def write(self, path: Any, **options: Any) -> None:
        with matplotlib.rc_context(STYLE):
            self.savefig(path, dpi=130, **options)


def grid_cells(values: xr.DataArray, inside: Collection[str]) -> list[dict[str, int]]:
    """Where each panel is, along the dimensions that do not go `inside` one."""
    split = [str(dim) for dim in values.dims if dim not in inside]
    cells = [dict(zip(split, at)) for at in np.ndindex(*(values.sizes[dim] for dim in split))]
    if len(cells) > MOST_PANELS:
        raise StreambankError(f"This plot would have {len(cells)} panels. Select fewer along {listing(split)}.")
    return cells


def panels(
    count: int, columns: int | None = None, height: float = 3.0, given: Any = None, **options: Any
) -> tuple[Plot, list[Any]]:
    """A figure and its axes: new ones, unless the caller has `given` some."""
    if given is not None:
        axes = list(np.ravel(given))
        if len(axes) != count or not all(isinstance(ax, Axes) for ax in axes):
            raise StreambankError(f"This plot has {count} panels. Give that many axes as `ax`, or select fewer cells.")
        return axes[0].figure.figure, axes
    columns = columns or (count if count <= 3 else 2 if count == 4 else 3)
    rows = -(-count // columns)
    figure = Plot(figsize=(max(3.9 * columns, 6.4), (height if count > 1 else 3.7) * rows + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).ravel())
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]
