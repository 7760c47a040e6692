"""The schema of a study file. Its sections are the arguments of the Python functions."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictStr, StringConstraints, model_validator

from streambank.studies.config_files import Strict, read_yaml, validated
from streambank.studies.selections import Selection

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
Names = str | list[str] | None
Layer = int | str


class Rows(Strict):
    source: str
    columns: list[str] | None = None
    encoding: str = "utf-8-sig"
    limit: int | None = None


class Extract(Strict):
    positions: list[str] | dict[str, str] = ["tokens[-1]"]
    layers: list[Layer] | None = None
    all_tokens: bool = True
    bos: bool | None = None


class Probe(Strict):
    target: str | list[str]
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
    gpu: bool = False


class Steer(Strict):
    high: str
    low: str
    scale: float | None = None
    strength: float | list[float] = 1.0
    during_generation: bool = False


class Donors(Strict):
    pool: str
    spans: list[str] = ["question", "answer"]
    bins: int = 10
    seed: int = 0


def _exactly_one(section: Any, *names: str) -> Any:
    if sum(getattr(section, name) is not None for name in names) != 1:
        raise ValueError(f"give exactly one of {', '.join(names)}")
    return section


class Replace(Strict):
    means: str | None = None
    value: float | None = None
    donors: Donors | None = None

    @model_validator(mode="after")
    def _one(self) -> "Replace":
        return _exactly_one(self, "means", "value", "donors")


class Restore(Strict):
    span: str
    calibration: str
    min_trials: int = 5


class Knockout(Strict):
    query: str | list[str]
    key: str | list[str]
    window: int | str = 1
    spare: tuple[str, str] | None = None


class Sweep(Strict):
    trials: str | None = None
    steer: Steer | None = None
    replace: Replace | None = None
    restore: Restore | None = None
    knockout: Knockout | None = None
    layers: list[Layer] | dict[str, list[Layer]] | None = None
    positions: str | list[str] | dict[str, str | list[str]] | None = None
    readout: list[StrictStr] | dict[str, StrictStr] | None = None
    values: list[float] | dict[str, float] | None = None
    generate: int = 0
    stop: Names = None

    @model_validator(mode="after")
    def _one(self) -> "Sweep":
        return _exactly_one(self, "steer", "replace", "restore", "knockout")


class Confidence(Strict):
    preset: str | None = None
    settings: dict[str, Any] | None = None
    question: str | None = None
    answers: str | None = None
    correct: str | None = None
    all_tokens: bool = False
    seed: int = 0


class StudyFile(Strict):
    model: str
    data: Annotated[Rows, BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)]
    out: str
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    workers: int | None = None
    gpus_per_worker: int | None = None
    template: str | list[dict[str, str]] | None = None
    extract: Extract = Field(default_factory=Extract)
    selections: dict[Name, Selection] = {}
    probes: dict[Name, Probe] = {}
    sweeps: dict[Name, Sweep] = {}
    confidence: Confidence | None = None

    @model_validator(mode="after")
    def _one(self) -> "StudyFile":
        if self.confidence and self.model_fields_set & {"extract", "selections", "probes", "sweeps"}:
            raise ValueError("the confidence study makes its own extraction, selections, probes and sweeps")
        return _exactly_one(self, "template", "confidence")


def read_study(path: Path) -> StudyFile:
    return validated(StudyFile, read_yaml(path), str(path))


def beside(path: Path, name: str) -> str:
    """A file or folder named in a study file is relative to it. Anything else is a hub name."""
    found = path.parent / Path(name).expanduser()
    return str(found.resolve()) if "://" not in name and found.exists() else name
