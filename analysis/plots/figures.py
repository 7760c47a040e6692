"""`sb.plot`: choosing a result's metric and form, and laying its cells out as panels."""

import textwrap
from collections.abc import Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import xarray as xr

from streambank.analysis.controls import control_dim
from streambank.analysis.metrics import SUFFIXES
from streambank.analysis.plots import marks
from streambank.analysis.plots.canvas import STYLE, Plot, grid_cells, panels
from streambank.analysis.plots.patterns import plot_patterns
from streambank.analysis.plots.units import MOST_BARS, UNITS, largest, unit_dim
from streambank.analysis.tables import DETAIL, as_result, with_exact
from streambank.errors import StreambankError, listing

KINDS = ("auto", "lines", "heatmap", "bars", "matrix")
MOST_LINES = 10  # in one panel; more make a heat map
MOST_MATRICES = 6  # more are easier to compare as lines
NOTE_LETTERS = 16  # that fit in an inch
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
            notes = _error_notes(result, "accuracy", "Bars")
        elif metric in (None, "pattern") and "pattern" in result.data_vars and "token" in result["pattern"].dims:
            figure, notes = plot_patterns(result["pattern"], ax)
        else:
            metric = metric or _default_metric(result)
            figure, notes = _plot_cells(with_exact(result), [metric] if isinstance(metric, str) else metric, kind, ax)
        _add_notes(figure, notes, ax)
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
    result = result.drop_dims(DETAIL, errors="ignore").compute()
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
    notes = _choice_notes(result) + _estimate_notes(result, kind)
    if result.attrs.get("before_soft_cap"):
        notes.append("Effects are on the logits before the model soft-caps them.")
    if kind in ("lines", "bars"):
        notes += _error_notes(result, metrics[0], "Bands" if kind == "lines" else "Whiskers")
        if f"{metrics[0]}_control_min" in result:
            notes.append(f"Hatched: the range of {control_count or 'the'} label-shuffled controls.")
    elif f"{metrics[0]}_p_value" in result:
        notes.append(f"Dots: p ≤ {marks.SIGNIFICANT} against label-shuffled controls, in that cell alone.")
    return figure, notes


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
        if kind == "auto":
            kind = "heatmap" if "layer" in sizes and unit == "head" else "bars"
        if kind == "bars" or "layer" in sizes:
            return kind, ("layer", unit) if "layer" in sizes else (unit,)
    # Within a panel goes an edit's own dimension, if it has one with several entries; else the positions.
    own = [dim for dim, size in sizes.items() if size > 1 and dim not in ("layer", "position", "target")]
    hue = next((dim for dim in own if values[dim].dtype.kind == "f"), own[0] if own else "position")
    across = next((dim for dim in ("position", *own) if sizes.get(dim, 0) > MOST_LINES), None)
    if kind == "auto":
        kind = "bars" if "layer" not in sizes else "heatmap" if across else "lines"
    if kind == "bars":
        return kind, (hue if hue in sizes or not sizes else next(iter(sizes)),)
    if "layer" not in sizes:
        raise StreambankError(f"{values.name!r} has no layers to plot along. Use kind='bars'.")
    return kind, ("layer", hue if kind == "lines" else across or "position")


def _draw_panels(result: xr.Dataset, metrics: Sequence[str], kind: str, inside: tuple[str, ...], given: Any) -> Plot:
    cells = grid_cells(result[metrics[0]], inside)
    has_units = inside[-1] in UNITS
    stacked = len(cells) > 1 and len(metrics) > 1
    alike = kind == "lines" and "target" not in cells[0]
    shared = "row" if alike and stacked else alike and len(metrics) == 1
    figure, axes = panels(len(cells) * len(metrics), len(cells) if stacked else None, given=given, sharey=shared)
    for ax, (metric, cell) in zip(axes, product(metrics, cells)):
        part = result.isel(cell)
        ax.set_title(", ".join(marks.cell_name(dim, part[dim].item()) for dim in cell))
        if kind == "heatmap":
            alike_cells = result if has_units and "target" not in cell else part  # which share a colour scale
            marks.draw_heatmap(ax, part, metric, inside[1], alike_cells[metric].values)
        elif kind == "matrix":
            limits = float(result[metric].min()), float(result[metric].max())
            marks.draw_matrix(ax, part[metric], marks.axis_label(part, metric), limits)
        elif kind == "bars" and has_units and (len(inside) > 1 or part[metric].size > MOST_BARS):
            top = largest(part, metric)
            marks.draw_bars(ax, top, metric, str(top[metric].dims[0]))
        elif kind == "bars":
            marks.draw_bars(ax, part, metric, inside[0])
        else:
            marks.draw_lines(ax, part, metric, inside[1], legend=ax is axes[0])
    for ax in axes:
        if np.ptp(heights := ax.get_ylim()) < 1e-12:  # flat lines would otherwise get an axis of rounding errors
            ax.set_ylim(heights[0] - 0.05, heights[0] + 0.05)
    return figure


def _error_notes(result: xr.Dataset, metric: str, shapes: str) -> list[str]:
    if f"{metric}_low" in result:
        return [f"{shapes} are 95% intervals."]
    return [f"{shapes} are one standard error."] if f"{metric}_se" in result else []


def _estimate_notes(result: xr.Dataset, kind: str) -> list[str]:
    if "exact" not in result or result.exact.all():
        return []
    if not result.exact.any():
        return ["All values are estimates, not exact runs."]
    marked = {"heatmap": "Outlined cells", "lines": "Filled points"}.get(kind, "Filled bars")
    return [f"{marked} are exact runs; the rest are estimates."]


def _choice_notes(result: xr.Dataset) -> list[str]:
    """A difference between choices that the model would hardly ever say means little, so each plot tells."""
    if "clean_mean_choice_prob" not in result or "mean_choice_prob" not in result:
        return []
    clean, edited = (_percent_range(result[name]) for name in ("clean_mean_choice_prob", "mean_choice_prob"))
    if result.mean_choice_prob.isnull().all():  # an estimate has none
        return [f"The choices hold {clean} of the probability unedited."]
    return [f"The choices hold {clean} of the probability unedited, and {edited} edited."]


def _percent_range(shares: xr.DataArray) -> str:
    ends = (float(f"{100 * float(end):.2g}") for end in (shares.min(), shares.max()))
    return " to ".join(dict.fromkeys(f"{end:g}%" for end in ends))


def _add_notes(figure: Plot, notes: list[str], given: Any) -> None:
    """Under the figure or, if that is the caller's, under the first of their axes."""
    if not notes:
        return
    if given is None:
        width = int(NOTE_LETTERS * figure.get_figwidth())
        lines = [notes[0], *textwrap.wrap(" ".join(notes[1:]), width)]
        figure.supxlabel("\n".join(lines), fontsize=8, color="0.3")
    else:
        ax = np.ravel(given)[0]
        place = {"xycoords": ax.xaxis.label, "textcoords": "offset points", "ha": "center", "va": "top"}
        ax.annotate("\n".join(notes), (0.5, 0), (0, -4), fontsize=7, color="0.3", **place)
