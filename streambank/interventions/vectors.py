"""The vectors that edits and readouts are given: checked against the model, and looked up by site."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import xarray as xr

from streambank.analysis.probing.fitted import Probe
from streambank.analysis.vectors import overlap, source_models
from streambank.errors import StreambankError, listing
from streambank.interventions.grid import Grid
from streambank.store.fingerprints import fingerprint
from streambank.store.plan import digest
from streambank.workers.engine.runs import Reached
from streambank.workers.jobs.cells import Cell, Piece
from streambank.workers.model.sites import Site

if TYPE_CHECKING:
    import torch
    from torch import Tensor

T = TypeVar("T")
VectorsLike = Any  # a DataArray, a probe, one vector as an array or tensor, or a number
LEAST_SHARE = 1e-5  # of the largest singular value: below it, unit vectors differ only by float32's rounding


class Vectors:
    """Vectors of a site's shape, by any of `vector`, `layer` and `position`."""

    def __init__(self, values: VectorsLike, shape: Mapping[str, int]) -> None:
        if isinstance(values, Probe):
            values = values.direction.rename(label="vector") if "label" in values.direction.dims else values.direction
        self.dims, width = list(shape), math.prod(shape.values())
        values = values.resid if isinstance(values, xr.Dataset) and "resid" in values else values
        if not isinstance(values, xr.DataArray):
            values = np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, np.float32)
            if values.ndim > 1 and values.shape != tuple(shape.values()):
                raise StreambankError(
                    f"The vectors have shape {values.shape}, with unnamed axes. Give one vector of {width}, or a "
                    f"DataArray with {listing(shape)} and any of the dimensions vector, layer and position."
                )
            values = values if values.ndim else np.full(width, values)
            fits = values.size == width
            values = xr.DataArray(values.reshape(*shape.values()), dims=self.dims) if fits else xr.DataArray(values)
        own = {dim: size for dim, size in values.sizes.items() if dim not in ("vector", "layer", "position")}
        if own != shape:
            hint = " To give each trial its own, use sb.Replace(source, donors=...)." * ("trial" in values.dims)
            hint += " Vectors of heads or neurons need that `site`." * bool({"head", "neuron"} & {*own} - {*shape})
            needed = ", ".join(f"{dim}={size}" for dim, size in shape.items())
            raise StreambankError(
                f"The vectors have shape {dict(values.sizes)}; this model needs {needed}, with at most vector, "
                f"layer and position besides.{hint}"
            )
        self.array: xr.DataArray = in_order(values, self.dims).compute()

    @property
    def model_ids(self) -> set[str]:
        revision = self.array.attrs.get("revision")
        return source_models(self.array) or ({digest(revision)} if revision else set())

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.array.values, *(self.array[dim].values for dim in self.array.dims)])

    def overlap(self, trials: xr.Dataset) -> np.ndarray | None:
        return overlap(self.array, trials.prompt_id.values)

    @property
    def has_controls(self) -> bool:
        return "control" in self.array.coords and self.array.control.dims == ("vector",)

    def axis(self) -> tuple[dict[str, np.ndarray], dict[str, tuple[str, np.ndarray]]]:
        """The `vector` dimension as an axis of cells, if there is one; and the coordinate that marks its controls."""
        if "vector" not in self.array.dims:
            return {}, {}
        labels = self.array.vector.values
        if len(set(labels.tolist())) < len(labels) or not len(labels):
            raise StreambankError("The labels of the `vector` dimension repeat, or there are none. Name each once.")
        controls = {"control": ("vector", self.array.control.values)} if self.has_controls else {}
        return {"vector": labels.astype(object) if labels.dtype.kind == "U" else labels}, controls

    def at(self, site: Site, names: Sequence[str | int] = ()) -> np.ndarray:
        """(vector, width) for a site, and for the first of `names` that is among the positions."""
        at = {}
        for dim, wanted in (("layer", [site.label]), ("position", names)):
            if dim in self.array.dims:
                labels = self.array[dim].values.tolist()
                found = next((label for label in wanted if label in labels), None)
                if found is None or labels.count(found) > 1:
                    raise StreambankError(
                        f"The vectors have no single {dim} {wanted[0]!r}; they have {listing(labels, 70)}. "
                        f"Use those, or select one with .sel({dim}=...) to apply it at each."
                    )
                at[dim] = labels.index(found)
        chosen = self.array.variable.isel(at).transpose(..., *self.dims)
        values = chosen.values.reshape(chosen.sizes.get("vector", 1), -1).astype(np.float32)
        if not np.isfinite(values).all():
            raise StreambankError(
                f"The vector for layer {site.label} and {listing(names[:1])} holds NaN or inf. Build it again."
            )
        return values

    def table(self, grid: Grid, make: Callable[[np.ndarray], T]) -> "BySite[T]":
        """`make(vectors)` for each site and expression of a grid."""
        sites = grid.layers.sites
        if "position" not in self.array.dims:
            return BySite({(site, None, None): make(self.at(site)) for site in sites})
        named = [(cell.label, each) for cell in grid.positions.cells for each in cell.expressions]
        return BySite(
            {(site, label, each): make(self.at(site, [each, label])) for site in sites for label, each in named}
        )

    def subspaces(self, grid: Grid) -> "BySite[list[Subspace]]":
        """What the vectors span at each site. With shuffled controls, each vector is a cell of its own instead."""
        if self.has_controls:
            return self.table(grid, lambda vectors: [Subspace.spanning(each[None]) for each in vectors])
        return self.table(grid, lambda vectors: [Subspace.spanning(vectors)])


def in_order(values: xr.DataArray, dims: Iterable[str]) -> xr.DataArray:
    """With its heads or neurons in the model's order, however they were selected."""
    for dim in dims:
        if dim in values.indexes and not values.indexes[dim].is_monotonic_increasing:
            values = values.sortby(dim)
    return values


@dataclass(frozen=True)
class BySite(Generic[T]):
    values: dict[tuple[Site, str | int | None, str | None], T]

    def at(self, site: Site, cell: Cell, piece: Piece) -> T:
        everywhere = site, None, None
        return self.values[everywhere if everywhere in self.values else (site, cell.position.label, piece.expression)]


@dataclass(frozen=True, eq=False)
class Repeated:
    """An op's operand: one of some vectors, times a number, for every token."""

    vectors: np.ndarray
    row: int = 0
    times: float = 1.0

    def __call__(self, reached: Reached) -> np.ndarray:
        return (self.vectors[self.row, None] * self.times).repeat(len(reached.tokens), 0)

    def __eq__(self, other: object) -> bool:
        """Trials under equal ops can share a prefix."""
        if not isinstance(other, Repeated):
            return False
        return self.vectors is other.vectors and (self.row, self.times) == (other.row, other.times)


@dataclass(frozen=True, eq=False)
class Subspace:
    """Its methods are ops' functions."""

    vectors: np.ndarray  # what it was made from; their orthonormal basis may round otherwise on another machine
    basis: np.ndarray = field(compare=False)  # (direction, hidden)
    _on_device: dict["torch.device", "Tensor"] = field(default_factory=dict, compare=False)
    _parts: dict[bytes, "Subspace"] = field(default_factory=dict, compare=False)

    @classmethod
    def spanning(cls, vectors: np.ndarray) -> "Subspace":
        lengths = np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
        _, sizes, directions = np.linalg.svd(vectors / np.where(lengths, lengths, 1), full_matrices=False)
        return cls(vectors, directions[sizes > LEAST_SHARE * sizes[0]].astype(np.float32))

    def within(self, cell: Cell, site: Site) -> "Subspace":
        """What the vectors span in a cell's own heads or neurons."""
        if cell.columns is None:
            return self
        if (key := cell.columns[site].tobytes()) not in self._parts:
            self._parts[key] = Subspace.spanning(self.vectors[:, cell.columns[site]])
        return self._parts[key]

    def component(self, values: "Tensor") -> "Tensor":
        from streambank.workers.model.devices import upload

        if values.device not in self._on_device:
            self._on_device[values.device] = upload(self.basis, values.device)
        basis = self._on_device[values.device]
        return values @ basis.T @ basis

    def remove(self, values: "Tensor") -> "Tensor":
        return values - self.component(values)

    def put(self, values: "Tensor", others: "Tensor") -> "Tensor":
        return values + self.component(others - values)
