"""Places in a model's forward pass."""

from enum import IntEnum
from typing import NamedTuple


class Part(IntEnum):
    """In the order in which the model computes them."""

    TOKEN_EMBEDDING = 0  # before positions are added
    LAYER_EMBEDDING = 1  # a second table of tokens, which feeds each block directly, as in Gemma 4
    EMBED = 2  # the input of block 0
    ATTENTION = 3  # a block's attention edges
    RESID = 4  # a block's output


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
        """A site of the residual stream, as a value of the `layer` coordinate."""
        return "embed" if self == EMBED else self.layer

    @property
    def next_block(self) -> int:
        """The first block that a change here can reach."""
        return self.layer + (self.part == Part.RESID)

    @property
    def stream(self) -> "Site | None":
        """The last site of the residual stream at or before this one."""
        if self.part == Part.ATTENTION:
            return Site(self.layer - 1) if self.layer else EMBED
        return self if self >= EMBED else None


TOKEN_EMBEDDING = Site(0, Part.TOKEN_EMBEDDING)
LAYER_EMBEDDING = Site(0, Part.LAYER_EMBEDDING)
EMBED = Site(0, Part.EMBED)
