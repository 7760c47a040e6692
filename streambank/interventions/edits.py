"""The four edits. Each checks itself against a sweep, and says what the workers are to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.sites import model_id, with_trial_dim
from streambank.errors import StreambankError, listing
from streambank.inputs.positions import Layout
from streambank.inputs.prompts import token_rows
from streambank.interventions.donors import DonorSource
from streambank.interventions.grid import Layers, Positions, as_list
from streambank.provenance import stores_behind
from streambank.store.fingerprints import fingerprint
from streambank.store.store import ShardWriter
from streambank.workers.engine.runs import EMBED
from streambank.workers.jobs import edits as worker
from streambank.workers.model.spec import ModelSpec


@dataclass(frozen=True)
class Setting:
    """The sweep that an edit is part of."""

    spec: ModelSpec
    trials: xr.Dataset
    layout: Layout
    layers: Any
    positions: Any
    from_rows: Callable[[Any], xr.Dataset]

    def grid(self) -> tuple[Layers, Positions]:
        return Layers.parse(self.layers, self.spec), Positions.parse(self.positions, self.layout)


@dataclass(frozen=True)
class Planned:
    layers: Layers
    positions: Positions | None  # None for a knockout
    present: np.ndarray  # (trial, position): whether the edit can be made
    first: np.ndarray  # (trial, position): the first token that it changes
    for_job: Callable[[slice, slice], worker.WorkerEdit]  # from a job's trials and positions
    settings: dict[str, Any]
    sites: Callable[[int, int], list[np.ndarray]]
    marks: Callable[[int], Sequence[np.ndarray]] = lambda _: ()
    coords: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    built_from: Sequence[str] = ()
    reads: Sequence[ShardWriter] = ()


def checked_vectors(values: Any, spec: ModelSpec) -> xr.DataArray:
    """Vectors for this model, with no dimensions but layer, position and hidden."""
    values = values.resid if isinstance(values, xr.Dataset) and "resid" in values else values
    if not isinstance(values, xr.DataArray):
        values = np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, np.float32)
        if values.ndim > 1:
            raise StreambankError(
                f"The vectors have shape {values.shape}, with unnamed axes. Give one vector of {spec.hidden}, or a "
                "DataArray with the dimensions layer, position and hidden."
            )
        values = xr.DataArray(values if values.ndim else np.full(spec.hidden, values), dims="hidden")
    if values.sizes.get("hidden") != spec.hidden or set(values.dims) - {"layer", "position", "hidden"}:
        hint = " To give each trial its own, use sb.Replace(source, donors=...)." * ("trial" in values.dims)
        raise StreambankError(
            f"The vectors have shape {dict(values.sizes)}; this model needs hidden={spec.hidden}, with at most "
            f"layer and position besides.{hint}"
        )
    own = (
        values.model_id.item() == spec.id
        if "model_id" in values.coords
        else values.attrs.get("revision") in (None, spec.revision)
    )
    if not own:
        raise StreambankError(
            f"The vectors come from another model than {spec.name}. Build them from its own activations."
        )
    return values.compute()


def vector_at(vectors: xr.DataArray, layer: int, names: Sequence[str]) -> np.ndarray:
    """The vector for a layer, and for the first of `names` that the vectors have."""
    at = {}
    for dim, wanted in (("layer", ["embed" if layer == EMBED else layer]), ("position", names)):
        if dim in vectors.dims:
            labels = vectors[dim].values.tolist()
            found = next((label for label in wanted if label in labels), None)
            if found is None or labels.count(found) > 1:
                raise StreambankError(
                    f"The vectors have no single {dim} {wanted[0]!r}; they have {listing(labels, 70)}. "
                    f"Use those, or select one with .sel({dim}=...) to apply it at each."
                )
            at[dim] = labels.index(found)
    vector = vectors.variable.isel(at).values.astype(np.float32)
    if not np.isfinite(vector).all():
        raise StreambankError(
            f"The vector for layer {layer} and {listing(names[:1])} holds NaN or inf. Build it again."
        )
    return vector


def _fixed_values(values: Any, setting: Setting, make: Callable[[Any], worker.WorkerEdit], **more: Any) -> Planned:
    """The plan of an edit that has one vector per site for all trials."""
    vectors, (layers, positions) = checked_vectors(values, setting.spec), setting.grid()
    cells = list(zip(positions.labels.tolist(), positions.groups))
    table = {}
    for layer in {layer for group in layers.groups for layer in group}:
        shared = None if "position" in vectors.dims else vector_at(vectors, layer, ())
        table[layer] = [
            [vector_at(vectors, layer, [e, label]) if shared is None else shared for e in group]
            for label, group in cells
        ]
    return Planned(
        layers,
        positions,
        positions.present(),
        positions.first(),
        lambda _, part: make({layer: row[part] for layer, row in table.items()}),
        {
            "vectors": fingerprint([vectors.values, *(vectors[dim].values for dim in vectors.dims)]),
            **more.pop("settings", {}),
        },
        positions.tokens,
        built_from=vectors.built_from.item().split() if "built_from" in vectors.coords else (),
        **more,
    )


@dataclass(frozen=True, eq=False)
class Steer:
    """Add `strength` times the vector. `during_generation` also adds it at each generated token."""

    vectors: Any
    strength: float | Sequence[float] = 1.0
    during_generation: bool = False

    def plan(self, setting: Setting) -> Planned:
        strengths = [float(each) for each in as_list(self.strength)]
        if not strengths or not np.isfinite(strengths).all() or len(set(strengths)) < len(strengths):
            raise StreambankError(f"strength is {self.strength!r}. Give a number, or a list of distinct numbers.")
        return _fixed_values(
            self.vectors,
            setting,
            lambda table: worker.Add(table, strengths, self.during_generation),
            coords={"strength": strengths},
            settings={"strength": strengths, "during_generation": self.during_generation},
        )


@dataclass(frozen=True, eq=False)
class Replace:
    """Overwrite with `source`: means, or 0. With `donors`, overwrite with those trials of the dataset `source`."""

    source: Any
    donors: Any = None

    def plan(self, setting: Setting) -> Planned:
        if self.donors is None:
            return _fixed_values(self.source, setting, worker.Put)
        layers, positions = setting.grid()
        source = DonorSource(self.source, self.donors, setting.trials, setting.spec, layers, positions)
        return Planned(
            layers,
            positions,
            positions.present() & source.present,
            positions.first(),
            lambda trials, part: worker.Swap(source.slice(trials, part)),
            {"donors": source.fingerprint},
            positions.tokens,
            coords=source.coords,
            attrs=getattr(self.donors, "attrs", {}),
            reads=stores_behind(self.source),
        )


@dataclass(frozen=True, eq=False)
class Restore:
    """Replace a span's token embeddings by their means over `calibration`, then put back the clean activation.

    The mean is by place in the span; places that fewer than `min_trials` trials reach get the mean of all places.
    """

    span: str
    calibration: Any
    min_trials: int = 5

    def plan(self, setting: Setting) -> Planned:
        layers, positions = setting.grid()
        others = self.calibration if isinstance(self.calibration, xr.Dataset) else setting.from_rows(self.calibration)
        others = with_trial_dim(others)
        model_id(others, setting.trials)
        spans = [
            ids[a:b]
            for ids, a, b in zip(token_rows(others), *Layout.of(others).spans_first().locate(self.span))
            if b > a
        ]
        start, stop = setting.layout.spans_first().locate(self.span)
        return Planned(
            layers,
            positions,
            positions.present() & (stop > start)[:, None],
            positions.first(),
            lambda *_: worker.Mend(spans, self.min_trials),
            {"span": self.span, "calibration": fingerprint(spans), "min_trials": self.min_trials},
            positions.tokens,
            lambda trial: [np.arange(start[trial], stop[trial])],
            built_from=others.prompt_id.values.tolist(),
        )


@dataclass(frozen=True, eq=False)
class Knockout:
    """Stop `query` attending to `key`, in all heads of `window` blocks from `layer - window // 2`.

    Each is a position or a list of them; `query="later"` is every token after the key. `window="all"` is one cell
    that covers every block. `spare=(query, key)` keeps those edges.
    """

    query: str | Sequence[str]
    key: str | Sequence[str]
    window: int | str = 1
    spare: tuple[str, str] | None = None

    def _layers(self, setting: Setting) -> Layers:
        depth = setting.spec.n_layers
        if self.window == "all":
            if setting.layers is not None:
                raise StreambankError("window='all' covers every block. Leave `layers` out.")
            return Layers(np.array(["all"], object), [list(range(depth))])
        if not isinstance(self.window, int) or self.window < 1:
            raise StreambankError(f"window is {self.window!r}. Give a number of blocks from 1 up, or 'all'.")
        layers, offsets = Layers.parse(setting.layers, setting.spec), np.arange(self.window) - self.window // 2
        if any(EMBED in group for group in layers.groups):
            raise StreambankError("'embed' has no attention to knock out. Use block numbers.")
        windows = [np.unique(np.add.outer(group, offsets).clip(0, depth - 1)).tolist() for group in layers.groups]
        return Layers(layers.labels, windows)

    def plan(self, setting: Setting) -> Planned:
        if setting.positions is not None:
            raise StreambankError("Knockout takes its tokens from `query` and `key`. Leave `positions` out.")
        if self.spare is not None and (isinstance(self.spare, str) or len(self.spare) != 2):
            raise StreambankError("`spare` is a pair: (query, key).")
        layout = setting.layout.spans_first()
        keys = [layout.locate(each) for each in as_list(self.key)]
        later = np.max([stop for _, stop in keys], 0), layout.lengths
        queries = [
            later if each == "later" and each not in layout.spans else layout.locate(each)
            for each in as_list(self.query)
        ]
        parts = [queries, keys, *([layout.locate(each) for each in as_list(side)] for side in self.spare or ((), ()))]
        present = np.all([stop > start for part in parts for start, stop in part], 0)
        reach = np.max([stop for _, stop in queries], 0) > np.min([start for start, _ in keys], 0)
        if not (present & reach).any():
            raise StreambankError(
                f"No trial has an edge from {self.query!r} to {self.key!r}: a query attends only to keys "
                "at or before it. Swap them?"
            )
        first = np.min([start for start, _ in queries], 0)

        def marks(trial: int) -> list[np.ndarray]:
            return [
                np.array([t for start, stop in part for t in range(start[trial], stop[trial])], int) for part in parts
            ]

        settings = {"query": self.query, "key": self.key, "window": self.window, "spare": self.spare}
        block = worker.Block()
        return Planned(
            self._layers(setting),
            None,
            present[:, None],
            first[:, None],
            lambda *_: block,
            settings,
            lambda trial, _: [first[trial : trial + 1]],
            marks,
        )


Edit = Steer | Replace | Restore | Knockout
