"""`streambank run`: check a whole study file, then run what its folder lacks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import streambank as sb
from streambank.analysis.probing.grid import ProbeGrid
from streambank.errors import StreambankError, listing
from streambank.interventions.grid import as_list
from streambank.store.datasets import lazy
from streambank.studies.outputs import Outputs
from streambank.studies.schema import Probe, StudyFile, Sweep, beside, read_study
from streambank.studies.selections import select_sites


def run_study(
    path: Path, *, dry_run: bool = False, workers: int | None = None, address: str | None = None
) -> dict[str, Any]:
    study = read_study(path)
    rows = sb.read_rows(beside(path, study.data.source), **study.data.model_dump(exclude={"source"}))
    out = Outputs(study.out if "://" in study.out else path.parent / Path(study.out).expanduser())
    place: dict[str, Any] = {"workers": workers or study.workers, "address": address}
    options = {**place, **study.model_dump(include={"dtype", "revision", "trust_remote_code", "gpus_per_worker"})}
    model = beside(path, study.model)
    if study.confidence:
        return sb.confidence_study(
            model, rows, out=out.url, dry_run=dry_run, **study.confidence.model_dump(), **options
        )
    options |= {"template": study.template, "out": out.path("activations.zarr"), **study.extract.model_dump()}
    planned = sb.extract(model, rows, dry_run=True, **options)
    found = {key: planned.attrs[key] for key in ("trials", "tokens", "estimated_bytes")}
    found |= _Steps(study, _with_blank_activations(planned), place).check()
    if dry_run:
        return found
    steps = _Steps(study, sb.extract(model, rows, **options), place)
    made = {"activations": out.path("activations.zarr")}
    for name, run in steps.all().items():
        made[name] = out.path(f"{name}.zarr")
        result = run(out=made[name])
        out.table(f"{name}.csv", result)
        out.figure(f"{name}.png", sb.plot(result))
    return made


def _with_blank_activations(trials: xr.Dataset) -> xr.Dataset:
    """The store as it will be, so that every section can be checked before any work."""
    shape = (*(trials.sizes[dim] for dim in ("trial", "layer", "position")), trials.attrs["hidden"])
    blank = lazy(np.broadcast_to(np.float32(0), shape), shape, shape)
    return trials.assign(resid=(("trial", "layer", "position", "hidden"), blank))


class _Steps:
    def __init__(self, study: StudyFile, data: xr.Dataset, place: dict[str, Any]) -> None:
        self.study, self.data, self.place = study, data, place
        self.rows: dict[str, np.ndarray] = {}
        for name, selection in study.selections.items():
            self.rows[name] = selection.rows(name, data, self.rows)

    def trials(self, name: str | None) -> xr.Dataset:
        if name is not None and name not in self.rows:
            raise StreambankError(
                f"There is no selection {name!r}. Define it under `selections`, or use: {listing(self.rows)}."
            )
        return self.data if name is None else self.data.isel(trial=self.rows[name])

    def all(self) -> dict[str, Callable[..., xr.Dataset]]:
        probes = {f"probe-{name}": partial(self.probe, section) for name, section in self.study.probes.items()}
        return probes | {f"sweep-{name}": partial(self.sweep, section) for name, section in self.study.sweeps.items()}

    def check(self) -> dict[str, Any]:
        found: dict[str, Any] = {"selections": {name: len(rows) for name, rows in self.rows.items()}}
        for name, run in self.all().items():
            try:
                found[name] = {
                    key: value for key, value in run(dry_run=True).attrs.items() if key in ("cells", "passes", "tokens")
                }
            except StreambankError as error:
                raise StreambankError(f"In {name}: {error}") from None
        return found

    def probe(self, section: Probe, out: str | None = None, dry_run: bool = False) -> xr.Dataset:
        data = select_sites(self.trials(section.trials), section.layers, section.positions)
        options = section.model_dump(exclude={"target", "trials", "layers", "positions"}, exclude_none=True)
        if not dry_run:
            return sb.probe(data, section.target, out=out, **options, **self.place)
        options |= {name: as_list(options[name]) for name in ("covariates", "groups") if name in options}
        ProbeGrid(
            data,
            as_list(section.target),
            **{key: value for key, value in options.items() if key not in ("shuffles", "gpu")},
        )
        return xr.Dataset(attrs={"cells": data.sizes["layer"] * data.sizes["position"]})

    def sweep(self, section: Sweep, out: str | None = None, dry_run: bool = False) -> xr.Dataset:
        trials = self.trials(section.trials)

        def summary(function: Callable[..., xr.DataArray], *names: str, **options: Any) -> xr.DataArray:
            groups = [self.trials(name) for name in names]
            return self.data.resid.isel(trial=0, drop=True) if dry_run else function(*groups, **options, **self.place)

        edit: Any
        if steer := section.steer:
            edit = sb.Steer(
                summary(sb.steering_vectors, steer.high, steer.low, scale=steer.scale),
                steer.strength,
                steer.during_generation,
            )
        elif section.replace and (donors := section.replace.donors):
            pool = self.trials(donors.pool)
            edit = sb.Replace(pool, sb.match_donors(trials, pool, **donors.model_dump(exclude={"pool"})))
            if dry_run and self.study.extract.all_tokens:  # the tokens that it may need are not there yet
                edit = sb.Replace(0)
        elif replace := section.replace:
            edit = sb.Replace(summary(sb.mean_activations, replace.means) if replace.means else replace.value)
        elif restore := section.restore:
            edit = sb.Restore(restore.span, self.trials(restore.calibration), restore.min_trials)
        elif section.knockout:
            edit = sb.Knockout(**section.knockout.model_dump())
        options = section.model_dump(include={"layers", "positions", "readout", "values", "generate", "stop"})
        options |= self.study.model_dump(include={"trust_remote_code", "gpus_per_worker"})
        return sb.sweep(trials, edit, out=out, dry_run=dry_run, **options, **self.place)
