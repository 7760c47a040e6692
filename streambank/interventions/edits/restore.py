"""Corrupting a span's tokens, then putting back one clean activation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import xarray as xr

from streambank.analysis.sites import model_id, with_trial_dim
from streambank.errors import StreambankError
from streambank.inputs.positions import Layout
from streambank.inputs.prompts import token_rows
from streambank.interventions.edits.base import About, Intervention, put, require_prompt_only
from streambank.interventions.edits.noise import Noise
from streambank.interventions.grid import Grid
from streambank.interventions.registry import Study
from streambank.interventions.scope import Scope
from streambank.store.fingerprints import fingerprint
from streambank.workers.engine.runs import Borrowed, Edit, Op, Reached
from streambank.workers.jobs.cells import Cell, Placed

if TYPE_CHECKING:
    from torch import nn

    from streambank.workers.engine.runner import Runner

LOOKUPS = 4096  # tokens embedded at once, which bounds the memory of a large calibration set


@dataclass(eq=False)
class Restore(Intervention):
    """Corrupt a span's token embeddings, then put back the clean activation.

    With `calibration` trials, each embedding becomes their mean at that place in the span; places that fewer than
    `min_trials` of them reach get the mean of all places. `place="prompt"` counts places from the start of the
    prompt instead, whatever token stands there. With `noise`, an SD or an `sb.Noise`, that is added instead.
    """

    span: str
    calibration: object = None
    min_trials: int = 5
    noise: float | Noise | None = None
    place: str = "span"

    per_trial = ("ranges",)
    borrows_clean = corrupts = edits_patterns = True

    @classmethod
    def from_study(  # type: ignore[override]
        cls,
        study: Study,
        span: str,
        calibration: str | None = None,
        min_trials: int = 5,
        noise: float | None = None,
        seed: int = 0,
        place: str = "span",
    ) -> Self:
        trials = None if calibration is None else study.trials(calibration)
        return cls(span, trials, min_trials, None if noise is None else Noise(noise, seed), place)

    def prepare(self, scope: Scope, grid: Grid) -> About:
        require_prompt_only(grid, "Restore")
        if isinstance(self.calibration, Noise) and self.noise is None:
            self.calibration, self.noise = None, self.calibration
        if (self.calibration is None) == (self.noise is None):
            raise StreambankError("Restore corrupts in one way. Give it either calibration trials, or noise=.")
        if self.place not in ("span", "prompt"):
            raise StreambankError(f"place is {self.place!r}. Means are by place in the 'span' or in the 'prompt'.")
        self.ranges = scope.layout.spans_first().locate(self.span)
        present = (self.ranges[1] > self.ranges[0])[:, None]
        if self.noise is not None:
            self.noise = replace(self.noise) if isinstance(self.noise, Noise) else Noise(self.noise)
            noise = self.noise.prepare(scope, grid)
            return About({"span": self.span, "noise": noise.settings}, present=present, seed=noise.seed)
        given = self.calibration
        others = with_trial_dim(
            given if isinstance(given, xr.Dataset) and "generated" not in given else scope.tokenized(given)
        )
        scope.admit([model_id(others)], "The calibration trials")
        averaged = self.span if self.place == "span" else "tokens"
        ranges = zip(token_rows(others), *Layout.of(others).spans_first().locate(averaged))
        self.spans, self.calibration = [ids[start:stop] for ids, start, stop in ranges if stop > start], None
        settings = {"span": self.span, "calibration": fingerprint(self.spans), "min_trials": self.min_trials}
        settings |= {"place": self.place} if self.place != "span" else {}
        return About(
            settings,
            present=present,
            overlap=scope.trials.prompt_id.to_series().isin(others.prompt_id.values).to_numpy(),
        )

    def load(self, runner: "Runner", placed: Placed) -> None:
        from streambank.workers.model.modules import token_tables

        tables = token_tables(runner.model)
        self.widths = {site: table.get_parameter("weight").shape[1] for site, table in tables.items()}
        if self.noise is None:
            self.means = {site: self._means(table) for site, table in tables.items()}

    def _means(self, table: "nn.Module") -> np.ndarray:
        """(place, width), with the mean of all places last."""
        from streambank.workers.model.devices import upload

        ids, places = np.concatenate(self.spans), np.concatenate([np.arange(len(span)) for span in self.spans])
        weight, counts = table.get_parameter("weight"), np.bincount(places)
        sums = np.zeros((len(counts), weight.shape[1]))
        for at in range(0, len(ids), LOOKUPS):
            found = table(upload(ids[at : at + LOOKUPS].astype(np.int64), weight.device))
            np.add.at(sums, places[at : at + LOOKUPS], found.float().cpu().numpy())
        enough = counts >= min(self.min_trials, len(self.spans))
        return np.vstack([(sums / counts[:, None])[enough], sums.sum(0) / len(ids)]).astype(np.float32)

    def corruption(self, cell: Cell) -> Sequence[Edit]:
        trial = cell.trial
        tokens = np.arange(*(each[trial.number] for each in self.ranges))
        if isinstance(self.noise, Noise):
            widths = enumerate(self.widths.items())
            return [Edit(site, tokens, self.noise.op(trial, i, width)) for i, (site, width) in widths]
        first = 0 if self.place == "span" else int(self.ranges[0][trial.number])
        return [Edit(site, tokens, Op(put, partial(_by_place, means, first))) for site, means in self.means.items()]

    def edits(self, cell: Cell) -> list[Edit]:
        clean = cell.clean
        assert clean is not None
        return [cell.edit(site, Op(put, lambda reached: Borrowed(clean, reached.tokens))) for site in cell.sites]


def _by_place(means: np.ndarray, first: int, reached: Reached) -> np.ndarray:
    return means.take(first + reached.places, 0, mode="clip")
