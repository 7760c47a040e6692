"""Reading templates and settings from files, and checking settings against a schema."""

from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from streambank.errors import StreambankError

Schema = TypeVar("Schema", bound=pydantic.BaseModel)
TRUTH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TRUTH_TAG = "tag:yaml.org,2002:bool"


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StreambankError(f"Can't read {path}: {error}. Check the path, and save it as UTF-8.") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and keeps an unquoted yes, no, on or off as text: a schema knows which are switches."""

    def construct_truth(self, node: Any) -> bool | str:
        return TRUTH_WORDS[node.value.lower()] if node.value.lower() in ("true", "false") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"the key {repeated!r} is given twice, from line {node.start_mark.line + 1} on")
        for key, options in node.value:
            # A chat template's options have no schema, and it would take the text "no" to be true.
            for _, value in options.value if key.value == "chat" and isinstance(options, yaml.MappingNode) else ():
                if value.tag == _TRUTH_TAG:
                    value.value = str(self.construct_yaml_bool(value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_TRUTH_TAG, _Loader.construct_truth)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        raise StreambankError(
            f"{path} is not valid YAML: {' '.join(str(error).split())}. Quote text that has braces or colons."
        ) from None


def validated(schema: type[Schema], values: Any, where: str) -> Schema:
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        faults = [
            f"{'.'.join(map(str, each['loc'])) or 'the top level'}: "
            + ("unknown key; check its spelling" if each["type"] == "extra_forbidden" else each["msg"])
            for each in error.errors()[:5]
        ]
        raise StreambankError(f"In {where}: {'; '.join(faults)}.") from None
