"""A store's life: plan, write shards, commit jobs, finish.

Plans, records and shards are written once, and the first writer wins. A job that runs twice, or a second driver,
adopts what is there, so a record never describes bytes that a rival later replaces.
"""

import io
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store import makers, metadata
from streambank.store.files import SCRATCH, Files, Location, files_at
from streambank.store.plan import FORMAT, Plan, digest, read_record, receipts, write_record
from streambank.store.reader import StoredArray, table_key
from streambank.store.shards import ArraySpec, Index, Receipt, audit, encode_chunk, pack, shard_key, split_chunks

Blocks = Mapping[str, tuple[Index, np.ndarray]]  # by array: a shard's index and its values


@dataclass(frozen=True)
class ShardWriter:
    """What a job needs to write its share of a store. Small, since every job carries one."""

    files: Files
    salt: str
    arrays: Mapping[str, ArraySpec]

    def require_visible(self) -> None:
        if not self.files.read_ranges([("_records/plan-0.json", 0, 1)])[0]:
            raise StreambankError(
                f"A worker can't see {self.files.url}: the driver and the workers don't share that path. "
                "Use a disk that all nodes mount, or an s3:// or gs:// URL."
            )

    def existing(self, name: str, shard: Index) -> Receipt | None:
        """The receipt of the shard that is there, if every byte of it checks out."""
        key = shard_key(name, shard)
        try:
            data = self.files.read(key)
        except FileNotFoundError:
            return None
        tail = audit(self.arrays[name], data, self.salt + key)
        return Receipt(len(data), tail.checksum, tail.rows) if tail else None

    def put(self, name: str, shard: Index, chunks: Mapping[Index, bytes], rows: int = 0) -> dict[str, Receipt]:
        """Write a shard, or adopt a sound one that is there. A damaged one, or one with fewer rows, is replaced."""
        key = shard_key(name, shard)
        parts, receipt = pack(self.arrays[name], chunks, self.salt + key, rows)
        if self.files.write(key, parts):
            return {key: receipt}
        agreed = None
        while (found := self.existing(name, shard)) is None or found.rows < rows:
            if agreed is None:  # rivals agree on the new bytes first, then look again before they replace
                agreed = self.agree(digest([key, rows]), b"".join(parts))
            elif audit(self.arrays[name], agreed, self.salt + key):
                self.files.write(key, [agreed], replace=True)
                agreed = None
            else:
                self.files.delete(f"{SCRATCH}/agreed-{digest([key, rows])}")
                agreed = None
        return {key: found}

    def agree(self, topic: str, data: bytes) -> bytes:
        """The bytes that were first proposed on a topic."""
        key = f"{SCRATCH}/agreed-{topic}"
        return data if self.files.write(key, [data]) else self.files.read(key)

    def note_maker(self, engine: str, device: str) -> None:
        """Record what computed a job. Call it before the job commits."""
        makers.note_maker(self.files, 0, engine, device)

    def commit(self, job: int, shards: Mapping[str, Receipt]) -> None:
        """Record a job as complete. Its shards are already durable."""
        write_record(self.files, f"job-{job}", shards)

    def commit_blocks(self, job: int, blocks: Blocks) -> None:
        """Write a job's small results, all taken from one run of it, and commit them."""
        buffer = io.BytesIO()
        np.savez(buffer, *(values for _, values in blocks.values()), allow_pickle=False)
        agreed = np.load(io.BytesIO(self.agree(f"job-{job}", buffer.getvalue())), allow_pickle=False)
        written: dict[str, Receipt] = {}
        for (name, (shard, _)), values in zip(blocks.items(), agreed.values()):
            written |= self.put(name, shard, _encode(self.arrays[name], values))
        self.commit(job, written)
        self.files.delete(f"{SCRATCH}/agreed-job-{job}")


def _encode(spec: ArraySpec, values: np.ndarray) -> dict[Index, bytes]:
    return {at: encode_chunk(spec, chunk) for at, chunk in split_chunks(spec, values).items()}


class Store:
    """A store under its latest plan."""

    def __init__(self, location: Location) -> None:
        self.files = files_at(location)
        self.url = self.files.url
        self._load()

    def _load(self) -> None:
        generations = self._numbered("plan")
        if not generations:
            raise StreambankError(f"There is no streambank store at {self.url}. Check the path.")
        self.generation = max(generations)
        self.plan = Plan.from_json(read_record(self.files, f"plan-{self.generation}"), self.url)

    def _numbered(self, kind: str) -> set[int]:
        names = self.files.names("_records")
        return {int(name[len(kind) + 1 : -5]) for name in names if name.startswith(kind) and name.endswith(".json")}

    @classmethod
    def find(cls, location: Location) -> "Store | None":
        """The store at a path, or None if one may be made there. Anything else in the way is refused."""
        files = files_at(location)
        entries = set(files.names())
        if any(name.startswith("plan-") for name in files.names("_records")):
            return cls(location)
        if entries - {"_records"}:
            raise StreambankError(f"{files.url} is not empty and is not a streambank store. Choose another `out`.")
        return None

    @classmethod
    def create(cls, location: Location, plan: Plan, table: xr.Dataset) -> "Store":
        """Begin a store, or join the equal one that another driver has just begun."""
        files = files_at(location)
        plan = _with_table(files, replace(plan, salt=digest([plan.settings, plan.batches])), table)
        write_record(files, "plan-0", plan.to_json())
        store = cls(location)
        store.plan.require_same(store.url, plan.kind, plan.settings)
        if store.plan.salt != plan.salt:
            raise StreambankError(f"Another program is writing other rows to {store.url}. Choose another `out`.")
        return store

    def revise(self, plan: Plan, table: xr.Dataset) -> None:
        """Move a finished store on to a plan with more rows, or with new or changed variables in its table."""
        body = _with_table(self.files, plan, table).to_json()
        name = f"plan-{self.generation + 1}"
        if not write_record(self.files, name, body) and digest(read_record(self.files, name)) != digest(body):
            raise StreambankError(f"Another program has just changed {self.url}. Let it finish, then try again.")
        self._load()

    @property
    def writer(self) -> ShardWriter:
        return ShardWriter(self.files, self.plan.salt, self.plan.arrays)

    @property
    def finished(self) -> bool:
        return self.generation in self._numbered("done")

    def committed(self) -> set[int]:
        return self._numbered("job")

    def job_receipts(self, job: int) -> dict[str, Receipt]:
        return receipts(read_record(self.files, f"job-{job}"))

    def receipts(self) -> dict[str, Receipt]:
        """Every committed shard. Where an append has rewritten one, the later job's receipt stands."""
        if self.finished:
            return receipts(read_record(self.files, f"done-{self.generation}"))
        return {key: receipt for job in sorted(self.committed()) for key, receipt in self.job_receipts(job).items()}

    def table_array(self, name: str) -> StoredArray:
        """A variable of the table, from the copy that is there from the moment of planning."""
        return StoredArray(self.files, name, self.plan.arrays[name], self.plan.table[name], from_copy=True)

    def reopen(self, jobs: Iterable[int]) -> None:
        """Mark the store unfinished, and these jobs as still to do."""
        for key in ["zarr.json", "tokens/zarr.json", f"_records/done-{self.generation}.json"]:
            self.files.delete(key)
        for job in jobs:
            self.files.delete(f"_records/job-{job}.json")

    def finish(self) -> None:
        """Put the table and the metadata where plain Zarr looks for them, then mark the store finished."""
        if self.finished:
            return
        if missing := set(range(len(self.plan.jobs))) - self.committed():
            raise StreambankError(f"{len(missing)} jobs of {self.url} left no record. Run the same call again.")
        shards = self.receipts()
        self.restore_table()
        for key, document in self.documents().items():
            self.files.write(key, [document], replace=True)
        write_record(self.files, f"done-{self.generation}", shards)
        for name in self.files.names(SCRATCH):
            self.files.delete(f"{SCRATCH}/{name}")

    def restore_table(self) -> None:
        for name, table in self.plan.table.items():
            for key, receipt in table.items():
                self._publish(self.plan.arrays[name], key, receipt)

    def documents(self) -> dict[str, bytes]:
        found = metadata.documents(self.plan.arrays, self.plan.coords, self.attrs)
        return {key: json.dumps(document).encode() for key, document in found.items()}

    @property
    def attrs(self) -> dict[str, Any]:
        return {
            "streambank_format": FORMAT,
            "kind": self.plan.kind,
            **self.plan.attrs,
            **makers.maker_attrs(self.files, [0]),
        }

    def is_sound(self, spec: ArraySpec, key: str, receipt: Receipt, path: str | None = None) -> bool:
        """Whether every byte of a shard, or of its copy at `path`, is as committed."""
        (data,) = self.files.read_ranges([(path or key, 0, receipt.size + 1)])
        tail = audit(spec, data, self.plan.salt + key)
        return tail is not None and tail.checksum == receipt.checksum

    def _publish(self, spec: ArraySpec, key: str, receipt: Receipt) -> None:
        """Make a table shard and its copy both sound, from whichever is."""
        paths = [key, table_key(receipt)]
        sound = [path for path in paths if self.is_sound(spec, key, receipt, path)]
        if not sound:
            raise DamagedStoreError(f"Both copies of {key} in {self.url} are damaged. Make the store again.")
        for path in set(paths) - set(sound):
            self.files.write(path, [self.files.read(sound[0])], replace=True)


def _with_table(files: Files, plan: Plan, table: xr.Dataset) -> Plan:
    """Store the table's variables under `_records`, and list them in the plan."""
    arrays, shards = dict(plan.arrays), dict(plan.table)
    for label, variable in table.variables.items():
        name = str(label).replace("tokens:", "tokens/")  # the packed group's variables come with this prefix
        variable = variable if variable.ndim else variable.set_dims("scalar")
        dims = [str(dim).removeprefix("tokens:") for dim in variable.dims]
        dtype = variable.dtype.name if variable.dtype.kind in "biuf" else "string"
        rest = [max(size, 1) for size in variable.shape[1:]]
        block = [max(1, min(variable.shape[0], (1 << 20) // math.prod(rest))), *rest]
        spec = arrays[name] = ArraySpec(dims, variable.shape, dtype, block, block)
        shards[name] = {}
        for shard in spec.shard_indices():
            values = variable[spec.region(shard)].values
            if dtype == "string":
                values = np.array([str(value) for value in values.flat], object).reshape(values.shape)
            key = shard_key(name, shard)
            parts, receipt = pack(spec, _encode(spec, values), plan.salt + key)
            files.write(table_key(receipt), parts)
            shards[name][key] = receipt
    coords = dict.fromkeys([*plan.coords, *(str(name).replace("tokens:", "tokens/") for name in table.coords)])
    return replace(plan, arrays=arrays, table=shards, coords=list(coords))
