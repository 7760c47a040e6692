"""`sb.confidence_study`: every step in order. Each keeps its result in a store, so a second call resumes."""

from collections.abc import Mapping
from typing import Any, Unpack

import pandas as pd

import streambank as sb
from streambank.confidence.behaviour import answer, rate
from streambank.confidence.context import Context, Format
from streambank.confidence.experiments import MAIN, STEERED, SWAPS, THROUGHOUT, WINDOWED, run_experiments, stored_sites
from streambank.confidence.questions import Grader, Questions
from streambank.confidence.report import write_report
from streambank.confidence.settings import settings_for
from streambank.errors import StreambankError
from streambank.options import (
    ClusterOptions,
    ModelOptions,
    RunOptions,
    pick,
    takes_options,
)
from streambank.studies.outputs import Location, Outputs


@takes_options
def confidence_study(
    model: Any,
    data: Any,
    *,
    out: Location,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    question: str | None = None,
    answers: str | None = None,
    correct: Grader = None,
    all_tokens: bool = False,
    seed: int = 0,
    dry_run: bool = False,
    **options: Unpack[RunOptions],
) -> dict[str, Any]:
    """Run the verbal-confidence study, and give its verdicts and the path of its report.

    `settings` changes the preset. `correct` is a column of grades, or a function of the answer and the row.
    """
    questions, folder = Questions(data, question, answers, correct), Outputs(out)
    if folder.files.names() and "answers.zarr" not in folder.files.names():
        raise StreambankError(f"{folder.url} holds other files, and no confidence study. Choose a new or empty folder.")
    loading, place = pick(options, ModelOptions), pick(options, ClusterOptions)
    about = sb.tokenize(model, ["a"], **loading).attrs
    chosen = settings_for(preset, about["n_layers"], about["hidden"], settings)
    context = Context(model, loading, place, options.get("gpus_per_worker"), chosen, folder, seed)
    formats = context.formats()
    needs = _needs(context, questions, formats, all_tokens)
    if dry_run:
        return needs
    answered, counts = answer(context, questions)
    behaviours = [rate(context, answered, form) for form in formats]
    findings = [run_experiments(context, behaviour, all_tokens) for behaviour in behaviours]
    return write_report(
        context, {key: about[key] for key in ("model", "revision", "dtype", "n_layers")}, counts, findings
    )


def _needs(context: Context, questions: Questions, formats: list[Format], all_tokens: bool) -> dict[str, Any]:
    """Check the prompts, and estimate the most that the study will take, with a two-word stand-in for each answer."""
    settings, asked = context.settings, questions.sample(context.settings.questions, context.seed)[0]
    rows: pd.DataFrame = asked.assign(answer="Some answer")
    stored = len(rows) if all_tokens else min(settings.stored, len(rows) // 2)
    tested, cells = len(rows) - min(settings.stored, len(rows) // 2), len(settings.layers)
    context.tokenize(rows[:1], settings.answer_prompt + settings.stated_prompt)
    edited = disk = weights = 0
    for form in formats:
        trials = context.tokenize(rows, form.template, form.positions)
        context.sweep("check", trials.isel(trial=[0]), sb.Replace(0), form, layers=[0], positions=["CC"], dry_run=True)
        if form.name != "minimal":
            steering = min(tested, settings.steering if form.name == "class" else settings.numeric_steering)
            others = (
                min(tested, settings.patching)
                + min(tested, settings.ablation_high + settings.ablation_low)
                + len(SWAPS) * settings.swap
            )
            edited += cells * (steering * len(STEERED) * 2 * len(settings.strengths) + others * len(MAIN))
            sites = stored_sites(context, form, all_tokens)
            planned = sb.extract(
                context.model,
                rows[: max(stored, 1)],
                template=form.template,
                out=context.out.path("unused.zarr"),
                dry_run=True,
                **sites,
                **context.loading,
            )
            disk, weights = disk + planned.attrs["estimated_bytes"], planned.attrs["weight_bytes"]
        if form.name != "numeric":
            edited += min(tested, settings.knockout) * (
                len(THROUGHOUT) if form.name == "class" else cells * len(WINDOWED)
            )
    return {
        "preset": settings.preset,
        "questions": len(rows),
        "layers": settings.layers,
        "clean_passes": len(rows) * (2 + len(formats)) + stored * (len(formats) - ("minimal" in settings.formats)),
        "edited_passes": edited,
        "disk_bytes": disk + 40 * edited,
        "worker_memory_bytes": int(1.25 * weights) + (1 << 30),
    }
