"""Target profiles: the artifact formats and the requirements of each type of device."""

from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Self

import pydantic

from edge_derain.formats.table import FLOAT_FORMATS, FORMATS, NPU_FORMAT, get_format
from edge_derain.models.architectures import DISTILLATION_HINT, get_architecture
from edge_derain.runtime.errors import DerainError
from edge_derain.settings import Settings, read_settings


class Profile(Settings, frozen=True):
    name: str = pydantic.Field(pattern=r"^\w[\w.-]*$")  # also the default directory name
    description: str = ""
    formats: list[str] = pydantic.Field(min_length=1)
    float_formats: list[str] = pydantic.Field(default_factory=list)
    """Used instead of `formats` for an architecture that is not quantizable."""
    backends: list[str] = pydantic.Field(min_length=1)
    """In order of preference."""
    requirements: list[str]
    """The lines of the bundle's requirements.txt."""
    setup: str = "python3 -m venv ~/derain\n. ~/derain/bin/activate"
    """Shell commands for the bundle's README, to run before installing the requirements."""
    notes: str = ""
    """Markdown for the bundle's README, to follow those commands."""

    @pydantic.model_validator(mode="after")
    def _validate_formats_and_backends(self) -> Self:
        self._validate_format_names("formats", self.formats, [*FORMATS, NPU_FORMAT])
        self._validate_format_names("float_formats", self.float_formats, [*FLOAT_FORMATS])
        for backend in self.backends:
            if not any(backend in FORMATS[name].backends for name in self._runner_formats):
                raise ValueError(f"backends has {backend!r}, which runs none of the formats")
        return self

    def _validate_format_names(self, key: str, names: list[str], valid_names: list[str]) -> None:
        for name in names:
            if name not in valid_names:
                raise ValueError(f"{key} has {name!r}, but the {key} are {', '.join(valid_names)}")
            if names.count(name) > 1:
                raise ValueError(f"{key} has {name!r} twice")
            if name == NPU_FORMAT:
                continue
            if not set(backends := get_format(name).backends) & set(self.backends):
                raise ValueError(f"{name} needs {backends[0]!r} among the backends")

    @property
    def _runner_formats(self) -> list[str]:
        return [name for name in self.formats if name != NPU_FORMAT]

    def get_formats(self, architecture: str) -> list[str]:
        """Return the formats of the artifacts that the runner loads for `architecture`."""
        if get_architecture(architecture).quantizable:
            return self._runner_formats
        if not self.float_formats:
            raise DerainError(
                f"{architecture} runs only in FP32, on x86, jetson or a profile with "
                f"float_formats, so it cannot be exported for {self.name}. {DISTILLATION_HINT}"
            )
        return self.float_formats


def list_built_in_targets() -> dict[str, Traversable]:
    files = sorted(resources.files("edge_derain._targets").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}


def load_profile(target: str) -> Profile:
    """Read the profile of a built-in target, or the profile file at the path `target`."""
    built_in = list_built_in_targets()
    if target not in built_in and not Path(target).is_file():
        raise DerainError(
            f"Unknown target {target!r}. Choose {', '.join(built_in)}, or a profile's .toml file."
        )
    return read_settings(built_in.get(target) or Path(target), Profile)
