"""How a sweep's cells are computed: exactly, from gradients, or by a screen that uses both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, listing
from streambank.interventions.edits.base import Planned
from streambank.interventions.plans import Work
from streambank.interventions.screening import screen
from streambank.interventions.sweep_jobs import SweepJobs
from streambank.store.files import Location
from streambank.workers.executors.placement import Placement
from streambank.workers.jobs.readouts import PreparedReadout
from streambank.workers.jobs.results import Results, Summary
from streambank.workers.model.spec import ModelSpec

METHODS = ("exact", "gradient", "screen")


@dataclass(frozen=True)
class Method:
    name: str
    steps: int
    top: int
    seed: int

    def check(self, swept: Planned, readouts: Sequence[PreparedReadout], generates: bool) -> None:
        if self.name not in METHODS:
            raise StreambankError(f"There is no method {self.name!r}. Use one of: {listing(METHODS)}.")
        if not all(isinstance(each, Integral) for each in (self.steps, self.top)) or self.steps < 0 or self.top < 1:
            raise StreambankError("`steps` is a whole number from 0 up, and `top` one from 1 up.")
        if self.name == "exact":
            if self.steps:
                raise StreambankError("`steps` is for estimates. Give method='gradient' or 'screen' too.")
            return
        refused = [type(each).__name__ for each in readouts if each.compares]  # its slope at the clean pass is 0
        refused += ["Generated text"] if generates else []
        refused += [] if swept.is_estimable else [f"This {swept.name}"]
        if refused:
            raise StreambankError(f"{refused[0]} can't be estimated from a gradient. Use method='exact'.")

    @property
    def attrs(self) -> Mapping[str, object]:
        if self.name == "exact":
            return {}
        return {"method": self.name, "steps": self.steps} | (
            {"top": self.top, "seed": self.seed} if self.name == "screen" else {}
        )

    def first_work(self, work: Work) -> Work:
        return work if self.name == "exact" else replace(work, gradient_steps=self.steps)

    def compute(
        self,
        results: Results,
        jobs: SweepJobs,
        placement: Placement,
        out: Location | None,
        model: ModelSpec,
        summary: Summary,
    ) -> xr.Dataset:
        if self.name == "exact":
            return results.compute(jobs.at, placement, out, "tokens", model=model, summary=summary)
        cells = results.variables["top_token"][0]

        def marked(result: xr.Dataset, report: xr.Dataset) -> xr.Dataset:
            """`exact` is a coordinate, so that it stays with any variable that is taken from the result."""
            found = summary(result.assign_coords(exact=report.exact.variable))
            return found.assign(report.drop_vars("exact").data_vars)

        if self.name == "gradient":
            none = xr.Dataset({"exact": (cells[1:], np.zeros([results.table.sizes[dim] for dim in cells[1:]], bool))})
            return results.compute(jobs.at, placement, out, "tokens", model=model, summary=lambda r: marked(r, none))

        def run(chosen: np.ndarray) -> xr.Dataset:
            own = jobs.of_cells(chosen)
            return replace(results, block=own.block).compute(own.at, placement, None, "tokens", model=model)

        @cache
        def screened() -> xr.Dataset:
            with_edited = replace(results, variables={**results.variables, "is_edited": (cells, "int8")})
            estimates = with_edited.compute(jobs.at, placement, None, "tokens", model=model)
            names = [name.removeprefix("null_") for name in results.variables if name.startswith("null_")]
            return screen(estimates, run, names, self.top, self.seed)

        return results.keep(screened, out, lambda result: marked(result, screened().drop_vars(results.variables)))
