"""How activations are cut into jobs, shards and chunks. The plan never depends on the number of workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streambank.errors import StreambankError
from streambank.layers import SITE_DIMS
from streambank.store.shards import ArraySpec

CHUNK_BYTES = 1 << 20
SHARD_BYTES = 1 << 30
JOB_TOKENS = (2048, 1 << 16)
WIDE_CHUNKS = 8  # times `CHUNK_BYTES`, so that an MLP's neurons do not make the other sites' chunks small
KEY_STEP = 64  # a pattern's shards span a multiple of this many tokens, so most appends fit in them
MOST_GROWTH = 4  # times `SHARD_BYTES`: what a job may hold, once longer prompts have widened the patterns


@dataclass(frozen=True)
class Shape:
    """What is kept of each trial. `token_layers` is None unless every token is kept."""

    layers: int
    positions: int
    hidden: int
    token_layers: int | None
    sites: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # sizes, but for `token`; none is `resid`

    def sizes(self, keys: int) -> dict[str, tuple[int, ...]]:
        """Each site's shape at one position, if a pattern spans `keys` tokens."""
        sites = self.sites or {"resid": {"hidden": self.hidden}}
        return {name: tuple(sites[name].get(dim, keys) for dim in SITE_DIMS[name]) for name in sites}

    def values(self, lengths: np.ndarray) -> int:
        """Without a pattern's padding, which compresses to nearly nothing."""
        per_token = 0 if self.token_layers is None else self.token_layers + 1
        width = sum(map(math.prod, self.sizes(math.ceil(lengths.sum() / max(len(lengths), 1))).values()))
        return width * len(lengths) * self.layers * self.positions + self.hidden * per_token * int(lengths.sum())


def site_arrays(arrays: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    """The activations that are stored by position. A label may have the name of a site that is not stored."""
    return {name: arrays[name] for name in SITE_DIMS if name in arrays and "position" in arrays[name].dims}


def shard_trials(arrays: Mapping[str, ArraySpec]) -> int:
    """How many trials a shard holds, which is the same for every site."""
    return next(iter(site_arrays(arrays).values())).shards[0]


def shard_columns(spec: ArraySpec) -> int:
    """The shards along a site's last dimension: one, unless an append of longer prompts has widened a pattern."""
    return -(-spec.shape[-1] // spec.shards[-1])


def _keys(lengths: np.ndarray) -> int:
    return -(-int(lengths.max()) // KEY_STEP) * KEY_STEP


def evenly_shared(jobs: float) -> int:
    """A small number of jobs, rounded down to one that 2, 4 or 8 workers share without one idling."""
    return 2 ** int(math.log2(max(jobs, 1))) if jobs < 16 else int(jobs)


def least_job_tokens(least: int, spared: np.ndarray) -> float:
    """A job's first trial computes the tokens that it is otherwise `spared`. That should add a twentieth at most."""
    return max(least, 20 * float(spared.mean()))


def _job_trials(shape: Shape, lengths: np.ndarray, work: np.ndarray) -> int:
    """Trials per job: a full chunk, unless that leaves few jobs, long jobs or huge shards."""
    sizes = [4 * math.prod(each) for each in shape.sizes(_keys(lengths)).values()]
    most = min(
        CHUNK_BYTES // (4 * shape.hidden),
        WIDE_CHUNKS * CHUNK_BYTES // max(sizes),
        SHARD_BYTES // (shape.layers * shape.positions * sum(sizes)),
    )
    total = int(work.sum())
    jobs = max(
        math.ceil(len(work) / max(most, 1)),
        evenly_shared(min(8, total / least_job_tokens(JOB_TOKENS[0], lengths - work))),
        math.ceil(total / JOB_TOKENS[1]),
    )
    return max(math.ceil(len(work) / jobs), min(most, 32))


def empty_arrays(shape: Shape, lengths: np.ndarray, work: np.ndarray) -> dict[str, ArraySpec]:
    """The arrays for trials like these, with no rows yet. `work` counts the tokens that each trial computes."""
    trials, hidden, cells = _job_trials(shape, lengths, work), shape.hidden, (shape.layers, shape.positions)
    arrays = {}
    for name, block in shape.sizes(_keys(lengths)).items():
        dims, empty = ("trial", "layer", "position", *SITE_DIMS[name]), (0, *cells, *shape.sizes(0)[name])
        arrays[name] = ArraySpec(dims, empty, "float32", (trials, 1, 1, *block), (trials, *cells, *block))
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
    sites, block = site_arrays(arrays), shard_trials(arrays)
    first = next(iter(sites.values())).shape[0]
    end = first + len(lengths)
    step = block * max(1, _job_trials(shape, lengths, work) // block)
    edges = [first, *range(first // block * block + step, end, step), end]
    embed = arrays.get("tokens/embed")
    cursor, span = (embed.shape[0], embed.shards[0]) if embed else (0, 1)
    jobs = []
    for start, stop in zip(edges, edges[1:]):
        cursor = -(-cursor // span) * span
        jobs.append({"trials": [start, stop], "packed": cursor})
        cursor += int(lengths[start - first : stop - first].sum())
    sizes = {"trial": end, "packed": cursor}
    if pattern := sites.get("pattern"):
        sizes["token"] = max(pattern.shape[-1], int(lengths.max()))
    grown = {
        name: replace(spec, shape=[sizes.get(dim, size) for dim, size in zip(spec.dims, spec.shape)])
        for name, spec in arrays.items()
        if name in (*sites, "tokens/resid", "tokens/embed")
    }
    if first and pattern and shard_columns(grown["pattern"]) > shard_columns(pattern):
        _require_room(grown["pattern"])
        jobs[0]["pads_from"] = shard_columns(pattern)  # it gives the earlier trials their part of the new shards
    return grown, jobs


def _require_room(pattern: ArraySpec) -> None:
    if 4 * math.prod(pattern.shards) * shard_columns(pattern) > MOST_GROWTH * SHARD_BYTES:
        raise StreambankError(
            f"This store's attention patterns are laid out for prompts of about {pattern.shards[-1]:,} tokens, and "
            f"{pattern.shape[-1]:,} would take too much memory. Extract the longer prompts to another `out`."
        )


def packed_starts(jobs: Sequence[Mapping[str, Any]], lengths: np.ndarray) -> np.ndarray:
    """Where each trial's tokens start in the packed group."""
    starts = np.empty(len(lengths), np.int64)
    for job in jobs:
        rows = slice(*job["trials"])
        starts[rows] = job["packed"] + np.cumsum(lengths[rows]) - lengths[rows]
    return starts
