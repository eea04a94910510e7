"""`parallelize`: gradient hooks, the guard and the deferred update."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from paceline.engine import registry
from paceline.engine.optimizers import declare_independent
from paceline.engine.registry import exchange_state, load_exchange_state, synchronize
from paceline.errors import InputError
from paceline.plan.options import Options
from paceline.runtime import sitehook

__all__ = ["declare_independent", "exchange_state", "load_exchange_state", "parallelize", "synchronize"]

AnyModule = TypeVar("AnyModule", bound=nn.Module)
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def parallelize(
    model: AnyModule,
    optimizer: AnyOptimizer,
    *,
    compression: str = "none",
    compression_ratio: float | None = None,
    uncompressed: Sequence[str] = (),
    factors: bool = False,
    max_grad_norm: float | None = None,
    update_in_backward: bool = False,
) -> tuple[AnyModule, AnyOptimizer]:
    """Train `model` on all of the job's workers, with the numbers that DistributedDataParallel would give.

    Every rank must call it. Both objects are changed in place and returned, and both gain `no_sync()`.
    Weights and buffers start as rank 0's. A later call for the same weights replaces this one.

    `compression` is "bf16", "fp16", "int8", "int4", "2bit" or "lowrank". "auto" takes the mildest that the links need.
    `compression_ratio` is how many times fewer bytes "lowrank" aims for, 64 by default. `uncompressed` names parameters
    to send exactly, and a * in a name stands for any text.
    `factors` sends a Linear layer's inputs and output gradients where they are smaller than its weight's gradient,
    which is exact.
    `max_grad_norm` clips the averaged gradient in `step()`, which leaves its norm in `optimizer.grad_norm`.
    `update_in_backward` promises a `step()` after every synchronised backward, with gradients and rates unchanged
    in between, so that each layer can be updated as soon as its gradient is averaged.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        given = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise InputError(
            f"parallelize takes a torch.nn.Module and then its torch.optim.Optimizer, but got {given}. If your "
            "optimizer wraps a torch.optim.Optimizer, pass the inner one, and go on calling the wrapper."
        )
    options = Options(compression, factors, max_grad_norm, update_in_backward, compression_ratio, uncompressed)
    registry.parallelize(model, optimizer, options)
    return model, optimizer


sitehook.declare_communication_code(__path__[0])
