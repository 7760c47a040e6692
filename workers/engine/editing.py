"""Applying the edits of a pass, in order, with as few calls as their ops allow. Both engines do it this way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from streambank.workers.engine.attention import padded_pattern
from streambank.workers.engine.runs import Borrowed, Edit, Op, Reached, Run
from streambank.workers.model.devices import upload
from streambank.workers.model.sites import Part, Site, columns_of

Borrow = Callable[[Site, Sequence[Borrowed]], Tensor]


class _Use(NamedTuple):
    op: Op
    columns: np.ndarray | None
    reached: Reached
    first_row: int  # where token 0 of its run would be


class Editing:
    def __init__(self, borrow: Borrow, keys: int = 0) -> None:
        """An attention pattern has `keys` columns for each head."""
        self.borrow, self.keys = borrow, keys
        self.cuts: dict[Run, list[Edit]] = defaultdict(list)
        # By site, then by turn and function. A run's second edit of a site has the second turn there.
        self.calls: dict[Site, dict[tuple[int, Hashable], list[_Use]]] = defaultdict(lambda: defaultdict(list))

    def add(self, run: Run, edits: Sequence[Edit], start: int, stop: int, first_row: int) -> None:
        """Plan the edits of a run's tokens from `start` up to `stop`."""
        turns: Counter[Site] = Counter()
        for edit in edits:
            for reached in edit.reach(run, start, stop):
                if not isinstance(edit.op, Op):
                    self.cuts[run].append(edit)
                    break
                width = None if edit.columns is None else len(edit.columns)
                call = (edit.op.function, width) if edit.op.tokenwise else id(reached)
                self.calls[edit.site][turns[edit.site], call].append(_Use(edit.op, edit.columns, reached, first_row))
            turns[edit.site] += 1

    @property
    def sites(self) -> set[Site]:
        return {*self.calls, *(edit.site for edits in self.cuts.values() for edit in edits)}

    def apply(self, site: Site, state: Tensor) -> None:
        """Edit (row, width) in place."""
        for _, uses in sorted(self.calls.get(site, {}).items(), key=lambda call: call[0][0]):
            operands = [use.op.operand(use.reached) if use.op.operand else None for use in uses]
            for kind in dict.fromkeys(map(type, operands)):
                alike = [i for i, operand in enumerate(operands) if type(operand) is kind]
                self._call(site, state, [uses[i] for i in alike], [operands[i] for i in alike])

    def _call(
        self, site: Site, state: Tensor, uses: Sequence[_Use], operands: Sequence[np.ndarray | Borrowed | None]
    ) -> None:
        device = state.device
        rows = upload(np.concatenate([use.first_row + use.reached.tokens for use in uses]), device)
        arguments = [state[rows].float()]
        if borrowed := [each for each in operands if isinstance(each, Borrowed)]:
            arguments.append(self.borrow(site, borrowed).to(arguments[0]))
        elif given := [each for each in operands if isinstance(each, np.ndarray)]:
            arguments.append(upload(np.concatenate(given, dtype=np.float32), device))
        function, own = uses[0].op.function, [use.columns for use in uses]
        if site.part == Part.PATTERN:  # a lender may have more keys or fewer, and an edit's `columns` are heads
            heads = state.shape[1] // self.keys
            arguments = [padded_pattern(each.unflatten(1, (heads, -1)), self.keys) for each in arguments]
            own = [each if each is None else columns_of(each, self.keys) for each in own]
        if uses[0].columns is None:
            state[rows] = function(*arguments).to(state.dtype)
            return
        counts = [len(use.reached.tokens) for use in uses]
        columns = upload(np.repeat(np.array(own), counts, 0), device)
        state[rows[:, None], columns] = function(*(each.gather(1, columns) for each in arguments)).to(state.dtype)
