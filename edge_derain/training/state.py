"""The state needed to resume a run: weights, optimizer state and progress."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import nn
from torch.optim import Optimizer

from edge_derain.checkpoints.checkpoint import extract_prefixed_entries
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import require_writable, write_atomically
from edge_derain.training.distributed import Process

FORMAT_VERSION = 2


@dataclass
class TrainingProgress:
    step: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class StateFile:
    path: Path
    settings: dict[str, Any]
    """The run's identity. A state saved with other settings is rejected."""

    def save(
        self, network: nn.Module, optimizers: Sequence[Optimizer], progress: TrainingProgress
    ) -> None:
        tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(optimizers):
            for parameter, state in optimizer.state_dict()["state"].items():
                tensors |= {
                    f"optimizer{optimizer_index}/{parameter}/{k}": v for k, v in state.items()
                }
        header = {"settings": self._get_identity(), "position": asdict(progress)}
        content = safetensors.torch.save(
            {name: value.cpu().contiguous() for name, value in tensors.items()},
            {"run": json.dumps(header)},
        )
        write_atomically(self.path, content)

    def restore(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> TrainingProgress:
        if not self.path.exists():
            return TrainingProgress()
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                header = json.loads((file.metadata() or {})["run"])
            tensors = safetensors.torch.load(self.path.read_bytes())
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DerainError(f"{self.path} is corrupt. Choose another `out`.") from error
        for name, value in self._get_identity().items():
            if (stored := header["settings"].get(name)) != value:
                values = "" if isinstance(value, dict | list) else f" ({stored}, not {value})"
                raise DerainError(
                    f"{self.path} belongs to an unfinished run that differs in its {name}{values}. "
                    "Repeat that run's options to resume it, or choose another `out`."
                )

        network.load_state_dict(extract_prefixed_entries("network/", tensors))
        for optimizer_index, optimizer in enumerate(optimizers):
            state: dict[int, dict[str, Any]] = {}
            for name, value in extract_prefixed_entries(
                f"optimizer{optimizer_index}/", tensors
            ).items():
                index, key = name.split("/")
                parameter = optimizer.param_groups[0]["params"][int(index)]
                # Fused Adam ignores strides, so its moments need their parameter's memory format.
                restored = torch.empty_like(parameter).copy_(value) if value.ndim == 4 else value
                state.setdefault(int(index), {})[key] = restored
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return TrainingProgress(**header["position"])

    def _get_identity(self) -> dict[str, Any]:
        return json.loads(json.dumps({"format_version": FORMAT_VERSION, **self.settings}))


@contextmanager
def lock_output(output_path: Path, process: Process) -> Iterator[None]:
    """Lock `output_path`, so that a concurrent run fails instead of overwriting it."""
    if not process.is_main:
        yield
        return
    require_writable(output_path.parent)
    lock = FileLock(output_path.parent / f".{output_path.name}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise DerainError(f"Another run is writing {output_path}. Choose another `out`.") from error
    try:
        yield
    finally:
        # Delete the file while it is still locked: FileLock never adopts a deleted file.
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
