"""What goes in one panel: lines by layer, bars, a heat map, a matrix or a reliability curve."""

from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from streambank.analysis.plots.canvas import COLOURS

_UNITS = {"r2": "R²", "auroc": "AUROC"}
SIGNIFICANT = 0.05
MOST_WRITTEN = 100  # cells of a matrix that have room for their numbers
MOST_COLUMNS = 300  # of a heat map; more are narrower than a pixel


def is_exact(result: xr.Dataset, metric: str) -> xr.DataArray:
    """For each of a metric's values, whether it comes from an exact run."""
    values, exact = result[metric], result.coords.get("exact", xr.DataArray(True))
    exact = exact.all([dim for dim in exact.dims if dim not in values.dims])
    return exact.broadcast_like(values).transpose(*values.dims)


def axis_label(result: xr.Dataset, metric: str) -> str:
    label = metric.replace("_", " ") + " (%)" * metric.endswith("recovery")
    if not (exact := is_exact(result, metric)).all():
        label += " (partly estimated)" if exact.any() else " (estimated)"
    if "metric" in result.coords and "target" in result.coords and metric != "p_value":
        unit = _UNITS[result.metric.item()]
        return f"{unit} for {result.target.item()}" if metric == "score" else f"{label} ({unit})"
    return label


def _error_range(result: xr.Dataset, metric: str) -> tuple[Any, Any]:
    error = result.get(f"{metric}_se", 0)
    return result.get(f"{metric}_low", result[metric] - error), result.get(f"{metric}_high", result[metric] + error)


def _control_range(result: xr.Dataset, metric: str) -> list[xr.DataArray]:
    return [result[name] for name in (f"{metric}_control_min", f"{metric}_control_max") if name in result]


def _draw_floor(span: Any, line: Any, result: xr.Dataset, metric: str) -> None:
    if f"{metric}_floor" in result and (floor := result[f"{metric}_floor"]).notnull().any():
        centre, size = float(result[f"clean_{metric}"].mean()) if f"clean_{metric}" in result else 0, float(floor.max())
        span(
            centre - size * (not metric.endswith("rate")),
            centre + size,
            color="0.8",
            zorder=0,
            label=f"noise floor ({size:.1g})",
        )
        line(centre, color="0.6", linewidth=0.6, zorder=0)
    if f"corrupt_{metric}" in result:
        line(float(result[f"corrupt_{metric}"].mean()), color="0.2", linewidth=0.8, linestyle=":", label="corrupt")


def draw_bars(ax: Any, result: xr.Dataset, metric: str, dim: str) -> None:
    values, (low, high) = result[metric], _error_range(result, metric)
    labels, places = [str(label) for label in result[dim].values], np.arange(result.sizes[dim])
    if f"{metric}_layer" in result:
        labels = [f"{label}\n(layer {layer})" for label, layer in zip(labels, result[f"{metric}_layer"].values)]
    errors = [values - low, high - values]
    fills = [COLOURS[4] if exact else "none" for exact in is_exact(result, metric).values]
    ax.barh(places, values, xerr=errors, color=fills, edgecolor=COLOURS[4], capsize=2, error_kw={"linewidth": 0.8})
    if controls := _control_range(result, metric):
        least, most = (each.broadcast_like(values) for each in controls)
        ax.barh(places, most - least, 0.9, least, fill=False, hatch="////", edgecolor="0.4", linewidth=0)
    _draw_floor(ax.axvspan, ax.axvline, result, metric)
    ax.set_yticks(places, labels)
    margin = 0.5 if len(labels) > 1 else 1.5  # a lone bar would fill the panel
    ax.set(
        xlabel=axis_label(result, metric), ylabel=dim if any(labels) else "", ylim=(len(labels) - 1 + margin, -margin)
    )


def draw_lines(ax: Any, result: xr.Dataset, metric: str, hue: str, legend: bool = True) -> None:
    layers = result.layer.values.tolist()
    numeric = all(isinstance(layer, int) or layer == "embed" for layer in layers)
    x = np.array([-1 if layer == "embed" else layer for layer in layers] if numeric else range(len(layers)))
    order, count = np.argsort(x), result[metric].sizes.get(hue, 0)
    for i in range(count or 1):
        line = (result.isel({hue: i}) if count else result).isel(layer=order)
        style = _line_style(hue, result[hue].values, i) if count else {}
        (drawn,) = ax.plot(x[order], line[metric], marker="o", markersize=2.5, linewidth=1.3, **style)
        if not (exact := is_exact(line, metric).values).all():
            drawn.set(markersize=4, markerfacecolor="white")
            ax.plot(x[order][exact], line[metric].values[exact], "o", markersize=4, color=drawn.get_color())
        if len(x) > 1:
            ax.fill_between(x[order], *_error_range(line, metric), color=drawn.get_color(), alpha=0.15, linewidth=0)
        else:
            ax.vlines(x, *_error_range(line, metric), color=drawn.get_color())
        if controls := _control_range(line, metric):
            across = x[order] if len(x) > 1 else x + [-0.2, 0.2]
            hatching = {"facecolor": "none", "hatch": ("////", "\\\\\\\\")[i % 2], "linewidth": 0, "alpha": 0.4}
            ax.fill_between(
                across, *(np.resize(each, len(across)) for each in controls), edgecolor=drawn.get_color(), **hatching
            )
    _draw_floor(ax.axhspan, ax.axhline, result, metric)
    ax.set_xlim(x.min() - 0.5, x.max() + 0.5)
    if result[metric].isnull().all():
        ax.text(0.5, 0.5, "undefined", ha="center", color="0.4", transform=ax.transAxes)
    if numeric and len(x) > 1:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        ax.set_xticks(x, map(str, layers))
    ax.set(xlabel="layer" + " (-1 is embed)" * ("embed" in layers and len(x) > 1), ylabel=axis_label(result, metric))
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize=7.5, ncols=1 + count // 8)


def cell_name(dim: str, label: Any) -> str:
    """A name speaks for itself; a number needs its dimension."""
    if dim in ("position", "target", "condition"):
        return str(label)
    return f"{dim} {label:g}" if isinstance(label, float | np.floating) else f"{dim} {label}"


def _line_style(hue: str, labels: np.ndarray, i: int) -> dict[str, Any]:
    label = f" {cell_name(hue, labels[i])}"  # matplotlib leaves a label that starts with "_" out of the legend
    if labels.dtype.kind != "f":
        dashes = ["-", "--", ":"][i // len(COLOURS) % 3]
        return {"label": label, "color": COLOURS[i % len(COLOURS)], "linestyle": dashes}
    shade = 0.45 + 0.4 * abs(labels[i]) / (np.abs(labels).max() or 1)  # amounts get darker as they grow
    return {"label": label, "color": matplotlib.colormaps["Blues" if labels[i] > 0 else "Oranges"](shade)}


def draw_heatmap(ax: Any, result: xr.Dataset, metric: str, across: str, scale: np.ndarray | None = None) -> None:
    """The colours span the values in `scale`, or else the panel's own."""

    def by_layer(values: xr.DataArray) -> xr.DataArray:
        return (values if across in values.dims else values.expand_dims({across: [""]})).transpose("layer", across)

    values, label = by_layer(result[metric]), axis_label(result, metric)
    grid = values.values
    scale = grid if scale is None else scale
    low, high = np.nanmin(scale, initial=np.inf), np.nanmax(scale, initial=-np.inf)
    reach = max(-low, high)
    colours = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} if low < 0 else {"cmap": "viridis"}
    colours = {"vmin": low, "vmax": high, **colours} if low < high else colours
    exact = by_layer(is_exact(result, metric)).values
    outlined = exact & ~exact.all()
    if grid.shape[1] > MOST_COLUMNS:
        image = _draw_narrow_cells(ax, grid, outlined, colours)
    else:
        image = ax.imshow(grid, aspect="auto", origin="lower", interpolation="nearest", **colours)
        boxes = [Rectangle((column - 0.5, row - 0.5), 1, 1) for row, column in np.argwhere(outlined)]
        ax.add_collection(PatchCollection(boxes, facecolor="none", edgecolor="black", linewidth=0.9), autolim=False)
    ax.figure.colorbar(image, ax=ax, label=label)
    if f"{metric}_p_value" in result:
        rows, columns = np.nonzero(by_layer(result[f"{metric}_p_value"]).values <= SIGNIFICANT)
        ax.scatter(columns, rows, s=12, color="white", edgecolors="black", linewidths=0.6)
    _label_cells(ax, values)


def _draw_narrow_cells(ax: Any, grid: np.ndarray, outlined: np.ndarray, colours: dict[str, Any]) -> Any:
    """As squares that overlap, with the largest on top: an image would drop most of them."""
    cells = np.unravel_index(np.argsort(abs(np.nan_to_num(grid)), axis=None), grid.shape)
    edges = np.outer(outlined[cells], [0, 0, 0, 1])  # black, or clear
    marks = {"marker": "s", "s": 20, "linewidths": 0.6, "rasterized": True}
    return ax.scatter(cells[1], cells[0], c=grid[cells], edgecolors=edges, **marks, **colours)


def draw_matrix(ax: Any, values: xr.DataArray, label: str, limits: tuple[float, float]) -> None:
    """Scores by the set that a probe was trained on, and the set that it was tested on."""
    values = values.transpose("train", "test")
    image = ax.imshow(values.values, aspect="auto", cmap="viridis", vmin=limits[0], vmax=limits[1])
    ax.figure.colorbar(image, label=label)
    for (row, column), value in np.ndenumerate(values.values) if values.size <= MOST_WRITTEN else ():
        ink = "white" if image.norm(value) < 0.6 else "black"
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=ink)
    _label_cells(ax, values)
    ax.set(xlabel="tested on", ylabel="trained on")


def _label_cells(ax: Any, values: xr.DataArray) -> None:
    down, across = values.dims
    slant = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if values[across].dtype.kind not in "if" else {}
    for set_ticks, dim, most, turn in (
        (ax.set_xticks, across, 30 if slant or values.sizes[across] <= 30 else 8, slant),
        (ax.set_yticks, down, 16, {}),
    ):
        ticks = np.arange(0, values.sizes[dim], -(-values.sizes[dim] // most))
        set_ticks(ticks, map(str, values[dim].values[ticks]), **turn)
    ax.set(xlabel=across, ylabel=down)


def draw_reliability(curve: Any, counts: Any, result: xr.Dataset) -> None:
    curve.plot([0, 1], [0, 1], color="0.7", linestyle="--", linewidth=1)
    seen = result.isel(bin=result["count"].values > 0)
    low, high = _error_range(seen, "accuracy")
    errors = [seen.accuracy - low, high - seen.accuracy]
    curve.errorbar(seen.mean_confidence, seen.accuracy, errors, marker="o", markersize=4, capsize=2)
    title = f"ECE {float(result.ece):.2f}, AUROC {float(result.auroc):.2f}, n = {int(result.n):,}"
    curve.set(xlabel="confidence", ylabel="accuracy", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), title=title)
    counts.bar(result.bin, result["count"], width=0.9 / result.sizes["bin"])
    counts.set(xlabel="confidence", ylabel="trials", xlim=(0, 1))
