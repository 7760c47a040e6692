"""Reprs that fit on a line or two, however much data an object holds."""

import dataclasses
import reprlib
from typing import Any

_PLAIN = reprlib.Repr()
_PLAIN.maxstring = _PLAIN.maxother = 60  # letters, enough for a position or a function's name


def brief(value: Any) -> str:
    """An array by its sizes, and a long list or text by its start."""
    if hasattr(value, "sizes"):
        return f"<{', '.join(f'{dim}: {size}' for dim, size in value.sizes.items())}>"
    if getattr(value, "ndim", 0):
        return f"<array of shape {tuple(value.shape)}>"
    return _PLAIN.repr(value)


def call_repr(instance: Any) -> str:
    """A dataclass as the call that made it, less the arguments that are None."""
    fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    values = {field.name: getattr(instance, field.name, None) for field in fields if field.init}
    arguments = [f"{name}={brief(value)}" for name, value in values.items() if value is not None]
    return f"{type(instance).__name__}({', '.join(arguments)})"
