"""Choosing donors for swaps."""

import logging
from collections.abc import Sequence

import numpy as np
import xarray as xr

from streambank.analysis.probing.folds import codes
from streambank.analysis.sites import complete_trials, with_trial_dim
from streambank.errors import StreambankError, listing
from streambank.inputs.positions import Layout
from streambank.interventions.grid import as_list

log = logging.getLogger("streambank")


def match_donors(
    recipients: xr.Dataset,
    pool: xr.Dataset,
    *,
    spans: Sequence[str] = ("question", "answer"),
    bins: int = 10,
    seed: int = 0,
) -> xr.DataArray:
    """For each recipient, a random trial of `pool` whose spans' token lengths fall in the same quantile bins.

    Without one, the nearest bins serve, earlier spans first. No trial gets its own prompt. `attrs` has the match rates.
    """
    recipients, pool, spans = with_trial_dim(recipients), with_trial_dim(pool), as_list(spans)
    pool = pool.isel(trial=complete_trials(pool)) if "token_index" in pool else pool
    layouts = Layout.of(recipients), Layout.of(pool)
    if unknown := [span for span in spans if any(layout.span(span) is None for layout in layouts)]:
        raise StreambankError(
            f"There is no span {listing(unknown)} to match on. Give spans= from: {listing(layouts[0].spans)}."
        )
    ours, theirs = (
        np.stack([stop - start for start, stop in filter(None, map(each.span, spans))], 1) for each in layouts
    )
    edges = np.quantile(np.vstack([ours, theirs]), np.arange(1, bins) / bins, axis=0)
    our_bins, their_bins = ((lengths[:, None] > edges).sum(1) for lengths in (ours, theirs))
    random, chosen = np.random.default_rng(seed), []
    cells, cell_of = np.unique(their_bins, axis=0, return_inverse=True)
    members = [np.flatnonzero(cell_of.ravel() == i) for i in range(len(cells))]
    ids, own_ids = np.split(codes(np.concatenate([pool.prompt_id, recipients.prompt_id])), [pool.sizes["trial"]])
    for own, prompt in zip(our_bins, own_ids):
        for cell in np.lexsort(np.abs(cells - own).T[::-1]):
            if len(others := members[cell][ids[members[cell]] != prompt]):
                chosen.append(random.choice(others))
                break
        else:
            raise StreambankError("The pool holds no prompt other than a recipient's own. Use a larger pool.")
    same = our_bins == their_bins[chosen]
    attrs = {"match_rate": float(same.all(1).mean())}
    for i, span in enumerate(spans):
        attrs |= {
            f"{span}_match_rate": float(same[:, i].mean()),
            f"{span}_length_gap": float(np.abs(ours - theirs[chosen])[:, i].mean()),
        }
    log.info("Donors match their recipients' length bins in %.0f%% of trials.", 100 * attrs["match_rate"])
    return xr.DataArray(pool.trial.values[chosen], dims="trial", name="donor", attrs=attrs)
