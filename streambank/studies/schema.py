"""The schema of a study file. Its sections are the arguments of the Python functions."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, get_args, get_type_hints

from pydantic import BeforeValidator, Field, StrictInt, StrictStr, StringConstraints, create_model, model_validator

from streambank.inputs.prompts import Prompting
from streambank.interventions.edits.base import Fixed, Intervention
from streambank.interventions.grid import Asked
from streambank.interventions.readouts.base import Measure
from streambank.interventions.registry import InStudyFiles, Study, kinds_of
from streambank.options import PromptOptions
from streambank.studies.config_files import Strict, read_yaml, validated
from streambank.studies.selections import Selection

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
Names = str | list[str] | None
Layer = int | str
Units = list[StrictInt] | list[StrictStr] | list[tuple[int, int]]


class Rows(Strict):
    source: str
    columns: list[str] | None = None
    encoding: str = "utf-8-sig"
    limit: int | None = None
    sheet: str | None = None


def _fields_of(group: Any) -> dict[str, Any]:
    """Pydantic's fields for a TypedDict of optional keys."""
    return {name: (kind | None, None) for name, kind in get_type_hints(group).items()}


def _section(kind: type[InStudyFiles]) -> type[Strict]:
    """The keys of an edit's or a measure's section."""
    has_own = "from_study" in vars(kind)
    parameters = list(inspect.signature(kind.from_study if has_own else kind).parameters.values())
    fields: dict[str, Any] = {}
    for each in parameters[has_own:]:
        if each.kind == each.VAR_KEYWORD:
            fields |= _fields_of(*get_args(each.annotation))
        else:
            fields[each.name] = each.annotation, ... if each.default is each.empty else each.default
    return create_model(kind.__name__, __base__=Strict, **fields)


class OneOf(Strict):
    """Has a key for each kind of edit or of measure, of which exactly one is given."""

    kinds: ClassVar[Mapping[str, type[InStudyFiles]]]

    @model_validator(mode="after")
    def _one(self) -> Self:
        if len(self.model_fields_set & set(self.kinds)) != 1:
            raise ValueError(f"give exactly one of {', '.join(self.kinds)}")
        return self

    def build(self, study: Study) -> Any:
        (name,) = self.model_fields_set & set(self.kinds)
        where = {key: getattr(self, key, None) for key in ("site", "heads", "neurons")}
        study.site = Asked(**where).part.label if any(each is not None for each in where.values()) else None  # type: ignore[arg-type]
        return self.kinds[name].from_study(study, **getattr(self, name).model_dump(exclude_unset=True))


def _one_of(base: type[InStudyFiles]) -> type[OneOf]:
    kinds, may_be_bare = kinds_of(base), BeforeValidator(lambda keys: {} if keys is None else keys)
    fields: dict[str, Any] = {name: (Annotated[_section(kind), may_be_bare], None) for name, kind in kinds.items()}
    model = create_model(base.__name__, __base__=OneOf, **fields)
    model.kinds = kinds
    return model


if TYPE_CHECKING:  # these are made from classes that a type checker can't list
    OneEdit = OneOf
    OneMeasure = OneOf
    Prompts = Strict
else:
    OneEdit, OneMeasure = _one_of(Intervention), _one_of(Measure)
    Prompts = create_model("Prompts", __base__=Strict, **_fields_of(PromptOptions))


class FixedEdit(OneEdit):
    layers: Layer | list[Layer] | None = None
    positions: Names = None
    site: str | None = None
    heads: Units | None = None
    neurons: Units | None = None
    during_generation: bool = False

    def fixed(self, study: Study) -> Fixed:
        return self.build(study).at(**self.model_dump(exclude=set(self.kinds)))


class Extract(Strict):
    edits: list[FixedEdit] = []
    positions: list[str] | dict[str, str] = ["tokens[-1]"]
    layers: list[Layer] | None = None
    sites: str | list[str] = ["resid"]
    all_tokens: bool | None = None
    bos: bool | None = None


class Probe(Strict):
    target: str | list[str]
    site: str | None = None
    trials: str | None = None
    layers: list[Layer] | None = None
    positions: list[str] | None = None
    covariates: Names = None
    against: str | dict[str, Layer] | None = None
    groups: Names = None
    folds: int | str = 5
    penalties: float | list[float] | None = None
    kind: str | dict[str, str] | None = None
    shuffles: int = 0
    seed: int = 0
    keep_massive: bool = False
    gpu: bool = False


class Sweep(OneEdit):
    trials: str | None = None
    layers: Layer | list[Layer] | dict[str, list[Layer]] | None = None
    positions: str | list[str] | dict[str, str | list[str]] | None = None
    site: str | None = None
    heads: Units | dict[str, Units] | None = None
    neurons: Units | dict[str, Units] | None = None
    edits: list[FixedEdit] = []
    readout: list[StrictStr] | dict[str, StrictStr] | None = None
    values: list[float] | dict[str, float] | None = None
    correct: str | None = None
    whole: bool = False
    measure: dict[str, OneMeasure] = {}
    groups: Names = None
    method: str = "exact"
    steps: int = 0
    top: int = 20
    generate: int = 0
    stop: Names = None
    temperature: float | None = None
    top_p: float = 1.0
    samples: int = 1
    seed: int = 0
    allow_other_model: bool = False


class Confidence(Strict):
    preset: str | None = None
    settings: dict[str, Any] | None = None
    question: str | None = None
    answers: str | None = None
    correct: str | None = None
    all_tokens: bool = False
    seed: int = 0


class StudyFile(Prompts):
    model: str
    data: Annotated[Rows, BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)]
    out: str
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    workers: int | None = None
    gpus_per_worker: int | None = None
    extract: Extract = Field(default_factory=Extract)
    selections: dict[Name, Selection] = {}
    probes: dict[Name, Probe] = {}
    sweeps: dict[Name, Sweep] = {}
    confidence: Confidence | None = None

    @property
    def columns(self) -> list[str]:
        """The columns by which the data's header is known."""
        if self.confidence:
            return [self.confidence.question or "question"]
        return Prompting(self.model_dump()).columns

    @model_validator(mode="after")
    def _one(self) -> Self:
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        if self.confidence and given & {"extract", "selections", "probes", "sweeps", *PromptOptions.__annotations__}:
            raise ValueError("the confidence study makes its own prompts, extraction, selections, probes and sweeps")
        if len(given & {"template", "messages", "confidence"}) != 1:
            raise ValueError("give exactly one of template, messages, confidence")
        if "bos" in given and self.extract.bos not in (None, self.model_dump()["bos"]):
            raise ValueError("`bos` differs from that of `extract`; give only one")
        return self


def read_study(path: Path) -> StudyFile:
    return validated(StudyFile, read_yaml(path), str(path))


def beside(path: Path, name: str) -> str:
    """A file or folder named in a study file is relative to it. Anything else is a hub name."""
    found = path.parent / Path(name).expanduser()
    return str(found.resolve()) if "://" not in name and found.exists() else name
