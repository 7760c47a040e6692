"""What stands beside the panels: the legend, and a note that says what the marks mean."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.intervals import Z
from streambank.analysis.plots.canvas import Plot
from streambank.analysis.plots.maps import SIGNIFICANT
from streambank.analysis.plots.marks import FLOOR
from streambank.analysis.plots.meanings import interval

LETTERS_PER_INCH = 16  # of small print
KEY_LETTERS = 10  # the room that a legend's key and its spacing take
MOST_LEGEND_ROWS = 8  # that fit inside a panel


def add_legend(axes: list[Any], given: Any) -> None:
    """One for all panels: above them, where it hides nothing; or inside the first of the caller's."""
    entries = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels())}
    floors = [label for label in entries if label.startswith(FLOOR)]
    if len(floors) > 1:  # each has its own size
        entries = {FLOOR if label in floors else label: handle for label, handle in entries.items()}
    if not entries:
        return
    if given is not None:
        columns = -(-len(entries) // MOST_LEGEND_ROWS)
        axes[0].legend(entries.values(), entries, fontsize=7.5, ncols=columns, frameon=True, edgecolor="none")
        return
    figure = axes[0].figure
    entry_letters = np.mean([len(label) for label in entries]) + KEY_LETTERS
    columns = max(1, int(LETTERS_PER_INCH * figure.get_figwidth() / entry_letters))
    figure.legend(entries.values(), entries, fontsize=8, ncols=columns, loc="outside upper center")


def add_notes(figure: Plot, notes: list[str], given: Any) -> None:
    """Under the figure or, if that is the caller's, under the first of their axes."""
    if not notes:
        return
    if given is None:
        lines = [notes[0], *textwrap.wrap(" ".join(notes[1:]), int(LETTERS_PER_INCH * figure.get_figwidth()))]
        figure.supxlabel("\n".join(lines), fontsize=8, color="0.3")
    else:
        ax = np.ravel(given)[0]
        lines = textwrap.wrap(" ".join(notes), max(1, int(LETTERS_PER_INCH * ax.bbox.width / figure.dpi)))
        place = {"xycoords": ax.xaxis.label, "textcoords": "offset points", "ha": "center", "va": "top"}
        ax.annotate("\n".join(lines), (0.5, 0), (0, -4), fontsize=7, color="0.3", **place)


def cell_notes(result: xr.Dataset, metrics: Sequence[str], kind: str, control_count: int) -> list[str]:
    notes = _choice_notes(result) + _estimate_notes(result, kind)
    if result.attrs.get("before_soft_cap"):
        notes.append("Effects are on the logits before the model soft-caps them.")
    if kind in ("lines", "bars"):
        notes += interval_notes(result, metrics, "Bands" if kind == "lines" else "Whiskers")
        if f"{metrics[0]}_control_min" in result:
            notes.append(f"Hatched: the range of {control_count or 'the'} label-shuffled controls.")
    elif f"{metrics[0]}_p_value" in result:
        notes.append(f"Dots: p ≤ {SIGNIFICANT} against label-shuffled controls, in that cell alone.")
    return notes


def interval_notes(result: xr.Dataset, metrics: Sequence[str], shapes: str) -> list[str]:
    """What the bands or whiskers are, if there are any."""
    uncertain = [metric for metric in metrics if f"{metric}_low" in result or f"{metric}_se" in result]
    if not uncertain:
        return []
    if all(interval(result, metric)[0].isnull().all() for metric in uncertain):
        has_values = any(result[metric].notnull().any() for metric in uncertain)
        return ["There are too few independent trials for an interval."] if has_values else []
    if all(f"{metric}_low" in result for metric in uncertain):
        return [f"{shapes} are 95% intervals."]
    return [f"{shapes} are 95% intervals, as {Z:.2f} standard errors."]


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
    return " to ".join(dict.fromkeys(_percent(float(end)) for end in (shares.min(), shares.max())))


def _percent(share: float) -> str:
    rounded = float(f"{100 * share:.2g}")
    return "under 0.01%" if rounded < 0.01 else f"{rounded:g}%"
