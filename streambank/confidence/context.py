"""What every step of the study needs: the model, the settings, the folder, and the ways to run the model."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import streambank as sb
from streambank.confidence.formats import Format, Prompt
from streambank.confidence.settings import Settings
from streambank.studies.outputs import Outputs

log = logging.getLogger("streambank.confidence")  # a line for each step; the calls that it makes log their own


@dataclass(frozen=True)
class Context:
    model: Any
    loading: dict[str, Any]  # dtype, revision, tokenizer, trust_remote_code
    place: dict[str, Any]  # workers, address
    gpus_per_worker: int | None
    settings: Settings
    out: Outputs
    seed: int

    def random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose.encode()])

    def _running(self, name: str) -> dict[str, Any]:
        return {"out": self.out.store(name), "gpus_per_worker": self.gpus_per_worker, **self.place, **self.loading}

    def generate(self, name: str, rows: pd.DataFrame, prompt: Prompt, tokens: int, **options: Any) -> xr.Dataset:
        return sb.generate(
            self.model, rows, template=prompt, max_new_tokens=tokens, stop="\n", **options, **self._running(name)
        ).load()

    def extract(self, rows: pd.DataFrame, form: Format, **options: Any) -> xr.Dataset:
        running = self._running(f"{form.name}-activations")
        return sb.extract(self.model, rows, template=form.prompt, **options, **running)

    def tokenize(self, rows: Any, prompt: Prompt, positions: dict[str, str] | None = None) -> xr.Dataset:
        return sb.tokenize(self.model, rows, template=prompt, positions=positions, **self.loading)

    def count_tokens(self, texts: list[str]) -> np.ndarray:
        """The tokens of each text after a label. Only differences between these counts mean anything."""
        return self.tokenize([f"Answer:{text}" for text in texts], "{text}").n_tokens.values

    def sweep(self, name: str, trials: xr.Dataset, edit: Any, form: Format, **options: Any) -> xr.Dataset:
        running: dict[str, Any] = self._running(f"{form.name}-{name}") | {"revision": None}
        return sb.sweep(trials, edit, model=self.model, readout=form.choices, values=form.values, **options, **running)

    def check(self, form: Format, rows: pd.DataFrame) -> xr.Dataset:
        """Try a format on the tokenizer, with no weights. `attrs["scored"]` says how its classes will be read."""
        trials = self.tokenize(rows, form.prompt, form.positions)
        return self.sweep("check", trials, sb.Replace(0), form, layers=[0], positions=["CC"], dry_run=True)

    def fitted(self, form: Format) -> Format:
        """Where the space before a digit is a token of its own, the prompt ends with it, and it is CC."""
        if not (form.is_numeric and isinstance(form.prompt, str) and form.choices[0].startswith(" ")):
            return form
        with_digit, without = self.count_tokens([" 7", ""])
        return form if with_digit - without == 1 else form.model_copy(update={"prompt": form.prompt + " "})
