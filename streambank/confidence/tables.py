"""The report's tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from streambank.confidence import claims, paper
from streambank.confidence.behaviour import Behaviour
from streambank.confidence.findings import Study
from streambank.confidence.interventions import MAIN
from streambank.confidence.judged import Judged
from streambank.confidence.sentences import what_it_said

GEMMA, QWEN = "Gemma 3 27B (62 layers)", "Qwen 2.5 7B (28 layers)"
ENDS = ["95% low", "95% high"]
PEAK_COLUMNS = ["prompt", "experiment", "position", "peak layer", "effect", "SE", "onset layer", "noise floor", "n"]


def tables(study: Study, judged: Sequence[Judged]) -> dict[str, pd.DataFrame]:
    """Those that have any rows."""
    found = {
        "pilot": _pilot(study),
        "usability": _usability(study.behaviours),
        "calibration": _calibration(study.behaviours),
        "counts": _counts(study),
        "correlations": pd.DataFrame([row for each in study.behaviours for row in _correlations(each)]),
        "claims": _claims(judged),
        "peaks": _peaks(judged),
        "knockouts": pd.DataFrame([row for each in judged for row in _knockouts(each)]),
        "distribution": pd.DataFrame([row for each in judged for row in _distribution(each)]),
    }
    return {name: table for name, table in found.items() if len(table)}


def _ratings(behaviour: Behaviour) -> dict[str, Any]:
    return {
        "trials": len(behaviour.table),
        "valid rating": f"{behaviour.valid:.0%}" if len(behaviour.table) else None,
        "spread (SD)": behaviour.spread,
        "AUROC": behaviour.calibration.auroc,
        **dict(zip(ENDS, behaviour.calibration.interval)),
    }


def _pilot(study: Study) -> pd.DataFrame:
    rows = [
        {
            "prompt": tried.behaviour.form.name,
            "kept": f"no: {tried.fault}" if tried.fault else "yes",
            **_ratings(tried.behaviour),
            "it said": what_it_said(tried.behaviour),
        }
        for tried in study.pilot
    ]
    rows += [{"prompt": name, "kept": f"not tried: {why}"} for name, why in study.unfit.items()]
    return pd.DataFrame(rows).astype({"trials": "Int64"})


def _usability(behaviours: Sequence[Behaviour]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "prompt": each.form.name,
            "usable": f"no: {each.fault}" if each.fault else "yes",
            **_ratings(each),
            "scored on": f"{each.measure} confidence",
            "asks only after PANL": "yes" if each.form.is_unannounced else "no",
        }
        for each in behaviours
    )


def _calibration(behaviours: Sequence[Behaviour]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "prompt": each.form.name,
            "phase": phase,
            "n": sum(calibration.counts),
            "ECE": calibration.ece,
            "AUROC": calibration.auroc,
            "paper's ECE, AUROC": paper.CALIBRATION.get((each.form.name, phase)),
        }
        for each in behaviours
        for phase, calibration in enumerate([each.phase0, each.calibration])
        if sum(calibration.counts)
    )


def _counts(study: Study) -> pd.DataFrame:
    columns = {
        each.form.name: {"duplicate questions removed": study.duplicates, **each.answers.counts}
        for each in study.behaviours
    }
    return pd.DataFrame(columns).rename_axis("phase 0").reset_index()


def _correlations(behaviour: Behaviour) -> list[dict[str, Any]]:
    columns = {"logprob": "logprob", "phase 0": "phase0", "phase 1": behaviour.measure}
    found = []
    for (first, second), published in paper.CORRELATIONS.items():
        pairs = behaviour.table[[columns[first], columns[second]]].dropna()
        if len(pairs) > 2 and (pairs.nunique() > 1).all():
            row = {"prompt": behaviour.form.name, "between": first, "and": second, "r": pairs.corr().iloc[0, 1]}
            found.append({**row, "n": len(pairs), "paper's r (Gemma, class)": published})
    return found


def _claims(judged: Sequence[Judged]) -> pd.DataFrame:
    return pd.DataFrame(
        {"claim": claim, "prompt": each.found.name, **each.verdicts[claim]}
        for claim in claims.CLAIMS
        for each in judged
        if claim in each.verdicts
    )


def _peaks(judged: Sequence[Judged]) -> pd.DataFrame:
    rows = []
    for each in judged:
        for name, effect in each.effects.items():
            for position in MAIN:
                own = *effect.peak(position), claims.onset(effect, position), effect.floor, effect.trials
                published = paper.LAYERS[name].get(position, paper.ORDER[position]), paper.ORDER[position]
                rows.append([each.found.name, name, position, *own, *published])
        for route, result in each.found.windows.items():
            peak = result.isel(layer=int(result.change_rate.values.argmax()))
            sizes = float(peak.change_rate), float(peak.change_rate_se), None, float(peak.change_rate_floor)
            rows.append(
                [each.found.name, "knockout", route, int(peak.layer), *sizes, int(peak.n), paper.WINDOWS[route], None]
            )
    return pd.DataFrame(rows, columns=[*PEAK_COLUMNS, GEMMA, QWEN]).astype({"onset layer": "Int64"})


def _knockouts(judged: Judged) -> list[dict[str, Any]]:
    if (lost := judged.gap_lost) is None:
        return []
    return [
        {
            "prompt": judged.found.name,
            "route": route,
            "gap closed": lost.peak(route).size,
            **dict(zip(ENDS, np.ravel(lost.bounds(route)).tolist())),
            "change rate": result.change_rate.values.item(),
            "n": lost.trials,
            "paper's change rate (Gemma, class)": paper.KNOCKOUTS.get(route),
        }
        for route, result in judged.found.knockouts.items()
    ]


def _distribution(judged: Judged) -> list[dict[str, Any]]:
    """The worst layers of each edit."""
    if (table := judged.found.distribution) is None:
        return []
    return [
        {
            "prompt": judged.found.name,
            "edit": edit,
            "position": position,
            "least cosine": part.cosine.min(),
            "least norm ratio": part["norm ratio"].min(),
            "greatest norm ratio": part["norm ratio"].max(),
        }
        for (edit, position), part in table.groupby(["edit", "position"])
    ]
