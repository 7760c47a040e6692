"""`sb.attention`: one trial's stored attention patterns, with the text of its tokens."""

from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.sites import site_values
from streambank.errors import StreambankError
from streambank.inputs.continuations import Continuations
from streambank.interventions.scope import model_and_trials


def attention(
    data: xr.Dataset, *, model: Any = None, tokenizer: Any = None, trust_remote_code: bool = False
) -> xr.DataArray:
    """One trial's `pattern`, cut to its prompt and labelled with `token_text`, for `sb.plot` and `sb.to_csv`."""
    if not isinstance(data, xr.Dataset) or data.sizes.get("trial", 1) != 1:
        raise StreambankError("Give one trial of a dataset, as in sb.attention(ds.sel(trial=0)).")
    pattern = site_values(data, "pattern")
    options = {"tokenizer": tokenizer, "trust_remote_code": trust_remote_code}
    _, own_tokenizer, _ = model_and_trials(data, model, options, None)
    words = Continuations(own_tokenizer)
    pattern = pattern.isel(trial=0, missing_dims="ignore")
    pattern = pattern.isel(token=pattern["token"].values < int(pattern.n_tokens))
    # A selection may skip tokens, and bytes from both sides of a gap would spell another character.
    gaps = np.flatnonzero(np.diff(pattern["token"].values) != 1) + 1
    stretches = np.split(pattern.token_id.values, gaps)
    texts = [words.token_text(ids, place) for ids in stretches for place in range(len(ids))]
    return pattern.assign_coords(token_text=("token", np.array(texts, object)))
