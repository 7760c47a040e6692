"""How tokenised rows lie in a store: its plan and its table, when it is begun and when it is appended to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from streambank.inputs.positions import LACKING
from streambank.inputs.tokenised import Prompts
from streambank.models import layer_labels
from streambank.store import geometry
from streambank.store.datasets import dataset_of, lazy
from streambank.store.plan import Plan, digest
from streambank.store.shards import ArraySpec
from streambank.store.store import Store
from streambank.store.tables import SHARD_VALUES, with_table
from streambank.workers.engine.prefixes import shared_with_previous
from streambank.workers.engine.runs import Run, common_prefix
from streambank.workers.model.sites import EMBED
from streambank.workers.model.spec import ModelSpec

JOB_TABLE = ["token_id", "token_index", "n_tokens"]  # what a job reads of the table


@dataclass(frozen=True)
class NewTrials:
    """Tokenised rows that are to go at the end of a store."""

    prompts: Prompts
    spec: ModelSpec
    positions: Mapping[str, str]
    shape: geometry.Shape

    @cached_property
    def batch(self) -> str:
        """A hash of the tokens, a dash, and a hash of the labels."""
        labels = {name: values.tolist() for name, values in self.prompts.labels.items()}
        return f"{digest([self.prompts.ids.tolist(), self.prompts.spans.tolist()])}-{digest(labels)}"

    def only(self, rows: np.ndarray) -> "NewTrials":
        return replace(self, prompts=self.prompts.take(rows))

    def is_pending_in(self, store: Store) -> bool:
        """Whether the store's pending append computes these tokens. Labels join the store only when that ends."""
        pending = store.plan.pending
        return pending is not None and pending.batches[0].split("-")[0] == self.batch.split("-")[0]

    def begin(self, blank: Plan) -> tuple[Plan, xr.Dataset]:
        """The plan and the table of a store of these trials alone."""
        table = self.prompts.table(self.spec, self.positions)
        plan = self._planned(blank, self.prompts, table)
        return plan, self._with_places(table, plan)

    def pending(self, store: Store) -> Plan:
        """An append of these trials, with what its jobs read of the table in place."""
        prompts = self.after(store)
        table = prompts.table(self.spec, self.positions)
        plan = self._planned(store.plan.part(), prompts, table, store.plan.arrays)
        return with_table(store.files, plan, xr.Dataset({name: table[name].variable for name in JOB_TABLE}))

    def table_after(self, store: Store) -> xr.Dataset:
        """The rest of the store's table, once its pending append has added these trials."""
        table = self.after(store).table(self.spec, {})
        return self._with_places(table, store.plan.with_pending()).drop_vars(JOB_TABLE, errors="ignore")

    def after(self, store: Store) -> Prompts:
        """The store's prompts, followed by these."""
        return Prompts.of(dataset_of(store)).join(self.prompts)

    def _planned(
        self, blank: Plan, prompts: Prompts, table: xr.Dataset, arrays: Mapping[str, ArraySpec] | None = None
    ) -> Plan:
        """The jobs of these trials, and the arrays grown by them. `prompts` and `table` have the earlier ones too."""
        lengths = self.prompts.lengths
        index = table.token_index.values[-len(lengths) :]
        prefix = common_prefix(prompts.tokens) if len(prompts) > 1 else 0
        needed = lengths if self.shape.token_layers is not None else np.where(index == LACKING, 0, index).max(1) + 1
        spared = shared_with_previous([Run(tokens) for tokens in self.prompts.tokens])
        work = np.maximum(needed - np.maximum(spared, prefix), 1)
        arrays = arrays or geometry.empty_arrays(self.shape, lengths, work)
        grown, jobs = geometry.add_trials(arrays, self.shape, lengths, work)
        return replace(blank, arrays=grown, jobs=[job | {"prefix": prefix} for job in jobs], batches=[self.batch])

    def _with_places(self, table: xr.Dataset, plan: Plan) -> xr.Dataset:
        """The table, with the layers, heads and neurons, and with where each token lies in the packed group."""
        lengths, layers = table.n_tokens.values.astype(np.int64), plan.settings["layers"]
        starts = geometry.packed_starts(plan.jobs, lengths)
        table = table.assign_coords(layer=layer_labels(layers), packed_start=("trial", starts))
        for sizes in self.shape.sites.values():  # so that a selection of heads or neurons keeps their numbers
            table = table.assign_coords({dim: np.arange(sizes[dim]) for dim in ("head", "neuron") if dim in sizes})
        return table.assign_coords(_packed_coords(starts, lengths, layers)) if "tokens/embed" in plan.arrays else table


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


def _packed_coords(starts: np.ndarray, lengths: np.ndarray, layers: Sequence[int]) -> dict[str, Any]:
    shape, content = (int(starts[-1] + lengths[-1]),), [starts.tolist(), lengths.tolist()]
    coords: dict[str, Any] = {"tokens:layer": np.array([layer for layer in layers if layer != EMBED.number], np.int64)}
    for name in ("packed_trial", "packed_token"):
        index = _PackedIndex(starts, lengths, name == "packed_trial", shape)
        coords[f"tokens:{name}"] = "tokens:packed", lazy(index, (SHARD_VALUES,), [name, content])
    return coords
