"""A store's plan, and the checksummed JSON in which plans and records are kept."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store.files import Files
from streambank.store.shards import ArraySpec, Receipt

FORMAT = 1
# What a setting was in the stores that don't record it. For a setting that is not listed, it was None.
SETTING_DEFAULTS: dict[str, Any] = {"edits": [], "scored": "first token", "sites": ["resid"]}
# The setting that hashes all that a result's jobs are given. A result that lacks it is judged by the others.
WORK = "work"
_PARTS = ("pending", "given")


def digest(value: Any) -> str:
    """A short content hash of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def write_record(files: Files, name: str, body: Any, *, replace: bool = False) -> bool:
    """Write a record unless it exists: the first writer wins."""
    text = json.dumps({"checksum": digest(body), "body": body})
    return files.write(record_key(name), [text.encode()], replace=replace)


def read_record(files: Files, name: str) -> Any:
    try:
        record = json.loads(files.read(record_key(name)))
        if record["checksum"] == digest(record["body"]):
            return record["body"]
    except (ValueError, KeyError, TypeError):
        pass
    remedy = "Restore it from a copy" if name.startswith("plan") else f"Run: streambank verify --repair {files.url}"
    raise DamagedStoreError(f"The record _records/{name}.json of {files.url} is damaged. {remedy}")


def record_key(name: str) -> str:
    return f"_records/{name}.json"


def job_record(job: int, append: int) -> str:
    """An append that replaces another takes over its job numbers, so its own number tells their records apart."""
    return f"job-{job}-{append}" if append else f"job-{job}"


def receipts(body: Mapping[str, Any]) -> dict[str, Receipt]:
    return {key: Receipt(*value) for key, value in body.items()}


@dataclass(frozen=True)
class Plan:
    """All that a store will hold. Jobs write `arrays`, except those of the table, which the driver writes."""

    kind: str
    settings: dict[str, Any]  # must be equal for a call to resume this store
    attrs: dict[str, Any]
    arrays: dict[str, ArraySpec]
    jobs: list[dict[str, Any]]  # "trials": [start, stop], if it has trials of its own; "append", if it belongs to one
    salt: str = ""
    table: dict[str, dict[str, Receipt]] = field(default_factory=dict)
    coords: list[str] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)  # a hash of the rows of each call that added some
    pending: "Plan | None" = None  # an append that is not yet part of the store: its jobs, and their arrays
    given: "Plan | None" = None  # a table of the labels that have been overwritten, as the input gave them

    def to_json(self) -> dict[str, Any]:
        body = {name: value for name, value in vars(self).items() if name not in _PARTS}
        body |= {name: part.to_json() for name in _PARTS if (part := getattr(self, name))}
        return {**body, "format": FORMAT, "arrays": {name: vars(spec) for name, spec in self.arrays.items()}}

    @classmethod
    def from_json(cls, body: dict[str, Any], url: str) -> "Plan":
        if (version := body.pop("format")) != FORMAT:
            raise StreambankError(f"{url} has format {version}; this streambank reads {FORMAT}. Upgrade streambank.")
        body["arrays"] = {name: ArraySpec(**spec) for name, spec in body["arrays"].items()}
        body["table"] = {name: receipts(shards) for name, shards in body["table"].items()}
        body |= {name: cls.from_json(body[name], url) for name in _PARTS if name in body}
        return cls(**body)

    def part(self) -> "Plan":
        """An empty plan of this store, to become its `pending` or its `given`."""
        return Plan(self.kind, {}, {}, {}, [], self.salt)

    def with_pending(self) -> "Plan":
        """The plan that the pending append's jobs follow."""
        if self.pending is None:
            return self
        return replace(
            self,
            arrays=self.arrays | self.pending.arrays,
            table=self.table | self.pending.table,
            jobs=self.jobs + self.pending.jobs,
            batches=self.batches + self.pending.batches,
            pending=None,
        )

    def table_receipts(self) -> set[Receipt]:
        """Every shard of a table that this plan needs."""
        plans = [plan for plan in (self, self.pending, self.given) if plan]
        return {receipt for plan in plans for shards in plan.table.values() for receipt in shards.values()}

    def append_of(self, job: int) -> int:
        """The number of the append that a job belongs to; 0 for the first call."""
        return self.jobs[job].get("append", 0)

    def record_of(self, job: int) -> str:
        return job_record(job, self.append_of(job))

    def require_same(self, url: str, kind: str, settings: Mapping[str, Any]) -> None:
        """Refuse to continue a store that another call began, naming the difference."""
        if kind != self.kind:
            raise StreambankError(f"{url} holds {self.kind}, not {kind}. Choose another `out`.")
        asked = json.loads(json.dumps(settings))
        changes = []
        for key in {**asked, **self.settings}:
            stored, now = (side.get(key, SETTING_DEFAULTS.get(key)) for side in (self.settings, asked))
            if stored != now and key != WORK:
                changes.append(f"{key} ({stored!r:.200} in the store, {now!r:.200} now)")
        if not changes and self.settings.get(WORK, asked.get(WORK)) != asked.get(WORK):
            changes.append("inputs (tokens, labels, positions or values)")
        if changes:
            raise StreambankError(
                f"{url} was made with different {' and '.join(changes)}. Repeat those settings, or choose "
                "another `out`."
            )
