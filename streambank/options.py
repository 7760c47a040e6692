"""The keyword options that several public functions share."""

import datetime
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypedDict, TypeVar, get_args

from streambank.errors import listing

P = ParamSpec("P")
T = TypeVar("T")


class PromptOptions(TypedDict, total=False):
    """How rows become prompts."""

    template: str | Sequence[Mapping[str, str]] | None
    messages: str | None
    chat: Mapping[str, Any] | None
    chat_date: str | datetime.date | None
    inside: Mapping[str, str] | None
    control_tokens: bool | None
    bos: bool | None


class ModelOptions(TypedDict, total=False):
    """How a model and its tokenizer are loaded."""

    dtype: Any
    revision: str | None
    tokenizer: Any
    trust_remote_code: bool


class ClusterOptions(TypedDict, total=False):
    """Where an analysis runs."""

    workers: int | None
    address: str | None


class PlacementOptions(ClusterOptions, total=False):
    """Where a model runs."""

    gpus_per_worker: int | None


class TrialOptions(PromptOptions, ModelOptions, total=False):
    """For a call that tokenises rows."""


class RunOptions(ModelOptions, PlacementOptions, total=False):
    """For a call that runs a model."""


class JobOptions(TrialOptions, RunOptions, total=False):
    """For a call that runs a model on rows."""


def pick(options: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """Those of the options that belong to a group."""
    return {name: value for name, value in options.items() if name in group.__annotations__}


def takes_options(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that ends in `**options: Unpack[Group]`: refuse unknown options, and show the rest in `help`."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    (group,) = get_args(rest.annotation)
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=False if kind is bool else None, annotation=kind
        )
        for name, kind in group.__annotations__.items()
    ]
    signature = signature.replace(parameters=[*own, *shared])

    @wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        if unknown := [name for name in options if name not in signature.parameters]:
            raise TypeError(
                f"{function.__name__}() has no option {unknown[0]!r}. It takes: {listing(signature.parameters, 50)}."
            )
        return function(*args, **options)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked
