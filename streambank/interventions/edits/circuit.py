"""A circuit's faithfulness: every head outside it is replaced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streambank.errors import StreambankError
from streambank.interventions.edits.base import About, Intervention
from streambank.interventions.edits.replace import BuildsOnReplace, DonorKeys, Replace
from streambank.interventions.grid import Asked, Grid
from streambank.interventions.registry import Study
from streambank.interventions.scope import Scope
from streambank.interventions.units import UnitLike, read_group, require_units
from streambank.interventions.vectors import VectorsLike
from streambank.workers.engine.runs import Edit
from streambank.workers.jobs.cells import Cell
from streambank.workers.model.sites import columns_of


@dataclass(eq=False)
class Circuit(BuildsOnReplace, Intervention):
    """Replace the output of every head but those in `keep`, as `sb.Replace(source, donors)` would.

    `keep` lists (layer, head) pairs, or maps positions to such lists. The corrupt pass keeps no head, so a metric's
    `_recovery` is the circuit's faithfulness.
    """

    keep: Iterable[UnitLike] | Mapping[str, Iterable[UnitLike]]
    source: VectorsLike
    donors: object = None

    per_trial = ("replace", "ranges")
    corrupts, builds_on_corruption = True, False

    @classmethod
    def from_study(  # type: ignore[override]
        cls,
        study: Study,
        keep: list[str] | dict[str, list[str]],
        means: str | None = None,
        value: float | None = None,
        donors: DonorKeys | None = None,
    ) -> Self:
        study.site = study.site or "heads"
        given = Replace.from_study(study, means, value, donors)
        return cls(keep, given.source, given.donors)

    def grid(self, scope: Scope, asked: Asked) -> Grid:
        if asked.site not in (None, "heads") or asked.heads is not None or asked.is_fixed:
            raise StreambankError(
                "A Circuit is swept alone, and its heads are in `keep`. Leave `site` and `heads` out."
            )
        whole = asked._replace(site="heads", together=True)
        grid = super().grid(scope, whole.in_one_cell(scope.spec))
        return replace(grid, layers=grid.layers.without_dimension(), positions=grid.positions.without_dimension())

    def prepare(self, scope: Scope, grid: Grid) -> About:
        keep = self.keep if isinstance(self.keep, Mapping) else {"tokens": self.keep}
        self.kept = {}  # by position: (layer, head)
        for position, group in keep.items():
            members = read_group(group, "head", scope.spec)
            if any(layer is None for layer, _ in members):
                raise StreambankError("`keep` names each head with its layer, as in [(9, 6), (10, 0)].")
            require_units([head for _, head in members], "head", grid.shape["head"])
            self.kept[position] = np.zeros((scope.spec.n_layers, grid.shape["head"]), bool)
            for member in members:
                self.kept[position][member] = True
        self.ranges = {position: scope.layout.locate(position) for position in keep}
        self.heads, self.width = grid.shape["head"], grid.shape["head_dim"]
        about = self.prepare_replace(scope, grid)
        self.keep = ()
        has_all = np.all([np.ones(scope.trials.sizes["trial"], bool), *(b > a for a, b in self.ranges.values())], 0)
        named = {position: np.argwhere(kept).tolist() for position, kept in self.kept.items()}
        return replace(about, settings={**about.settings, "keep": named}, present=about.present & has_all[:, None])

    def corruption(self, cell: Cell) -> Sequence[Edit]:
        return self.replace.edits(cell)

    def edits(self, cell: Cell) -> list[Edit]:
        found = []
        for site in cell.sites:
            kept = np.zeros((len(cell.trial.tokens), self.heads), bool)
            for position, (start, stop) in self.ranges.items():
                kept[start[cell.trial.number] : stop[cell.trial.number]] |= self.kept[position][site.layer]
            for heads in np.unique(kept[cell.tokens], axis=0):
                if not heads.all():
                    columns = {site: columns_of(np.flatnonzero(~heads), self.width)} if heads.any() else None
                    alike = cell.among((kept == heads).all(1))
                    found += self.replace.edits(alike._replace(sites=[site], columns=columns))
        return found
