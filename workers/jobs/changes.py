"""What a sweep's cells would change at their sites, and that times a gradient: their first-order effects."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.editing import Editing
from streambank.workers.engine.gradients import GradientPass
from streambank.workers.engine.runs import NO_TOKENS, Edit, within
from streambank.workers.jobs.cells import Cell, Placed
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Part, Site

CHANGED_VALUES = 1 << 22  # worked out at once: 16 MiB for each readout
LEAST_REST = 1e-6  # of a query's attention that a knockout is taken to leave it: float32 can't tell less from none


class Item(NamedTuple):
    """A cell's edits in one run. With no `unit`, they are those of all its heads or neurons at once."""

    run: int  # in the pass
    column: int
    unit: int | None
    edits: Sequence[Edit]


class Changes:
    """Those of the cells at one layer and variant."""

    def __init__(
        self,
        swept: Placed,
        firsts: Sequence[tuple[int, int, Cell]],
        at: tuple[int, ...],
        base: GradientPass,
        values: Mapping[Site, Tensor],
    ) -> None:
        """`firsts` has the first cell of each run and position. `values` are the unedited ones."""
        row, self.units, self.base, self.values = at[0], swept.units, base, values
        self.sites, self.items = swept.layers[row], []
        is_at_once = swept.units is None or swept.intervention.is_elementwise
        for run, column, first in firsts:
            whole = _whole(swept, first, at)
            for unit in [None] if is_at_once else range(swept.shape[2]):
                cell = whole if unit is None else swept.moved(first, row, unit, whole.variant)
                if edits := swept.intervention.edits(cell):
                    self.items.append(Item(run, column, unit, edits))

    def shifts(self, share: float) -> dict[Site, Tensor]:
        """What takes the pass this share of the way to all of these cells at once."""
        found = {}
        for site in self.sites:
            found[site] = torch.zeros_like(self.values[site], dtype=torch.float32)
            for _, _, rows, change in self._changes(site):
                is_cut = site.part == Part.ATTENTION
                change = -change * np.log(1 - share) if is_cut else change * share
                row, column = change.nonzero(as_tuple=True)  # cells may overlap, and then one of them decides
                found[site][rows[row], column] = change[row, column]
        return found

    def effects(self, gradients: Mapping[Site, Tensor], is_integrated: bool) -> Iterator[tuple[list[Item], np.ndarray]]:
        """Items, and their effects as (item, unit, readout). `gradients` are (readout, row, width)."""
        for site in self.sites:
            for items, owners, rows, change in self._changes(site):
                products = gradients[site][:, rows].float() * change
                if site.part == Part.ATTENTION:
                    products = self._by_head(site, products, rows, change, is_integrated)
                sums = products.new_zeros((len(products), len(items), products.shape[2]))
                sums.index_add_(1, owners, products)
                yield items, self._by_unit(site, sums.permute(1, 2, 0).cpu().numpy(), items[0].unit is None)

    def _by_head(self, site: Site, products: Tensor, rows: Tensor, change: Tensor, is_integrated: bool) -> Tensor:
        """A cut's effect on each head's output is known exactly: what the query has left is scaled up to sum to one."""
        found = products.unflatten(2, (-1, self.base.keys)).sum(3)
        if is_integrated:
            return found
        weights = self.values[Site(site.layer, Part.PATTERN)][rows].float()
        return found / (1 + (weights * change).unflatten(1, (-1, self.base.keys)).sum(2)).clamp(min=LEAST_REST)

    def _by_unit(self, site: Site, sums: np.ndarray, is_at_once: bool) -> np.ndarray:
        if self.units is None or not is_at_once:
            return sums.sum(1, keepdims=True)
        if self.units.singles is not None:
            return sums.reshape(len(sums), -1, self.units.width, sums.shape[2]).sum(2)[:, self.units.singles]
        groups = (self.units.columns(unit, [site]).get(site, NO_TOKENS) for unit in range(len(self.units)))
        return np.stack([sums[:, columns].sum(1) for columns in groups], 1)

    def _changes(self, site: Site) -> Iterator[tuple[list[Item], Tensor, Tensor, Tensor]]:
        """Some items; and for each row that they edit, its item, its row of the pass, and its change."""
        values, first_rows = self.values[site], self.base.first_rows
        here = [item._replace(edits=[edit for edit in item.edits if edit.site == site]) for item in self.items]
        here = [item for item in here if item.edits]
        spans = [self._span(item) for item in here]
        for part in within([len(span) for span in spans], CHANGED_VALUES / values.shape[1]):
            items, counts = here[part], [len(span) for span in spans[part]]
            rows = np.concatenate([first_rows[item.run] + span for item, span in zip(items, spans[part])])
            owners, on_device = (upload(each, values.device) for each in (np.repeat(range(len(items)), counts), rows))
            if site.part == Part.ATTENTION:
                change = -upload(
                    self._edges(items, spans[part], values.shape[1] // self.base.keys), values.device
                ).float()
            else:
                editing, before = Editing(self.base.engine.borrow), values[on_device].float()
                for item, span, start in zip(items, spans[part], np.cumsum(counts) - counts):
                    editing.add(self.base.runs[item.run], item.edits, span[0], span[-1] + 1, start - span[0])
                editing.apply(site, after := before.clone())
                change = after - before
            yield items, owners, on_device, change

    def _span(self, item: Item) -> np.ndarray:
        """From the first token that an item edits to its last."""
        length = len(self.base.runs[item.run].tokens)
        stops = [edit.tokens[-1] + 1 if edit.onward is None else length for edit in item.edits]
        start = min(edit.tokens[0] for edit in item.edits)
        assert start >= self.base.starts[item.run]
        return np.arange(start, max(stops))

    def _edges(self, items: Sequence[Item], spans: Sequence[np.ndarray], heads: int) -> np.ndarray:
        keys = np.arange(self.base.keys)
        cut = [
            np.any([edit.blocks_by_head(span, keys, heads) for edit in item.edits], 0).swapaxes(0, 1)
            for item, span in zip(items, spans)
        ]
        in_each_head = [np.broadcast_to(each, (len(each), heads, len(keys))) for each in cut]
        return np.concatenate(in_each_head).reshape(-1, heads * len(keys))


def edited_from(swept: Placed, firsts: Mapping[int, Cell]) -> tuple[dict[int, Cell], int]:
    """Those of a trial's positions that may have an edit, each as its first cell; and the first token that has one."""
    live: dict[int, Cell] = {}
    start = min(len(first.trial.tokens) for first in firsts.values()) - 1
    for column, first in firsts.items():
        cells = (_whole(swept, first, at) for at in np.ndindex(len(swept.layers), *swept.variants))
        edited = (int(edit.tokens[0]) for cell in cells for edit in swept.intervention.edits(cell))
        earliest = min(edited, default=None) if start else 0  # from token 0, looking further would gain nothing
        if earliest is not None:
            live[column], start = first, min(start, earliest)
    return live, start


def _whole(swept: Placed, first: Cell, at: tuple[int, ...]) -> Cell:
    """The cell of all heads or neurons at once, at this layer and variant."""
    return first._replace(sites=swept.layers[at[0]], variant=at[1:], columns=None)
