"""Replacing a bundle through a staging directory, so that a failure preserves the old one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import MANIFEST, Bundle

_OS_METADATA_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}


def _require_replaceable(directory: Path) -> None:
    """Raise `DerainError` unless `directory` is absent, empty or an unmodified bundle."""
    if not directory.exists():
        return
    if Path.cwd().is_relative_to(directory.resolve()) or directory.is_mount():
        raise DerainError(
            f"Export replaces its whole output directory, but {directory} is the working "
            f"directory or a mount point. Set `out` to a subdirectory: {directory / 'bundle'}."
        )
    if directory.is_dir() and all(map(_is_os_metadata_file, directory.iterdir())):
        return
    try:
        hashes = Bundle.open(directory).hashes
    except DerainError as error:
        raise DerainError(
            f"{directory} exists and is not a bundle that this release can read, so it was not "
            "replaced. Delete it, or choose another `out`."
        ) from error
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if name == MANIFEST or _is_os_metadata_file(path) or path.is_dir(follow_symlinks=False):
            continue
        if name not in hashes:
            raise DerainError(
                f"{path} is not part of that bundle, and replacing the bundle would delete it. "
                "Move it elsewhere, or choose another `out`."
            )
        if not path.is_file() or compute_sha256(path.read_bytes()) != hashes[name]:
            raise DerainError(
                f"{path} has changed since export, and replacing the bundle would discard the "
                "change. Move it elsewhere, delete it, or choose another `out`."
            )


@contextmanager
def staging_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `directory` if the block succeeds."""
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    new_directory, old_directory, lock_path = (
        directory.with_name(f".{directory.name}.{suffix}") for suffix in ("new", "old", "lock")
    )

    def clean_up_staging() -> None:
        """Delete the staging directories, and restore the old bundle if the swap was interrupted.

        This also recovers from an earlier export that was killed.
        """
        if old_directory.exists() and not directory.exists():
            old_directory.rename(directory)
        remove_bundle(new_directory)
        remove_bundle(old_directory)

    with FileLock(lock_path):
        clean_up_staging()
        _require_replaceable(directory)
        try:
            new_directory.mkdir()
            yield new_directory
            _fsync_files(new_directory)
            _require_replaceable(directory)  # files may have been added during the block
            if directory.exists():
                directory.rename(old_directory)
            new_directory.rename(directory)
        finally:
            clean_up_staging()


def remove_bundle(directory: Path) -> None:
    """Delete a bundle directory if it exists, even if it was made read-only."""
    if directory.exists():
        for parent, _, _ in os.walk(directory):
            Path(parent).chmod(0o700)
        shutil.rmtree(directory)


def _is_os_metadata_file(path: Path) -> bool:
    """Return whether `path` is a metadata file that a file manager creates, such as .DS_Store."""
    return path.is_file() and (path.name in _OS_METADATA_FILES or path.name.startswith("._"))


def _fsync_files(directory: Path) -> None:
    """Flush all files to disk, so that a power failure after the rename leaves none empty."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
