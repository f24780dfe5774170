"""`edge_derain.Derainer` on a workstation, where it also takes a model in place of a bundle."""

import os
from pathlib import Path

from edge_derain.api.default_bundle import get_or_build_bundle, is_model_reference
from edge_derain.runtime.inference import derainer
from edge_derain.runtime.validation import translate_os_errors


class Derainer(derainer.Derainer):
    __doc__ = f"""{derainer.Derainer.__doc__}
    `bundle` may also be a shipped model's name or a quantized checkpoint. A bundle for this machine
    is then built on first use and cached.
    """

    @staticmethod
    @translate_os_errors()
    def find_bundle(name: str | Path) -> Path:
        return get_or_build_bundle([os.fspath(name)]) if is_model_reference(name) else Path(name)
