"""The trials that must share a fold, because a probe could tell one from having seen the other."""

import numpy as np
import xarray as xr
import xxhash

from streambank.analysis.groups import Names, class_sizes, column_keys, family_keys, is_common
from streambank.analysis.prefixes import position_keys
from streambank.analysis.probing.folds import codes, link
from streambank.analysis.probing.matrices import row_blocks
from streambank.analysis.sites import load

NEARLY_ALL = 0.85  # a prefix that this share of trials have is the template's, and tells no trial from another
FEWEST_DISTINCT = 20  # activations with fewer values than this are a feature's levels, and not copies of trials


def site_keys(data: xr.Dataset) -> np.ndarray:
    """(trial, position): a key that is equal where the tokens up to there are or, without tokens, the activations."""
    if (keys := position_keys(data)) is not None:
        return keys
    keys = np.empty((data.sizes["trial"], data.sizes["position"]), np.uint64)
    for position in range(keys.shape[1]):
        values = data.resid.data[:, -1, position]
        for rows in row_blocks(*values.shape):
            keys[rows, position] = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in load(values[rows])]
    return keys


class Relatives:
    """Keys, among the wanted trials, that join them: at every position, by default, and at one position."""

    def __init__(self, data: xr.Dataset, wanted: np.ndarray, groups: Names) -> None:
        self.size, self.keys = int(wanted.sum()), site_keys(data)[wanted]
        by_tokens = "prefix_key" in data or ("token_index" in data and "token_id" in data)
        self.constant = (self.keys == self.keys[0]).all(0) & by_tokens
        self.always = column_keys(data, groups, wanted)
        if "prompt_id" in data:
            prompts = data.prompt_id.values[wanted]
            self.always.append(prompts)
        else:
            prompts = np.unique(self.keys, axis=0, return_inverse=True)[1].ravel()
            self.always += [prompts] * (by_tokens or len(np.unique(prompts)) >= FEWEST_DISTINCT)
        families = family_keys([data]) if groups is None else None
        self.families = [] if families is None else [families[wanted]]
        self.telling = np.stack([class_sizes(keys) < NEARLY_ALL * self.size for keys in self.keys.T], 1)
        for position, keys in enumerate(self.keys.T):
            if "source_trial" in data:  # the trials are tokens, and one common first token would join whole prompts
                self.telling[:, position] = ~is_common(keys, prompts)
            elif not by_tokens and len(np.unique(keys)) < FEWEST_DISTINCT:
                self.telling[:, position] = False

    def groups(self, positions: list[int], with_families: bool) -> np.ndarray:
        """Each trial's group, for a probe that reads these positions."""
        alone = self.size + np.arange(self.size)
        shared = [np.where(self.telling[:, at], codes(self.keys[:, at]), alone) for at in positions]
        return link([*self.always, *(self.families if with_families else []), *shared], self.size)
