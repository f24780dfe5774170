"""Packing the runtime into `run.pyz`."""

import functools
import io
import zipfile
from pathlib import Path

# zipapp's own entry point would discard the exit status.
_MAIN = "from edge_derain.runtime.commands.device import main\n\nraise SystemExit(main())\n"


def read_runner_sources() -> dict[str, str]:
    """Return the source of each module that a device needs, by its path in the archive."""
    package = Path(__file__).parents[1]
    paths = [package / "__init__.py", *sorted((package / "runtime").rglob("*.py"))]
    return {path.relative_to(package.parent).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def pack_runner() -> bytes:
    """Return the content of run.pyz. The same source always gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in {**read_runner_sources(), "__main__.py": _MAIN}.items():
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED, compresslevel=9)
    return buffer.getvalue()
