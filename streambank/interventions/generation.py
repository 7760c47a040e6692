"""`sb.generate`: batched greedy answers, with their log-probabilities."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streambank.errors import StreambankError
from streambank.inputs.prompts import Prompting, token_rows
from streambank.inputs.tokenizer import Tokenizer
from streambank.inputs.trials import carried, trials_of
from streambank.interventions.readout import ReadoutLike, read_choices
from streambank.models import open_model
from streambank.options import (
    JobOptions,
    takes_options,
)
from streambank.store.files import Location
from streambank.store.fingerprints import fingerprint
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.jobs.generate import Decoding, GenerateJob
from streambank.workers.jobs.results import Results
from streambank.workers.model.spec import ModelSpec


class Completions:
    """Where generation ends, and the text of what was generated."""

    def __init__(self, spec: ModelSpec, words: Tokenizer, steps: int, stop: str | Sequence[str] | None) -> None:
        from transformers import GenerationConfig

        self.words, self.stops = words, [stop] if isinstance(stop, str) else list(stop or ())
        if not isinstance(steps, int) or steps < 1 or not all(self.stops):
            raise StreambankError("Generate 1 or more tokens, and give `stop` as text that is not empty.")
        config = getattr(spec.loaded, "generation_config", None)
        if config is None and (not os.path.isdir(spec.name) or os.path.exists(f"{spec.name}/generation_config.json")):
            with suppress(OSError):
                config = GenerationConfig.from_pretrained(spec.name, revision=spec.options["revision"])
        ends = [*np.atleast_1d(getattr(config, "eos_token_id", [])).tolist(), words.source.eos_token_id]
        self.ends = {token for token in ends if token is not None}
        self.decoding = Decoding(
            steps, frozenset(self.ends | set(words.containing(self.stops).tolist() if self.stops else ()))
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.decoding.max_new_tokens, "stop": self.stops}

    def read(self, tokens: np.ndarray) -> tuple[str, int, bool]:
        """The text before any stop, how many tokens made it, and whether it ended before the token limit."""
        ids = [token for token in tokens.tolist() if token >= 0]
        kept = [token for token in ids if token not in self.ends]
        text = self.words.decode(kept)
        cut = min((at for stop in self.stops if (at := text.find(stop)) >= 0), default=None)
        if cut is None:
            return text, len(kept), len(kept) < len(ids)
        return (
            text[:cut],
            next(n for n in range(len(kept) + 1) if self.words.decode(kept[:n]).startswith(text[:cut])),
            True,
        )


@takes_options
def generate(
    model: Any,
    rows: Any,
    *,
    max_new_tokens: int = 32,
    stop: str | Sequence[str] | None = None,
    readout: ReadoutLike = None,
    out: Location | None = None,
    **options: Unpack[JobOptions],
) -> xr.Dataset:
    """Continue each prompt greedily, until the model ends, a `stop` text appears, or `max_new_tokens`.

    Gives `completion`, its `n_generated` tokens, their mean `logprob`, and whether it `stopped` before the limit;
    `generated` and `token_logprob` have every step, the stopping one too. `readout` adds the first step's `logits`
    and `choice_prob`, as in `sb.sweep`.
    """
    placement, prompting = Placement.of(options), Prompting(options)
    rows = prompting.read(rows)
    spec, words = open_model(model, options)
    completions = Completions(spec, words, max_new_tokens, stop)
    trials = trials_of(rows, prompting, spec, words, room=max_new_tokens)
    prompts = token_rows(trials)
    taken = [
        "completion",
        "n_generated",
        "logprob",
        "stopped",
        "generated",
        "token_logprob",
        "logits",
        "value",
        "choice_.*",
    ]
    choices, coords = read_choices(readout, None, trials, words)
    table = xr.Dataset(coords=carried(trials, taken) | coords | {"step": np.arange(max_new_tokens)}, attrs=trials.attrs)
    settings = {
        "revision": spec.revision,
        "dtype": spec.dtype,
        "rows": fingerprint([v.values for v in table.coords.values()]),
    }
    variables: dict[str, tuple[Sequence[str], str]] = {
        "generated": (("trial", "step"), "int32"),
        "token_logprob": (("trial", "step"), "float32"),
    }
    variables |= {"logits": (("trial", "choice"), "float32"), "choice_prob": (("trial",), "float32")} if readout else {}
    # Decoding reads all the weights at each step, so it wants large batches.
    jobs = -(-len(prompts) // int(np.clip(len(prompts) // 8, min(128, 16 * max_new_tokens), 512)))
    results = Results(
        "generate", settings | completions.settings, table, variables, {"trial": -(-len(prompts) // jobs)}
    )

    def job(region: dict[str, slice]) -> Job:
        return Job(
            GenerateJob(prompts[region["trial"]], choices[region["trial"]], completions.decoding),
            cost=len(prompts[region["trial"]]),
        )

    def summary(result: xr.Dataset) -> xr.Dataset:
        texts, counts, stopped = zip(*map(completions.read, result.generated.values))
        means = [
            row[:count].mean(dtype=float) if count else np.nan
            for row, count in zip(result.token_logprob.values, counts)
        ]
        found = {"completion": np.array(texts, object), "n_generated": counts, "logprob": means, "stopped": stopped}
        return xr.Dataset({name: ("trial", np.asarray(values)) for name, values in found.items()})

    return results.compute(job, placement, out, "prompts", model=spec, summary=summary)
