"""Building each new run on the earlier one that it has most in common with, so that a shared prefix runs once."""

from bisect import bisect
from collections.abc import Iterable, Sequence

import numpy as np

from streambank.workers.engine.runs import Like, Run, shared_tokens


class Prefixes:
    """Runs that an engine has kept, or is about to run, in the order of their tokens."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self.runs = sorted(runs, key=_order)
        self.orders = list(map(_order, self.runs))

    def add(self, run: Run, latest_start: int | None = None) -> None:
        """Give a run the base that spares it most tokens. It keeps its last one, and all from `latest_start` on."""
        order, last = _order(run), len(run.tokens) - 1
        at = bisect(self.orders, order)
        for neighbour in self.runs[max(at - 1, 0) : at + 1]:  # no other run has more leading tokens in common
            start = min(shared_tokens([neighbour, run]), last, last if latest_start is None else latest_start)
            if start > run.start:
                run.base, run.start = neighbour, start
        if run.base is not None:
            run.base.lent = max(run.base.lent, run.start)
        self.runs.insert(at, run)
        self.orders.insert(at, order)


def _order(run: Run) -> tuple[int, bytes]:
    return len(run.edits), run.tokens.astype(np.int32).tobytes()


def shared_with_previous(runs: Sequence[Run]) -> np.ndarray:
    """The tokens that each run is spared by the one before it. `Prefixes` spares it at least as many."""
    spared = [min(shared_tokens([before, run]), len(run.tokens) - 1) for before, run in zip(runs, runs[1:])]
    return np.array([0, *spared])


def liken(run: Run, earlier: Run) -> None:
    """Let an edited run share what it can with the same cell's run in an earlier trial."""
    until = min(shared_tokens([earlier, run]), len(run.tokens) - 1)
    if until > run.start and earlier.after == run.after:  # so that they join a pass together
        run.like = Like(earlier, until)
