"""Probes of single attention heads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.probing.cells import CellJob, Site
from streambank.analysis.probing.matrices import row_blocks
from streambank.analysis.sites import Features, load
from streambank.errors import StreambankError, listing


def head_labels(data: xr.Dataset) -> list[int]:
    """The heads whose features lie end to end along `hidden`. None, for a site without a `head` dimension."""
    features = Features.of(data)
    return list(features.labels.get("head", range(features.sizes["head"]))) if "head" in features.sizes else []


def _columns(width: int, heads: int, at: int) -> slice:
    return slice(at * width // heads, (at + 1) * width // heads)


def one_head(data: xr.Dataset, head: Any) -> xr.Dataset:
    features, heads = Features.of(data), head_labels(data)
    if not heads and features.labels.get("head") == head:
        return data
    if isinstance(head, bool) or head not in heads:
        remedy = f"Use one of: {listing(heads, 100)}" if heads else "Give site='heads', with all of its heads"
        raise StreambankError(f"These data have no head {head!r}. {remedy}.")
    own = data.isel(hidden=_columns(data.sizes["hidden"], len(heads), heads.index(head)))
    sizes = {dim: size for dim, size in features.sizes.items() if dim != "head"}
    return Features(features.site, sizes, {"head": int(head)}).marked(own)


@dataclass(frozen=True)
class EachHead:
    """A cell's job, once for each head's features. Every result gains a first dimension."""

    cell: CellJob
    heads: int

    def __call__(self) -> dict[str, np.ndarray]:
        site, against = _read_once(self.cell.site), self.cell.against and _read_once(self.cell.against)
        found = [
            replace(self.cell, site=self._head(site, at), against=against and self._head(against, at))()
            for at in range(self.heads)
        ]
        return {name: np.stack([each[name] for each in found]) for name in found[0]}

    def _head(self, site: Site, at: int) -> Site:
        return replace(site, values=site.values[:, _columns(site.values.shape[1], self.heads, at)])


def _read_once(site: Site) -> Site:
    """A stored chunk holds all heads, so they are read together if they fit in memory."""
    return replace(site, values=load(site.values)) if len(row_blocks(*site.values.shape)) == 1 else site
