"""The speed benchmark's tables and plot."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from lib.bundles import RUNTIMES
from lib.doc_tables import BENCHMARKS_PAGE, format_markdown_table, replace_table
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from edge_derain.runtime.system_info import SystemInfo
from speed.candidates import Candidate


class Setting(NamedTuple):
    width: int
    height: int
    threads: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, {self.threads} thread{'s' * (self.threads > 1)}"


@dataclass(frozen=True)
class BenchmarkReport:
    candidates: Sequence[Candidate]
    scores: dict[str, dict[str, float]]
    """By candidate, for the image models."""
    timings: dict[Setting, dict[str, Any]]
    """The first setting is the headline."""

    def write(self) -> None:
        """Replace the benchmark's tables and its plot in docs/benchmarks.md."""
        for name, table in self.format_tables().items():
            replace_table(name, table)
        self._draw_plot().savefig(BENCHMARKS_PAGE.parent / "images/speed.png", dpi=110)

    def format_tables(self) -> dict[str, str]:
        return {
            "machine": _describe_machine(),
            "headline": self._format_headline_table(),
            "sizes": self._format_size_table(),
        }

    def _format_headline_table(self) -> str:
        setting, timing = next(iter(self.timings.items()))
        rate = timing["macs_per_second"]

        def format_row(candidate: Candidate) -> list[str]:
            time, score = timing["times"][str(candidate)], self.scores.get(str(candidate))
            utilization = (
                candidate.macs_per_pixel * setting.width * setting.height / time["seconds"] / rate
            )
            is_int8 = candidate.runtime in RUNTIMES
            return [
                _format_label(candidate),
                _format_milliseconds(time["seconds"]),
                ""
                if candidate.is_baseline
                else f"**{self._compute_speedup(candidate, setting):.2f}x**",
                f"{1000 * time['outside_runtime']:.1f}" if is_int8 else "",
                f"{utilization:.0%}",
                f"{score['psnr']:.2f}" if score else "",
                f"{score['miscalibration']:.3f}" if score else "",
            ]

        titles = [
            "ms",
            "Speed-up",
            "Outside the runtime, ms",
            f"Utilization of {rate / 1e9:.0f} GMAC/s",
        ]
        titles = [str(setting), *titles, "PSNR, dB", "Miscalibration area"]
        return format_markdown_table(titles, map(format_row, self.candidates))

    def _format_size_table(self) -> str:
        settings = [*self.timings][1:]

        def format_cell(candidate: Candidate, setting: Setting) -> str:
            speedup = (
                ""
                if candidate.is_baseline
                else f" ({self._compute_speedup(candidate, setting):.2f}x)"
            )
            return _format_milliseconds(self._get_seconds(candidate, setting)) + speedup

        rows = (
            [_format_label(e), *(format_cell(e, setting) for setting in settings)]
            for e in self.candidates
            if e.runtime in RUNTIMES
        )
        return format_markdown_table(["ms (speed-up)", *map(str, settings)], rows)

    def _draw_plot(self) -> Figure:
        setting, figure = next(iter(self.timings)), Figure((8, 4.5), layout="constrained")
        axes = figure.add_subplot(
            xscale="log",
            xlabel=f"Milliseconds a frame at {setting}",
            ylabel="PSNR on Rain100L test, dB",
        )
        scored = [candidate for candidate in self.candidates if str(candidate) in self.scores]
        runtimes = [*dict.fromkeys(candidate.runtime for candidate in scored)]
        for colour, runtime in enumerate(runtimes):
            for candidate in (e for e in scored if e.runtime == runtime):
                marker = "s" if candidate.is_baseline else "o"
                label = f"{runtime}: {candidate.name}" if candidate.is_baseline else None
                axes.plot(
                    *self._get_point(candidate, setting), marker, color=f"C{colour}", label=label
                )
        for candidate in scored:
            if not candidate.is_baseline and candidate.runtime == runtimes[0]:
                label_style = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
                axes.annotate(candidate.name, self._get_point(candidate, setting), **label_style)  # type: ignore[arg-type]
        axes.legend(title="Circles: ours. Squares: baseline UMFFNet-T", loc="lower left")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.margins(0.08, 0.12)
        axes.grid(alpha=0.3)
        return figure

    def _get_point(self, candidate: Candidate, setting: Setting) -> tuple[float, float]:
        return 1000 * self._get_seconds(candidate, setting), self.scores[str(candidate)]["psnr"]

    def _get_seconds(self, candidate: Candidate, setting: Setting) -> float:
        return self.timings[setting]["times"][str(candidate)]["seconds"]

    def _compute_speedup(self, candidate: Candidate, setting: Setting) -> float:
        (baseline,) = (
            e for e in self.candidates if e.is_baseline and e.runtime == candidate.runtime
        )
        return self._get_seconds(baseline, setting) / self._get_seconds(candidate, setting)


def _describe_machine() -> str:
    packages = {
        "OpenVINO": "openvino",
        "ONNX Runtime": "onnxruntime",
        "LiteRT": "ai-edge-litert",
        "PyTorch": "torch",
        "PyAV": "av",
    }
    versions = ", ".join(f"{name} {version(package)}" for name, package in packages.items())
    return f"Machine: {SystemInfo.detect()}. Python {platform.python_version()}, {versions}."


def _format_label(candidate: Candidate) -> str:
    name = f"Baseline {candidate.name}" if candidate.is_baseline else f"`{candidate.name}`"
    name += f" through {candidate.tool}" if candidate.tool else ""
    return ", ".join(
        filter(None, (name, candidate.camera and f"{candidate.camera} camera", candidate.runtime))
    )


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.{1 if seconds < 0.1 else 0}f}"
