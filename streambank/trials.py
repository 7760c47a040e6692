"""Trials without a store, and what the results of generation and sweeps keep of their trials."""

import re
from collections.abc import Iterable
from typing import Any

import xarray as xr

from .labels import trial_labels
from .models import model_attrs
from .positions import PositionsLike, labelled
from .prompts import build_prompts
from .rows import read_rows
from .templates import Template, TemplateLike
from .tokenizing import Tokenizer, tokenizer_for
from .workers.spec import ModelSpec, resolve


def tokenize(
    model: Any,
    rows: Any,
    *,
    template: TemplateLike = "{text}",
    positions: PositionsLike | None = None,
    bos: bool | None = None,
    dtype: Any = None,
    revision: str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> xr.Dataset:
    """The trials that `sb.extract` would store, without activations. `sb.sweep` takes any selection of them."""
    rows, spec = read_rows(rows), resolve(model, dtype, revision, trust_remote_code)
    return trials_of(rows, template, positions, spec, tokenizer_for(spec, tokenizer), bos)


def trials_of(
    rows: Any,
    template: TemplateLike,
    positions: PositionsLike | None,
    spec: ModelSpec,
    words: Tokenizer,
    bos: bool | None,
    room: int = 0,
) -> xr.Dataset:
    parsed = Template(template)
    table = build_prompts(read_rows(rows), parsed, words, spec, bos, room).table(
        spec, {} if positions is None else labelled(positions)
    )
    return table.assign_attrs(model_attrs(spec), template=parsed.source, tokenizer=words.source.name_or_path)


def carried(trials: xr.Dataset, taken: Iterable[str]) -> dict[str, Any]:
    """The trials' ids and labels. A label whose name matches a pattern in `taken` gets the prefix `input_`."""
    pattern = re.compile("|".join(taken))
    coords = {f"input_{k}" if pattern.fullmatch(k) else k: ("trial", v) for k, v in trial_labels(trials).items()}
    return {"trial": trials.trial.values, "prompt_id": ("trial", trials.prompt_id.values), **coords}
