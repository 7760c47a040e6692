"""The metrics of an intervention sweep, per trial and as means with errors and intervals."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import xarray as xr

from streambank.analysis import controls
from streambank.analysis.errors import Clusters
from streambank.analysis.intervals import RATE, Range, mean_interval, standard_error
from streambank.analysis.sites import has_exact, refuse_selection_by_flags
from streambank.errors import StreambankError

# The values of one per-trial metric that are summarised at a time; some twenty such arrays are alive at once.
BLOCK_VALUES = (1 << 17, 1 << 23)  # 1 MiB; and up to 64 MiB, where there would otherwise be more than `MOST_BLOCKS`
MOST_BLOCKS = 64  # a result is stored by trials, so each block of cells reads all of it
ROUNDING = 1e-6  # a metric, or a gap between two passes, that is smaller than this is 0
PASSES = ("", "null_", "clean_", "corrupt_")
SUFFIXES = ("_se", "_low", "_high", "_floor", *controls.SUFFIXES)  # of the variables that describe a metric
_READ = ("top_token", "logits", "generated", "completion")
_OWN_MEASURES = {"choice_prob": Range(0.0, 1.0), "number": Range()}
_DERIVED = (
    *("logit_diff", "accuracy", "top_confidence", "expected_confidence"),
    *("change_rate", "top_token_change_rate", "unparsed_rate"),
)
_DESCRIPTIONS = (
    *("n", "value", "noise_floor", "overlap", "donor", "donor_prompt_id", "choice_token", "choice_text"),
    *("correct_choice", "choice_number", "group_id", "control"),
)


class _Metric(NamedTuple):
    values: xr.Variable  # per trial
    limits: Range
    label: str  # the name of its mean
    is_level: bool = True  # and so has a change; the others already compare a pass with the clean one


def is_result_name(name: str, measures: Iterable[str] = ()) -> bool:
    """Whether a sweep with these `measure=` keys has, or could have, a variable of this name.

    Without `measures`, it also tells whether a name is free to be a key.
    """
    own = "|".join(re.escape(each) for each in [*_OWN_MEASURES, *measures])
    stems = "|".join([*_READ, *_DERIVED, f"(mean_)?({own})"])
    pattern = f"({'|'.join(PASSES)})({stems})(_change|_recovery)?({'|'.join(SUFFIXES)})?"
    return name in _DESCRIPTIONS or re.fullmatch(pattern, name) is not None


def measure_names(result: xr.Dataset) -> list[str]:
    """The variables that hold one number for each trial in each cell, and for the clean and null passes."""
    variables = result.variables
    return [
        str(name)
        for name in result.data_vars
        if variables[name].dtype.kind == "f"
        and set(variables[name].dims) == set(variables["top_token"].dims)
        and f"clean_{name}" in variables
        and f"null_{name}" in variables
    ]


# A summary takes some hundred of the next three steps. xarray's own cost more than a small sweep's passes do.
def _masked(values: xr.Variable, is_kept: xr.Variable) -> xr.Variable:
    """NaN where it is not kept."""
    return values * xr.Variable(is_kept.dims, np.where(is_kept.values, 1.0, np.nan))


def _is_known(values: xr.Variable) -> xr.Variable:
    return xr.Variable(values.dims, ~np.isnan(values.values))


def _mean(values: xr.Variable) -> xr.Variable:
    """Over the trials that are not NaN; NaN if there are none."""
    axis, known = values.get_axis_num("trial"), ~np.isnan(values.values)
    with np.errstate(invalid="ignore"):
        means = np.where(known, values.values, 0).sum(axis) / known.sum(axis)
    return xr.Variable([dim for dim in values.dims if dim != "trial"], means)


class _Logits(NamedTuple):
    """One pass's, as a plain array with trials first and choices last."""

    values: np.ndarray
    dims: tuple[Hashable, ...]  # less `choice`

    @classmethod
    def of(cls, result: xr.Dataset, prefix: str) -> "_Logits":
        logits = result.variables[f"{prefix}logits"].transpose("trial", ..., "choice")
        return cls(logits.values.astype(float), logits.dims[:-1])

    @property
    def filled(self) -> np.ndarray:
        return np.where(np.isnan(self.values), 0, self.values)

    @property
    def best(self) -> xr.Variable:
        return xr.Variable(self.dims, self.filled.argmax(-1))

    def aligned(self, other: xr.Variable, *more_dims: str) -> np.ndarray:
        """Its values, with an axis for each of these dimensions."""
        return other.set_dims((*self.dims, *more_dims)).values

    def difference(self, anchor: xr.Variable) -> np.ndarray:
        """Each trial's anchor's logit, less the mean of the others."""
        own = _at_choice(self.values, self.aligned(anchor))
        return own - (self.values.sum(-1) - own) / max(self.values.shape[-1] - 1, 1)

    def where_scored(self, values: np.ndarray) -> xr.Variable:
        return xr.Variable(self.dims, np.where(np.isnan(self.values).any(-1), np.nan, values))


def _at_choice(values: np.ndarray, choice: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, choice[..., None], -1)[..., 0]


def _anchor(result: xr.Dataset) -> xr.Variable:
    """Each trial's correct choice, or else the clean pass's top one."""
    if "correct_choice" not in result:
        return _Logits.of(result, "clean_").best
    numbers = result.variables.get("choice_number", xr.Variable("choice", np.arange(result.sizes["choice"])))
    is_correct = (result.variables["correct_choice"] == numbers).transpose(..., "choice")
    if not is_correct.values.any(-1).all():
        raise StreambankError("This selection lacks the correct choice of some trials. Keep it, or drop those trials.")
    return xr.Variable(is_correct.dims[:-1], is_correct.values.argmax(-1))


def _choice_metrics(result: xr.Dataset, prefix: str) -> dict[str, _Metric]:
    logits, anchor = _Logits.of(result, prefix), _anchor(result)
    best, original = logits.best.values, logits.aligned(_Logits.of(result, "clean_").best)
    found = {"logit_diff": (logits.difference(anchor), Range()), "change_rate": (best != original, RATE)}
    if "correct_choice" in result and result.sizes["choice"] > 1:
        found["accuracy"] = best == logits.aligned(anchor), RATE
    if "value" in result.coords:
        worth, filled = logits.aligned(result.variables["value"], "choice"), logits.filled
        odds, low, high = np.exp(filled - filled.max(-1, keepdims=True)), float(worth.min()), float(worth.max())
        found["top_confidence"] = _at_choice(worth, best), Range(low, high, high - low)
        found["expected_confidence"] = (odds * worth).sum(-1) / odds.sum(-1), Range(low, high)
    return {
        name: _Metric(logits.where_scored(values), limits, name, is_level=name != "change_rate")
        for name, (values, limits) in found.items()
    }


def _pass_metrics(result: xr.Dataset, prefix: str) -> dict[str, _Metric]:
    """Each metric of the edited (""), null, clean or corrupt pass. NaN where it was not run, or does not count."""
    variables = result.variables
    top = variables[f"{prefix}top_token"]
    was_run = top >= 0
    changed = _masked(top != variables["clean_top_token"], was_run)
    found = {"top_token_change_rate": _Metric(changed, RATE, "top_token_change_rate", is_level=False)}
    if f"{prefix}logits" in result:
        found |= _choice_metrics(result, prefix)
    for name in measure_names(result):
        if prefix + name in result:
            found[name] = _Metric(variables[prefix + name], _OWN_MEASURES.get(name, Range()), f"mean_{name}")
    if "number" in found:
        found["unparsed_rate"] = _Metric(~_is_known(found["number"].values), RATE, "unparsed_rate", is_level=False)
    has_values = was_run | ~variables["exact"] if not prefix and has_exact(result) else was_run  # no estimate has a top
    counts = has_values & _counted(result)
    return {
        name: metric._replace(values=_masked(metric.values, counts).transpose(*counts.dims))
        for name, metric in found.items()
    }


def _inputs(result: xr.Dataset) -> xr.Dataset:
    if not isinstance(result, xr.Dataset) or "clean_top_token" not in result or "trial" not in result.dims:
        raise StreambankError("Expected the result of sb.sweep, with its trials.")
    refuse_selection_by_flags(result)
    names = [prefix + name for name in ("top_token", "logits", *measure_names(result)) for prefix in PASSES]
    return result[[name for name in names if name in result]]


def _counted(result: xr.Dataset) -> xr.Variable:
    """Named positions are compared on the trials that have them all; token numbers on the trials that reach each."""
    has = result.variables["null_top_token"] >= 0
    are_named = "position" in has.dims and result["position"].dtype.kind != "i"
    return has.reduce(np.all, "position") if are_named else has


def trial_metrics(result: xr.Dataset) -> xr.Dataset:
    """Each trial's metrics in each cell. NaN for trials that do not count."""
    result = _inputs(result).compute()
    edited, clean = _pass_metrics(result, ""), _pass_metrics(result, "clean_")
    found = {metric.label: metric.values for metric in edited.values()}
    found |= {f"{name}_change": each.values - clean[name].values for name, each in edited.items() if each.is_level}
    return xr.Dataset(found, result.top_token.coords)


def leading_effect(result: xr.Dataset) -> xr.Variable:
    """Each cell's mean effect on `logit_diff`, or else on the first measure, from the pass that it builds on."""
    edited, before = (
        _leading(result, each) for each in ("", "corrupt_" if "corrupt_top_token" in result else "clean_")
    )
    return _mean(_masked(edited - before, _counted(result)))


def _leading(result: xr.Dataset, prefix: str) -> xr.Variable:
    if "logits" not in result:
        return result.variables[prefix + measure_names(result)[0]]
    logits = _Logits.of(result, prefix)
    return xr.Variable(logits.dims, logits.difference(_anchor(result)))


def _report(
    name: str, values: xr.Variable, limits: Range, floor: xr.Variable, clusters: Clusters
) -> dict[str, xr.Variable]:
    values = values.transpose("trial", ...)
    estimate = clusters.estimate(values.values)
    low, high = mean_interval(estimate, limits)
    parts = {"": estimate.mean, "_se": standard_error(estimate), "_low": low, "_high": high}
    found = {name + suffix: xr.Variable(values.dims[1:], part) for suffix, part in parts.items()}
    return found | {f"{name}_floor": floor}


def _recovery(
    name: str, edited: _Metric, clean: xr.Variable, corrupt: xr.Variable, floor: xr.Variable, clusters: Clusters
) -> dict[str, xr.Variable]:
    """A ratio of means, in percent, with the delta method's error."""
    gained, lost = edited.values - corrupt, clean - corrupt
    gained, lost = _masked(gained, _is_known(lost)), _masked(lost.set_dims(gained.sizes), _is_known(gained))
    gap = _mean(lost)
    gap = _masked(gap, abs(gap) > np.fmax(floor, ROUNDING))  # no recovery is defined if nothing was lost
    share = _mean(gained) / gap
    linearised = (100 * (share + (gained - share * lost) / gap)).transpose("trial", *gap.dims)
    limits = Range(jump=100 * edited.limits.jump / abs(gap.values))
    return _report(f"{name}_recovery", linearised, limits, 100 * floor / abs(gap), clusters)


def _seen_ranges(values: xr.Variable, clean: xr.Variable) -> tuple[Range, Range]:
    """For a measure and its change. One that no trial of a cell has below 0, such as a loss, is taken to stop there."""
    signed = (values < -ROUNDING).any("trial").values | bool((clean < -ROUNDING).any())
    limits = Range(np.where(signed, -np.inf, 0.0))
    return limits, Range() if (abs(clean) > ROUNDING).any() else limits


def _summarise(result: xr.Dataset, clusters: Clusters) -> dict[str, xr.Variable]:
    edited, null, clean = (_pass_metrics(result, prefix) for prefix in ("", "null_", "clean_"))
    corrupt = _pass_metrics(result, "corrupt_") if "corrupt_top_token" in result else {}
    found: dict[str, xr.Variable] = {}
    for name, metric in edited.items():
        unedited = clean[name].values
        floor = _mean(abs(null[name].values - unedited))
        limits, change_limits = metric.limits, metric.limits.of_change
        if metric.label != name and name not in _OWN_MEASURES:
            limits, change_limits = _seen_ranges(metric.values, unedited)
        found |= _report(metric.label, metric.values, limits, floor, clusters)
        if metric.is_level:
            found |= _report(f"{name}_change", metric.values - unedited, change_limits, floor, clusters)
            found[f"clean_{metric.label}"] = _mean(unedited)
        if name in corrupt and name != "unparsed_rate":
            found[f"corrupt_{metric.label}"] = _mean(corrupt[name].values)
            found |= _recovery(name, metric, unedited, corrupt[name].values, floor, clusters)
    counted = _counted(result).transpose("trial", ...)
    if "logits" in result:
        gaps = abs(result.variables["null_logits"] - result.variables["clean_logits"]).where(counted)
        found["noise_floor"] = gaps.reduce(np.fmax.reduce, "choice").reduce(np.fmax.reduce, "trial")
    distinct = np.unique(result.variables["prompt_id"].values, return_index=True)[1]
    found["n"] = xr.Variable(counted.dims[1:], counted.values[distinct].sum(0))
    return found


def _summarise_in_blocks(inputs: xr.Dataset, clusters: Clusters, most_values: int) -> dict[str, xr.Variable]:
    """Cells are summarised apart, but for their positions, which decide together which trials count."""
    sizes = inputs.variables["top_token"].sizes
    dim = next((dim for dim, size in sizes.items() if size > 1 and dim not in ("trial", "position")), None)
    if dim is None or _size(inputs) <= most_values:
        return _summarise(inputs.compute(scheduler="synchronous"), clusters)  # each thread would hold a chunk
    step = max(1, most_values * sizes[dim] // _size(inputs))
    blocks = (inputs.isel({dim: slice(at, at + step)}) for at in range(0, sizes[dim], step))
    parts = [_summarise_in_blocks(block, clusters, most_values) for block in blocks]
    return {
        name: xr.Variable.concat([part[name] for part in parts], str(dim)) if dim in first.dims else first
        for name, first in parts[0].items()
    }


def _size(inputs: xr.Dataset) -> int:
    return inputs.variables["top_token"].size * inputs.sizes.get("choice", 1)


def metrics(result: xr.Dataset) -> xr.Dataset:
    """The means of `trial_metrics`, each with `_se`, a 95% `_low` and `_high`, and the null edit's `_floor`.

    A sweep's result already holds these for all its trials. Call this on a selection of them.
    """
    inputs = _inputs(result)
    most_values = int(np.clip(_size(inputs) // MOST_BLOCKS, *BLOCK_VALUES))
    found = _summarise_in_blocks(inputs, Clusters.of(result), most_values)
    if controls.control_dim(inputs):
        for name in [name for name in found if f"{name}_se" in found]:
            found |= controls.against_controls(name, found[name], inputs.control.variable)
    cells = set(inputs.variables["top_token"].dims) - {"trial"}
    coords = {name: coord for name, coord in inputs.coords.variables.items() if set(coord.dims) <= cells}
    return xr.Dataset(found, coords, result.attrs)
