"""The options that lower a video's CPU time and bandwidth."""

from __future__ import annotations

import argparse
import re

from edge_derain.runtime.commands.program import parse_frame_size

COST_OPTION_NAMES = "bitrate", "scale", "hwaccel"
_UNIT_FACTORS = {"": 1, "k": 10**3, "m": 10**6}
_MIN_BIT_RATE, _MAX_BIT_RATE = 10**4, 10**9


def add_cost_options(group: argparse._ActionsContainer) -> None:
    """Add `--bitrate`, `--scale` and `--hwaccel`."""
    group.add_argument(
        "--bitrate",
        type=_parse_bit_rate,
        metavar="RATE",
        help="the maximum video bit rate, such as 800k or 2.5M",
    )
    group.add_argument(
        "--scale", type=parse_frame_size, metavar="WxH", help="scale frames before the model"
    )
    group.add_argument(
        "--hwaccel",
        metavar="TYPE[:DEVICE]",
        help="decode in hardware, such as cuda or vaapi:/dev/dri/renderD128",
    )


def _parse_bit_rate(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([km]?)", text.lower()):
        bit_rate = float(match[1]) * _UNIT_FACTORS[match[2]]
        if _MIN_BIT_RATE <= bit_rate <= _MAX_BIT_RATE:
            return round(bit_rate)
    raise argparse.ArgumentTypeError(
        f"must be bits per second from 10k to 1000M, like 800k or 2.5M, not {text}"
    )
