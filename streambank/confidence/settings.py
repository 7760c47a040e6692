"""The study's layers, sizes and prompts, and the presets that fill them in."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from streambank.confidence import prompts
from streambank.errors import StreambankError, listing
from streambank.studies.config_files import Strict, validated


class Settings(Strict):
    preset: str
    layers: list[int] = Field(min_length=1)
    probe_layers: list[int] = Field(min_length=1)
    window: PositiveInt
    formats: list[Literal["class", "numeric", "minimal"]] = ["class", "numeric", "minimal"]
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
    swap: PositiveInt = 400
    knockout: PositiveInt = 500
    smallest_group: PositiveInt = 25
    scale: float = Field(0.03, gt=0)
    strengths: list[PositiveFloat] = Field([2, 5], min_length=1)
    classes: list[str] = prompts.CLASSES
    high: list[str] = prompts.CLASSES[-3:]
    low: list[str] = prompts.CLASSES[:3]
    answer_prompt: str = prompts.ANSWER
    stated_prompt: str = prompts.STATED
    class_prompt: str = prompts.CLASS
    numeric_prompt: str = prompts.NUMERIC
    minimal_prompt: str = prompts.MINIMAL


GEMMA_LAYERS = [0, 10, 15, *range(20, 36), 40, 50, 61]
SHAPES = {"gemma-3-27b": (62, 5376), "qwen-2.5-7b": (28, 3584)}
_QWEN = {
    "high": ["Likely"],
    "low": ["Unlikely"],
    "steering": 150,
    "ablation_low": 100,
    "swap": 200,
    "layers": list(range(28)),
}
_MINI = {
    **{"questions": 160, "answer_tokens": 12, "checked": 8, "vectors": 10, "calibration": 10, "smallest_group": 8},
    **{
        "steering": 6,
        "numeric_steering": 6,
        "patching": 6,
        "ablation_high": 3,
        "ablation_low": 3,
        "swap": 4,
        "knockout": 6,
    },
}
_SPANS = ("{question}", "{answer}", "{PANL=", "{CC=")


def settings_for(preset: str | None, depth: int, width: int, changes: Mapping[str, Any] | None) -> Settings:
    preset = preset or next((name for name, shape in SHAPES.items() if shape == (depth, width)), "scaled")
    few = sorted({round(share * (depth - 1)) for share in (0.15, 0.4, 0.65, 0.9)})
    presets: dict[str, dict[str, Any]] = {
        "gemma-3-27b": {},
        "qwen-2.5-7b": _QWEN,
        "scaled": {},
        "mini": _MINI | {"layers": few, "probe_layers": few},
    }
    if preset not in presets:
        raise StreambankError(f"Unknown preset {preset!r}. Use one of: {listing(presets)}.")
    if preset in SHAPES and SHAPES[preset][0] != depth:
        raise StreambankError(
            f"The preset {preset} is for {SHAPES[preset][0]} layers, and this model has {depth}. Use 'scaled'."
        )
    layers = sorted({round(layer * (depth - 1) / 61) for layer in GEMMA_LAYERS})
    scaled = {
        "layers": list(range(depth)) if depth <= len(GEMMA_LAYERS) else layers,
        "probe_layers": list(range(depth)),
    }
    if not isinstance(changes or {}, Mapping):
        raise StreambankError("The settings must be a mapping, such as {'steering': 100}.")
    values = {
        **scaled,
        "window": max(1, round(12 * depth / 62)),
        **presets[preset],
        **(changes or {}),
        "preset": preset,
    }
    found = validated(Settings, values, "the study's settings")
    if (
        "class" not in found.formats
        or not set(found.high + found.low) <= set(found.classes)
        or set(found.high) & set(found.low)
    ):
        raise StreambankError(
            "`formats` must include 'class', and `high` and `low` must be separate lists from `classes`."
        )
    for layers in (found.layers, found.probe_layers):
        if layers != sorted(set(layers)) or not 0 <= layers[0] <= layers[-1] < depth:
            raise StreambankError(f"The layers {layers} must rise from 0 to at most {depth - 1}. Fix the settings.")
    for name in found.formats:
        if lacking := [span for span in _SPANS if span not in getattr(found, f"{name}_prompt")]:
            raise StreambankError(f"{name}_prompt lacks {listing(lacking)}. The study needs: {listing(_SPANS)}.")
    return found
