"""A stand-in for a CUDA graph. Like one, it changes no tensor during a capture, and runs no Python in a replay."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from paceline.codecs.codec import Codec


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._kernels, self._capturing = [], ExitStack()

    def capture_begin(self, _pool, capture_error_mode):
        kernels_on = Codec._kernels_on

        def note(kernel):
            return lambda *tensors: self._kernels.append(partial(kernel, *tensors))

        def noting_kernels(codec, device):
            kernels = kernels_on(codec, device)
            return SimpleNamespace(merge=note(kernels.merge), decode=note(kernels.decode))

        self._capturing.enter_context(mock.patch.object(Codec, "_kernels_on", noting_kernels))
        self._capturing.enter_context(self)

    def capture_end(self):
        self._capturing.close()

    def replay(self):
        for kernel in self._kernels:
            kernel()

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} would read a value during a capture"
        assert torch.Tag.dynamic_output_shape not in func.tags, f"{func} would read a size during a capture"
        kernel = partial(func, *args, **kwargs or {})
        if func._schema.is_mutable:
            self._kernels.append(kernel)
            return (kwargs or {}).get("out", args[0])
        with _disable_current_modes():  # This only allocates, so the stream checker must not see it.
            outputs = kernel()
        if not func.is_view:
            self._kernels.append(partial(_run_into, tree_leaves(outputs), kernel))
        return outputs


def _run_into(outputs, kernel):
    for output, values in zip(outputs, tree_leaves(kernel()), strict=True):
        output.copy_(values)
