"""What the logit lens and direct effects share: stored trials, their choices, and the model's last weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from streambank.analysis.errors import Clusters
from streambank.analysis.groups import Names, group_ids
from streambank.analysis.intervals import Range, mean_interval, standard_error
from streambank.analysis.sites import complete_trials, load, site_values, stored_sites
from streambank.errors import StreambankError
from streambank.interventions.readouts.choices import ReadoutLike, prepare_choices
from streambank.interventions.scope import Scope, model_and_trials
from streambank.layers import SITE_DIMS
from streambank.models import model_attrs
from streambank.workers.model.unembedding import Unembedding
from streambank.workers.model.weights import Weights

BLOCK_VALUES = 1 << 25  # 128 MiB of activations or logits at a time
CELL = ("trial", "layer", "position")
Variables = dict[str, xr.Variable]


class Reading:
    def __init__(
        self,
        data: xr.Dataset,
        readout: ReadoutLike,
        correct: str | None,
        groups: Names,
        model: Any,
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(data, xr.Dataset) or not stored_sites(data):
            raise StreambankError("Expected a dataset of activations, such as sb.open(path) gives.")
        self.scope = Scope(*model_and_trials(data, model, options, None))
        self.spec, self.data = self.scope.spec, self.scope.trials
        self.layers, self.positions = (np.atleast_1d(self.data[dim].values) for dim in CELL[1:])
        self.counted = complete_trials(self.data)
        choices, self.coords = prepare_choices(self.scope, readout, False, None, correct)
        self.coords.pop("value", None)
        if choices and choices.is_whole and choices.fed_tokens().any():
            raise StreambankError(
                "Stored activations tell only of the next token, and these choices can't be told by their first. "
                "Give choices of one token, or score them whole with sb.sweep."
            )
        self.tokens = np.array([[each[0] for each in own] for own in choices.tokens]) if choices else None
        self.coords["group_id"] = "trial", group_ids(self.data, groups)
        self.weights = Weights(self.spec)
        self.unembedding = Unembedding(self.weights)

    def blocks(self, width: int) -> Iterator[slice]:
        """Trials to take together, if each position has this many values."""
        step = max(1, BLOCK_VALUES // (width * len(self.positions)))
        return (slice(at, at + step) for at in range(0, self.data.sizes["trial"], step))

    def values(self, site: str, layer: Any, trials: slice) -> Tensor:
        """(trial, position, width). A position that a trial lacks is NaN."""
        values = site_values(self.data, site).variable
        values = values.set_dims({**dict.fromkeys(CELL, 1), **values.sizes}).transpose(*CELL, *SITE_DIMS[site])
        found = load(values.data[trials, self.layers.tolist().index(layer)])
        return torch.tensor(found.reshape(*found.shape[:2], -1), dtype=torch.float32)

    def require_last_layer(self, reason: str) -> None:
        last = self.spec.n_layers - 1
        if last not in self.layers.tolist() or "resid" not in stored_sites(self.data):
            raise StreambankError(f"{reason} comes from `resid` at the last layer, {last}. Extract and select it too.")

    def final(self, trials: slice) -> Tensor:
        return self.values("resid", self.spec.n_layers - 1, trials)

    def contrast(self, final_logits: np.ndarray | None, trials: slice = slice(None)) -> np.ndarray:
        """(trial, position, choice): the weights that make `logit_diff`, anchored as in a sweep."""
        assert self.tokens is not None
        count = self.tokens.shape[1]
        if "correct_choice" in self.coords:
            anchor = self.coords["correct_choice"][1][trials, None]
        else:
            assert final_logits is not None
            anchor = np.nan_to_num(final_logits).argmax(-1)
        return np.where(anchor[..., None] == np.arange(count), 1, -1 / (count - 1))

    def result(self, variables: Variables, averaged: Variables, attrs: Mapping[str, Any]) -> xr.Dataset:
        """These variables, and the means of `averaged` over the trials that have every position."""
        coords = {name: coord.variable for name, coord in self.data.coords.items() if coord.dims == ("trial",)}
        taken = {*variables, *averaged, *(dim for each in variables.values() for dim in each.dims)} - {"trial"}
        coords = {f"input_{name}" if name in taken else name: coord for name, coord in coords.items()}
        cells = {"layer": self.layers, "position": self.positions}
        attrs = {**model_attrs(self.spec), "edits": self.data.attrs.get("edits", []), **attrs}
        result = xr.Dataset(variables, {**coords, **cells, **self.coords}, attrs)
        clusters = Clusters.of(result.isel(trial=self.counted))
        for name, values in averaged.items():
            estimate = clusters.estimate(values.values[self.counted].astype(float))
            low, high = mean_interval(estimate, Range(0.0, 1.0) if name.endswith("_prob") else Range())
            for suffix, part in {
                "": estimate.mean,
                "_se": standard_error(estimate),
                "_low": low,
                "_high": high,
            }.items():
                result[name + suffix] = values.dims[1:], part
        return result.assign(n=len(set(self.data.prompt_id.values[self.counted])))
