"""Mean activations and difference-of-means steering vectors, and the record of what built them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
import xxhash

from streambank.analysis.massive import massive_trials
from streambank.analysis.sites import BATCH_NOISE, load, model_id, require_finite

ROUNDING = 1e-6  # a difference this small, beside the norm, has no direction
_SOURCE = "source_"  # begins the name of each attribute that records a model and some prompts

_OF_ONE_VECTOR = {"layer", "position", "hidden", "head", "head_dim", "neuron", "n", "model_id"}  # others mean a stack


@dataclass(frozen=True)
class LayerMeans:
    """At one layer: each group's mean (position, hidden), and over all groups, the mean norm (position)."""

    parts: list[Any]  # each (trial, position, hidden), perhaps lazy
    members: np.ndarray  # (group, trial of the parts end to end): whether a trial is in a group
    layer: Any
    keep_massive: bool

    def __call__(self) -> dict[str, np.ndarray]:
        edges = np.cumsum([len(part) for part in self.parts])[:-1]
        members = np.split(self.members, edges, 1)
        read = [_sums_and_norms(part, own) for part, own in zip(self.parts, members)]
        sums, norms = np.sum([each[0] for each in read], 0), np.concatenate([each[1] for each in read])
        require_finite(norms, f"layer {self.layer}")
        massive = np.zeros(norms.shape, bool) if self.keep_massive else massive_trials(norms)
        # The few massive trials are read again and taken out, so that the others are read only once.
        for part, own, marked in zip(self.parts, members, np.split(massive, edges)):
            if len(rows := np.flatnonzero(marked.any(1))):
                sums -= _sums_and_norms(part[rows] * marked[rows, :, None], own[:, rows])[0]
        counts = self.members @ (~massive).astype(float)
        means = sums / np.where(counts, counts, np.nan)[..., None]
        return {"mean": means, "norm": norms.mean(0, where=~massive), "massive": massive}


def _sums_and_norms(values: Any, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's sum (group, position, hidden) and each trial's norm (trial, position), in one pass."""
    values = values.astype(np.float64)
    sums, norms = np.tensordot(members.astype(float), values, 1), (values * values).sum(-1) ** 0.5
    if hasattr(values, "dask"):
        import dask

        sums, norms = dask.compute(sums, norms, scheduler="synchronous")
    return load(sums), load(norms)


def differences(means: xr.Dataset, scale: float | None, constant: np.ndarray) -> xr.DataArray:
    """Along `vector`: each even group's mean less the next group's, at the length of the first of those.

    With `scale`, that length is this share of the trials' mean norm.
    """
    high, low = (means["mean"].isel(group=slice(first, None, 2)).drop_vars("group") for first in (0, 1))
    vectors = (high - low).rename(group="vector")
    length = (vectors**2).sum("hidden") ** 0.5
    least = xr.DataArray(np.where(constant, BATCH_NOISE, 0 if scale is None else ROUNDING), dims="position")
    is_real = length > means.norm * least
    wanted = (length.isel(vector=0) if scale is None else scale * means.norm).where(is_real.isel(vector=0), 0)
    return (vectors * (wanted / length.where(is_real))).fillna(0)


def with_provenance(values: xr.DataArray, name: str, *parts: xr.Dataset) -> xr.DataArray:
    """Name these vectors, and record the trials that built them."""
    prompts = None
    if all("prompt_id" in part for part in parts):
        prompts = " ".join(sorted({str(each) for part in parts for each in part.prompt_id.values}))
    attrs = {key: parts[0].attrs[key] for key in ("model", "revision", "n_layers") if key in parts[0].attrs}
    values = values.astype(np.float32).rename(name).drop_attrs(deep=False).assign_attrs(attrs)
    return with_source(values.assign_coords(n=sum(part.sizes["trial"] for part in parts)), model_id(*parts), prompts)


def with_source(values: xr.DataArray, model: str | None, prompts: str | None) -> xr.DataArray:
    """Record a model and prompts twice: as coordinates, and as an attribute whose name is their own.

    Stacking keeps the coordinates, and only the first part's attributes. Arithmetic drops coordinates that differ, and
    joins the attributes.
    """
    known = {"model_id": model, "built_from": prompts}
    record = f"{model or ''}:{prompts or ''}"
    values = values.assign_coords({name: np.array(text, object) for name, text in known.items() if text})
    return values.assign_attrs({_SOURCE + xxhash.xxh3_64_hexdigest(record.encode()): record})


def _recorded(vectors: xr.DataArray, name: str) -> list[str]:
    """Each known `model_id`, or each `built_from`. A source that did not know its own gives an empty text."""
    records = [str(value).rpartition(":") for key, value in vectors.attrs.items() if str(key).startswith(_SOURCE)]
    joined = [model if name == "model_id" else prompts for model, _, prompts in records]
    if name not in vectors.coords:
        return joined
    # A lone attribute beside the coordinate either repeats it, or is that of the first part of a stack.
    return [*map(str, np.ravel(vectors[name].values)), *(joined if len(joined) > 1 else [])]


def source_models(vectors: xr.DataArray) -> set[str]:
    """The ids of the models that are known to have built these vectors."""
    return set(filter(None, _recorded(vectors, "model_id")))


def overlap(vectors: Any, prompt_ids: Iterable[str]) -> np.ndarray | None:
    """Whether each prompt helped to build these vectors. None if none is known to have, and the record has gaps."""
    if not isinstance(vectors, xr.DataArray):
        return None
    texts = _recorded(vectors, "built_from")
    # Arithmetic leaves two records or more. Stacking its results keeps those of the first alone.
    stacked = {*vectors.dims, *vectors.coords} - _OF_ONE_VECTOR
    joined_whole = len(texts) > 1 and (not stacked or "control" in stacked)
    complete = all(texts) and ("built_from" in vectors.coords or joined_whole)
    used = {prompt for text in texts for prompt in text.split()}
    marks = np.array([str(prompt) in used for prompt in prompt_ids], bool)
    return marks if complete or marks.any() else None
