"""`sb.add_labels`: new per-trial labels for a finished store."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.activations.matching import given_labels, same_values
from streambank.errors import StreambankError
from streambank.inputs.labels import join_labels, label_name, to_array, trial_labels
from streambank.store.appends import require_trials, trial_count
from streambank.store.datasets import dataset_of
from streambank.store.files import Location
from streambank.store.plan import Plan
from streambank.store.store import Store
from streambank.store.tables import short_labels, with_table


def add_labels(
    path: Location, labels: Mapping[str, Any] | None = None, *, overwrite: bool = False, **named: Any
) -> xr.Dataset:
    """Add per-trial labels to a finished store, one value for each trial, in the store's order.

    A DataArray is matched to the store by its `prompt_id`, or else by its `trial`. Trials that it lacks get a gap.
    """
    store = Store(path)
    dataset = store.steadily(lambda: dataset_of(store))
    columns = {name: _column(dataset, name, values) for name, values in {**(labels or {}), **named}.items()}
    while True:  # until no other program changes the plan first
        if store.propose(store.steadily(lambda: _with_labels(store, dataset.sizes["trial"], columns, overwrite))):
            break
    store.finish()
    return store.steadily(lambda: dataset_of(store))


def fill_short_labels(store: Store) -> None:
    """Give a gap to each trial that a label lacks."""
    columns: dict[str, np.ndarray] = {}
    for name in short_labels(store.plan):
        values = store.table_array(name)[:]
        columns |= join_labels({name: values}, {}, (len(values), trial_count(store) - len(values)))
    if columns:
        store.revise(store.plan, _table(columns))


def _table(columns: Mapping[str, np.ndarray]) -> xr.Dataset:
    return xr.Dataset(coords={name: ("trial", values) for name, values in columns.items()})


def _with_labels(store: Store, trials: int, columns: Mapping[str, np.ndarray], overwrite: bool) -> Plan:
    """The next plan. It keeps what is overwritten, so that an append still knows the rows that the input gave."""
    require_trials(store, trials)
    plan, given = store.plan, given_labels(store)
    for name, values in columns.items():
        old = store.table_array(name)[:] if name in plan.table else values
        if xr.Variable("trial", old).equals(xr.Variable("trial", values)):
            continue
        if not overwrite:
            raise StreambankError(
                f"The store already has other values for {name!r}. Pass overwrite=True to replace them."
            )
        first = given.get(name, old[:0])
        kept = join_labels({name: first}, {name: old[len(first) :]}, (len(first), len(old) - len(first)))
        plan = replace(plan, given=with_table(store.files, plan.given or plan.part(), _table(kept)))
    return with_table(store.files, plan, _table(columns))


def _column(dataset: xr.Dataset, name: str, values: Any) -> np.ndarray:
    if label_name(name) != name or name in dataset.data_vars or name in dataset.dims:
        raise StreambankError(f"A store can't use {name!r} as a label's name. Choose another.")
    count = dataset.sizes["trial"]
    placed = (
        isinstance(values, xr.DataArray) and values.dims == ("trial",) and {"trial", "prompt_id"} & {*values.coords}
    )
    if not placed and (np.ndim(values) != 1 or len(values) != count):
        raise StreambankError(f"{name!r} has shape {np.shape(values)}. Give one value for each of the {count} trials.")
    plain = [value.item() if isinstance(value, np.generic) else value for value in np.asarray(values, object)]
    if not placed:
        return to_array(plain)
    by_trial = dict(zip(_trials_of(dataset, name, values).tolist(), plain))
    return to_array([by_trial.get(trial) for trial in range(count)])


def _trials_of(dataset: xr.Dataset, name: str, values: xr.DataArray) -> np.ndarray:
    """The store's trial for each value, or -1. Another run numbers its trials from 0, whichever rows it was given."""
    numbers, ids = values["trial"].values, dataset.prompt_id.values
    in_store = (
        numbers.dtype.kind in "iu" and len(set(numbers)) == len(numbers) and np.isin(numbers, dataset.trial).all()
    )
    has_ids = "prompt_id" in values.coords and values.prompt_id.dims == ("trial",)
    if has_ids and in_store and np.array_equal(ids[numbers], values.prompt_id.values):
        return numbers
    if has_ids and set(ids) & set(values.prompt_id.values):
        return _trials_by_prompt(ids, name, values)
    if not in_store or not _labels_agree(dataset, numbers, name, values, foreign=has_ids):
        raise StreambankError(
            f"The trial numbers of {name!r} do not name the same rows as the store's, and none of its prompts is in "
            "the store. Give a plain list, with one value for each trial in the store's order."
        )
    return numbers


def _trials_by_prompt(ids: np.ndarray, name: str, values: xr.DataArray) -> np.ndarray:
    """A repeated prompt's values go to its trials in order."""
    stored, given = defaultdict(list), defaultdict(list)
    for trial, prompt in enumerate(ids):
        stored[prompt].append(trial)
    prompts = values.prompt_id.values
    for place in np.argsort(values["trial"].values, kind="stable"):
        given[prompts[place]].append(place)
    trials = np.full(len(values), -1)
    for prompt in given.keys() & stored.keys():
        if len(given[prompt]) != len(stored[prompt]):
            raise StreambankError(
                f"{name!r} has {len(given[prompt])} values for the prompt of trial {stored[prompt][0]}, which the "
                f"store has {len(stored[prompt])} times, so they can't be matched. Give a plain list, with one value "
                "for each trial in the store's order."
            )
        trials[given[prompt]] = stored[prompt]
    return trials


def _labels_agree(dataset: xr.Dataset, numbers: np.ndarray, name: str, values: xr.DataArray, foreign: bool) -> bool:
    """Whether the labels that come with the values bear out their trial numbers.

    Only the labels that best tell rows apart are asked, since two runs may give one name to different things. Values
    for some of the trials, from `foreign` prompts, need a label that tells every row apart.
    """
    ours, theirs = trial_labels(dataset), trial_labels(values.coords.to_dataset())
    distinct = {label: len(set(map(str, ours[label]))) for label in ours.keys() & theirs.keys() - {name}}
    most = max(distinct.values(), default=0)
    if foreign and len(values) < dataset.sizes["trial"] and most < len(set(dataset.prompt_id.values)):
        return False
    best = [label for label, count in distinct.items() if count == most]
    return not best or any(same_values(ours[label][numbers], theirs[label]) for label in best)
