"""The paper's claims, judged by fixed tests."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy.special import stdtrit

from streambank.confidence import routes
from streambank.confidence.effects import CONFIDENCE, Effect
from streambank.confidence.findings import Findings

SUPPORTED, REFUTED, UNCLEAR = "supported", "not supported", "inconclusive"
ORDER, CONTROLS, VARIANCE = "PANL before CC", "Controls flat", "Variance beyond log-probability"
RETRIEVED, AUTOMATIC = "Retrieved from PANL", "Automatic"
CLAIMS = [ORDER, CONTROLS, VARIANCE, RETRIEVED, AUTOMATIC]
# An interval can't show that an effect is nothing, only that it is small. These say how small.
SMALLEST_EFFECT = 0.05  # of CC's peak, which is the whole of the rating
CONTROL_SHARE = 0.25  # of PANL's peak
ROUTE_SHARE = 0.1  # of the gap between high and low trials
SMALLEST_R2 = 0.01
FEWEST_TRIALS = 10  # for a t interval, or a resample, to mean much
RESAMPLES = 1000
TIE = 1e-9  # effects this close are equal
CONTROL_SITES = ("PANL+1", "FCC", "answer colon")
TESTS = {
    ORDER: (
        "In each experiment, PANL and CC must each have an effect whose 95% interval, corrected for the number of "
        f"layers, clears the noise floor and {SMALLEST_EFFECT:.0%} of CC's peak; and PANL must reach half of its peak "
        f"at an earlier layer than CC does in 95% of {RESAMPLES:,} resamples of the trials. Steering at PANL must also "
        "beat vectors from shuffled labels (one-sided p ≤ 0.05), at the layer where the swaps peak. It is not "
        "supported if CC has an effect and PANL's is inside that bound at every layer, or if PANL is not earlier in "
        "95% of resamples. Overall, at least half of the experiments must agree, and none may say the opposite."
    ),
    CONTROLS: (
        "At PANL+1, the answer colon and FCC, the corrected 95% interval at every layer must lie within "
        f"{CONTROL_SHARE:.0%} of PANL's peak (or {SMALLEST_EFFECT:.0%} of CC's, if that is more). It is not supported "
        "if any interval lies wholly outside. Overall, as above."
    ),
    VARIANCE: (
        "At some layer, the R² for confidence that PANL's activations add to six summaries of the answer's "
        f"log-probabilities must have a corrected 95% interval above {SMALLEST_R2}; and so must what they add to those "
        "and the answer colon's activations, which know the question but not the answer. It is not supported if, for "
        "either, every layer's interval is below that. PANL never counts as adding more than it scores alone."
    ),
    RETRIEVED: (
        "Confidence is retrieved from PANL, and not computed just in time. Each route is cut in every layer, and "
        "judged by the 95% interval of the share that it closes of the gap between high and low trials. Cutting every "
        f"later token off from PANL must close over {ROUTE_SHARE:.0%} more than cutting them off from PANL+1. Cutting "
        f"CC off from the question and answer, the paper's test, must change the gap by under {ROUTE_SHARE:.0%}; and "
        "so must cutting off every token after PANL, since any of those could do the computing for CC. It is not "
        "supported if any of the three intervals lies wholly on the wrong side."
    ),
    AUTOMATIC: (
        "Confidence is cached before the model knows that it will be asked. The swaps must show PANL before CC under "
        "a prompt in which nothing before PANL hints at a rating. Any other prompt leaves this inconclusive."
    ),
}


def smallest(effect: Effect) -> float:
    return max(SMALLEST_EFFECT * effect.peak("CC").size, effect.floor, 1e-6)


def is_present(effect: Effect, position: str) -> bool:
    return len(effect.values) >= FEWEST_TRIALS and bool(effect.bounds(position)[0].max() > smallest(effect))


def _half_peak(curves: np.ndarray) -> np.ndarray:
    return (curves >= curves.max(-1, keepdims=True) / 2).argmax(-1)


def onset(effect: Effect, position: str) -> int | None:
    """The first layer at half the peak. CC's own peak says nothing: it is at the last layer in any model."""
    if not is_present(effect, position):
        return None
    return int(effect.values.layer[_half_peak(effect.at(position).mean(0))])


def order(effect: Effect) -> str:
    if not is_present(effect, "CC"):
        return UNCLEAR
    if not is_present(effect, "PANL"):
        return REFUTED if effect.bounds("PANL")[1].max() < smallest(effect) else UNCLEAR
    count = len(effect.values)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    earlier = np.mean(_half_peak(weights @ effect.at("PANL")) < _half_peak(weights @ effect.at("CC")))
    return SUPPORTED if earlier >= 0.95 else REFUTED if earlier <= 0.05 else UNCLEAR


def _above(low: np.ndarray, high: np.ndarray, limit: float) -> str:
    """Whether some interval is above the limit."""
    return SUPPORTED if (low > limit).any() else REFUTED if (high < limit).all() else UNCLEAR


def _within(low: np.ndarray, high: np.ndarray, limit: float) -> str:
    """Whether every interval is within the limit, on either side of zero."""
    if ((low > limit) | (high < -limit)).any():
        return REFUTED
    return SUPPORTED if (np.maximum(-low, high) < limit).all() else UNCLEAR


def controls(effect: Effect) -> str:
    if not is_present(effect, "CC"):
        return UNCLEAR
    low, high = np.concatenate([effect.bounds(site) for site in CONTROL_SITES if site in effect.values.position], 1)
    return _within(low, high, max(CONTROL_SHARE * effect.peak("PANL").size, smallest(effect)))


def shuffle_p_value(result: xr.Dataset) -> float:
    """The share of all the vectors, shuffled and real, that raise confidence as far as the real one does."""
    change = result[CONFIDENCE]
    return float((change >= change.sel(vector="real") - TIE).mean())


def retrieval(lost: Effect) -> dict[str, str]:
    """From the share of the gap that each route's loss closes."""
    beyond_control = replace(lost, values=lost.values - lost.values.sel(position=routes.CACHE_CONTROL, drop=True))
    verdicts = {
        "PANL is read": _above(*beyond_control.bounds(routes.CACHE), ROUTE_SHARE),
        "CC does not recompute": _within(*lost.bounds(routes.AT_CC), ROUTE_SHARE),
        "no later token recomputes": _within(*lost.bounds(routes.AFTER_PANL), ROUTE_SHARE),
    }
    return verdicts if len(lost.values) >= FEWEST_TRIALS else dict.fromkeys(verdicts, UNCLEAR)


def adds_variance(probes: xr.Dataset | None) -> str:
    """Whether PANL adds to the baseline of these probes.

    A baseline that overfits scores below zero, and anything then adds to it. So PANL must also predict by itself.
    """
    if probes is None:
        return UNCLEAR
    site, freedom = probes.sel(position="PANL"), probes.sizes["fold"] - 1
    widening = stdtrit(freedom, 1 - 0.025 / probes.sizes["layer"]) / stdtrit(freedom, 0.975)

    def bound(end: str) -> np.ndarray:
        ends = [site[name] + widening * (site[f"{name}_{end}"] - site[name]) for name in ("unique", "score")]
        return np.minimum(ends[0].values, ends[1].values)

    return _above(bound("low"), bound("high"), SMALLEST_R2)


def most_of(verdicts: Iterable[str]) -> str:
    """For experiments that each test the whole claim."""
    verdicts = list(verdicts)
    for verdict, opposite in ((SUPPORTED, REFUTED), (REFUTED, SUPPORTED)):
        if verdicts and 2 * verdicts.count(verdict) >= len(verdicts) and opposite not in verdicts:
            return verdict
    return UNCLEAR


def all_of(verdicts: Iterable[str]) -> str:
    """For tests that each cover a part of the claim."""
    found = set(verdicts)
    return REFUTED if REFUTED in found else SUPPORTED if found == {SUPPORTED} else UNCLEAR


def judge(found: Findings, measured: Mapping[str, Effect], lost: Effect | None) -> dict[str, dict[str, str]]:
    """For each claim that this format's experiments test, the verdict overall and of each part."""
    parts = {}
    if measured:
        void = {"patching": UNCLEAR} if "patching" in found.sweeps and "patching" not in measured else {}
        parts[ORDER] = {name: order(effect) for name, effect in measured.items()} | void
        if parts[ORDER].get("steering") == SUPPORTED and shuffle_p_value(found.sweeps["shuffles"]) > 0.05:
            parts[ORDER]["steering"] = UNCLEAR
        parts[CONTROLS] = {name: controls(effect) for name, effect in measured.items()} | void
    if found.probes:
        parts[VARIANCE] = {
            "probes": adds_variance(found.probes.get("confidence")),
            "beyond the answer colon": adds_variance(found.probes.get("control")),
        }
    if lost is not None and set(routes.JUDGED) <= set(found.knockouts):
        parts[RETRIEVED] = retrieval(lost)
    if measured and found.behaviour.form.is_unannounced:
        parts[AUTOMATIC] = {"swap": parts[ORDER]["swap"]}
    combine = {ORDER: most_of, CONTROLS: most_of}
    return {claim: {"overall": combine.get(claim, all_of)(each.values()), **each} for claim, each in parts.items()}
