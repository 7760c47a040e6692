"""One format's findings, with the effects and verdicts that follow from them."""

from dataclasses import dataclass
from functools import cached_property

from streambank.confidence import claims
from streambank.confidence.effects import CONFIDENCE, Effect, effects, gap_lost, swap_effect
from streambank.confidence.findings import Findings


@dataclass(frozen=True)
class Judged:
    found: Findings

    @cached_property
    def effects(self) -> dict[str, Effect]:
        return effects(self.found)

    @cached_property
    def gap_lost(self) -> Effect | None:
        return gap_lost(self.found.knockouts, self.found.sets.is_high) if self.found.knockouts else None

    @cached_property
    def swaps_compared(self) -> dict[tuple[str, str], Effect]:
        """Swaps across confidence, by what is swapped and by what is read. The same trials and donors serve in each."""
        along = self.found.direction_swaps
        swapped = {"whole": {label: self.found.swaps[label] for label in along}, "direction": along} if along else {}
        read = {"probe": "probe_change", "rating": CONFIDENCE}
        return {(what, on): swap_effect(swaps, read[on]) for what, swaps in swapped.items() for on in read}

    @cached_property
    def verdicts(self) -> dict[str, dict[str, str]]:
        return claims.judge(self.found, self.effects, self.gap_lost)
