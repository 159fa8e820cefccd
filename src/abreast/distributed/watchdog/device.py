"""Finding out whether a GPU is stuck. The host then waits wherever it next reads from it, which no stack shows."""

import contextlib
import threading
import time

import torch


class DeviceProbe:
    """Puts an event behind the work that the GPU has been given, and times how long that takes to be reached."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sent_at: float | None = None

    @property
    def seconds_waiting(self) -> float:
        sent_at = self._sent_at
        return 0.0 if sent_at is None else time.monotonic() - sent_at

    def send(self) -> None:
        if self._device.type == "cuda" and self._sent_at is None:
            self._sent_at = time.monotonic()
            # On a thread of its own, since even recording an event blocks once the GPU's queue is full.
            threading.Thread(target=self._wait, name="abreast-device-probe", daemon=True).start()

    def _wait(self) -> None:
        # The main thread gets a device's error too, and reports it.
        with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
            event = torch.cuda.Event(blocking=True)
            event.record(torch.cuda.default_stream(self._device))
            event.synchronize()
        self._sent_at = None
