"""CUDA's streams and events. All use of them goes through `cuda_for`, so that tests can run it on stand-ins."""

import time
from typing import Any

import torch
from torch import Tensor


def cuda_for(device: torch.device | None) -> Any:
    """`torch.cuda` for a GPU. None for a CPU, whose work is done when a call returns."""
    return torch.cuda if device is not None and device.type == "cuda" else None


def is_on_gpu(tensor: Tensor) -> bool:
    return cuda_for(tensor.device) is not None


def memory_bytes(gpu: torch.device) -> int:
    return int(cuda_for(gpu).get_device_properties(gpu).total_memory)


def pinned_like(tensor: Tensor) -> Tensor:
    """Host memory for copies to and from a GPU. Torch reuses it, but not before the copies that use it have ended."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)


def keep_for_current_stream(tensor: Tensor) -> Tensor:
    """Another stream may have allocated it, and would otherwise reuse its memory as soon as it is freed."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def wait_for_current_stream(device: torch.device) -> None:
    if (cuda := cuda_for(device)) is not None:
        cuda.current_stream(device).synchronize()


def is_capturing_graph(device: torch.device) -> bool:
    return (cuda := cuda_for(device)) is not None and bool(cuda.is_current_stream_capturing())


class DeviceEvent:
    """A point in the work of the CPU, or of a GPU's stream, by default its current one.

    Only `timed` events can be compared. Those cost a GPU more, and can keep its streams from running side by side.
    """

    __slots__ = ("_device", "_event", "_seconds", "stream")

    def __init__(self, device: torch.device | None, *, timed: bool = True, stream: Any = None) -> None:
        self._device, self._seconds = device, time.perf_counter()
        self.stream: Any = None
        self._event: Any = None
        if (cuda := cuda_for(device)) is not None:
            self.stream = cuda.current_stream(device) if stream is None else stream
            self._event = self.stream.record_event(cuda.Event(enable_timing=timed))

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Both events must have passed."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        return float(earlier._event.elapsed_time(self._event)) / 1000

    def seconds_until_now(self) -> float:
        """Waits for a GPU to get through its current stream."""
        now = DeviceEvent(self._device)
        if now._event is not None:
            now._event.synchronize()
        return now.seconds_since(self)

    def precede(self, stream: Any) -> None:
        """Make what is queued on `stream` from now on come after this event."""
        if stream is not None and self._event is not None:
            stream.wait_event(self._event)
