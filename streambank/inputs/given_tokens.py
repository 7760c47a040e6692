"""Trials as rows: a generation, a store or `sb.tokenize`'s result gives its exact ids, never tokenised again."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.sites import model_id, with_trial_dim
from streambank.errors import StreambankError
from streambank.inputs.labels import prefixed
from streambank.inputs.tokenised import Prompts, require_fits
from streambank.inputs.tokenizer import Tokenizer, tokenizer_for
from streambank.workers.model.spec import ModelSpec


def is_generation(value: Any) -> bool:
    """Whether this is a result of `sb.generate`, or a selection of one."""
    return isinstance(value, xr.Dataset) and "generated" in value.data_vars and "n_generated" in value.variables


def require_tokens(dataset: xr.Dataset) -> xr.Dataset:
    """The trials of a dataset, checked to have all that their prompts are made of."""
    has_tokens = "token_id" in dataset and "n_tokens" in dataset
    if is_generation(dataset) and not has_tokens:
        raise StreambankError(
            "This generation does not hold its prompts' tokens, so it can't be used as rows. Generate it again, "
            "into another `out`."
        )
    if not has_tokens:
        raise StreambankError(
            "This dataset has no tokens. Give a selection from sb.generate, sb.tokenize or sb.open, or other rows."
        )
    if "trial" not in dataset.dims and "trial" in dataset.coords:  # one trial, picked by its number
        steps = {"step": dataset.step.variable} if "step" in dataset.dims else {}
        return with_trial_dim(dataset.drop_vars(list(steps), errors="ignore")).assign_coords(steps)
    return with_trial_dim(dataset)


def given_prompts(dataset: xr.Dataset, tokenizer: Tokenizer, spec: ModelSpec, room: int) -> Prompts:
    if not _has_same_ids(dataset, tokenizer, spec):
        raise StreambankError(
            "These trials' token ids come from another tokenizer, and would mean other text to this one. Use a model "
            "with the same tokenizer, or pass their text as rows."
        )
    prompts = Prompts.of(dataset)
    if is_generation(dataset):
        prompts = _with_completions(prompts, dataset)
    for row, tokens in enumerate(prompts.tokens):
        require_fits(row, tokens, spec, room)
    return prompts


def _has_same_ids(dataset: xr.Dataset, tokenizer: Tokenizer, spec: ModelSpec) -> bool:
    is_same_model = model_id(dataset) == spec.id
    if "vocabulary" in dataset.attrs:
        return dataset.attrs["vocabulary"] == tokenizer.vocabulary
    # A store knows its tokenizer only by name, and one that was never saved has none.
    name = dataset.attrs.get("tokenizer")
    if not name or (name == tokenizer.source.name_or_path and is_same_model):
        return is_same_model
    try:
        return tokenizer_for(spec, name).vocabulary == tokenizer.vocabulary
    except StreambankError:  # it has moved
        return is_same_model


def _with_completions(prompts: Prompts, generation: xr.Dataset) -> Prompts:
    """Each prompt, followed by the tokens of its completion as the span `completion`."""
    counts = generation.n_generated.values.astype(np.int64)
    if not np.array_equal(generation.step.values.ravel()[: counts.max()], np.arange(counts.max())):
        raise StreambankError("This generation has lost some of its tokens. Select trials, but not along `step`.")
    generated = generation.generated.transpose("trial", ...).values.reshape(len(counts), -1)
    completion = np.stack([prompts.lengths, prompts.lengths + counts], 1)
    earlier = prefixed("completion", prompts.span_names)  # for a span that the prompts already call so
    return replace(
        prompts,
        tokens=[np.append(ids, more[:n].astype(np.int32)) for ids, more, n in zip(prompts.tokens, generated, counts)],
        span_names=[*(earlier if name == "completion" else name for name in prompts.span_names), "completion"],
        spans=np.concatenate([prompts.spans, completion[:, None]], 1),
    )
