"""`sb.plot`: choosing a result's metric and form, and laying its cells out as panels."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import xarray as xr

from streambank.analysis.controls import control_dim
from streambank.analysis.metrics import SUFFIXES
from streambank.analysis.plots import maps, marks
from streambank.analysis.plots.canvas import STYLE, Plot, grid_cells, panels
from streambank.analysis.plots.names import cell_name, has_token_text, with_token_labels
from streambank.analysis.plots.notes import add_legend, add_notes, cell_notes, interval_notes
from streambank.analysis.plots.patterns import plot_patterns
from streambank.analysis.plots.units import MOST_BARS, UNITS, largest, unit_dim
from streambank.analysis.tables import DETAIL, as_result, with_exact
from streambank.errors import StreambankError, listing

KINDS = ("auto", "lines", "heatmap", "bars", "matrix")
MOST_LINES = 10  # in one panel; more make a heat map
MOST_MATRICES = 6  # more are easier to compare as lines
_TITLED = ("layer", "position", "head", "neuron", "strength")  # a title names these where one has been selected
_DEFAULTS = ("score", "logit_diff_recovery", "expected_confidence_change", "number_change", "logit_diff_change")
_DEFAULTS_BY_KIND = {
    "lens": ("logit_diff", "mean_choice_prob", "mean_top_prob"),
    "direct effects": ("mean_head_effect", "mean_mlp_effect", "mean_attn_effect", "mean_neuron_effect"),
}


def plot(
    result: xr.Dataset | xr.DataArray,
    metric: str | Sequence[str] | None = None,
    *,
    kind: str = "auto",
    path: Any = None,
    ax: Any = None,
) -> Plot:
    """Plot a probe grid, a sweep, a calibration, attention, or any array over layers; and save it if `path` is given.

    `kind` is "lines", "heatmap", "bars", or "matrix" for `sb.probe_transfer`. A note under the figure says what its
    bands are. Several metrics get panels of their own. `ax` is matplotlib's axes to draw on, one for each panel.
    """
    if kind not in KINDS:
        raise StreambankError(f"Unknown kind {kind!r}. Use one of: {listing(KINDS[1:])}.")
    if isinstance(result, xr.DataArray):
        metric = str(result.name or "value")
    result = as_result(result)
    with matplotlib.rc_context(STYLE):
        if "ece" in result.data_vars:
            figure, axes = panels(2, given=ax)
            marks.draw_reliability(axes[0], axes[1], result)
            notes = [*interval_notes(result, ["accuracy"], "Whiskers"), "Dashes are perfect calibration."]
        elif metric in (None, "pattern") and "pattern" in result.data_vars and "token" in result["pattern"].dims:
            figure, notes = plot_patterns(result["pattern"], ax)
        else:
            metric = metric or _default_metric(result)
            figure, notes = _plot_cells(with_exact(result), [metric] if isinstance(metric, str) else metric, kind, ax)
        add_notes(figure, notes, ax)
    if path is not None:
        Plot.write(figure, path)
    return figure


def _default_metric(result: xr.Dataset) -> str:
    changes = [f"{str(name).removeprefix('mean_')}_change" for name in result if str(name).startswith("mean_")]
    names = _DEFAULTS_BY_KIND.get(result.attrs.get("kind", ""), (*_DEFAULTS, *changes, "top_token_change_rate"))
    return next((name for name in names if name in result.data_vars), "")


def _plot_cells(result: xr.Dataset, metrics: Sequence[str], kind: str, given: Any) -> tuple[Plot, list[str]]:
    known = [name for name, value in result.data_vars.items() if not DETAIL & set(value.dims)]
    if unknown := [metric for metric in metrics if metric not in known]:
        main = [name for name in known if not str(name).endswith(SUFFIXES)]
        raise StreambankError(
            f"Can't plot {unknown[0]!r}. Choose from: {listing(main, 40)}; or reduce it over trials first."
        )
    result = with_token_labels(result.drop_dims(DETAIL, errors="ignore").compute())
    shuffled = control_dim(result)
    control_count = int(result.control.sum()) if shuffled else 0
    if shuffled and f"{metrics[0]}_control_min" in result:  # the controls become a band behind the real vectors
        real = np.flatnonzero(result.control.values == 0)
        result = result.isel({shuffled: real if len(real) > 1 else real[0]})
    if result.sizes.get("layer") == 1 and kind in ("auto", "bars") and result[metrics[0]].ndim > 1:
        result = result.squeeze("layer")
    if not result[metrics[0]].dims:  # such as a circuit's faithfulness
        result = result.drop_dims(list(result.dims)).expand_dims({"cell": [""]})
    kind, inside = _form(result[metrics[0]], kind)
    figure = _draw_panels(result, metrics, kind, inside, given)
    return figure, cell_notes(result, metrics, kind, control_count)


def _form(values: xr.DataArray, kind: str) -> tuple[str, tuple[str, ...]]:
    """The kind of plot, and the dimensions that go within one panel."""
    sizes = {str(dim): size for dim, size in values.sizes.items()}
    is_matrix = {"train", "test"} <= set(sizes)
    if kind == "matrix" and not is_matrix:
        raise StreambankError("kind='matrix' draws the result of sb.probe_transfer. Leave `kind` out.")
    if is_matrix and kind in ("auto", "matrix"):
        if kind == "matrix" or "layer" not in sizes or values.isel(train=0, test=0).size <= MOST_MATRICES:
            return "matrix", ("train", "test")
        return "lines", ("layer", "test")
    if (unit := unit_dim(values)) and kind != "lines":
        return _unit_form(values, kind, unit)
    # Within a panel goes an edit's own dimension, if it has one with several entries; else the positions.
    own = [dim for dim, size in sizes.items() if size > 1 and dim not in ("layer", "position", "target")]
    hue = next((dim for dim in own if values[dim].dtype.kind == "f"), own[0] if own else "position")
    across = next((dim for dim in ("position", *own) if sizes.get(dim, 0) > MOST_LINES), None)
    across = "position" if _has_token_axis(values) else across
    if kind == "auto":
        kind = "bars" if "layer" not in sizes else "heatmap" if across else "lines"
    if kind == "bars":
        hue = across or hue
        return kind, (hue if hue in sizes or not sizes else next(iter(sizes)),)
    if "layer" not in sizes:
        raise StreambankError(f"{values.name!r} has no layers to plot along. Use kind='bars'.")
    return kind, ("layer", hue if kind == "lines" else across or "position")


def _unit_form(values: xr.DataArray, kind: str, unit: str) -> tuple[str, tuple[str, ...]]:
    """For a result with a cell for each head or neuron."""
    has_layers = "layer" in values.dims
    if kind == "auto":
        kind = "heatmap" if unit == "head" and (has_layers or _has_token_axis(values)) else "bars"
    if has_layers:
        return kind, ("layer", unit)
    if kind == "heatmap" and unit != "head":
        raise StreambankError(f"{values.name!r} has no layers to plot along. Use kind='bars'.")
    return kind, (unit, "position") if kind == "heatmap" else (unit,)


def _has_token_axis(values: xr.DataArray) -> bool:
    if values.sizes.get("position", 0) < 2:
        return False
    return has_token_text(values, "position") or values["position"].dtype.kind in "iu"


def _draw_panels(result: xr.Dataset, metrics: Sequence[str], kind: str, inside: tuple[str, ...], given: Any) -> Plot:
    cells = grid_cells(result[metrics[0]], inside)
    one_unit = "target" not in cells[0]  # so that a metric's panels can share a scale
    stacked = len(cells) > 1 and len(metrics) > 1
    alike = kind == "lines" and one_unit
    shared = "row" if alike and stacked else alike and len(metrics) == 1
    tokens = result.sizes["position"] if kind == "heatmap" and has_token_text(result, inside[1]) else 0
    columns = len(cells) if stacked else None
    height = _bars_height(result[metrics[0]], inside) if kind == "bars" else None
    figure, axes = panels(len(cells) * len(metrics), columns, height, given, tokens, sharey=shared)
    for ax, (metric, cell) in zip(axes, product(metrics, cells)):
        part = result.isel(cell)
        selected = [dim for dim in _TITLED if dim in result.coords and not result[dim].ndim]
        ax.set_title(", ".join(cell_name(dim, part[dim].item()) for dim in [*selected, *cell]))
        _draw_panel(ax, part, metric, kind, inside, scale=(result if one_unit else part)[metric].values)
    for ax in axes:  # once all are drawn, as they may share an axis
        if np.ptp(heights := ax.get_ylim()) < 1e-12:  # flat lines would otherwise get an axis of rounding errors
            ax.set_ylim(heights[0] - 0.05, heights[0] + 0.05)
    add_legend(axes, given)
    return figure


def _bars_height(values: xr.DataArray, inside: tuple[str, ...]) -> float:
    count = math.prod(values.sizes.get(dim, 1) for dim in inside)
    return marks.bars_height(min(count, MOST_BARS) if inside[-1] in UNITS else count)


def _draw_panel(ax: Any, part: xr.Dataset, metric: str, kind: str, inside: tuple[str, ...], scale: np.ndarray) -> None:
    if kind == "heatmap":
        maps.draw_heatmap(ax, part, metric, inside, scale)
    elif kind == "matrix":
        maps.draw_matrix(ax, part, metric, scale)
    elif kind == "lines":
        marks.draw_lines(ax, part, metric, inside[1])
    elif inside[-1] in UNITS and (len(inside) > 1 or part[metric].size > MOST_BARS):
        top = largest(part, metric)
        marks.draw_bars(ax, top, metric, str(top[metric].dims[0]))
    else:
        marks.draw_bars(ax, part, metric, inside[0])
