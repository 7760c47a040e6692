"""Mean activations and difference-of-means steering vectors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.sites import load, model_id, require_finite

ROUNDING = 1e-6  # a difference this small, beside the norm, has no direction
BATCH_NOISE = 0.05  # the most that rounding moves an activation, in any dtype


@dataclass(frozen=True)
class LayerMeans:
    """For each group of trials at one layer: the mean (position, hidden) and the mean norm (position)."""

    groups: list[Any]  # each (trial, position, hidden), perhaps lazy
    layer: Any

    def __call__(self) -> dict[str, np.ndarray]:
        means = []
        for group in self.groups:
            values = group.astype(np.float64)
            norms = (values**2).sum(-1, keepdims=True) ** 0.5
            means.append(load(np.concatenate([values.mean(0), norms.mean(0)], -1)))
            require_finite(means[-1], f"layer {self.layer}")
        found = np.stack(means)
        return {"mean": found[..., :-1], "norm": found[..., -1]}


def difference(means: xr.Dataset, counts: list[int], scale: float | None, constant: np.ndarray) -> xr.DataArray:
    """The first group's mean less the second's; with `scale`, as that share of both groups' mean norm."""
    vectors = means["mean"].isel(group=0, drop=True) - means["mean"].isel(group=1, drop=True)
    length = (vectors**2).sum("hidden") ** 0.5
    norm = (means.norm * xr.DataArray(counts, dims="group")).sum("group") / sum(counts)
    noise = length <= norm * xr.DataArray(
        np.where(constant, BATCH_NOISE, 0 if scale is None else ROUNDING), dims="position"
    )
    return vectors.where(~noise, 0) * (1 if scale is None else scale * norm / length.where(~noise, 1))


def with_provenance(values: xr.DataArray, name: str, *parts: xr.Dataset) -> xr.DataArray:
    """Record the model and the prompts as scalar coordinates, which outlast arithmetic and selection."""
    coords: dict[str, Any] = {"n": sum(part.sizes["trial"] for part in parts)}
    if identity := model_id(*parts):
        coords["model_id"] = np.array(identity, object)
    if all("prompt_id" in part for part in parts):
        coords["built_from"] = np.array(
            " ".join(sorted({str(i) for part in parts for i in part.prompt_id.values})), object
        )
    attrs = {key: parts[0].attrs[key] for key in ("model", "revision", "n_layers") if key in parts[0].attrs}
    return values.astype(np.float32).assign_coords(coords).rename(name).drop_attrs(deep=False).assign_attrs(attrs)
