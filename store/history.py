"""A store's sequence of plans: finding the latest, and giving back the space of the others."""

from dataclasses import replace

from streambank.errors import DamagedStoreError, StreambankError
from streambank.store.files import Files
from streambank.store.plan import Plan, read_record, record_key, write_record
from streambank.store.reader import table_key

# What is left of an earlier plan. Its file stays, so that a slow program can't take its number for a plan of its own.
RETIRED = "retired"


def latest_generation(files: Files) -> int:
    names = [name for name in files.names("_records") if name.startswith("plan-") and name.endswith(".json")]
    if not names:
        raise StreambankError(f"There is no streambank store at {files.url}. Check the path.")
    return max(int(name.removeprefix("plan-").removesuffix(".json")) for name in names)


def _plan(files: Files, generation: int) -> Plan | None:
    body = read_record(files, f"plan-{generation}")
    return None if body == RETIRED else Plan.from_json(body, files.url)


def latest_plan(files: Files) -> tuple[int, Plan]:
    generation = latest_generation(files)
    while (plan := _plan(files, generation)) is None:
        retired, generation = generation, latest_generation(files)
        if generation == retired:
            raise DamagedStoreError(f"The latest plan of {files.url} is missing. Restore it from a copy.")
    return generation, plan


def with_append_set_aside(files: Files, generation: int, plan: Plan) -> Plan:
    """The plan, with an unfinished append moved to `pending` if the plan lists it among the store's own jobs.

    Format 1 allows both ways of recording one. Such a plan follows a finished plan with fewer batches.
    """
    last = len(plan.jobs) - 1
    if len(plan.batches) < 2 or plan.append_of(last) or plan.pending:
        return plan
    names = set(files.names("_records"))
    if f"done-{generation}.json" in names or f"done-{generation - 1}.json" not in names:
        return plan
    if "zarr.json" not in files.names():  # it is under repair, so the append may have been finished once
        return plan
    before = _plan(files, generation - 1)
    if before is None or before.batches != plan.batches[:-1]:
        return plan
    if all(f"{plan.record_of(job)}.json" in names for job in range(len(plan.jobs))):
        return plan
    pending = replace(
        plan.part(), arrays=plan.arrays, table=plan.table, jobs=plan.jobs[len(before.jobs) :], batches=plan.batches[-1:]
    )
    return replace(before, pending=pending)


def retire_earlier_plans(files: Files, generation: int, plan: Plan) -> None:
    """Delete what only the plans before this finished one need: their copies of the table, and their records."""
    needed, earlier = plan.table_receipts(), []
    for number in reversed(range(generation)):
        try:
            old = _plan(files, number)
        except (DamagedStoreError, FileNotFoundError):
            continue
        if old is None:
            break
        earlier.append((number, old.table_receipts() - needed))
    for number, copies in reversed(earlier):  # the oldest first, so that a kill leaves none behind a retired plan
        files.delete(record_key(f"done-{number}"))
        for receipt in copies:
            files.delete(table_key(receipt))
        write_record(files, f"plan-{number}", RETIRED, replace=True)
