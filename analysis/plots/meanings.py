"""What a result says of one of its metrics: its name, its interval, its chance level, and whether it is exact."""

import numpy as np
import xarray as xr

from streambank.analysis.intervals import Z
from streambank.analysis.plots.canvas import literal
from streambank.analysis.probing.summary import CHANCE

_SCORES = ("score", "baseline_score", "joint_score")
_SCORE_UNITS = {"r2": "R²", "auroc": "AUROC"}


def is_exact(result: xr.Dataset, metric: str) -> xr.DataArray:
    """For each of a metric's values, whether it comes from an exact run."""
    values, exact = result[metric], result.coords.get("exact", xr.DataArray(True))
    exact = exact.all([dim for dim in exact.dims if dim not in values.dims])
    return exact.broadcast_like(values).transpose(*values.dims)


def _score_units(result: xr.Dataset) -> list[str]:
    """Those of a probe grid's targets; any other result has none."""
    if "metric" not in result.coords or "target" not in result.coords:
        return []
    return [_SCORE_UNITS[name] for name in np.unique(result.metric.values) if name in _SCORE_UNITS]


def chance_of(result: xr.Dataset, metric: str) -> float | None:
    """The chance level, if this metric is an AUROC."""
    return CHANCE if metric in _SCORES and "AUROC" in _score_units(result) else None


def axis_label(result: xr.Dataset, metric: str) -> str:
    label, units = metric.replace("_", " "), " or ".join(_score_units(result))
    if metric.endswith("recovery"):
        label += " (%)"
    if not (exact := is_exact(result, metric)).all():
        label += " (partly estimated)" if exact.any() else " (estimated)"
    if units and metric == "score":
        label = f"{units} for {result.target.item()}" if result.target.size == 1 else units
    elif units and metric != "p_value":
        label += f" ({units})"
    return literal(label)


def interval(result: xr.Dataset, metric: str) -> tuple[xr.DataArray, xr.DataArray]:
    """The 95% interval. A result that has only standard errors gets a normal one, and one with neither no width."""
    if f"{metric}_low" in result:
        return result[f"{metric}_low"], result[f"{metric}_high"]
    margin = Z * result.get(f"{metric}_se", 0)
    return result[metric] - margin, result[metric] + margin
