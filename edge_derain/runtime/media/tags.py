"""Select the tags that an output container inherits from its input."""

from __future__ import annotations

import re

# These tags describe the input's encoding and do not apply to the output.
_STALE_TAGS = re.compile(
    r"major_brand|minor_version|compatible_brands|vendor_id|encoder|rotate|variant_bitrate"
    r"|(duration|bps|number_of_\w+|_statistics_\w+)(-\w+)?",
    re.IGNORECASE,
)
# MP4 has dedicated atoms for these tags. Any other tag needs QuickTime's keys table.
_MP4_NATIVE_TAGS = {
    "artist",
    "album",
    "comment",
    "copyright",
    "creation_time",
    "date",
    "genre",
    "title",
}


def filter_tags(tags: dict[str, str], strip_metadata: bool = False) -> dict[str, str]:
    if strip_metadata:
        return {key: text for key, text in tags.items() if key == "language"}
    return {key: text for key, text in tags.items() if not _STALE_TAGS.fullmatch(key)}


def add_tag_options(options: dict[str, str], muxer: str, tags: dict[str, str]) -> dict[str, str]:
    """Return the muxer's `options`, extended so that it writes all `tags`."""
    if muxer not in ("mp4", "mov") or _MP4_NATIVE_TAGS.issuperset(map(str.lower, tags)):
        return options
    return {**options, "movflags": options.get("movflags", "") + "+use_metadata_tags"}
