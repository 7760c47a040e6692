"""The metrics of an intervention sweep, per trial and as means with errors and intervals."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xarray as xr

from streambank.analysis import controls
from streambank.analysis.errors import Clusters
from streambank.analysis.intervals import RATE, Range, mean_interval, standard_error
from streambank.analysis.sites import has_exact, refuse_selection_by_flags
from streambank.errors import StreambankError

BLOCK_VALUES = 1 << 23  # 64 MiB for each per-trial metric at a time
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
    *("correct_choice", "group_id", "control"),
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
    return [
        str(name)
        for name, values in result.data_vars.items()
        if values.dtype.kind == "f"
        and set(values.dims) == set(result.top_token.dims)
        and f"clean_{name}" in result
        and f"null_{name}" in result
    ]


def _anchor(result: xr.Dataset) -> xr.Variable:
    """The correct choice, or else the clean pass's top one."""
    if "correct_choice" in result:
        return result.correct_choice.variable
    return result.clean_logits.variable.fillna(0).argmax("choice")


def _logit_diff(result: xr.Dataset, prefix: str) -> xr.Variable:
    logits, count = result[f"{prefix}logits"].variable.astype(float), result.sizes["choice"]
    own = (logits * (xr.Variable("choice", np.arange(count)) == _anchor(result))).sum("choice", skipna=False)
    return own - (logits.sum("choice", skipna=False) - own) / max(count - 1, 1)


def _choice_metrics(result: xr.Dataset, prefix: str) -> dict[str, _Metric]:
    logits, count = result[f"{prefix}logits"].variable.astype(float).fillna(0), result.sizes["choice"]
    best, choice = logits.argmax("choice"), xr.Variable("choice", np.arange(count))
    original = result.clean_logits.variable.fillna(0).argmax("choice")
    found = {
        "logit_diff": _Metric(_logit_diff(result, prefix), Range(), "logit_diff"),
        "change_rate": _Metric((best != original) * 1.0, RATE, "change_rate", is_level=False),
    }
    if "correct_choice" in result and count > 1:
        found["accuracy"] = _Metric((best == _anchor(result)) * 1.0, RATE, "accuracy")
    if "value" in result.coords:
        values, odds = result.value.variable, np.exp(logits - logits.max("choice"))
        low, high = float(values.min()), float(values.max())
        top, expected = (values * (choice == best)).sum("choice"), (odds * values).sum("choice") / odds.sum("choice")
        found["top_confidence"] = _Metric(top, Range(low, high, high - low), "top_confidence")
        found["expected_confidence"] = _Metric(expected, Range(low, high), "expected_confidence")
    scored = result[f"{prefix}logits"].variable.notnull().all("choice")
    return {name: metric._replace(values=metric.values.where(scored)) for name, metric in found.items()}


def _pass_metrics(result: xr.Dataset, prefix: str) -> dict[str, _Metric]:
    """Each metric of the edited (""), null, clean or corrupt pass. NaN where it was not run, or does not count."""
    top = result[f"{prefix}top_token"].variable
    changed = ((top != result.clean_top_token.variable) * 1.0).where(top >= 0)
    found = {"top_token_change_rate": _Metric(changed, RATE, "top_token_change_rate", is_level=False)}
    if f"{prefix}logits" in result:
        found |= _choice_metrics(result, prefix)
    for name in measure_names(result):
        if prefix + name in result:
            values = result[prefix + name].variable.astype(float)
            found[name] = _Metric(values, _OWN_MEASURES.get(name, Range()), f"mean_{name}")
    if "number" in found:
        found["unparsed_rate"] = _Metric(found["number"].values.isnull() * 1.0, RATE, "unparsed_rate", is_level=False)
    is_estimate = ~result.exact.variable if not prefix and has_exact(result) else False  # has no top token
    counts = ((top >= 0) | is_estimate) & _counted(result)
    return {
        name: metric._replace(values=metric.values.where(counts).transpose(*counts.dims))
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
    has = result.null_top_token.variable >= 0
    return has.all("position") if "position" in has.dims and result.position.dtype.kind != "i" else has


def trial_metrics(result: xr.Dataset) -> xr.Dataset:
    """Each trial's metrics in each cell. NaN for trials that do not count."""
    result = _inputs(result).compute()
    edited, clean = _pass_metrics(result, ""), _pass_metrics(result, "clean_")
    found = {metric.label: metric.values for metric in edited.values()}
    found |= {f"{name}_change": each.values - clean[name].values for name, each in edited.items() if each.is_level}
    return xr.Dataset(found, result.top_token.coords)


def leading_effect(result: xr.Dataset) -> xr.Variable:
    """Each cell's mean effect on `logit_diff`, or else on the first measure, from the pass that it builds on."""
    name = "logit_diff" if "logits" in result else measure_names(result)[0]
    edited, before = (
        _logit_diff(result, prefix) if "logits" in result else result[prefix + name].variable
        for prefix in ("", "corrupt_" if "corrupt_top_token" in result else "clean_")
    )
    return _mean((edited - before).where(_counted(result)))


def _mean(values: xr.Variable) -> xr.Variable:
    count = values.notnull().sum("trial")
    return values.fillna(0).sum("trial") / count.where(count > 0)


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
    gained, lost = gained.where(lost.notnull()), lost.set_dims(gained.sizes).where(gained.notnull())
    gap = _mean(lost)
    gap = gap.where(abs(gap) > np.fmax(floor, ROUNDING))  # no recovery is defined if nothing was lost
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
        gaps = abs(result.null_logits.variable - result.clean_logits.variable).where(counted)
        found["noise_floor"] = gaps.reduce(np.fmax.reduce, "choice").reduce(np.fmax.reduce, "trial")
    distinct = np.unique(result.prompt_id.values, return_index=True)[1]
    found["n"] = xr.Variable(counted.dims[1:], counted.values[distinct].sum(0))
    return found


def _summarise_by_layer(inputs: xr.Dataset, clusters: Clusters) -> dict[str, xr.Variable]:
    if "layer" not in inputs.dims:
        return _summarise(inputs.compute(), clusters)
    layers = inputs.sizes["layer"]
    step = max(1, BLOCK_VALUES * layers // (inputs.top_token.size * inputs.sizes.get("choice", 1)))
    blocks = (inputs.isel(layer=slice(at, at + step)).compute() for at in range(0, layers, step))
    parts = [_summarise(block, clusters) for block in blocks]
    return {
        name: xr.Variable.concat([part[name] for part in parts], "layer") if "layer" in first.dims else first
        for name, first in parts[0].items()
    }


def metrics(result: xr.Dataset) -> xr.Dataset:
    """The means of `trial_metrics`, each with `_se`, a 95% `_low` and `_high`, and the null edit's `_floor`.

    A sweep's result already holds these for all its trials. Call this on a selection of them.
    """
    inputs = _inputs(result)
    found = _summarise_by_layer(inputs, Clusters.of(result))
    if controls.control_dim(inputs):
        for name in [name for name in found if f"{name}_se" in found]:
            found |= controls.against_controls(name, found[name], inputs.control.variable)
    coords = {name: coord for name, coord in inputs.top_token.coords.items() if "trial" not in coord.dims}
    return xr.Dataset(found, coords, result.attrs)
