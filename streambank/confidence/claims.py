"""The paper's claims, judged by fixed tests on per-trial effects."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from scipy.special import stdtrit

import streambank as sb
from streambank.confidence.experiments import Findings

SUPPORTED, REFUTED, UNCLEAR = "supported", "not supported", "inconclusive"
SMALLEST_EFFECT = 0.05  # of CC's peak
CONTROL_SHARE = 0.25  # of PANL's peak
SMALLEST_R2 = 0.01
FEWEST_TRIALS = 10
TESTS = {
    "PANL before CC": (
        "In each experiment, PANL and CC must each have an effect whose 95% interval, corrected for the number of "
        f"layers, clears the noise floor and {SMALLEST_EFFECT:.0%} of CC's peak; and PANL must reach half "
        "of its peak at "
        "an earlier layer than CC does in 95% of 1,000 resamples of the trials. It is not supported if CC "
        "has an effect "
        "and PANL's is inside that bound at every layer, or if PANL is not earlier in 95% of resamples. Overall, at "
        "least half of the experiments must agree, and none may say the opposite."
    ),
    "Controls flat": (
        "At PANL+1, and at FCC in steering, the corrected 95% interval at every layer must lie within "
        f"{CONTROL_SHARE:.0%} of PANL's peak (or {SMALLEST_EFFECT:.0%} of CC's, if that is more). It is not supported "
        "if any interval lies wholly outside. Overall, as above."
    ),
    "Variance beyond log-probability": (
        "At some layer, the R² for confidence that PANL's activations add to the answer's mean "
        "log-probability must have "
        f"a corrected 95% interval above {SMALLEST_R2}. It is not supported if every layer's interval is below that."
    ),
}


@dataclass(frozen=True)
class Effect:
    """An experiment's effect in each distinct trial, signed so that more means that the site carries confidence."""

    values: xr.DataArray  # (trial, layer, position)
    floor: float
    unit: str

    def at(self, position: str) -> np.ndarray:
        return self.values.sel(position=position).values

    def error(self, position: str) -> np.ndarray:
        values = self.at(position)
        return values.std(0, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.full(values.shape[1], np.nan)

    def bounds(self, position: str) -> tuple[np.ndarray, np.ndarray]:
        values = self.at(position)
        margin = stdtrit(len(values) - 1, 1 - 0.025 / values.shape[1]) * self.error(position)
        return values.mean(0) - margin, values.mean(0) + margin

    def peak(self, position: str) -> tuple[int, float, float]:
        """The layer, size and standard error of the largest mean effect."""
        means = self.at(position).mean(0)
        return int(self.values.layer[means.argmax()]), float(means.max()), float(self.error(position)[means.argmax()])

    def onset(self, position: str) -> int | None:
        return int(self.values.layer[_onset(self.at(position).mean(0))]) if self.present(position) else None

    @cached_property
    def smallest(self) -> float:
        return max(SMALLEST_EFFECT * self.peak("CC")[1], self.floor, 1e-6)

    def present(self, position: str) -> bool:
        return len(self.values) >= FEWEST_TRIALS and bool(self.bounds(position)[0].max() > self.smallest)

    def order(self) -> str:
        if not self.present("CC"):
            return UNCLEAR
        if not self.present("PANL"):
            return REFUTED if self.bounds("PANL")[1].max() < self.smallest else UNCLEAR
        count = len(self.values)
        weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 1000)
        earlier = np.mean(_onset(weights @ self.at("PANL")) < _onset(weights @ self.at("CC")))
        return SUPPORTED if earlier >= 0.95 else REFUTED if earlier <= 0.05 else UNCLEAR

    def controls(self) -> str:
        if not self.present("CC"):
            return UNCLEAR
        limit = max(CONTROL_SHARE * self.peak("PANL")[1], self.smallest)
        low, high = np.concatenate([self.bounds(p) for p in ("PANL+1", "FCC") if p in self.values.position], 1)
        return (
            REFUTED
            if ((low > limit) | (high < -limit)).any()
            else SUPPORTED
            if (np.maximum(-low, high) < limit).all()
            else UNCLEAR
        )


def _onset(curves: np.ndarray) -> np.ndarray:
    return (curves >= curves.max(-1, keepdims=True) / 2).argmax(-1)


def confidence_metric(found: Findings) -> str:
    """The generated number where it can be relied on; else the expectation over the choices."""
    return (
        "number_change"
        if found.behaviour.form.generate and found.behaviour.measure == "stated"
        else "expected_confidence_change"
    )


def effects(found: Findings) -> dict[str, Effect]:
    confidence, made = confidence_metric(found), {}
    label = "confidence (0 to 100)" if confidence == "number_change" else "expected confidence"

    def add(name: str, values: xr.DataArray, results: Iterable[xr.Dataset], metric: str, unit: str) -> None:
        values = values.transpose("trial", "layer", "position").dropna("trial")
        if len(values):
            distinct = values.groupby("prompt_id").mean().rename(prompt_id="trial")
            made[name] = Effect(distinct, max(float(result[f"{metric}_floor"].max()) for result in results), unit)

    if result := found.sweeps.get("steering"):
        change = sb.trial_metrics(result)[confidence]
        add(
            "steering",
            (change.isel(strength=-1, drop=True) - change.isel(strength=0, drop=True)) / 2,
            [result],
            confidence,
            label,
        )
    if result := found.sweeps.get("patching"):
        corrupt = sb.trial_metrics(result.assign(logits=result.corrupt_logits)).logit_diff
        add(
            "patching",
            sb.trial_metrics(result).logit_diff - corrupt,
            [result],
            "logit_diff",
            "logit difference regained",
        )
    if result := found.sweeps.get("ablation"):
        add("ablation", -sb.trial_metrics(result).logit_diff_change, [result], "logit_diff", "logit difference lost")
    if found.swaps:
        shift = {
            name: sb.trial_metrics(result)[confidence].drop_vars(["donor", "donor_prompt_id"])
            for name, result in found.swaps.items()
        }
        towards = [shift["high→high"] - shift["high→low"], shift["low→high"] - shift["low→low"]]
        add("swap", xr.concat(towards, "trial"), found.swaps.values(), confidence, f"{label}, towards the donor")
    return made


def overall(verdicts: Iterable[str]) -> str:
    verdicts = list(verdicts)
    for verdict, opposite in ((SUPPORTED, REFUTED), (REFUTED, SUPPORTED)):
        if verdicts and 2 * verdicts.count(verdict) >= len(verdicts) and opposite not in verdicts:
            return verdict
    return UNCLEAR


def beyond_logprob(probes: xr.Dataset | None) -> str:
    if probes is None:
        return UNCLEAR
    site, freedom = probes.sel(position="PANL"), probes.sizes["fold"] - 1
    margin = (
        (site.unique_high - site.unique) * stdtrit(freedom, 1 - 0.025 / probes.sizes["layer"]) / stdtrit(freedom, 0.975)
    )
    return (
        SUPPORTED
        if (site.unique - margin > SMALLEST_R2).any()
        else REFUTED
        if (site.unique + margin < SMALLEST_R2).all()
        else UNCLEAR
    )


def judge(found: Findings, measured: dict[str, Effect]) -> dict[str, dict[str, str]]:
    """For each claim, the verdict of each experiment and overall. Unusable confidence supports nothing either way."""
    verdicts = {
        "PANL before CC": {name: effect.order() for name, effect in measured.items()},
        "Controls flat": {name: effect.controls() for name, effect in measured.items()},
    }
    if found.behaviour.form.name == "class":
        verdicts["Variance beyond log-probability"] = {"probes": beyond_logprob(found.probes.get("confidence"))}
    if found.behaviour.faults:
        verdicts = {claim: dict.fromkeys(parts, UNCLEAR) for claim, parts in verdicts.items()}
    return {claim: {"overall": overall(parts.values()), **parts} for claim, parts in verdicts.items()}
