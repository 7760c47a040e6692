"""The edits of the residual stream: swaps, patching, mean ablation and steering."""

from typing import Any

import numpy as np
import xarray as xr

import streambank as sb
from streambank.confidence.context import Context, log
from streambank.confidence.distribution import compare_with_clean
from streambank.confidence.effects import swap_effect
from streambank.confidence.findings import Findings
from streambank.confidence.formats import Format
from streambank.confidence.routes import file_name

MAIN = ["PANL", "PANL+1", "CC"]
SWAPPED = ["last answer", *MAIN]
REPLACED = ["answer colon", *MAIN]  # in patching and ablation
ALONG_DIRECTION = ["PANL", "PANL+1"]
# By label: whether the recipient is confident, and whether the donor is.
SWAPS = {"high→high": (True, True), "high→low": (True, False), "low→low": (False, False), "low→high": (False, True)}
DONORS_PER_BIN = 20  # of each span's length, so that donors are not used over and over


def steered_positions(form: Format) -> list[str]:
    return [label for label in (*REPLACED, "FCC", "last answer") if label in form.positions]


def steered_trials(context: Context, form: Format) -> int:
    return context.settings.numeric_steering if form.name == "numeric" else context.settings.steering


class Interventions:
    """`store` holds the activations of the trials that build vectors, means and donors."""

    def __init__(self, context: Context, found: Findings, store: xr.Dataset) -> None:
        self.context, self.settings, self.found = context, context.settings, found
        self.sets, self.form, self.store = found.sets, found.behaviour.form, store.sel(layer=context.settings.layers)
        self.strengths = sorted({sign * size for size in self.settings.strengths for sign in (-1, 1)})
        self.vectors = self._vectors(self.sets.build, steered_positions(self.form))

    def run(self) -> None:
        log.info("%s: swaps", self.form.name)
        self._swap()
        log.info("%s: patching and ablation", self.form.name)
        means = self._patch_and_ablate()
        if self.vectors is None:
            self.found.skipped["steering"] = "too few high and low trials were answered correctly to build vectors"
        else:
            log.info("%s: steering", self.form.name)
            self._steer()
            self.steer_first_token()
        self.found.distribution = compare_with_clean(self.store, self.sets, means, self.vectors, self.strengths[-1])

    def _sweep(self, name: str, rows: np.ndarray, edit: Any, positions: list[str], **options: Any) -> xr.Dataset:
        options = {"layers": self.settings.layers, "positions": positions, **options}
        return self.context.sweep(file_name(name), self.sets.trials.isel(trial=rows), edit, self.form, **options)

    def _vectors(self, pool: np.ndarray, positions: list[str], shuffles: int = 0) -> xr.DataArray | None:
        high, low = (self.store.sel(trial=rows, position=positions) for rows in self.sets.extremes(pool)[:2])
        if high.sizes["trial"] < 2:
            return None
        options = {"scale": self.settings.scale, "shuffles": shuffles, "seed": self.context.seed, **self.context.place}
        return sb.steering_vectors(high, low, **options)

    def _swap(self) -> None:
        """Whole activations; and, across confidence, only their component along the steering vector."""
        sets, measure = self.sets, self._probe_at_cc()
        for label, (recipient, donor) in SWAPS.items():
            rows = sets.draw("swap", sets.group(sets.test, recipient), self.settings.swap)
            pool = self.store.sel(trial=sets.group(sets.build, donor), position=SWAPPED)
            bins = int(np.clip(pool.sizes["trial"] // DONORS_PER_BIN, 2, 10))
            donors = sb.match_donors(sets.trials.isel(trial=rows), pool, bins=bins, seed=self.context.seed)
            whole = sb.Replace(pool, donors)
            self.found.swaps[label] = self._sweep(f"swap-{label}", rows, whole, SWAPPED, measure=measure)
            if recipient != donor and self.vectors is not None:
                along = sb.Replace(pool, donors, along=self.vectors)
                self.found.direction_swaps[label] = self._sweep(
                    f"direction-{label}", rows, along, ALONG_DIRECTION, measure=measure
                )

    def _probe_at_cc(self) -> dict[str, sb.Activation]:
        """A probe for confidence at the last of the swept layers, so that every edit lies before it."""
        site: dict[str, Any] = {"layer": self.settings.layers[-1], "position": "CC"}
        probe = sb.fit_probe(
            self.store, "expected", kind="continuous", seed=self.context.seed, **site, **self.context.place
        )
        return {"probe": sb.Activation(along=probe)}

    def _patch_and_ablate(self) -> xr.DataArray:
        settings, sets = self.settings, self.sets
        rows = sets.balanced("calibration", sets.build, settings.calibration, settings.calibration)
        calibration = self.store.sel(trial=rows, position=REPLACED)
        restore = sb.Restore("answer", calibration, place="span" if settings.mean_embedding == "answer" else "prompt")
        confident = sets.draw("patching", sets.confident()[0], settings.patching)
        self.found.sweeps["patching"] = self._sweep("patching", confident, restore, REPLACED)
        means = sb.mean_activations(calibration, **self.context.place)
        mixed = sets.balanced("ablation", sets.test, settings.ablation_high, settings.ablation_low)
        self.found.sweeps["ablation"] = self._sweep("ablation", mixed, sb.Replace(means), REPLACED)
        return means

    def _steer(self) -> None:
        sweeps, rows = self.found.sweeps, self.sets.halves("steering", self.sets.test, self._steered)
        edit = sb.Steer(self.vectors, self.strengths)
        sweeps["steering"] = self._sweep("steering", rows, edit, steered_positions(self.form))
        # The swaps choose the layer. Steering's own best layer would favour the real vector over the shuffled ones.
        layer = swap_effect(self.found.swaps).peak("PANL").layer
        edit = sb.Steer(self._vectors(self.sets.build, ["PANL"], self.settings.shuffles), self.strengths[-1])
        sweeps["shuffles"] = self._sweep("shuffles", rows, edit, ["PANL"], layers=[layer])

    def steer_first_token(self) -> None:
        """In a one-token answer the first token is also the last, so those neither build the vectors nor are tested."""
        sets, positions = self.sets, ["first answer"]
        build, test = (pool[sets.has_long_answer[pool]] for pool in (sets.build, sets.test))
        vectors = self._vectors(build, positions)
        if vectors is None or not all(len(sets.group(test, high)) for high in (True, False)):
            self.found.skipped["steering at the answer's first token"] = "too few answers have two tokens or more"
            return
        rows, edit = sets.halves("steering", test, self._steered), sb.Steer(vectors, self.strengths)
        self.found.sweeps["steering-first"] = self._sweep("steering-first", rows, edit, positions)

    @property
    def _steered(self) -> int:
        return steered_trials(self.context, self.form)
