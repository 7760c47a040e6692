"""Places in a model's forward pass."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from streambank.errors import StreambankError, listing


class Part(IntEnum):
    """In the order in which the model computes them."""

    TOKEN_EMBEDDING = 0  # before positions are added
    LAYER_EMBEDDING = 1  # a second table of tokens, which feeds each block directly, as in Gemma 4
    EMBED = 2  # the input of block 0
    QUERIES = 3  # as attention is given them, after any norm or rotation; so too the next two
    KEYS = 4
    VALUES = 5
    ATTENTION = 6  # a block's attention edges
    PATTERN = 7  # their weights
    HEADS = 8  # the input of attention's output projection
    ATTN = 9  # what attention adds to the stream
    NEURONS = 10  # the input of the MLP's last projection
    MLP = 11  # what the MLP adds to the stream
    RESID = 12  # a block's output

    @classmethod
    def named(cls, label: str) -> "Part":
        known = {part.label: part for part in cls if part > cls.EMBED and part != cls.ATTENTION}
        if not isinstance(label, str) or label not in known:
            raise StreambankError(f"There is no site {label!r}. Use one of: {listing(reversed(known), 100)}.")
        return known[label]

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def is_inner(self) -> bool:
        return Part.EMBED < self < Part.RESID

    @property
    def is_in_attention(self) -> bool:
        return Part.EMBED < self < Part.HEADS


class Site(NamedTuple):
    """Sites sort in the order in which the model computes them."""

    layer: int
    part: Part = Part.RESID

    @classmethod
    def numbered(cls, number: int) -> "Site":
        return EMBED if number == -1 else cls(number)

    @property
    def number(self) -> int:
        """How a store's settings write a site of the residual stream."""
        return -1 if self == EMBED else self.layer

    @property
    def label(self) -> int | str:
        """As a value of the `layer` coordinate."""
        return "embed" if self == EMBED else self.layer

    @property
    def next_block(self) -> int:
        """The first block that a change here can reach."""
        return self.layer + (self.part == Part.RESID)

    @property
    def stream(self) -> "Site | None":
        """The last site of the residual stream at or before this one."""
        if self.part.is_inner:
            return Site(self.layer - 1) if self.layer else EMBED
        return self if self >= EMBED else None


TOKEN_EMBEDDING = Site(0, Part.TOKEN_EMBEDDING)
LAYER_EMBEDDING = Site(0, Part.LAYER_EMBEDDING)
EMBED = Site(0, Part.EMBED)


def columns_of(numbers: np.ndarray, width: int) -> np.ndarray:
    """Of these heads or neurons, at a site where each has this width."""
    return (numbers[:, None] * width + np.arange(width)).ravel()
