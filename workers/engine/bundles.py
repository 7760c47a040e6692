"""Arranging the runs of a pass for attention, which is the only part of it that is padded.

Runs that share most of their keys form a bundle, which gathers those keys once. Bundles of about one size form a
group, which is one batched call.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from streambank.workers.engine.runs import Run, common_prefix

BUNDLE_KEYS = 64  # that a bundle's runs may add to the shared ones, however few those are: a smaller call is no faster
SQUARE_SHARE = 7  # a run that computes this many times the tokens that it skips gains by a causal kernel over all
SIZE_STEP = 1.25  # between groups, so that padding adds about a tenth to attention on a CPU
GROUP_KEYS = 1 << 16  # gathered at once: 0.5 GB in Gemma 3 27B
# Costs are counted in query-key pairs. On a GPU, at 27B's shape, a token's linear layers take as long as 50,000.
GATHER_PAIRS, CPU_GATHER_PAIRS = 256, 16  # to gather one query or key
CALL_PAIRS, CPU_CALL_PAIRS = 1 << 21, 20_000  # to launch one group's kernels
PADDING_PAIRS = 2048  # of padding that a token may cause on a GPU, if that saves calls: 4% of its time
CPU_MERGED_KEYS = 128  # a CPU merges only groups this short; a longer one could lose its causal kernel


class Bundle(NamedTuple):
    queries: np.ndarray  # tokens of the pass, in order; -1 is a filler
    slots: np.ndarray  # of its keys
    positions: np.ndarray  # of its keys, in their prompts
    owners: np.ndarray  # the run that each key comes from
    is_square: bool  # queries and keys line up, so a causal kernel needs no mask


def bundle_runs(runs: Sequence[Run], offsets: np.ndarray, is_query: np.ndarray) -> tuple[list[Bundle], np.ndarray]:
    """The bundles, and how many of its bundle's leading keys each run sees besides its own."""
    shared, bundles = np.zeros(len(runs), np.int64), []
    for members in _members(runs, shared):
        lead = runs[members[0]]
        queries = np.concatenate([np.arange(offsets[i], offsets[i + 1]) for i in members])
        queries = queries[is_query[queries]]
        if not len(queries):
            continue
        slots = [runs[i].slots[shared[i] :] for i in members]
        positions = np.concatenate([np.arange(shared[i], len(runs[i].slots)) for i in members])
        is_square = len(members) == 1 and len(queries) == lead.size >= SQUARE_SHARE * lead.start
        if is_square:
            queries = np.concatenate([np.full(lead.start, -1), queries])
        owners = np.repeat(members, list(map(len, slots)))
        bundles.append(Bundle(queries, np.concatenate(slots), positions, owners, is_square))
    return bundles, shared


def _members(runs: Sequence[Run], shared: np.ndarray) -> list[list[int]]:
    """Each bundle's runs. Fills in `shared`."""
    bundles: list[list[int]] = []
    extra = 0
    for i in sorted(range(len(runs)), key=lambda i: runs[i].family):
        run = runs[i]
        if bundles and run.start:
            lead = runs[bundles[-1][0]]
            same_opening = lead.opening is run.opening
            common = min(lead.start, run.start) if same_opening else common_prefix([lead.slots, run.slots])
            own = len(run.slots) - common
            if own <= common and extra + own <= max(BUNDLE_KEYS, common // 2):
                bundles[-1].append(i)
                shared[i], extra = common, extra + own
                continue
        bundles.append([i])
        extra = run.size
    return bundles


def group_bundles(bundles: Sequence[Bundle], on_gpu: bool) -> list[list[Bundle]]:
    sized = defaultdict(list)
    for bundle in bundles:
        # The smallest sizes would otherwise each get a group.
        size = [int(math.log(len(each) + 4, SIZE_STEP)) for each in (bundle.queries, bundle.slots)]
        sized[bundle.is_square, *size].append(bundle)
    groups = list(sized.values())
    if on_gpu:
        groups = _merged(groups, GATHER_PAIRS, in_all=CALL_PAIRS + PADDING_PAIRS * sum(len(b.queries) for b in bundles))
    else:
        short = [group for group in groups if len(group[0].slots) <= CPU_MERGED_KEYS]
        groups = [group for group in groups if len(group[0].slots) > CPU_MERGED_KEYS]
        groups += _merged(short, CPU_GATHER_PAIRS, each=CPU_CALL_PAIRS)
    parts = []
    for group in groups:
        step = max(1, GROUP_KEYS // max(len(bundle.slots) for bundle in group))
        parts += [group[start : start + step] for start in range(0, len(group), step)]
    return parts


class _Size(NamedTuple):
    bundles: int
    queries: int
    keys: int

    def pairs(self, gather: int) -> int:
        return self.bundles * (self.queries * self.keys + gather * (self.queries + self.keys))

    def joined(self, other: "_Size") -> "_Size":
        return _Size(self.bundles + other.bundles, max(self.queries, other.queries), max(self.keys, other.keys))


def _merged(
    groups: list[list[Bundle]], gather: int, each: float = math.inf, in_all: float = math.inf
) -> list[list[Bundle]]:
    """Fewer groups, for as long as the padding that this adds is within `each` at a step, and `in_all`."""
    sizes = [_Size(len(g), max(len(b.queries) for b in g), max(len(b.slots) for b in g)) for g in groups]

    def padding(a: int, b: int) -> int:
        return sizes[a].joined(sizes[b]).pairs(gather) - sizes[a].pairs(gather) - sizes[b].pairs(gather)

    while len(groups) > 1:
        added, a, b = min((padding(a, b), a, b) for a, b in combinations(range(len(groups)), 2))
        if added > min(each, in_all):
            break
        in_all -= added
        groups[a] += groups.pop(b)
        sizes[a] = sizes[a].joined(sizes.pop(b))
    return groups
