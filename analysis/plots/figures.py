"""`sb.plot`: choosing a result's metric and form, and laying its cells out as panels."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import xarray as xr

from streambank.analysis.controls import control_dim
from streambank.analysis.metrics import SUFFIXES
from streambank.analysis.plots import marks
from streambank.analysis.plots.canvas import STYLE, Plot, panels
from streambank.analysis.tables import DETAIL
from streambank.errors import StreambankError, listing

KINDS = ("auto", "lines", "heatmap", "bars", "matrix")
MOST_LINES = 10  # in one panel; more make a heat map
MOST_MATRICES = 6  # more are easier to compare as lines
MOST_PANELS = 60  # more can't be read, and take minutes to draw
_DEFAULTS = ("score", "logit_diff_recovery", "expected_confidence_change", "number_change", "logit_diff_change")


def plot(
    result: xr.Dataset | xr.DataArray,
    metric: str | Sequence[str] | None = None,
    *,
    kind: str = "auto",
    path: Any = None,
) -> Plot:
    """Plot a probe grid, a sweep, a calibration, or any array over layers, and save it if `path` is given.

    `kind` is "lines", "heatmap", "bars", or "matrix" for `sb.probe_transfer`. A note under the figure says what its
    bands are. Several metrics get panels of their own.
    """
    if kind not in KINDS:
        raise StreambankError(f"Unknown kind {kind!r}. Use one of: {listing(KINDS[1:])}.")
    if isinstance(result, xr.DataArray):
        metric = str(result.name or "value")
        result = result.to_dataset(name=metric)
    with matplotlib.rc_context(STYLE):
        if "ece" in result.data_vars:
            figure, axes = panels(2)
            marks.draw_reliability(axes[0], axes[1], result)
            _add_notes(figure, _error_notes(result, "accuracy", "Bars"))
        else:
            metric = metric or _default_metric(result)
            figure = _plot_cells(result, [metric] if isinstance(metric, str) else metric, kind)
    if path is not None:
        figure.write(path)
    return figure


def _default_metric(result: xr.Dataset) -> str:
    changes = [f"{str(name).removeprefix('mean_')}_change" for name in result if str(name).startswith("mean_")]
    return next((name for name in (*_DEFAULTS, *changes, "top_token_change_rate") if name in result.data_vars), "")


def _plot_cells(result: xr.Dataset, metrics: Sequence[str], kind: str) -> Plot:
    known = [name for name, value in result.data_vars.items() if value.dims and not DETAIL & set(value.dims)]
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
    kind, inside = _form(result[metrics[0]], kind)
    figure = _draw_panels(result, metrics, kind, inside)
    notes = _choice_notes(result)
    if kind in ("lines", "bars"):
        notes += _error_notes(result, metrics[0], "Bands" if kind == "lines" else "Whiskers")
        if f"{metrics[0]}_control_min" in result:
            notes.append(f"Hatched: the range of {control_count or 'the'} label-shuffled controls.")
    elif f"{metrics[0]}_p_value" in result:
        notes.append(f"Dots: p ≤ {marks.SIGNIFICANT} against label-shuffled controls, in that cell alone.")
    _add_notes(figure, notes)
    return figure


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


def _draw_panels(result: xr.Dataset, metrics: Sequence[str], kind: str, inside: tuple[str, ...]) -> Plot:
    values = result[metrics[0]]
    split = [str(dim) for dim in values.dims if dim not in inside]
    cells = [dict(zip(split, at)) for at in np.ndindex(*(values.sizes[dim] for dim in split))]
    if len(cells) > MOST_PANELS:
        raise StreambankError(f"This plot would have {len(cells)} panels. Select fewer along {listing(split)}.")
    stacked = len(cells) > 1 and len(metrics) > 1
    alike = kind == "lines" and "target" not in split
    shared = "row" if alike and stacked else alike and len(metrics) == 1
    figure, axes = panels(len(cells) * len(metrics), len(cells) if stacked else None, sharey=shared)
    for ax, (metric, cell) in zip(axes, product(metrics, cells)):
        part = result.isel(cell)
        ax.set_title(", ".join(marks.cell_name(dim, part[dim].item()) for dim in cell))
        if kind == "heatmap":
            marks.draw_heatmap(ax, part, metric, inside[1])
        elif kind == "matrix":
            limits = float(result[metric].min()), float(result[metric].max())
            marks.draw_matrix(ax, part[metric], marks.axis_label(part, metric), limits)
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


def _choice_notes(result: xr.Dataset) -> list[str]:
    """A difference between choices that the model would hardly ever say means little, so each plot tells."""
    if "clean_mean_choice_prob" not in result or "mean_choice_prob" not in result:
        return []
    clean, edited = (_percent_range(result[name]) for name in ("clean_mean_choice_prob", "mean_choice_prob"))
    return [f"The choices hold {clean} of the probability unedited, and {edited} edited."]


def _percent_range(shares: xr.DataArray) -> str:
    ends = (float(f"{100 * float(end):.2g}") for end in (shares.min(), shares.max()))
    return " to ".join(dict.fromkeys(f"{end:g}%" for end in ends))


def _add_notes(figure: Plot, notes: list[str]) -> None:
    if notes:
        lines = [notes[0], " ".join(notes[1:])]
        figure.supxlabel("\n".join(filter(None, lines)), fontsize=8, color="0.3")
