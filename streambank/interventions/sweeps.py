"""`sb.sweep`: plan an edit's grid as jobs, run them, and summarise the result."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.analysis.groups import Names, as_names, group_ids
from streambank.analysis.metrics import is_result_name, metrics
from streambank.errors import StreambankError
from streambank.inputs.trials import carried
from streambank.interventions.completions import Completions, sampling_of
from streambank.interventions.edits.base import Fixed, Intervention, Planned, plan_fixed, require_own_seeds
from streambank.interventions.grid import Asked, LayersLike, PositionsLike
from streambank.interventions.methods import Method
from streambank.interventions.plans import Variables, Work, choice_variables, results_of, shared_attrs
from streambank.interventions.readouts.base import Measure, prepare_measures
from streambank.interventions.readouts.choices import Coords, ReadoutLike, ValuesLike, prepare_choices
from streambank.interventions.scope import Scope, model_and_trials
from streambank.interventions.sweep_jobs import SweepJobs
from streambank.interventions.units import UnitsLike
from streambank.models import model_attrs
from streambank.options import JobOptions, takes_options
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.values import leading_number
from streambank.workers.executors.placement import Placement

log = logging.getLogger("streambank")
LITTLE_PROBABILITY = 0.05  # on the choices; below it the model is mostly saying something else


@takes_options
def sweep(
    trials: Any,
    edit: Intervention,
    *,
    layers: LayersLike = None,
    positions: PositionsLike = None,
    site: str | None = None,
    heads: UnitsLike = None,
    neurons: UnitsLike = None,
    edits: Fixed | Iterable[Fixed] | None = None,
    readout: ReadoutLike = None,
    values: ValuesLike = None,
    correct: str | None = None,
    whole: bool = False,
    measure: Mapping[str, Measure] | None = None,
    groups: Names = None,
    method: str = "exact",
    steps: int = 0,
    top: int = 20,
    generate: int = 0,
    stop: str | Sequence[str] | None = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    samples: int = 1,
    seed: int = 0,
    out: Location | None = None,
    model: Any = None,
    allow_other_model: bool = False,
    dry_run: bool = False,
    **options: Unpack[JobOptions],
) -> xr.Dataset:
    """Make an edit at each layer and position, in each trial, and read what it changes.

    `trials` is a selection from a store or a generation, or rows with `model` and `template`. `edits` are held in every
    pass, the clean one too. `readout` has the choices to score, `measure` other readouts, and `generate` continues for
    that many tokens. `groups` names trials that count as one in errors. With `out`, results are stored as they finish,
    and the same call resumes. `dry_run=True` checks everything and gives the cost in `attrs`.

    `site` is where in a block the edit is made, and `heads` or `neurons` are its cells there. `method="gradient"`
    estimates every cell, with `steps` of integration; `"screen"` then runs enough exactly to find the `top` largest.
    """
    placement, sampling = Placement.of(options), sampling_of(temperature, top_p, samples, seed)
    if not isinstance(edit, Intervention):
        raise StreambankError("`edit` must be an edit, such as sb.Steer(vectors). Those fixed with .at() go in edits=.")
    if readout is None and not generate and not measure:
        raise StreambankError("There is nothing to read. Give readout=[...], measure={...} or generate=N.")
    if sampling and not generate:
        raise StreambankError("Sampling applies to generated tokens. Give generate=N too.")
    scope = Scope(*model_and_trials(trials, model, options, out), allow_other_model, has_edits=bool(edits))
    fixed = plan_fixed(edits, scope)
    swept = Planned.of(edit, scope, edit.grid(scope, Asked(layers, positions, False, site, heads, neurons)))
    present = swept.placed.present
    if not (present.any() if swept.grid.positions.is_each else present.all(1).any()):
        raise StreambankError("No trial has all of these positions, so they can't be compared. Sweep fewer at a time.")
    require_own_seeds([*fixed, swept])
    choices, coords = prepare_choices(scope, readout, whole, values, correct)
    measures = prepare_measures(measure, scope)
    completions = Completions(scope.spec, scope.tokenizer, generate, stop, sampling) if generate else None
    work = Work.of(scope, samples, [choices, *measures], completions.decoding if completions else None, fixed, swept)
    how = Method(method, steps, top, seed)
    how.check(swept, work.readouts, bool(generate))
    work = how.first_work(work)
    if swept.about.ends_at_prompt and work.later_tokens().any():
        raise StreambankError(
            f"This {swept.name} ends at the next token's logits. Leave `generate` out, and use choices of one token."
        )
    table = _table(scope, swept, fixed, coords | ({"step": np.arange(generate)} if generate else {}), measures)
    settings = _settings(table, swept, completions) | {"measure": list(measure or ()) or None}
    settings |= {"groups": None if groups is None else as_names(groups), "correct": correct, **how.attrs}
    table = table.assign_coords(group_id=("trial", group_ids(scope.trials, groups)))
    table = table.assign_attrs(shared_attrs(scope, fixed, choices) | dict(how.attrs))
    if how.attrs and "exact" in table.coords:
        table = table.rename(exact="input_exact")
    if samples > 1:
        table = table.isel(trial=work.rows).assign_coords(sample=("trial", np.arange(len(work.rows)) % samples))
    read: Variables = choice_variables(choices) | {each.name: ([], "float32") for each in measures}
    variables = _variables(swept, read | ({"generated": (["step"], "int32")} if generate else {}))
    values_per_trial = sum(math.prod(table.sizes[dim] for dim in dims[1:]) for dims, _ in variables.values())
    jobs = SweepJobs(work, swept.grid, scope.spec.n_layers, values_per_trial)
    if dry_run:
        size = 4 * values_per_trial * len(work.rows)
        return table.assign_attrs(passes=jobs.passes, tokens=jobs.cost, estimated_bytes=size)

    def summary(result: xr.Dataset) -> xr.Dataset:
        texts = _read_generated(result, completions) if completions else {}
        return metrics(result.assign(texts)).assign(texts)

    results = results_of("sweep", scope, settings, table, variables, jobs.block, work, [*fixed, swept])
    result = how.compute(results, jobs, placement, out, scope.spec, summary)
    if choices and (share := float(result.clean_choice_prob.mean())) < LITTLE_PROBABILITY:
        log.info("Only %.2g%% of the clean pass's probability falls on the choices.", 100 * share)
    return result


def _table(
    scope: Scope, swept: Planned, fixed: Sequence[Planned], read: Coords, measures: Sequence[Measure]
) -> xr.Dataset:
    about, count, names = swept.about, scope.trials.sizes["trial"], [each.name for each in measures]
    known = [each.about.overlap for each in (*fixed, swept) if each.about.overlap is not None]
    overlap = reduce(np.logical_or, known, np.zeros(count, bool))
    if overlap.any():
        log.warning(
            "%d of the swept trials also built the edit's vectors or means; `overlap` marks them.", overlap.sum()
        )
    taken = {*swept.grid.axes, *about.axes, "sample"}
    coords = {
        **carried(scope.trials, lambda name: name in taken or is_result_name(name, names)),
        **swept.grid.axes,
        **read,
        **about.axes,
        **about.coords,
        "overlap": ("trial", overlap),
    }
    attrs = {
        "edit": swept.name,
        "overlap": "unknown" if len(known) <= len(fixed) else int(overlap.sum()),
        **about.attrs,
    }
    attrs |= {"site": swept.grid.part.label} if swept.grid.settings else {}
    return xr.Dataset(coords=coords, attrs=model_attrs(scope.spec) | attrs)


def _settings(table: xr.Dataset, swept: Planned, completions: Completions | None) -> dict[str, object]:
    """What a refusal to resume can name. Results that don't record their whole work are judged by these alone."""
    layers, positions = swept.grid.layers, swept.grid.positions
    per_trial = [coord.values for coord in table.coords.values() if coord.dims == ("trial",)]
    return {
        "edit": swept.name,
        **swept.grid.settings,
        **swept.about.settings,
        "trials": fingerprint(per_trial),
        "layers": [layers.labels.tolist(), [[site.number for site in group] for group in layers.groups]],
        "positions": [positions.labels.tolist(), fingerprint(positions.ranges)] if positions.is_dimension else None,
        "readout": fingerprint([table[name].values for name in ("choice", "choice_token", "value") if name in table]),
        "generation": completions.settings if completions else None,
    }


def _variables(swept: Planned, read: Variables) -> Variables:
    """Each readout's variables, for each kind of pass."""
    position = ["position"] if swept.grid.positions.is_dimension else []
    passes = {"": ["trial", *swept.grid.axes, *swept.about.axes], "null_": ["trial", *position], "clean_": ["trial"]}
    if swept.placed.intervention.corrupts:
        passes["corrupt_"] = ["trial"]
    every: Variables = {"top_token": ([], "int32"), **read}
    return {
        prefix + name: ([*dims, *own], dtype) for prefix, dims in passes.items() for name, (own, dtype) in every.items()
    }


def _read_generated(result: xr.Dataset, completions: Completions) -> dict[str, xr.Variable]:
    """Each generated text, and the number that it starts with; NaN if it starts with none."""
    found = {}
    for name in [str(name) for name in result.data_vars if "step" in result[name].dims]:
        tokens, dims = result[name].values, result[name].dims[:-1]
        distinct, which = np.unique(tokens.reshape(-1, tokens.shape[-1]), axis=0, return_inverse=True)
        texts = [completions.read(row)[0] for row in distinct]
        for label, values in (
            ("completion", np.array(texts, object)),
            ("number", np.array(list(map(leading_number, texts)))),
        ):
            found[name.replace("generated", label)] = xr.Variable(dims, values[which.reshape(tokens.shape[:-1])])
    return found
