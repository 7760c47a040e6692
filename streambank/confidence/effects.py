"""Each experiment's effect in each trial, signed so that more means that the site or route carries confidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import stdtrit

import streambank as sb
from streambank.confidence.findings import Findings

CONFIDENCE = "expected_confidence_change"  # every pass has one, whereas a generated rating can be unreadable
LEAST_ON_CLASSES = 0.05  # of the probability; below it, their logits are no rating
UNITS = {
    "steering": "expected confidence",
    "patching": "logit difference regained",
    "ablation": "logit difference lost",
    "swap": "expected confidence, towards the donor",
}


class Peak(NamedTuple):
    layer: int
    size: float
    error: float


@dataclass(frozen=True)
class Effect:
    values: xr.DataArray  # (trial, layer, position); the trials are independent
    floor: float  # what a null edit changes
    trials: int  # before those with one donor were joined
    sizes: tuple[int, ...]  # of the groups, whose means were taken out of the spread

    def at(self, position: str) -> np.ndarray:
        return self.values.sel(position=position).values

    def error(self, position: str) -> np.ndarray:
        values = self.at(position)
        if min(self.sizes) < 2:
            return np.full(values.shape[1], np.nan)
        return values.std(0, ddof=len(self.sizes)) / np.sqrt(len(values))

    def bounds(self, position: str, corrected: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """A 95% interval at each layer. The claims correct it for the number of layers; figures do not."""
        values = self.at(position)
        freedom = len(self.sizes) * (min(self.sizes) - 1)  # as if no group were larger than the smallest
        tail = 0.025 / values.shape[1] if corrected else 0.025
        margin = stdtrit(freedom, 1 - tail) * self.error(position)
        return values.mean(0) - margin, values.mean(0) + margin

    def peak(self, position: str) -> Peak:
        means = self.at(position).mean(0)
        at = int(means.argmax())
        return Peak(self.values.layer.values.tolist()[at], float(means[at]), float(self.error(position)[at]))

    def curves(self, name: str) -> xr.Dataset:
        """The mean, its standard error and its interval, by layer and position, as `sb.plot` takes them."""
        positions = self.values.position.values
        low, high = zip(*(self.bounds(position, corrected=False) for position in positions))
        spread = {"se": [self.error(position) for position in positions], "low": low, "high": high}
        found = {f"{name}_{part}": (("layer", "position"), np.stack(each, 1)) for part, each in spread.items()}
        return xr.Dataset({name: self.values.mean("trial"), **found, f"{name}_floor": self.floor})


def pooled(groups: Sequence[xr.DataArray], floor: float, trials: int | None = None) -> Effect:
    """The mean of the groups' means. A gap between high and low trials is by design, so it is no part of the error."""
    groups = [each.reset_coords(drop=True).transpose("trial", "layer", "position") for each in groups]
    if any(each.isnull().any() for each in groups):
        raise sb.StreambankError(
            "An edited pass gave no number. If the model runs in float16, use bfloat16 or float32."
        )
    sizes = [each.sizes["trial"] for each in groups]
    middle = sum(each.mean("trial") for each in groups) / len(groups)
    # Each group weighs the same in the mean, so a trial of a smaller group weighs more in the error.
    spread = [(each - each.mean("trial")) * np.mean(sizes) / size for each, size in zip(groups, sizes)]
    return Effect(xr.concat(spread, "trial") + middle, floor, trials or sum(sizes), tuple(sizes))


def _floor(metric: str, *results: xr.Dataset) -> float:
    return max(float(result[f"{metric}_floor"].max()) for result in results)


def swap_effect(swaps: Mapping[str, xr.Dataset], metric: str = CONFIDENCE) -> Effect:
    """The shift towards a donor of the other confidence; beyond that from a donor of the same, if there was one."""
    groups, trials = [], 0
    for across, within, sign in (("high→low", "high→high", -1), ("low→high", "low→low", 1)):
        shift = sign * sb.trial_metrics(swaps[across])[metric].compute()
        trials += shift.sizes["trial"]
        if within in swaps:
            shift = shift - sign * sb.trial_metrics(swaps[within])[metric].variable
        groups.append(by_donor(shift, swaps[within].donor.values if within in swaps else None))
    return pooled(groups, _floor(metric, *swaps.values()), trials)


def by_donor(shift: xr.DataArray, control_donors: np.ndarray | None) -> xr.DataArray:
    """One sample for each donor. Where the control swaps share donors too, the spread widens by what that adds."""
    means = shift.groupby("donor").mean().rename(donor="trial")
    if control_donors is None:
        return means
    residuals = shift - shift.mean("trial")

    def variance(clusters: np.ndarray) -> xr.DataArray:
        return (residuals.assign_coords(cluster=("trial", clusters)).groupby("cluster").sum() ** 2).sum("cluster")

    own = variance(shift.donor.values)
    added = (variance(control_donors) - (residuals**2).sum("trial")).clip(min=0)
    widening = np.sqrt(1 + (added / own.where(own > 0)).fillna(0))
    return (means - means.mean("trial")) * widening + means.mean("trial")


def steering_effect(result: xr.Dataset) -> Effect:
    """Half the gap between the strongest vectors up and down."""
    change = sb.trial_metrics(result)[CONFIDENCE]
    gap = change.isel(strength=-1, drop=True) - change.isel(strength=0, drop=True)
    return pooled([gap / 2], _floor(CONFIDENCE, result))


def patching_fault(result: xr.Dataset) -> str | None:
    """Why there is nothing for a restored activation to regain, if there is not."""
    if (share := float(result.corrupt_choice_prob.mean())) < LEAST_ON_CLASSES:
        return f"with its answer corrupted, the model stops rating: the classes hold {share:.1%} of its probability"
    if not float((result.clean_logit_diff - result.corrupt_logit_diff).mean()) > _floor("logit_diff", result):
        return "corrupting the answer does not lower the logit difference"
    return None


def effects(found: Findings) -> dict[str, Effect]:
    made = {}
    if result := found.sweeps.get("steering"):
        made["steering"] = steering_effect(result)
    if (result := found.sweeps.get("patching")) and not patching_fault(result):
        corrupt = sb.trial_metrics(result.assign(logits=result.corrupt_logits)).logit_diff
        made["patching"] = pooled([sb.trial_metrics(result).logit_diff - corrupt], _floor("logit_diff", result))
    if result := found.sweeps.get("ablation"):
        made["ablation"] = pooled([-sb.trial_metrics(result).logit_diff_change], _floor("logit_diff", result))
    if found.swaps:
        made["swap"] = swap_effect(found.swaps)
    return made


def gap_lost(knockouts: Mapping[str, xr.Dataset], is_high: np.ndarray) -> Effect:
    """The share of the gap in confidence between high and low trials that each route's loss closes.

    Routes stand as positions. A knockout that moves every rating alike closes none.
    """
    per_trial = [sb.trial_metrics(result) for result in knockouts.values()]
    changes = xr.concat(
        [each[CONFIDENCE].reset_coords(drop=True) for each in per_trial], xr.Variable("position", list(knockouts))
    )
    high = is_high[changes.trial.values]
    clean = (per_trial[0].expected_confidence - per_trial[0][CONFIDENCE]).mean("layer").values
    half_gap = float(clean[high].mean() - clean[~high].mean()) / 2
    groups = [-changes.isel(trial=high) / half_gap, changes.isel(trial=~high) / half_gap]
    return pooled(groups, _floor(CONFIDENCE, *knockouts.values()) / half_gap)
