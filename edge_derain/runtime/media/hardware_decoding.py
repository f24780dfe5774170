"""Hardware video decoding through PyAV. It never falls back to software."""

from __future__ import annotations

from typing import Any

import av

from edge_derain.runtime.errors import DerainError


def create_hardware_decoder(device: str) -> Any:
    """Return PyAV's `HWAccel` for `device` (TYPE or TYPE:DEVICE), or raise if it is missing."""
    try:
        from av.codec.hwaccel import HWAccel, HWDevice, hwdevices_available
    except ImportError:
        raise DerainError(
            f"PyAV {av.__version__} is too old for --hwaccel. Install PyAV 19, or remove --hwaccel."
        ) from None
    device_type, _, device_name = device.partition(":")
    if device_type not in hwdevices_available():
        raise DerainError(
            f"This build of PyAV has no hardware decoder {device_type}. It has: "
            f"{', '.join(hwdevices_available()) or 'none'}. Choose one of those, or build PyAV "
            "against the system's FFmpeg with `pip install --force-reinstall --no-binary av av`."
        )
    try:
        HWDevice(device_type, device_name or None)
    except av.FFmpegError as error:
        raise DerainError(
            f"Cannot open the hardware decoder {device}: {error.strerror}. Check that the device "
            "exists, its driver and its permissions, or remove --hwaccel."
        ) from None
    return HWAccel(device_type, device_name or None, allow_software_fallback=False)
