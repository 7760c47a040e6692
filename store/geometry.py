"""How activations are cut into jobs, shards and chunks. The plan never depends on the number of workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streambank.store.shards import ArraySpec

CHUNK_BYTES = 1 << 20
SHARD_BYTES = 1 << 30
JOB_TOKENS = (2048, 1 << 16)


@dataclass(frozen=True)
class Shape:
    """What is kept of each trial. `token_layers` is None unless every token is kept."""

    layers: int
    positions: int
    hidden: int
    token_layers: int | None

    def values(self, lengths: np.ndarray) -> int:
        per_token = 0 if self.token_layers is None else self.token_layers + 1
        return self.hidden * (len(lengths) * self.layers * self.positions + per_token * int(lengths.sum()))


def evenly_shared(jobs: float) -> int:
    """A small number of jobs, rounded down to one that 2, 4 or 8 workers share without one idling."""
    return 2 ** int(math.log2(max(jobs, 1))) if jobs < 16 else int(jobs)


def _job_trials(shape: Shape, work: np.ndarray) -> int:
    """Trials per job: a full chunk, unless that leaves few jobs, long jobs or huge shards."""
    most = min(CHUNK_BYTES // (4 * shape.hidden), SHARD_BYTES // (4 * shape.layers * shape.positions * shape.hidden))
    total = int(work.sum())
    jobs = max(
        math.ceil(len(work) / max(most, 1)),
        evenly_shared(min(8, total / JOB_TOKENS[0])),
        math.ceil(total / JOB_TOKENS[1]),
    )
    return max(math.ceil(len(work) / jobs), min(most, 32))


def empty_arrays(shape: Shape, lengths: np.ndarray, work: np.ndarray) -> dict[str, ArraySpec]:
    """The arrays for trials like these, with no rows yet. `work` counts the tokens that each trial computes."""
    trials, hidden = _job_trials(shape, work), shape.hidden
    site = (shape.layers, shape.positions, hidden)
    dims = ("trial", "layer", "position", "hidden")
    arrays = {"resid": ArraySpec(dims, (0, *site), "float32", (trials, 1, 1, hidden), (trials, *site))}
    if shape.token_layers is None:
        return arrays
    rows = min(max(CHUNK_BYTES // (4 * hidden), 1), 512)
    layers = max(shape.token_layers, 1)
    target = min(max(4 * shape.values(lengths) // 4096, 64 << 20), SHARD_BYTES)
    span = rows * max(1, min(target // (4 * layers * rows * hidden), int(trials * lengths.mean()) // (2 * rows)))
    arrays["tokens/embed"] = ArraySpec(("packed", "hidden"), (0, hidden), "float32", (rows, hidden), (span, hidden))
    if shape.token_layers:
        arrays["tokens/resid"] = ArraySpec(
            ("layer", "packed", "hidden"), (layers, 0, hidden), "float32", (1, rows, hidden), (layers, span, hidden)
        )
    return arrays


def add_trials(
    arrays: Mapping[str, ArraySpec], shape: Shape, lengths: np.ndarray, work: np.ndarray
) -> tuple[dict[str, ArraySpec], list[dict[str, Any]]]:
    """The arrays grown by these trials, and the jobs that fill them."""
    first, block = arrays["resid"].shape[0], arrays["resid"].shards[0]
    end = first + len(lengths)
    step = block * max(1, _job_trials(shape, work) // block)
    edges = [first, *range(first // block * block + step, end, step), end]
    embed = arrays.get("tokens/embed")
    cursor, span = (embed.shape[0], embed.shards[0]) if embed else (0, 1)
    jobs = []
    for start, stop in zip(edges, edges[1:]):
        cursor = -(-cursor // span) * span
        jobs.append({"trials": [start, stop], "packed": cursor})
        cursor += int(lengths[start - first : stop - first].sum())
    sizes = {"trial": end, "packed": cursor}
    grown = {
        name: replace(spec, shape=[sizes.get(dim, size) for dim, size in zip(spec.dims, spec.shape)])
        for name, spec in arrays.items()
        if name.endswith(("resid", "embed")) and "hidden" in spec.dims
    }
    return grown, jobs


def packed_starts(jobs: Sequence[Mapping[str, Any]], lengths: np.ndarray) -> np.ndarray:
    """Where each trial's tokens start in the packed group."""
    starts = np.empty(len(lengths), np.int64)
    for job in jobs:
        rows = slice(*job["trials"])
        starts[rows] = job["packed"] + np.cumsum(lengths[rows]) - lengths[rows]
    return starts
