"""The study's findings in words: for each claim, what the verdict means and the numbers behind it."""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from streambank.confidence import claims, routes
from streambank.confidence.behaviour import Behaviour
from streambank.confidence.claims import AUTOMATIC, CONTROLS, ORDER, REFUTED, RETRIEVED, SUPPORTED, UNCLEAR, VARIANCE
from streambank.confidence.findings import Study
from streambank.confidence.judged import Judged

QUOTED = 3  # of the commonest things that the model said
MEANINGS = {
    ORDER: {
        SUPPORTED: "Confidence is at the newline after the answer (PANL) before it is at the prompt's last token (CC).",
        REFUTED: "Confidence is not at the newline after the answer (PANL) before it is at the last token (CC).",
        UNCLEAR: "It is unclear whether confidence is at the answer's newline (PANL) before the last token (CC).",
    },
    CONTROLS: {
        SUPPORTED: "The same edits do little at the control tokens.",
        REFUTED: "The same edits also work at a control token, so PANL is not alone.",
        UNCLEAR: "The control tokens are not shown to be free of effect.",
    },
    VARIANCE: {
        SUPPORTED: "PANL knows more about the rating than the answer's log-probabilities and the question tell.",
        REFUTED: "PANL knows no more about the rating than the answer's log-probabilities and the question tell.",
        UNCLEAR: "It is unclear whether PANL knows more than the answer's log-probabilities and the question tell.",
    },
    RETRIEVED: {
        SUPPORTED: "The rating is retrieved from PANL, and not computed just in time.",
        REFUTED: "The rating is not simply retrieved from PANL.",
        UNCLEAR: "It is unclear whether the rating is retrieved from PANL alone.",
    },
    AUTOMATIC: {
        SUPPORTED: "PANL holds the confidence before the model is told that it will be asked for.",
        REFUTED: "Untold that a rating is coming, the model does not put its confidence at PANL first.",
        UNCLEAR: "It is unclear whether the model caches its confidence unasked.",
    },
}


def _order(judged: Judged) -> str:
    parts = {name: verdict for name, verdict in judged.verdicts[ORDER].items() if name != "overall"}
    count = sum(verdict == SUPPORTED for verdict in parts.values())
    text = f"{count} of {len(parts)} experiments show that order."
    panl, cc = (claims.onset(judged.effects["swap"], position) for position in ("PANL", "CC"))
    at_panl, at_cc = ("in no layer for sure" if layer is None else f"from layer {layer}" for layer in (panl, cc))
    return f"{text} Swaps work at PANL {at_panl}, and at CC {at_cc}."


def _controls(judged: Judged) -> str:
    swap = judged.effects["swap"]
    control = abs(swap.at("PANL+1").mean(0)).max()
    return f"A swap moves confidence by up to {swap.peak('PANL').size:.2f} at PANL, and {control:.2f} one token later."


def _variance(judged: Judged) -> str:
    def best(probes: xr.Dataset) -> float:
        site = probes.sel(position="PANL")
        return float(np.minimum(site.unique.values, site.score.values).max())

    probes = judged.found.probes
    if not {"confidence", "control"} <= set(probes):
        return "The probes could not be fitted."
    baseline = float(probes["confidence"].baseline_score.sel(position="PANL").mean())
    explained = f"of {baseline:.2f}" if baseline >= 0 else "below zero"
    return (
        f"Log-probabilities give an R² {explained}. "
        f"At its best layer PANL adds {best(probes['confidence']):.2f} to them, and {best(probes['control']):.2f} to "
        "them and the colon before the answer."
    )


def _retrieved(judged: Judged) -> str:
    assert judged.gap_lost is not None
    share = {route: f"{round(100 * judged.gap_lost.peak(route).size)}%" for route in routes.JUDGED}
    return (
        f"Hiding PANL from later tokens closes {share[routes.CACHE]} of the gap between confident and unconfident "
        f"trials (hiding the next token, {share[routes.CACHE_CONTROL]}). Hiding the question and answer from CC closes "
        f"{share[routes.AT_CC]}, and from every token after PANL, {share[routes.AFTER_PANL]}."
    )


def _automatic(judged: Judged) -> str:
    return f"The {judged.found.name} prompt asks only after PANL."


_EVIDENCE: dict[str, Callable[[Judged], str]] = {
    ORDER: _order,
    CONTROLS: _controls,
    VARIANCE: _variance,
    RETRIEVED: _retrieved,
    AUTOMATIC: _automatic,
}


def about_claim(claim: str, judged: Judged | None) -> str:
    """`judged` is the format that tested it, if one did."""
    if judged is None:
        why = (
            "No swap was run under a prompt that asks only after PANL." if claim == AUTOMATIC else "It was not tested."
        )
        return f"{claim}: {UNCLEAR}. {why}"
    verdict = judged.verdicts[claim]["overall"]
    return f"{claim}: {verdict}. {MEANINGS[claim][verdict]} {_EVIDENCE[claim](judged)}"


def about_confidence(model: str, behaviour: Behaviour) -> str:
    auroc, (low, high) = behaviour.calibration.auroc, behaviour.calibration.interval
    return (
        f"{model} answered {behaviour.table.correct.mean():.0%} of {len(behaviour.table):,} questions correctly. Under "
        f"the {behaviour.form.name} prompt, its confidence tells right answers from wrong, with an AUROC of "
        f"{auroc:.2f} (95% interval: {low:.2f} to {high:.2f})."
    )


def about_direction(judged: Judged) -> list[str]:
    """The swap along one direction is a measurement, and no claim of the paper's. It needs an effect to divide."""
    if not judged.swaps_compared or not claims.is_present(judged.effects["swap"], "PANL"):
        return []
    layer = judged.effects["swap"].peak("PANL").layer
    whole, along = (
        float(judged.swaps_compared[what, "probe"].values.sel(layer=layer, position="PANL").mean())
        for what in ("whole", "direction")
    )
    return [
        f"Swapping only the confidence direction at PANL, in layer {layer}, moves a confidence probe at CC by "
        f"{along:.2f} towards the donor. Swapping the whole activation moves it by {whole:.2f}."
    ]


def what_it_said(behaviour: Behaviour) -> str:
    common = behaviour.said.value_counts().head(QUOTED)
    return ", ".join(f"{text!r} ({count} of {len(behaviour.said)})" for text, count in common.items()) or "nothing"


def about_failure(study: Study) -> Sequence[str]:
    """Why each format was of no use, and what the model said under it."""
    faults: list[tuple[Behaviour, str | None]] = [
        (tried.behaviour, tried.fault) for tried in study.pilot if tried.fault
    ]
    faults += [(behaviour, behaviour.fault) for behaviour in study.behaviours]
    return [
        f"{study.model['model']} has no usable confidence under these prompts, so no intervention was run.",
        *(f"Under {each.form.name}, {fault}. It said: {what_it_said(each)}." for each, fault in faults),
        "Try a larger model, other questions, or a format of your own in the settings.",
    ]
