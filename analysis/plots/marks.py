"""What goes in one panel: lines by layer, bars, or a reliability curve."""

from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.ticker import MaxNLocator

from streambank.analysis.plots.canvas import COLOURS, MARKERS, WIDEST, literal
from streambank.analysis.plots.meanings import axis_label, chance_of, interval, is_exact
from streambank.analysis.plots.names import cell_name, has_token_text

BARS_PER_INCH = 6  # whose labels do not touch
FLOOR = "noise floor"
FLOOR_COLOUR = "#F0E442"  # Okabe and Ito's yellow; bands that overlap look grey
UNEDITED = {"color": "0.2", "linewidth": 0.8, "linestyle": "-.", "label": "unedited"}
SIGNED = ("_change", "_recovery", "_effect", "unique", "shared")  # the endings of metrics that are read against 0


def _control_range(result: xr.Dataset, metric: str) -> list[xr.DataArray]:
    return [result[name] for name in (f"{metric}_control_min", f"{metric}_control_max") if name in result]


def _draw_references(span: Any, line: Any, result: xr.Dataset, metric: str) -> None:
    """What a value is read against: chance, the unedited pass with its noise floor, and the corrupt pass."""
    if chance := chance_of(result, metric):
        line(chance, color="0.2", linewidth=0.8, linestyle="--", label="chance")
    clean = float(result[f"clean_{metric}"].mean()) if f"clean_{metric}" in result else None
    if clean is not None:
        line(clean, **UNEDITED)
    elif metric.endswith(SIGNED) or f"{metric}_floor" in result:
        line(0, color="0.6", linewidth=0.6, zorder=0)
    if f"{metric}_floor" in result and result[f"{metric}_floor"].notnull().any():
        centre, size = clean or 0, float(result[f"{metric}_floor"].max())
        below = 0 if metric.endswith("rate") else size
        span(centre - below, centre + size, color=FLOOR_COLOUR, linewidth=0, zorder=0, label=f"{FLOOR} ({size:.1g})")
    if f"corrupt_{metric}" in result:
        line(float(result[f"corrupt_{metric}"].mean()), color="0.2", linewidth=0.8, linestyle=":", label="corrupt")


def bars_height(count: int) -> float:
    """Of a panel, in inches."""
    return min(1.3 + max(count / BARS_PER_INCH, 0.4 * min(count, 5)), WIDEST)


def draw_bars(ax: Any, result: xr.Dataset, metric: str, dim: str) -> None:
    values, (low, high) = result[metric], interval(result, metric)
    labels, places = [literal(label) for label in result[dim].values], np.arange(result.sizes[dim])
    if f"{metric}_layer" in result:
        labels = [f"{label}\n(layer {layer})" for label, layer in zip(labels, result[f"{metric}_layer"].values)]
    errors = [values - low, high - values]
    fills = [COLOURS[4] if exact else "none" for exact in is_exact(result, metric).values]
    ax.barh(places, values, xerr=errors, color=fills, edgecolor=COLOURS[4], capsize=2, error_kw={"linewidth": 0.8})
    if controls := _control_range(result, metric):
        least, most = (each.broadcast_like(values) for each in controls)
        ax.barh(places, most - least, 0.9, least, fill=False, hatch="////", edgecolor="0.4", linewidth=0)
    _draw_references(ax.axvspan, ax.axvline, result, metric)
    if metric.endswith("_recovery"):
        ax.axvline(100, **UNEDITED)
    ax.use_sticky_edges = False  # or a bar would end at the panel's edge
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))  # more would touch, with many decimals
    ax.set_yticks(places, labels)
    margin = 0.5 if len(labels) > 1 else 0.8  # a lone bar would fill the panel
    name = "token" if has_token_text(result, dim) else literal(dim)
    ax.set(xlabel=axis_label(result, metric), ylabel=name * any(labels), ylim=(len(labels) - 1 + margin, -margin))


def draw_lines(ax: Any, result: xr.Dataset, metric: str, hue: str) -> None:
    layers = result.layer.values.tolist()
    numeric = all(isinstance(layer, int) or layer == "embed" for layer in layers)
    x = np.array([-1 if layer == "embed" else layer for layer in layers] if numeric else range(len(layers)))
    ordered = result.isel(layer=np.argsort(x))
    if hue in result[metric].dims:
        for i in range(result.sizes[hue]):
            style = _line_style(hue, result[hue].values, i)
            _draw_line(ax, np.sort(x), ordered.isel({hue: i}), metric, style, hatch="/\\"[i % 2])
    else:
        _draw_line(ax, np.sort(x), ordered, metric, {"color": COLOURS[0], "marker": MARKERS[0]}, hatch="/")
    _draw_references(ax.axhspan, ax.axhline, result, metric)
    ax.set_xlim(x.min() - 0.5, x.max() + 0.5)
    if result[metric].isnull().all():
        ax.text(0.5, 0.5, "undefined", ha="center", color="0.4", transform=ax.transAxes)
    if numeric and len(x) > 1:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    else:
        ax.set_xticks(x, map(literal, layers))
    ax.set(xlabel="layer" + " (-1 is embed)" * ("embed" in layers and len(x) > 1), ylabel=axis_label(result, metric))


def _draw_line(ax: Any, x: np.ndarray, line: xr.Dataset, metric: str, style: dict[str, Any], hatch: str) -> None:
    """One line, its band, and its controls' range."""
    colour, exact = style["color"], is_exact(line, metric).values
    (drawn,) = ax.plot(x, line[metric], markersize=3, linewidth=1.3, **style)
    if not exact.all():
        drawn.set(markersize=4, markerfacecolor="white")
        ax.plot(x[exact], line[metric].values[exact], style["marker"], markersize=4, color=colour)
    if len(x) > 1:
        ax.fill_between(x, *interval(line, metric), color=colour, alpha=0.15, linewidth=0)
    else:
        ax.vlines(x, *interval(line, metric), color=colour)
    if controls := _control_range(line, metric):
        across = x if len(x) > 1 else x + [-0.2, 0.2]
        least, most = (np.resize(each, len(across)) for each in controls)
        ax.fill_between(
            across, least, most, edgecolor=colour, facecolor="none", hatch=hatch * 4, linewidth=0, alpha=0.4
        )


def _line_style(hue: str, labels: np.ndarray, i: int) -> dict[str, Any]:
    """Shapes differ as well as colours, for a page in grey."""
    # matplotlib leaves a label that starts with "_" out of the legend, so each starts with a space
    style = {"label": f" {cell_name(hue, labels[i])}", "marker": MARKERS[i % len(MARKERS)]}
    if labels.dtype.kind != "f":
        return style | {"color": COLOURS[i % len(COLOURS)], "linestyle": ["-", "--", ":"][i // len(COLOURS) % 3]}
    shade = 0.35 + 0.5 * abs(labels[i]) / (np.abs(labels).max() or 1)  # amounts get darker as they grow
    return style | {"color": matplotlib.colormaps["Blues" if labels[i] > 0 else "Oranges"](shade)}


def draw_reliability(curve: Any, counts: Any, result: xr.Dataset) -> None:
    curve.plot([0, 1], [0, 1], color="0.7", linestyle="--", linewidth=1)
    seen = result.isel(bin=result["count"].values > 0)
    low, high = interval(seen, "accuracy")
    errors = [seen.accuracy - low, high - seen.accuracy]
    curve.errorbar(seen.mean_confidence, seen.accuracy, errors, marker="o", markersize=4, capsize=2, color=COLOURS[0])
    title = f"ECE {float(result.ece):.2f}, AUROC {float(result.auroc):.2f}, n = {int(result.n):,}"
    curve.set(xlabel="confidence", ylabel="accuracy", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), title=title)
    counts.bar(result.bin, result["count"], width=0.9 / result.sizes["bin"], color=COLOURS[0])
    counts.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    counts.set(xlabel="confidence", ylabel="trials", xlim=(0, 1))
