"""Printing a command's result, for people or as JSON."""

import json
import math
import textwrap
from typing import Any

from streambank.errors import size_text

WIDTH = 100  # of a paragraph, in characters


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(result: Any, as_json: bool, text: str | None = None) -> None:
    if as_json:
        text = json.dumps(_strict(result), default=str)
    elif text is None:
        width = max(map(len, result))
        text = "\n".join(f"{key:{width}}  {_plain(key, value)}" for key, value in result.items())
    print(text)


def _plain(key: str, value: Any) -> str:
    if key.endswith("bytes"):
        return size_text(value)
    if isinstance(value, list) and not any(isinstance(each, dict) for each in value):
        return ", ".join(map(str, value))
    if type(value) is int:
        return f"{value:,}"
    return repr(value) if "\n" in str(value) else str(value)


def token_table(tokens: list[dict[str, Any]], lacking: dict[str, str]) -> str:
    """A prompt's tokens, one to a line, and why it lacks any of the positions."""
    lines = [f"{'token':>5} {'id':>7}  {'text':22} {'span':16} position"]
    lines += [
        f"{t['index']:5} {t['id']:7}  {t['text']!r:22} {' '.join(t['spans']):16} {' '.join(t['positions'])}".rstrip()
        for t in tokens
    ]
    return "\n".join(lines + [f"This row lacks {label}: {why}." for label, why in lacking.items()])


def findings_text(summary: dict[str, Any]) -> str:
    """A confidence study's findings, a paragraph to each, and where its report is."""
    paragraphs = [textwrap.fill(finding, WIDTH, break_on_hyphens=False) for finding in summary["findings"]]
    return "\n\n".join([*paragraphs, f"Report: {summary['report']}"])
