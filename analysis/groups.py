"""Which trials belong together, and so share a fold or count as one in an error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from streambank.analysis.prefixes import NO_KEY, by_trial, has_tokens, stretch_keys
from streambank.analysis.probing.folds import codes, link
from streambank.analysis.probing.targets import column
from streambank.errors import StreambankError, listing

Names = str | Sequence[str] | None
FEWEST_LEVELS = 10  # a text with fewer variants than this is a condition of the experiment, and not a sample
FEWEST_PROMPTS = 5  # whose samples are groups: these fill the default folds, and fewer are conditions
# A span that comes after one that varies makes families only if its repeats are by design: short texts, and a few
# long ones, repeat by chance.
LEAST_REPEATED, LEAST_TOKENS = 0.9, 4


def as_names(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str | xr.DataArray) else list(names)


def class_sizes(keys: np.ndarray) -> np.ndarray:
    """For each trial, how many have its key."""
    numbers = codes(keys)
    return np.bincount(numbers)[numbers]


def is_common(keys: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Whether a trial's key is lacking, or is shared by so many prompts that it is a condition of the experiment.

    The square root lets a small set have families: eight questions with three answers each.
    """
    numbers, prompts = codes(keys), codes(prompts)
    count = prompts.max() + 1
    sizes = np.bincount(np.unique(numbers * count + prompts) // count)[numbers]
    return (keys == NO_KEY) | (sizes > max(count / FEWEST_LEVELS, count**0.5))


class _Span(NamedTuple):
    """One span in each trial."""

    prefix: np.ndarray  # the key of the tokens up to its end
    content: np.ndarray  # the key of its own tokens
    stop: np.ndarray
    length: np.ndarray


def _spans(trials: xr.Dataset, names: list[str]) -> list[_Span]:
    """The named spans, then the whole prompt."""
    own = np.atleast_1d(trials.span.values).tolist()
    columns, lengths = [own.index(name) for name in names], trials.n_tokens.values
    start = np.column_stack([by_trial(trials, "span_start")[:, columns], np.zeros_like(lengths)])
    stop = np.column_stack([by_trial(trials, "span_stop")[:, columns], lengths])
    stop = np.where(stop > start, stop, 0)
    keys = stretch_keys(trials, np.hstack([np.zeros_like(start), start]), np.hstack([stop, stop]))
    prefixes, contents = np.split(keys, 2, axis=1)
    return [_Span(*each) for each in zip(prefixes.T, contents.T, stop.T, (stop - start).T)]


def family_keys(parts: Sequence[xr.Dataset]) -> np.ndarray | None:
    """For the parts' trials, end to end: a key shared by the variants of one item, such as answers to one question.

    It is of the tokens up to the end of the first span that is not common; or of a later span's own tokens, if those
    make fewer families. None if the tokens are not known.
    """
    if all("family_key" in part for part in parts):
        return np.concatenate([part.family_key.values for part in parts])
    if not all(has_tokens(part) and "span_stop" in part for part in parts):
        return None
    names = sorted(set.intersection(*(set(np.atleast_1d(part.span.values)) for part in parts)))
    by_span = zip(*(_spans(part, names) for part in parts))
    *spans, whole = (_Span(*map(np.concatenate, zip(*pieces))) for pieces in by_span)
    families = prompts = whole.prefix
    for span in sorted(spans, key=lambda span: -np.median(span.stop)):  # earlier spans overrule later ones
        families = np.where(is_common(span.prefix, prompts), families, span.prefix)
    candidates = [families]
    for span in spans:
        repeated = (class_sizes(span.content) > class_sizes(prompts)) & ~is_common(span.content, prompts)
        if repeated.mean() >= LEAST_REPEATED and np.median(span.length) >= LEAST_TOKENS:
            candidates.append(np.where(repeated, span.content, prompts))
    if "completion" in names:  # samples are variants of their prompt, however many it has
        starts = (by_trial(part, "span_start")[:, [list(part.span.values).index("completion")]] for part in parts)
        asked = np.concatenate([stretch_keys(part, 0 * start, start)[:, 0] for part, start in zip(parts, starts)])
        if len(pd.unique(asked)) >= FEWEST_PROMPTS:
            candidates.append(np.where(asked == NO_KEY, prompts, asked))
    return min(candidates, key=lambda each: len(pd.unique(each)))


def column_keys(trials: xr.Dataset, names: Names, wanted: np.ndarray | slice = slice(None)) -> list[np.ndarray]:
    """The values of the `groups=` columns in the wanted trials."""
    keys = []
    for name in as_names(names):
        series = column(trials, name)[wanted]
        if (series.isna() | (series == "")).any():
            raise StreambankError(
                f"The column {name!r} has gaps, so it can't say which trials belong together. Fill them."
            )
        keys.append(series.to_numpy())
    return keys


def group_ids(trials: xr.Dataset, groups: Names = None) -> np.ndarray:
    """Each trial's group, numbered from 0: by the `groups` columns or, with None, by the families in its tokens.

    Repeats of a prompt always share a group, and with `groups=[]` nothing else does.
    """
    return joint_group_ids([trials], groups)


def joint_group_ids(parts: Sequence[xr.Dataset], groups: Names) -> np.ndarray:
    """`group_ids` for several sets of trials, end to end. A group can reach across them."""
    keys = [np.concatenate(each) for each in zip(*(column_keys(part, groups) for part in parts))]
    if groups is None and (families := family_keys(parts)) is not None:
        keys.append(families)
    if all("prompt_id" in part for part in parts):
        keys.append(np.concatenate([part.prompt_id.values for part in parts]))
    found = link(keys, sum(part.sizes["trial"] for part in parts))
    if as_names(groups) and len(found) > 1 and not found.any():
        raise StreambankError(
            f"Grouping by {listing(as_names(groups))} joins all trials into one group, which leaves nothing to "
            "compare. Name a column with many values, such as the question."
        )
    return found
