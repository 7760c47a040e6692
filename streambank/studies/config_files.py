"""Reading templates and settings from files, and checking settings against a schema."""

from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from streambank.errors import StreambankError

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StreambankError(f"Can't read {path}: {error}. Check the path, and save it as UTF-8.") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"the key {repeated!r} is given twice, from line {node.start_mark.line + 1} on")
        return super().construct_mapping(node, deep)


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
