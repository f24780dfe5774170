"""Writing image files with their depth, transparency and metadata."""

from __future__ import annotations

import io
import logging
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin, TiffImagePlugin

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import RenameHook, write_atomically
from edge_derain.runtime.media.image_metadata import (
    EXIF_HEADER,
    JPEG_XMP_HEADER,
    MALFORMED_IMAGE_ERRORS,
    PNG_XMP_KEY,
    Metadata,
    Tag,
    get_descriptive_tags,
    serialize_exif,
)
from edge_derain.runtime.media.image_reader import ImageFile

log = logging.getLogger(__name__)

_GREY, _DEPTH, _ALPHA, _PROFILE = "grey", "16 bits", "transparency", "colour profile"
_PNG_HEADER_END, _BMP_VERSION_4_HEADER, _TIFF_BAND_ROWS = 33, 108, 64
_INCHES, _DEFLATE, _HORIZONTAL_PREDICTOR, _STRAIGHT_ALPHA, _BMP_BIT_FIELDS = 2, 8, 2, 2, 3


def _encode_with_pillow(pixels: np.ndarray, type_name: str, **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, type_name, **{k: v for k, v in options.items() if v != b""})
    return file.getvalue()


def _encode_with_opencv(pixels: np.ndarray, suffix: str) -> bytes:
    """Encode with OpenCV, which has 16-bit colour and writes PNG several times as fast."""
    if pixels.ndim == 3:
        conversion = cv2.COLOR_RGBA2BGRA if pixels.shape[2] == 4 else cv2.COLOR_RGB2BGR
        pixels = cv2.cvtColor(pixels, conversion)
    succeeded, encoded = cv2.imencode(suffix, pixels)
    if not succeeded:
        raise ValueError("OpenCV cannot encode the image")
    return encoded.tobytes()


def _get_dpi_option(metadata: Metadata) -> dict[str, Any]:
    return {"dpi": metadata.dpi} if metadata.dpi else {}


def _get_dpi_tags(metadata: Metadata) -> dict[int, Any]:
    if not metadata.dpi:
        return {}
    dpi_x, dpi_y = (round(dots, 1) for dots in metadata.dpi)
    return {Tag.XResolution: dpi_x, Tag.YResolution: dpi_y, Tag.ResolutionUnit: _INCHES}


def _encode_jpeg(pixels: np.ndarray, metadata: Metadata) -> bytes:
    xmp = JPEG_XMP_HEADER + metadata.xmp
    return _encode_with_pillow(
        pixels,
        "JPEG",
        quality=95,
        subsampling="4:4:4",
        icc_profile=metadata.profile,
        exif=metadata.exif and EXIF_HEADER + metadata.exif,
        # Pillow supports XMP in JPEG only from version 11, which needs Python 3.9.
        extra=metadata.xmp and struct.pack(">2sH", b"\xff\xe1", len(xmp) + 2) + xmp,
        **_get_dpi_option(metadata),
    )


def _encode_png(pixels: np.ndarray, metadata: Metadata) -> bytes:
    """Encode with OpenCV, and insert the metadata chunks of a 1 x 1 PNG that Pillow writes."""
    text = PngImagePlugin.PngInfo()
    if metadata.xmp:
        text.add_itxt(PNG_XMP_KEY, metadata.xmp.decode(errors="replace"))
    options = {"icc_profile": metadata.profile, "exif": metadata.exif, **_get_dpi_option(metadata)}
    single_pixel_png = _encode_with_pillow(
        np.zeros((1, 1), np.uint8), "PNG", pnginfo=text, **options
    )
    encoded, file = memoryview(_encode_with_opencv(pixels, ".png")), io.BytesIO()
    file.write(encoded[:_PNG_HEADER_END])
    for type_name, content in metadata.png_colour + metadata.png_text:
        PngImagePlugin.putchunk(file, type_name, content)
    file.write(single_pixel_png[_PNG_HEADER_END : single_pixel_png.rindex(b"IDAT") - 4])
    file.write(encoded[_PNG_HEADER_END:])
    return file.getvalue()


def _encode_webp(pixels: np.ndarray, metadata: Metadata) -> bytes:
    exif = metadata.exif or (serialize_exif(_get_dpi_tags(metadata)) if metadata.dpi else b"")
    options = {"icc_profile": metadata.profile, "exif": exif, "xmp": metadata.xmp}
    # In lossless mode, `method` and `quality` only set the compression effort. Pillow's defaults
    # take 30 times as long to save 6%.
    return _encode_with_pillow(
        pixels, "WEBP", lossless=True, exact=True, method=0, quality=0, **options
    )


def _encode_bmp(pixels: np.ndarray, metadata: Metadata) -> bytes:
    encoded = bytearray(_encode_with_pillow(pixels, "BMP", **_get_dpi_option(metadata)))
    start, header = struct.unpack_from("<II", encoded, 10)
    # Readers ignore alpha unless a version 4 header declares it, which Pillow writes from 13.1 on.
    if pixels.shape[2:] == (4,) and header < _BMP_VERSION_4_HEADER:
        header_extension = struct.pack(
            "<4I4s48x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000, b"sRGB"[::-1]
        )
        encoded[start:start] = header_extension
        struct.pack_into(
            "<I4xII",
            encoded,
            2,
            len(encoded),
            start + len(header_extension),
            header + len(header_extension),
        )
        struct.pack_into("<I", encoded, 30, _BMP_BIT_FIELDS)
    return bytes(encoded)


def _encode_tiff(pixels: np.ndarray, metadata: Metadata) -> bytes:
    """Write one deflated strip. Pillow's own writer has neither 16-bit colour nor, when it
    compresses, EXIF.
    """
    height, width, channels = np.atleast_3d(pixels).shape
    deflate, strip = zlib.compressobj(1), bytearray()
    for top in range(0, height, _TIFF_BAND_ROWS):
        band = pixels[top : top + _TIFF_BAND_ROWS]
        differences = np.diff(band, axis=1, prepend=pixels.dtype.type(0))
        strip += deflate.compress(differences.astype(pixels.dtype.newbyteorder("<")).tobytes())
    strip += deflate.flush()
    exif = Image.Exif()
    exif.load(metadata.exif)
    tags = {
        **get_descriptive_tags(exif),
        **_get_dpi_tags(metadata),
        Tag.ImageWidth: width,
        Tag.ImageLength: height,
        Tag.BitsPerSample: (8 * pixels.itemsize,) * channels,
        Tag.Compression: _DEFLATE,
        Tag.PhotometricInterpretation: 1 if channels == 1 else 2,
        Tag.SamplesPerPixel: channels,
        Tag.RowsPerStrip: height,
        Tag.StripByteCounts: len(strip),
        Tag.Predictor: _HORIZONTAL_PREDICTOR,
        Tag.ExtraSamples: _STRAIGHT_ALPHA if channels == 4 else None,
        Tag.InterColorProfile: metadata.profile,
        Tag.XMLPacket: metadata.xmp,
    }
    directory, file = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II"), io.BytesIO()
    directory.update({int(tag): value for tag, value in tags.items() if value})
    directory[int(Tag.StripOffsets)] = 0  # Pillow counts it from the end of the directory
    directory.save(file)
    file.write(strip)
    return file.getvalue()


class _ImageFormat(NamedTuple):
    features: tuple[str, ...]
    encode: Callable[[np.ndarray, Metadata], bytes]
    max_side_length: int = 1_000_000


_JPEG = _ImageFormat((_GREY, _PROFILE), _encode_jpeg, 65_500)
_TIFF = _ImageFormat((_GREY, _DEPTH, _ALPHA, _PROFILE), _encode_tiff)
_FORMATS = {
    ".bmp": _ImageFormat((_GREY, _ALPHA), _encode_bmp),
    ".jpeg": _JPEG,
    ".jpg": _JPEG,
    ".png": _ImageFormat(_TIFF.features, _encode_png),
    ".ppm": _ImageFormat((_DEPTH,), lambda pixels, _: _encode_with_opencv(pixels, ".ppm")),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": _ImageFormat((_ALPHA, _PROFILE), _encode_webp, 16_383),
}


def validate_output_format(image: ImageFile, path: Path) -> None:
    """Raise if the format of `path` would lose bit depth, transparency or the colour profile."""
    alpha, image_format = image.alpha, _FORMATS[path.suffix.lower()]
    height, width = image.pixels.shape[:2]
    if max(height, width) > image_format.max_side_length:
        raise DerainError(f"{path} cannot store {width}x{height} pixels. Write a .tif or .png.")
    has_feature = {
        _DEPTH: image.pixels.dtype == np.uint16,
        _ALPHA: alpha is not None and alpha.min() < np.iinfo(alpha.dtype).max,
        _PROFILE: bool(image.metadata.profile),
    }
    if unsupported := [
        feature
        for feature in has_feature
        if has_feature[feature] and feature not in image_format.features
    ]:
        raise DerainError(
            f"{path} cannot store the image's {' or '.join(unsupported)}. "
            "Write a .png, by naming one in --out or with --format png."
        )


def write_image(image: ImageFile, path: Path, before_rename: RenameHook = None) -> None:
    """Write an image in the format that the suffix of `path` names."""
    validate_output_format(image, path)
    image_format, pixels = _FORMATS[path.suffix.lower()], image.pixels
    alpha = image.alpha if _ALPHA in image_format.features else None
    if pixels.ndim == 2 and (alpha is not None or _GREY not in image_format.features):
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if alpha is not None:
        pixels = np.dstack([pixels, alpha])
    try:
        encoded = image_format.encode(
            pixels, _drop_incompatible_profile(image.metadata, pixels, path)
        )
    except MALFORMED_IMAGE_ERRORS as error:
        raise DerainError(
            f"{path} cannot store the image's metadata ({error}). "
            "Write a .png, or add --strip-metadata."
        ) from None
    write_atomically(path, encoded, before_rename)


def _drop_incompatible_profile(metadata: Metadata, pixels: np.ndarray, path: Path) -> Metadata:
    """Drop an ICC profile whose colour space, such as CMYK, does not match `pixels`."""
    colour_space = metadata.profile[16:20]
    if not metadata.profile or colour_space == (b"GRAY" if pixels.ndim == 2 else b"RGB "):
        return metadata
    name = colour_space.decode("ascii", "replace").strip()
    log.warning("%s loses its input's %s profile, so its colours may differ.", path, name)
    return replace(metadata, profile=b"")
