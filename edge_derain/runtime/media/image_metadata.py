"""Image metadata: colour profile, EXIF, XMP, resolution and text."""

from __future__ import annotations

import io
import re
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from edge_derain.runtime.media.orientation import IDENTITY_ORIENTATION

MALFORMED_IMAGE_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    TypeError,
    EOFError,
    LookupError,
    struct.error,
)
"""The exceptions that Pillow raises for a corrupt file."""
EXIF_HEADER, JPEG_XMP_HEADER = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
PNG_XMP_KEY = "XML:com.adobe.xmp"

Tag = ExifTags.Base
# The IFD0 tags that describe the photograph. The others describe the file's layout.
_DESCRIPTIVE_TAGS = {
    *(Tag.DocumentName, Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Software, Tag.DateTime),
    *(Tag.Artist, Tag.HostComputer, Tag.Copyright, Tag.Rating, Tag.RatingPercent),
    *(Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit),
    *(Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject),
}
_XMP_ORIENTATION = re.compile(rb"(tiff:Orientation(?:=[\"']|>))[2-8]")
_PNG_COLOUR_CHUNKS = (b"cHRM", b"cICP", b"gAMA", b"sRGB")
_PNG_TEXT_CHUNKS = (b"iTXt", b"tEXt", b"zTXt")
_UNIT_CENTIMETRES = 3


@dataclass(frozen=True)
class Metadata:
    """The metadata of an image after its orientation has been applied."""

    profile: bytes = b""
    """The ICC profile."""
    png_colour: tuple[tuple[bytes, bytes], ...] = ()
    """PNG colour space chunks other than the ICC profile, as (type, content) pairs."""
    exif: bytes = b""
    """In TIFF layout, without `EXIF_HEADER`."""
    xmp: bytes = b""
    dpi: tuple[float, float] | None = None
    png_text: tuple[tuple[bytes, bytes], ...] = ()

    def strip_descriptive_tags(self) -> Metadata:
        """Return a copy with only the colour space information."""
        return Metadata(self.profile, self.png_colour)


def read_metadata(image: Any, encoded: bytes) -> tuple[Metadata, int]:
    """Return the metadata of a Pillow image and its EXIF orientation. `encoded` is its file."""
    metadata = Metadata(image.info.get("icc_profile") or b"", xmp=_read_xmp(image))
    if image.format == "PNG":
        chunks = _read_png_chunks(encoded)
        colour = tuple(chunk for chunk in chunks if chunk[0] in _PNG_COLOUR_CHUNKS)
        text = tuple(chunk for chunk in chunks if chunk[0] in _PNG_TEXT_CHUNKS)
        metadata = replace(metadata, png_colour=colour, png_text=text)
    orientation, dpi = IDENTITY_ORIENTATION, image.info.get("dpi")
    with suppress(*MALFORMED_IMAGE_ERRORS):  # as in viewers, invalid EXIF is not an error
        exif = image.getexif()
        orientation = int(exif.get(Tag.Orientation, IDENTITY_ORIENTATION))
        dpi = dpi or _read_exif_dpi(exif)
        if raw_exif := image.info.get("exif"):
            tiff = raw_exif[len(EXIF_HEADER) :] if raw_exif.startswith(EXIF_HEADER) else raw_exif
            metadata = replace(metadata, exif=_reset_exif_orientation(tiff, exif, orientation))
        elif tags := get_descriptive_tags(exif):
            metadata = replace(metadata, exif=serialize_exif(tags))
    if dpi and 1 < min(dpi) <= max(dpi) < 2**16:  # Pillow gives 1 for a TIFF that states none
        dpi_x, dpi_y = map(float, dpi)
        metadata = replace(
            metadata, dpi=(dpi_y, dpi_x) if 5 <= orientation <= 8 else (dpi_x, dpi_y)
        )
    return metadata, orientation


def get_descriptive_tags(exif: Image.Exif) -> dict[int, Any]:
    """Return the tags that describe the photograph, with the camera's and GPS directories."""
    tags = {tag: _to_raw_value(exif[tag]) for tag in exif if tag in _DESCRIPTIVE_TAGS}
    for directory in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
        nested = exif.get_ifd(directory) if directory in exif else {}
        if nested := {t: _to_raw_value(v) for t, v in nested.items() if t != ExifTags.IFD.Interop}:
            tags[directory] = nested
    return tags


def serialize_exif(tags: dict[int, Any]) -> bytes:
    """Serialize `tags` in the layout of `Metadata.exif`."""
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()[len(EXIF_HEADER) :]


def _to_raw_value(value: Any) -> Any:
    """Pillow reads text as Latin-1, and would write a question mark for each byte beyond ASCII."""
    return value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value


def _reset_exif_orientation(tiff: bytes, exif: Image.Exif, orientation: int) -> bytes:
    """Patch EXIF without moving entries, because maker notes contain absolute offsets.

    Sets the orientation to 1, swaps the dimensions if needed, and unlinks the rainy thumbnail.
    """
    byte_order, edited = "<" if tiff.startswith(b"II") else ">", bytearray(tiff)
    changes = [(Tag.Orientation, orientation, IDENTITY_ORIENTATION)]
    exif_ifd = exif.get_ifd(ExifTags.IFD.Exif)
    width, height = exif_ifd.get(Tag.ExifImageWidth), exif_ifd.get(Tag.ExifImageHeight)
    if 5 <= orientation <= 8 and width and height:
        changes += [(Tag.ExifImageWidth, width, height), (Tag.ExifImageHeight, height, width)]
    for tag, old, new in changes:
        for type_code, layout in ((3, "HHIH"), (4, "HHII")):  # a short or a long number
            with suppress(struct.error):
                before, after = (
                    struct.pack(byte_order + layout, tag, type_code, 1, v) for v in (old, new)
                )
                edited = edited.replace(before, after, 1)
    (ifd_offset,) = struct.unpack_from(f"{byte_order}I", tiff, 4)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", tiff, ifd_offset)
    struct.pack_into("I", edited, ifd_offset + 2 + 12 * entry_count, 0)
    return bytes(edited)


def _read_exif_dpi(exif: Image.Exif) -> tuple[float, ...] | None:
    if Tag.XResolution not in exif or Tag.YResolution not in exif:
        return None
    scale = 2.54 if exif.get(Tag.ResolutionUnit) == _UNIT_CENTIMETRES else 1
    return tuple(scale * float(exif[tag]) for tag in (Tag.XResolution, Tag.YResolution))


def _read_xmp(image: Any) -> bytes:
    xmp = image.info.get("xmp") or image.info.get(PNG_XMP_KEY) or b""
    if image.format == "TIFF":
        xmp = image.tag_v2.get(Tag.XMLPacket, b"")
        xmp = b"".join(xmp) if isinstance(xmp, tuple) else xmp
    for _, segment in getattr(image, "applist", ()):
        if segment.startswith(JPEG_XMP_HEADER):
            xmp = segment[len(JPEG_XMP_HEADER) :]
    return _XMP_ORIENTATION.sub(rb"\g<1>1", xmp.encode() if isinstance(xmp, str) else xmp)


def _read_png_chunks(encoded: bytes) -> list[tuple[bytes, bytes]]:
    """List the colour and text chunks, excluding XMP and EXIF, which have their own fields."""
    file = io.BytesIO(encoded)
    file.seek(8)
    stream, chunks = PngImagePlugin.ChunkStream(file), []
    with suppress(*MALFORMED_IMAGE_ERRORS):  # raised at the end of the file
        while True:
            type_code, start, length = stream.read()
            is_xmp_or_exif = encoded.startswith((PNG_XMP_KEY.encode(), b"Raw profile type"), start)
            if type_code in _PNG_COLOUR_CHUNKS + _PNG_TEXT_CHUNKS and not is_xmp_or_exif:
                chunks.append((type_code, encoded[start : start + length]))
            file.seek(start + length + 4)
    return chunks
