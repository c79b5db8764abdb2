"""A second stream, for copies that should not hold up the device's compute stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Lane:
    """On a CPU, work in it is simply done."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)

    @contextmanager
    def beside_compute(self) -> Iterator[None]:
        """Work inside follows what the current stream holds now, and runs beside what it gets later."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            yield

    def mark(self) -> torch.Event | None:
        return None if self._stream is None else self._stream.record_event()

    def rejoin(self, mark: torch.Event | None) -> None:
        """Make the current stream wait for the work before `mark`."""
        if mark is not None:
            torch.accelerator.current_stream(self._device).wait_event(mark)
