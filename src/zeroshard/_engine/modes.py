"""Running the engine's own tensor code inside whatever mode the user's code is in, and on any device."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


def plain() -> AbstractContextManager[None]:
    """No autograd, and no inference mode: a buffer that was made in it could never be used for training."""
    return _out_of_inference() if torch.is_inference_mode_enabled() else torch.no_grad()


@contextmanager
def _out_of_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class Downloads:
    """Copies from the device to the host that leave the compute stream alone. On a CPU there is nothing to do."""

    def __init__(self, device: torch.device, offloaded: bool) -> None:
        self._device = device
        self._offloaded = offloaded
        self._lock = threading.Lock()  # a stream is a context for one thread at a time
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._written: torch.Event | None = None

    def mark(self) -> None:
        """All state has been written, as far as the current stream has got."""
        self.finish()
        if self._stream is not None:
            self._written = torch.accelerator.current_stream(self._device).record_event()

    def to_host(self, tensor: Tensor) -> Tensor:
        """The values as of the last `mark`. For the service thread: compute may be stuck behind a collective."""
        if self._stream is None or self._written is None or tensor.is_cpu:
            return tensor.cpu()
        # A thread starts on device 0. Leaving the stream would go back there, and make a context on another's GPU.
        torch.accelerator.set_device_index(self._device.index)
        with self._lock, self._stream:
            self._stream.wait_event(self._written)
            return tensor.cpu()

    def start(self, tensor: Tensor, device: torch.device) -> tuple[Tensor, torch.Event | None]:
        """Begin to bring `tensor` to `device`. The host may read the copy once the event, if any, has passed."""
        copy = tensor.to(device, non_blocking=True)
        if copy is tensor or not copy.is_cpu:
            return copy, None
        return copy, torch.accelerator.current_stream(self._device).record_event()

    def finish(self) -> None:
        """Wait for the copies that the compute stream makes to and from offloaded state, before the host uses it."""
        if self._stream is not None and self._offloaded:
            torch.accelerator.current_stream(self._device).synchronize()
