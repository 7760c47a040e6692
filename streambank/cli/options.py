"""The options that commands share, and their text as the arguments of the Python functions."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from streambank.errors import StreambankError

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
ROWS = "A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, a stored generation, or owner/dataset:config:split."
Model = Annotated[str, Option("--model", "-m", help="A hub name or a model folder.")]
Data = Annotated[str, Option("--data", "-d", help=ROWS)]
Store = Annotated[str, Argument(help="A store: a folder, or an s3:// or gs:// URL.")]
Text = Annotated[str | None, Option("--template", "-t", help="Text with {column} and {NAME=text}; \\n is a newline.")]
TextFile = Annotated[Path | None, Option(help="A file with the template; .json or .yaml holds chat messages.")]
Messages = Annotated[str | None, Option(help="A column of conversations, in place of a template.")]
ChatOptions = Annotated[
    list[str] | None, Option(help="An option of the chat template, such as enable_thinking=false; repeat it.")
]
ChatDate = Annotated[str | None, Option(help="The day that a chat template prints as today. Default: 2024-07-26.")]
Inside = Annotated[
    list[str] | None, Option(help="COLUMN=SPAN marks a column's text within a span, as in subject=prompt; repeat it.")
]
ControlTokens = Annotated[
    bool | None, Option(help="Read control tokens in rows as the model's own, or spell them out as text.")
]
Positions = Annotated[
    list[str] | None,
    Option(
        "--position", "--positions", "-p", help="Such as answer[-1], PANL+1 or LABEL=PANL; repeat it, or use commas."
    ),
]
Layers = Annotated[str | None, Option(help="Such as 0,4,10-20,-1,embed. Default: all.")]
Columns = Annotated[str | None, Option(help="Names for a table without a header, with commas.")]
Encoding = Annotated[str, Option(help="The data file's text encoding.")]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook that has several.")]
Limit = Annotated[int | None, Option(help="Use only the first rows.")]
Bos = Annotated[bool | None, Option(help="Force or forbid a BOS token. Default: as the tokenizer does.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: the model's own.")]
Revision = Annotated[str | None, Option(help="A hub branch, tag or commit.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run code that ships with the model.")]
Workers = Annotated[int | None, Option(help="Ray workers. Default: one per GPU, or this process.")]
Gpus = Annotated[int | None, Option(help="For a model too big for one GPU.")]
Address = Annotated[str | None, Option(help="A Ray cluster to join: host:port, or auto.")]
Dashboard = Annotated[str | None, Option("--address", help="The cluster's dashboard. Default: http://127.0.0.1:8265.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check, and print what it would take; do nothing.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def split(values: str | list[str] | None) -> list[str]:
    return [
        part.strip() for value in ([values] if isinstance(values, str) else values or []) for part in value.split(",")
    ]


def parse_positions(values: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in split(values):
        label, expression = each.partition("=")[0].strip(), each.rpartition("=")[2].strip()
        if found.setdefault(label, expression) != expression:
            raise StreambankError(f"Two positions have the label {label!r}. Give each its own.")
    return found


def parse_layers(text: str | None) -> list[int | str] | None:
    found: list[int | str] = []
    for part in split(text):
        if span := re.fullmatch(r"(\d+)-(\d+)", part):
            first, last = int(span[1]), int(span[2])
            if first > last:
                raise StreambankError(f"The layers {part} run backwards. Write {last}-{first}.")
            found += range(first, last + 1)
        else:
            found.append(int(part) if re.fullmatch(r"-?\d+", part) else part)
    return None if text is None else found


def _pairs(values: list[str] | None, option: str, example: str) -> dict[str, str]:
    pairs = [value.partition("=") for value in values or []]
    if not all(name and sign for name, sign, _ in pairs):
        raise StreambankError(f"{option} takes a name and a value, as in {option} {example}.")
    return {name.strip(): value for name, _, value in pairs}


def _chat_value(text: str) -> Any:
    """A number, truth value, list or object where the text spells one, since a template takes "false" to be true."""
    from streambank.studies.config_files import TRUTH_WORDS

    try:
        return json.loads(text)
    except ValueError:
        return TRUTH_WORDS.get(text.lower(), text)


def _read_template(text: str | None, path: Path | None) -> Any:
    if text is not None and path is not None:
        raise StreambankError("Give --template or --template-file, not both.")
    if path is None:
        return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text) if text else None
    from streambank.studies.config_files import read_text, read_yaml

    return read_yaml(path) if path.suffix in (".json", ".yaml", ".yml") else read_text(path).removesuffix("\n")


def prompt_options(
    template: str | None, template_file: Path | None, chat: list[str] | None, inside: list[str] | None, **others: Any
) -> dict[str, Any]:
    """The command line's options as `PromptOptions`."""
    chat_texts = _pairs(chat, "--chat", "enable_thinking=false")
    return {
        "template": _read_template(template, template_file),
        "chat": {name: _chat_value(text) for name, text in chat_texts.items()} or None,
        "inside": _pairs(inside, "--inside", "subject=prompt") or None,
        **others,
    }


def read_data(
    data: str, columns: str | None, encoding: str, sheet: str | None, limit: int | None, needs: Sequence[str]
) -> Any:
    """The rows of a file or a dataset; or the trials of a store, such as a generation."""
    from streambank.inputs.rows import read_rows
    from streambank.store.datasets import open_store

    if not data.startswith(("s3://", "gs://")) and not Path(data, "_records").expanduser().is_dir():
        return read_rows(data, columns=split(columns), encoding=encoding, sheet=sheet, limit=limit, needs=needs)
    if columns or sheet or (limit is not None and limit < 1):
        raise StreambankError(f"{data} is a store. Drop --columns and --sheet, and give any --limit from 1 up.")
    return open_store(data).isel(trial=slice(limit))
