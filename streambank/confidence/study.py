"""`sb.confidence_study`: every step in order. Each keeps its result in a store, so a second call resumes."""

from collections.abc import Mapping
from typing import Any, Unpack

import pandas as pd

import streambank as sb
from streambank.confidence.answers import Answering
from streambank.confidence.behaviour import rate
from streambank.confidence.context import Context, log
from streambank.confidence.experiments import run_experiments
from streambank.confidence.findings import Study
from streambank.confidence.formats import Format, continued
from streambank.confidence.needs import needs
from streambank.confidence.pilot import run_pilot
from streambank.confidence.questions import Grader, Questions
from streambank.confidence.report import write_report
from streambank.confidence.settings import settings_for
from streambank.errors import StreambankError
from streambank.options import ClusterOptions, ModelOptions, RunOptions, pick, takes_options
from streambank.studies.outputs import STORES, Location, Outputs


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
    """Run the verbal-confidence study, and give its verdicts, its `findings` in words and the path of its `report`.

    A pilot first tries the formats. If none gives usable confidence, nothing is edited, and `usable` is False.
    `settings` changes the preset. `correct` is a column of grades, or a function of the answer and the row.
    """
    questions, folder = Questions(data, question, answers, correct), Outputs(out)
    _require_own(folder)
    loading, place = pick(options, ModelOptions), pick(options, ClusterOptions)
    about = sb.tokenize(model, ["a"], **loading).attrs
    chosen = settings_for(preset, about["n_layers"], about["hidden"], settings)
    context = Context(model, loading, place, options.get("gpus_per_worker"), chosen, folder, seed)
    piloted, asked = questions.sample(chosen.pilot, chosen.questions, seed)
    stand_ins = asked.assign(answer="Some answer")
    formats, unfit = _formats(context, stand_ins)
    needed = needs(context, formats, stand_ins, len(piloted), all_tokens)
    if dry_run:
        return needed

    pilot = run_pilot(Answering(context, questions, piloted, "pilot-"), formats)
    answering, behaviours = Answering(context, questions, asked), []
    for form in [tried.behaviour.form for tried in pilot if not tried.fault]:
        log.info("%s: answers and ratings, for %d questions", form.name, len(asked))
        behaviours.append(rate(context, form, answering.answers(form)))
    usable = [behaviour for behaviour in behaviours if not behaviour.fault]
    findings = [run_experiments(context, each, each is usable[0], all_tokens) for each in usable]
    about = {key: about[key] for key in ("model", "revision", "dtype", "n_layers")}
    return write_report(context, Study(about, questions.duplicates, unfit, pilot, behaviours, findings))


def _require_own(folder: Outputs) -> None:
    names = folder.files.names()
    if "answers.zarr" in names:
        raise StreambankError(
            f"{folder.url} holds a study that streambank 0.1 made, with other prompts. Its report and stores can still "
            "be read, and compared with `streambank compare`. To run the study again, choose a new folder."
        )
    if names and STORES not in names:
        raise StreambankError(f"{folder.url} holds other files, and no confidence study. Choose a new or empty folder.")


def _formats(context: Context, rows: pd.DataFrame) -> tuple[list[Format], dict[str, str]]:
    """The formats that this tokenizer can take; and why it can't take the others, as a chat without a template.

    A format that was asked for by name is never left out.
    """
    found, unfit = [], {}
    for form in map(context.fitted, context.settings.listed_formats()):
        try:
            context.check(form, rows)
            context.tokenize(rows[:1], continued(form.answer_prompt, form.stated_prompt or " {answer}"))
            found.append(form)
        except StreambankError as error:
            unfit[form.name] = str(error)
    if unfit and (not found or "formats" in context.settings.model_fields_set):
        name, why = next(iter(unfit.items()))
        raise StreambankError(f"The format {name!r} does not suit this model. {why}")
    return found, unfit
