"""The counterpart of each results figure in the paper."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xarray as xr

import streambank as sb
from streambank.confidence.claims import Effect, confidence_metric
from streambank.confidence.experiments import MAIN, Findings

_DISRUPTION = ["change_rate", "logit_diff_change"]


class Shown(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Any
    table: xr.Dataset


def _conditions(results: Mapping[str, xr.Dataset]) -> xr.Dataset:
    summaries = [result.drop_dims(["trial", "choice", "step"], errors="ignore") for result in results.values()]
    return xr.concat(summaries, xr.Variable("condition", list(results)), data_vars="all")


def figures(found: Findings, measured: Mapping[str, Effect], window: int) -> Iterator[Shown]:
    behaviour, form = found.behaviour, found.behaviour.form.name
    confidence = confidence_metric(found)
    # The paper's confidence is the top class's midpoint; the claims use the expectation, which is less noisy.
    both = [confidence] if confidence == "number_change" else ["top_confidence_change", confidence]

    def show(
        name: str, title: str, paper: str, caption: str, result: xr.Dataset, metrics: Any = None, kind: str = "auto"
    ) -> Shown:
        sizes = (
            f" n = {' to '.join(dict.fromkeys(f'{int(n):,}' for n in (result.n.min(), result.n.max())))}."
            if "n" in result
            else ""
        )
        source = f" The paper's figure {paper}." if paper else ""
        return Shown(f"{form}-{name}", title, caption + sizes + source, sb.plot(result, metrics, kind=kind), result)

    if calibration := behaviour.calibration:
        paper = {"class": "9, or 15", "numeric": "14"}.get(form, "")
        yield show(
            "calibration",
            "Calibration",
            paper,
            f"Accuracy against {behaviour.measure} confidence, and its distribution.",
            calibration,
        )
    if result := found.sweeps.get("steering"):
        caption = "High (green) and low (red) confidence vectors, added at one layer and position."
        answer = ["first answer", "last answer"]
        yield show(
            "steering", "Steering", "2" if form == "class" else "16", caption, result.drop_sel(position=answer), both
        )
        yield show("steering-answer", "Steering at the answer", "10", caption, result.sel(position=answer), both)
    if result := found.sweeps.get("patching"):
        level = "mean_number" if confidence == "number_change" else "top_confidence"
        caption = "The answer's embeddings become means, and one clean activation is put back. Grey is the clean run."
        metrics = [
            "logit_diff",
            "change_rate",
            level,
            "logit_diff_recovery",
            "change_rate_recovery",
            level.replace("mean_", "") + "_recovery",
        ]
        yield show(
            "patching",
            "Corrupt and restore",
            "3",
            caption + " An undefined recovery is left blank.",
            result,
            metrics,
            "lines",
        )
    if result := found.sweeps.get("ablation"):
        yield show(
            "ablation",
            "Mean ablation",
            "11",
            "One activation is replaced by a balanced mean.",
            result,
            _DISRUPTION,
            "lines",
        )
    if found.swaps:
        rates = ", ".join(f"{label} {result.attrs['match_rate']:.0%}" for label, result in found.swaps.items())
        caption = (
            f"high→low is a confident recipient given an unconfident donor's activation. Length bins matched: {rates}."
        )
        yield show("swap", "Swaps", "5, and 17", caption, _conditions(found.swaps), [*_DISRUPTION, confidence], "lines")
    for name, result in found.probes.items():
        main = result.sel(position=[label for label in (*MAIN, "FCC", "question 3") if label in result.position])
        caption = "Held-out scores, with 95% intervals. Unique is what they add to log-probability (dashed)."
        shown = show(f"probe-{name}", f"Probes for {name}", "6", caption, main, ["score", "unique"], "lines")
        shown.figure.axes[0].axhline(float(result.baseline_score.mean()), color="0.3", linestyle="--", linewidth=1)
        if name == "correctness":
            shown.figure.axes[0].axhline(behaviour.auroc[0], color="0.3", linestyle=":", linewidth=1)
            shown = shown._replace(caption=shown.caption + " The dotted line is the model's own confidence.")
        yield shown
        yield show(
            f"probe-{name}-all",
            f"Probes for {name}, at every position",
            "6",
            "Class 0 is the first class name's first token.",
            result,
            "score",
            "heatmap",
        )
    if found.knockouts:
        extent, paper = (f"{window} layers around each layer", "7") if form == "minimal" else ("every layer", "18")
        caption = f"X→Y stops X attending to Y, in {extent}. Q is the question, and A the answer."
        yield show("knockout", "Attention knockout", paper, caption, _conditions(found.knockouts), _DISRUPTION)
    if measured:
        peaks = xr.Dataset(coords={"position": MAIN})
        for name, effect in measured.items():
            for suffix, values in zip(("_layer", "", "_se"), zip(*map(effect.peak, MAIN))):
                peaks[name + suffix] = "position", list(values)
            peaks[f"{name}_floor"] = effect.floor
        caption = (
            "Each position's largest effect. "
            + "; ".join(f"{name}: {effect.unit}" for name, effect in measured.items())
            + "."
        )
        yield show("peaks", "Peak effects", "19", caption, peaks, list(measured), "bars")
