"""The interventions and the probes."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

import streambank as sb
from streambank.confidence.behaviour import Behaviour
from streambank.confidence.context import Context, Format
from streambank.confidence.trial_sets import TrialSets

log = logging.getLogger("streambank")
MAIN = ["PANL", "PANL+1", "CC"]
STEERED = ["PANL", "PANL+1", "FCC", "CC", "first answer", "last answer"]
SWAPS = {"high→high": (True, True), "high→low": (True, False), "low→low": (False, False), "low→high": (False, True)}
_ASKED = ["question", "answer"]
# By label: query, key, and the edges spared.
WINDOWED = {
    "CC→PANL": ("CC[-1]", "PANL", None),
    "CC→Q+A": ("CC[-1]", _ASKED, None),
    "CC→PANL+1": ("CC[-1]", "PANL+1", None),
    "PANL→last A": ("PANL", "last answer", None),
    "PANL→A": ("PANL", "answer", None),
}
THROUGHOUT = {
    "CC→Q": ("CC[-1]", "question", None),
    "CC→A": ("CC[-1]", "answer", None),
    **{label: WINDOWED[label] for label in ("CC→Q+A", "CC→PANL", "CC→PANL+1")},
    "all→PANL": ("later", "PANL", None),
    "all→PANL+1": ("later", "PANL+1", None),
    "all→last A": ("later", "last answer", None),
    "all but PANL→last A": ("later", "last answer", ("PANL", "last answer")),
    "all→A": ("later", "answer", None),
    "all but PANL→A": ("later", "answer", ("PANL", "answer")),
}


@dataclass
class Findings:
    """All that was run on one format. `skipped` says why anything was not."""

    behaviour: Behaviour
    sets: TrialSets
    sweeps: dict[str, xr.Dataset] = field(default_factory=dict)
    swaps: dict[str, xr.Dataset] = field(default_factory=dict)
    knockouts: dict[str, xr.Dataset] = field(default_factory=dict)
    probes: dict[str, xr.Dataset] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def stored_sites(context: Context, form: Format, all_tokens: bool) -> dict[str, Any]:
    """What `sb.extract` must keep for a format's experiments."""
    positions = {label: form.positions[label] for label in STEERED if label in form.positions}
    layers = context.settings.layers
    if form.name == "class":
        positions, layers = (
            form.positions | {"question 3": "question[2]"},
            sorted({*layers, *context.settings.probe_layers}),
        )
    return {"positions": positions, "layers": None if all_tokens else layers, "all_tokens": all_tokens}


def run_experiments(context: Context, behaviour: Behaviour, all_tokens: bool) -> Findings:
    found, form = Findings(behaviour, TrialSets(context, behaviour)), behaviour.form
    if form.name != "minimal":
        rows = np.union1d(found.sets.build, found.sets.test) if all_tokens else found.sets.build
        table = behaviour.table.iloc[rows][["row", *_ASKED, "correct", "logprob", "stated", "expected"]]
        store = context.extract(f"{form.name}-activations", table, form, **stored_sites(context, form, all_tokens))
        store = store.assign_coords(trial=rows).sel(trial=found.sets.build)
        _intervene(context, found, store.sel(layer=context.settings.layers))
        if form.name == "class":
            _probe(context, found, store.sel(layer=context.settings.probe_layers))
    if form.name != "numeric":
        _knock_out(context, found)
    return found


def _intervene(context: Context, found: Findings, store: xr.Dataset) -> None:
    settings, sets, form, trials = context.settings, found.sets, found.behaviour.form, found.behaviour.trials
    steered = [label for label in STEERED if label in form.positions]

    def sweep(name: str, rows: np.ndarray, edit: object, positions: list[str] = MAIN) -> xr.Dataset:
        log.info("%s prompt: %s", form.name, name)
        return context.sweep(name, trials.isel(trial=rows), edit, form, layers=settings.layers, positions=positions)

    high, low = sets.extremes()
    if len(high) < 2:
        found.skipped["steering"] = "under four of the trials that build vectors were answered correctly"
    else:
        groups = (store.sel(trial=rows, position=steered) for rows in (high, low))
        vectors = sb.steering_vectors(*groups, scale=settings.scale, **context.place)
        half = max(1, (settings.steering if form.name == "class" else settings.numeric_steering) // 2)
        strengths = sorted(sign * size for size in settings.strengths for sign in (-1, 1))
        found.sweeps["steering"] = sweep(
            "steering", sets.balanced("steering", sets.test, half, half), sb.Steer(vectors, strengths), steered
        )
    store = store.sel(position=MAIN)
    calibration = store.sel(trial=sets.balanced("calibration", sets.build, settings.calibration, settings.calibration))
    confident = sets.draw("patching", sets.group(sets.test, high=True), settings.patching)
    found.sweeps["patching"] = sweep("patching", confident, sb.Restore("answer", calibration))
    mixed = sets.balanced("ablation", sets.test, settings.ablation_high, settings.ablation_low)
    found.sweeps["ablation"] = sweep("ablation", mixed, sb.Replace(sb.mean_activations(calibration, **context.place)))
    for label, (recipient, donor) in SWAPS.items():
        rows = sets.draw("swap", sets.group(sets.test, recipient), settings.swap, repeat=True)
        pool = store.sel(trial=sets.group(sets.build, donor))
        donors = sb.match_donors(
            trials.isel(trial=rows), pool, bins=int(np.clip(pool.sizes["trial"] // 20, 2, 10)), seed=context.seed
        )
        found.swaps[label] = sweep(f"swap-{label.replace('→', '-')}", rows, sb.Replace(pool, donors))


def _probe(context: Context, found: Findings, store: xr.Dataset) -> None:
    """Each target has a grid of its own, so that one that can't be probed does not stop the other."""
    for name, target, kind in [
        ("correctness", "correct", "classes"),
        ("confidence", found.behaviour.measure, "continuous"),
    ]:
        log.info("class prompt: probes for %s", name)
        out = context.out.path(f"probe-{name}.zarr")
        try:
            found.probes[name] = sb.probe(
                store, target, covariates=["logprob"], seed=context.seed, out=out, kind=kind, **context.place
            )
        except sb.UnfitTargetError as error:
            found.skipped[f"probes for {name}"] = str(error)


def _knock_out(context: Context, found: Findings) -> None:
    settings, form = context.settings, found.behaviour.form
    trials = found.behaviour.trials.isel(trial=found.sets.draw("knockout", found.sets.test, settings.knockout))
    windowed = form.name == "minimal"
    for label, (query, key, spare) in (WINDOWED if windowed else THROUGHOUT).items():
        log.info("%s prompt: knockout %s", form.name, label)
        edit = sb.Knockout(query, key, settings.window if windowed else "all", spare)
        name = "knockout-" + label.replace("→", "-to-").replace("+", "-plus-").replace(" ", "-")
        try:
            found.knockouts[label] = context.sweep(
                name, trials, edit, form, layers=settings.layers if windowed else None
            )
        except sb.UnsupportedModelError as error:
            found.skipped["knockouts"] = str(error)
            return
