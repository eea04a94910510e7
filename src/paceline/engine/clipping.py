"""Torch's own clipping and loss scaling, on gradients that are still being averaged.

Each function takes the place of one of torch's, which it gets as `original`. It hands that function scalars in place of
the pending gradients, so that formulas, types and errors stay torch's, and queues the change to the gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.engine import guard
from paceline.engine.norms import GradientNorms, have_one_real_type

Tensors = Tensor | Iterable[Tensor]


def get_total_norm(
    known: Sequence[GradientNorms],
    original: Callable[..., Tensor],
    tensors: Tensors,
    norm_type: float = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    tensors = _as_list(tensors)
    for norms in known:
        tensors = norms.replace(tensors, float(norm_type))
    return original(tensors, norm_type, *args, **kwargs)


def clip_grads_with_norm(
    known: Sequence[GradientNorms],
    original: Callable[..., None],
    parameters: Tensors,
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    groups, others = _group(known, parameters)
    factors = [torch.ones((), dtype=total_norm.dtype, device=device) for _, device, _ in groups]
    original([*others, *map(_with_gradient, factors)], max_norm, total_norm, foreach)
    for ((norms, *_), gradients), factor in zip(groups.items(), factors, strict=True):
        norms.scale(gradients, factor)


def clip_grad_value(
    known: Sequence[GradientNorms],
    original: Callable[..., None],
    parameters: Tensors,
    clip_value: float,
    foreach: bool | None = None,
) -> None:
    groups, others = _group(known, parameters)
    if not groups or any(parameter.grad is not None for parameter in others):
        original(others, clip_value, foreach)
    for (norms, *_), gradients in groups.items():
        norms.clamp(gradients, float(clip_value))


def unscale_gradients(
    known: Sequence[GradientNorms],
    original: Callable[..., Any],
    scaler: torch.amp.GradScaler,
    optimizer: Optimizer,
    inv_scale: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A scaler calls this to unscale, and with a scale of 1 to check for an optimizer that unscales by itself."""
    groups, others = _group(known, (parameter for group in optimizer.param_groups for parameter in group["params"]))
    probes = [norms.probe_finite(gradients).to(dtype) for (norms, _, dtype), gradients in groups.items()]
    stand_in = SimpleNamespace(param_groups=[{"params": [*others, *map(_with_gradient, probes)]}])
    found_inf = original(scaler, stand_in, inv_scale, *args, **kwargs)
    for (norms, device, _), gradients in groups.items():
        norms.scale(gradients, inv_scale.to(device))
    return found_inf


def _as_list(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _group(
    known: Sequence[GradientNorms], parameters: Tensors
) -> tuple[dict[tuple[GradientNorms, torch.device, torch.dtype], list[Tensor]], list[Tensor]]:
    """The gradients that belong to an engine, by engine, device and type; and the parameters that may have others."""
    groups, others, parameters = defaultdict(list), [], _as_list(parameters)
    with guard.bypassed():
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        present = [gradient for gradient in gradients if gradient is not None]
        if len(known) == 1 and known[0].includes_all(present) and have_one_real_type(present):  # the usual case
            return {(known[0], present[0].device, present[0].dtype): present}, []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            norms = next((norms for norms in known if norms.includes(gradient)), None)
            if norms is None or gradient is None or gradient.is_complex():
                others.append(parameter)
            else:
                groups[norms, gradient.device, gradient.dtype].append(gradient)
    return groups, others


def _with_gradient(gradient: Tensor) -> Tensor:
    parameter = torch.empty_like(gradient)
    parameter.grad = gradient
    return parameter
