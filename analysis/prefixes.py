"""Hashes of stretches of each trial's tokens, by which trials that share them are found."""

import numpy as np
import xarray as xr

from streambank.analysis.sites import load

NO_KEY = 0  # for a stretch that a trial lacks
_BASE = 0x9E3779B97F4A7C15  # any odd number with well-mixed bits
_BLOCK_TOKENS = 1 << 22  # 32 MiB of hashes at a time


def has_tokens(data: xr.Dataset) -> bool:
    return "token_id" in data and "n_tokens" in data and "token" in data.token_id.dims


def by_trial(data: xr.Dataset, name: str) -> np.ndarray:
    """A table of token numbers as (trial, column). Gaps, which concatenation leaves, are -1."""
    values = data[name].transpose("trial", ...).values.reshape(data.sizes["trial"], -1)
    return np.nan_to_num(values, nan=-1).astype(np.int64)


def stretch_keys(data: xr.Dataset, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """(trial, stretch): a key that is equal where the tokens from `start` to `stop` are, in any dataset."""
    ids = data.token_id.transpose("trial", "token").data
    present = (start >= 0) & (start < stop) & (stop <= np.minimum(data.n_tokens.values, ids.shape[1])[:, None])
    start, stop = np.where(present, start, 0), np.where(present, stop, 0)
    longest = max(int(stop.max(initial=0)), 1)
    # A polynomial in the ids, modulo 2**64. Dividing by the first token's power makes it the same at any offset.
    powers, inverses = (np.cumprod(np.full(longest, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    keys, step = np.empty(stop.shape, np.uint64), max(1, _BLOCK_TOKENS // longest)
    for at in range(0, len(keys), step):
        rows = slice(at, at + step)
        block = (np.nan_to_num(load(ids[rows, :longest]), nan=-1) + 1).astype(np.uint64)
        sums = np.pad(np.cumsum(block * powers, 1), [(0, 0), (1, 0)])
        inside = np.take_along_axis(sums, stop[rows], 1) - np.take_along_axis(sums, start[rows], 1)
        keys[rows] = inside * inverses[start[rows]]
    return keys


def prefix_keys(data: xr.Dataset, stop: np.ndarray) -> np.ndarray:
    """(trial, column): a key of each trial's tokens before `stop`."""
    return stretch_keys(data, np.zeros_like(stop), stop)


def position_keys(data: xr.Dataset) -> np.ndarray | None:
    """(trial, position): a key of the tokens that each activation depends on. None if the tokens are not known."""
    if "prefix_key" in data:
        return data.prefix_key.transpose("trial", ...).values.reshape(data.sizes["trial"], -1)
    if "token_index" not in data or not has_tokens(data):
        return None
    return prefix_keys(data, by_trial(data, "token_index") + 1)


def same_in_every_trial(*parts: xr.Dataset) -> np.ndarray:
    """For each position, whether every trial has the same tokens up to it: any difference there is rounding."""
    keys = [each for each in map(position_keys, parts) if each is not None]
    if len(keys) < len(parts):
        return np.zeros(parts[0].sizes["position"], bool)
    return (np.concatenate(keys) == keys[0][0]).all(0)
