"""The metrics of an intervention sweep, per trial and as means with standard errors."""

import numpy as np
import xarray as xr

from streambank.analysis.probing.folds import codes
from streambank.errors import StreambankError

BLOCK_VALUES = 1 << 23
_LEVELS = ("logit_diff", "top_confidence", "expected_confidence", "number")  # the rest are rates of change
_INPUTS = ("logits", "top_token", "number")


def _measures(result: xr.Dataset, prefix: str) -> dict[str, xr.Variable]:
    """Each per-trial measure of the edited (""), null, clean or corrupt pass. NaN where that pass was not run."""
    top, found = result[f"{prefix}top_token"].variable, {}
    found["top_token_change_rate"] = (top != result.clean_top_token.variable) * 1.0
    if f"{prefix}logits" in result:
        logits, count = result[f"{prefix}logits"].variable.astype(float).fillna(0), result.sizes["choice"]
        best, choice = logits.argmax("choice"), xr.Variable("choice", np.arange(count))
        original = result.clean_logits.variable.argmax("choice")
        own = (logits * (choice == original)).sum("choice")
        found["logit_diff"] = own - (logits.sum("choice") - own) / max(count - 1, 1)
        found["change_rate"] = (best != original) * 1.0
        if "value" in result.coords:
            values, odds = result.value.variable, np.exp(logits - logits.max("choice"))
            found["top_confidence"] = (values * (choice == best)).sum("choice")
            found["expected_confidence"] = (odds * values).sum("choice") / odds.sum("choice")
    if f"{prefix}number" in result:
        found["number"] = result[f"{prefix}number"].variable
        found["unparsed_rate"] = found["number"].isnull() * 1.0
    return {name: value.where(top >= 0).transpose(*top.dims) for name, value in found.items()}


def _inputs(result: xr.Dataset) -> xr.Dataset:
    if not isinstance(result, xr.Dataset) or "clean_top_token" not in result or "trial" not in result.dims:
        raise StreambankError("Expected the result of sb.sweep, with its trials.")
    found = result[
        [prefix + name for prefix in ("", "null_", "clean_", "corrupt_") for name in _INPUTS if prefix + name in result]
    ]
    # Named positions are compared on the trials that have them all; token numbers on the trials that reach each.
    has = (found.null_top_token >= 0).compute()
    if "position" in has.dims and result.position.dtype.kind != "i":
        has = has.all("position")
    return found.assign(counted=has)


def _counted(result: xr.Dataset, prefix: str) -> dict[str, xr.Variable]:
    return {name: value.where(result.counted.variable) for name, value in _measures(result, prefix).items()}


def trial_metrics(result: xr.Dataset) -> xr.Dataset:
    """Each trial's metrics in each cell. NaN for trials that do not count."""
    result = _inputs(result).compute()
    found, clean = _counted(result, ""), _measures(result, "clean_")
    found |= {f"{name}_change": found[name] - clean[name] for name in _LEVELS if name in found}
    return xr.Dataset(found, result.top_token.coords).rename({"number": "mean_number"} if "number" in found else {})


def mean_and_error(values: xr.Variable, prompts: np.ndarray) -> tuple[xr.Variable, xr.Variable]:
    """The mean over trials, skipping NaN, and its standard error, in which repeats of a prompt count as one."""
    values = values.transpose("trial", ...)
    groups, known = codes(prompts), ~np.isnan(values.values)
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(known, values.values, 0).sum(0) / known.sum(0)
        sums = np.add.reduceat(np.where(known, values.values - mean, 0)[order], starts)
        distinct = np.logical_or.reduceat(known[order], starts).sum(0)
        error = np.sqrt((sums**2).sum(0) * distinct / (distinct - 1)) / known.sum(0)
    return xr.Variable(values.dims[1:], mean), xr.Variable(values.dims[1:], np.where(distinct > 1, error, np.nan))


def _summarise(result: xr.Dataset) -> dict[str, xr.Variable]:
    prompts, found = result.prompt_id.values, {}
    edited, null, clean = (_counted(result, prefix) for prefix in ("", "null_", "clean_"))
    corrupt = _counted(result, "corrupt_") if "corrupt_top_token" in result else {}

    def mean(values: xr.Variable) -> xr.Variable:
        return mean_and_error(values, prompts)[0]

    def report(name: str, values: xr.Variable, floor: xr.Variable) -> None:
        found[name], found[f"{name}_se"] = mean_and_error(values, prompts)
        found[f"{name}_floor"] = floor

    for name, values in edited.items():
        floor, label = mean(abs(null[name] - clean[name])), "mean_number" if name == "number" else name
        report(label, values, floor)
        if name in _LEVELS:
            report(f"{name}_change", values - clean[name], floor)
            found[f"clean_{label}"] = mean(clean[name])
        if corrupt and name != "unparsed_rate":
            found[f"corrupt_{label}"] = mean(corrupt[name])
            gained, lost = values - corrupt[name], clean[name] - corrupt[name]
            gained, lost = gained.where(lost.notnull()), lost.set_dims(gained.sizes).where(gained.notnull())
            gap = mean(lost)
            gap = gap.where(abs(gap) > np.maximum(floor, 1e-6))  # no recovery is defined if nothing was lost
            share = mean(gained) / gap
            # A ratio of means, with the delta method's error.
            report(f"{name}_recovery", 100 * (share + (gained - share * lost) / gap), 100 * floor / abs(gap))
    if "logits" in result:
        gaps = abs(result.null_logits - result.clean_logits).where(result.counted).variable
        found["noise_floor"] = gaps.reduce(np.fmax.reduce, "choice").reduce(np.fmax.reduce, "trial")
    counted = result.counted.variable.transpose("trial", ...)
    found["n"] = xr.Variable(counted.dims[1:], counted.values[np.unique(prompts, return_index=True)[1]].sum(0))
    return found


def metrics(result: xr.Dataset) -> xr.Dataset:
    """The means of `trial_metrics`, each with `_se` and the null edit's `_floor`; and recovery, in percent.

    A sweep's result already holds these for all its trials. Call this on a selection of them.
    """
    inputs = _inputs(result)
    coords = {name: coord for name, coord in inputs.top_token.coords.items() if "trial" not in coord.dims}
    if "layer" not in inputs.dims:
        return xr.Dataset(_summarise(inputs.compute()), coords, result.attrs)
    layers = inputs.sizes["layer"]
    step = max(1, BLOCK_VALUES * layers // (inputs.top_token.size * inputs.sizes.get("choice", 1)))
    parts = [_summarise(inputs.isel(layer=slice(at, at + step)).compute()) for at in range(0, layers, step)]
    joined = {
        name: xr.Variable.concat([part[name] for part in parts], "layer") if "layer" in first.dims else first
        for name, first in parts[0].items()
    }
    return xr.Dataset(joined, coords, result.attrs)
