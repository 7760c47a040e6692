"""One cell of the user's rows: the text that it puts in a prompt, and the items that it holds."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any


class Typed(str):
    """Text from a file whose format does not say, or would not keep, how a number was written."""

    __slots__ = ()  # a dictionary for each cell would be most of a table's memory


def plain(value: Any) -> Any:
    """A value from NumPy or pandas as Python's own, with None for a gap."""
    if isinstance(value, str):
        return str(value) if hasattr(value, "tolist") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return list(value) if isinstance(value, tuple) else value


def as_list(value: Any) -> list[Any] | None:
    """The list that a cell holds, or None. In a table, a list is saved as JSON or as Python prints it."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_float=Typed)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        found = ast.literal_eval(value.strip())
        return found if isinstance(found, list) else None
    return None


def item_at(value: Any, path: Sequence[str]) -> Any:
    """What a path of indices and keys, such as ["0", "content"], leads to; None if there is nothing there."""
    for step in path:
        if isinstance(value, Mapping):
            key = matching(step, [key for key in value if isinstance(key, str)])
            value = None if key is None else value[key]
        elif is_index(step) and (items := as_list(value)) and -len(items) <= int(step) < len(items):
            value = items[int(step)]
        else:
            return None
        value = plain(value)
    return value


def is_index(step: str) -> bool:
    return step.removeprefix("-").isdecimal()


def matching(name: str, names: Sequence[str]) -> str | None:
    """The one of `names` that is meant, allowing for letter case where that is unambiguous."""
    found = [name] if name in names else [each for each in names if each.casefold() == name.casefold()]
    return found[0] if len(found) == 1 else None
