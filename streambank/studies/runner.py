"""`streambank run`: check a whole study file, then run what its folder lacks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import streambank as sb
from streambank.analysis.probing.grid import ProbeGrid
from streambank.analysis.sites import as_dataset, site_values, stored_sites
from streambank.errors import StreambankError, listing
from streambank.interventions.grid import as_list
from streambank.interventions.registry import VectorKeys
from streambank.layers import SITE_DIMS
from streambank.options import ClusterOptions, JobOptions, PlacementOptions, pick
from streambank.store.datasets import lazy
from streambank.studies.outputs import Outputs, is_finished
from streambank.studies.schema import Probe, StudyFile, Sweep, beside, read_study
from streambank.studies.selections import select_sites
from streambank.workers.executors.placement import Placement
from streambank.workers.model.spec import commit_in


def run_study(
    path: Path, *, dry_run: bool = False, workers: int | None = None, address: str | None = None
) -> dict[str, Any]:
    study = read_study(path)
    rows = sb.read_rows(
        beside(path, study.data.source), needs=study.columns, **study.data.model_dump(exclude={"source"})
    )
    out = Outputs(study.out if "://" in study.out else path.parent / Path(study.out).expanduser())
    given = {name: getattr(study, name) for name in study.model_fields_set}
    options: dict[str, Any] = pick(given, JobOptions) | {"address": address}
    options["workers"] = study.workers if workers is None else workers
    model = beside(path, study.model)
    if study.confidence:
        return sb.confidence_study(
            model, rows, out=out.url, dry_run=dry_run, **study.confidence.model_dump(), **options
        )
    no_store = _Sections(path, study, None, options, dry_run)
    options |= study.extract.model_dump(exclude={"edits"}, exclude_none=True)
    options |= {"out": out.path("activations.zarr"), "edits": [each.fixed(no_store) for each in study.extract.edits]}
    need_model = ["activations", *(f"sweep-{name}" for name in study.sweeps)]
    if not dry_run and not all(is_finished(out.path(f"{name}.zarr")) for name in need_model):
        Placement.of(options).start_early()
    planned = sb.extract(model, rows, dry_run=True, **options)
    options["revision"] = commit_in(planned.attrs["revision"])  # so the hub is asked once, and can't change its answer
    found = {key: planned.attrs[key] for key in ("trials", "tokens", "estimated_bytes")}
    found |= _Sections(path, study, _with_blank_activations(planned), options, dry_run=True).check()
    if dry_run:
        return found
    sections = _Sections(path, study, sb.extract(model, rows, **options), options, dry_run=False)
    made = {"activations": out.path("activations.zarr")}
    for name, run in sections.all().items():
        made[name] = out.path(f"{name}.zarr")
        result = run(out=made[name])
        out.table(f"{name}.csv", result)
        out.figure(f"{name}.png", sb.plot(result))
    return made


def _with_blank_activations(trials: xr.Dataset) -> xr.Dataset:
    """The store as it will be, so that every section can be checked before any work."""
    blanks = {}
    for site, own in trials.attrs["site_sizes"].items():
        dims = ("trial", "layer", "position", *SITE_DIMS[site])
        shape = tuple({**trials.sizes, **own}[dim] for dim in dims)
        blanks[site] = dims, lazy(np.broadcast_to(np.float32(0), shape), shape, shape)
    return trials.assign(blanks).assign_attrs(edits=[])


class _Sections:
    """A study's probes and sweeps on its store, or in a dry run on blank activations. Its edits refer to it."""

    def __init__(
        self, path: Path, study: StudyFile, data: xr.Dataset | None, options: dict[str, Any], dry_run: bool
    ) -> None:
        self.path, self.study, self.data, self.dry_run = path, study, data, dry_run
        self.place, self.options = pick(options, ClusterOptions), options
        # On one machine, threads take a mean sooner than Ray's processes can import what it needs.
        self.place_of_means = self.place if Placement.of(options).on_cluster else {}
        self.swept = xr.Dataset()
        self.site: str | None = None
        self.rows: dict[str, np.ndarray] = {}
        for name, selection in study.selections.items():
            if data is not None:
                self.rows[name] = selection.rows(name, data, self.rows)

    def _selected(self, name: str | None) -> xr.Dataset:
        if self.data is None:
            raise StreambankError("The edits of `extract` come before any activations. Give their vectors as a `file`.")
        if name is not None and name not in self.rows:
            raise StreambankError(
                f"There is no selection {name!r}. Define it under `selections`, or use: {listing(self.rows)}."
            )
        return self.data if name is None else self.data.isel(trial=self.rows[name])

    def trials(self, selection: str | None) -> xr.Dataset:
        data = self._selected(selection)
        return data.drop_vars(stored_sites(data) if self.dry_run else [])

    def means(self, selection: str) -> xr.DataArray:
        data = self._selected(selection)
        if self.dry_run:
            return _stand_in(data, self.site)
        return sb.mean_activations(data, site=self.site, **self.place_of_means)

    def vectors(self, keys: VectorKeys) -> xr.DataArray:
        if set(keys) == {"file"}:
            return sb.load_vectors(beside(self.path, keys["file"]))
        if "high" not in keys or "low" not in keys or "file" in keys:
            raise StreambankError("Give vectors as the selections `high` and `low`, or as a `file` alone.")
        high, low = self._selected(keys["high"]), self._selected(keys["low"])
        if not self.dry_run:
            more = {name: value for name, value in keys.items() if name not in ("high", "low")}
            return sb.steering_vectors(high, low, site=self.site, **more, **self.place_of_means)  # type: ignore[arg-type]
        is_control = np.arange(1 + keys.get("shuffles", 0)) > 0
        with_controls = (
            _stand_in(high, self.site).expand_dims(vector=len(is_control)).assign_coords(control=("vector", is_control))
        )
        return with_controls if is_control.any() else _stand_in(high, self.site)

    def probe(self, name: str, layer: int | str, position: str) -> "sb.Probe | xr.DataArray":
        """One of the study's probes, fitted on all its trials at one site."""
        section = self.study.probes.get(name)
        if section is None or not isinstance(section.target, str):
            raise StreambankError(f"There is no probe {name!r} with one target. Define it under `probes`.")
        data = select_sites(self._selected(section.trials), [layer], [position])
        options = section.model_dump(
            include={"site", "groups", "penalties", "seed", "keep_massive", "gpu"}, exclude_none=True
        )
        kind = section.kind.get(section.target) if isinstance(section.kind, dict) else section.kind
        return (
            _stand_in(data, section.site)
            if self.dry_run
            else sb.fit_probe(data, section.target, kind=kind, **options, **self.place)
        )

    def all(self) -> dict[str, Callable[..., xr.Dataset]]:
        probes = {f"probe-{name}": partial(self._probe, section) for name, section in self.study.probes.items()}
        return probes | {f"sweep-{name}": partial(self._sweep, section) for name, section in self.study.sweeps.items()}

    def check(self) -> dict[str, Any]:
        found: dict[str, Any] = {"selections": {name: len(rows) for name, rows in self.rows.items()}}
        for name, run in self.all().items():
            try:
                found[name] = {key: value for key, value in run().attrs.items() if key in ("cells", "passes", "tokens")}
            except StreambankError as error:
                raise StreambankError(f"In {name}: {error}") from None
        return found

    def _probe(self, section: Probe, out: str | None = None) -> xr.Dataset:
        data = select_sites(self._selected(section.trials), section.layers, section.positions)
        options = section.model_dump(exclude={"target", "trials", "layers", "positions"}, exclude_none=True)
        if not self.dry_run:
            return sb.probe(data, section.target, out=out, **options, **self.place)
        options |= {name: as_list(options[name]) for name in ("covariates", "groups") if name in options}
        data = as_dataset(data, options.pop("site", None))
        design = {key: value for key, value in options.items() if key not in ("shuffles", "gpu", "keep_massive")}
        ProbeGrid(data, as_list(section.target), **design)
        return xr.Dataset(attrs={"cells": data.sizes["layer"] * data.sizes["position"]})

    def _sweep(self, section: Sweep, out: str | None = None) -> xr.Dataset:
        self.swept = self.trials(section.trials)
        options = section.model_dump(exclude={"trials", "edits", "measure", *section.kinds})
        options |= pick(self.options, PlacementOptions) | {"trust_remote_code": self.study.trust_remote_code}
        edits = [each.fixed(self) for each in section.edits]
        measure = {name: each.build(self) for name, each in section.measure.items()}
        edit = section.build(self)
        return sb.sweep(self.swept, edit, edits=edits, measure=measure, out=out, dry_run=self.dry_run, **options)


def _stand_in(data: xr.Dataset, site: str | None = None) -> xr.DataArray:
    """Vectors of the right shape, for a dry run."""
    return site_values(data, site).isel(trial=0, drop=True) + 1
