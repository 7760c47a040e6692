"""The study's layers, sizes and formats, and the presets that fill them in."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from streambank.confidence.formats import EXPERIMENTS, PAPER_FORMATS, SHIPPED, Experiment, Format, Prompt
from streambank.confidence.routes import THROUGHOUT
from streambank.errors import StreambankError, listing
from streambank.studies.config_files import Strict, validated


class Settings(Strict):
    """The default sizes are the paper's. Each is an upper limit on distinct trials."""

    preset: str
    layers: list[int] = Field(min_length=1)
    probe_layers: list[int] = Field(min_length=1)
    window: PositiveInt
    formats: list[str | dict[str, Any]] = Field(list(SHIPPED), min_length=1)  # names, or the fields of a `Format`
    experiments: list[Experiment] = EXPERIMENTS
    routes: list[str] = list(THROUGHOUT)  # those knocked out in every layer
    pilot: PositiveInt = 200  # questions that try the formats; at most a fifth of all
    questions: PositiveInt = 8000
    answer_tokens: PositiveInt = 24
    checked: PositiveInt = 100  # trials whose first token is checked against generation
    stored: PositiveInt = 3000  # trials that build vectors, means, donors and probes; at most half of all
    vectors: PositiveInt = 25  # of each of high and low
    calibration: PositiveInt = 50  # of each
    steering: PositiveInt = 200
    numeric_steering: PositiveInt = 124
    patching: PositiveInt = 200
    ablation_high: PositiveInt = 200
    ablation_low: PositiveInt = 200
    swap: PositiveInt = 400  # of each
    knockout: PositiveInt = 500
    smallest_group: PositiveInt = 25
    scale: float = Field(0.03, gt=0)
    strengths: list[PositiveFloat] = Field([2, 5], min_length=1)
    shuffles: int = Field(19, ge=19)  # the fewest that can show p = 0.05
    mean_embedding: Literal["answer", "prompt"] = "answer"  # patching's means are by place in this
    # Changes to the paper's formats. The first four are the class format's.
    classes: list[str] | None = None
    high: list[str] | None = None
    low: list[str] | None = None
    stated_prompt: str | None = None
    answer_prompt: Prompt | None = None
    class_prompt: Prompt | None = None
    numeric_prompt: Prompt | None = None
    minimal_prompt: Prompt | None = None

    def listed_formats(self) -> list[Format]:
        found = [validated(Format, self._fields(each), "a format of the study's settings") for each in self.formats]
        if len({form.name for form in found}) < len(found):
            raise StreambankError("Two of the study's formats have one name. Name each once.")
        return found

    def _fields(self, entry: str | dict[str, Any]) -> dict[str, Any]:
        """A shipped format's name gives its fields, and an entry's own go over them."""
        own = {"name": entry} if isinstance(entry, str) else entry
        name = str(own.get("name"))
        if name not in SHIPPED:
            if isinstance(entry, str):
                raise StreambankError(f"Unknown format {name!r}. Define it, or use one of: {listing(SHIPPED)}.")
            return own
        changes = {}
        if name in PAPER_FORMATS:
            changes = {"prompt": getattr(self, f"{name}_prompt"), "answer_prompt": self.answer_prompt}
        if name == "class":
            changes |= self.model_dump(include={"classes", "high", "low", "stated_prompt"})
        fields = SHIPPED[name].model_dump() | {key: value for key, value in changes.items() if value is not None}
        if name == "numeric" and self.answer_prompt is not None:  # which asks for a class, not for a number
            fields["stated_prompt"] = None
        return fields | own


GEMMA_LAYERS = [0, 10, 15, *range(20, 36), 40, 50, 61]
SHAPES = {"gemma-3-27b": (62, 5376), "qwen-2.5-7b": (28, 3584)}
_QWEN = {
    "formats": PAPER_FORMATS,
    "high": ["Likely"],
    "low": ["Unlikely"],
    "steering": 150,
    "ablation_low": 100,
    "swap": 200,
    "layers": list(range(28)),
}
# Sized so that the demo takes a few minutes on two cores. Swaps get more trials, as those with one donor count as one.
_MINI = {"pilot": 40, "questions": 160, "stored": 70, "vectors": 15, "calibration": 15, "swap": 10}


def _small(depth: int, trials: int) -> dict[str, Any]:
    """This many trials in each experiment, at seven layers: the ends of the last seven eighths of the model."""
    layers = sorted({max(0, round(eighths * depth / 8) - 1) for eighths in range(2, 9)})
    return {
        **{"layers": layers, "probe_layers": layers, "strengths": [5], "answer_tokens": 12, "checked": 8},
        **dict.fromkeys(["steering", "numeric_steering", "patching", "knockout"], trials),
        **dict.fromkeys(["ablation_high", "ablation_low", "swap", "smallest_group"], trials // 2),
    }


def _presets(depth: int) -> dict[str, dict[str, Any]]:
    return {
        "gemma-3-27b": {"formats": PAPER_FORMATS},
        "qwen-2.5-7b": _QWEN,
        "scaled": {},
        "cpu": _small(depth, 40) | {"pilot": 48, "questions": 620, "stored": 260},
        "mini": _small(depth, 14) | _MINI,
    }


def settings_for(preset: str | None, depth: int, width: int, changes: Mapping[str, Any] | None) -> Settings:
    preset = preset or next((name for name, shape in SHAPES.items() if shape == (depth, width)), "scaled")
    presets = _presets(depth)
    if preset not in presets:
        raise StreambankError(f"Unknown preset {preset!r}. Use one of: {listing(presets)}.")
    if preset in SHAPES and SHAPES[preset][0] != depth:
        raise StreambankError(
            f"The preset {preset} is for {SHAPES[preset][0]} layers, and this model has {depth}. Use 'scaled'."
        )
    if not isinstance(changes or {}, Mapping):
        raise StreambankError("The settings must be a mapping, such as {'steering': 100}.")
    layers = sorted({round(layer * (depth - 1) / 61) for layer in GEMMA_LAYERS})
    scaled = {
        "layers": list(range(depth)) if depth <= len(GEMMA_LAYERS) else layers,
        "probe_layers": list(range(depth)),
        "window": max(1, round(12 * depth / 62)),
    }
    found = validated(
        Settings, {**scaled, **presets[preset], **(changes or {}), "preset": preset}, "the study's settings"
    )
    for layers in (found.layers, found.probe_layers):
        if layers != sorted(set(layers)) or not 0 <= layers[0] <= layers[-1] < depth:
            raise StreambankError(f"The layers {layers} must rise from 0 to at most {depth - 1}. Fix the settings.")
    if unknown := [route for route in found.routes if route not in THROUGHOUT]:
        raise StreambankError(f"Unknown route {unknown[0]!r}. Use some of: {listing(THROUGHOUT)}.")
    found.listed_formats()
    return found
