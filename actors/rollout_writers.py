"""The names that `experiments/loops/single_process.py` still imports."""

from typing import Any

import numpy as np

from .device_writer import DeviceWriter
from .writer import StepWriter

__all__ = ["DeviceWriter", "HostWriter"]


class HostWriter:
    def __init__(self, writer: StepWriter, width: int) -> None:
        self._writer, self._width = writer, width

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def end_episodes(self) -> None:
        self._writer.end_episodes(np.ones(self._width, bool))
