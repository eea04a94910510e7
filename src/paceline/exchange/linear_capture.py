"""Takes the two factors of a Linear weight's gradient out of backward, in place of their product."""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline import _torch
from paceline._torch import checks
from paceline.exchange.base import Context


def multiply(factors: Tensor, into: Tensor, *, scale: float = 1.0, keep: bool = False) -> Tensor:
    """The weight gradient that `factors` stand for, written over `into` or added to it."""
    outputs = len(into)
    return into.addmm_(factors[:, :outputs].T, factors[:, outputs:], beta=int(keep), alpha=scale)


class _Captured(list[Tensor]):
    """One backward's factors. Unlike a plain list, it can be referred to weakly."""


class LinearCapture:
    """Takes one weight's factors out of backward, in place of their product, however many layers use the weight."""

    def __init__(self, weight: Tensor, max_rows: int, hook: Callable[..., None]) -> None:
        self.weight, self.max_rows = weight, max_rows
        self._accumulator = _torch.accumulator_of(weight)
        self._hook = self._accumulator.register_hook(hook)
        self.is_wanted = True
        # By autograd's task, since one backward may run within another.
        self._held: weakref.WeakValueDictionary[int, _Captured] = weakref.WeakValueDictionary()

    def attach(self, layer: nn.Linear) -> None:
        _captures_by_layer[layer] = weakref.ref(self)
        vars(layer)["forward"] = MethodType(forward, layer)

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

    def offer(self, inputs: Tensor, output_gradient: Tensor) -> bool:
        """Whether the caller may leave out the weight's gradient."""
        if self._accumulator is None:
            return False
        try:
            if not _torch.will_run_node(self._accumulator):
                # Nobody asked for it, unless a conversion has given the weight another accumulator.
                return _torch.accumulator_of(self.weight) is self._accumulator
        except RuntimeError:
            return False  # `autograd.grad` did, and hands it to the user.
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
    for layer in filter(_is_plain_linear, context.modules if checks.support().factors else ()):
        index = indices.get(id(layer.weight))
        if index is not None and (rows := max_rows(index)):
            if index not in captures:
                hook = _torch.weak_hook(on_accumulated, index)
                captures[index] = LinearCapture(layer.weight, rows, hook)
            captures[index].attach(layer)
    return dict(sorted(captures.items()))


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether the module computes what `forward` below does, with a weight of its own."""
    # A copy of a layer with a capture has one of these two as its own.
    plain = MethodType(nn.Linear.forward, module), MethodType(forward, module)
    if not isinstance(module, nn.Linear) or module.forward not in plain:
        return False
    weight = _torch.own_parameters(module).get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point()


# By identity, so that a copy of a layer, which gets the `forward` below too, has no capture.
_captures_by_layer: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[LinearCapture]]" = weakref.WeakKeyDictionary()


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    # Pickle finds a bound method again by its name, so a pickled layer comes back with torch's own.
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test that stands alone)
        if not torch.compiler.is_compiling():
            return _capturing_forward(self, input)
    return functional.linear(input, self.weight, self.bias)


def _capturing_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    capture = _captures_by_layer[layer]() if layer in _captures_by_layer else None
    if capture is None or weight is not capture.weight or not _is_ordinary_training(inputs, capture):
        return functional.linear(inputs, weight, bias)
    rows = _autocast(inputs.reshape(-1, inputs.shape[-1]))
    outputs: Tensor = _Linear.apply(rows, weight, None if bias is None else _autocast(bias), capture)
    return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    casts = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if casts else tensor


def _is_ordinary_training(inputs: Tensor, capture: LinearCapture) -> bool:
    weight = capture.weight
    if not torch.is_grad_enabled() or not weight.requires_grad or torch.jit.is_tracing():
        return False
    if _torch.is_transforming():
        return False
    dense = type(inputs) is Tensor and inputs.layout == torch.strided and not inputs.is_nested
    return dense and inputs.dim() > 0 and inputs.shape[-1] > 0 and inputs.shape[:-1].numel() <= capture.max_rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, capture: LinearCapture) -> Tensor:
        # Not the weight as autocast wants it: a layer that is called many times would keep a copy for each.
        ctx.save_for_backward(inputs, weight if ctx.needs_input_grad[0] else None)
        ctx.capture = capture
        return functional.linear(inputs, _autocast(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, _, needs_bias, _ = ctx.needs_input_grad
        return (
            gradient @ weight.to(gradient.dtype) if needs_inputs else None,
            None if ctx.capture.offer(inputs, gradient) else gradient.T @ inputs,
            gradient.sum(0) if needs_bias else None,
            None,
        )
