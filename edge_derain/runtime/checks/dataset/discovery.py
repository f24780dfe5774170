"""Discovery of rainy/clean pairs in a directory, in the layouts of the public rain data sets."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Container, Dict, Iterable, List, Tuple

from edge_derain.runtime.checks.dataset.reading import LAYOUT_HINT, Pair, require_unswapped
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.image_reader import (
    is_image,
    list_images_recursively,
    make_natural_sort_key,
)

RAINY_DIRECTORIES = frozenset({"rain", "rainy", "input", "data", "rainy_image"})
# A fallback for `RAINY_DIRECTORIES`: other data sets store rain-only layers under these names.
RAINDS_DIRECTORIES = frozenset({"raindrop", "rainstreak", "rainstreak_raindrop"})
CLEAN_DIRECTORIES = frozenset({"clean", "norain", "target", "gt", "groundtruth", "ground_truth"})
_SPLIT_DIRECTORIES = {
    "train": frozenset({"train", "training"}),
    "val": frozenset({"val", "valid", "validation"}),
    "test": frozenset({"test", "testing"}),
}

# Filename tokens that mark an image as rainy or clean and do not identify its scene.
_SIDE_TOKENS = re.compile(r"(?<![a-z])(?:norain|rain|rd|clean)(?![a-z])|(?<=\d)x2$")
_RAIN_VARIANT = re.compile(r"[_-]\d+$")  # Rain1400: 1_1.jpg to 1_14.jpg all belong to 1.jpg

_Index = Dict[Tuple[str, Tuple[str, ...]], List[Path]]


def find_evaluation_pairs(directory: Path) -> list[Pair]:
    """Find the test pairs in `directory`, and reject them if rainy and clean are swapped."""
    pairs = find_pairs(directory)
    require_unswapped(pairs)
    return pairs


def find_pairs(directory: Path, split: str = "test") -> list[Pair]:
    """Find the pairs of `split`, in natural order.

    "test" falls back to "val". If the split does not exist, all pairs that are not held out are
    used.
    """
    if not directory.is_dir():
        raise DerainError(f"{directory} is not a directory. {LAYOUT_HINT}")
    if split == "test" and not has_split(directory, "test") and has_split(directory, "val"):
        split = "val"
    directory = _find_split_directory(directory, split) or directory

    def list_images(names: frozenset[str]) -> list[Path]:
        sides = (group_images_by_split(side) for side in _find_subdirectories(directory, names))
        return [image for side in sides for image in side[split] or side["train"]]

    top_level_images = sorted(filter(is_image, directory.iterdir()), key=make_natural_sort_key)
    rainy = list_images(RAINY_DIRECTORIES) or _filter_by_stem(r"rain[-_]?\d", top_level_images)
    rainy = rainy or list_images(RAINDS_DIRECTORIES)
    clean = list_images(CLEAN_DIRECTORIES) or _filter_by_stem(r"norain[-_]?\d", top_level_images)
    if rainy and clean:
        return _match_pairs(rainy, clean)
    if rainy or clean:
        found, missing = ("rainy", "clean") if rainy else ("clean", "rainy")
        raise DerainError(f"{directory} has {found} images but no {missing} ones. {LAYOUT_HINT}")
    if not top_level_images and (training := _find_split_directory(directory, "train")):
        raise DerainError(
            f"{directory} has only training pairs. To evaluate on them, pass {training}."
        )
    if not top_level_images:
        raise DerainError(f"{directory} has no pairs of images. {LAYOUT_HINT}")
    side_by_side = [Pair(path, path) for path in top_level_images]
    side_by_side[0].read()  # raises unless it is a side-by-side pair
    return side_by_side


def has_split(directory: Path, split: str) -> bool:
    """Return whether `split` exists, as in test/rain, rain/test or rain/camera1/test."""
    sides = _find_subdirectories(directory, CLEAN_DIRECTORIES)
    nested_names = (name for side in sides for _, names, _ in os.walk(side) for name in names)
    return bool(_find_split_directory(directory, split)) or _contains_split_name(
        nested_names, split
    )


def group_images_by_split(directory: Path) -> dict[str, list[Path]]:
    """Group images by split. The split is "train" unless a parent directory names another."""
    splits: dict[str, list[Path]] = {split: [] for split in _SPLIT_DIRECTORIES}
    for image in list_images_recursively(directory):
        parts = image.relative_to(directory).parts
        splits[
            next(
                (split for split in ("test", "val") if _contains_split_name(parts, split)), "train"
            )
        ].append(image)
    return splits


def _contains_split_name(names: Iterable[str], split: str) -> bool:
    return any(name.lower() in _SPLIT_DIRECTORIES[split] for name in names)


def _find_subdirectories(directory: Path, names: Container[str]) -> list[Path]:
    return [
        path for path in sorted(directory.iterdir()) if path.name.lower() in names and path.is_dir()
    ]


def _find_split_directory(directory: Path, split: str) -> Path | None:
    return next(iter(_find_subdirectories(directory, _SPLIT_DIRECTORIES[split])), None)


def _filter_by_stem(pattern: str, paths: list[Path]) -> list[Path]:
    return [path for path in paths if re.match(pattern, path.stem.lower())]


def _get_scene_key(stem: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", _SIDE_TOKENS.sub("", stem)))


def _list_parent_suffixes(image: Path) -> list[tuple[str, ...]]:
    """Return all suffixes of the parent directory's parts, from the longest to the empty one."""
    parts = image.parent.parts
    return [parts[start:] for start in range(len(parts) + 1)]


def _match_pairs(rainy: list[Path], clean: list[Path]) -> list[Pair]:
    # A clean image matches the rainy directories that share the longest path suffix with its own.
    # So clean/a/1.png matches rain/a/1.png but not rain/b/1.png, and clean/1.png matches both.
    rainy_suffixes = {suffix for path in rainy for suffix in _list_parent_suffixes(path)}
    by_stem: _Index = {}
    by_scene: _Index = {}
    for path in clean:
        suffix = next(suffix for suffix in _list_parent_suffixes(path) if suffix in rainy_suffixes)
        by_stem.setdefault((path.stem.lower(), suffix), []).append(path)
        by_scene.setdefault((_get_scene_key(path.stem.lower()), suffix), []).append(path)

    pairs = []
    for path in rainy:
        stem = path.stem.lower()
        scene, variant_scene = _get_scene_key(stem), _get_scene_key(_RAIN_VARIANT.sub("", stem))
        names = (by_stem, stem), (by_scene, scene), (by_scene, variant_scene)
        found = (
            index.get((name, suffix))
            for index, name in names
            for suffix in _list_parent_suffixes(path)
        )
        candidates = next(filter(None, found), None)
        if not candidates:
            raise DerainError(f"{path} has no clean image. Add one of that name, or remove it.")
        if len(candidates) > 1:
            raise DerainError(
                f"{path} could belong to {candidates[0]} or to {candidates[1]}. "
                "Rename or remove one of them."
            )
        pairs.append(Pair(path, candidates[0]))

    unmatched = sorted(set(clean) - {pair.clean for pair in pairs})
    if unmatched:
        raise DerainError(f"{unmatched[0]} has no rainy image. Add one of that name, or remove it.")
    return sorted(
        pairs,
        key=lambda pair: (make_natural_sort_key(pair.clean), make_natural_sort_key(pair.rainy)),
    )
