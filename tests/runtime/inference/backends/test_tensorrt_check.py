"""`check` on TensorRT, which runs large frames in other engines than it runs the probe."""

from edge_derain.runtime.checks import model_check
from edge_derain.runtime.checks.api import check
from edge_derain.runtime.inference.backends.base import Backend
from edge_derain.runtime.inference.bundle import RESIDUAL


def test_check_detects_corner_fault_in_larger_engine(install_tensorrt, export_bundle, monkeypatch):
    install_tensorrt()
    run = Backend.run

    def run_with_fault(self, *arguments, **options):
        outputs = run(self, *arguments, **options)
        outputs[RESIDUAL][100:, 1800:] //= 2
        return outputs

    monkeypatch.setattr(Backend, "run", run_with_fault)
    # Short frames of the same widths select the same engines, and run much faster.
    short_sizes = [(width, 160) for width, _ in model_check.DEFAULT_FRAME_SIZES]
    monkeypatch.setattr(model_check, "DEFAULT_FRAME_SIZES", short_sizes)
    result = check(export_bundle("jetson"))
    sizes = {v.reason.split(":")[0]: v.status for v in result.verdicts if v.name == "size"}
    assert sizes == {"1280x160": "pass", "1920x160": "fail"}
    assert result.summary.startswith("FAIL: size of realtime.")
