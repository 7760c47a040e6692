"""The choices whose logits a sweep reads."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import StreambankError
from streambank.inputs.labels import label_name, trial_labels
from streambank.inputs.rows import Rows
from streambank.inputs.templates import Template
from streambank.inputs.tokenizer import Tokenizer
from streambank.interventions.grid import as_list

ReadoutLike = Sequence[str] | Mapping[str, str] | None


def read_choices(
    readout: ReadoutLike, values: Any, trials: xr.Dataset, words: Tokenizer
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each trial's choice tokens (trial, choice), and the coordinates that describe them."""
    count = trials.sizes["trial"]
    if readout is None:
        return np.empty((count, 0), np.int64), {}
    labels = as_list(readout)
    if not labels or not all(isinstance(label, str) for label in labels):
        raise StreambankError(
            "`readout` is a list of texts, such as [' yes', ' no'], or a mapping from labels to templates."
        )
    if isinstance(readout, Mapping):
        columns = {
            name: [v if v == v else None for v in column.tolist()] for name, column in trial_labels(trials).items()
        }
        columns |= {name[6:]: column for name, column in columns.items() if label_name(name[6:]) == name}
        rows = Rows({**columns, "trial": trials.trial.values.tolist()})
        texts = [[filled.text for filled in Template(readout[label]).fill(rows)] for label in labels]
    else:
        texts = [[label] * count for label in labels]
    first_token = cache(words.first_token)
    tokens = np.array([[first_token(text) for text in column] for column in texts]).T
    ordered = np.sort(tokens, 1)
    if (repeats := ordered[:, 1:] == ordered[:, :-1]).any():
        row, at = np.argwhere(repeats)[0]
        same = [repr(texts[i][row]) for i in np.flatnonzero(tokens[row] == ordered[row, at])]
        raise StreambankError(
            f"The choices {' and '.join(same[:3])} collide in trial {trials.trial.values[row]}: they have "
            "the same first "
            f"token, {words.decode([ordered[row, at]])!r}. Reword them, or end the prompt with the part "
            "that they share."
        )
    pieces = {token: words.decode([token]) for token in np.unique(tokens)}
    coords = {
        "choice": np.array(labels, object),
        "choice_token": (("trial", "choice"), tokens),
        "choice_text": (("trial", "choice"), np.frompyfunc(pieces.get, 1, 1)(tokens)),
    }
    if values is None and all(label.strip().isdecimal() for label in labels):
        values = [float(label) for label in labels]
    if values is not None:
        values = [values.get(label, np.nan) for label in labels] if isinstance(values, Mapping) else values
        if np.shape(values) != (len(labels),) or not np.isfinite(values).all():
            raise StreambankError(f"`values` must give a number for each of the {len(labels)} choices.")
        coords["value"] = "choice", np.array(values, float)
    return tokens, coords
