"""Extract the plain text of a subtitle packet. Only the styling of its format is removed."""

from __future__ import annotations

import html
import re

TEXT_CODECS = ("ass", "mov_text", "subrip", "text", "webvtt")
_OVERRIDE_BLOCK = r"\{\\[^}]*\}"
_SUBRIP_STYLES = re.compile(
    rf"</?(?:[bius]|font)>|<font\s+(?:color|face|size)\s*=[^<>]*>|{_OVERRIDE_BLOCK}", re.IGNORECASE
)
_WEBVTT_STYLES = re.compile(
    r"</?(?:[bciuv]|lang|ruby|rt)(?:\.[\w.-]+)?>|<(?:v|lang)[. ][^<>]*>|<\d[\d:]+\.\d{3}>"
)


def extract_text(payload: bytes, codec: str) -> str:
    """Return the text of a packet in one of `TEXT_CODECS`."""
    if codec == "mov_text":
        return payload[2 : 2 + int.from_bytes(payload[:2], "big")].decode(errors="replace")
    text = payload.decode(errors="replace")
    if codec == "ass":  # the text is an event's ninth field
        text = re.sub(_OVERRIDE_BLOCK, "", text.split(",", 8)[-1])
        return re.sub(r"\\[Nn]", "\n", text).replace(r"\h", " ")
    if codec == "webvtt":
        return html.unescape(_WEBVTT_STYLES.sub("", text))
    if codec == "subrip":
        return re.sub(r"(?i)<br ?/?>", "\n", _SUBRIP_STYLES.sub("", text))
    return text
