"""Grouping a directory's pairs into clips, which are sequences of consecutive frames."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Iterable, NamedTuple, Sequence

import cv2
import numpy as np

from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO, Model, choose_model
from edge_derain.runtime.media.image_reader import make_natural_sort_key, read_rgb

_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)", re.DOTALL)
# As `pairs` names its files: the indices of the source, the window, the tile and the frame.
_FOOTAGE_PAIR_NAME = re.compile(r"\d+-\d{6,}-\d{3,}-\d+\.png")
_THUMBNAIL_SIZE = 12, 12
# Thumbnails of unrelated photographs differ by about 50 levels, and those of a fast pan by 10.
_CUT_THRESHOLD = 20


class _Thumbnail(NamedTuple):
    shape: tuple[int, ...]
    thumbnail: np.ndarray


def group_pairs_for_model(kind: str, pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Group pairs as a model of this kind takes them. For an image model each is a clip of one."""
    return group_clips(pairs) if kind == VIDEO else [[pair] for pair in pairs]


def select_evaluation_clips(
    models: Sequence[Model], model: Model, pairs: Iterable[Pair]
) -> list[list[Pair]]:
    """Return the clips on which to evaluate `model`, which is one of `models`.

    Still images give no clips for a video model if `models` has an image model, since `run` then
    never passes it a still image.
    """
    clips = group_pairs_for_model(model.kind, pairs)
    return clips if model is choose_model(models, IMAGE) or are_consecutive_frames(clips) else []


def are_consecutive_frames(clips: Sequence[Sequence[Pair]]) -> bool:
    """Return whether the clips are mostly consecutive frames, as a video model needs them."""
    return sum(map(len, clips)) >= 2 * len(clips) > 0


def are_from_footage(pairs: Iterable[Pair]) -> bool:
    """Return whether `pairs` wrote most of these pairs, so that their rain is real."""
    matches = [bool(_FOOTAGE_PAIR_NAME.fullmatch(pair.rainy.name)) for pair in pairs]
    return sum(matches) > len(matches) / 2


def group_clips(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Group pairs into clips, in natural frame order.

    The rainy frames of a clip are in one directory, and their names differ only in the last number,
    which rises by one. A clip also ends where the size or the scene changes, since sets of
    unrelated photographs are numbered in the same way.
    """
    read_thumbnail = lru_cache(maxsize=2)(_read_thumbnail)
    clips: list[list[Pair]] = []
    for pair in sorted(pairs, key=_get_sort_key):
        last = clips[-1][-1] if clips else None
        if (
            last
            and _is_next_frame(last, pair)
            and _is_same_shot(read_thumbnail(last), read_thumbnail(pair))
        ):
            clips[-1].append(pair)
        else:
            clips.append([pair])
    return clips


def _get_sort_key(pair: Pair) -> tuple[list[str], int]:
    """Return the name of the pair's sequence, as a sort key, and its frame number in that."""
    directory_key, match = (
        make_natural_sort_key(pair.rainy.parent),
        _LAST_NUMBER.fullmatch(pair.rainy.stem),
    )
    if not match:
        return [*directory_key, pair.rainy.name], 0
    prefix, number, suffix = match.groups()
    return [
        *directory_key,
        *make_natural_sort_key(pair.rainy.with_name(f"{prefix}#{suffix}"))[-1:],
    ], int(number)


def _is_next_frame(first: Pair, second: Pair) -> bool:
    sequence, number = _get_sort_key(first)
    return _get_sort_key(second) == (sequence, number + 1)


def _read_thumbnail(pair: Pair) -> _Thumbnail:
    clean = read_rgb(pair.clean)
    thumbnail = cv2.resize(clean, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return _Thumbnail(clean.shape, thumbnail)


def _is_same_shot(first: _Thumbnail, second: _Thumbnail) -> bool:
    difference = cv2.absdiff(first.thumbnail, second.thumbnail).mean()
    return first.shape == second.shape and bool(difference < _CUT_THRESHOLD)
