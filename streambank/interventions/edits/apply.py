"""A user's own function as an edit."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streambank.errors import StreambankError
from streambank.interventions.edits.base import About, Intervention
from streambank.interventions.grid import Grid
from streambank.interventions.scope import Scope
from streambank.workers.engine.runs import Edit, Op
from streambank.workers.jobs.cells import Cell

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Apply(Intervention):
    """Call `function` on one trial's edited tokens at one layer: float32 (token, width) in, and the same shape out.

    Nothing can tell whether a function still does what it did. So a store made with one is never resumed, unless you
    vouch for it with `version`: any text, which you change whenever the function's results may have.
    """

    function: Callable[["Tensor"], "Tensor"] = field(compare=False)
    version: str | None = None

    in_study_files, edits_patterns = False, True

    def prepare(self, scope: Scope, grid: Grid) -> About:
        if not callable(self.function):
            raise StreambankError(f"Apply was given a {type(self.function).__name__}. Give a function of a tensor.")
        self.version = self.version or f"unknown {secrets.token_hex(4)}; to resume, give sb.Apply a version="
        return About({"function": str(self.version)})

    @property
    def is_elementwise(self) -> bool:
        return False

    def edits(self, cell: Cell) -> list[Edit]:
        return [cell.edit(site, Op(self._checked, tokenwise=False)) for site in cell.sites]

    def _checked(self, values: "Tensor") -> "Tensor":
        found = self.function(values)
        if not isinstance(found, type(values)) or found.shape != values.shape:
            gave = f"the shape {tuple(found.shape)}" if isinstance(found, type(values)) else type(found).__name__
            raise StreambankError(
                f"Apply's function gave {gave} for a tensor of shape {tuple(values.shape)}. Return one of that shape."
            )
        return found.to(values.device)
