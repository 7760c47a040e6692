"""`sb.sweep`: plan an edit's grid as jobs, run them, and summarise the result."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.analysis.metrics import metrics
from streambank.analysis.sites import model_id, with_trial_dim
from streambank.errors import StreambankError
from streambank.inputs.positions import Layout
from streambank.inputs.prompts import Prompting, require_fits, token_rows
from streambank.inputs.tokenizer import Tokenizer, tokenizer_for
from streambank.inputs.trials import carried, trials_of
from streambank.interventions.edits import Edit, Planned, Restore, Setting
from streambank.interventions.generation import Completions
from streambank.interventions.readout import ReadoutLike, read_choices
from streambank.interventions.sweep_jobs import SweepJobs
from streambank.models import model_attrs, open_model, stored_model
from streambank.options import (
    JobOptions,
    PromptOptions,
    takes_options,
)
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.workers.executors.placement import Placement
from streambank.workers.jobs.results import Results
from streambank.workers.model.spec import ModelSpec

log = logging.getLogger("streambank")
_MEASURES = "logits|top_token|choice_prob|generated|completion|number|mean_number|logit_diff|(top_|expected_)confidence"
_OUR_NAMES = [
    rf"(null_|clean_|corrupt_)?({_MEASURES}|(top_token_)?change_rate|unparsed_rate)(_change|_recovery)?(_se|_floor)?",
    "n|value|noise_floor|overlap|donor|donor_prompt_id|choice_token|choice_text",
]
_NUMBER = re.compile(r"\s*(-?\d+(?:\.\d+)?)")


@takes_options
def sweep(
    trials: Any,
    edit: Edit,
    *,
    layers: Any = None,
    positions: Any = None,
    readout: ReadoutLike = None,
    values: Any = None,
    generate: int = 0,
    stop: str | Sequence[str] | None = None,
    out: Location | None = None,
    model: Any = None,
    dry_run: bool = False,
    **options: Unpack[JobOptions],
) -> xr.Dataset:
    """Make an edit at each layer and position, in each trial, and read the next token's logits.

    `trials` is a selection from a store, or rows with `model` and `template`. `values` gives each choice of `readout`
    a number, for the confidence metrics. `generate` continues greedily for that many tokens. With `out`, results are
    stored as they finish, and the same call resumes. `dry_run=True` checks everything and gives the cost in `attrs`.
    """
    placement = Placement.of(options)
    if not isinstance(edit, Edit):
        raise StreambankError("`edit` must be an sb.Steer, sb.Replace, sb.Restore or sb.Knockout.")
    if readout is None and (not generate or values is not None):
        raise StreambankError("There is nothing to read. Give readout=[...] (which `values` needs), or generate=N.")
    if isinstance(trials, xr.Dataset):
        if any(options.get(name) is not None for name in ("revision", *PromptOptions.__annotations__)):
            raise StreambankError("These trials already have their template, bos and revision. Leave those out.")
        trials, spec, words = _with_model(
            trials, model, options.get("dtype"), options.get("tokenizer"), options.get("trust_remote_code", False)
        )
    elif model is None:
        raise StreambankError("A sweep from rows needs model= and template=.")
    else:
        prompting = Prompting(options)
        rows = prompting.read(trials)
        spec, words = open_model(model, options)
        trials = trials_of(rows, prompting, spec, words)
    prompts, layout = token_rows(trials), Layout.of(trials)
    require_fits(int(layout.lengths.argmax()), prompts[layout.lengths.argmax()], spec, generate)
    prompting = Prompting.recorded(trials.attrs)
    planned = edit.plan(
        Setting(
            spec,
            trials,
            layout,
            layers,
            positions,
            lambda rows: trials_of(prompting.read(rows), prompting, spec, words),
        )
    )
    if not (planned.present.any() if planned.positions and planned.positions.each else planned.present.all(1).any()):
        raise StreambankError("No trial has all of these positions, so they can't be compared. Sweep fewer at a time.")
    choices, coords = read_choices(readout, values, trials, words)
    completions = Completions(spec, words, generate, stop) if generate else None
    table = _table(trials, planned, coords | ({"step": np.arange(generate)} if generate else {}))
    table.attrs = model_attrs(spec) | {
        "edit": type(edit).__name__,
        "overlap": int(table.overlap.sum()),
        **planned.attrs,
    }
    variables = _variables(table, isinstance(edit, Restore))
    jobs = SweepJobs(planned, prompts, choices, spec.n_layers, completions.decoding if completions else None)
    values_per_trial = sum(math.prod(table.sizes[dim] for dim in dims[1:]) for dims, _ in variables.values())
    if dry_run:
        return table.assign_attrs(
            passes=jobs.passes, tokens=jobs.cost, estimated_bytes=4 * values_per_trial * len(prompts)
        )

    def summary(result: xr.Dataset) -> xr.Dataset:
        texts = _read_generated(result, completions) if completions else {}
        return metrics(result.assign(texts)).assign(texts)

    results = Results(
        "sweep", _settings(table, planned, completions), table, variables, jobs.block(values_per_trial), planned.reads
    )
    return results.compute(jobs.at, placement, out, "tokens", model=spec, summary=summary)


def _with_model(
    trials: xr.Dataset, model: Any, dtype: Any, tokenizer: Any, trust_remote_code: bool
) -> tuple[xr.Dataset, ModelSpec, Tokenizer]:
    if "token_id" not in trials or "revision" not in trials.attrs:
        raise StreambankError("This dataset has lost its tokens or its attributes. Give a selection from sb.open.")
    spec, trials = stored_model(trials.attrs, model, dtype, trust_remote_code), with_trial_dim(trials)
    if model_id(trials) != spec.id:
        raise StreambankError(
            "These trials are not from the model that their attributes name. Sweep one store at a time."
        )
    if tokenizer is None and model is None and trials.attrs.get("tokenizer") != trials.attrs["model"]:
        tokenizer = trials.attrs.get("tokenizer")
    return trials, spec, tokenizer_for(spec, tokenizer)


def _settings(table: xr.Dataset, planned: Planned, completions: Completions | None) -> dict[str, Any]:
    """What must be equal for a stored sweep to be resumed."""
    positions = planned.positions
    return {
        **{name: table.attrs[name] for name in ("edit", "revision", "dtype")},
        **planned.settings,
        "trials": fingerprint([coord.values for coord in table.coords.values() if coord.dims == ("trial",)]),
        "layers": [planned.layers.labels.tolist(), planned.layers.groups],
        "positions": [positions.labels.tolist(), fingerprint(positions.ranges)] if positions else None,
        "readout": fingerprint([table[name].values for name in ("choice", "choice_token", "value") if name in table]),
        "generation": completions.settings if completions else None,
    }


def _table(trials: xr.Dataset, planned: Planned, coords: dict[str, Any]) -> xr.Dataset:
    built_from = set(planned.built_from)
    overlap = np.array([prompt in built_from for prompt in trials.prompt_id.values])
    if overlap.any():
        log.warning(
            "%d of the swept trials also built the edit's vectors or means; `overlap` marks them.", overlap.sum()
        )
    coords = {
        **carried(trials, _OUR_NAMES),
        "layer": planned.layers.labels,
        **coords,
        **planned.coords,
        "overlap": ("trial", overlap),
    }
    return xr.Dataset(coords=coords | ({"position": planned.positions.labels} if planned.positions else {}))


def _variables(table: xr.Dataset, corrupts: bool) -> dict[str, tuple[Sequence[str], str]]:
    passes = {"": ["trial", "layer", "position", "strength"], "null_": ["trial", "position"], "clean_": ["trial"]}
    read: dict[str, tuple[list[str], str]] = {"top_token": ([], "int32")}
    read |= {"logits": (["choice"], "float32"), "choice_prob": ([], "float32")} if "choice" in table.dims else {}
    read |= {"generated": (["step"], "int32")} if "step" in table.dims else {}
    return {
        prefix + name: ([dim for dim in dims if dim in table.dims] + last, dtype)
        for prefix, dims in (passes | ({"corrupt_": ["trial"]} if corrupts else {})).items()
        for name, (last, dtype) in read.items()
    }


def _read_generated(result: xr.Dataset, completions: Completions) -> dict[str, Any]:
    """Each generated text, and the number that it starts with; NaN if it starts with none."""
    found = {}
    for name in [str(name) for name in result.data_vars if str(name).endswith("generated")]:
        tokens = result[name].values
        distinct, which = np.unique(tokens.reshape(-1, tokens.shape[-1]), axis=0, return_inverse=True)
        texts = [completions.read(row)[0] for row in distinct]
        numbers = [float(match[1]) if (match := _NUMBER.match(text)) else np.nan for text in texts]
        for label, values in (("completion", np.array(texts, object)), ("number", np.array(numbers))):
            found[name.replace("generated", label)] = result[name].dims[:-1], values[which.reshape(tokens.shape[:-1])]
    return found
