"""Finding edits and readouts by name, and making them from a study file's sections."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import ClassVar, Protocol, Self

import xarray as xr
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from streambank.analysis.probing.fitted import Probe
from streambank.reprs import call_repr


@with_config(ConfigDict(extra="forbid"))
class VectorKeys(TypedDict, total=False):
    """How a study file names vectors: two selections, as for `sb.steering_vectors`, or a file."""

    high: str
    low: str
    scale: float | None
    shuffles: int
    groups: str | list[str]
    seed: int
    keep_massive: bool
    file: str


class Study(Protocol):
    """What a section can refer to."""

    swept: xr.Dataset
    site: str | None  # of the section that is being built, and so of its means and vectors

    def trials(self, selection: str | None) -> xr.Dataset: ...

    def means(self, selection: str) -> xr.DataArray: ...

    def vectors(self, keys: VectorKeys) -> xr.DataArray: ...

    def probe(self, name: str, layer: int | str, position: str) -> Probe | xr.DataArray: ...


class InStudyFiles:
    """A section is named for its class, in lower case. Its keys are the class's fields, unless the class has a
    `from_study` of its own: then they are that method's arguments."""

    in_study_files: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        """A dataclass makes a repr that prints its whole arrays, unless the class itself has one."""
        super().__init_subclass__()
        cls.__repr__ = call_repr  # type: ignore[method-assign]

    @classmethod
    def from_study(cls, study: Study, **keys: object) -> Self:
        return cls(**keys)


def kinds_of(base: type[InStudyFiles]) -> Mapping[str, type[InStudyFiles]]:
    """The classes in the files beside `base`, by the names of their sections."""
    package = import_module(base.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    ours = [each for each in base.__subclasses__() if each.__module__.startswith(package.__name__)]
    return {each.__name__.lower(): each for each in ours if each.in_study_files}
