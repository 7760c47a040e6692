"""An append's life. It is pending while its jobs run, and becomes part of the store with one new plan.

Until then the store stays finished, and another append may replace it. Each append seals its shards and names its
records with a number of its own, so nothing that an abandoned one wrote, or still writes, is taken for a later one's.
"""

from collections.abc import Callable
from dataclasses import replace

import xarray as xr

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store.plan import Plan, record_key
from streambank.store.shards import array_name, parse_tail, shard_key
from streambank.store.store import Store
from streambank.store.tables import with_table


def trial_count(store: Store) -> int:
    return store.plan.arrays["trial"].shape[0]


def require_trials(store: Store, count: int) -> None:
    """Refuse to go on with a change that was worked out for a store of another size."""
    if trial_count(store) != count:
        raise StreambankError(
            f"Another program has just appended to {store.url}, which now has {trial_count(store):,} trials, not "
            f"{count:,}. This call has changed nothing. Run it again."
        )


def begin(store: Store, pending: Plan) -> None:
    """Make this the pending append, in place of any other, unless another program has just changed the plan."""
    before = store.plan
    jobs = [job | {"append": store.generation + 1} for job in pending.jobs]
    after = replace(before, pending=replace(pending, jobs=jobs))
    if store.propose(after) and before.pending:
        _discard(store, before, after)


def _discard(store: Store, before: Plan, after: Plan) -> None:
    """Delete the replaced append's records, and those of its shards that the new one will not write over."""
    abandoned = before.with_pending()
    for job in range(len(before.jobs), len(abandoned.jobs)):
        store.files.delete(record_key(abandoned.record_of(job)))
    for key in _job_shards(abandoned) - _job_shards(after.with_pending()):
        store.files.delete(key)


def _job_shards(plan: Plan) -> set[str]:
    arrays = {name: spec for name, spec in plan.arrays.items() if name not in plan.table}
    return {shard_key(name, shard) for name, spec in arrays.items() for shard in spec.shard_indices()}


def jobs_to_do(store: Store) -> list[int]:
    """The pending append's jobs that have no record, or whose files have been lost or replaced since."""
    store.files.require_first_writer_wins()
    plan = store.plan.with_pending()
    numbers, committed = range(len(store.plan.jobs), len(plan.jobs)), store.committed(plan)
    stale = [job for job in numbers if job in committed and not _is_in_place(store, job)]
    if stale and store.refresh():  # the append has been committed or replaced meanwhile, and is not ours to reopen
        return []
    for job in stale:
        store.files.delete(record_key(plan.record_of(job)))
    return [job for job in numbers if job not in committed or job in stale]


def _is_in_place(store: Store, job: int) -> bool:
    """Whether each shard of a job has the size and the seal that its record gives."""
    try:
        receipts = store.job_receipts(job)
    except (DamagedStoreError, FileNotFoundError):
        return False
    arrays = store.plan.with_pending().arrays
    specs = [arrays[array_name(key)] for key in receipts]
    ranges = [(key, each.size - spec.tail_bytes, each.size + 1) for (key, each), spec in zip(receipts.items(), specs)]
    tails = map(parse_tail, specs, store.files.read_ranges(ranges))
    return all(tail and tail.checksum == receipt.checksum for tail, receipt in zip(tails, receipts.values()))


def commit(store: Store, batch: str, table: Callable[[], xr.Dataset]) -> None:
    """Add the pending append to the store, with the rest of its table, unless another program moves first."""
    plan = replace(store.plan.with_pending(), batches=[*store.plan.batches, batch])
    try:
        store.propose(with_table(store.files, plan, table()))
    except (DamagedStoreError, FileNotFoundError):
        if not store.refresh():
            raise
