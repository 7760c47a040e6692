"""Trials without a store, and what the results of generation and sweeps keep of their trials."""

from collections.abc import Callable
from typing import Any, Unpack

import xarray as xr

from streambank.inputs.given_tokens import is_generation as is_generation
from streambank.inputs.labels import prefixed, trial_labels
from streambank.inputs.positions import PositionsLike, labelled_tokens
from streambank.inputs.prompts import Prompting
from streambank.inputs.rows import Rows
from streambank.inputs.tokenizer import Tokenizer
from streambank.models import model_attrs, open_model
from streambank.options import TrialOptions, takes_options
from streambank.workers.model.spec import ModelSpec


@takes_options
def tokenize(
    model: Any, rows: Any, *, positions: PositionsLike | None = None, **options: Unpack[TrialOptions]
) -> xr.Dataset:
    """The trials that `sb.extract` would store, without activations. `sb.sweep` takes any selection of them."""
    prompting = Prompting(options)
    rows = prompting.read(rows)
    spec, words = open_model(model, options)
    return trials_of(rows, prompting, spec, words, positions)


def trials_of(
    rows: Rows | xr.Dataset,
    prompting: Prompting,
    spec: ModelSpec,
    words: Tokenizer,
    positions: PositionsLike | None = None,
    room: int = 0,
) -> xr.Dataset:
    table = prompting.build(rows, words, spec, room).table(
        spec, {} if positions is None else labelled_tokens(positions)
    )
    tokenizer = {"tokenizer": words.source.name_or_path, "vocabulary": words.vocabulary}
    return table.assign_attrs(model_attrs(spec) | prompting.attrs | tokenizer)


def carried(trials: xr.Dataset, is_taken: Callable[[str], bool]) -> dict[str, Any]:
    """The trials' ids and labels. A label whose name is taken gets the prefix `input_`."""
    labels = trial_labels(trials)
    coords = {prefixed(k, labels) if is_taken(k) else k: ("trial", v) for k, v in labels.items()}
    return {"trial": trials.trial.values, "prompt_id": ("trial", trials.prompt_id.values), **coords}
