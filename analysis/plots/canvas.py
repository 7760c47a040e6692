"""The figure that plots are drawn on, and its style."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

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


def panels(count: int, columns: int | None = None, height: float = 3.0, **options: Any) -> tuple[Plot, list[Any]]:
    columns = columns or (count if count <= 3 else 2 if count == 4 else 3)
    rows = -(-count // columns)
    figure = Plot(figsize=(max(3.9 * columns, 6.4), (height if count > 1 else 3.7) * rows + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).ravel())
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]
