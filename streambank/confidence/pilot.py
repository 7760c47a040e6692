"""Trying the formats on a few questions, which are then set aside. The pilot makes no intervention."""

from collections.abc import Sequence
from dataclasses import dataclass

from streambank.confidence.answers import Answering
from streambank.confidence.behaviour import Behaviour, rate
from streambank.confidence.context import log
from streambank.confidence.formats import Format

# A pilot is too small for an interval, so it drops only what looks like chance. Phase 1 then makes the strict test.
LEAST_AUROC = 0.55
FEWEST_GRADES = 5  # of right and of wrong answers; with fewer, an AUROC says nothing


@dataclass(frozen=True)
class Tried:
    behaviour: Behaviour

    @property
    def fault(self) -> str | None:
        """Why the format is dropped, if it is."""
        calibration = self.behaviour.calibration
        if self.behaviour.rating_fault:
            return self.behaviour.rating_fault
        if min(calibration.counts) >= FEWEST_GRADES and calibration.auroc < LEAST_AUROC:
            return f"it does not tell right answers from wrong (AUROC under {LEAST_AUROC})"
        return None


def run_pilot(answering: Answering, formats: Sequence[Format]) -> list[Tried]:
    log.info("Pilot: %s, on %d questions", ", ".join(form.name for form in formats), len(answering.asked))
    found = [Tried(rate(answering.context, form, answering.answers(form), pilot=True)) for form in formats]
    for tried in found:
        if tried.fault:
            log.info("Pilot: %s is dropped, as %s", tried.behaviour.form.name, tried.fault)
    return found
