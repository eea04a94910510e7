"""On a CPU, computes the gradient of a large Linear layer in the memory that an earlier gradient has left.

The C allocator takes fresh pages from the system for each large tensor, which costs a third of VGG-16's step.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from paceline import _torch
from paceline.exchange.linear_layers import WeightGradient, find_plain_linears
from paceline.runtime import process


class _InSpareMemory(WeightGradient):
    """`spare` has at most one block of memory of each size, which no tensor uses."""

    def __init__(self, weight: Tensor, spare: dict[int, torch.UntypedStorage]) -> None:
        super().__init__(weight)
        self._spare = spare

    def accepts(self, inputs: Tensor) -> bool:
        """Autocast and torch's function modes change what a layer computes."""
        return inputs.is_cpu and not (torch.is_autocast_enabled("cpu") or has_torch_function((inputs,)))

    def compute(self, inputs: Tensor, output_gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled() or type(output_gradient) is not Tensor or _torch.is_batched(output_gradient):
            return output_gradient.T @ inputs
        size_bytes = output_gradient.shape[1] * inputs.shape[1] * inputs.itemsize
        memory = self._spare.pop(size_bytes, None) or torch.UntypedStorage(size_bytes, device="cpu")
        # A storage of its own over the same memory ends with the gradient's last alias.
        weakref.finalize(storage := memory[:], self._spare.__setitem__, size_bytes, memory)
        gradient = inputs.new_empty(0).set_(storage).view(-1, inputs.shape[1])
        return torch.mm(output_gradient.T, inputs, out=gradient)


def reuse_gradient_memory(modules: Iterable[nn.Module]) -> list[WeightGradient]:
    """It lasts for as long as the result is held."""
    spare, attached = dict[int, torch.UntypedStorage](), list[WeightGradient]()
    for layer in find_plain_linears(modules):
        if process.is_outside_heap(layer.weight) and layer.weight.requires_grad:
            attached.append(_InSpareMemory(layer.weight, spare))
            attached[-1].attach(layer)
    return attached
