"""Which of the penalties a ridge fit tries, where each one costs a factorisation."""

from collections.abc import Iterator

import numpy as np


class PenaltySearch:
    """The first fold tries them all. A later one starts from each dip in the last one's errors, and walks downhill.

    Folds share most of their trials, so their curves have the same dips, give or take a step.
    """

    def __init__(self) -> None:
        self.starts: set[int] = set()

    def steps(self, errors: np.ndarray) -> Iterator[int]:
        """Numbers of penalties, in order of size. The caller fills in each one's row of `errors` (penalty, column)."""
        every, tried = set(range(len(errors))), set[int]()
        wanted = self.starts or every
        while wanted:
            yield from sorted(wanted)
            tried |= wanted
            self.starts = {i for i in tried if _is_dip(errors, i, tried)}
            wanted = {i + step for i in self.starts for step in (-1, 1)} & every - tried


def _is_dip(errors: np.ndarray, i: int, tried: set[int]) -> bool:
    """Whether some column has no lower error at a neighbour that has been tried."""
    neighbours = sorted(tried & {i - 1, i + 1})
    return not (errors[neighbours] < errors[i]).any(0).all()
