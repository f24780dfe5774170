"""Iterating over the clips of a dataset directory with a progress bar."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from edge_derain.runtime.checks.dataset.reading import Pair


@dataclass(frozen=True)
class ClipsWithProgress:
    """Each iteration yields the clips, while a progress bar counts their frames."""

    clips: Sequence[Sequence[Pair]]

    def __iter__(self) -> Iterator[Iterator[Pair]]:
        pair_count = sum(map(len, self.clips))
        with tqdm(total=pair_count, unit="pair", disable=None, leave=False) as progress_bar:

            def iter_pairs(clip: Iterable[Pair]) -> Iterator[Pair]:
                for pair in clip:
                    yield pair
                    progress_bar.update()

            yield from map(iter_pairs, self.clips)
