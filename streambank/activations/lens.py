"""`sb.logit_lens`: what the model would say if it stopped at each layer."""

from typing import Any

import numpy as np
import torch
import xarray as xr

from streambank.activations.reading import CELL, Reading, Variables
from streambank.activations.token_text import with_token_text
from streambank.analysis.groups import Names
from streambank.errors import StreambankError
from streambank.interventions.readouts.choices import ReadoutLike


def logit_lens(
    data: xr.Dataset,
    readout: ReadoutLike = None,
    *,
    correct: str | None = None,
    scale: str = "own",
    groups: Names = None,
    model: Any = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> xr.Dataset:
    """Put the stored `resid` of each layer and position through the final norm and the output layer.

    Only those weights are loaded. `readout`, `correct` and `groups` are as for `sb.sweep`. With `scale="final"`, the
    norm divides every layer by the last layer's size, so that the steps between layers are direct effects.
    """
    if scale not in ("own", "final"):
        raise StreambankError(f"Unknown scale {scale!r}. Use 'own' or 'final'.")
    options = {"tokenizer": tokenizer, "trust_remote_code": trust_remote_code}
    reading = Reading(data, readout, correct, groups, model, options)
    has_rivals = reading.tokens is not None and reading.tokens.shape[1] > 1
    if scale == "final":
        reading.require_last_layer("The final scale")
    if has_rivals and correct is None:
        reading.require_last_layer("Without correct=, the choice that `logit_diff` favours")
    found = _read(reading, scale)
    texts = {token: reading.scope.tokenizer.decode([token]) for token in np.unique(found["top_token"]) if token >= 0}
    found["top_text"] = found["top_token"].copy(data=np.vectorize(texts.get, [object])(found["top_token"].values, ""))
    averaged = {f"mean_{name}": found[name] for name in ("choice_prob", "top_prob") if name in found}
    if has_rivals:
        logits = found["logits"].values
        final = None if correct else logits[:, reading.layers.tolist().index(reading.spec.n_layers - 1)]
        averaged["logit_diff"] = xr.Variable(CELL, (logits * reading.contrast(final)[:, None]).sum(-1))
    return with_token_text(reading.result(found, averaged, {"kind": "lens", "scale": scale}), reading.scope)


def _read(reading: Reading, scale: str) -> Variables:
    shape, norm = (reading.data.sizes["trial"], len(reading.layers), len(reading.positions)), reading.unembedding.norm
    found = {"top_token": np.full(shape, -1), "top_prob": np.full(shape, np.nan)}
    if reading.tokens is not None:
        found |= {"logits": np.full((*shape, reading.tokens.shape[1]), np.nan), "choice_prob": np.full(shape, np.nan)}
    for trials in reading.blocks(reading.spec.vocab):
        held = norm.scale(reading.final(trials)) if scale == "final" else None
        for at, layer in enumerate(reading.layers.tolist()):
            resid = reading.values("resid", layer, trials)
            normed = norm.module(resid) if held is None else norm.held(resid, held)
            logits = reading.unembedding.logits(normed.flatten(0, 1)).unflatten(0, resid.shape[:2])
            total, (top, token) = logits.logsumexp(-1), logits.max(-1)
            own = {"top_token": torch.where(total.isnan(), -1, token), "top_prob": (top - total).exp()}
            if reading.tokens is not None:
                own["logits"] = logits.take_along_dim(torch.from_numpy(reading.tokens[trials, None]), -1)
                own["choice_prob"] = (own["logits"].logsumexp(-1) - total).exp()
            for name, values in own.items():
                found[name][trials, at] = values.numpy()
    return {name: xr.Variable((*CELL, "choice")[: values.ndim], values) for name, values in found.items()}
