"""Seeded sets of trials. Those that build vectors, means or donors are never tested on."""

import numpy as np
import pandas as pd

from streambank.confidence.behaviour import Behaviour
from streambank.confidence.context import Context
from streambank.errors import StreambankError


class TrialSets:
    """Sets are arrays of row numbers of the behaviour's table."""

    def __init__(self, context: Context, behaviour: Behaviour) -> None:
        self.context, self.table, self.name = context, behaviour.table, behaviour.form.name
        settings = context.settings
        usable = context.random("split").permutation(len(self.table))
        usable = usable[self.table.complete.to_numpy()[usable]]
        if len(usable) < 8:
            raise StreambankError(
                f"Only {len(usable)} trials have every position of the {self.name} prompt. "
                "See how it is split with `streambank tokens`, and reword it."
            )
        cut = min(settings.stored, len(usable) // 2)
        self.build, self.test = np.sort(usable[:cut]), np.sort(usable[cut:])
        stated = self.table.stated
        if self.name == "class":
            groups = [
                behaviour.form.values[[settings.classes.index(name) for name in names]]
                for names in (settings.high, settings.low)
            ]
            self.is_high, self.is_low = (stated.isin(group).to_numpy() for group in groups)
        else:
            self.is_high, self.is_low = (stated >= 0.7).to_numpy(), (stated < 0.3).to_numpy()
        self.thinnest = min(
            int(group[pool].sum()) for group in (self.is_high, self.is_low) for pool in (self.build, self.test)
        )
        self.by_rank = self.thinnest < settings.smallest_group
        if self.by_rank:  # the top and bottom 30% of each pool
            self.is_high, self.is_low = np.zeros((2, len(self.table)), bool)
            for pool in (self.build, self.test):
                ranked, size = self._ranked(pool), max(2, round(0.3 * len(pool)))
                self.is_low[ranked[:size]], self.is_high[ranked[-size:]] = True, True

    def _ranked(self, rows: np.ndarray) -> np.ndarray:
        """From least to most confident, with ties broken by the seed."""
        confidence: pd.Series = self.table["expected" if self.by_rank else "stated"]
        return (
            confidence[self.context.random("ties").permutation(rows)]
            .dropna()
            .sort_values(kind="stable")
            .index.to_numpy()
        )

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The most and the least confident of the correctly answered trials that build vectors."""
        ranked = self._ranked(self.build[self.table.correct.to_numpy()[self.build] == 1])
        size = min(self.context.settings.vectors, len(ranked) // 2)
        return np.sort(ranked[len(ranked) - size :]), np.sort(ranked[:size])

    def group(self, pool: np.ndarray, high: bool) -> np.ndarray:
        return pool[(self.is_high if high else self.is_low)[pool]]

    def draw(self, purpose: str, rows: np.ndarray, count: int, repeat: bool = False) -> np.ndarray:
        """`count` of these rows, or all if there are fewer; with `repeat`, those come again to make up the number."""
        rows = self.context.random(f"{self.name} {purpose}").permutation(rows)
        return np.sort(np.resize(rows, count) if repeat else rows[:count])

    def balanced(self, purpose: str, pool: np.ndarray, high: int, low: int) -> np.ndarray:
        """High and low trials in the ratio asked for, as many as the thinner group allows."""
        groups = self.group(pool, True), self.group(pool, False)
        share = min(1, len(groups[0]) / high, len(groups[1]) / low)
        return np.sort(
            np.concatenate([self.draw(purpose, rows, max(1, round(n * share))) for rows, n in zip(groups, (high, low))])
        )
