"""Seeded folds and label shuffles that keep related trials together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd


def codes(values: np.ndarray | pd.Series) -> np.ndarray:
    """Numbers from 0 for the distinct values, in order of appearance."""
    return pd.factorize(values, use_na_sentinel=False)[0]


def link(keys: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Group numbers, such that trials that share any key, directly or through others, share a group."""
    if len(keys) < 2:
        return codes(keys[0]) if keys else np.arange(size)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    firsts = [np.unique(key, return_index=True)[1][key] for key in map(codes, keys)]
    edges = np.tile(np.arange(size), len(keys)), np.concatenate(firsts)
    return codes(connected_components(coo_array((np.ones(len(edges[0])), edges), (size, size)), directed=False)[1])


def members_by_size(groups: np.ndarray) -> list[np.ndarray]:
    """For each group size, the rows of the groups of that size, as (group, size)."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    return [order[sizes == size].reshape(-1, size) for size in np.unique(sizes)]


def assign_folds(groups: np.ndarray, strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each trial's fold: whole groups, with every stratum spread as evenly as the groups allow."""
    random, strata = np.random.default_rng(seed), codes(strata)
    folds = np.empty(len(groups), np.int64)
    held = np.zeros((strata.max() + 1, count), np.int64)
    totals, sizes = np.bincount(strata), np.zeros(count)
    for members in reversed(members_by_size(codes(groups))):
        members = random.permutation(members)
        for rows in members[np.argsort(strata[members[:, 0]], kind="stable")]:
            mine = strata[rows]
            crowding = (held[mine] / totals[mine, None]).sum(0) if len(rows) > 1 else held[mine[0]]
            folds[rows] = fold = np.lexsort((sizes, crowding))[0]
            np.add.at(held[:, fold], mine, 1)
            sizes[fold] += len(rows)
    return folds


def shuffles(values: np.ndarray, groups: np.ndarray, folds: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(trial, shuffle): the labels moved within each fold, in a way that keeps their dependence within groups."""
    random, groups = np.random.default_rng(seed), codes(groups)
    out = np.empty((len(values), count))
    first = np.unique(groups, return_index=True)[1]
    uniform = bool((values == values[first][groups]).all())
    for fold in np.unique(folds) if count else ():
        rows = np.flatnonzero(folds == fold)
        local = codes(groups[rows])
        labels, blocks = values[rows][np.unique(local, return_index=True)[1]], members_by_size(local)
        for shuffle in range(count):
            if uniform:  # a label belongs to a group, so groups trade labels
                out[rows, shuffle] = random.permutation(labels)[local]
                continue
            for block in blocks:  # groups of one size trade places, and are mixed within
                out[rows[block], shuffle] = values[rows[random.permuted(random.permutation(block), axis=1)]]
    return out
