"""The errors that every layer raises. This module imports nothing of ours."""

from collections.abc import Iterable
from itertools import islice


class StreambankError(ValueError):
    """A mistake that the user can fix. The message names the cause and the remedy."""


class DamagedStoreError(StreambankError):
    """Stored bytes are missing, or differ from those that were committed."""


class UnfitTargetError(StreambankError):
    """A probe's target is constant, or too rare for the folds."""


class UnsupportedModelError(StreambankError):
    """The model can't take this edit."""


def listing(items: Iterable[object], limit: int = 20) -> str:
    """Items for a message, cut short after `limit`."""
    shown = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "") or "none"


def size_text(count: float) -> str:
    power = next((i for i in range(5) if count < 999.5 * 1000**i), 5)
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"
