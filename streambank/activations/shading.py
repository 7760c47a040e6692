"""`sb.shade_tokens`: prompts' text, with a probe's output or an effect at each token."""

from os import PathLike
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.activations.span_tokens import span_tokens
from streambank.analysis.plots.shaded import Piece, ShadedText
from streambank.analysis.probing.fitted import Probe
from streambank.analysis.sites import with_trial_dim
from streambank.errors import StreambankError, listing
from streambank.inputs.continuations import BROKEN, CHARACTER_BYTES, Continuations
from streambank.inputs.prompts import token_rows
from streambank.interventions.scope import model_and_trials
from streambank.options import ModelOptions, takes_options

MOST_TOKENS = 50_000  # each is 100 bytes of HTML, and a notebook slows with more


@takes_options
def shade_tokens(
    trials: xr.Dataset,
    by: Probe | xr.DataArray,
    *,
    limits: tuple[float, float] | None = None,
    path: str | PathLike[str] | None = None,
    model: Any = None,
    **options: Unpack[ModelOptions],
) -> ShadedText:
    """Show these trials' tokens, shaded by a probe's output or by an array, and save them as HTML if `path` is given.

    A probe needs a store with every token. An array has token numbers along `token` or, as from a sweep with
    `positions="each"`, along `position`; and it may have `trial`. `limits` are the values of the two strongest shades.
    """
    if not isinstance(trials, xr.Dataset) or not isinstance(by, Probe | xr.DataArray):
        raise StreambankError("Give a selection of trials, then a fitted probe or a DataArray of values by token.")
    _, tokenizer, tokenised = model_and_trials(trials, model, options, None)
    prompts = token_rows(tokenised)
    if (count := sum(map(len, prompts))) > MOST_TOKENS:
        raise StreambankError(f"These trials have {count:,} tokens; up to {MOST_TOKENS:,} can be shown. Select fewer.")
    if isinstance(by, Probe):
        values = _probe_outputs(by, with_trial_dim(trials), list(map(len, prompts)))
        label = _probe_label(by)
    else:
        values = _given_values(by, tokenised, list(map(len, prompts)))
        label = str(by.name or "value").replace("_", " ")
    low, high = _limits(by, np.concatenate(values)) if limits is None else limits
    if not -np.inf < low < high < np.inf:
        raise StreambankError(f"limits is {limits}. Give a lower number and a higher one.")
    words = Continuations(tokenizer)
    shown = zip(tokenised.trial.values, prompts, values)
    found = ShadedText({f"trial {trial}": _pieces(words, ids, own) for trial, ids, own in shown}, label, (low, high))
    if path is not None:
        found.write(path)
    return found


def _probe_outputs(probe: Probe, trials: xr.Dataset, lengths: list[int]) -> list[np.ndarray]:
    if len(probe.classes or ()) > 2:
        raise StreambankError("This probe has several classes, and a shade is one number. Fit one against the rest.")
    if probe.site != "resid":
        raise StreambankError(
            f"This probe reads {probe.site!r}, and only 'resid' is stored at every token. Fit one there."
        )
    at_layer = trials.drop_dims("layer", errors="ignore").assign_coords(layer=probe.layer)
    return np.split(probe.predict(span_tokens(at_layer, "tokens")).values, np.cumsum(lengths)[:-1])


def _gives_probability(by: Probe | xr.DataArray) -> bool:
    return isinstance(by, Probe) and by.classes is not None and by.method == "linear"


def _probe_label(probe: Probe) -> str:
    output = f"{probe.target} = {probe.classes[1]}" if probe.classes else probe.target
    return f"{f'P({output})' if _gives_probability(probe) else output}, by a probe of layer {probe.layer}"


def _given_values(given: xr.DataArray, trials: xr.Dataset, lengths: list[int]) -> list[np.ndarray]:
    along = "token" if "token" in given.dims else "position"
    given = given.squeeze([dim for dim in given.dims if dim not in ("trial", along) and given.sizes[dim] == 1])
    if along not in given.dims or given[along].dtype.kind not in "iu" or set(given.dims) - {"trial", along}:
        raise StreambankError(
            f"The values have the dimensions {listing(given.dims)}; they need token numbers along `token` or "
            "`position`, with at most `trial` besides. Sweep with positions='each', and select one layer."
        )
    if "trial" in given.coords and "trial" not in given.dims:
        given = given.expand_dims("trial")
    given = given.assign_coords({along: given[along].values}).reindex({along: np.arange(max(lengths))})
    if "trial" in given.dims:
        given = _of_trials(given, trials)
    rows = np.broadcast_to(given.transpose(..., along).values.astype(float), (len(lengths), max(lengths)))
    return [row[:length] for row, length in zip(rows, lengths)]


def _of_trials(given: xr.DataArray, trials: xr.Dataset) -> xr.DataArray:
    """The rows of these trials: by number, and checked by prompt. Without numbers, there must be one for each."""
    if "trial" not in given.coords and given.sizes["trial"] == trials.sizes["trial"]:
        return given
    if "trial" in given.coords and given.indexes["trial"].is_unique and np.isin(trials.trial, given.trial).all():
        given = given.sel(trial=trials.trial.values)
        if "prompt_id" not in given.coords or (given.prompt_id.values == trials.prompt_id.values).all():
            return given
    raise StreambankError("The values are not of these trials. Give the trials that they were computed for.")


def _limits(by: Probe | xr.DataArray, values: np.ndarray) -> tuple[float, float]:
    """White is even odds, the middle of a regression's outputs, or else 0."""
    if _gives_probability(by):
        return 0.0, 1.0
    known = values[np.isfinite(values)]
    if isinstance(by, Probe) and by.classes is None and np.ptp(known):
        return float(known.min()), float(known.max())
    reach = float(abs(known).max(initial=0)) or 1.0
    return -reach, reach


def _pieces(words: Continuations, ids: np.ndarray, values: np.ndarray) -> list[Piece]:
    pieces, start = [], 0
    for stop in range(1, len(ids) + 1):
        text = words.text(ids[start:stop].tolist())
        if not text.endswith(BROKEN) or stop - start == CHARACTER_BYTES or stop == len(ids):
            pieces.append(Piece(text, start, values[start:stop]))
            start = stop
    return pieces
