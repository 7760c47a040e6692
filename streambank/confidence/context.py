"""What every step of the study needs: the model, the settings, the folder, and the three ways to ask."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import streambank as sb
from streambank.confidence.settings import Settings
from streambank.studies.outputs import Outputs

NUMBER_TOKENS = 4


@dataclass(frozen=True)
class Format:
    """One way of asking for confidence."""

    name: str
    template: str
    choices: list[str]
    generate: int

    @property
    def values(self) -> np.ndarray:
        """Each choice's midpoint on a scale of 0 to 1."""
        return (np.arange(len(self.choices)) + 0.5) / len(self.choices)

    @property
    def positions(self) -> dict[str, str]:
        spans = re.findall(r"\{(FCC|class_\d+)=", self.template)
        return {
            **{
                "PANL": "PANL",
                "PANL+1": "PANL+1",
                "CC": "CC[-1]",
                "first answer": "answer[0]",
                "last answer": "answer[-1]",
            },
            **{span.replace("_", " "): f"{span}[0]" for span in spans},
        }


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
        return {
            "out": self.out.path(f"{name}.zarr"),
            "gpus_per_worker": self.gpus_per_worker,
            **self.place,
            **self.loading,
        }

    def generate(self, name: str, rows: pd.DataFrame, template: str, tokens: int, **options: Any) -> xr.Dataset:
        return sb.generate(
            self.model, rows, template=template, max_new_tokens=tokens, stop="\n", **options, **self._running(name)
        ).load()

    def extract(self, name: str, rows: pd.DataFrame, form: Format, **options: Any) -> xr.Dataset:
        return sb.extract(self.model, rows, template=form.template, **options, **self._running(name))

    def tokenize(self, rows: Any, template: str, positions: dict[str, str] | None = None) -> xr.Dataset:
        return sb.tokenize(self.model, rows, template=template, positions=positions, **self.loading)

    def sweep(self, name: str, trials: xr.Dataset, edit: Any, form: Format, **options: Any) -> xr.Dataset:
        reading: dict[str, Any] = {
            "readout": form.choices,
            "values": form.values,
            "generate": form.generate,
            "stop": "\n",
        }
        running: dict[str, Any] = self._running(f"{form.name}-{name}") | {"revision": None}
        return sb.sweep(trials, edit, model=self.model, **reading, **options, **running)

    def formats(self) -> list[Format]:
        """Where a tokenizer makes the space before a digit a token of its own, CC is that space."""
        with_digit, without = self.tokenize(["Confidence: 7", "Confidence:"], "{text}").n_tokens.values
        space, found = " " * int(with_digit - without == 1), []
        for name in dict.fromkeys(["class", *self.settings.formats]):
            template = getattr(self.settings, f"{name}_prompt")
            if name == "class":
                found.append(Format(name, template, [f" {each}" for each in self.settings.classes], 0))
            else:
                template = template if space else template.replace("{CC=:}", "{CC=: }")
                found.append(
                    Format(
                        name, template, [f"{space}{digit}" for digit in range(10)], NUMBER_TOKENS * (name == "numeric")
                    )
                )
        return found
