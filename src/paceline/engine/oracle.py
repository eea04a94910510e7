"""Data parallelism at its plainest: after backward, average everything. The engine must give these numbers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def average(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None], group: Any = None) -> list[Tensor | None]:
    """Each gradient's mean over the ranks. An absent one counts as zero, and one absent everywhere stays so."""
    present = torch.tensor([gradient is not None for gradient in gradients], dtype=torch.int32)
    present = present.to(parameters[0].device)
    dist.all_reduce(present, group=group)
    means: list[Tensor | None] = []
    for parameter, gradient, ranks_with_one in zip(parameters, gradients, present.tolist(), strict=True):
        if not ranks_with_one:
            means.append(None)
            continue
        total = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        if gradient is not None:
            total.add_(gradient, alpha=1 / dist.get_world_size(group))
        dist.all_reduce(total, group=group)
        means.append(total)
    return means


@torch.no_grad()
def start(model: nn.Module) -> None:
    """Call before training."""
    _copy_from_rank_zero([*model.parameters(), *model.buffers()])


@torch.no_grad()
def after_backward(model: nn.Module) -> None:
    average_in_place(list(model.parameters()))
    _copy_from_rank_zero(list(model.buffers()))


@torch.no_grad()
def average_in_place(parameters: Sequence[Tensor], group: Any = None) -> None:
    for parameter, mean in zip(parameters, average(parameters, [p.grad for p in parameters], group), strict=True):
        if mean is not None:
            parameter.grad = (torch.empty_like(parameter) if parameter.grad is None else parameter.grad).copy_(mean)


def _copy_from_rank_zero(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        value = tensor.contiguous()
        dist.broadcast(value, 0)
        tensor.data.copy_(value)
