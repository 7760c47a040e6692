"""`sb.fit_subspace`: the directions at a site whose swap best moves the readout to the donor's."""

import logging
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.analysis.groups import Names, joint_group_ids
from streambank.analysis.metrics import metrics
from streambank.analysis.pairs import shuffled_targets, split_pairs
from streambank.analysis.sites import Features, with_trial_dim
from streambank.analysis.vectors import with_provenance
from streambank.errors import StreambankError, listing
from streambank.inputs.prompts import token_rows
from streambank.interventions.edits.base import Planned
from streambank.interventions.edits.replace import Replace
from streambank.interventions.grid import Asked, Grid, Layer, as_list
from streambank.interventions.plans import Work
from streambank.interventions.readouts.choices import Choices, ReadoutLike, prepare_choices
from streambank.interventions.scope import Scope, model_and_trials, trial_keys
from streambank.interventions.sweep_jobs import JOB_TOKENS
from streambank.interventions.sweeps import sweep
from streambank.options import RunOptions, takes_options
from streambank.workers.engine.runs import within
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.jobs.alignment import AlignmentJob, Schedule
from streambank.workers.jobs.cells import Trial

log = logging.getLogger("streambank")
FEWEST_PAIRS = 4  # on each side of the split; fewer give no usable interval
SCORES = {"accuracy": "accuracy", "divergence": "mean_divergence"}  # by our name, a sweep's


@takes_options
def fit_subspace(
    trials: xr.Dataset,
    source: xr.Dataset,
    *,
    donors: object,
    layer: Layer,
    position: str | Sequence[str],
    readout: ReadoutLike,
    k: int = 1,
    site: str | None = None,
    heads: int | Sequence[int] | None = None,
    neurons: int | Sequence[int] | None = None,
    correct: str | None = None,
    groups: Names = None,
    held_out: float = 0.25,
    shuffles: int = 1,
    steps: int = 200,
    batch: int = 16,
    learning_rate: float = 0.2,
    seed: int = 0,
    model: Any = None,
    **options: Unpack[RunOptions],
) -> xr.DataArray:
    """Fit `k` orthonormal directions (vector, hidden) for `sb.Replace(source, donors=donors, along=...)`.

    This is distributed alignment search. It minimises KL(target || swapped) over the choices of `readout`. A trial's
    target is its donor's own answer to those choices, or the one that `correct` names. `attrs` has exact scores on a
    `held_out` share of the pairs, beside those of `shuffles` controls that were fitted to shuffled targets.
    At another `site`, the directions have its dimensions, and lie within the `heads` or `neurons` that are named.
    """
    _check_data(trials, source, donors)
    _check_numbers(held_out, learning_rate, k=(k, 1), shuffles=(shuffles, 0), steps=(steps, 1), batch=(batch, 1))
    placement, scope = Placement.of(options), Scope(*model_and_trials(trials, model, options, None))
    ids, layers, positions = np.array(as_list(donors)), as_list(layer), {"swap": as_list(position)}
    swap = _plan_swap(Replace(source, ids), scope, Asked(layers, positions, False, site, heads, neurons, together=True))
    columns, where = _columns(swap.grid), _one_cell(swap.grid, heads, neurons)
    if k >= (width := len(columns)):
        raise StreambankError(f"k is {k}, and the site has only {width} dimensions. Give a smaller k.")
    choices, coords = prepare_choices(scope, readout, False, None, correct)
    if choices is None or choices.is_whole:
        raise StreambankError(
            "A subspace is fitted to the first tokens of two or more choices, and those of `readout` don't tell them "
            "apart. Give choices that begin with different words, such as [' yes', ' no']."
        )
    theirs = with_trial_dim(source).drop_duplicates("trial").sel(trial=ids)
    train, test = _split(scope.trials, theirs, groups, held_out, seed)
    tokens = np.array([[choice[0] for choice in own] for own in choices.tokens])
    if correct is None:
        targets = _donor_answers(scope, theirs, choices, placement)
    else:
        targets = np.eye(tokens.shape[1])[coords["correct_choice"][1]]

    keys = trial_keys(scope.trials.prompt_id.values[train])
    training = [Trial(i, scope.prompts[row], key) for i, (row, key) in enumerate(zip(train, keys))]
    start = np.random.default_rng(seed).standard_normal((k, width))
    controls, shuffled_among = shuffled_targets(targets[train], shuffles, seed)
    schedule, placed = Schedule(steps, batch, learning_rate, seed), swap.placed.for_trials(train)
    jobs = [
        Job(AlignmentJob(training, placed, tokens[train], own, start, schedule), steps)
        for own in (targets[train], *controls)
    ]
    fits: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    placement.run(jobs, "subspace", "steps", fits.__setitem__, model=scope.spec, stores=swap.about.reads)
    bases = [_as_vectors(fits[i][0], columns, swap.grid) for i in range(len(jobs))]

    def scores_along(basis: xr.DataArray | None) -> xr.Dataset:
        edit = Replace(source, ids[test], basis)
        cell: dict[str, Any] = {"layers": layers, "positions": positions, "readout": readout, "groups": groups} | where
        return _scores(sweep(scope.trials.isel(trial=test), edit, **cell, model=model, **options), targets[test])

    attrs = _score_attrs(scores_along(bases[0]), list(map(scores_along, bases[1:])), scores_along(None))
    attrs |= {**bases[0].attrs, "shuffled_among": shuffled_among, "loss": fits[0][1].tolist()}
    attrs |= {"train": scope.trials.trial.values[train].tolist(), "held_out": scope.trials.trial.values[test].tolist()}
    found = with_provenance(bases[0], "subspace", scope.trials.isel(trial=train), theirs.isel(trial=train))
    labels = {"layer": swap.grid.layers.sites[0].label, "position": ", ".join(positions["swap"]), "n": len(train)}
    return found.assign_coords(labels).assign_attrs(attrs)


def _check_data(trials: object, source: object, donors: object) -> None:
    for name, data in (("trials", trials), ("source", source)):
        if not isinstance(data, xr.Dataset) or "token_id" not in data or "prompt_id" not in data:
            raise StreambankError(f"`{name}` must have its tokens. Give a selection from sb.open or sb.tokenize.")
    if donors is None:
        raise StreambankError("`donors` must name a trial of `source` for each trial. sb.match_donors draws them.")


def _check_numbers(held_out: float, learning_rate: float, **counts: tuple[object, int]) -> None:
    """Each of `counts` is a value, and the least that it may be."""
    for name, (value, least) in counts.items():
        if not isinstance(value, int | np.integer) or value < least:
            raise StreambankError(f"{name} is {value!r}. Give a whole number from {least} up.")
    if not 0 < held_out < 1:
        raise StreambankError(f"held_out is {held_out}. Give the share of pairs to score on, between 0 and 1.")
    if not 0 < learning_rate < np.inf:
        raise StreambankError(f"learning_rate is {learning_rate}. Give a positive number, such as 0.2.")


def _plan_swap(edit: Replace, scope: Scope, asked: Asked) -> Planned:
    if len(as_list(asked.layers)) != 1:
        raise StreambankError("A subspace belongs to one layer. Call sb.fit_subspace once for each.")
    if asked.site == "pattern":
        raise StreambankError("Attention weights are swapped whole, so they have no subspace. Use site='heads'.")
    numbers = [each for units in (asked.heads, asked.neurons) if units is not None for each in as_list(units)]
    if not all(isinstance(each, int | np.integer) for each in numbers):
        raise StreambankError("`heads` and `neurons` are plain numbers at this layer, as in heads=[6, 9].")
    swap = Planned.of(edit, scope, edit.grid(scope, asked))
    if len(lacking := scope.trials.trial.values[~swap.placed.present[:, 0]]):
        raise StreambankError(f"Trial {listing(lacking, 5)}, or its donor, lacks this position. Leave those pairs out.")
    return swap


def _columns(grid: Grid) -> np.ndarray:
    """Those of the site that are swapped."""
    (site,) = grid.layers.sites
    return np.arange(grid.width) if grid.units is None else grid.units.columns(0, [site])[site]


def _one_cell(grid: Grid, heads: object, neurons: object) -> dict[str, object]:
    """The arguments of a sweep that swaps these heads or neurons together; by default, all that the site has."""
    found: dict[str, object] = {"site": grid.part.label}
    for dim, named in (("head", heads), ("neuron", neurons)):
        if dim in grid.shape:
            found[f"{dim}s"] = {"swap": range(grid.shape[dim]) if named is None else named}
    return found


def _as_vectors(basis: np.ndarray, columns: np.ndarray, grid: Grid) -> xr.DataArray:
    """In the site's own dimensions, and 0 outside the columns."""
    values = np.zeros((len(basis), grid.width), np.float32)
    values[:, columns] = basis
    flat = xr.DataArray(values, {"vector": np.arange(len(basis))}, ("vector", "hidden"))
    return Features(grid.part.label, dict(grid.shape), {}).restored(flat)


def _split(
    trials: xr.Dataset, donors: xr.Dataset, groups: Names, share: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    own, theirs = np.split(joint_group_ids([trials, donors], groups), 2)
    train, test = split_pairs(own, theirs, share, seed)
    if min(len(train), len(test)) < FEWEST_PAIRS:
        raise StreambankError(
            f"These {len(own)} pairs leave {len(train)} to train on and {len(test)} to hold out, since no prompt or "
            f"group may be on both sides; each needs {FEWEST_PAIRS}. Give more pairs or more distinct donors, or "
            "name smaller groups=."
        )
    if lost := len(own) - len(train) - len(test):
        log.info("%d of %d pairs join a held-out group to a training one, and are left out.", lost, len(own))
    return train, test


def _donor_answers(scope: Scope, donors: xr.Dataset, choices: Choices, placement: Placement) -> np.ndarray:
    """(trial, choice): the probabilities, among a trial's choices, that the model gives after its donor's prompt."""
    from scipy.special import softmax

    prompts = token_rows(donors)
    work = Work(prompts, np.arange(len(prompts)), trial_keys(donors.prompt_id.values), [choices], None, [], None)
    lengths = list(map(len, prompts))
    jobs = [work.job({"trial": part}, sum(lengths[part])) for part in within(lengths, JOB_TOKENS[0])]
    found: dict[int, dict[str, np.ndarray]] = {}
    placement.run(jobs, "donors", "tokens", found.__setitem__, model=scope.spec)
    return softmax(np.concatenate([found[i]["logits"] for i in range(len(jobs))]).astype(float), 1)


def _scores(result: xr.Dataset, targets: np.ndarray) -> xr.Dataset:
    """A sweep's metrics, with `accuracy` and `divergence` taken against each trial's target."""
    from scipy.special import log_softmax, xlogy

    result = result.assign_coords(correct_choice=("trial", targets.argmax(1)))
    wanted = xr.DataArray(targets, dims=("trial", "choice"))
    for prefix in ("", "null_", "clean_"):
        logits = result[f"{prefix}logits"].astype(float)
        scores = logits.copy(data=log_softmax(logits.values, logits.get_axis_num("choice")))
        result[f"{prefix}divergence"] = (xlogy(wanted, wanted) - wanted * scores).sum("choice")
    return metrics(result)


def _score_attrs(fitted: xr.Dataset, controls: Sequence[xr.Dataset], full_swap: xr.Dataset) -> dict[str, object]:
    """Plain values, which `sb.save_vectors` can write."""
    attrs: dict[str, object] = {}
    for name, metric in SCORES.items():
        attrs |= {name + suffix: fitted[metric + suffix].item() for suffix in ("", "_low", "_high")}
        attrs[f"control_{name}"] = [each[metric].item() for each in controls]
        attrs[f"clean_{name}"] = fitted[f"clean_{metric}"].item()
        attrs[f"full_swap_{name}"] = full_swap[metric].item()
    return attrs
