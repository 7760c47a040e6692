"""A store's plan, and the checksummed JSON in which plans and records are kept."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store.files import Files
from streambank.store.shards import ArraySpec, Receipt

FORMAT = 1
# What a setting was in the stores that don't record it. For a setting that is not listed, it was None.
SETTING_DEFAULTS: dict[str, Any] = {"edits": [], "scored": "first token"}
# The setting that hashes all that a result's jobs are given. A result that lacks it is judged by the others.
WORK = "work"


def digest(value: Any) -> str:
    """A short content hash of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def write_record(files: Files, name: str, body: Any) -> bool:
    """Write a record unless it exists: the first writer wins."""
    text = json.dumps({"checksum": digest(body), "body": body})
    return files.write(f"_records/{name}.json", [text.encode()])


def read_record(files: Files, name: str) -> Any:
    try:
        record = json.loads(files.read(f"_records/{name}.json"))
        if record["checksum"] == digest(record["body"]):
            return record["body"]
    except (ValueError, KeyError, TypeError):
        pass
    remedy = "Restore it from a copy" if name.startswith("plan") else f"Run: streambank verify --repair {files.url}"
    raise DamagedStoreError(f"The record _records/{name}.json of {files.url} is damaged. {remedy}")


def receipts(body: Mapping[str, Any]) -> dict[str, Receipt]:
    return {key: Receipt(*value) for key, value in body.items()}


@dataclass(frozen=True)
class Plan:
    """All that a store will hold. Jobs write `arrays`, except those of the table, which the driver writes."""

    kind: str
    settings: dict[str, Any]  # must be equal for a call to resume this store
    attrs: dict[str, Any]
    arrays: dict[str, ArraySpec]
    jobs: list[dict[str, Any]]  # "trials": [start, stop], if the job has trials of its own
    salt: str = ""
    table: dict[str, dict[str, Receipt]] = field(default_factory=dict)
    coords: list[str] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)  # a hash of the rows of each call that added some

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "format": FORMAT, "arrays": {name: vars(spec) for name, spec in self.arrays.items()}}

    @classmethod
    def from_json(cls, body: dict[str, Any], url: str) -> "Plan":
        if (version := body.pop("format")) != FORMAT:
            raise StreambankError(f"{url} has format {version}; this streambank reads {FORMAT}. Upgrade streambank.")
        body["arrays"] = {name: ArraySpec(**spec) for name, spec in body["arrays"].items()}
        body["table"] = {name: receipts(shards) for name, shards in body["table"].items()}
        return cls(**body)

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
