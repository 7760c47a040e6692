"""How a call generates: where it ends, how it samples, and the text of what it made."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.continuations import Continuations
from streambank.inputs.tokenizer import Tokenizer
from streambank.values import leading_number
from streambank.workers.jobs.decoding import Decoding, Ending
from streambank.workers.jobs.sampling import Sampling
from streambank.workers.model.spec import ModelSpec


def sampling_of(temperature: float | None, top_p: float, samples: int, seed: int) -> Sampling | None:
    """None for greedy decoding. Asking for `top_p` or several samples, and no temperature, means a temperature of 1."""
    if not isinstance(samples, Integral) or samples < 1 or not isinstance(seed, Integral) or seed < 0:
        raise StreambankError(f"samples is {samples!r} and seed {seed!r}. Give whole numbers, from 1 and from 0 up.")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise StreambankError(f"top_p is {top_p!r}. Give a probability above 0, and up to 1.")
    asks_for_draws = samples > 1 or top_p < 1
    temperature = float(asks_for_draws) if temperature is None else temperature
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        raise StreambankError(f"temperature is {temperature!r}. Give a positive number, or 0 for the likeliest token.")
    if temperature == 0 and samples > 1:
        raise StreambankError("At temperature 0 all samples are the same. Raise the temperature, or take one.")
    return Sampling(float(temperature), float(top_p), int(seed)) if temperature else None


class Completions:
    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        steps: int,
        stop: str | Sequence[str] | None,
        sampling: Sampling | None,
    ) -> None:
        self.continuations, self.stops = Continuations(tokenizer), [stop] if isinstance(stop, str) else list(stop or ())
        if not isinstance(steps, int) or steps < 1 or not all(isinstance(each, str) and each for each in self.stops):
            raise StreambankError("Generate 1 or more tokens, and give `stop` as text that is not empty.")
        self.ends = _end_tokens(spec, tokenizer)
        ending = Ending(self.ends, self.stops, self.continuations.pieces_of(self.stops))
        self.decoding = Decoding(steps, ending, sampling)

    @property
    def settings(self) -> dict[str, object]:
        sampling = self.decoding.sampling
        return {
            "max_new_tokens": self.decoding.max_new_tokens,
            "stop": self.stops,
            **(vars(sampling) if sampling else {}),
        }

    def read(self, tokens: np.ndarray) -> tuple[str, int, bool]:
        """The text before any stop, how many tokens made it, and whether it ended before the token limit."""
        ids = [token for token in tokens.tolist() if token >= 0]
        kept = [token for token in ids if token not in self.ends]
        text = self.continuations.text(kept)
        cut = min((at for stop in self.stops if (at := text.find(stop)) >= 0), default=None)
        if cut is None:
            return text, len(kept), len(kept) < len(ids)
        count = len(kept)
        while count and self.continuations.text(kept[: count - 1]).startswith(text[:cut]):
            count -= 1
        return text[:cut], count, True

    def texts_and_numbers(self, prefix: str, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """One pass's `completion` from its (..., step) tokens, and the `number` that it starts with, or NaN."""
        distinct, which = np.unique(tokens.reshape(-1, tokens.shape[-1]), axis=0, return_inverse=True)
        texts = np.array([self.read(row)[0] for row in distinct], object)
        numbers = np.array([leading_number(text) for text in texts])
        which = which.reshape(tokens.shape[:-1])
        return {f"{prefix}completion": texts[which], f"{prefix}number": numbers[which]}


def _end_tokens(spec: ModelSpec, tokenizer: Tokenizer) -> frozenset[int]:
    """Those that any of the generation config, the model's config and the tokenizer lists."""
    from transformers import GenerationConfig

    generation = getattr(spec.loaded, "generation_config", None)
    if generation is None and (not os.path.isdir(spec.name) or os.path.exists(f"{spec.name}/generation_config.json")):
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(spec.name, revision=spec.options["revision"])
    config = spec.config()
    listed = [
        getattr(each, "eos_token_id", None) for each in (generation, config, config.get_text_config(), tokenizer.source)
    ]
    return frozenset(int(token) for each in listed if each is not None for token in np.atleast_1d(each))
