"""Progress reporting: a progress bar with the remaining time, and TensorBoard scalars."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from edge_derain.training.curves import TensorBoardWriter
from edge_derain.training.validation import Validation

LOG_INTERVAL_STEPS = 25
# Validation during a run is only logged, so it is kept short.
VALIDATION_CLIP_COUNT, VALIDATION_TIMEOUT_SECONDS = 4, 5
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left{postfix}"


class Monitor:
    def __init__(
        self, network: nn.Module, validation: Validation, log_directory: Path | None, visible: bool
    ) -> None:
        self._network, self._validation = network, validation
        self._log_directory = log_directory if visible else None
        self._visible = visible
        self._writer: TensorBoardWriter | None = None
        self._losses: list[dict[str, Tensor]] = []
        self._status: dict[str, str] = {}

    @contextmanager
    def show_progress(self, first_step: int, progress_fraction: float) -> Iterator[None]:
        if self._log_directory:
            self._writer = TensorBoardWriter(self._log_directory, first_step + 1)
        with tqdm(
            desc=f"Resumed at step {first_step}" if first_step else "Training",
            total=1.0,
            initial=min(progress_fraction, 1.0),
            bar_format=_BAR_FORMAT,
            mininterval=1,
            smoothing=0.05,
            disable=not self._visible,
        ) as self._bar:
            yield

    def record(self, step: int, progress_fraction: float, losses: dict[str, Tensor]) -> None:
        self._losses.append(losses)
        if step % LOG_INTERVAL_STEPS == 0 or progress_fraction >= 1:
            means = {
                name: torch.stack([point[name] for point in self._losses]).mean().item()
                for name in losses
            }
            self._losses.clear()
            for name, value in means.items():
                self._log_scalar(f"loss/{name}", value, step)
            self._status |= {"step": str(step), "loss": f"{sum(means.values()):.4f}"}
            self._bar.set_postfix(self._status, refresh=False)
        self._bar.update(min(progress_fraction, 1.0) - self._bar.n)

    def validate(self, step: int) -> None:
        score = self._validation.score(
            self._network, VALIDATION_CLIP_COUNT, VALIDATION_TIMEOUT_SECONDS
        ).psnr_y
        if score is not None:
            self._log_scalar("validation/psnr_y", score, step)
            self._status["validation"] = f"{score:.2f} dB"

    def _log_scalar(self, name: str, value: float, step: int) -> None:
        if self._writer:
            self._writer.add_scalar(name, value, step)
