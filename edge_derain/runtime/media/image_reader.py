"""Finding and reading image files."""

from __future__ import annotations

import io
import logging
import os
import re
import threading
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Iterator, Sequence

import cv2
import numpy as np
from PIL import Image, ImageCms, PngImagePlugin

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.bit_depth import to_8_bits
from edge_derain.runtime.media.image_metadata import (
    MALFORMED_IMAGE_ERRORS,
    Metadata,
    Tag,
    read_metadata,
)
from edge_derain.runtime.media.opencv_settings import MAX_PIXELS, PIXEL_LIMIT_DESCRIPTION
from edge_derain.runtime.media.orientation import apply_orientation

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
UNSUPPORTED_SUFFIXES = frozenset(
    {".avif", ".heic", ".heif", ".jp2", ".jxl", ".psd"}
    | {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MAX_SIDE_LENGTH, _BAND_PIXELS = 1_000_000, 2**16
_MAX_TEXT_CHUNK_BYTES = 2**24  # Pillow's default is below the size of some colour profiles
_pillow_settings_lock = threading.RLock()
_GREY, _RGB, _PREMULTIPLIED, _REDUCED = 1, 2, (1,), 1  # values of TIFF's tags


@dataclass(frozen=True)
class ImageFile:
    pixels: np.ndarray
    """Upright, uint8 or uint16, and grey (H x W) or RGB (H x W x 3)."""
    metadata: Metadata
    alpha: np.ndarray | None = None
    """H x W, of the type of `pixels`."""

    def to_rgb(self) -> np.ndarray:
        """Return the pixels as uint8 RGB, H x W x 3."""
        pixels = to_8_bits(self.pixels)
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def is_image(path: Path) -> bool:
    """Test the file name only. Hidden files, such as macOS's `._name.png`, are excluded."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def make_natural_sort_key(path: Path) -> list[str]:
    """Return a sort key that puts `2.png` before `10.png`."""
    return [re.sub(r"\d+", lambda digits: digits.group().zfill(20), part) for part in path.parts]


def list_images_recursively(directory: Path) -> list[Path]:
    """List the files with an image suffix in `directory`, recursively, in natural order."""
    files = list_files_recursively(directory)
    warn_unsupported_images(
        [path for path in files if path.suffix.lower() in {".gif", *UNSUPPORTED_SUFFIXES}]
    )
    return [path for path in files if is_image(path)]


def list_files_recursively(directory: Path) -> list[Path]:
    """List the non-hidden files in `directory` in natural order, following symlinks."""
    return sorted(_iter_visible_files(directory, {directory.resolve()}), key=make_natural_sort_key)


def warn_unsupported_images(skipped: Sequence[Path]) -> None:
    """Log a warning if images were skipped because their format is unsupported."""
    if skipped:
        log.warning(
            "Skipped %d images in other formats, such as %s. Convert them to PNG or JPEG.",
            len(skipped),
            skipped[0],
        )


def _iter_visible_files(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in ancestors:  # avoids symlink cycles
            if not os.access(path, os.R_OK | os.X_OK):  # such as a disk's lost+found
                log.warning("Skipped %s, which is not readable.", path)
                continue
            yield from _iter_visible_files(path, ancestors | {path.resolve()})


@contextmanager
def open_image(file: Any) -> Iterator[Any]:
    """Open an image lazily with Pillow (header only), and suppress Pillow's warnings.

    The warning filters and the chunk limit are global, so they are restored when the block exits.
    """
    with _pillow_settings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chunk_limit = PngImagePlugin.MAX_TEXT_CHUNK
        PngImagePlugin.MAX_TEXT_CHUNK = _MAX_TEXT_CHUNK_BYTES
        try:
            with Image.open(file, formats=_FORMATS) as image:
                yield image
        finally:
            PngImagePlugin.MAX_TEXT_CHUNK = chunk_limit


def read_rgb(path: Path) -> np.ndarray:
    """Read an image in display orientation, as uint8 RGB, H x W x 3."""
    return read_image(path).to_rgb()


def read_image(path: Path) -> ImageFile:
    """Read an image with its bit depth, alpha and metadata. The format is detected by content."""
    try:
        encoded = path.read_bytes()
    except OSError as error:
        raise DerainError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        with open_image(io.BytesIO(encoded)) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > _MAX_SIDE_LENGTH:
                raise Image.DecompressionBombError
            _require_one_page(image, path)
            return _decode_image(image, encoded, path)
    except Image.DecompressionBombError:
        raise DerainError(
            f"{path} declares a size above {PIXEL_LIMIT_DESCRIPTION}, "
            "or a side above 1,000,000 pixels. Crop it or scale it down."
        ) from None
    except (cv2.error, *MALFORMED_IMAGE_ERRORS) as error:
        if "Insufficient memory" in str(error):
            raise MemoryError from error
        raise DerainError(
            f"{path} is corrupt or is not in a supported image format. Replace or remove it."
        ) from None


def _require_one_page(image: Any, path: Path) -> None:
    page_count = getattr(image, "n_frames", 1)
    if image.format == "MPO":  # phones append previews and gain maps, which are not pages
        image_types = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]
        page_count = sum(image_type.startswith("Multi-Frame") for image_type in image_types[1:]) + 1
    elif image.format == "TIFF" and page_count > 1:
        for page_index in range(1, page_count):
            image.seek(page_index)
            page_count -= image.tag_v2.get(Tag.NewSubfileType, 0) & _REDUCED
        image.seek(0)
    if page_count > 1:
        raise DerainError(
            f"{path} has {page_count} pages or frames, and a result would hold only the first. "
            "Save them as separate images, or convert an animation to a video."
        )


def _decode_image(image: Any, encoded: bytes, path: Path) -> ImageFile:
    is_tiff = image.format == "TIFF"
    is_high_bit_depth = _is_high_bit_depth(image, encoded, path)
    if not is_tiff and not is_high_bit_depth:
        image.load()  # a PNG's metadata may follow its pixels
    metadata, orientation = read_metadata(image, encoded)
    if image.mode == "CMYK" and metadata.profile:
        with suppress(ImageCms.PyCMSError):  # the writer warns about an unusable profile
            profiles = io.BytesIO(metadata.profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB")
            metadata = replace(metadata, profile=b"")
    pixels, alpha = _decode_16_bits(image, encoded) if is_high_bit_depth else _decode_8_bits(image)
    if not is_tiff:  # both libraries apply a TIFF's orientation themselves
        pixels = apply_orientation(pixels, orientation)
        alpha = None if alpha is None else apply_orientation(alpha, orientation)
    return ImageFile(pixels, metadata, alpha)


def _is_high_bit_depth(image: Any, encoded: bytes, path: Path) -> bool:
    """Return whether an image has 16 bits. Raise for formats that would decode incorrectly."""
    bits, unsupported = 8, ""
    if image.format == "PNG":
        bits = encoded[24]
    elif image.format == "PPM" and image.mode != "1":
        arguments = image.tile[0][3]
        max_value = (
            arguments[1] if image.tile[0][0] != "raw" else 65535 if image.mode == "I" else 255
        )
        bits = 16 if max_value > 255 else 8
        unsupported = (
            "a PPM of more than 8 and fewer than 16 bits" if 255 < max_value < 65535 else ""
        )
    elif image.format == "TIFF":
        tags = image.tag_v2
        bits = max(tags.get(Tag.BitsPerSample, (1,)))
        is_supported = (
            tags.get(Tag.PhotometricInterpretation) in (_GREY, _RGB)
            and tags.get(Tag.PlanarConfiguration, 1) == 1
            and tags.get(Tag.ExtraSamples) != _PREMULTIPLIED
            and set(tags.get(Tag.SampleFormat, (1,))) == {1}
        )
        if bits > 16 or (bits > 8 and not is_supported):
            unsupported = f"a {bits}-bit TIFF that is not unsigned, interleaved RGB or grey"
    if unsupported or image.mode == "F":
        raise DerainError(
            f"{path} is {unsupported or 'in floating point'}. Save it as a PNG first."
        )
    return bits > 8


def _decode_8_bits(image: Any) -> tuple[np.ndarray, np.ndarray | None]:
    image.load()
    has_alpha = image.has_transparency_data
    mode = "RGBA" if has_alpha else "L" if image.mode in ("1", "L") else "RGB"
    width, height = image.size
    pixels = np.empty((height, width) if mode == "L" else (height, width, 3), np.uint8)
    alpha = np.empty((height, width), np.uint8) if has_alpha else None
    band_height = max(_BAND_PIXELS // width, 1)  # in bands, since Pillow makes two more copies
    for top in range(0, height, band_height):
        band = (
            image
            if band_height >= height
            else image.crop((0, top, width, min(top + band_height, height)))
        )
        values = np.asarray(band if band.mode == mode else band.convert(mode))
        if alpha is not None:
            values, alpha[top : top + band_height] = values[..., :3], values[..., 3]
        pixels[top : top + band_height] = values
    return pixels, alpha


def _decode_16_bits(image: Any, encoded: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode with OpenCV, since Pillow has no 16-bit colour."""
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype != np.uint16:
        raise ValueError("OpenCV cannot decode the image")
    if pixels.ndim == 3:
        alpha = pixels[..., 3].copy() if pixels.shape[2] == 4 else None
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), alpha
    transparent = image.info.get("transparency")
    return pixels, None if transparent is None else (pixels != transparent) * np.uint16(65535)
