"""The input's columns as per-trial labels of a store."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from streambank.inputs.rows import Rows, Typed

log = logging.getLogger("streambank")
# The dimensions and variables of stores and results, whose names a label can't take.
RESERVED = {
    *("trial", "layer", "position", "hidden", "token", "span", "packed", "choice", "strength", "step", "tokens"),
    *("resid", "embed", "token_id", "n_tokens", "span_start", "span_stop", "token_index", "prompt_id", "model_id"),
    *("packed_start", "scalar", "zarr.json", "_records", "coordinates"),
}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_MISSING = {"", "na", "n/a", "nan", "null", "none"}


def label_name(column: str) -> str:
    name = re.sub(r"[/\\]", "_", column)
    return f"input_{name}" if name in RESERVED or name.startswith(("__", ".", "tokens:")) or not name else name


def _parse(text: str) -> Any:
    """The number or truth value that a cell of a file spells, None if it is blank, or else the text."""
    word = text.strip().lower()
    if word in _MISSING:
        return None
    if word in ("true", "false"):
        return word == "true"
    if not _NUMBER.fullmatch(word) or len(word) > 400:
        return text
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def to_array(values: Sequence[Any], verbatim: bool = False) -> np.ndarray:
    """Booleans, integers, floats with NaN for gaps, or else text. `verbatim` converts only what converts back."""
    parsed = [_parse(value) if isinstance(value, Typed) else value for value in values]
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


def labels_of(rows: Rows, in_prompt: Collection[str]) -> dict[str, np.ndarray]:
    labels = {}
    for column, values in rows.columns.items():
        name = label_name(column)
        while name != column and (name in rows.columns or name in labels):
            name = f"input_{name}"
        if name != column:
            log.info("The column %r is kept as %r, since a store can't use its name.", column, name)
        labels[name] = to_array(values, verbatim=column in in_prompt)
    return labels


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
