"""Reading the text and TOML files that users write."""

import json
import tomllib
from importlib.resources.abc import Traversable

import pydantic

from edge_derain.runtime.errors import DerainError


class Settings(pydantic.BaseModel, extra="forbid", frozen=True):
    """The base of a TOML file's schema. Unknown keys are rejected."""


def read_text(file: Traversable, errors: str = "strict") -> str:
    """Read a text file, even with the byte order mark or the UTF-16 that Windows tools write."""
    content = file.read_bytes()
    return content.decode(json.detect_encoding(content), errors)


def read_settings[Schema: Settings](file: Traversable, schema: type[Schema]) -> Schema:
    """Read a TOML file, or raise an error that names each invalid key."""
    try:
        return schema.model_validate(tomllib.loads(read_text(file)))
    except UnicodeDecodeError as error:
        raise DerainError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise DerainError(f"{file} is not valid TOML: {error}.") from error
    except pydantic.ValidationError as error:
        messages = (
            ": ".join([*map(str, detail["loc"]), detail["msg"]]) for detail in error.errors()
        )
        has_top_level_error = any(len(detail["loc"]) == 1 for detail in error.errors())
        keys = f" Its keys are {', '.join(schema.model_fields)}." if has_top_level_error else ""
        raise DerainError(f"{file}: {'; '.join(messages)}.{keys}") from error
