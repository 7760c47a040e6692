"""Pairs of a recipient and a donor: holding some out, and shuffling what their swaps aim at."""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

MOST_UNMOVED = 0.75  # of the targets' top choices; a shuffle that keeps more would train on the real task


def split_pairs(recipients: np.ndarray, donors: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the training pairs, and of about `share` held-out ones, from the group of each pair's two sides.

    No group is in both. A pair with one side in each is in neither, so linked groups are held out together.
    """
    is_held, count = np.zeros(max(recipients.max(), donors.max()) + 1, bool), 0
    partners = defaultdict(list)
    for one, other in zip(recipients.tolist(), donors.tolist()):
        partners[one].append(other)
        if other != one:
            partners[other].append(one)
    for group in _linked_order(partners, np.random.default_rng(seed)):
        is_held[group] = True
        count += int(is_held[partners[group]].sum())
        if count >= share * len(recipients):
            break
    sides = is_held[recipients].astype(int) + is_held[donors]
    return np.flatnonzero(sides == 0), np.flatnonzero(sides == 2)


def _linked_order(partners: dict[int, list[int]], random: np.random.Generator) -> Iterator[int]:
    """Every group, breadth first from random ones."""
    seen = set()
    for first in random.permutation(list(partners)).tolist():
        waiting = deque([first])
        while waiting:
            if (group := waiting.popleft()) not in seen:
                seen.add(group)
                yield group
                waiting.extend(random.permutation(partners[group]).tolist())


def shuffled_targets(targets: np.ndarray, count: int, seed: int) -> tuple[list[np.ndarray], str]:
    """`count` shuffles of (pair, choice), and what they are among: pairs or, if most have one target, choices."""
    random, shares = np.random.default_rng(seed), np.bincount(targets.argmax(1)) / len(targets)
    if shares @ shares > MOST_UNMOVED:
        return [random.permuted(targets, axis=1) for _ in range(count)], "choices"
    return [random.permutation(targets) for _ in range(count)], "pairs"
