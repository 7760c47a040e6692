"""`sb.span_tokens`: every token of a span as a trial of its own, to be probed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streambank.analysis.groups import family_keys
from streambank.analysis.prefixes import prefix_keys
from streambank.analysis.sites import DIMS, load, with_trial_dim
from streambank.errors import StreambankError
from streambank.inputs.labels import trial_labels
from streambank.inputs.positions import Layout
from streambank.store.datasets import lazy, source_of
from streambank.store.padded import Layer, PackedTokens

CHUNK_BYTES = 32 << 20
_OWN = ("source_trial", "token_number", "span_offset", "span_token_id", "family_key", "prefix_key")


@dataclass(frozen=True)
class _Tokens:
    """(token, layer, 1, hidden), read from a store's packed tokens."""

    source: PackedTokens
    layers: list[Layer]
    packed: np.ndarray
    shape: tuple[int, ...]
    ndim = 4
    dtype = np.dtype("float32")

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        packed, layers = np.atleast_1d(self.packed[key[0]]), np.atleast_1d(np.arange(len(self.layers))[key[1]])
        out = np.empty((len(packed), len(layers), *self.shape[2:]), self.dtype)
        for i, layer in enumerate(layers):
            out[:, i, 0] = self.source.read(self.layers[layer], packed)
        return out[(*(0 if isinstance(each, int | np.integer) else slice(None) for each in key[:2]), *key[2:])]


def span_tokens(dataset: xr.Dataset, span: str, /, **labels: Any) -> xr.Dataset:
    """A lazy dataset whose trials are the stored tokens of a span. `sb.probe` keeps a prompt's tokens in one fold.

    Each token has its trial's labels, with `source_trial`, `token_number`, `span_offset` and `span_token_id`. A keyword
    adds a per-token label: a list for each trial, as long as its span, or a (trial, token) array over whole prompts.
    """
    dataset = with_trial_dim(dataset)
    source = PackedTokens.of(dataset)
    start, stop = Layout.of(dataset).spans_first().locate(span)
    inside = np.arange((stop - start).max()) < (stop - start)[:, None]
    rows, offsets = np.nonzero(inside)
    numbers = start[rows] + offsets
    if taken := {*_OWN, *DIMS, "resid", "prompt_id", "model_id"} & set(labels):
        raise StreambankError(f"The name {taken.pop()!r} is in use. Give that label another.")
    ends = np.where(inside, start[:, None] + np.arange(inside.shape[1]) + 1, 0)
    per_trial = trial_labels(dataset) | {name: dataset[name].values for name in ("prompt_id", "model_id")}
    per_trial["source_trial"] = dataset.trial.values
    if (families := family_keys([dataset])) is not None:
        per_trial["family_key"] = families
    per_token = {name: values[rows] for name, values in per_trial.items()}
    per_token |= {"token_number": numbers, "span_offset": offsets}
    per_token["span_token_id"] = load(dataset.token_id.transpose("trial", "token").data)[rows, numbers]
    per_token |= {
        name: _token_labels(name, values, dataset, stop - start, rows, numbers) for name, values in labels.items()
    }
    layers = [source.label(layer) for layer in np.atleast_1d(dataset.layer.values).tolist()]
    shape = (len(rows), len(layers), 1, source.width)
    tokens = _Tokens(source, layers, source.starts[rows] + numbers, shape)
    chunks = (max(1, CHUNK_BYTES // (4 * source.width)), 1, *shape[2:])
    resid = lazy(
        tokens, chunks, ["span_tokens", source.content, layers, start.tolist(), stop.tolist(), source_of(dataset)]
    )
    coords = {
        **{name: ("trial", values) for name, values in per_token.items()},
        "trial": np.arange(len(rows)),
        "layer": np.atleast_1d(dataset.layer.values),
        "position": np.array([span], object),
        "prefix_key": (("trial", "position"), prefix_keys(dataset, ends)[inside][:, None]),
    }
    found = xr.Dataset({"resid": (DIMS, resid)}, coords, dataset.attrs)
    found.encoding["source"] = source_of(dataset)
    return found


def _token_labels(
    name: str, values: Any, dataset: xr.Dataset, lengths: np.ndarray, rows: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    if isinstance(values, xr.DataArray):
        same_trials = "trial" in values.dims and np.array_equal(values.trial.values, dataset.trial.values)
        if set(values.dims) != {"trial", "token"} or not same_trials or values.sizes["token"] <= numbers.max():
            raise StreambankError(
                f"The label {name!r} must have the dimensions trial and token, for these trials and all their tokens, "
                "as ds.token_id has. Or give a list for each trial."
            )
        return values.transpose("trial", "token").values[rows, numbers]
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(lengths):
        raise StreambankError(f"The label {name!r} must have a list for each of the {len(lengths)} trials, in order.")
    for trial, own, length in zip(dataset.trial.values, values, lengths):
        if np.shape(own) != (length,):
            raise StreambankError(
                f"The span has {length} tokens in trial {trial}, and the label {name!r} has {np.size(own)} values "
                "there. Give one for each token; None or NaN leaves a token out."
            )
    return pd.Series([each for own in values for each in own]).to_numpy()
