"""`sb.generate`: batched answers, greedy or sampled, with their log-probabilities."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.inputs.prompts import Prompting
from streambank.inputs.trials import carried, trials_of
from streambank.interventions.completions import Completions, sampling_of
from streambank.interventions.edits.base import Fixed, plan_fixed
from streambank.interventions.plans import Variables, Work, choice_variables, results_of, shared_attrs
from streambank.interventions.readouts.choices import ReadoutLike, prepare_choices
from streambank.interventions.scope import Scope
from streambank.models import open_model
from streambank.options import JobOptions, takes_options
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.store.geometry import least_job_tokens
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job

# Decoding reads all the weights at each step, so it wants large batches: up to the size at which the products reach
# their full rate, and smaller only to keep eight workers busy.
JOBS, JOB_PROMPTS, PROMPTS_PER_STEP = 8, (128, 512), 16
JOB_TOKENS = 2048  # of prompts, which fill a pass
_OUR_NAMES = re.compile("completion|n_generated|logprob|stopped|generated|token_logprob|logits|value|choice_.*|sample")
_TOKENS = ("token", "span", "token_id", "n_tokens", "span_start", "span_stop", "model_id", "as_typed")


@takes_options
def generate(
    model: Any,
    rows: Any,
    *,
    max_new_tokens: int = 32,
    stop: str | Sequence[str] | None = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    samples: int = 1,
    seed: int = 0,
    edits: Fixed | Iterable[Fixed] | None = None,
    readout: ReadoutLike = None,
    whole: bool = False,
    out: Location | None = None,
    allow_other_model: bool = False,
    **options: Unpack[JobOptions],
) -> xr.Dataset:
    """Continue each prompt until the model ends, a `stop` text appears, or `max_new_tokens`; greedily, by default.

    Gives `completion`, its `n_generated` tokens, their mean `logprob`, and whether it `stopped` before the limit;
    `generated` and `token_logprob` have every step, the stopping one too. Each of a row's `samples` is a trial.
    `readout` adds `logits` and `choice_prob`, as in `sb.sweep`. The result is rows for `sb.extract` and `sb.sweep`.
    """
    placement, prompting = Placement.of(options), Prompting(options)
    sampling, rows = sampling_of(temperature, top_p, samples, seed), prompting.read(rows)
    spec, tokenizer = open_model(model, options, out)
    completions = Completions(spec, tokenizer, max_new_tokens, stop, sampling)
    trials = trials_of(rows, prompting, spec, tokenizer, room=max_new_tokens)
    scope = Scope(spec, tokenizer, trials, allow_other_model, has_edits=bool(edits))
    fixed, (choices, coords) = plan_fixed(edits, scope), prepare_choices(scope, readout, whole)
    work = Work.of(scope, samples, [choices], completions.decoding, fixed)
    labels = carried(trials, lambda name: bool(_OUR_NAMES.fullmatch(name)))
    table = xr.Dataset(coords=labels | coords | {"step": np.arange(max_new_tokens)})
    settings = {"rows": fingerprint([each.values for each in table.coords.values()]), **completions.settings}
    table = table.assign_coords({name: trials[name].variable for name in _TOKENS if name in trials})
    table = table.assign_attrs({**trials.attrs, **shared_attrs(scope, fixed, choices)})
    count = len(work.rows)
    if samples > 1:
        table = table.isel(trial=work.rows).assign_coords(
            trial=np.arange(count), sample=("trial", np.arange(count) % samples)
        )
    own: Variables = {"generated": (["step"], "int32"), "token_logprob": (["step"], "float32")}
    variables: Variables = {
        name: (["trial", *dims], dtype) for name, (dims, dtype) in (own | choice_variables(choices)).items()
    }
    block = {"trial": _job_trials(work, max_new_tokens)}

    def job(region: dict[str, slice]) -> Job:
        return work.job(region, cost=len(work.rows[region["trial"]]))

    results = results_of("generate", scope, settings, table, variables, block, work, fixed)
    return results.compute(job, placement, out, "prompts", model=spec, summary=lambda each: _texts(each, completions))


def _job_trials(work: Work, steps: int) -> int:
    own, spared = work.own_tokens()
    least = max(min(JOB_PROMPTS[0], PROMPTS_PER_STEP * steps), least_job_tokens(JOB_TOKENS, spared) / own.mean())
    most = int(min(max(len(own) // JOBS, least), JOB_PROMPTS[1]))
    return math.ceil(len(own) / math.ceil(len(own) / most))  # so that the jobs are equal


def _texts(result: xr.Dataset, completions: Completions) -> xr.Dataset:
    texts, counts, stopped = zip(*map(completions.read, result.generated.values))
    logprobs = zip(result.token_logprob.values, counts)
    means = [row[:count].mean(dtype=float) if count else np.nan for row, count in logprobs]
    found = {"completion": np.array(texts, object), "n_generated": counts, "logprob": means, "stopped": stopped}
    return xr.Dataset({name: ("trial", np.asarray(values)) for name, values in found.items()})
