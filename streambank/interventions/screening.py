"""Screening: estimate every cell, then run the largest exactly, and a random sample of the rest as a check."""

from collections.abc import Callable, Iterable

import numpy as np
import xarray as xr

from streambank.analysis.metrics import leading_effect

RISK = 0.05  # that more cells are missed than the bound says
FIRST_ROUND = 2  # times `top`, of the largest cells: estimates are seldom wrong enough for a top cell to rank lower
LEAST_SAMPLE = 30  # cells; none of them missed bounds the share of misses at a tenth
NEVER_ESTIMATED = ("top_token", "choice_prob")


def screen(
    estimates: xr.Dataset, run: Callable[[np.ndarray], xr.Dataset], names: Iterable[str], top: int, seed: int
) -> xr.Dataset:
    """The estimates, with the variables `names` of some cells made exact, and the screen's report.

    `run(chosen)` runs the cells that a flat mask marks. `estimates.is_edited` marks those that change anything.
    """
    result, names = estimates.drop_vars("is_edited"), list(names)
    effects = leading_effect(estimates)
    guess = effects.values.ravel()
    is_live = (estimates.is_edited == 1).any("trial").transpose(*effects.dims).values.ravel() & ~np.isnan(guess)
    order = np.flatnonzero(is_live)[np.argsort(-abs(guess[is_live]), kind="stable")]
    random, count = np.random.default_rng(seed), FIRST_ROUND * top
    is_run, found = np.zeros(len(guess), bool), guess
    while True:
        rest = order[count:][~is_run[order[count:]]]
        sample = random.choice(rest, min(len(rest), max(LEAST_SAMPLE, top)), replace=False)
        chosen = np.isin(np.arange(len(guess)), [*order[:count], *sample]) & ~is_run
        if chosen.any():
            result = _merged(result, run(chosen), names)
            found = leading_effect(result).values.ravel()
        is_run |= chosen
        sizes, errors = abs(found), abs(found - guess)
        cutoff = np.sort(sizes[is_run])[-top:].min(initial=np.inf)
        # Those cells are the most like the ones left out, so their errors are what the others may have.
        error = errors[[*order[count // 2 : count], *sample]].max(initial=0)
        left = order[~is_run[order]]
        if not len(left) or ((sizes[sample] < cutoff).all() and abs(guess[left[0]]) + error < cutoff):
            break
        count *= 2
    varies = is_run.sum() > 2 and found[is_run].std() > 0 and guess[is_run].std() > 0
    return _with_unedited(result, xr.Variable(effects.dims, is_live.reshape(effects.shape))).assign(
        exact=(effects.dims, (is_run | ~is_live).reshape(effects.shape)),
        screen_agreement=np.corrcoef(found[is_run], guess[is_run])[0, 1] if varies else np.nan,
        screen_cutoff=cutoff if is_run.any() else np.nan,
        screen_error=error,
        screen_sample=len(sample),
        screen_missed_at_most=most_missed(len(rest), len(sample)) if len(left) else 0,
    )


def _merged(result: xr.Dataset, exact: xr.Dataset, names: Iterable[str]) -> xr.Dataset:
    """With the variables of each pass that `exact` ran.

    Its clean pass rounds in its own way, and its cells share that rounding. So the other cells move onto that pass.
    """
    base = "corrupt_" if "corrupt_top_token" in exact else "clean_"
    merged = {name: exact[name].variable for name in exact.data_vars if str(name).startswith(("clean_", "corrupt_"))}
    for prefix, before in (("", base), ("null_", "clean_")):
        ran = exact[f"{prefix}top_token"].variable >= 0
        for name in names:
            earlier = result[prefix + name].variable
            if name not in NEVER_ESTIMATED:
                earlier = earlier - result[before + name].variable + exact[before + name].variable
            merged[prefix + name] = exact[prefix + name].variable.where(ran, earlier)
    return result.assign(merged)


def _with_unedited(result: xr.Dataset, is_live: xr.Variable) -> xr.Dataset:
    """A cell that edits nothing is exact already, so it has the clean pass's values of what is never estimated."""
    is_clean = ~is_live & (result.null_top_token.variable >= 0)
    return result.assign(
        {
            name: result[name].variable.where(~is_clean, result[f"clean_{name}"].variable).transpose(*result[name].dims)
            for name in NEVER_ESTIMATED
            if name in result
        }
    )


def most_missed(cells: int, sampled: int) -> int:
    """The most misses among these cells at which a sample of this size would, often enough, hold none."""
    misses = np.arange(cells - sampled)
    chance_of_none = np.cumprod((cells - sampled - misses) / (cells - misses))  # with one miss, two, and so on
    return int((chance_of_none >= RISK).sum())
