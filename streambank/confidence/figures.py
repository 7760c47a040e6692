"""The counterpart of each results figure in the paper, and those of the experiments that it lacks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xarray as xr

import streambank as sb
from streambank.confidence.claims import shuffle_p_value
from streambank.confidence.effects import CONFIDENCE, UNITS
from streambank.confidence.experiments import CONTROL_SITE
from streambank.confidence.findings import Findings
from streambank.confidence.interventions import ALONG_DIRECTION, MAIN
from streambank.confidence.judged import Judged

_DISRUPTION = ["change_rate", "logit_diff_change"]
# The paper's confidence is the top class's value; the claims use the expectation, which is less noisy.
_BOTH = ["top_confidence_change", CONFIDENCE]


class Shown(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Any
    table: xr.Dataset


def _show(name: str, title: str, caption: str, result: xr.Dataset, metrics: Any = None, kind: str = "auto") -> Shown:
    if "n" in result:
        caption += f" n = {' to '.join(dict.fromkeys(f'{int(n):,}' for n in (result.n.min(), result.n.max())))}."
    return Shown(name, title, caption, sb.plot(result, metrics, kind=kind), result)


def _conditions(results: Mapping[str, xr.Dataset]) -> xr.Dataset:
    summaries = [result.drop_dims(["trial", "choice"], errors="ignore") for result in results.values()]
    return xr.concat(summaries, xr.Variable("condition", list(results)), data_vars="all")


def figures(judged: Judged, window: int) -> Iterator[Shown]:
    found = judged.found
    yield from _calibration(found)
    yield from _swaps(judged)
    yield from _steering(found)
    yield from _replacements(found)
    yield from _probes(found)
    yield from _knockouts(found, window)
    yield from _peaks(judged)


def _calibration(found: Findings) -> Iterator[Shown]:
    behaviour = found.behaviour
    if curve := behaviour.phase0.curve:
        caption = "Accuracy against the confidence stated with the answer, as in the paper's figures 9, 14 and 15."
        yield _show("calibration-phase0", "Calibration in phase 0", caption, curve)
    if curve := behaviour.calibration.curve:
        caption = f"Accuracy against {behaviour.measure} confidence, when the answer is fed back."
        yield _show("calibration", "Calibration in phase 1", caption, curve)


def _swaps(judged: Judged) -> Iterator[Shown]:
    if swaps := judged.found.swaps:
        rates = ", ".join(f"{label} {result.attrs['match_rate']:.0%}" for label, result in swaps.items())
        caption = (
            "high→low is a confident recipient given an unconfident donor's activation, as in the paper's figures 5 "
            f"and 17. Length bins matched: {rates}."
        )
        yield _show("swap", "Swaps", caption, _conditions(swaps), [*_DISRUPTION, CONFIDENCE], "lines")
    if compared := judged.swaps_compared:
        names = {"probe": "probe_at_CC", "rating": "expected_confidence"}
        by_swap = {
            what: xr.merge(compared[what, on].curves(name).sel(position=ALONG_DIRECTION) for on, name in names.items())
            for what in ("whole", "direction")
        }
        caption = (
            "The shift towards a donor of the other confidence, when only the component along the steering vector is "
            "swapped. It is read on a probe at CC in the last swept layer, and on the rating. The paper lacks this."
        )
        title = "Swaps along the confidence direction"
        shown = _show("direction", title, caption, _conditions(by_swap), list(names.values()), "lines")
        for ax in shown.figure.axes:
            ax.set_ylabel(f"shift in {ax.get_ylabel()}")
        yield shown


def _steering(found: Findings) -> Iterator[Shown]:
    if result := found.sweeps.get("steering"):
        caption = "The high-confidence vector, added or taken away at one site, as in the paper's figures 2 and 16."
        answer = [CONTROL_SITE, "last answer"]
        yield _show("steering", "Steering", caption, result.drop_sel(position=answer), _BOTH)
        caption = "The same at the colon before the answer, a control, and at its last token (the paper's figure 10)."
        yield _show("steering-answer", "Steering at the answer", caption, result.sel(position=answer), _BOTH)
    if result := found.sweeps.get("steering-first"):
        caption = "Only answers of two tokens or more, since a single token is also the last."
        yield _show("steering-first", "Steering at the answer's first token", caption, result, _BOTH)
    if result := found.sweeps.get("shuffles"):
        caption = (
            f"At PANL in layer {result.layer.item()}, where the swaps peak. Against vectors of equal norm from "
            f"shuffled labels, the real one has a one-sided p of {shuffle_p_value(result):.2g}."
        )
        yield _show("shuffles", "Steering with shuffled vectors", caption, result, CONFIDENCE, "bars")


def _replacements(found: Findings) -> Iterator[Shown]:
    if result := found.sweeps.get("patching"):
        caption = (
            "The answer's embeddings become means, and one clean activation is put back, as in the paper's figure 3. "
            "An undefined recovery is left blank. The answer colon comes before what is "
            "corrupted, so it can recover nothing."
        )
        levels = ["logit_diff", "change_rate", "top_confidence"]
        metrics = [*levels, *(f"{level}_recovery" for level in levels)]
        yield _show("patching", "Corrupt and restore", caption, result, metrics, "lines")
    if result := found.sweeps.get("ablation"):
        caption = "One activation is replaced by a balanced mean, as in the paper's figure 11."
        yield _show("ablation", "Mean ablation", caption, result, _DISRUPTION, "lines")


def _probes(found: Findings) -> Iterator[Shown]:
    for name in [name for name in ("correctness", "confidence") if name in found.probes]:
        result = found.probes[name]
        sites = [label for label in (*MAIN, CONTROL_SITE, "FCC", "question 3") if label in result.position]
        baseline = "mean log-probability" if name == "correctness" else "log-probabilities, in six summaries"
        caption = f"Held-out scores, as in the paper's figure 6. Unique is beyond the answer's {baseline}."
        shown = _show(f"probe-{name}", f"Probes for {name}", caption, result.sel(position=sites), ["score", "unique"])
        _mark_level(shown.figure.axes[0], float(result.baseline_score.mean()), "log-probability", "-.", "left")
        if name == "correctness":
            _mark_level(shown.figure.axes[0], found.behaviour.calibration.auroc, "its own confidence", ":", "right")
        yield shown
        caption = "Question 3 is its third token; class 0, where there is one, is the first class name's first token."
        yield _show(f"probe-{name}-all", f"Probes for {name}, at every position", caption, result, "score", "heatmap")
    if control := found.probes.get("control"):
        caption = "What PANL adds to the log-probabilities and the answer colon's activations together."
        yield _show("probe-control", "Beyond the control site", caption, control.sel(position=["PANL"]), "unique")


def _mark_level(ax: Any, level: float, label: str, dashes: str, side: str) -> None:
    ax.axhline(level, color="0.3", linestyle=dashes, linewidth=1)
    x = {"left": 0.01, "right": 0.99}[side]
    ax.text(x, level, label, transform=ax.get_yaxis_transform(), ha=side, va="bottom", fontsize=7.5, color="0.2")


def _knockouts(found: Findings, window: int) -> Iterator[Shown]:
    for name, results, extent in [
        ("knockout", found.knockouts, "every layer, as in the paper's figure 18"),
        ("window", found.windows, f"{window} layers around each layer, as in the paper's figure 7"),
    ]:
        if results:
            caption = f"X→Y stops X attending to Y, in {extent}. Q is the question, and A the answer."
            yield _show(
                name,
                "Attention knockout" + " by layer" * (name == "window"),
                caption,
                _conditions(results),
                _DISRUPTION,
            )


def _peaks(judged: Judged) -> Iterator[Shown]:
    if not judged.effects:
        return
    peaks = xr.Dataset(coords={"position": MAIN})
    for name, effect in judged.effects.items():
        layers = xr.DataArray([effect.peak(position).layer for position in MAIN], {"position": MAIN})
        at_peak = effect.curves(name).sel(position=layers.position, layer=layers)
        peaks = peaks.merge(at_peak.reset_coords("layer").rename(layer=f"{name}_layer"))
    caption = "Each position's largest effect, as in the paper's figure 19."
    shown = _show("peaks", "Peak effects", caption, peaks, list(judged.effects), "bars")
    for ax, name in zip(shown.figure.axes, judged.effects):
        ax.set(title=name, xlabel=UNITS[name])
    yield shown
