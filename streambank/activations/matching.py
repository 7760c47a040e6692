"""Which rows a store already has. A row is its prompt's tokens and its labels, and repeats count."""

import contextlib
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from streambank.errors import DamagedStoreError, StreambankError, listing
from streambank.inputs.prompts import Prompts
from streambank.store.store import Store
from streambank.values import cell_value

log = logging.getLogger("streambank")
Labels = Mapping[str, np.ndarray]


def rows_lacking(store: Store, prompts: Prompts) -> np.ndarray:
    """The rows that an append adds. A prompt with other labels is another row, unless it looks like a correction."""
    trials, ids = _match(store, prompts), store.table_array("prompt_id")[:]
    lacking = np.flatnonzero(trials < 0)
    unmatched = Counter(np.delete(ids, trials[trials >= 0]))
    relabelled = []
    for row in lacking.tolist():
        if unmatched[prompts.ids[row]] > 0:
            unmatched[prompts.ids[row]] -= 1
            relabelled.append(row)
    if not relabelled:
        return lacking
    # Rows that come with the store's own, or with all of its prompts and more, are the same file, edited.
    same_file = len(lacking) < len(prompts) or len(ids) == len(relabelled) < len(prompts)
    new_columns = [name for name in prompts.labels if name not in store.plan.table]
    found = f"{store.url} has the prompts of {len(relabelled):,} of these rows ({listing(relabelled, 5)})"
    if same_file or (new_columns and len(relabelled) == len(ids)):
        raise StreambankError(
            f"{found} with different labels ({listing(_differing(store, prompts, relabelled[0]))}). To change the "
            "stored labels, use sb.add_labels first. To keep both, append these rows together with the stored ones."
        )
    log.warning(f"{found} with other labels. They are added as new trials.")
    return lacking


def require_same_rows(store: Store, prompts: Prompts) -> None:
    ids = store.table_array("prompt_id")[:]
    if not np.array_equal(ids, prompts.ids):
        raise StreambankError(
            f"{store.url} holds different rows or tokens ({len(ids):,} trials). "
            "Pass append=True to add those that it lacks, or choose another `out`."
        )
    if not np.array_equal(_match(store, prompts), np.arange(len(ids))):
        raise StreambankError(
            f"{store.url} has these prompts with different labels. Use sb.add_labels, or choose another `out`."
        )


def given_labels(store: Store) -> dict[str, np.ndarray]:
    """The labels that have been overwritten, as the input gave them, for the trials that the store then had."""
    given = store.plan.given
    with contextlib.suppress(DamagedStoreError):  # they only serve to recognise rows, so they have no second copy
        return {name: store.table_array(name, given)[:] for name in given.table} if given else {}
    return {}


def _match(store: Store, prompts: Prompts) -> np.ndarray:
    """For each row, the trial that it is, or -1. It may have the trial's labels as they are, or as they were given."""
    ids, stored, given = store.table_array("prompt_id")[:], _stored_labels(store, prompts), given_labels(store)
    as_given = {
        name: np.array([*given[name].tolist(), *values[len(given[name]) :].tolist()], object)
        for name, values in stored.items()
        if name in given
    }
    trials = np.full(len(prompts), -1)
    for labels in [stored, stored | as_given] if as_given else [stored]:
        columns = [_comparable(labels[name], values) for name, values in prompts.labels.items()]
        taken = set(trials.tolist())
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for trial, key in enumerate(zip(ids, *(old for old, _ in columns))):
            if trial not in taken:
                free[key].append(trial)
        for row, key in enumerate(zip(prompts.ids, *(new for _, new in columns))):
            if trials[row] < 0 and free.get(key):
                trials[row] = free[key].popleft()
    return trials


def _stored_labels(store: Store, prompts: Prompts) -> dict[str, np.ndarray]:
    gaps = np.full(store.plan.arrays["trial"].shape, np.nan)
    return {name: store.table_array(name)[:] if name in store.plan.table else gaps for name in prompts.labels}


def _differing(store: Store, prompts: Prompts, row: int) -> list[str]:
    """The labels in which a row differs from the first trial that has its prompt."""
    trial = np.flatnonzero(store.table_array("prompt_id")[:] == prompts.ids[row])[:1]
    stored = _stored_labels(store, prompts)
    return [name for name in stored if not same_values(stored[name][trial], prompts.labels[name][[row]])]


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    one, other = _comparable(first, second)
    return one == other


def _comparable(first: np.ndarray, second: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Two columns as plain values, with None for a gap. One odd value makes a whole column text, so text is read as
    the number that it spells unless both columns are text."""
    both_text = all(isinstance(value, str) for value in (*first.tolist(), *second.tolist()))
    read = (lambda text: text) if both_text else _spelled
    return [read(value) for value in first.tolist()], [read(value) for value in second.tolist()]


def _spelled(value: Any) -> Any:
    value = cell_value(value) if isinstance(value, str) else value
    return None if value != value else value
