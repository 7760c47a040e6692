"""`sb.extract`: plan a store, or find what an existing one lacks, and run the jobs."""

import logging
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.activations.extractor import Extractor
from streambank.activations.layout import NewTrials
from streambank.activations.matching import require_same_rows, rows_lacking
from streambank.activations.tokenizer_check import require_same_tokenizer, tokenizer_id
from streambank.errors import DamagedStoreError, StreambankError, size_text
from streambank.inputs.positions import PositionsLike, labelled_tokens
from streambank.inputs.prompts import Prompting
from streambank.interventions.edits.base import Fixed
from streambank.interventions.grid import as_list
from streambank.layers import SITE_DIMS, site_names
from streambank.models import layer_labels, model_attrs, model_settings, open_model
from streambank.options import JobOptions, takes_options
from streambank.store import appends, geometry
from streambank.store.datasets import open_store
from streambank.store.files import Location, files_at
from streambank.store.plan import Plan
from streambank.store.store import Store
from streambank.workers.executors.placement import Placement
from streambank.workers.model.sites import EMBED, Part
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
    sites: Iterable[str] | str = ("resid",),
    all_tokens: bool | None = None,
    edits: Fixed | Iterable[Fixed] | None = None,
    allow_other_model: bool = False,
    append: bool = False,
    dry_run: bool = False,
    **options: Unpack[JobOptions],
) -> xr.Dataset:
    """Store the residual stream at `positions` and, unless `all_tokens=False`, at every token.

    `sites` are "resid", "attn", "mlp", "heads", "neurons" and "pattern"; the last five are kept only at `positions`.
    `model` is a hub name, a folder or a loaded model. Called again, it does only what is missing; `append=True` adds
    the rows that the store lacks. `edits` are held in every pass, and the store has what the next block receives.
    `dry_run=True` writes nothing, and gives the trials with the estimate in `attrs`.
    """
    placement, prompting, named = Placement.of(options), Prompting(options), labelled_tokens(positions)
    rows, store = prompting.read(rows), Store.find(out)
    spec, words = open_model(model, options, out)
    numbers = sorted({spec.site(layer).number for layer in as_list(range(spec.n_layers) if layers is None else layers)})
    if not numbers:
        raise StreambankError("`layers` is empty. Name at least one, or leave it out for all.")
    sizes = _site_sizes(spec, site_names(sites), numbers, all_tokens)
    all_tokens = "resid" in sizes if all_tokens is None else all_tokens
    prompts = prompting.build(rows, words, spec)
    _require_free_names(sizes, prompts.labels)
    extractor = Extractor(spec, placement, words, edits, allow_other_model)
    edit_attrs: dict[str, Any] = {"edits": []}
    if edits:
        fixed, scope = extractor.plan_edits(prompts.table(spec, named).assign_attrs(prompting.attrs))
        edit_attrs = {"edits": [each.record() for each in fixed], **scope.attrs}
    settings = {
        "edits": edit_attrs["edits"],
        **model_settings(spec),
        **{"positions": list(named.items()), "layers": numbers, "sites": list(sizes), "all_tokens": all_tokens},
        **prompting.settings(words),
    }
    attrs = model_attrs(spec) | {
        "tokenizer": words.source.name_or_path,
        "vocabulary": words.vocabulary,
        "tokenizer_id": tokenizer_id(words),
        **prompting.attrs,
        **edit_attrs,
        "positions": named,
        "sites": list(sizes),
        "versions": {name: version(name) for name in ("streambank", "torch", "transformers")},
    }
    blocks = sum(layer != EMBED.number for layer in numbers)
    shape = geometry.Shape(len(numbers), len(named), spec.hidden, blocks if all_tokens else None, sizes)
    trials, new = NewTrials(prompts, spec, named, shape), None
    if store:
        store.plan.require_same(store.url, "activations", settings)
        if append:
            require_same_tokenizer(store, prompting, words, spec)
        new = store.steadily(partial(_trials_to_add, store, trials, append))
    estimate = _announce(_lengths_left(store, new) if store else prompts.lengths, shape, spec, out)
    if dry_run:
        return (
            prompts.table(spec, named)
            .assign_coords(layer=layer_labels(numbers))
            .assign_attrs(attrs | estimate, weight_bytes=spec.weight_bytes(), site_sizes=sizes)
        )
    store = store or Store.create(out, *trials.begin(Plan("activations", settings, attrs, {}, [])))
    if new:
        _append(store, new, extractor)
    else:
        extractor.finish(store)
    return open_store(out)


def _site_sizes(
    spec: ModelSpec, sites: list[str], layers: list[int], all_tokens: bool | None
) -> dict[str, dict[str, int]]:
    """Each site's sizes. Only the residual stream has an "embed" layer, or is kept at every token."""
    blocks = [layer for layer in layers if layer != EMBED.number]
    if all_tokens and "resid" not in sites:
        raise StreambankError("all_tokens=True keeps every token of 'resid' alone. Add that site, or leave it out.")
    if (blocks != layers and "resid" not in sites) or (not blocks and sites != ["resid"]):
        raise StreambankError("'embed' is a layer of 'resid' alone. Give the other sites the numbers of blocks.")
    return {name: spec.shape(Part.named(name), blocks) for name in sites}


def _require_free_names(sites: Iterable[str], labels: Iterable[str]) -> None:
    if taken := sorted({name for site in sites for name in (site, *SITE_DIMS[site])} & set(labels)):
        raise StreambankError(f"A store of these sites needs the name {taken[0]!r}. Give that column another.")


def _trials_to_add(store: Store, asked: NewTrials, append: bool) -> NewTrials | None:
    """Those of the trials that are to be appended. Without `append`, the store must hold exactly these."""
    if store.plan.batches == [asked.batch]:
        return None
    if not append:
        require_same_rows(store, asked.prompts)
        return None
    lacking = rows_lacking(store, asked.prompts)
    if not len(lacking):
        return None
    if not store.whole:
        raise StreambankError(f"{store.url} is unfinished. Finish it with the call that began it, then append.")
    return asked.only(lacking)


def _lengths_left(store: Store, new: NewTrials | None) -> np.ndarray:
    """The lengths of the trials that this call will compute."""
    if new and not new.is_pending_in(store):
        return new.prompts.lengths
    plan = store.plan.with_pending() if new else store.plan
    lengths = store.table_array("n_tokens", plan)[:]
    left = np.ones(len(lengths), bool)
    for job in store.committed(plan):
        left[slice(*plan.jobs[job]["trials"])] = False
    return lengths[left]


def _announce(lengths: np.ndarray, shape: geometry.Shape, spec: ModelSpec, out: Location) -> dict[str, int]:
    """Say what is left to do, and refuse what the disk can't hold."""
    needed, files = int(shape.values(lengths) * BYTES_PER_VALUE[spec.dtype]), files_at(out)
    log.info(f"To extract: {len(lengths):,} trials, {lengths.sum():,} tokens, about {size_text(needed)}")
    if needed > files.free_bytes():
        raise StreambankError(
            f"The store needs about {size_text(needed)}, and the disk has {size_text(files.free_bytes())} free. "
            "Use all_tokens=False, fewer sites, layers or rows, or another disk."
        )
    return {"trials": len(lengths), "tokens": int(lengths.sum()), "estimated_bytes": needed}


def _append(store: Store, new: NewTrials, extractor: Extractor) -> None:
    """Compute the trials beside the store, which stays finished, and then add them to it in one step."""
    count, batches = appends.trial_count(store), len(store.plan.batches)
    extractor.finish(store)  # which does nothing, unless files have been lost
    begun = False
    while new.batch not in store.plan.batches[batches:]:  # each step may find that another program has moved first
        if new.is_pending_in(store):
            appends.require_trials(store, count)
            begun = True
            _continue_append(store, new, extractor)
        elif begun:
            raise StreambankError(
                f"Another append to {store.url} has replaced this one. Let it finish, then run this call again."
            )
        else:
            pending = store.steadily(lambda: new.pending(store))
            appends.require_trials(store, count)
            appends.begin(store, pending)
    store.finish()


def _continue_append(store: Store, new: NewTrials, extractor: Extractor) -> None:
    generation = store.generation
    store.finish()
    numbers = appends.jobs_to_do(store)
    if store.generation != generation:
        return
    if not numbers:
        appends.commit(store, new.batch, lambda: new.table_after(store))
        return
    try:
        extractor.run(
            store, store.plan.with_pending(), numbers, lambda: new.after(store).table(new.spec, new.positions)
        )
    except DamagedStoreError:
        if not store.refresh():  # an append that replaces this one deletes what its jobs read
            raise
    store.refresh()
