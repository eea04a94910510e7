"""Runs one call of an optimizer's `step()` through the engines that have its parameters."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from paceline import telemetry
from paceline.engine import guard, optimizers, partial_step
from paceline.engine.engine import Engine
from paceline.engine.overlap_warnings import await_update

Closure = Callable[[], Any]
StepFunction = Callable[..., Any]


class OptimizerStep:
    """An engine may be built anew within a closure, so its parts are looked up only as they are needed."""

    def __init__(
        self,
        engines: Sequence[Engine],
        optimizer: Optimizer,
        decorate: Callable[[StepFunction], StepFunction] | None = None,
    ) -> None:
        self._engines, self._optimizer = engines, optimizer
        # Keeping the plain method would make a cycle, and a step's own instance would outlive it, with its engines.
        self._decorated = decorate and decorate(self._step_by_bucket)

    def run(self, original: StepFunction, args: Sequence[Any], kwargs: dict[str, Any], *, independent: bool) -> Any:
        """`original` is the ordinary step. If the optimizer is `independent`, another is run, within `decorate`."""
        by_bucket = independent and len(args) <= 1 and kwargs.keys() <= {"closure"}

        def then_prepare(closure: Closure) -> Any:
            loss = closure()
            self._prepare()
            if not by_bucket:
                self._wait_for_all()
            return loss

        with telemetry.span("step"):
            if args and callable(args[0]):
                args = (partial(then_prepare, args[0]), *args[1:])
            elif kwargs.get("closure") is not None:
                kwargs["closure"] = partial(then_prepare, kwargs["closure"])
            else:
                self._prepare()
            if by_bucket:
                return (self._decorated or self._step_by_bucket)(self._optimizer, *args, **kwargs)
            self._wait_for_all()
            with ExitStack() as stack:
                for engine in self._engines:
                    stack.enter_context(engine.verifier.checking_update(None))
                return original(*args, **kwargs)

    def _prepare(self) -> None:
        """Call once the gradients have been computed."""
        for engine in self._engines:
            engine.changes.before_step()
            engine.updater.before_step(self._optimizer)
        if limits := [limit for engine in self._engines if (limit := engine.options.max_grad_norm) is not None]:
            _clip(self._optimizer, min(limits))
        for engine in self._engines:
            engine.sync.before_optimizer_step()

    def _wait_for_all(self) -> None:
        for engine in self._engines:
            engine.updater.before_whole_step(self._optimizer)

    def _wait_for_votes(self) -> None:
        for engine in self._engines:
            engine.step.wait_for_vote()

    def _step_by_bucket(self, optimizer: Optimizer, closure: Closure | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        len(optimizer.state)  # An `AwaitedState` gives way to the state itself.
        with ExitStack() as stack:
            for engine in self._engines:
                stack.enter_context(engine.verifier.checking_update(optimizer))
            deferred = set[int]().union(*(stack.enter_context(e.updater.deferring(optimizer)) for e in self._engines))
            partial_step.step_all_but(optimizer, deferred, before_updating=self._wait_for_votes)
        if deferred and not optimizers.is_torchs(optimizer):
            waits = [partial(await_update, u.work, e.warnings) for e in self._engines for u in e.step.updates]
            optimizer.state = optimizers.AwaitedState(optimizer, waits)  # type: ignore[assignment]
        return loss


def _clip(optimizer: Optimizer, max_norm: float) -> None:
    with guard.bypassed():
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients = [parameter.grad for parameter in parameters]
    norm = torch.nn.utils.get_total_norm(gradients)
    # GradScaler leaves unscaling to a fused optimizer, and tells it the scale in this attribute.
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        norm = norm / scale
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    vars(optimizer)["grad_norm"] = norm
