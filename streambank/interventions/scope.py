"""The model and trials that edits and readouts are prepared for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.sites import model_id, with_trial_dim
from streambank.errors import StreambankError
from streambank.inputs.positions import Layout
from streambank.inputs.prompts import Prompting, token_rows
from streambank.inputs.tokenizer import Tokenizer, tokenizer_for
from streambank.inputs.trials import is_generation, trials_of
from streambank.models import open_model, other_models, stored_model
from streambank.options import PromptOptions
from streambank.store.files import Location
from streambank.store.plan import digest
from streambank.workers.model.spec import ModelSpec


@dataclass
class Scope:
    spec: ModelSpec
    tokenizer: Tokenizer
    trials: xr.Dataset
    allow_other_model: bool = False
    has_edits: bool = False  # fixed ones
    other_models: set[str] = field(default_factory=set)  # the ids of those whose values are used

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.trials)

    @cached_property
    def prompts(self) -> list[np.ndarray]:
        return token_rows(self.trials)

    def admit(self, model_ids: Iterable[str | None], what: str) -> None:
        """Refuse values that come from another model, unless the caller has said that they are meant."""
        self.other_models |= other_models(self.spec, model_ids, what, self.allow_other_model)

    @property
    def attrs(self) -> Mapping[str, list[str]]:
        return {"other_models": sorted(self.other_models)} if self.other_models else {}

    def tokenized(self, rows: object) -> xr.Dataset:
        """Other rows, made into prompts as the trials were."""
        prompting = Prompting.recorded(self.trials.attrs)
        return trials_of(prompting.read(rows), prompting, self.spec, self.tokenizer)


def trial_keys(prompt_ids: Iterable[str]) -> list[tuple[int, int]]:
    """The seed of each trial's random numbers. It outlasts a selection, and each repeat of a prompt has its own."""
    seen: Counter[str] = Counter()
    keys = []
    for prompt in prompt_ids:
        keys.append((int(prompt, 16), seen[prompt]))
        seen[prompt] += 1
    return keys


def model_and_trials(
    given: Any, model: Any, options: Mapping[str, Any], out: Location | None
) -> tuple[ModelSpec, Tokenizer, xr.Dataset]:
    """The model that a call means, and its trials: from a dataset, or from rows and the call's options."""
    if not isinstance(given, xr.Dataset):
        if model is None:
            raise StreambankError("A sweep from rows needs model= and template=.")
        prompting = Prompting(options)
        rows = prompting.read(given)
        spec, tokenizer = open_model(model, options, out)
        return spec, tokenizer, trials_of(rows, prompting, spec, tokenizer)
    if unused := [name for name in ("revision", *PromptOptions.__annotations__) if options.get(name) is not None]:
        raise StreambankError(f"These trials already have their tokens and their model. Leave `{unused[0]}` out.")
    if "token_id" not in given or "revision" not in given.attrs:
        raise StreambankError("This dataset has lost its tokens or its attributes. Give a selection from sb.open.")
    spec = stored_model(given.attrs, model, options.get("dtype"), options.get("trust_remote_code", False))
    trials, named = with_trial_dim(given), options.get("tokenizer")
    if model_id(trials) != digest(trials.attrs["revision"]):
        raise StreambankError(
            "These trials are not from the model that their attributes name. Sweep one store at a time."
        )
    if named is None and model is None and trials.attrs.get("tokenizer") != trials.attrs["model"]:
        named = trials.attrs.get("tokenizer")
    tokenizer = tokenizer_for(spec, named)
    if is_generation(trials):
        prompting = Prompting({})
        trials = trials_of(prompting.read(trials), prompting, spec, tokenizer).assign_coords(trial=trials.trial.values)
    return spec, tokenizer, trials
