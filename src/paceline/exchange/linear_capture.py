"""Takes the two factors of a Linear weight's gradient out of backward, in place of their product."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from paceline import _torch
from paceline.exchange.base import Context
from paceline.exchange.linear_layers import WeightGradient, find_plain_linears


def multiply(factors: Tensor, into: Tensor, *, scale: float = 1.0, keep: bool = False) -> Tensor:
    """The weight gradient that `factors` stand for, written over `into` or added to it."""
    outputs = len(into)
    return into.addmm_(factors[:, :outputs].T, factors[:, outputs:], beta=int(keep), alpha=scale)


class _Captured(list[Tensor]):
    """One backward's factors. Unlike a plain list, it can be referred to weakly."""


class LinearCapture(WeightGradient):
    """Takes one weight's factors out of backward, in place of their product, however many layers use the weight."""

    def __init__(self, weight: Tensor, max_rows: int, hook: Callable[..., None]) -> None:
        super().__init__(weight)
        self.max_rows = max_rows
        self._accumulator = _torch.accumulator_of(weight)
        self._hook = self._accumulator.register_hook(hook)
        self.is_wanted = True
        # By autograd's task, since one backward may run within another.
        self._held: weakref.WeakValueDictionary[int, _Captured] = weakref.WeakValueDictionary()

    def accepts(self, inputs: Tensor) -> bool:
        return inputs.shape[:-1].numel() <= self.max_rows

    def compute(self, inputs: Tensor, output_gradient: Tensor) -> Tensor | None:
        return None if self._hold(inputs, output_gradient) else output_gradient.T @ inputs

    def close(self) -> None:
        """From now on the layers compute their weight's gradient as usual, in graphs that exist already too."""
        self._hook.remove()
        self.max_rows, self._accumulator = 0, None

    def take(self) -> Tensor | None:
        """The factors whose product the running backward has not added to the weight's gradient."""
        held = self._held.pop(_torch.current_task_id(), None)
        return None if not held else held[0] if len(held) == 1 else torch.cat(held)

    def accumulate(self, factors: Tensor) -> None:
        """Add their product to the weight's gradient."""
        if self.weight.grad is not None:
            multiply(factors, self.weight.grad, keep=True)
        else:
            self.weight.grad = multiply(factors, torch.empty_like(self.weight))

    def _hold(self, inputs: Tensor, output_gradient: Tensor) -> bool:
        """Whether it has kept the factors."""
        if self._accumulator is None:
            return False
        try:
            if not _torch.will_run_node(self._accumulator):
                return False  # A conversion has given the weight another accumulator.
        except RuntimeError:
            return False  # `autograd.grad` hands the gradient to the user.
        held, weight = self._held_in_this_task(), self.weight
        watched = torch.is_grad_enabled() or _torch.has_gradient_hooks(weight)
        if watched or not self.is_wanted or sum(map(len, held)) + len(inputs) > self.max_rows:
            return False
        # A copy, since the loop may refill its batch while the factors are on their way.
        held.append(torch.cat([output_gradient, inputs], dim=1).to(weight.dtype))
        return True

    def _held_in_this_task(self) -> list[Tensor]:
        task_id = _torch.current_task_id()
        if (held := self._held.get(task_id)) is None:
            held = self._held[task_id] = _Captured()
            # The task alone keeps them alive, so they go with it even if an exception ends it.
            _torch.call_when_task_ends(held.clear)
        return held


def capture_linears(
    context: Context, max_rows: Callable[[int], int], on_accumulated: Callable[[int], None]
) -> dict[int, LinearCapture]:
    """By index, for each weight for which `max_rows` allows some.

    The method `on_accumulated` is called once autograd has added all but the factors to that weight's gradient.
    """
    indices, captures = {id(tensor): index for index, tensor in enumerate(context.tensors)}, dict[int, LinearCapture]()
    for layer in find_plain_linears(context.modules):
        index = indices.get(id(layer.weight))
        if index is not None and (rows := max_rows(index)):
            if index not in captures:
                hook = _torch.weak_hook(on_accumulated, index)
                captures[index] = LinearCapture(layer.weight, rows, hook)
            captures[index].attach(layer)
    return dict(sorted(captures.items()))
