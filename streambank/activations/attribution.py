"""`sb.direct_effects`: what each head, MLP or neuron writes towards a readout."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from streambank.activations.reading import CELL, Reading
from streambank.activations.token_text import with_token_text
from streambank.analysis.groups import Names
from streambank.analysis.sites import stored_sites
from streambank.errors import StreambankError, listing
from streambank.interventions.readouts.choices import ReadoutLike
from streambank.layers import site_names
from streambank.workers.model import sublayers
from streambank.workers.model.modules import find_blocks
from streambank.workers.model.sites import Part
from streambank.workers.model.unembedding import Norm

# Each site's variable, and the dimension along which it has an effect for each unit.
_EFFECTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "heads": ("head_effect", ("head",)),
    "attn": ("attn_effect", ()),
    "mlp": ("mlp_effect", ()),
    "neurons": ("neuron_effect", ("neuron",)),
}


def direct_effects(
    data: xr.Dataset,
    readout: ReadoutLike,
    *,
    correct: str | None = None,
    sites: Iterable[str] | str | None = None,
    groups: Names = None,
    model: Any = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> xr.Dataset:
    """What each stored head, attention layer and MLP adds to `logit_diff`, with the norms' scales held as they were.

    It loads only the last weights and the projections. `readout`, `correct` and `groups` are as for `sb.sweep`.
    `sites` may also name "neurons". For a model that soft-caps its logits, the effects are on the logits before that.
    """
    options = {"tokenizer": tokenizer, "trust_remote_code": trust_remote_code}
    reading = Reading(data, readout, correct, groups, model, options)
    if reading.tokens is None or reading.tokens.shape[1] < 2:
        raise StreambankError("A direct effect is on a difference of logits. Give two choices or more as `readout`.")
    reading.require_last_layer("The final norm's scale")
    blocks = [layer for layer in reading.layers.tolist() if layer != "embed"]
    units = _units(reading, sites, blocks)
    shape = (reading.data.sizes["trial"], len(reading.layers), len(reading.positions))
    effects = {site: np.full((*shape, count), np.nan, np.float32) for site, count in units.items()}
    total = np.empty((shape[0], shape[2]), np.float32)
    for trials in reading.blocks(max(reading.spec.hidden * reading.tokens.shape[1], *units.values())):
        directions, total[trials] = _directions(reading, trials)
        for site, count in units.items():
            for layer in blocks:
                terms = _terms(reading, site, layer, reading.values(site, layer, trials), directions)
                effects[site][trials, reading.layers.tolist().index(layer)] = terms.unflatten(-1, (count, -1)).sum(-1)
    found = {}
    for site, values in effects.items():
        name, dims = _EFFECTS[site]
        found[name] = xr.Variable((*CELL, *dims), values if dims else values[..., 0])
    found["total_effect"] = xr.Variable(("trial", "position"), total)
    attrs = {"kind": "direct effects", "before_soft_cap": reading.unembedding.response[1]}
    result = reading.result(found, {f"mean_{name}": values for name, values in found.items()}, attrs)
    numbers = {dim: np.arange(units[site]) for site in units for dim in _EFFECTS[site][1]}
    return with_token_text(result.sel(layer=blocks).assign_coords({"layer": blocks, **numbers}), reading.scope)


def _units(reading: Reading, sites: Iterable[str] | str | None, blocks: list[int]) -> dict[str, int]:
    """The sites to report, and how many effects each has at one layer and position."""
    data = reading.data
    stored = [site for site in _EFFECTS if site in stored_sites(data)]
    asked = [site for site in stored if site != "neurons"] if sites is None else site_names(sites)
    # Extracting either of these has checked that the model's blocks add their parts to the stream.
    if not asked or not {"attn", "mlp"} & set(data.attrs.get("sites", stored)):
        raise StreambankError("Direct effects need 'mlp' or 'attn'. Extract with sites=['resid', 'heads', 'mlp'].")
    if lacking := set(asked) - set(stored):
        raise StreambankError(f"These data give no direct effects of {listing(lacking)}. Use: {listing(stored)}.")
    units = {}
    for site in asked:
        sizes = reading.spec.shape(Part.named(site), blocks)
        for dim, size in sizes.items():
            if dim not in data[site].dims or not np.array_equal(data[dim].values, np.arange(size)):
                raise StreambankError(f"Direct effects need all of `{dim}`, in order. Select from the result instead.")
        units[site] = next((sizes[dim] for dim in _EFFECTS[site][1]), 1)
    return {site: units[site] for site in stored if site in units}


def _directions(reading: Reading, trials: slice) -> tuple[Tensor, Tensor]:
    """(trial, position, hidden): what reads `logit_diff` from a part of the stream; and `logit_diff` itself."""
    assert reading.tokens is not None
    unembedding, final, tokens = reading.unembedding, reading.final(trials), reading.tokens[trials]
    distinct, which = np.unique(tokens, return_inverse=True)
    vectors = unembedding.vectors(distinct.tolist())[torch.from_numpy(which.reshape(tokens.shape))]
    logits = unembedding.norm.module(final) @ vectors.mT + unembedding.bias[torch.from_numpy(tokens)][:, None]
    contrast = torch.tensor(reading.contrast(logits.numpy(), trials), dtype=torch.float32) * unembedding.response[0]
    return unembedding.norm.pulled_back(contrast @ vectors, unembedding.norm.scale(final)), (contrast * logits).sum(-1)


def _terms(reading: Reading, site: str, layer: int, values: Tensor, directions: Tensor) -> Tensor:
    """The effect of each of a site's values. Those inside a sublayer pass through its projection and any own norm."""
    if site in ("attn", "mlp"):
        return values * directions
    weights, block = reading.weights, find_blocks(reading.weights.model)[layer]
    sublayer, part = (sublayers.attention_of, Part.ATTN) if site == "heads" else (sublayers.mlp_of, Part.MLP)
    projection = sublayers.last_projection(sublayer(block), reading.spec.hidden)
    assert projection is not None  # or the site would not have been stored
    projected, pull_back, *_ = torch.func.vjp(weights.module(projection), values)
    if module := sublayers.own_norm(block, part):
        norm = Norm(weights.module(module), reading.spec.hidden)
        directions = norm.pulled_back(directions, norm.scale(projected))
    return values * pull_back(directions)[0]
