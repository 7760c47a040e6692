"""Line plots by layer, heat maps and reliability plots."""

import io
from collections.abc import Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from streambank.errors import StreambankError, listing

STYLE: Any = {
    "text.parse_math": False,  # labels are users' text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "streambank",
}
_DEFAULTS = (
    "score",
    "logit_diff_recovery",
    "expected_confidence_change",
    "number_change",
    "logit_diff_change",
    "top_token_change_rate",
)
_NAMES = {"r2": "R²", "auroc": "AUROC"}
_CELL = ("layer", "position", "strength", "target", "condition")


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
    figure = Plot(figsize=(max(3.9 * columns, 6.4), (height if count > 1 else 3.7) * rows + 0.3), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).ravel())
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def plot(
    result: xr.Dataset | xr.DataArray,
    metric: str | Sequence[str] | None = None,
    *,
    kind: str = "auto",
    path: Any = None,
) -> Plot:
    """Plot a probe grid, a sweep, a calibration, or any array over layers, and save it if `path` is given.

    `kind` is "lines", "heatmap" or "bars". Errors are a probe's 95% interval, or a sweep's standard error; the grey
    band is a sweep's noise floor. Several metrics get panels of their own.
    """
    if kind not in ("auto", "lines", "heatmap", "bars"):
        raise StreambankError(f"Unknown kind {kind!r}. Use 'lines', 'heatmap' or 'bars'.")
    if isinstance(result, xr.DataArray):
        metric = str(result.name or "value")
        result = result.to_dataset(name=metric)
    with matplotlib.rc_context(STYLE):
        if "ece" in result.data_vars:
            figure, axes = panels(2)
            draw_reliability(axes[0], axes[1], result)
        else:
            metric = metric or next((name for name in _DEFAULTS if name in result.data_vars), "")
            figure = _plot_cells(result, [metric] if isinstance(metric, str) else metric, kind)
    if path is not None:
        figure.write(path)
    return figure


def _plot_cells(result: xr.Dataset, metrics: Sequence[str], kind: str) -> Plot:
    known = [name for name, value in result.data_vars.items() if value.dims and set(value.dims) <= set(_CELL)]
    if unknown := [metric for metric in metrics if metric not in known]:
        main = [name for name in known if not str(name).endswith(("_se", "_low", "_high", "_floor"))]
        raise StreambankError(
            f"Can't plot {unknown[0]!r}. Choose from: {listing(main, 40)}; or reduce it over trials first."
        )
    if result.sizes.get("layer") == 1 and kind in ("auto", "bars") and result[metrics[0]].ndim > 1:
        result = result.squeeze("layer")
    values = result[metrics[0]]
    if kind == "auto":
        kind = "bars" if "layer" not in values.dims else "heatmap" if values.sizes.get("position", 0) > 10 else "lines"
    if kind != "bars" and "layer" not in values.dims:
        raise StreambankError(f"{metrics[0]!r} has no layers to plot along. Use kind='bars'.")
    # Within a panel go the strengths or conditions if there are several; else the positions.
    hue = next((dim for dim in ("strength", "condition") if values.sizes.get(dim, 0) > 1), "position")
    if kind == "bars" and hue not in values.dims:
        hue = str(values.dims[0])
    inside = {"heatmap": ("layer", "position"), "lines": ("layer", hue), "bars": (hue,)}[kind]
    split = [str(dim) for dim in values.dims if dim not in inside]
    cells = [dict(zip(split, at)) for at in np.ndindex(*(values.sizes[dim] for dim in split))]
    stacked = len(cells) > 1 and len(metrics) > 1
    alike = kind == "lines" and "target" not in split
    shared = "row" if alike and stacked else alike and len(metrics) == 1
    figure, axes = panels(len(cells) * len(metrics), len(cells) if stacked else None, sharey=shared)
    for ax, (metric, cell) in zip(axes, product(metrics, cells)):
        part = result.isel(cell)
        ax.set_title(
            ", ".join(
                f"{dim} {part[dim].item()}" if dim in ("strength", "layer") else str(part[dim].item()) for dim in cell
            )
        )
        if kind == "heatmap":
            draw_heatmap(ax, part[metric], axis_label(part, metric))
        elif kind == "bars":
            draw_bars(ax, part, metric, hue)
        else:
            draw_lines(ax, part, metric, hue, legend=ax is axes[0])
    for ax in axes:
        if np.ptp(limits := ax.get_ylim()) < 1e-12:  # flat lines would otherwise get an axis of rounding errors
            ax.set_ylim(limits[0] - 0.05, limits[0] + 0.05)
    return figure


def _error_range(result: xr.Dataset, metric: str) -> tuple[Any, Any]:
    error = result.get(f"{metric}_se", 0)
    return result.get(f"{metric}_low", result[metric] - error), result.get(f"{metric}_high", result[metric] + error)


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
        line(float(result[f"corrupt_{metric}"].mean()), color="C3", linewidth=0.8, linestyle=":", label="corrupt")


def draw_bars(ax: Any, result: xr.Dataset, metric: str, dim: str) -> None:
    values, (low, high) = result[metric], _error_range(result, metric)
    labels = [str(label) for label in result[dim].values]
    if f"{metric}_layer" in result:
        labels = [f"{label}\n(layer {layer})" for label, layer in zip(labels, result[f"{metric}_layer"].values)]
    ax.barh(range(len(labels)), values, xerr=[values - low, high - values], capsize=2, error_kw={"linewidth": 0.8})
    _draw_floor(ax.axvspan, ax.axvline, result, metric)
    ax.set_yticks(range(len(labels)), labels)
    ax.set(xlabel=axis_label(result, metric), ylim=(len(labels) - 0.5, -0.5))


def axis_label(result: xr.Dataset, metric: str) -> str:
    label = metric.replace("_", " ") + " (%)" * metric.endswith("recovery")
    if "metric" in result.coords and "target" in result.coords and metric != "p_value":
        unit = _NAMES[result.metric.item()]
        return f"{unit} for {result.target.item()}" if metric == "score" else f"{label} ({unit})"
    return label


def draw_lines(ax: Any, result: xr.Dataset, metric: str, hue: str, legend: bool = True) -> None:
    layers = result.layer.values.tolist()
    numeric = all(isinstance(layer, int) or layer == "embed" for layer in layers)
    x = np.array([-1 if layer == "embed" else layer for layer in layers] if numeric else range(len(layers)))
    order, count = np.argsort(x), result[metric].sizes.get(hue, 0)
    for i in range(count or 1):
        line = (result.isel({hue: i}) if count else result).isel(layer=order)
        style = _line_style(hue, result[hue].values, i) if count else {}
        (drawn,) = ax.plot(x[order], line[metric], marker="o", markersize=2.5, linewidth=1.3, **style)
        if len(x) > 1:
            ax.fill_between(x[order], *_error_range(line, metric), color=drawn.get_color(), alpha=0.15, linewidth=0)
        else:
            ax.vlines(x, *_error_range(line, metric), color=drawn.get_color())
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


def _line_style(hue: str, labels: np.ndarray, i: int) -> dict[str, Any]:
    if hue != "strength":
        return {"label": f" {labels[i]}", "color": f"C{i % 10}", "linestyle": ["-", "--", ":"][i // 10 % 3]}
    shade = 0.45 + 0.5 * abs(labels[i]) / (np.abs(labels).max() or 1)
    return {
        "label": f"strength {labels[i]:g}",
        "color": matplotlib.colormaps["Greens" if labels[i] > 0 else "Reds"](shade),
    }


def draw_heatmap(ax: Any, values: xr.DataArray, label: str) -> None:
    values = (values if "position" in values.dims else values.expand_dims(position=[""])).transpose("layer", "position")
    grid = values.values
    low, high = np.nanmin(grid, initial=np.inf), np.nanmax(grid, initial=-np.inf)
    reach = max(-low, high)
    colours = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} if low < 0 else {"cmap": "viridis"}
    ax.figure.colorbar(ax.imshow(grid, aspect="auto", origin="lower", interpolation="nearest", **colours), label=label)
    for set_ticks, dim, most in ((ax.set_xticks, "position", 30), (ax.set_yticks, "layer", 16)):
        ticks = np.arange(0, values.sizes[dim], -(-values.sizes[dim] // most))
        turn = (
            {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
            if values[dim].dtype.kind != "i" and dim == "position"
            else {}
        )
        set_ticks(ticks, map(str, values[dim].values[ticks]), **turn)
    ax.set(xlabel="position", ylabel="layer")


def draw_reliability(curve: Any, counts: Any, result: xr.Dataset) -> None:
    curve.plot([0, 1], [0, 1], color="0.7", linestyle="--", linewidth=1)
    seen = result.isel(bin=result["count"].values > 0)
    curve.errorbar(seen.mean_confidence, seen.accuracy, seen.accuracy_se, marker="o", markersize=4, capsize=2)
    title = f"ECE {float(result.ece):.2f}, AUROC {float(result.auroc):.2f}, n = {int(result.n):,}"
    curve.set(xlabel="confidence", ylabel="accuracy", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), title=title)
    counts.bar(result.bin, result["count"], width=0.9 / result.sizes["bin"])
    counts.set(xlabel="confidence", ylabel="trials", xlim=(0, 1))
