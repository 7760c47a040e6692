"""What a sweep's result holds: its coordinates, its variables, and the settings that a refusal to resume can name."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import xarray as xr

from streambank.analysis.groups import Names, as_names, group_ids
from streambank.analysis.metrics import is_result_name
from streambank.inputs.trials import carried
from streambank.interventions.completions import Completions
from streambank.interventions.edits.base import Planned
from streambank.interventions.plans import Variables, choice_variables, shared_attrs
from streambank.interventions.readouts.base import Measure
from streambank.interventions.readouts.choices import Choices, Coords
from streambank.interventions.scope import Scope
from streambank.models import model_attrs
from streambank.store.fingerprints import fingerprint
from streambank.store.tables import Derive

log = logging.getLogger("streambank")


@dataclass(frozen=True)
class SweepLayout:
    scope: Scope
    fixed: Sequence[Planned]
    swept: Planned
    choices: Choices | None
    choice_coords: Coords
    measures: Sequence[Measure]
    completions: Completions | None
    method_attrs: Mapping[str, object]  # none, for a sweep that runs every cell exactly

    def table(self, groups: Names) -> xr.Dataset:
        """The coordinates and attributes, with one trial for each row."""
        about, grid, trials = self.swept.about, self.swept.grid, self.scope.trials
        overlap, is_overlap_known = self._overlap()
        steps = {"step": np.arange(self.completions.decoding.max_new_tokens)} if self.completions else {}
        coords = {
            **carried(trials, self._is_taken),
            **grid.axes,
            **self.choice_coords,
            **steps,
            **about.axes,
            **about.coords,
            "overlap": ("trial", overlap),
            "group_id": ("trial", group_ids(trials, groups)),
        }
        attrs = {
            **model_attrs(self.scope.spec),
            "edit": self.swept.name,
            "overlap": int(overlap.sum()) if is_overlap_known else "unknown",
            **about.attrs,
            **({"site": grid.part.label} if grid.settings else {}),
            **shared_attrs(self.scope, self.fixed, self.choices),
            **self.method_attrs,
        }
        return xr.Dataset(coords=coords, attrs=attrs)

    def _is_taken(self, name: str) -> bool:
        """Whether the result needs a label's name for something of its own."""
        taken = {*self.swept.grid.axes, *self.swept.about.axes, "sample"}
        if self.method_attrs:
            taken.add("exact")
        return name in taken or is_result_name(name, [each.name for each in self.measures])

    def _overlap(self) -> tuple[np.ndarray, bool]:
        """Which trials are known to have built an edit, and whether that is known of every edit."""
        by_edit = [each.about.overlap for each in (*self.fixed, self.swept)]
        known = [each for each in by_edit if each is not None]
        overlap = reduce(np.logical_or, known, np.zeros(self.scope.trials.sizes["trial"], bool))
        if overlap.any():
            log.warning(
                "%d of the swept trials also built the edit's vectors or means; `overlap` marks them.", overlap.sum()
            )
        return overlap, len(known) == len(by_edit)

    def settings(self, table: xr.Dataset, groups: Names, correct: str | None) -> dict[str, object]:
        """From `table`, as it gives it. Results that don't record their whole work are judged by these alone."""
        grid, coords = self.swept.grid, table.coords.variables
        layers, positions = grid.layers, grid.positions
        # Such results have no `group_id`.
        per_trial = [each.values for name, each in coords.items() if each.dims == ("trial",) and name != "group_id"]
        read = [coords[name].values for name in ("choice", "choice_token", "value") if name in coords]
        return {
            "edit": self.swept.name,
            **grid.settings,
            **self.swept.about.settings,
            "trials": fingerprint(per_trial),
            "layers": [layers.labels.tolist(), [[site.number for site in group] for group in layers.groups]],
            "positions": [positions.labels.tolist(), fingerprint(positions.ranges)] if positions.is_dimension else None,
            "readout": fingerprint(read),
            "generation": self.completions.settings if self.completions else None,
            "measure": [each.name for each in self.measures] or None,
            "groups": None if groups is None else as_names(groups),
            "correct": correct,
            **self.method_attrs,
        }

    @property
    def _passes(self) -> dict[str, list[str]]:
        """Each kind of pass's dimensions, by the prefix of its variables."""
        grid = self.swept.grid
        passes = {
            "": ["trial", *grid.axes, *self.swept.about.axes],
            "null_": ["trial", "position"] if grid.positions.is_dimension else ["trial"],
            "clean_": ["trial"],
        }
        if self.swept.placed.intervention.corrupts:
            passes["corrupt_"] = ["trial"]
        return passes

    @property
    def variables(self) -> Variables:
        """What the jobs give: each readout's variables, for each kind of pass."""
        read: Variables = {"top_token": ([], "int32"), **choice_variables(self.choices)}
        read |= {each.name: ([], "float32") for each in self.measures}
        if self.completions:
            read["generated"] = ["step"], "int32"
        return {
            prefix + name: ([*dims, *own], dtype)
            for prefix, dims in self._passes.items()
            for name, (own, dtype) in read.items()
        }

    @property
    def derived(self) -> dict[str, Derive]:
        """What the driver works out from each pass's generated tokens."""
        if self.completions is None:
            return {}
        return {f"{prefix}generated": partial(self.completions.texts_and_numbers, prefix) for prefix in self._passes}
