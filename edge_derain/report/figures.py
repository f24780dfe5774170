"""The report's plots and images, each as a data URI."""

import base64
import io
from typing import Literal, NamedTuple

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from edge_derain.evaluation.comparison import SIGMA_EDGES, EvaluationAccumulator, Example
from edge_derain.report.model_report import NetworkReport
from edge_derain.runtime.checks.metrics import NOMINAL_COVERAGES, RETAINED_FRACTIONS
from edge_derain.runtime.checks.preservation.metrics import WorstCase

COLOUR_SCALE_MAX = 30  # 8-bit intensity levels at the top of the colour scale
THUMBNAIL_SIDE = 480
CROP_SIDE = 256
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
FLOAT_COLOUR, BEFORE_COLOUR, AFTER_COLOUR, GUIDE_COLOUR = "#009e73", "#e69f00", "#0072b2", "#888"


class ImageRow(NamedTuple):
    caption: str
    panels: dict[str, str]
    """Data URIs, keyed by label."""


def draw_plots(
    artifact: NetworkReport, float_report: NetworkReport, accumulator: EvaluationAccumulator
) -> dict[str, str]:
    """Draw the artifact's plots, and return them by caption."""
    return {
        "Reliability. Below zero, intervals are too narrow.": _plot_reliability(
            artifact, float_report
        ),
        "Sparsification. The nearer the oracle, the better sigma finds the errors.": (
            _plot_sparsification(artifact, float_report)
        ),
        "Each pixel's sigma, in grey levels. Darker is more pixels.": _plot_sigma_against_float(
            accumulator
        ),
    }


def render_example_row(example: Example) -> ImageRow:
    """Render one pair, its result, the actual error and the predicted sigma."""
    pair, result = example.pair, example.result
    error = np.sqrt(np.mean((result.image.astype(np.float32) - pair.clean) ** 2, axis=2))
    panels = {
        "input": _encode_thumbnail(pair.rainy[..., ::-1]),
        "result": _encode_thumbnail(result.image[..., ::-1]),
        "clean": _encode_thumbnail(pair.clean[..., ::-1]),
        "error": _encode_thumbnail(_apply_colour_map(error)),
        "sigma": _encode_thumbnail(_apply_colour_map(result.sigma)),
    }
    return ImageRow(f"{pair.name}: {example.psnr_y:.2f} dB", panels)


def render_before_and_after(example: Example) -> dict[str, str]:
    """Render the centre of the input, the result and sigma. Downscaling would hide thin streaks."""
    top, left = (max(length - CROP_SIDE, 0) // 2 for length in example.pair.rainy.shape[:2])
    centre = np.s_[top : top + CROP_SIDE, left : left + CROP_SIDE]
    return {
        "before": _encode_thumbnail(example.pair.rainy[centre][..., ::-1]),
        "after": _encode_thumbnail(example.result.image[centre][..., ::-1]),
        "sigma": _encode_thumbnail(_apply_colour_map(example.result.sigma[centre])),
    }


def render_worst_case(case: WorstCase) -> ImageRow:
    """Render the crops losslessly, because the page magnifies them."""
    panels = {
        label: _make_data_uri("png", cv2.imencode(".png", rgb[..., ::-1])[1].tobytes())
        for label, rgb in (("before", case.input), ("after", case.result), ("expected", case.clean))
    }
    return ImageRow(case.description, panels)


def render_colour_scale() -> str:
    return _encode_thumbnail(
        _apply_colour_map(np.tile(np.linspace(0, COLOUR_SCALE_MAX, 256), (8, 1)))
    )


def _plot_reliability(artifact: NetworkReport, float_report: NetworkReport) -> str:
    axes = _create_axes("nominal coverage, %", "observed minus nominal, points")
    axes.axhline(0, color=GUIDE_COLOUR, linewidth=0.8)
    for label, calibration, colour, style in (
        ("float, unfitted", float_report.before, FLOAT_COLOUR, ":"),
        ("float, fitted", float_report.after, FLOAT_COLOUR, "-"),
        ("artifact, unfitted", artifact.before, BEFORE_COLOUR, "--"),
        ("artifact, as shipped", artifact.after, AFTER_COLOUR, "-"),
    ):
        gap = np.array(calibration.reliability) - NOMINAL_COVERAGES
        axes.plot(100 * NOMINAL_COVERAGES, 100 * gap, style, color=colour, label=label)
    return _encode_plot(axes)


def _plot_sparsification(artifact: NetworkReport, float_report: NetworkReport) -> str:
    axes = _create_axes("most uncertain values removed, %", "relative RMSE of the rest")
    for label, curve, colour, style in (
        ("constant width", artifact.constant.sparsification, GUIDE_COLOUR, "--"),
        ("float", float_report.after.sparsification, FLOAT_COLOUR, "-"),
        ("artifact", artifact.after.sparsification, AFTER_COLOUR, "-"),
        ("oracle", artifact.after.oracle, "black", ":"),
    ):
        axes.plot(100 * (1 - RETAINED_FRACTIONS), curve, style, color=colour, label=label)
    return _encode_plot(axes)


def _plot_sigma_against_float(accumulator: EvaluationAccumulator) -> str:
    axes = _create_axes("float", "artifact")
    pixels = np.ma.masked_equal(accumulator.against_float, 0)
    axes.pcolormesh(SIGMA_EDGES, SIGMA_EDGES, pixels, norm=LogNorm(), cmap="Blues", rasterized=True)
    axes.loglog(SIGMA_EDGES, SIGMA_EDGES, color=BEFORE_COLOUR, linewidth=0.8, label="equal")
    axes.minorticks_off()
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")
    return _encode_plot(axes, "upper left")  # searching a mesh for the best legend position is slow


def _create_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(4, 3.3))
    axes = figure.add_axes((0.18, 0.15, 0.78, 0.82), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _encode_plot(axes: Axes, legend_location: Literal["best", "upper left"] = "best") -> str:
    axes.legend(loc=legend_location, frameon=False, fontsize="small")
    content = io.BytesIO()
    axes.get_figure(root=True).savefig(content, format="png", dpi=160)  # type: ignore[union-attr]
    return _make_data_uri("png", content.getvalue())


def _apply_colour_map(levels: np.ndarray) -> np.ndarray:
    """Map intensity levels to the colour scale, as BGR."""
    return cv2.applyColorMap(
        cv2.convertScaleAbs(levels, alpha=255 / COLOUR_SCALE_MAX), cv2.COLORMAP_MAGMA
    )


def _encode_thumbnail(bgr: np.ndarray) -> str:
    if (factor := THUMBNAIL_SIDE / max(bgr.shape)) < 1:
        size = [max(round(length * factor), 1) for length in bgr.shape[1::-1]]
        bgr = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
    return _make_data_uri(
        "jpeg", cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()
    )


def _make_data_uri(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
