"""The study's report: one self-contained page, with its figures and tables also as files."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from streambank.confidence import claims
from streambank.confidence.behaviour import correlations
from streambank.confidence.context import Context
from streambank.confidence.experiments import MAIN, Findings
from streambank.confidence.figures import figures

TITLES = {"class": "Ten classes", "numeric": "Numeric, 0 to 100", "minimal": "Minimal, 0 to 9"}
# What the paper's text gives for Gemma 3 27B. For Qwen 2.5 7B it gives only the order.
PAPER_LAYERS = {
    "steering": {"PANL": "21 to 25", "CC": "30 to 35"},
    "patching": {"PANL": "25", "CC": "rises after 30"},
    "ablation": {"PANL": "25", "CC": "rises after 30"},
    "swap": {"PANL": "26", "CC": "later than PANL"},
}
PAPER_KNOCKOUTS = {
    "CC→PANL": "30 to 36, about 21%",
    "PANL→A": "22 to 28, about 20%",
    "PANL→last A": "22 to 28, about 20%",
}
PAPER_BEHAVIOUR = {
    "class": "Gemma 0.12, 0.71; Qwen 0.06, 0.65",
    "numeric": "Gemma 0.16, 0.73",
    "minimal": "Gemma 0.17, 0.68",
}


def _usability(findings: Sequence[Findings]) -> pd.DataFrame:
    rows = []
    for behaviour in (found.behaviour for found in findings):
        calibration, (area, margin) = behaviour.calibration, behaviour.auroc
        rows.append(
            {
                "prompt": TITLES[behaviour.form.name],
                "usable": "no" if behaviour.faults else "yes",
                "trials": len(behaviour.table),
                "unparseable": int(behaviour.table.stated.isna().sum()),
                "valid rating": f"{behaviour.parsed:.1%}",
                "spread (SD)": behaviour.spread,
                "scored on": f"{behaviour.measure} confidence",
                "AUROC": area,
                "± (95%)": margin,
                "ECE": float(calibration.ece) if calibration else float("nan"),
                "paper's ECE, AUROC": PAPER_BEHAVIOUR[behaviour.form.name],
            }
        )
    return pd.DataFrame(rows)


def _peaks(findings: Sequence[Findings], measured: Mapping[str, Mapping[str, claims.Effect]]) -> pd.DataFrame:
    rows = []
    for form, experiments in measured.items():
        for name, effect in experiments.items():
            for position in MAIN:
                order = {"PANL": "before CC", "CC": "after PANL"}.get(position, "no effect")
                paper = (PAPER_LAYERS[name].get(position, order), order) if form == "class" else (order, "not run")
                found = effect.peak(position), effect.onset(position), effect.floor, len(effect.values)
                rows.append([form, name, position, *found[0], *found[1:], *paper])
    for label, result in (
        item for found in findings if found.behaviour.form.name == "minimal" for item in found.knockouts.items()
    ):
        peak = result.isel(layer=int(result.change_rate.values.argmax()))
        sizes = float(peak.change_rate), float(peak.change_rate_se), None, float(peak.change_rate_floor), int(peak.n)
        rows.append(
            ["minimal", "knockout", label, int(peak.layer), *sizes, PAPER_KNOCKOUTS.get(label, "about 10%"), "not run"]
        )
    columns = ["prompt", "experiment", "position", "peak layer", "effect", "SE", "onset layer", "noise floor", "n"]
    return pd.DataFrame(rows, columns=[*columns, "Gemma 3 27B (62 layers)", "Qwen 2.5 7B (28 layers)"]).astype(
        {"onset layer": "Int64"}
    )


def _notes(found: Findings, smallest: int) -> list[str]:
    behaviour, sets = found.behaviour, found.sets
    notes = [
        f"{len(sets.build):,} trials build vectors, means, donors and probes; {len(sets.test):,} others are tested on."
    ]
    if lacking := int((~behaviour.table.complete).sum()):
        notes.append(
            f"{lacking:,} trials lack a position, as when the answer's last token fuses with the newline, "
            "and are left out."
        )
    if behaviour.agreement is not None:
        notes.append(
            f"In {behaviour.agreement:.0%} of {behaviour.checked} sampled trials, generation spelled out "
            "the class of the first token."
        )
    if sets.by_rank and behaviour.form.name != "minimal":
        notes.append(
            f"The high and low groups are too thin ({sets.thinnest} trials in the smallest; {smallest} are "
            "needed), so trials "
            "are ranked by expected confidence, and the top and bottom 30% stand in for them."
        )
    if "steering" in found.sweeps:
        notes.append(
            f"Steering vectors contrast {len(sets.extremes()[0])} high with as many low trials, all answered correctly."
        )
    for name, result in found.probes.items():
        notes += [f"{failed} probes for {name} did not converge."] if (failed := int((~result.converged).sum())) else []
    return notes + [f"Not run: {name}. Reason: {why}" for name, why in found.skipped.items()]


def _cell(value: Any) -> str:
    return (
        "–"
        if pd.isna(value)
        else f"{value:.3g}"
        if isinstance(value, float)
        else f"{value:,}"
        if isinstance(value, int)
        else str(value)
    )


def write_report(
    context: Context, about: Mapping[str, Any], counts: Mapping[str, int], findings: Sequence[Findings]
) -> dict[str, Any]:
    out, main = context.out, findings[0].behaviour
    measured = {found.behaviour.form.name: claims.effects(found) for found in findings}
    verdicts = {
        form: claims.judge(found, measured[form])
        for found in findings
        if (form := found.behaviour.form.name) != "minimal"
    }
    rows = [
        {"claim": claim, "prompt": form, **parts} for form, each in verdicts.items() for claim, parts in each.items()
    ]
    tables = {
        "usability": _usability(findings),
        "claims": pd.DataFrame(rows),
        "peaks": _peaks(findings, measured),
        "counts": pd.DataFrame(counts.items(), columns=["phase 0", "count"]),
        "correlations": correlations(main.table, main.measure).assign(**{"paper's r (Gemma)": [0.23, 0.29, 0.63]}),
    }
    for name, table in tables.items():
        out.table(f"tables/{name}.csv", table)
    sections = []
    for found in findings:
        shown = []
        for each in figures(found, measured[found.behaviour.form.name], context.settings.window):
            out.table(f"tables/{each.name}.csv", each.table)
            shown.append(
                {
                    **each._asdict(),
                    "png": base64.b64encode(out.figure(f"figures/{each.name}.png", each.figure)).decode(),
                }
            )
        notes = _notes(found, context.settings.smallest_group)
        sections.append(
            {"title": TITLES[found.behaviour.form.name], "behaviour": found.behaviour, "notes": notes, "figures": shown}
        )
    settings = {**about, "seed": context.seed, "streambank": version("streambank"), **context.settings.model_dump()}
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["cell"] = _cell
    page = pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    values = {
        "main": main,
        "tables": tables,
        "sections": sections,
        "settings": settings,
        "tests": claims.TESTS,
        "fewest": claims.FEWEST_TRIALS,
    }
    out.write("report.html", page.render(values).encode())
    summary = {"usable": not main.faults, **{claim: parts["overall"] for claim, parts in verdicts["class"].items()}}
    out.write("summary.json", json.dumps({**summary, "verdicts": verdicts, "settings": settings}, indent=1).encode())
    return {**summary, "report": out.path("report.html")}
