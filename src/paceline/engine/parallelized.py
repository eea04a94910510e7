"""The engine of `parallelize`, which changes the user's own model and optimizer in place."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from paceline import _torch
from paceline.engine import optimizers
from paceline.engine.engine import Engine
from paceline.engine.members import Members
from paceline.engine.optimizer_step import OptimizerStep
from paceline.plan.options import Options
from paceline.runtime import job


class ParallelizedEngine(Engine):
    """It lives for as long as its model or its optimizer does."""

    owns_buffers = True

    def __init__(self, members: Members, optimizer: Optimizer, options: Options) -> None:
        self._optimizer = optimizer
        self._is_independent = optimizers.updates_independently(optimizer) and not _torch.has_own_step(optimizer)
        self._synchronising = True
        job.init(members.find_device())
        super().__init__(members, options, members.parameters)
        self._attach()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward within only accumulates on this rank. The next one outside averages the sum."""
        before, self._synchronising = self._synchronising, False
        try:
            yield
        finally:
            self._synchronising = before

    def close(self) -> None:
        super().close()
        attributes = vars(self._optimizer)
        for name, (ours, before) in self._replaced.items():
            if attributes.get(name) is ours:
                del attributes[name]
                attributes.update({} if before is None else {name: before})
        delattr(self.model, self._model_attribute)

    def _wants_average(self) -> bool:
        return self._synchronising and bool(self.model.require_backward_grad_sync)

    def _find_optimizer(self) -> Optimizer | None:
        return self._optimizer if self._is_independent and optimizers.is_torchs(self._optimizer) else None

    def _attach(self) -> None:
        """Change the user's own objects, so that schedulers and other earlier holders of them need no change."""
        original_step, original_add = self._optimizer.step, self._optimizer.add_param_group
        own_step = OptimizerStep([self], self._optimizer, decorate=_torch.with_step_hooks)

        @functools.wraps(getattr(original_step, "__func__", original_step))
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self.is_closed:  # A scheduler has wrapped this function, and still calls it.
                return original_step(*args, **kwargs)
            _torch.mark_stepped(optimizer)
            self.patches.keep_compiler_prepared()
            return own_step.run(original_step, args, kwargs, independent=self._is_independent)

        def add_param_group(param_group: dict[str, Any]) -> None:
            original_add(param_group)
            self.changes.expect()

        ours = {
            "step": MethodType(torch.compiler.disable(step), self._optimizer),
            "add_param_group": add_param_group,
            "no_sync": self.no_sync,
        }
        self._replaced = {name: (method, vars(self._optimizer).get(name)) for name, method in ours.items()}
        vars(self._optimizer).update(ours)
        if self.options.max_grad_norm is not None:
            vars(self._optimizer)["grad_norm"] = None
        self._model_attribute = "_paceline_no_sync" if hasattr(self.model, "no_sync") else "no_sync"
        setattr(self.model, self._model_attribute, _NoSync(self))
        self.model.require_backward_grad_sync = True  # type: ignore[assignment]


class _NoSync:
    """A model's `no_sync`. A copy of the model is not parallelized, and a pickled one must load without paceline."""

    def __init__(self, engine: ParallelizedEngine) -> None:
        self._engine = engine

    def __call__(self) -> AbstractContextManager[None]:
        return self._engine.no_sync()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (nullcontext,)
