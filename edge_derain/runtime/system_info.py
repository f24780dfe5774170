"""Hardware and process information from the operating system. Unavailable values are None."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")

_INT8_INSTRUCTIONS = ("amx_int8", "avx512_vnni", "avx_vnni", "i8mm", "asimddp")
# Other thermal zones are unreliable: a Jetson Xavier's PMIC zone reports a constant.
_PROCESSOR_ZONE = re.compile("cpu|gpu|soc|pkg", re.IGNORECASE)


@dataclass(frozen=True)
class SystemInfo:
    processor: str
    architecture: str
    cores: int
    int8_instructions: list[str]
    board: str | None
    power_mode: str | None
    """A Jetson's `nvpmodel` mode."""
    governor: str | None

    @classmethod
    def detect(cls) -> SystemInfo:
        features = get_processor_features()
        return cls(
            get_processor_name(),
            platform.machine(),
            count_usable_cores(),
            [name for name in _INT8_INSTRUCTIONS if name in features],
            _read_system_file("proc/device-tree/model") or None,
            _query_power_mode(),
            _read_system_file("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor") or None,
        )

    def __str__(self) -> str:
        attributes = [
            self.board,
            self.processor,
            f"{self.cores} usable core{'s' if self.cores > 1 else ''}",
            " ".join(self.int8_instructions),
            self.power_mode and f"power mode {self.power_mode}",
            self.governor and f"{self.governor} governor",
        ]
        return ", ".join(filter(None, attributes))


def get_processor_name() -> str:
    return _parse_field(_read_system_file("proc/cpuinfo"), "model name") or platform.machine()


def get_processor_features() -> list[str]:
    return (_parse_field(_read_system_file("proc/cpuinfo"), "flags|Features") or "").split()


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_jetson() -> bool:
    # Containers hide the device tree, and images other than JetPack's have no release file.
    return bool(_read_system_file("etc/nv_tegra_release")) or "tegra" in _read_system_file(
        "proc/device-tree/compatible"
    )


def read_temperature() -> float | None:
    """Return the highest processor temperature, in degrees Celsius."""
    zones = (ROOT / "sys/class/thermal").glob("thermal_zone*")
    readings = [
        _read_system_file(zone / "temp")
        for zone in zones
        if _PROCESSOR_ZONE.search(_read_system_file(zone / "type"))
    ]
    return max((int(reading) / 1000 for reading in readings if reading.isdigit()), default=None)


def read_peak_memory() -> int | None:
    """Return this process's peak memory, in bytes. `getrusage` would count its parent's too."""
    peak = _parse_field(_read_system_file("proc/self/status"), "VmHWM")
    return int(peak.split()[0]) * 1024 if peak else None


def _query_power_mode() -> str | None:
    program = shutil.which("nvpmodel") or shutil.which("nvpmodel", path=ROOT / "usr/sbin")
    if program is None:
        return None
    completed = subprocess.run([program, "-q"], capture_output=True, text=True)
    return _parse_field(completed.stdout, "NV Power Mode")


def _parse_field(text: str, name: str) -> str | None:
    match = re.search(rf"^(?:{name})[ \t]*:[ \t]*(.+)", text, re.MULTILINE)
    return match.group(1) if match else None


def _read_system_file(path: str | Path) -> str:
    try:
        # A powered-down sensor fails with EAGAIN, for which `read` returns None.
        content = (ROOT / path).read_bytes() or b""
    except OSError:
        return ""
    return content.decode(errors="replace").strip("\0\n ")
