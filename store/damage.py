"""Finding what is missing or damaged in a store, and reopening the jobs that made it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from streambank.errors import DamagedStoreError
from streambank.store.plan import record_key
from streambank.store.reader import StoredArray, table_key
from streambank.store.shards import Receipt, array_name
from streambank.store.store import Store


@dataclass
class Damage:
    files: list[str] = field(default_factory=list)
    jobs: set[int] = field(default_factory=set)


def find_damage(store: Store, *, deep: bool) -> Damage:
    """Compare the files with the records: every byte if `deep`, else only their sizes."""
    damage = Damage()
    finished = store.finished
    committed = set(range(len(store.plan.jobs))) if finished else store.committed()
    owned: dict[str, tuple[Receipt, int | None, str]] = {}  # by path: its receipt, its job, and the shard's own key
    for job in sorted(committed):
        try:
            owned |= {key: (receipt, job, key) for key, receipt in store.job_receipts(job).items()}
        except (DamagedStoreError, FileNotFoundError):
            damage.files.append(record_key(store.plan.record_of(job)))
            damage.jobs.add(job)
    for shards in store.plan.table.values():
        for key, receipt in shards.items():
            copies = [table_key(receipt), key] if finished else [table_key(receipt)]
            owned |= dict.fromkeys(copies, (receipt, None, key))
    sizes = store.files.sizes()

    def is_sound(path: str) -> bool:
        receipt, _, key = owned[path]
        name = array_name(key)
        spec = store.plan.arrays[name]
        if sizes.get(path) == receipt.size and (not deep or store.is_sound(spec, key, receipt, path)):
            return True
        if not receipt.fill.rows or store.plan.pending is None:
            return False
        return StoredArray(store.files, name, spec, {}, salt=store.plan.salt).appended_to(key, receipt) is not None

    with ThreadPoolExecutor(4) as pool:
        for (path, (_, owner, _)), sound in zip(owned.items(), pool.map(is_sound, owned)):
            if not sound:
                damage.files.append(path)
                damage.jobs |= set() if owner is None else {owner}
    if finished:
        documents = store.documents()
        found = store.files.read_ranges([(key, 0, len(document) + 1) for key, document in documents.items()])
        damage.files += [key for key, data in zip(documents, found) if data != documents[key]]
        try:
            store.receipts()
        except DamagedStoreError:
            damage.files.append(record_key(f"done-{store.generation}"))
    return damage


def reopen_damaged(store: Store, damage: Damage) -> None:
    """Make the damaged jobs count as still to do. Their sound activation shards are adopted when they run again."""
    if not damage.files:
        return
    # A result's variables must all come from one run of a job, so its sound shards go too.
    stale = [
        key
        for job in damage.jobs
        if store.plan.kind != "activations" and record_key(store.plan.record_of(job)) not in damage.files
        for key in store.job_receipts(job)
    ]
    store.reopen([])
    for key in stale:
        store.files.delete(key)
    store.reopen(damage.jobs)


def jobs_to_do(store: Store) -> list[int]:
    """The jobs that have no record, or whose files have been lost or cut short since."""
    reopen_damaged(store, store.steadily(lambda: find_damage(store, deep=False)))
    jobs = sorted(set(range(len(store.plan.jobs))) - store.committed())
    if jobs:
        store.files.require_first_writer_wins()
    return jobs
