"""What the experiments leave for the claims and the report."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr

from streambank.confidence.behaviour import Behaviour
from streambank.confidence.pilot import Tried
from streambank.confidence.trial_sets import TrialSets


@dataclass
class Findings:
    """All that was run on one format. `skipped` says why anything was not."""

    behaviour: Behaviour
    sets: TrialSets
    sweeps: dict[str, xr.Dataset] = field(default_factory=dict)
    swaps: dict[str, xr.Dataset] = field(default_factory=dict)
    direction_swaps: dict[str, xr.Dataset] = field(default_factory=dict)
    knockouts: dict[str, xr.Dataset] = field(default_factory=dict)  # in every layer
    windows: dict[str, xr.Dataset] = field(default_factory=dict)  # knockouts in a window of layers
    probes: dict[str, xr.Dataset] = field(default_factory=dict)
    distribution: pd.DataFrame | None = None
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.behaviour.form.name


@dataclass(frozen=True)
class Study:
    model: dict[str, Any]  # its name, revision, dtype and depth
    duplicates: int  # questions that were removed
    unfit: dict[str, str]  # formats that the tokenizer can't take, and why
    pilot: list[Tried]
    behaviours: list[Behaviour]  # of the formats that the pilot kept
    findings: list[Findings]  # of those that proved usable; the first is the main one
