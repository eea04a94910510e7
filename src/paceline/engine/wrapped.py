"""The engine of `paceline.DistributedDataParallel`, which is told of forwards, and never given an optimizer."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.engine import optimizers, oracle
from paceline.engine.engine import Engine
from paceline.engine.gradients import PendingGradients
from paceline.engine.hooks import GradientHooks, RunningBackward
from paceline.engine.listener import Listener
from paceline.engine.members import Members
from paceline.engine.optimizer_step import OptimizerStep
from paceline.errors import PacelineError
from paceline.plan.options import Options


class WrappedEngine(Engine):
    """It lives for as long as its wrapper does, which has already given every rank the same weights."""

    owns_buffers = False

    def __init__(self, members: Members, options: Options, wrapper: nn.Module) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those that have stepped some of the model's parameters."""
        self.is_stepping = self._expects_backward = False
        super().__init__(members, options, new_parameters=[])

    def expect_backward(self) -> None:
        """As under DDP, this holds for the next backward, however its loss was computed, and for no later one."""
        self._expects_backward = True

    def broadcast_buffers(self) -> None:
        self.sync.buffers.send_before_forward()

    def leave_backward_to_ddp(self, outside: Sequence[str]) -> None:
        """For good, since a reducer with a static graph works on every backward, even without a forward."""
        if outside and self._expects_backward:
            raise PacelineError(
                f"a wrapper that uses torch's own DDP shares some parameters with another, but not {outside[0]}. "
                "Wrap both models together, as one module."
            )
        self.close()

    def _wants_average(self) -> bool:
        return self._expects_backward

    def _should_average(self) -> bool:
        should_average = super()._should_average()
        self._expects_backward &= should_average  # Otherwise this backward's gradients are averaged in another way.
        return should_average

    def _find_optimizer(self) -> Optimizer | None:
        found = list(self.optimizers)
        is_suited = len(found) == 1 and optimizers.is_torchs(found[0]) and optimizers.updates_independently(found[0])
        return found[0] if is_suited else None

    def _build(self, members: Members, new_parameters: list[Tensor]) -> None:
        super()._build(members, new_parameters)
        self.sync.listeners.append(_AfterBackward(partial(setattr, self, "_expects_backward", False)))


class _AfterBackward(Listener):
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def backward_ended(self, gradients: PendingGradients) -> None:
        self._callback()


class LateStart:
    """For a copy of a wrapper. One rank alone may copy it and run it, so only a backward shows that all ranks are here.

    `start` makes the engine as that backward ends. It must be a method.
    """

    def __init__(self, module: nn.Module, start: Callable[[], WrappedEngine]) -> None:
        members = Members(module, None)
        self._start = weakref.WeakMethod(start)
        self._backward: RunningBackward | None = None
        self._hooks = GradientHooks(members.parameters, members.names, self._on_gradient, self._on_gradient)

    def _on_gradient(self) -> None:
        if self._backward is None or self._backward.was_abandoned():
            self._backward = RunningBackward(self._on_end)

    def _on_end(self) -> None:
        self._hooks.close()
        if (start := self._start()) is not None:
            members = start().members
            oracle.average_in_place(members.parameters, members.group)


def step(
    engines: Iterable[WrappedEngine], algorithm: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    """Takes the place of every optimizer's algorithm. A step within another, as of a wrapped optimizer, is ordinary."""
    ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    engines = [engine for engine in engines if not engine.is_stepping and not ids.isdisjoint(engine.members.model_ids)]
    if not engines:
        return algorithm(optimizer, *args, **kwargs)
    for engine in engines:
        engine.optimizers.add(optimizer)
        engine.is_stepping = True
    try:
        independent = optimizers.updates_independently(optimizer)
        return OptimizerStep(engines, optimizer).run(
            partial(algorithm, optimizer), args, kwargs, independent=independent
        )
    finally:
        for engine in engines:
            engine.is_stepping = False
