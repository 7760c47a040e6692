"""Seeded sets of trials. Those that build vectors, means or donors are never tested on."""

from typing import NamedTuple

import numpy as np

from streambank.confidence.behaviour import FEWEST_ANSWERS, Behaviour
from streambank.confidence.context import Context
from streambank.errors import StreambankError

RANKED_SHARE = 0.3  # of the trials at each end, as the paper's groups are three classes of ten
FEWEST_EXTREMES = 5  # on each side; with fewer, shuffled labels often repeat the real ones


class Extremes(NamedTuple):
    """The trials that build steering vectors."""

    high: np.ndarray
    low: np.ndarray
    by_rank: bool  # whatever their classes


class TrialSets:
    """Sets are arrays of row numbers of the behaviour's table, and of `trials`."""

    def __init__(self, context: Context, behaviour: Behaviour) -> None:
        self.context, self.table, self.form = context, behaviour.table, behaviour.form
        self.trials = context.tokenize(self.table[["question", "answer"]], self.form.prompt, self.form.positions)
        index = self.trials.token_index
        self.is_complete = (index < self.trials.n_tokens).all("position").values
        self.has_long_answer = index.sel(position="last answer").values > index.sel(position="first answer").values
        usable = context.random("split").permutation(len(self.table))
        usable = usable[(self.is_complete & self.table.stated.notna().to_numpy())[usable]]
        if len(usable) < FEWEST_ANSWERS:
            raise StreambankError(
                f"Only {len(usable)} trials have every position of the {self.form.name} prompt. "
                "See how it is split with `streambank tokens`, and reword it."
            )
        cut = min(context.settings.stored, len(usable) // 2)
        self.build, self.test = np.sort(usable[:cut]), np.sort(usable[cut:])
        self.is_high, self.is_low = (self._in_group("stated", high) for high in (True, False))
        self.thinnest = min(len(self.group(pool, high)) for pool in (self.build, self.test) for high in (True, False))
        self.by_rank = behaviour.measure == "expected" or self.thinnest < max(2, context.settings.smallest_group)
        if self.by_rank:
            self.is_high, self.is_low = np.zeros((2, len(self.table)), bool)
            for pool in (self.build, self.test):
                ranked, size = self._ranked(pool), max(2, round(RANKED_SHARE * len(pool)))
                self.is_low[ranked[:size]], self.is_high[ranked[-size:]] = True, True

    def _in_group(self, column: str, high: bool) -> np.ndarray:
        return self.table[column].isin(self.form.group(high)).to_numpy()

    def _ranked(self, rows: np.ndarray) -> np.ndarray:
        """From least to most confident: by the stated rating, and among equal ones by the expected."""
        shuffled = self.table.loc[self.context.random("ties").permutation(rows)]
        return shuffled.sort_values(["stated", "expected"], kind="stable").index.to_numpy()

    def extremes(self, pool: np.ndarray) -> Extremes:
        """Of those answered correctly, the most confident in the high classes and the least in the low ones."""
        ranked = self._ranked(pool[self.table.correct.to_numpy()[pool] == 1])
        high, low = self.group(ranked, True), self.group(ranked, False)
        by_rank = self.by_rank or min(len(high), len(low)) < min(FEWEST_EXTREMES, self.context.settings.vectors)
        if by_rank:
            high, low = ranked[len(ranked) // 2 :], ranked[: len(ranked) // 2]
        size = min(self.context.settings.vectors, len(high), len(low))
        return Extremes(np.sort(high[len(high) - size :]), np.sort(low[:size]), by_rank)

    def confident(self) -> tuple[np.ndarray, int]:
        """The trials to patch, and the phase that found them confident: 0, as in the paper, if it found enough."""
        rows = self.test[self._in_group("phase0", True)[self.test]]
        return (rows, 0) if len(rows) >= self.context.settings.smallest_group else (self.group(self.test, True), 1)

    def group(self, pool: np.ndarray, high: bool) -> np.ndarray:
        return pool[(self.is_high if high else self.is_low)[pool]]

    def draw(self, purpose: str, rows: np.ndarray, count: int) -> np.ndarray:
        """`count` of these rows, or all if there are fewer."""
        return np.sort(self.context.random(f"{self.form.name} {purpose}").permutation(rows)[:count])

    def balanced(self, purpose: str, pool: np.ndarray, high: int, low: int) -> np.ndarray:
        """High and low trials in the ratio asked for, as many as the thinner group allows."""
        groups = self.group(pool, True), self.group(pool, False)
        share = min(1, len(groups[0]) / high, len(groups[1]) / low)
        drawn = [self.draw(purpose, rows, max(1, round(count * share))) for rows, count in zip(groups, (high, low))]
        return np.sort(np.concatenate(drawn))

    def halves(self, purpose: str, pool: np.ndarray, count: int) -> np.ndarray:
        return self.balanced(purpose, pool, max(1, count // 2), max(1, count // 2))
