"""Whether the edits leave activations like those that the model makes itself."""

import numpy as np
import pandas as pd
import xarray as xr

from streambank.confidence.trial_sets import TrialSets

POSITIONS = ["PANL", "PANL+1"]
MOST_TRIALS = 50  # of each of high and low: plenty for a mean, and little to hold in memory


def compare_with_clean(
    store: xr.Dataset, sets: TrialSets, means: xr.DataArray, vectors: xr.DataArray | None, strength: float
) -> pd.DataFrame:
    """Each edit, made on stored activations: the mean cosine with the clean one, and the mean ratio of their norms."""
    rows = sets.balanced("distribution", sets.build, MOST_TRIALS, MOST_TRIALS)
    high, low = sets.group(rows, True), sets.group(rows, False)
    clean = store.resid.sel(trial=np.concatenate([high, low]), position=POSITIONS).variable.compute()
    edited = {
        "ablation": means.sel(position=POSITIONS).variable,
        "swap": clean.roll(trial=len(high)),  # each trial gets one of the other group
    }
    if vectors is not None:
        step = strength * vectors.sel(position=POSITIONS).variable
        edited |= {"steering up": clean + step, "steering down": clean - step}
    found = []
    for name, values in edited.items():
        own, theirs = (((each**2).sum("hidden")) ** 0.5 for each in (clean, values))
        measures = {"cosine": (clean * values).sum("hidden") / (own * theirs), "norm ratio": theirs / own}
        table = xr.Dataset(measures, {"layer": store.layer.values, "position": POSITIONS}).mean("trial")
        found.append(table.to_dataframe().reset_index().assign(edit=name))
    return pd.concat(found)[["edit", "position", "layer", "cosine", "norm ratio"]]
