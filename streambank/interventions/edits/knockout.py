"""Removing attention edges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streambank.errors import StreambankError
from streambank.interventions.edits.base import About, Intervention
from streambank.interventions.grid import Asked, Grid, Layers, Positions, as_list
from streambank.interventions.scope import Scope
from streambank.workers.engine.runs import NO_TOKENS, Cut, Edit
from streambank.workers.jobs.cells import Cell, Position, Ranges
from streambank.workers.model.sites import Part, Site


@dataclass(eq=False)
class Knockout(Intervention):
    """Stop `query` attending to `key`, in all heads of `window` blocks from `layer - window // 2`.

    Each is a position or a list of them; `query="later"` is every token after the key. `window="all"` is one cell
    that covers every block. `spare=(query, key)` keeps those edges. `heads` holds it to some heads.
    """

    query: str | Sequence[str]
    key: str | Sequence[str]
    window: int | str = 1
    spare: tuple[str, str] | None = None
    heads: list[int] | list[str] | list[tuple[int, int]] | None = None

    per_trial = ("ranges",)

    def grid(self, scope: Scope, asked: Asked) -> Grid:
        if asked.positions is not None:
            raise StreambankError("Knockout takes its tokens from `query` and `key`. Leave `positions` out.")
        if asked.site not in (None, "heads", "pattern") or (self.heads is not None and asked.heads is not None):
            raise StreambankError("Knockout edits attention. Name its `heads` once, or give site='heads' for each.")
        if self.heads is not None:
            asked = asked._replace(heads=self.heads, together=not isinstance(self.heads, Mapping))
        elif asked.site != "heads" and asked.heads is None:
            asked = asked._replace(together=True)
        if self.window == "all" and asked.layers is not None:
            raise StreambankError("window='all' covers every block. Leave `layers` out.")
        asked = asked._replace(site="pattern")
        asked = asked.in_one_cell(scope.spec) if asked.is_fixed else asked
        layout = scope.layout.spans_first()
        later = np.max([stop for _, stop in _locate(scope, self.key)], 0), layout.lengths
        queries = {
            each: later if each == "later" and each not in layout.spans else layout.locate(each)
            for each in as_list(self.query)
        }
        grid = Grid.parse(asked, Positions([Position("query", list(queries))], queries, is_dimension=False), scope.spec)
        return replace(grid, layers=self._windows(grid.layers, scope.spec.n_layers))

    def _windows(self, layers: Layers, depth: int) -> Layers:
        if not layers.is_dimension and self.window != 1:
            raise StreambankError("These heads name their own layers. Leave `window` out.")
        if self.window == "all":
            return Layers(np.array(["all"], object), [[Site(i, Part.ATTENTION) for i in range(depth)]])
        if not isinstance(self.window, int) or self.window < 1:
            raise StreambankError(f"window is {self.window!r}. Give a number of blocks from 1 up, or 'all'.")
        offsets = np.arange(self.window) - self.window // 2
        windows = [np.add.outer([site.layer for site in group], offsets).clip(0, depth - 1) for group in layers.groups]
        return replace(layers, groups=[[Site(i, Part.ATTENTION) for i in np.unique(each).tolist()] for each in windows])

    def prepare(self, scope: Scope, grid: Grid) -> About:
        if self.spare is not None and (isinstance(self.spare, str) or len(self.spare) != 2):
            raise StreambankError("`spare` is a pair: (query, key).")
        self.ranges = tuple(_locate(scope, each) for each in (self.key, *(self.spare or ((), ()))))
        present = np.all([stop > start for part in self.ranges for start, stop in part], 0)[:, None]
        last_query = np.max([stop for _, stop in grid.positions.ranges.values()], 0)
        reaches = last_query > np.min([start for start, _ in self.ranges[0]], 0)
        if not (present & grid.positions.present() & (reaches[:, None] | grid.during_generation)).any():
            raise StreambankError(
                f"No trial has an edge from {self.query!r} to {self.key!r}: a query attends only to keys "
                "at or before it. Swap them?"
            )
        return About(
            {"query": self.query, "key": self.key, "window": self.window, "spare": self.spare}, present=present
        )

    def edits(self, cell: Cell) -> list[Edit]:
        row = cell.trial.number
        spans = ([np.arange(start[row], stop[row]) for start, stop in part] for part in self.ranges)
        cut = Cut(*(np.concatenate([NO_TOKENS, *each]) for each in spans))
        return [cell.edit(site, cut) for site in cell.sites]


def _locate(scope: Scope, expressions: str | Sequence[str]) -> tuple[Ranges, ...]:
    return tuple(scope.layout.spans_first().locate(each) for each in as_list(expressions))
