"""`sb.label_tokens`: the text at each token number of a result, for its plots and tables."""

import re
from collections import Counter
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from streambank.analysis.tables import TOKEN_TEXT
from streambank.errors import StreambankError
from streambank.inputs.continuations import BROKEN, Continuations
from streambank.interventions.scope import Scope, model_and_trials

Result = TypeVar("Result", xr.Dataset, xr.DataArray)
MOST_NAMED = 2  # different tokens at one place, as in a clean prompt and its corrupted twin; more make no label


def label_tokens(
    result: Result, trials: xr.Dataset, *, model: Any = None, tokenizer: Any = None, trust_remote_code: bool = False
) -> Result:
    """A result whose positions are token numbers, with `token_text` from the trials that it was computed for.

    Where trials differ, the text is both tokens; or, if there are more, their span's name or their count.
    """
    if not isinstance(result, xr.Dataset | xr.DataArray) or not isinstance(trials, xr.Dataset):
        raise StreambankError("Give a result, then the selection of trials that it was computed for.")
    if not _token_numbers(result):
        raise StreambankError(
            "This result's positions are not token numbers. Sweep with positions='each', or name them as 'tokens[3]'."
        )
    scope = Scope(
        *model_and_trials(trials, model, {"tokenizer": tokenizer, "trust_remote_code": trust_remote_code}, None)
    )
    if "prompt_id" in result.coords and set(np.ravel(result.prompt_id)) != set(scope.trials.prompt_id.values):
        raise StreambankError("This result is not of these trials. Give the trials that it was computed for.")
    return result.assign_coords({TOKEN_TEXT: _texts(_token_numbers(result), scope)})


def with_token_text(result: xr.Dataset, scope: Scope) -> xr.Dataset:
    """`label_tokens` if the result has an axis of tokens, and no label of the user's has that name."""
    numbers = _token_numbers(result)
    if len(numbers) < 2 or TOKEN_TEXT in scope.trials.coords:
        return result
    return result.assign_coords({TOKEN_TEXT: _texts(numbers, scope)})


def _token_numbers(result: xr.Dataset | xr.DataArray) -> list[int]:
    """Those of its positions; none unless every position is one."""
    if "position" not in result.dims:
        return []
    labels = result["position"].values
    if labels.dtype.kind in "iu":
        return labels.tolist()
    matches = [re.fullmatch(r"tokens\[(-?\d+)]", str(label)) for label in labels]
    return [int(match[1]) for match in matches if match] if all(matches) else []


def _texts(numbers: list[int], scope: Scope) -> xr.Variable:
    words = Continuations(scope.tokenizer)
    return xr.Variable("position", np.array([_text_at(number, scope, words) for number in numbers], object))


def _text_at(number: int, scope: Scope, words: Continuations) -> str:
    lengths = scope.layout.lengths
    places = np.full_like(lengths, number) if number >= 0 else lengths + number
    rows = np.flatnonzero((places >= 0) & (places < lengths))
    ids = Counter(int(scope.prompts[row][places[row]]) for row in rows)
    count = len(ids)
    if count <= MOST_NAMED:
        texts = [words.text([token]) for token, _ in ids.most_common()]
        if any(BROKEN in text for text in texts):  # one token can be part of another character in each trial
            whole = Counter(words.token_text(scope.prompts[row], places[row]) for row in rows)
            texts = [text for text, _ in whole.most_common()]
        count = len(texts)
        if count <= MOST_NAMED:
            return " /".join(texts)
    spans = {
        name: (stop - start)[rows].sum()
        for name, (start, stop) in scope.layout.spans.items()
        if ((start <= places) & (places < stop))[rows].all()
    }
    return "{" + min(spans, key=spans.__getitem__) + "}" if spans else f"{count:,} different"
