"""The most that a study will take, worked out before any weights are loaded."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

import streambank as sb
from streambank.confidence import interventions as edits
from streambank.confidence.context import Context
from streambank.confidence.experiments import STORING, experiments_of, stored_sites
from streambank.confidence.formats import Format
from streambank.confidence.routes import WINDOWED

BYTES_PER_CHOICE = 4  # of each edited pass's logits


def needs(
    context: Context, formats: Sequence[Format], rows: pd.DataFrame, pilot: int, all_tokens: bool
) -> dict[str, Any]:
    """As if the pilot kept every format. `rows` are the questions, with a stand-in for each answer."""
    settings = context.settings
    built = min(settings.stored, len(rows) // 2)
    stored = len(rows) if all_tokens else built
    asked = len(rows) + pilot
    clean = asked * len({repr(form.answer_prompt) for form in formats})
    edited = disk = 0
    for form in formats:
        experiments = experiments_of(context, form, is_main=form is formats[0])
        passes = _edited_passes(context, form, experiments, len(rows) - built)
        clean += asked * (1 + (form.stated_prompt is not None))
        edited, disk = edited + passes, disk + BYTES_PER_CHOICE * len(form.classes) * passes
        sites = stored_sites(context, form, experiments, all_tokens)
        options = {"template": form.prompt, "out": context.out.store("unused"), **sites, **context.loading}
        planned = sb.extract(context.model, rows[: max(stored, 1)], dry_run=True, **options).attrs
        if experiments & STORING:
            clean, disk = clean + stored, disk + planned["estimated_bytes"]
    return {
        "preset": settings.preset,
        "formats": [form.name for form in formats],
        "questions": len(rows),
        "layers": settings.layers,
        "clean_passes": clean,
        "edited_passes": edited,
        "disk_bytes": disk,
        "worker_memory_bytes": int(1.25 * planned["weight_bytes"]) + (1 << 30),
    }


def _edited_passes(context: Context, form: Format, experiments: Collection[str], tested: int) -> int:
    settings, layers = context.settings, len(context.settings.layers)
    work = []  # each sweep's trials, and its cells
    if "interventions" in experiments:
        steered = len(edits.steered_positions(form)) + 1  # and the answer's first token
        work += [
            (2 * settings.swap, layers * (2 * len(edits.SWAPPED) + len(edits.ALONG_DIRECTION))),
            (settings.patching, layers * len(edits.REPLACED)),
            (settings.ablation_high + settings.ablation_low, layers * len(edits.REPLACED)),
            (
                edits.steered_trials(context, form),
                layers * steered * 2 * len(settings.strengths) + 1 + settings.shuffles,
            ),
        ]
    if "knockouts" in experiments:
        work.append((settings.knockout, len(settings.routes)))
    if "windows" in experiments:
        work.append((settings.knockout, layers * len(WINDOWED)))
    return sum(min(trials, tested) * cells for trials, cells in work)
