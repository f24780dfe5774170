"""A bundle's setup files: requirements.txt, README.md, the systemd unit and container files."""

import html
import re
from collections.abc import Sequence

import jinja2

from edge_derain.bundling.data_terms import DataTerms
from edge_derain.bundling.profiles import Profile
from edge_derain.runtime.inference.bundle import MANIFEST, Bundle

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~]|\b_|_\b")


def render_setup_files(
    bundle: Bundle, profile: Profile, terms: Sequence[DataTerms]
) -> dict[str, str]:
    """Return the text of each file, by its name in the bundle."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), keep_trailing_newline=True, trim_blocks=True
    )
    templates.filters["escape_markdown"] = _escape_markdown
    readme = templates.get_template("bundle_readme.md.jinja")
    # TensorRT comes with JetPack, so pip cannot install it into an image.
    has_container_files = "tensorrt" not in profile.backends
    files = {
        "requirements.txt": "\n".join([*profile.requirements, ""]),
        "README.md": readme.render(
            bundle=bundle, profile=profile, terms=terms, has_container_files=has_container_files
        ),
        "derain@.service": templates.get_template("camera.service.jinja").render(),
    }
    if has_container_files:
        files["compose.yaml"] = templates.get_template("compose.yaml.jinja").render()
        paths = [*bundle.hashes, *files, MANIFEST, "Dockerfile"]
        files["Dockerfile"] = templates.get_template("Dockerfile.jinja").render(
            file_names=sorted(path for path in paths if "/" not in path),
            directory_names=sorted({path.split("/")[0] for path in paths if "/" in path}),
        )
    return files


def _escape_markdown(text: str) -> str:
    """Return `text` as one line of Markdown that renders literally."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))
