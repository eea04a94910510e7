"""Replaces the `forward` of Linear layers, so that paceline decides how their weights' gradients are computed."""

import abc
import weakref
from collections.abc import Iterable
from types import MethodType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline import _torch
from paceline._torch import checks


class WeightGradient(abc.ABC):
    """Computes one weight's gradient for the layers that it is attached to, for as long as it is held."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def attach(self, layer: nn.Linear) -> None:
        """It takes the place of any other that the layer has."""
        _by_layer[layer] = weakref.ref(self)
        vars(layer)["forward"] = MethodType(forward, layer)

    @abc.abstractmethod
    def accepts(self, inputs: Tensor) -> bool:
        """Asked in each forward. If not, that call's backward is torch's own."""

    @abc.abstractmethod
    def compute(self, inputs: Tensor, output_gradient: Tensor) -> Tensor | None:
        """What autograd gets as the gradient. Both arguments have a row for each example."""


# By identity, so that a copy of a layer, which gets the `forward` below too, has none.
_by_layer: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[WeightGradient]]" = weakref.WeakKeyDictionary()


def find_plain_linears(modules: Iterable[nn.Module]) -> list[nn.Linear]:
    """The layers that a `WeightGradient` can be attached to."""
    return list(filter(_is_plain_linear, modules)) if checks.support().factors else []


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether the module computes what `forward` below does, with a weight of its own."""
    if not isinstance(module, nn.Linear) or not _has_torchs_forward(module):
        return False
    # A copy of a layer that was attached has one of these two as its own.
    if module.forward not in (MethodType(nn.Linear.forward, module), MethodType(forward, module)):
        return False
    weight = _torch.own_parameters(module).get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point()


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    # Pickle finds a bound method again by its name, so a pickled layer comes back with torch's own.
    if not torch.jit.is_scripting():
        return type(self).forward(self, input) if torch.compiler.is_compiling() else _eager_forward(self, input)
    return functional.linear(input, self.weight, self.bias)


def _eager_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    attached = _by_layer[layer]() if layer in _by_layer else None
    if attached is None or not _is_ordinary_training(layer, inputs, attached):
        return type(layer).forward(layer, inputs)
    rows, bias = _autocast(inputs.reshape(-1, inputs.shape[-1])), layer.bias
    outputs: Tensor = _Linear.apply(rows, None if bias is None else _autocast(bias), attached.weight, attached)
    return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _has_torchs_forward(layer: nn.Linear) -> bool:
    """Libraries for quantization replace the class, its method, or the function that it calls."""
    is_torchs_method = getattr(type(layer).forward, "__globals__", None) is vars(nn.modules.linear)
    return is_torchs_method and functional.linear is _torch.linear


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    casts = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if casts else tensor


def _is_ordinary_training(layer: nn.Linear, inputs: Tensor, attached: WeightGradient) -> bool:
    if not _has_torchs_forward(layer) or _torch.own_parameters(layer).get("weight") is not attached.weight:
        return False
    if not torch.is_grad_enabled() or not attached.weight.requires_grad:
        return False
    if torch.jit.is_tracing() or _torch.is_transforming():
        return False
    dense = type(inputs) is Tensor and inputs.layout == torch.strided and not inputs.is_nested
    return dense and inputs.dim() > 0 and inputs.shape[-1] > 0 and attached.accepts(inputs)


def _is_asked_for(accumulator: Any) -> bool:
    """`needs_input_grad` does not know which gradients the running backward was asked for."""
    try:
        return _torch.will_run_node(accumulator)
    except RuntimeError:  # for a leaf that was passed to `autograd.grad`
        return True


class _Linear(torch.autograd.Function):
    """The bias precedes the weight, so that their hooks run in the same order as under torch's own backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, weight: Tensor, attached: WeightGradient) -> Tensor:
        # Not the weight as autocast wants it: a layer that is called many times would keep a copy for each.
        ctx.save_for_backward(inputs, weight if ctx.needs_input_grad[0] else None)
        ctx.attached = attached
        return functional.linear(inputs, _autocast(weight), bias)

    @staticmethod
    @torch.compiler.disable  # Compiled autograd would trace it.
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_bias, *_ = ctx.needs_input_grad
        accumulator, _ = ctx.next_functions[-1]
        return (
            gradient @ weight.to(gradient.dtype) if needs_inputs else None,
            gradient.sum(0) if needs_bias else None,
            ctx.attached.compute(inputs, gradient) if _is_asked_for(accumulator) else None,
            None,
        )
