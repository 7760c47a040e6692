"""A store's life: plan, write shards, commit jobs, finish.

Plans, records and shards are written once, and the first writer wins. A job that runs twice, or a second driver,
adopts what is there, so a record never describes bytes that a rival later replaces.
"""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store import history, makers, metadata
from streambank.store.files import SCRATCH, Files, Location, files_at
from streambank.store.plan import FORMAT, Plan, digest, job_record, read_record, receipts, record_key, write_record
from streambank.store.reader import StoredArray, table_key
from streambank.store.shards import ArraySpec, Fill, Index, Receipt, audit, encode_chunks, pack, shard_key
from streambank.store.tables import with_table

T = TypeVar("T")
RECORD_READERS = 8  # a bucket takes a round trip for each record
Blocks = Mapping[str, tuple[Index, np.ndarray]]  # by array: a shard's index and its values


@dataclass(frozen=True)
class ShardWriter:
    """What a job needs to write its share of a store. Small, since every job carries one."""

    files: Files
    salt: str
    arrays: Mapping[str, ArraySpec]
    append: int = 0  # that the job belongs to
    previous_append: int = 0  # that the job before it belongs to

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
        return Receipt(len(data), tail.checksum, tail.packed_fill) if tail else None

    def put(self, name: str, shard: Index, chunks: Mapping[Index, bytes], rows: int = 0) -> dict[str, Receipt]:
        """Write a shard, or adopt a sound one that is there. A damaged one, or one with a lesser fill, is replaced."""
        key, fill = shard_key(name, shard), Fill(self.append, rows)
        parts, receipt = pack(self.arrays[name], chunks, self.salt + key, fill.packed)
        if self.files.write(key, parts):
            return {key: receipt}
        agreed = None
        while (found := self.existing(name, shard)) is None or found.fill < fill:
            if agreed is None:  # rivals agree on the new bytes first, then look again before they replace
                agreed = self.agree(digest([key, fill.packed]), b"".join(parts))
            elif audit(self.arrays[name], agreed, self.salt + key):
                self.files.write(key, [agreed], replace=True)
                agreed = None
            else:
                self.files.delete(f"{SCRATCH}/agreed-{digest([key, fill.packed])}")
                agreed = None
        return {key: found}

    def agree(self, topic: str, data: bytes) -> bytes:
        """The bytes that were first proposed on a topic."""
        key = f"{SCRATCH}/agreed-{topic}"
        return data if self.files.write(key, [data]) else self.files.read(key)

    def note_maker(self, engine: str, device: str) -> None:
        """Record what computed a job. Call it before the job commits."""
        makers.note_maker(self.files, self.append, engine, device)

    def commit(self, job: int, shards: Mapping[str, Receipt]) -> None:
        """Record a job as complete. Its shards are already durable."""
        write_record(self.files, job_record(job, self.append), shards)

    def commit_blocks(self, job: int, blocks: Blocks) -> None:
        """Write a job's small results, all taken from one run of it, and commit them."""
        buffer = io.BytesIO()
        np.savez(buffer, *(values for _, values in blocks.values()), allow_pickle=False)
        agreed = np.load(io.BytesIO(self.agree(f"job-{job}", buffer.getvalue())), allow_pickle=False)
        written: dict[str, Receipt] = {}
        for (name, (shard, _)), values in zip(blocks.items(), agreed.values()):
            written |= self.put(name, shard, encode_chunks(self.arrays[name], values))
        self.commit(job, written)
        self.files.delete(f"{SCRATCH}/agreed-job-{job}")


class Store:
    """A store under its latest plan."""

    def __init__(self, location: Location) -> None:
        self.files = files_at(location)
        self.url = self.files.url
        self._load()

    def _load(self) -> None:
        self.generation, self._recorded = history.latest_plan(self.files)
        self.plan = history.with_append_set_aside(self.files, self.generation, self._recorded)

    def refresh(self) -> bool:
        """Move on to the latest plan, and say whether another program had made one."""
        moved = history.latest_generation(self.files) != self.generation
        if moved:
            self._load()
        return moved

    def steadily(self, action: Callable[[], T]) -> T:
        """Run an action, again if another program changes the plan under it."""
        while True:
            try:
                found = action()
            except (DamagedStoreError, FileNotFoundError):
                if not self.refresh():
                    raise
            else:
                if not self.refresh():
                    return found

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
        files.require_first_writer_wins()
        plan = with_table(files, replace(plan, salt=digest([plan.settings, plan.batches])), table)
        write_record(files, "plan-0", plan.to_json())
        store = cls(location)
        store.plan.require_same(store.url, plan.kind, plan.settings)
        if store.plan.salt != plan.salt:
            raise StreambankError(f"Another program is writing other rows to {store.url}. Choose another `out`.")
        return store

    def propose(self, plan: Plan) -> bool:
        """Make this the next plan, unless another program has made its own first. Either way, move on to the latest."""
        self.files.require_first_writer_wins()
        body, name = plan.to_json(), f"plan-{self.generation + 1}"
        won = write_record(self.files, name, body) or digest(read_record(self.files, name)) == digest(body)
        self._load()
        return won

    def revise(self, plan: Plan, table: xr.Dataset) -> None:
        """Move on to a plan with new or changed variables in its table."""
        if not self.propose(with_table(self.files, plan, table)):
            raise StreambankError(f"Another program has just changed {self.url}. Let it finish, then try again.")

    def _record_plan(self) -> None:
        """A plan that was migrated as it was read must be on record before other records rest on it."""
        if self.plan is not self._recorded:
            self.propose(self.plan)

    @property
    def writer(self) -> ShardWriter:
        return ShardWriter(self.files, self.plan.salt, self.plan.arrays)

    def _plan_of(self, job: int) -> Plan:
        """The pending append's jobs are numbered on from the store's own."""
        return self.plan if job < len(self.plan.jobs) else self.plan.with_pending()

    def writer_of(self, job: int) -> ShardWriter:
        plan = self._plan_of(job)
        return ShardWriter(self.files, plan.salt, plan.arrays, plan.append_of(job), plan.append_of(max(job - 1, 0)))

    @property
    def finished(self) -> bool:
        return f"done-{self.generation}.json" in self.files.names("_records")

    @property
    def whole(self) -> bool:
        """Whether all of it can be read: it is finished, or a change to it lacks only its last step, `finish`."""
        return self.finished or (self.generation > 0 and len(self.committed()) == len(self.plan.jobs))

    def committed(self, plan: Plan | None = None) -> set[int]:
        """The jobs that have a record, of the store's plan unless another is given."""
        plan, names = plan or self.plan, set(self.files.names("_records"))
        return {job for job in range(len(plan.jobs)) if f"{plan.record_of(job)}.json" in names}

    def job_receipts(self, job: int) -> dict[str, Receipt]:
        return receipts(read_record(self.files, self._plan_of(job).record_of(job)))

    def receipts(self) -> dict[str, Receipt]:
        """Every committed shard. Where an append has rewritten one, the later job's receipt stands."""
        if self.finished:
            return receipts(read_record(self.files, f"done-{self.generation}"))
        with ThreadPoolExecutor(RECORD_READERS) as pool:
            records = pool.map(self.job_receipts, sorted(self.committed()))
            return {key: receipt for record in records for key, receipt in record.items()}

    def table_array(self, name: str, plan: Plan | None = None) -> StoredArray:
        """A variable of the table, from the copy that is there from the moment of planning."""
        plan = plan or self.plan
        return StoredArray(self.files, name, plan.arrays[name], plan.table[name], from_copy=True)

    def reopen(self, jobs: Iterable[int]) -> None:
        """Mark the store unfinished, and these jobs as still to do."""
        self._record_plan()
        for key in ["zarr.json", "tokens/zarr.json", record_key(f"done-{self.generation}")]:
            self.files.delete(key)
        for job in jobs:
            self.files.delete(record_key(self.plan.record_of(job)))

    def finish(self) -> None:
        """Put the table and the metadata where plain Zarr looks for them, then mark the store finished."""
        if self.finished:
            return
        self._record_plan()
        shards = self.steadily(self._publish_all)  # or a slow driver would leave an old table over a newer one
        write_record(self.files, f"done-{self.generation}", shards)
        history.retire_earlier_plans(self.files, self.generation, self.plan)
        if self.plan.pending is None:  # whose jobs may be running
            for name in self.files.names(SCRATCH):
                self.files.delete(f"{SCRATCH}/{name}")

    def _publish_all(self) -> dict[str, Receipt]:
        if missing := set(range(len(self.plan.jobs))) - self.committed():
            raise StreambankError(f"{len(missing)} jobs of {self.url} left no record. Run the same call again.")
        shards = self.receipts()
        self.restore_table()
        for key, document in self.documents().items():
            self.files.write(key, [document], replace=True)
        return shards

    def restore_table(self) -> None:
        for name, table in self.plan.table.items():
            for key, receipt in table.items():
                self._publish(self.plan.arrays[name], key, receipt)

    def documents(self) -> dict[str, bytes]:
        found = metadata.documents(self.plan.arrays, self.plan.coords, self.attrs)
        return {key: json.dumps(document).encode() for key, document in found.items()}

    @property
    def attrs(self) -> dict[str, Any]:
        made_by = makers.maker_attrs(self.files, {self.plan.append_of(job) for job in range(len(self.plan.jobs))})
        return {"streambank_format": FORMAT, "kind": self.plan.kind, **self.plan.attrs, **made_by}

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
