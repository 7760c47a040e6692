"""The model and trials that edits and readouts are prepared for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xarray as xr

from streambank.inputs.positions import Layout
from streambank.inputs.prompts import Prompting, token_rows
from streambank.inputs.tokenizer import Tokenizer
from streambank.inputs.trials import trials_of
from streambank.models import other_models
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
