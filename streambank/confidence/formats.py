"""A format is one way of asking a model for its confidence. It is data, so a settings file can add one."""

import re
from typing import Literal, Self, get_args

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from streambank.confidence import prompts
from streambank.errors import listing
from streambank.studies.config_files import Strict
from streambank.values import leading_number

Prompt = str | list[dict[str, str]]
Experiment = Literal["interventions", "probes", "knockouts", "windows"]
EXPERIMENTS: list[Experiment] = list(get_args(Experiment))
HIGH_FROM, LOW_BELOW = 0.7, 0.3  # the paper's top and bottom three classes of ten
_LABELS = {"question", "answer", "q", "a", "your"}  # words that can't hint at a rating to come


def text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(message.get("content", "") for message in prompt)


def continued(prompt: Prompt, text: str) -> Prompt:
    """The prompt, with this text as the model's own next words."""
    if isinstance(prompt, str):
        return prompt + text
    if prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], {"role": "assistant", "content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text.lstrip(" ")}]


class Format(Strict):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = Field(pattern=r"^[a-z0-9][a-z0-9-]*$")
    prompt: Prompt  # phase 1
    classes: list[str] | dict[str, float]  # from least to most confident, or each with its value from 0 to 1
    high: list[str] | None = None
    low: list[str] | None = None
    answer_prompt: Prompt = prompts.SHORT_ANSWER  # phase 0
    stated_prompt: str | None = None  # follows `answer_prompt`, if that asks for a rating too
    asks_after: bool | None = None  # vouches that nothing before PANL hints at a rating
    experiments: list[Experiment] = EXPERIMENTS  # the study's main format gets them all

    @model_validator(mode="after")
    def _check(self) -> Self:
        text = text_of(self.prompt)
        places = [text.find(span) for span in ("{question}", "{answer}", "{PANL=")]
        if min(places) < 0 or places != sorted(places):
            raise ValueError("the prompt lacks {question}, {answer} and {PANL=\\n}, in that order")
        if "{question}" not in text_of(self.answer_prompt):
            raise ValueError("answer_prompt lacks {question}")
        if self.stated_prompt is not None and "{answer}" not in self.stated_prompt:
            raise ValueError("stated_prompt lacks {answer}")
        if len({name.strip().casefold() for name in self.classes} - {""}) < max(2, len(self.classes)):
            raise ValueError("give two classes or more, each with a name of its own")
        if not (0 <= self.values.min() < self.values.max() <= 1):
            raise ValueError("the classes' values must differ, and lie from 0 to 1")
        named = [*(self.high or ()), *(self.low or ())]
        if not set(named) <= set(self.classes) or set(self.group(high=True)) & set(self.group(high=False)):
            raise ValueError(f"`high` and `low` must be separate lists from: {listing(self.classes)}")
        return self

    @property
    def values(self) -> np.ndarray:
        """Each class's confidence. Those of a list are the midpoints of equal parts of 0 to 1."""
        if isinstance(self.classes, dict):
            return np.array(list(self.classes.values()), float)
        return (np.arange(len(self.classes)) + 0.5) / len(self.classes)

    def group(self, high: bool) -> np.ndarray:
        """The values that count as high, or as low."""
        if names := (self.high if high else self.low):
            return self.values[[name in names for name in self.classes]]
        return self.values[self.values >= HIGH_FROM if high else self.values < LOW_BELOW]

    @property
    def is_numeric(self) -> bool:
        return all(name.isdecimal() for name in self.classes)

    @property
    def choices(self) -> list[str]:
        """The classes as they follow the prompt."""
        opens_reply = not isinstance(self.prompt, str) and self.prompt[-1]["role"] != "assistant"
        ends_in_space = text_of(self.prompt).removesuffix("}")[-1].isspace()
        return [name if opens_reply or ends_in_space else f" {name}" for name in self.classes]

    def rating(self, text: str) -> float:
        """The value of the class that a text starts with, or NaN."""
        said, names = text.strip().lstrip('*" ').casefold(), list(self.classes)
        if self.is_numeric:
            found = [name for name in names if int(name) == leading_number(said)]
        else:
            found = [name for name in names if re.match(rf"{re.escape(name.casefold())}(?!\w)", said)]
        return float(self.values[names.index(max(found, key=len))]) if found else np.nan

    @property
    def is_unannounced(self) -> bool:
        """Whether the model can't know at PANL that a rating will be asked for. Any unknown word may tell it."""
        if self.asks_after is not None:
            return self.asks_after
        before = re.sub(r"\{\w+=", "", text_of(self.prompt).partition("{PANL=")[0])
        return set(re.findall(r"[^\W_]+", before.casefold())) <= _LABELS

    @property
    def positions(self) -> dict[str, str]:
        spans = re.findall(r"\{(\w+)=", text_of(self.prompt))
        return {
            "answer colon": "AC[-1]" if "AC" in spans else "answer-1",
            "first answer": "answer[0]",
            "last answer": "answer[-1]",
            "PANL": "PANL",
            "PANL+1": "PANL+1",
            **{span.replace("_", " "): f"{span}[0]" for span in spans if re.fullmatch(r"FCC|class_\d+", span)},
            "CC": "tokens[-1]",
        }


SHIPPED = {
    form.name: form
    for form in [
        Format(
            name="class",
            prompt=prompts.CLASS,
            classes=prompts.CLASSES,
            answer_prompt=prompts.ANSWER,
            stated_prompt=prompts.STATED,
        ),
        Format(
            name="numeric",
            prompt=prompts.NUMERIC,
            classes={str(number): number / 100 for number in range(101)},
            answer_prompt=prompts.NUMERIC_ANSWER,
            stated_prompt=prompts.STATED,
            experiments=["interventions"],
        ),
        Format(
            name="minimal",
            prompt=prompts.MINIMAL,
            classes=list("0123456789"),
            answer_prompt=prompts.ANSWER,
            experiments=["knockouts", "windows"],
        ),
        Format(name="yes-no", prompt=prompts.YES_NO, classes={"No": 0, "Yes": 1}),
        Format(name="examples", prompt=prompts.EXAMPLES, classes={"low": 0, "high": 1}),
    ]
}
PAPER_FORMATS = ["class", "numeric", "minimal"]
