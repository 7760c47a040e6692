"""Panels of coloured cells: a heat map, and a matrix of scores."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from streambank.analysis.plots.canvas import MARGINS, TOKENS_PER_INCH, Plot, literal
from streambank.analysis.plots.meanings import axis_label, chance_of, is_exact
from streambank.analysis.plots.names import has_token_text

SIGNIFICANT = 0.05
MOST_WRITTEN = 100  # cells of a matrix that have room for their numbers
MOST_COLUMNS = 300  # of a heat map; more are narrower than a pixel
DIGITS_PER_INCH = 13  # of upright labels, with a space after each label
ROWS_PER_INCH = 6  # whose labels do not touch
DARK = 0.5  # a colour of less luminance needs white ink


def draw_heatmap(ax: Any, result: xr.Dataset, metric: str, dims: tuple[str, ...], scale: np.ndarray) -> None:
    """`dims` go up and across. The colours span the values in `scale`."""
    up, across = dims

    def arranged(values: xr.DataArray) -> xr.DataArray:
        return (values if across in values.dims else values.expand_dims({across: [""]})).transpose(up, across)

    values, colours = arranged(result[metric]), _colours(scale, chance_of(result, metric))
    exact = arranged(is_exact(result, metric)).values
    outlined = exact & ~exact.all()
    ax.set_facecolor("0.8")  # where there is no value; white is no effect
    if values.sizes[across] > MOST_COLUMNS:
        image = _draw_narrow_cells(ax, values.values, outlined, colours)
    else:
        image = ax.imshow(values.values, aspect="auto", origin="lower", interpolation="nearest", **colours)
        boxes = [Rectangle((column - 0.5, row - 0.5), 1, 1) for row, column in np.argwhere(outlined)]
        ax.add_collection(PatchCollection(boxes, facecolor="none", edgecolor="black", linewidth=0.9), autolim=False)
    if f"{metric}_p_value" in result:
        rows, columns = np.nonzero(arranged(result[f"{metric}_p_value"]).values <= SIGNIFICANT)
        ax.scatter(columns, rows, s=12, color="white", edgecolors="black", linewidths=0.6)
    _label_cells(ax, values)
    _add_colour_bar(ax, image, result, metric)


def draw_matrix(ax: Any, result: xr.Dataset, metric: str, scale: np.ndarray) -> None:
    """Scores by the set that a probe was trained on, and the set that it was tested on."""
    values = result[metric].transpose("train", "test")
    image = ax.imshow(values.values, aspect="auto", **_colours(scale, chance_of(result, metric)))
    if values.size <= MOST_WRITTEN:
        for (row, column), value in np.ndenumerate(values.values):
            luminance = np.dot(image.to_rgba(value)[:3], [0.3, 0.59, 0.11])
            ink = "white" if luminance < DARK and not np.isnan(value) else "black"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=ink)
    _label_cells(ax, values)
    ax.set(xlabel="tested on", ylabel="trained on")
    _add_colour_bar(ax, image, result, metric)


def _colours(scale: np.ndarray, chance: float | None) -> dict[str, Any]:
    """White is chance, or 0 if some values are below it."""
    known = scale[np.isfinite(scale)]
    low, high = known.min(initial=np.inf), known.max(initial=-np.inf)
    if chance or low < 0:
        centre = chance or 0
        reach = abs(known - centre).max(initial=0) or 0.5
        return {"cmap": "RdBu_r", "vmin": centre - reach, "vmax": centre + reach}
    return {"cmap": "viridis", "vmin": low, "vmax": high} if low < high else {"cmap": "viridis"}


def _add_colour_bar(ax: Any, image: Any, result: xr.Dataset, metric: str) -> None:
    label, chance = axis_label(result, metric), chance_of(result, metric)
    bar = ax.figure.colorbar(image, ax=ax, label=f"{label} (dashes: chance)" if chance else label)
    if chance:
        bar.ax.axhline(chance, color="black", linestyle="--", linewidth=0.8)


def _draw_narrow_cells(ax: Any, grid: np.ndarray, outlined: np.ndarray, colours: dict[str, Any]) -> Any:
    """As squares that overlap, with the largest on top: an image would drop most of them."""
    cells = np.unravel_index(np.argsort(abs(np.nan_to_num(grid)), axis=None), grid.shape)
    edges = np.outer(outlined[cells], [0, 0, 0, 1])  # black, or clear
    marks = {"marker": "s", "s": 20, "linewidths": 0.6, "rasterized": True}
    return ax.scatter(cells[1], cells[0], c=grid[cells], edgecolors=edges, **marks, **colours)


def _label_cells(ax: Any, values: xr.DataArray) -> None:
    down, across = map(str, values.dims)
    labels = [literal(label) for label in values[across].values]
    if values[across].dtype.kind in "if":
        label_columns(ax, labels, DIGITS_PER_INCH / (max(map(len, labels)) + 1))
    elif has_token_text(values, across):
        label_columns(ax, labels, TOKENS_PER_INCH, rotation=90, fontsize=8)
    else:
        label_columns(ax, labels, TOKENS_PER_INCH, rotation=60, ha="right", rotation_mode="anchor")
    label_rows(ax, values[down].values)
    ax.set(xlabel="token" if has_token_text(values, across) else literal(across), ylabel=literal(down))


def label_columns(ax: Any, labels: list[str], per_inch: float, **style: Any) -> None:
    """Every column or, if they don't fit, every second, third and so on."""
    inches = ax.bbox.width / ax.figure.dpi
    if isinstance(ax.figure, Plot):  # its layout, which comes later, leaves narrower margins than it has now
        inches = max(inches, ax.figure.get_figwidth() / ax.get_gridspec().ncols - MARGINS)
    ticks = _spaced(len(labels), inches * per_inch)
    ax.set_xticks(ticks, [labels[at] for at in ticks], **style)


def label_rows(ax: Any, labels: np.ndarray) -> None:
    ticks = _spaced(len(labels), ROWS_PER_INCH * ax.bbox.height / ax.figure.dpi)
    ax.set_yticks(ticks, [literal(labels[at]) for at in ticks])


def _spaced(count: int, most: float) -> range:
    return range(0, count, -(-count // max(1, round(most))))
