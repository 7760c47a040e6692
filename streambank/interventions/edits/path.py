"""Path patching: a swap whose effect may not pass through any later head."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streambank.errors import StreambankError
from streambank.interventions.edits.base import About, Intervention, put
from streambank.interventions.edits.replace import BuildsOnReplace, DonorKeys, Replace
from streambank.interventions.grid import Asked, Grid
from streambank.interventions.registry import Study
from streambank.interventions.scope import Scope
from streambank.interventions.units import UnitLike, read_group, require_units
from streambank.interventions.vectors import VectorsLike
from streambank.workers.engine.runs import Borrowed, Edit, Op, Run
from streambank.workers.jobs.cells import Cell
from streambank.workers.model.sites import Part, Site, columns_of

_RECEIVING = ("queries", "keys", "values")


@dataclass(eq=False)
class PathPatch(BuildsOnReplace, Intervention):
    """Replace each head's output as `sb.Replace(source, donors)` would, while all later heads keep their clean outputs.

    The change then reaches the logits directly, or through MLPs unless `through_mlps=False`. With `to`, such as
    {"queries": [(9, 6)]}, it reaches only those heads' queries, keys or values, and the model runs on from there.
    """

    source: VectorsLike
    donors: object = None
    to: Mapping[str, Iterable[UnitLike]] | None = None
    through_mlps: bool = True

    per_trial = ("replace",)
    borrows_clean = True
    is_estimable = False

    @classmethod
    def from_study(  # type: ignore[override]
        cls,
        study: Study,
        means: str | None = None,
        value: float | None = None,
        donors: DonorKeys | None = None,
        to: dict[str, list[str]] | None = None,
        through_mlps: bool = True,
    ) -> Self:
        study.site = study.site or "heads"
        given = Replace.from_study(study, means, value, donors)
        return cls(given.source, given.donors, to, through_mlps)

    def grid(self, scope: Scope, asked: Asked) -> Grid:
        if asked.is_fixed:
            raise StreambankError("A PathPatch can't be fixed in place. Sweep it.")
        return super().grid(scope, asked if asked.site or asked.neurons is not None else asked._replace(site="heads"))

    def prepare(self, scope: Scope, grid: Grid) -> About:
        if self.to is not None and (not isinstance(self.to, Mapping) or not self.to or set(self.to) - set(_RECEIVING)):
            raise StreambankError("`to` maps 'queries', 'keys' or 'values' to heads. Leave it out for the logits.")
        self.receivers: dict[Site, np.ndarray] = {}
        for name, group in (self.to or {}).items():
            self.receivers |= _columns(Part.named(name), group, scope)
        parts = [Part.HEADS] if self.through_mlps else [Part.HEADS, Part.MLP]
        every = [Site(layer, part) for layer in range(scope.spec.n_layers) for part in parts]
        self.frozen = [site for site in every if not self.receivers or site < max(self.receivers)]
        about = self.prepare_replace(scope, grid)
        self.to = None
        named = [[site.layer, site.part.label, columns.tolist()] for site, columns in self.receivers.items()]
        settings = {**about.settings, "to": named, "through_mlps": self.through_mlps}
        return replace(about, settings=settings, ends_at_prompt=not self.receivers)

    def lent_sites(self) -> Sequence[Site]:
        return self.frozen

    def helper_sites(self) -> Sequence[Site]:
        return list(self.receivers)

    def helper_edits(self, cell: Cell) -> list[Edit]:
        return self._along_path(cell) if max(self.receivers) > min(cell.sites) else []

    def edits(self, cell: Cell) -> list[Edit]:
        if not self.receivers:
            return self._along_path(cell)
        if cell.helper is None:
            return []
        reached, op = cell.tokens[cell.tokens >= cell.helper.start], _taken_from(cell.helper)
        later = [site for site in sorted(self.receivers) if site > min(cell.sites)]
        return [Edit(site, reached, op, columns=self.receivers[site]) for site in later]

    def _along_path(self, cell: Cell) -> list[Edit]:
        if not (swaps := self.replace.edits(cell)):
            return []
        assert cell.clean is not None
        tokens, op = np.arange(min(swap.tokens[0] for swap in swaps), len(cell.trial.tokens)), _taken_from(cell.clean)
        return [*(Edit(site, tokens, op) for site in self.frozen if site > min(cell.sites)), *swaps]


def _taken_from(run: Run) -> Op:
    return Op(put, lambda reached: Borrowed(run, reached.tokens))


def _columns(part: Part, group: Iterable[UnitLike], scope: Scope) -> dict[Site, np.ndarray]:
    """Receivers are named as query heads, and several of those may share one head's keys and values."""
    members = read_group(group, "head", scope.spec)
    if not members or any(layer is None for layer, _ in members):
        raise StreambankError("`to` names each head with its layer, as in {'queries': [(9, 6), (10, 0)]}.")
    found = {}
    for layer in {layer for layer, _ in members if layer is not None}:
        heads = np.array([head for own, head in members if own == layer])
        count, shape = scope.spec.shape(Part.HEADS, [layer])["head"], scope.spec.shape(part, [layer])
        require_units(heads, "head", count)
        sharing = count // shape["head"]
        shared = np.unique(heads // sharing)
        if len(shared) * sharing != len(heads):
            raise StreambankError(
                f"In layer {layer}, heads {columns_of(shared, sharing).tolist()} share their {part.label} in groups of "
                f"{sharing}, so a patch reaches all of a group. Name them all."
            )
        found[Site(layer, part)] = columns_of(shared, shape["head_dim"])
    return found
