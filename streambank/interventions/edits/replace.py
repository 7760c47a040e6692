"""Overwriting activations: with means, or with a donor's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NotRequired, Self

import numpy as np
import xarray as xr
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from streambank.errors import StreambankError
from streambank.interventions.donor_values import DonorValues, require_same_site
from streambank.interventions.donors import match_donors
from streambank.interventions.edits.base import About, Intervention, put, require_prompt_only
from streambank.interventions.grid import Grid
from streambank.interventions.registry import Study, VectorKeys
from streambank.interventions.scope import Scope
from streambank.interventions.vectors import BySite, Repeated, Subspace, Vectors, VectorsLike
from streambank.workers.engine.runs import Edit, Op
from streambank.workers.jobs.cells import Cell, Placed, PreparedIntervention, Trial
from streambank.workers.model.sites import Part

if TYPE_CHECKING:
    from streambank.workers.engine.runner import Runner


@with_config(ConfigDict(extra="forbid"))
class DonorKeys(TypedDict):
    """A selection, and the arguments of `sb.match_donors`."""

    pool: str
    spans: NotRequired[list[str]]
    bins: NotRequired[int]
    seed: NotRequired[int]


@dataclass(eq=False)
class Replace(Intervention):
    """Overwrite with `source`: means, or 0; or, if it has trials, with those of them that `donors` names.

    Without `donors`, each trial gets its own activations from `source`, as you have changed them. `along` swaps only
    within a direction, or the subspace that a `vector` dimension spans.
    """

    source: VectorsLike
    donors: object = None
    along: VectorsLike = None

    per_trial = ("donor_values",)
    edits_patterns = True

    @classmethod
    def from_study(  # type: ignore[override]
        cls,
        study: Study,
        means: str | None = None,
        value: float | None = None,
        donors: DonorKeys | None = None,
        along: VectorKeys | None = None,
    ) -> Self:
        if sum(each is not None for each in (means, value, donors)) != 1:
            raise StreambankError("Give `replace` exactly one of means, value and donors.")
        vectors = None if along is None else study.vectors(along)
        if donors is None:
            return cls(value if means is None else study.means(means), along=vectors)
        pool, matching = study.trials(donors["pool"]), {key: each for key, each in donors.items() if key != "pool"}
        return cls(pool, match_donors(study.swept, pool, **matching), vectors)  # type: ignore[arg-type]

    def prepare(self, scope: Scope, grid: Grid) -> About:
        self.means: BySite[np.ndarray] | None = None
        self.donor_values: DonorValues | None = None
        self.subspaces: BySite[list[Subspace]] | None = None
        has_trials = isinstance(self.source, xr.Dataset | xr.DataArray) and "trial" in self.source.dims
        if grid.part == Part.PATTERN and (not has_trials or self.along is not None):
            raise StreambankError("Attention weights are replaced whole, by a donor's. For means, use site='heads'.")
        about = (
            self._prepare_donors(scope, grid)
            if has_trials or self.donors is not None
            else self._prepare_means(scope, grid)
        )
        if self.along is not None:
            along = Vectors(self.along, grid.shape)
            scope.admit(along.model_ids, "The vectors")
            self.subspaces, built = along.subspaces(grid), along.overlap(scope.trials)
            axis, controls = along.axis() if along.has_controls else ({}, {})
            about = replace(
                about,
                settings={**about.settings, "along": along.fingerprint},
                axes=axis,
                coords={**about.coords, **controls},
                overlap=None if built is None or about.overlap is None else built | about.overlap,
            )
        self.source = self.donors = self.along = None
        return about

    def _prepare_means(self, scope: Scope, grid: Grid) -> About:
        require_same_site(self.source, grid)
        means = Vectors(self.source, grid.shape)
        if "vector" in means.array.dims:
            raise StreambankError("Replace puts one vector at each site. Select one with .sel(vector=...).")
        scope.admit(means.model_ids, "The vectors")
        self.means = means.table(grid, np.asarray)
        built = False if np.isscalar(self.source) else means.overlap(scope.trials)
        return About({"vectors": means.fingerprint}, overlap=built)

    def _prepare_donors(self, scope: Scope, grid: Grid) -> About:
        require_prompt_only(grid, "A donor")
        self.donor_values, about = DonorValues.find(self.source, self.donors, scope, grid)
        return about

    def load(self, runner: "Runner", placed: Placed) -> None:
        if self.donor_values:
            self.donor_values.load(placed)

    def sources(self, trial: Trial) -> Sequence[np.ndarray]:
        return self.donor_values.sources(trial) if self.donor_values else ()

    @property
    def is_elementwise(self) -> bool:
        return self.subspaces is None

    def edits(self, cell: Cell) -> list[Edit]:
        if self.donor_values:
            cell = self.donor_values.where_changed(cell)
        (which,), found = cell.variant or (0,), []
        for site in cell.sites:
            for piece in cell.pieces:
                function = self.subspaces.at(site, cell, piece)[which].within(cell, site).put if self.subspaces else put
                if self.means:
                    op = Op(function, Repeated(self.means.at(site, cell, piece)))
                else:
                    assert self.donor_values is not None
                    op = Op(function, self.donor_values.operand(site, cell, piece))
                found.append(cell.edit(site, op, piece))
        return found


class BuildsOnReplace(PreparedIntervention):
    """For an edit that takes a `source` and `donors`, and makes its own edits out of a `Replace`'s."""

    source: VectorsLike
    donors: object
    replace: Replace

    def prepare_replace(self, scope: Scope, grid: Grid) -> About:
        self.replace = Replace(self.source, self.donors)
        self.source = self.donors = None
        return self.replace.prepare(scope, grid)

    def load(self, runner: "Runner", placed: Placed) -> None:
        self.replace.load(runner, placed)

    def sources(self, trial: Trial) -> Sequence[np.ndarray]:
        return self.replace.sources(trial)
