"""What every public edit is, and how one is placed on a grid or fixed in place.

A new edit is a dataclass in a file of this folder. It gives `edits`, which runs on the worker; and `prepare`, if it
has anything to check or work out first. Whatever it then holds is sent to the workers, and is hashed to decide whether
a store may be resumed. So `prepare` drops what the workers don't need.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from streambank.errors import StreambankError, listing
from streambank.interventions.grid import Asked, Grid, Layer, Positions, as_list
from streambank.interventions.registry import InStudyFiles
from streambank.interventions.scope import Scope
from streambank.interventions.units import UnitsLike
from streambank.store.fingerprints import fingerprint
from streambank.store.store import ShardWriter
from streambank.workers.jobs.cells import Placed, PreparedIntervention
from streambank.workers.model.sites import Part

if TYPE_CHECKING:
    from torch import Tensor


def add(values: "Tensor", others: "Tensor") -> "Tensor":
    return values + others


def put(values: "Tensor", others: "Tensor") -> "Tensor":
    return others


@dataclass(frozen=True)
class About:
    """What an edit tells its result, once it is prepared."""

    settings: Mapping[str, object] = field(default_factory=dict)  # named in a refusal to resume; plain JSON values
    axes: Mapping[str, np.ndarray] = field(default_factory=dict)  # its own dimensions, in the order of `cell.variant`
    coords: Mapping[str, tuple[str, np.ndarray]] = field(default_factory=dict)
    attrs: Mapping[str, object] = field(default_factory=dict)
    present: np.ndarray | bool = True  # by trial and position: whether it has all that it needs, besides their tokens
    overlap: np.ndarray | bool | None = False  # by trial: whether it helped to build the edit; None if unknown
    reads: Sequence[ShardWriter] = ()  # stores that the workers must see
    seed: int | None = None  # of its random numbers
    ends_at_prompt: bool = False  # it has no meaning for a readout of later tokens


class Intervention(PreparedIntervention, InStudyFiles):
    edits_patterns: ClassVar[bool] = False  # it needs no vector of a fixed width
    is_estimable: ClassVar[bool] = True  # from the gradient at the site that it edits

    def grid(self, scope: Scope, asked: Asked) -> Grid:
        """Its cells, from what the caller asked for."""
        if asked.part == Part.PATTERN and not self.edits_patterns:
            raise StreambankError(
                f"{type(self).__name__} has no meaning for attention weights. Use Knockout, Apply, Freeze, Restore or "
                "Replace with donors; or edit the site 'queries' or 'keys'."
            )
        asked = asked.in_one_cell(scope.spec) if asked.is_fixed else asked
        return Grid.parse(asked, Positions.parse(asked.positions, scope.layout), scope.spec)

    def prepare(self, scope: Scope, grid: Grid) -> About:
        """Check itself, and set what `edits` needs. It is called on a copy."""
        return About()

    def at(
        self,
        layers: Layer | Iterable[Layer] | None = None,
        positions: str | Iterable[str] | None = None,
        *,
        site: str | None = None,
        heads: UnitsLike = None,
        neurons: UnitsLike = None,
        during_generation: bool = False,
    ) -> "Fixed":
        """This edit, held at these layers (default: every block) and positions (default: the whole prompt).

        Give it to `edits=`. `heads` or `neurons` hold it to some of a `site`. `during_generation` extends it to
        generated tokens, and to those of a scored choice.
        """
        if isinstance(layers, Mapping) or isinstance(positions, Mapping):
            raise StreambankError("A fixed edit has one cell. Give .at() plain lists of layers and positions.")
        layers, positions = (None if each is None else as_list(each) for each in (layers, positions))
        return Fixed(self, Asked(layers, positions, during_generation, site, heads, neurons, is_fixed=True))


@dataclass(frozen=True)
class Fixed:
    """An edit that is held in place in every pass."""

    intervention: Intervention
    asked: Asked


@dataclass(frozen=True)
class Planned:
    """A prepared edit on its grid."""

    name: str
    grid: Grid
    about: About
    placed: Placed
    is_estimable: bool

    @classmethod
    def of(cls, intervention: Intervention, scope: Scope, grid: Grid) -> "Planned":
        own = copy.copy(intervention)
        about, positions = own.prepare(scope, grid), grid.positions
        variants, present = tuple(map(len, about.axes.values())), positions.present() & about.present
        placed = Placed(
            own,
            grid.layers.groups,
            positions.cells,
            variants,
            positions.ranges,
            present,
            grid.during_generation,
            grid.units,
        )
        is_estimable = own.is_estimable and grid.layers.sites[0].part != Part.PATTERN
        return cls(type(intervention).__name__, grid, about, placed, is_estimable)

    def record(self) -> dict[str, object]:
        """A fixed edit as a store describes it. The hash covers all but the trials' own data."""
        return {
            "edit": self.name,
            "layers": [site.label for site in self.grid.layers.sites],
            "positions": list(self.grid.positions.ranges),
            **self.grid.settings,
            **self.about.settings,
            "during_generation": self.grid.during_generation,
            "hash": fingerprint(self.placed.intervention.for_trials(np.arange(0))),
        }


def plan_fixed(edits: Fixed | Iterable[Fixed] | None, scope: Scope) -> list[Planned]:
    given = [] if edits is None else list(edits) if isinstance(edits, Iterable) else [edits]
    found = []
    for fixed in given:
        if not isinstance(fixed, Fixed):
            raise StreambankError(
                f"`edits` holds a {type(fixed).__name__}. Say where each edit goes, as in "
                "sb.Project(vector).at(layers=[10], positions='tokens')."
            )
        planned = Planned.of(fixed.intervention, scope, fixed.intervention.grid(scope, fixed.asked))
        if several := [name for name, labels in planned.about.axes.items() if len(labels) > 1]:
            raise StreambankError(f"A fixed {planned.name} has one {several[0]}, not several. Select one, or sweep it.")
        if len(lacking := scope.trials.trial.values[~planned.placed.present[:, 0]]):
            raise StreambankError(
                f"The fixed {planned.name} can't be made in trial {listing(lacking, 5)}, for lack of one of its "
                "positions. Leave those trials out, or use positions that they have."
            )
        found.append(planned)
    require_own_seeds(found)
    return found


def require_own_seeds(planned: Sequence[Planned]) -> None:
    seeds = [each.about.seed for each in planned if each.about.seed is not None]
    if len(set(seeds)) < len(seeds):
        raise StreambankError("Two edits have one seed, so they would add the very same noise. Give each its own seed.")


def require_prompt_only(grid: Grid, name: str) -> None:
    if grid.during_generation:
        raise StreambankError(f"{name} has no values for tokens after the prompt. Leave during_generation out.")
