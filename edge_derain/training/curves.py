"""A synchronous TensorBoard writer. PyTorch's thread prints a traceback if the disk is full."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardWriter:
    def __init__(self, log_directory: Path, first_step: int) -> None:
        self._path = log_directory / f"events.out.tfevents.{time.time_ns()}"
        self._append_event(file_version="brain.Event:2")
        # Makes TensorBoard discard the events that a killed run logged after its last save.
        self._append_event(step=first_step, session_log={"status": "START"})

    def add_scalar(self, name: str, value: float, step: int) -> None:
        self._append_event(step=step, summary={"value": [{"tag": name, "simple_value": value}]})

    def _append_event(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
