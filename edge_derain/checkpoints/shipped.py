"""The shipped weights, and resolution of a `model` argument to a checkpoint path."""

from pathlib import Path

from edge_derain.runtime.errors import DerainError

DEFAULT_MODEL = "umffnet-t"
_WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")


def list_shipped_models() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in _WEIGHTS_DIRECTORY.glob("*.safetensors")))


def find_model(model: str) -> Path:
    """Return the path of `model`, which is a shipped model's name or a checkpoint path."""
    shipped = list_shipped_models()
    if model in shipped:
        return shipped[model]
    if Path(model).is_file():
        return Path(model)
    raise DerainError(
        f"{model} is neither a checkpoint file nor a shipped model ({', '.join(shipped)})."
    )


def get_model_name(model: str) -> str:
    """Return the model's name in a bundle.

    This is the file's stem, or the directory's name for the `model.safetensors` of a training run.
    """
    path = find_model(model).resolve()
    return path.parent.name if path.stem == "model" else path.stem
