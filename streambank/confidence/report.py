"""The study's report: one self-contained page, with its figures and tables also as files."""

import json
from importlib.metadata import version
from typing import Any

from streambank.confidence import claims, sentences
from streambank.confidence.context import Context, log
from streambank.confidence.effects import patching_fault
from streambank.confidence.figures import figures
from streambank.confidence.findings import Findings, Study
from streambank.confidence.flow import flow_figure
from streambank.confidence.judged import Judged
from streambank.confidence.pages import embedded, write_page
from streambank.confidence.settings import Settings
from streambank.confidence.tables import tables
from streambank.confidence.trial_sets import RANKED_SHARE


def write_report(context: Context, study: Study) -> dict[str, Any]:
    log.info("Report")
    out, judged = context.out, [Judged(found) for found in study.findings]
    summary, shown = _summary(study, judged), tables(study, judged)
    for name, table in shown.items():
        out.table(f"tables/{name}.csv", table)
    settings = {**study.model, "seed": context.seed, "streambank": version("streambank")}
    settings |= context.settings.model_dump(exclude_none=True)
    formats = [tried.behaviour.form for tried in study.pilot]
    verdicts = {each.found.name: each.verdicts for each in judged}
    values = {
        "summary": summary,
        "flow": _flow(context, study, judged),
        "verdicts": verdicts,
        "tables": shown,
        "sections": [_section(context, each) for each in judged],
        "formats": formats,
        "settings": settings,
        "tests": claims.TESTS,
        "fewest": claims.FEWEST_TRIALS,
    }
    page = write_page(out, "report.html", values)
    record = {**summary, "verdicts": verdicts, "settings": settings, "formats": [each.model_dump() for each in formats]}
    out.write("summary.json", json.dumps(record, indent=1).encode())
    return {**summary, "report": page}


def _summary(study: Study, judged: list[Judged]) -> dict[str, Any]:
    """Each claim takes its verdict from the first format that tested it."""
    testing = {claim: next((each for each in judged if claim in each.verdicts), None) for claim in claims.CLAIMS}
    overall = {claim: each.verdicts[claim]["overall"] if each else claims.UNCLEAR for claim, each in testing.items()}
    if not judged:
        return {"usable": False, **overall, "format": None, "findings": sentences.about_failure(study)}
    main = judged[0]
    findings = [
        sentences.about_confidence(study.model["model"], main.found.behaviour),
        *(sentences.about_claim(claim, each) for claim, each in testing.items()),
        *sentences.about_direction(main),
    ]
    return {"usable": True, **overall, "format": main.found.name, "findings": findings}


def _flow(context: Context, study: Study, judged: list[Judged]) -> str | None:
    if not judged or (swap := judged[0].effects.get("swap")) is None:
        return None
    context.out.table("tables/flow.csv", swap.curves("shift"))
    return embedded(context.out, "figures/flow.png", flow_figure(swap, study.model["model"], study.model["n_layers"]))


def _section(context: Context, judged: Judged) -> dict[str, Any]:
    out, found, shown = context.out, judged.found, []
    for each in figures(judged, context.settings.window):
        name = f"{found.name}-{each.name}"
        out.table(f"tables/{name}.csv", each.table)
        image = embedded(out, f"figures/{name}.png", each.figure)
        shown.append({"name": name, "title": each.title, "caption": each.caption, "image": image})
    if found.distribution is not None:
        out.table(f"tables/{found.name}-distribution.csv", found.distribution)
    return {"name": found.name, "notes": _notes(found, context.settings), "figures": shown}


def _notes(found: Findings, settings: Settings) -> list[str]:
    behaviour, sets = found.behaviour, found.sets
    notes = [
        f"{len(sets.build):,} trials build vectors, means, donors and probes; {len(sets.test):,} others are tested on."
    ]
    if lacking := int((~sets.is_complete).sum()):
        notes.append(f"{lacking:,} trials are left out for lack of a position, as when the answer fuses with PANL.")
    if unrated := int(behaviour.table.stated.isna().sum()):
        notes.append(f"{unrated:,} trials are left out because the model gave no valid rating.")
    if len(behaviour.said) < len(behaviour.table):
        notes.append(
            f"In {behaviour.agreement:.0%} of {len(behaviour.said)} sampled trials, generation spelled out the class "
            "of the first token."
        )
    if sets.by_rank:
        why = f"The classes give thin groups ({sets.thinnest} trials in the smallest; {settings.smallest_group} needed)"
        notes.append(
            f"{why if behaviour.measure == 'stated' else 'There are few classes'}, so high and low are the top and "
            f"bottom {RANKED_SHARE:.0%} of trials: by rating, and then by expected confidence."
        )
    if "steering" in found.sweeps:
        extremes = sets.extremes(sets.build)
        source = "by rank, whatever their classes" if extremes.by_rank else "from the high and the low classes"
        notes.append(
            f"Steering vectors contrast the {len(extremes.high)} most confident right answers with as many of the "
            f"least, taken {source}."
        )
    if "patching" in found.sweeps:
        phase = ["phase 0", "phase 1, since phase 0 gave too few high ratings or asked for none"][sets.confident()[1]]
        notes.append(
            f"Patching takes trials that were confident in {phase}. "
            f"Its mean embeddings are by place in the {settings.mean_embedding}."
        )
        if fault := patching_fault(found.sweeps["patching"]):
            notes.append(f"Patching is inconclusive, and its recoveries mean nothing, because {fault}.")
    for name, result in found.probes.items():
        if failed := int((~result.converged & result.score.notnull()).sum()):
            notes.append(f"{failed} probes for {name} did not converge.")
    return notes + [f"Not run: {name}. Reason: {why}" for name, why in found.skipped.items()]
