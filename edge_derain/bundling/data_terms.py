"""The licence terms of a model's training data, which are stored in its bundle."""

import re
from typing import NamedTuple, Self

from edge_derain.checkpoints.checkpoint import Checkpoint

_NON_COMMERCIAL = re.compile(
    r"non[-\s]?commercial|not for commercial|no commercial|BY[-\s]NC\b"
    r"|(research|academic|educational)( use| purposes)? only",
    re.IGNORECASE,
)


class DataTerms(NamedTuple):
    model: str
    terms: list[str]
    """The text of each training directory's TERMS.txt."""

    @classmethod
    def from_checkpoint(cls, model: str, checkpoint: Checkpoint) -> Self:
        return cls(model, checkpoint.get_data_terms())

    @property
    def non_commercial(self) -> list[str]:
        """The terms that explicitly prohibit commercial use."""
        return [text for text in self.terms if _NON_COMMERCIAL.search(text)]
