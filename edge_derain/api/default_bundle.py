"""The default bundle for commands without `--bundle`, built for this machine and cached."""

import atexit
import logging
import platform
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from edge_derain.bundling.runner import read_runner_sources
from edge_derain.checkpoints.shipped import find_model, get_model_name, list_shipped_models
from edge_derain.runtime.disk_cache import CACHE_ERRORS, evict_entries, mark_used, warn_unwritable
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256, get_cache_directory
from edge_derain.runtime.inference.bundle import MANIFEST, Bundle
from edge_derain.runtime.system_info import is_jetson

log = logging.getLogger(__name__)

MAX_CACHED_BUNDLE_COUNT = 16  # the least recently used are evicted first
KEY_DIGIT_COUNT = 16
_LOCK_FILE = ".lock"


def is_model_reference(name: str | Path) -> bool:
    """Return whether `name` is a checkpoint file or the name of a shipped model.

    A directory with a shipped model's name takes precedence only if it is a bundle.
    """
    path = Path(name)
    return path.is_file() or (str(name) in list_shipped_models() and not (path / MANIFEST).exists())


def get_or_build_bundle(models: Sequence[str]) -> Path:
    """Return the directory of a bundle of `models` for this machine, built on a cache miss."""
    target = _detect_target()
    contents = b"".join(find_model(model).read_bytes() for model in models)
    contents += repr(read_runner_sources()).encode()
    name = "-".join(
        [*map(get_model_name, models), target, compute_sha256(contents)[:KEY_DIGIT_COUNT]]
    )
    try:
        directory = get_cache_directory() / "bundles" / name
        if _is_intact(directory):
            mark_used(directory)
            return directory
        directory.parent.mkdir(parents=True, exist_ok=True)
        directory.with_name(_LOCK_FILE).touch()
    except CACHE_ERRORS as error:
        warn_unwritable("bundle", error)
        temporary_directory = TemporaryDirectory()
        atexit.register(temporary_directory.cleanup)
        directory = Path(temporary_directory.name) / name
    _build_bundle(models, target, directory)
    return directory


def _detect_target() -> str:
    if is_jetson():
        return "jetson"
    return "x86" if platform.machine().lower() in ("x86_64", "amd64") else "arm"


def _is_intact(directory: Path) -> bool:
    try:
        Bundle.open(directory).verify()
    except DerainError:
        return False
    return True


def _build_bundle(models: Sequence[str], target: str, directory: Path) -> None:
    # Imported here, so that a cache hit does not load PyTorch.
    from filelock import FileLock

    from edge_derain.api.export import export
    from edge_derain.bundling.staging import remove_bundle

    with FileLock(directory.with_name(_LOCK_FILE)):
        if _is_intact(directory):  # another process built it while this one waited
            return
        log.info("Building a bundle for this machine in %s.", directory)
        remove_bundle(directory)
        export(target, model=models, out=directory, report=False)
        # The pattern excludes directories that the user created in the cache.
        bundles = directory.parent.glob(f"*-{target}-{'[0-9a-f]' * KEY_DIGIT_COUNT}")
        evict_entries(bundles, MAX_CACHED_BUNDLE_COUNT, remove_bundle)
