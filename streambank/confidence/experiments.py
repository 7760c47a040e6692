"""Every experiment on one format, in order: the store, the probes, the interventions and the knockouts."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr

import streambank as sb
from streambank.confidence.answers import BASELINES
from streambank.confidence.behaviour import Behaviour
from streambank.confidence.context import Context, log
from streambank.confidence.findings import Findings
from streambank.confidence.formats import EXPERIMENTS, Experiment, Format
from streambank.confidence.interventions import Interventions, steered_positions
from streambank.confidence.routes import THROUGHOUT, WINDOWED, Route, file_name
from streambank.confidence.trial_sets import TrialSets

STORING = {"interventions", "probes"}  # the experiments that need stored activations
CONTROL_SITE = "answer colon"  # it has seen the question, and none of the answer


def experiments_of(context: Context, form: Format, is_main: bool) -> set[Experiment]:
    return set(EXPERIMENTS if is_main else form.experiments) & set(context.settings.experiments)


def stored_sites(context: Context, form: Format, experiments: Collection[str], all_tokens: bool) -> dict[str, Any]:
    """What `sb.extract` must keep for a format's experiments."""
    positions = {label: form.positions[label] for label in (*steered_positions(form), "first answer")}
    layers = context.settings.layers
    if "probes" in experiments:
        positions = {"question 3": "question[2]", **form.positions}
        layers = sorted({*layers, *context.settings.probe_layers})
    return {"positions": positions, "layers": None if all_tokens else layers, "all_tokens": all_tokens}


def run_experiments(context: Context, behaviour: Behaviour, is_main: bool, all_tokens: bool) -> Findings:
    found, settings = Findings(behaviour, TrialSets(context, behaviour)), context.settings
    experiments = experiments_of(context, behaviour.form, is_main)
    if experiments & STORING:
        log.info("%s: activations%s", found.name, " and probes" * ("probes" in experiments))
        store = _store(context, found, stored_sites(context, behaviour.form, experiments, all_tokens))
        if "probes" in experiments:
            _probe(context, found, store.sel(layer=settings.probe_layers))
        if "interventions" in experiments:
            Interventions(context, found, store).run()
    if experiments - STORING:
        log.info("%s: knockouts", found.name)
    try:
        if "knockouts" in experiments:
            routes = {label: THROUGHOUT[label] for label in settings.routes}
            found.knockouts = _knock_out(context, found, "knockout", routes, "all")
        if "windows" in experiments:
            found.windows = _knock_out(context, found, "window", WINDOWED, settings.window, layers=settings.layers)
    except sb.UnsupportedModelError as error:
        found.skipped["knockouts"] = str(error)
    return found


def _store(context: Context, found: Findings, sites: dict[str, Any]) -> xr.Dataset:
    sets = found.sets
    rows = np.union1d(sets.build, sets.test) if sites["all_tokens"] else sets.build
    table = sets.table.iloc[rows][["row", "question", "answer", "correct", "stated", "expected", *BASELINES]]
    return context.extract(table, sets.form, **sites).assign_coords(trial=rows).sel(trial=sets.build)


def _probe(context: Context, found: Findings, store: xr.Dataset) -> None:
    """Each has a grid of its own, so that a target that can't be probed does not stop the others."""
    confidence = {"target": found.behaviour.measure, "kind": "continuous", "covariates": list(BASELINES)}
    grids: dict[str, dict[str, Any]] = {
        # The mean alone, as in the paper: six unpenalised columns can separate a few wrong answers by chance.
        "correctness": {"data": store, "target": "correct", "kind": "classes", "covariates": ["logprob"]},
        "confidence": {"data": store, **confidence},
        "control": {"data": store.sel(position=["PANL", CONTROL_SITE]), "against": CONTROL_SITE, **confidence},
    }
    for name, grid in grids.items():
        out = context.out.store(f"{found.name}-probe-{name}")
        try:
            found.probes[name] = sb.probe(**grid, seed=context.seed, out=out, **context.place)
        except sb.UnfitTargetError as error:
            found.skipped[f"probes for {name}"] = str(error)


def _knock_out(
    context: Context, found: Findings, kind: str, routes: Mapping[str, Route], window: int | str, **options: Any
) -> dict[str, xr.Dataset]:
    sets = found.sets
    trials = sets.trials.isel(trial=sets.halves("knockout", sets.test, context.settings.knockout))
    edits = {label: sb.Knockout(route.query, route.key, window, route.spare) for label, route in routes.items()}
    return {
        label: context.sweep(f"{kind}-{file_name(label)}", trials, edit, sets.form, **options)
        for label, edit in edits.items()
    }
