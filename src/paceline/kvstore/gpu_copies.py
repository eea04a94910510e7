"""Copies pushed tensors from a GPU to the host, beside the training."""

from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from paceline.comm import streams
from paceline.comm.executor import SerialExecutor


class GpuCopier:
    """Each GPU gets a stream, and a thread that waits for it."""

    def __init__(self) -> None:
        self._executors: dict[torch.device, SerialExecutor] = {}

    def __del__(self) -> None:
        for executor in self._executors.values():
            executor.close()

    def copy_to_host(self, tensor: Tensor) -> tuple[Tensor, Future[None]]:
        """The copy, and a future that is done once it is filled. Until then, the tensor must not change."""
        if tensor.device not in self._executors:
            self._executors[tensor.device] = SerialExecutor("copy", tensor.device, threaded=True)
        copy = streams.pinned_like(tensor)
        # The task returns only when the GPU has finished.
        fill = torch.inference_mode()(copy.copy_)
        return copy, self._executors[tensor.device].submit(partial(fill, tensor)).future
