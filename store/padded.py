"""Per-trial views of the packed tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, listing
from streambank.layers import layer_label
from streambank.store.datasets import lazy, require_tokens, source_of, stored_arrays
from streambank.store.plan import digest
from streambank.store.reader import StoredArray
from streambank.store.store import Store

Layer = int | str


@dataclass(frozen=True)
class PackedTokens:
    """The stored tokens of a selection of trials."""

    arrays: dict[str, StoredArray]
    layers: list[int]
    depth: int
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, dataset: xr.Dataset) -> "PackedTokens":
        """Find the trials in their store, and check that they really are its trials."""
        source = source_of(dataset)
        if source is None or "prompt_id" not in dataset:
            raise StreambankError("This dataset does not come from a store. Use sb.open(path), then .sel(trial=...).")
        store = Store(source)
        require_tokens(store)
        arrays = stored_arrays(store)
        stored = arrays["packed_start"][:]
        starts = np.atleast_1d(dataset.get("packed_start", xr.DataArray(-1)).values)
        rows = np.searchsorted(stored, starts).clip(max=len(stored) - 1)
        names = ["packed_start", "prompt_id", "model_id"]
        if not all(name in dataset and (arrays[name][rows] == dataset[name].values).all() for name in names):
            raise StreambankError(
                f"Some of these trials are not from {source}. Read the tokens of each store before you join them."
            )
        packed = {name: arrays[f"tokens/{name}"] for name in ["resid", "embed"] if f"tokens/{name}" in arrays}
        layers = arrays["tokens/layer"][:].tolist()
        return cls(packed, layers, store.attrs["n_layers"], starts, arrays["n_tokens"][rows])

    @property
    def width(self) -> int:
        return self.arrays["embed"].shape[-1]

    @property
    def content(self) -> str:
        return digest([[array.receipts for array in self.arrays.values()], self.starts.tolist()])

    def of_rows(self, rows: np.ndarray) -> "PackedTokens":
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def label(self, layer: Layer) -> Layer:
        """A stored layer's label, counting negative numbers from the last block."""
        label = layer_label(layer, self.depth)
        if label != "embed" and label not in self.layers:
            raise StreambankError(f"Layer {layer!r} is not stored. The store has: embed, {listing(self.layers, 200)}.")
        return label

    def read(self, layer: Layer, packed: np.ndarray) -> np.ndarray:
        if layer == "embed":
            return self.arrays["embed"][packed]
        return self.arrays["resid"][self.layers.index(int(layer)), packed]


@dataclass(frozen=True)
class _View:
    """(trial, layer, token, hidden) from `first` on, NaN-padded; or the mean over those tokens."""

    source: PackedTokens
    layers: Sequence[Layer]
    first: np.ndarray
    counts: np.ndarray
    mean: bool
    shape: tuple[int, ...]
    ndim = 4
    dtype = np.dtype("float32")

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        trials, layers, tokens = (np.atleast_1d(np.arange(size)[each]) for each, size in zip(key[:3], self.shape))
        counts = self.counts[trials]
        offsets = np.arange(counts.max(initial=0)) if self.mean else tokens
        real = offsets < counts[:, None]
        packed = (self.first[trials, None] + offsets)[real]
        out = np.full((len(trials), len(layers), len(tokens), self.shape[-1]), np.nan, self.dtype)
        for i, layer in enumerate(layers):
            values = self.source.read(self.layers[layer], packed)
            if not self.mean:
                out[:, i][real] = values
            elif len(values):
                some = counts > 0
                sums = np.add.reduceat(values, (np.cumsum(counts) - counts)[some], dtype=np.float64)
                out[some, i] = (sums / counts[some, None])[:, None]
        return out[(*(0 if isinstance(each, int | np.integer) else slice(None) for each in key[:3]), key[3])]


def token_view(
    dataset: xr.Dataset, layers: Sequence[Layer] | None, span: tuple[np.ndarray, np.ndarray] | None = None
) -> xr.DataArray:
    """Every token of each trial or, given a span's (start, stop) in each trial, the mean over it."""
    source = PackedTokens.of(dataset)
    if layers is None:
        layers = np.atleast_1d(dataset.layer.values).tolist() if "layer" in dataset else source.layers
    labels = [source.label(layer) for layer in layers]
    start, stop = span or (0, source.lengths)
    first, counts = source.starts + start, stop - start
    longest = max(int(counts.max(initial=0)), 1)
    shape = (len(first), len(labels), 1 if span else longest, source.width)
    chunks = (max(1, (32 << 20) // (4 * longest * source.width)), 1, *shape[2:])
    content = [source.content, labels, first.tolist(), counts.tolist(), shape]
    data = lazy(_View(source, labels, first, counts, span is not None, shape), chunks, [content, source_of(dataset)])
    trial_dims = dataset.prompt_id.dims
    coords = {
        name: ("trial", np.atleast_1d(coord.values))
        for name, coord in dataset.coords.items()
        if coord.dims == trial_dims and name not in ("layer", "position", "token", "hidden")
    }
    layer_index = np.array(labels, object if "embed" in labels else int)
    coords |= {"layer": ("layer", layer_index), "token": ("token", np.arange(shape[2]))}
    return xr.DataArray(data, coords, ("trial", "layer", "token", "hidden"), "resid", dataset.attrs)


def tokens(dataset: xr.Dataset, layers: Sequence[Layer] | None = None) -> xr.DataArray:
    """The stored tokens of these trials: lazy (trial, layer, token, hidden), NaN-padded to the longest.

    `layers` defaults to the dataset's, and may include "embed".
    """
    return token_view(dataset, layers)
