"""Running a Python program in a new process and measuring its time and memory. Linux only."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import edge_derain

WORKSTATION_MAIN = Path(edge_derain.__file__).with_name("__main__.py")
# Reports VmHWM, because ru_maxrss would include the memory of the parent process.
_PEAK_MEMORY_WRAPPER = """
import atexit, pathlib, runpy, sys
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class ProcessResult(NamedTuple):
    stdout: str
    stderr: str
    peak_mb: float
    seconds: float
    cpu_seconds: float


def run_program(program: Path, *arguments: object, python: str = sys.executable) -> ProcessResult:
    command = [python, "-c", _PEAK_MEMORY_WRAPPER, *map(str, (program, *arguments))]
    start, cpu_start = time.perf_counter(), _get_children_cpu_seconds()
    completed = subprocess.run(command, capture_output=True, text=True)
    seconds, cpu_seconds = time.perf_counter() - start, _get_children_cpu_seconds() - cpu_start
    if completed.returncode not in (0, 1) or "Traceback" in completed.stderr:  # 1 is a failed check
        raise SystemExit(completed.stderr.partition("Name:")[0])
    peak_mb = parse_number(" kB", completed.stderr, "VmHWM:") * 1024e-6
    return ProcessResult(completed.stdout, completed.stderr, peak_mb, seconds, cpu_seconds)


def parse_number(unit: str, text: str, label: str = "") -> float:
    """Return the first number in `text` that follows `label` and precedes `unit`."""
    return float(re.findall(rf"{label}\s*([\d.]+){unit}", text)[0])


def _get_children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
