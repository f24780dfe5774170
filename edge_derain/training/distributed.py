"""The device of this process, and its rank among the processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed, nn

from edge_derain.runtime.errors import DerainError


@dataclass(frozen=True)
class Process:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 writes files and prints."""
        return self.rank == 0

    @property
    def autocast_dtype(self) -> torch.dtype:
        """The dtype for mixed precision. Emulated bfloat16 is slower than float32."""
        if self.device.type == "cuda":
            has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if has_native_bf16 else torch.float16
        has_native_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
        return torch.bfloat16 if has_native_bf16 else torch.float32

    def wrap_distributed(self, network: nn.Module) -> nn.Module:
        if self.count == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)

    def broadcast(self, value: float) -> float:
        """Return the `value` of rank 0, so that all processes use the same elapsed time."""
        if self.count == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.broadcast(tensor, src=0)
        return tensor.item()


@contextmanager
def distributed_context(device_type: str | None = None) -> Iterator[Process]:
    """Join the process group, if any. `device_type` is "cpu", "cuda", or None to prefer CUDA."""
    if device_type == "cuda" and not torch.cuda.is_available():
        raise DerainError(
            '`device` is "cuda", but PyTorch finds no CUDA device. Install its CUDA build, or '
            'set `device` to "cpu".'
        )
    device = torch.device("cpu")
    if device_type != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Process(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Process(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
