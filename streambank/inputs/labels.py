"""The input's columns as per-trial labels of a store."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import StreambankError
from streambank.inputs.cells import Typed, as_list
from streambank.inputs.rows import Rows
from streambank.inputs.templates import Template
from streambank.values import cell_value

log = logging.getLogger("streambank")
# The dimensions and variables of stores and results, whose names a label can't take.
RESERVED = {
    *("trial", "layer", "position", "hidden", "token", "span", "packed", "choice", "strength", "step", "tokens"),
    *("resid", "embed", "token_id", "n_tokens", "span_start", "span_stop", "token_index", "prompt_id", "model_id"),
    *("packed_start", "scalar", "zarr.json", "_records", "coordinates", "as_typed"),
}


def prefixed(name: str, taken: Collection[str]) -> str:
    """A name with `input_` before it as often as it takes to be free."""
    while name in taken:
        name = f"input_{name}"
    return name


def label_name(column: str) -> str:
    name = re.sub(r"[/\\]", "_", column)
    return f"input_{name}" if name in RESERVED or name.startswith(("__", ".", "tokens:")) or not name else name


def to_array(values: Sequence[Any], verbatim: bool = False) -> np.ndarray:
    """Booleans, integers, floats with NaN for gaps, or else text. `verbatim` converts only what converts back."""
    parsed = [cell_value(value) if isinstance(value, Typed) else value for value in values]
    known = [value for value in parsed if value is not None]
    kinds = set(map(type, known))
    typed = [(new, old) for new, old in zip(parsed, values) if verbatim and isinstance(old, Typed)]
    faithful = not typed or (len(kinds) == 1 and all(new is not None and str(new) == old for new, old in typed))
    if known and faithful and kinds <= {bool, int, float}:
        largest = max((abs(value) for value in known if type(value) is int), default=0)
        if len(known) == len(parsed) and float not in kinds and largest < 2**63:
            return np.array(parsed, bool if kinds == {bool} else np.int64)
        if largest <= 2**53:
            return np.array(parsed, np.float64)
    return np.array([_as_text(value) for value in values], object)


def _as_text(value: Any) -> str:
    if value is None or value != value:
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _label_names(rows: Rows) -> dict[str, str]:
    """Each label's column."""
    names: dict[str, str] = {}
    for column in rows.columns:
        name = label_name(column)
        names[name if name == column else prefixed(name, {*rows.columns, *names})] = column
    return names


def labels_of(rows: Rows, in_prompt: Collection[str]) -> dict[str, np.ndarray]:
    labels = {}
    for name, column in _label_names(rows).items():
        if name != column:
            log.info("The column %r is kept as %r, since a store can't use its name.", column, name)
        labels[name] = to_array(rows.columns[column], verbatim=column in in_prompt)
    return labels


def spellings_of(rows: Rows, labels: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """For each row, a JSON object of the cells that their labels print otherwise, such as `true` and `1.50`.

    This is the coordinate `as_typed`. None if there are no such cells.
    """
    cells: dict[int, dict[str, str]] = {}
    for name, column in _label_names(rows).items():
        for row, (cell, label) in enumerate(zip(rows.columns[column], labels[name].tolist())):
            is_converted = not isinstance(label, str) or isinstance(cell, bool)
            if is_converted and label == label and (typed := rows.as_typed(cell)) != str(label):
                cells.setdefault(row, {})[name] = typed
    if not cells:
        return None
    return np.array([json.dumps(cells[row]) if row in cells else "" for row in range(len(rows))], object)


def join_labels(
    old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray], sizes: tuple[int, int]
) -> dict[str, np.ndarray]:
    """Two batches' labels end to end, with gaps where one batch lacks a column."""
    return {
        name: to_array(
            [v for part, n in zip((old, new), sizes) for v in (_values(part[name]) if name in part else [None] * n)]
        )
        for name in {**old, **new}
    }


def _values(labels: np.ndarray) -> list[Any]:
    blank = labels.dtype == object and not any(labels)
    return [None] * len(labels) if blank else labels.tolist()


def trial_labels(dataset: xr.Dataset) -> dict[str, np.ndarray]:
    """The user's own per-trial variables."""
    return {str(k): v.values for k, v in dataset.variables.items() if v.dims == ("trial",) and k not in RESERVED}


def fill_from_labels(template: str, trials: xr.Dataset) -> list[str]:
    """A text template, filled for each trial from its labels, as they were typed."""
    labels, parsed = trial_labels(trials), Template(template)
    if parsed.is_chat:
        raise StreambankError("A readout's template is one string, such as ' {answer}'.")
    spellings = trials.as_typed.values if "as_typed" in trials else [""] * trials.sizes["trial"]
    typed: list[dict[str, str]] = [json.loads(each) if each and isinstance(each, str) else {} for each in spellings]
    columns = {
        name: [
            _cell(value, cells.get(name, cells.get(_unprefixed(name)))) for value, cells in zip(values.tolist(), typed)
        ]
        for name, values in labels.items()
    }
    columns |= {_unprefixed(name): cells for name, cells in columns.items() if label_name(_unprefixed(name)) == name}
    columns["trial"] = trials.trial.values.tolist()
    return [filled.text for filled in parsed.fill(Rows(columns))]


def _unprefixed(name: str) -> str:
    return name.removeprefix("input_")


def _cell(label: Any, typed: str | None) -> Any:
    """The cell that a label came from. A label that has been changed since is no longer its typed text."""
    if label != label:
        return None
    if typed is not None and label in (cell_value(typed), str(cell_value(typed))):
        return typed
    items = as_list(label) if isinstance(label, str) and label.startswith(('["', "[{")) else None
    return items or label
