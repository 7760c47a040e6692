"""`sb.extract`: plan a store, or find what an existing one lacks, and run the jobs."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.errors import StreambankError, size_text
from streambank.inputs.labels import join_labels, trial_labels
from streambank.inputs.positions import LACKING, PositionsLike, labelled
from streambank.inputs.prompts import Prompting, Prompts, token_rows
from streambank.models import layer_labels, model_attrs, open_model
from streambank.options import (
    JobOptions,
    takes_options,
)
from streambank.store import geometry
from streambank.store.damage import jobs_to_do
from streambank.store.datasets import lazy, open_store
from streambank.store.files import Location, files_at
from streambank.store.plan import Plan, digest
from streambank.store.store import Store
from streambank.workers.engine.runs import EMBED, common_prefix
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.jobs.extract import ExtractJob
from streambank.workers.model.spec import ModelSpec

log = logging.getLogger("streambank")
BYTES_PER_VALUE = {"bfloat16": 1.75, "float16": 2.1, "float32": 3.7}


@takes_options
def extract(
    model: Any,
    rows: Any,
    *,
    out: Location,
    positions: PositionsLike = ("tokens[-1]",),
    layers: Iterable[int | str] | int | str | None = None,
    all_tokens: bool = True,
    append: bool = False,
    dry_run: bool = False,
    **options: Unpack[JobOptions],
) -> xr.Dataset:
    """Store the residual stream at `positions` and, unless `all_tokens=False`, at every token.

    `model` is a hub name, a folder or a loaded model. Called again, it does only what is missing; `append=True` adds
    other rows to the store. `dry_run=True` writes nothing, and gives the trials with the estimate in `attrs`.
    """
    placement, prompting, named = Placement.of(options), Prompting(options), labelled(positions)
    rows, store = prompting.read(rows), Store.find(out)
    spec, words = open_model(model, options)
    asked = (
        range(spec.n_layers)
        if layers is None
        else layers
        if isinstance(layers, Iterable) and not isinstance(layers, str)
        else [layers]
    )
    numbers = sorted({spec.layer(layer) for layer in asked})
    if not numbers:
        raise StreambankError("`layers` is empty. Name at least one, or leave it out for all.")
    prompts = prompting.build(rows, words, spec)
    settings = {
        **{name: getattr(spec, name) for name in ("revision", "dtype")},
        **{"positions": list(named.items()), "layers": numbers, "all_tokens": all_tokens},
        **prompting.settings(words),
    }
    attrs = model_attrs(spec) | {
        "tokenizer": words.source.name_or_path,
        **prompting.attrs,
        "positions": named,
        "versions": {name: version(name) for name in ("streambank", "torch", "transformers")},
    }
    blocks = sum(layer != EMBED for layer in numbers)
    shape = geometry.Shape(len(numbers), len(named), spec.hidden, blocks if all_tokens else None)
    request = _Request(prompts, spec, named, shape, Plan("activations", settings, attrs, {}, []))
    if store:
        store.plan.require_same(store.url, "activations", settings)
    if store and not request.adds_to(store, append):
        lengths, planned = _lengths_left(store), None
    else:
        lengths, planned = prompts.lengths, request.plan(store)
    estimate = _announce(lengths, shape, spec, out)
    if dry_run:
        return (
            prompts.table(spec, named)
            .assign_coords(layer=layer_labels(numbers))
            .assign_attrs(attrs | estimate, weight_bytes=spec.weight_bytes())
        )
    if store and planned:
        store.revise(*planned)
    elif planned:
        Store.create(out, *planned)
    run_extraction(Store(out), spec, placement)
    return open_store(out)


def _lengths_left(store: Store) -> np.ndarray:
    lengths = store.table_array("n_tokens")[:]
    left = np.ones(len(lengths), bool)
    for job in store.committed():
        left[slice(*store.plan.jobs[job]["trials"])] = False
    return lengths[left]


def _announce(lengths: np.ndarray, shape: geometry.Shape, spec: ModelSpec, out: Location) -> dict[str, int]:
    """Say what is left to do, and refuse what the disk can't hold."""
    needed, files = int(shape.values(lengths) * BYTES_PER_VALUE[spec.dtype]), files_at(out)
    log.info(f"To extract: {len(lengths):,} trials, {lengths.sum():,} tokens, about {size_text(needed)}")
    if needed > files.free_bytes():
        raise StreambankError(
            f"The store needs about {size_text(needed)}, and the disk has {size_text(files.free_bytes())} free. "
            "Use all_tokens=False, fewer layers or rows, or another disk."
        )
    return {"trials": len(lengths), "tokens": int(lengths.sum()), "estimated_bytes": needed}


@dataclass(frozen=True)
class _Request:
    """Tokenised rows, and how they would lie in a store."""

    prompts: Prompts
    spec: ModelSpec
    positions: Mapping[str, str]
    shape: geometry.Shape
    blank: Plan

    @property
    def batch(self) -> str:
        labels = {name: values.tolist() for name, values in self.prompts.labels.items()}
        return f"{digest([self.prompts.ids.tolist(), self.prompts.spans.tolist()])}-{digest(labels)}"

    def adds_to(self, store: Store, append: bool) -> bool:
        """Whether these rows are to be appended. False if the store has them; an error if it has others."""
        batches, batch = store.plan.batches, self.batch
        if batches == [batch] or (append and batch in batches):
            return False
        if append and store.finished:
            return True
        if append:
            raise StreambankError(f"{store.url} is unfinished. Finish it with the call that began it, then append.")
        if [each.split("-")[0] for each in batches] == [batch.split("-")[0]]:
            raise StreambankError(
                f"{store.url} has these prompts with different labels. Use sb.add_labels, or choose another `out`."
            )
        raise StreambankError(
            f"{store.url} holds different rows or tokens ({store.plan.arrays['trial'].shape[0]:,} trials). "
            "Pass append=True to add these to it, or choose another `out`."
        )

    def plan(self, store: Store | None) -> tuple[Plan, xr.Dataset]:
        """The plan and the table with these rows at the end."""
        new = prompts = self.prompts
        old_starts = np.empty(0, np.int64)
        if store:
            old = open_store(store.url)
            spans = np.concatenate([np.stack([old.span_start, old.span_stop], -1), new.spans])
            labels = join_labels(trial_labels(old), new.labels, (old.sizes["trial"], len(new)))
            prompts, old_starts = (
                Prompts(token_rows(old) + new.tokens, new.span_names, spans, labels),
                old.packed_start.values,
            )
        table = prompts.table(self.spec, self.positions)
        index = table.token_index.values[len(old_starts) :]
        if lacking := int((index == LACKING).any(1).sum()):
            log.warning(f"{lacking:,} of {len(new):,} trials lack a position; analyses will leave them out.")
        prefix = common_prefix(prompts.tokens) if len(prompts) > 1 else 0
        needed = new.lengths if self.shape.token_layers is not None else np.where(index == LACKING, 0, index).max(1) + 1
        work = np.maximum(needed - prefix, 1)
        base = store.plan if store else replace(self.blank, arrays=geometry.empty_arrays(self.shape, new.lengths, work))
        arrays, jobs, starts = geometry.add_trials(base.arrays, self.shape, new.lengths, work)
        starts, layers = np.concatenate([old_starts, starts]), base.settings["layers"]
        table = table.assign_coords(layer=layer_labels(layers), packed_start=("trial", starts))
        if "tokens/embed" in arrays:
            table = table.assign_coords(_packed_coords(starts, prompts.lengths, layers))
        jobs = [*base.jobs, *({**job, "prefix": prefix} for job in jobs)]
        return replace(base, arrays={**base.arrays, **arrays}, jobs=jobs, batches=[*base.batches, self.batch]), table


@dataclass(frozen=True)
class _PackedIndex:
    """`packed_trial` or `packed_token`, computed a block at a time."""

    starts: np.ndarray
    lengths: np.ndarray
    of_trial: bool
    shape: tuple[int]
    ndim = 1
    dtype = np.dtype("int32")

    def __getitem__(self, key: tuple[slice]) -> np.ndarray:
        packed = np.arange(*key[0].indices(self.shape[0]))
        trial = np.searchsorted(self.starts, packed, "right") - 1
        token = packed - self.starts[trial]
        return np.where(token < self.lengths[trial], trial if self.of_trial else token, -1).astype(self.dtype)


def _packed_coords(starts: np.ndarray, lengths: np.ndarray, layers: list[int]) -> dict[str, Any]:
    shape, content = (int(starts[-1] + lengths[-1]),), [starts.tolist(), lengths.tolist()]
    coords: dict[str, Any] = {"tokens:layer": np.array([layer for layer in layers if layer != EMBED], np.int64)}
    for name in ("packed_trial", "packed_token"):
        index = _PackedIndex(starts, lengths, name == "packed_trial", shape)
        coords[f"tokens:{name}"] = "tokens:packed", lazy(index, (1 << 20,), [name, content])
    return coords


def run_extraction(store: Store, spec: ModelSpec, placement: Placement) -> None:
    """Run the jobs that a store lacks, from its own plan, and finish it."""
    table = {name: store.table_array(name) for name in ("token_id", "token_index", "n_tokens")}
    lengths, jobs = table["n_tokens"][:], []
    for number in jobs_to_do(store):
        job = store.plan.jobs[number]
        trials = range(*job["trials"])
        run = ExtractJob(
            number, trials, job["packed"], store.plan.settings["layers"], job["prefix"], store.writer, table
        )
        jobs.append(Job(run, cost=int(lengths[trials].sum())))
    placement.run(jobs, "extract", "tokens", model=spec, stores=[store.writer])
    store.finish()
