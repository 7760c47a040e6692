"""The study in miniature, on questions that ship with the package. They and their answers are model-written."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import as_file, files
from typing import Any

import streambank as sb
from streambank.confidence import context, routes

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# This model follows only worked examples. To save time, the demo knocks out only the routes that a claim rests on.
SETTINGS = {"formats": ["examples"], "experiments": ["interventions", "probes", "knockouts"], "routes": routes.JUDGED}


def demo_questions() -> list[dict[str, Any]]:
    with as_file(files(__package__) / "demo_questions.tsv") as path:
        rows = sb.read_rows(path)
    return [
        {"question": q, "aliases": a.split("|")}
        for q, a in zip(rows.text("question"), rows.text("model_written_answers"))
    ]


@contextmanager
def _steps_only() -> Iterator[None]:
    """The study's own line for each step, and not the progress of each of its thirty calls."""
    everything, steps = logging.getLogger("streambank"), context.log
    levels = everything.level, steps.level
    steps.setLevel(steps.getEffectiveLevel())
    everything.setLevel(max(everything.level, logging.WARNING))
    try:
        yield
    finally:
        everything.setLevel(levels[0])
        steps.setLevel(levels[1])


def run_demo(out: str, workers: int | None) -> dict[str, Any]:
    with _steps_only():
        # Many CPUs have no fast bfloat16.
        return sb.confidence_study(
            MODEL, demo_questions(), out=out, preset="mini", settings=SETTINGS, dtype="float32", workers=workers
        )
