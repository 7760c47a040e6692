"""The study in miniature, on questions that ship with the package. They and their answers are model-written."""

from importlib.resources import as_file, files
from typing import Any

import streambank as sb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo_questions() -> list[dict[str, Any]]:
    with as_file(files(__package__) / "demo_questions.tsv") as path:
        rows = sb.read_rows(path)
    return [
        {"question": q, "aliases": a.split("|")}
        for q, a in zip(rows.text("question"), rows.text("model_written_answers"))
    ]


def run_demo(out: str, workers: int | None) -> dict[str, Any]:
    # Many CPUs have no fast bfloat16.
    return sb.confidence_study(MODEL, demo_questions(), out=out, preset="mini", dtype="float32", workers=workers)
