"""`sb.sweep`: plan an edit's grid as jobs, run them, and summarise the result."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.activations.token_text import with_token_text
from streambank.analysis.groups import Names
from streambank.analysis.metrics import metrics
from streambank.errors import StreambankError
from streambank.interventions.completions import Completions, sampling_of
from streambank.interventions.edits.base import Fixed, Intervention, Planned, plan_fixed, require_own_seeds
from streambank.interventions.grid import Asked, LayersLike, PositionsLike
from streambank.interventions.methods import Method
from streambank.interventions.plans import Work, results_of
from streambank.interventions.readouts.base import Measure, prepare_measures
from streambank.interventions.readouts.choices import ReadoutLike, ValuesLike, prepare_choices
from streambank.interventions.scope import Scope, model_and_trials
from streambank.interventions.sweep_jobs import SweepJobs
from streambank.interventions.sweep_layout import SweepLayout
from streambank.interventions.units import UnitsLike
from streambank.options import JobOptions, takes_options
from streambank.store.files import Location
from streambank.workers.executors.placement import Placement
from streambank.workers.jobs.sampling import Sampling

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
    _check_arguments(edit, readout is not None or bool(measure), generate, sampling)
    scope = Scope(*model_and_trials(trials, model, options, out), allow_other_model, has_edits=bool(edits))
    fixed = plan_fixed(edits, scope)
    swept = _plan_swept(edit, scope, Asked(layers, positions, False, site, heads, neurons))
    require_own_seeds([*fixed, swept])
    choices, choice_coords = prepare_choices(scope, readout, whole, values, correct)
    measures = prepare_measures(measure, scope)
    completions = Completions(scope.spec, scope.tokenizer, generate, stop, sampling) if generate else None

    how = Method(method, steps, top, seed)
    work = Work.of(scope, samples, [choices, *measures], completions.decoding if completions else None, fixed, swept)
    how.check(swept, work.readouts, bool(generate))
    work = how.first_work(work)
    _check_later_tokens(swept, work)

    layout = SweepLayout(scope, fixed, swept, choices, choice_coords, measures, completions, how.attrs)
    table, variables = layout.table(groups), layout.variables
    settings = layout.settings(table, groups, correct)
    if samples > 1:
        table = table.isel(trial=work.rows).assign_coords(sample=("trial", np.arange(len(work.rows)) % samples))
    values_per_trial = sum(math.prod(table.sizes[dim] for dim in dims[1:]) for dims, _ in variables.values())
    jobs = SweepJobs(work, swept.grid, scope.spec.n_layers, values_per_trial)
    if dry_run:
        size = 4 * values_per_trial * len(work.rows)
        return table.assign_attrs(passes=jobs.passes, tokens=jobs.cost, estimated_bytes=size)

    results = results_of("sweep", scope, settings, table, variables, jobs.block, work, [*fixed, swept])
    summary = partial(_summary, scope)
    result = how.compute(replace(results, derived=layout.derived), jobs, placement, out, scope.spec, summary)
    if choices and (share := float(result.variables["clean_choice_prob"].mean())) < LITTLE_PROBABILITY:
        log.info("Only %.2g%% of the clean pass's probability falls on the choices.", 100 * share)
    return result


def _summary(scope: Scope, result: xr.Dataset) -> xr.Dataset:
    """`correct_choice` is a number. `choice_number` keeps its meaning when choices are selected or reordered."""
    found = with_token_text(metrics(result), scope)
    if "correct_choice" not in result:
        return found
    return found.assign_coords(choice_number=("choice", np.arange(result.sizes["choice"])))


def _check_arguments(edit: object, has_readout: bool, generate: int, sampling: Sampling | None) -> None:
    if not isinstance(edit, Intervention):
        raise StreambankError("`edit` must be an edit, such as sb.Steer(vectors). Those fixed with .at() go in edits=.")
    if not has_readout and not generate:
        raise StreambankError("There is nothing to read. Give readout=[...], measure={...} or generate=N.")
    if sampling and not generate:
        raise StreambankError("Sampling applies to generated tokens. Give generate=N too.")


def _plan_swept(edit: Intervention, scope: Scope, asked: Asked) -> Planned:
    swept = Planned.of(edit, scope, edit.grid(scope, asked))
    present = swept.placed.present
    if not (present.any() if swept.grid.positions.is_each else present.all(1).any()):
        raise StreambankError("No trial has all of these positions, so they can't be compared. Sweep fewer at a time.")
    return swept


def _check_later_tokens(swept: Planned, work: Work) -> None:
    if swept.about.ends_at_prompt and work.later_tokens().any():
        raise StreambankError(
            f"This {swept.name} ends at the next token's logits. Leave `generate` out, and use choices of one token."
        )
