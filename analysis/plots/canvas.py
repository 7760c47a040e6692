"""The figure that plots are drawn on, its style, and its lettering."""

import io
from collections.abc import Collection
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from streambank.errors import StreambankError, listing

MOST_PANELS = 60  # more can't be read, and take minutes to draw
TOKENS_PER_INCH = 8  # whose labels do not touch
MARGINS = 1.8  # inches of a panel's width that go to its axis and its colour bar
WIDEST = 24  # inches; a longer prompt has only some of its tokens labelled
# Okabe and Ito's colours, which readers with any common kind of colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "o^sv"  # their number and the colours' have no common factor, so pairs of them repeat late
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # many journals refuse the default, Type 3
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


def literal(text: Any) -> str:
    """A user's text, as matplotlib must be given it to draw it as it is: no `$` starts a formula."""
    shown = drawable(str(text))
    return shown.replace("$", r"\$") if matplotlib.rcParams["text.parse_math"] else shown


def drawable(text: str) -> str:
    """With an escape for each character that is invisible, or that no font in use has."""
    if text.isascii() and text.isprintable():
        return text
    families = [font_manager.FontProperties(family=[name]) for name in matplotlib.rcParams["font.family"]]
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]

    def can_be_drawn(letter: str) -> bool:
        return letter.isprintable() and any(font.get_char_index(ord(letter)) for font in fonts)

    return "".join(letter if can_be_drawn(letter) else letter.encode("unicode_escape").decode() for letter in text)


def grid_cells(values: xr.DataArray, inside: Collection[str]) -> list[dict[str, int]]:
    """Where each panel is, along the dimensions that do not go `inside` one."""
    split = [str(dim) for dim in values.dims if dim not in inside]
    cells = [dict(zip(split, at)) for at in np.ndindex(*(values.sizes[dim] for dim in split))]
    if len(cells) > MOST_PANELS:
        raise StreambankError(f"This plot would have {len(cells)} panels. Select fewer along {listing(split)}.")
    return cells


def panels(
    count: int,
    columns: int | None = None,
    height: float | None = None,
    given: Any = None,
    tokens: int = 0,
    **options: Any,
) -> tuple[Plot, list[Any]]:
    """A figure and its axes: new ones, wide enough to name this many `tokens`, unless the caller has `given` some."""
    if given is not None:
        axes = list(np.ravel(given))
        if len(axes) != count or not all(isinstance(ax, Axes) for ax in axes):
            raise StreambankError(f"This plot has {count} panels. Give that many axes as `ax`, or select fewer cells.")
        return axes[0].figure.figure, axes
    width = float(np.clip(tokens / TOKENS_PER_INCH + MARGINS, 3.9, WIDEST))
    columns = columns or (1 if width > 6 else count if count <= 3 else 2 if count == 4 else 3)
    height = height or (3.0 if count > 1 else 3.7)
    rows = -(-count // columns)
    figure = Plot(figsize=(max(width * columns, 6.4), height * rows + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).ravel())
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]
