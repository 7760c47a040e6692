"""Seeded folds and label shuffles that keep related trials together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd


def codes(values: np.ndarray | pd.Series) -> np.ndarray:
    """Numbers from 0 for the distinct values, in order of appearance."""
    return pd.factorize(values, use_na_sentinel=False)[0]


def link(keys: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Group numbers, such that trials that share any key, directly or through others, share a group."""
    groups = np.arange(size)
    for key in map(codes, keys):
        groups = _joined(groups, key)
    return groups


def firsts(groups: np.ndarray) -> np.ndarray:
    """For each trial, the first one of its group."""
    return np.unique(groups, return_index=True)[1][groups]


def _joined(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    for coarse, fine in ((one, other), (other, one)):
        if (coarse == coarse[firsts(fine)]).all():  # the usual case, which saves loading SciPy's graphs
            return coarse
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = len(one)
    edges = np.tile(np.arange(size), 2), np.concatenate([firsts(one), firsts(other)])
    return codes(connected_components(coo_array((np.ones(2 * size), edges), (size, size)), directed=False)[1])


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
    totals = np.bincount(strata)
    for members in reversed(members_by_size(codes(groups))):
        members = random.permutation(members)
        members = members[np.argsort(strata[members[:, 0]], kind="stable")]
        if members.shape[1] > 1:  # each group goes where its strata are scarcest
            for rows in members:
                folds[rows] = np.lexsort((held.sum(0), (held[strata[rows]] / totals[strata[rows], None]).sum(0)))[0]
                np.add.at(held, (strata[rows], folds[rows]), 1)
            continue
        # So do single trials, a stratum at a time: they take the lowest free places of all folds.
        for rows in np.split(members[:, 0], np.flatnonzero(np.diff(strata[members[:, 0]])) + 1):
            places = (held[strata[rows[0]]] + np.arange(len(rows))[:, None]).ravel()
            folds[rows] = np.lexsort((np.tile(held.sum(0), len(rows)), places))[: len(rows)] % count
            np.add.at(held, (strata[rows], folds[rows]), 1)
    return folds


def shuffles(values: np.ndarray, groups: np.ndarray, folds: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(trial, shuffle): the labels moved within each fold, in a way that keeps their dependence within groups."""
    random, groups = np.random.default_rng(seed), codes(groups)
    out = np.empty((len(values), count))
    uniform = bool((values == values[firsts(groups)]).all())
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
