"""Checks what `update_in_backward` assumes: that nothing changes between a backward and its `step()`."""

import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline import _torch
from paceline.comm.executor import precede_other_streams
from paceline.comm.streams import keep_for_current_stream
from paceline.engine import guard, partial_step
from paceline.engine.gradients import PendingGradients
from paceline.engine.guard import OnTouch
from paceline.errors import PacelineError


class EarlyUpdateCheck:
    """Lasts from a synchronised backward until its `step()`. Without early updates, it only observes the loop."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor], *, updates_early: bool) -> None:
        self.optimizer = optimizer
        self.settings = partial_step.record_settings(optimizer)
        self._tensor_settings = self._find_tensor_settings()
        self.updates_early = updates_early
        self.updated: set[int] = set()
        self._parameters = parameters
        self._versions = self._read_versions()
        self._watched: list[tuple[str, Tensor]] = []
        self._when_touched: dict[int, Tensor] = {}
        self._checked = False

    def watch(self, name: str, tensors: Sequence[Tensor], await_update: OnTouch) -> None:
        """Guard the tensors that a parameter's early update uses."""
        self._watched += [(name, tensor) for tensor in tensors]
        guard.guard(tensors, partial(self._on_touch, weakref.ref(self), name, await_update))

    def found_no_change(self, gradients: PendingGradients | None) -> bool:
        """Call once, in `step()`. A change that came too late for the updates is an error."""
        same_settings = partial_step.same_settings(
            self.settings,
            partial_step.record_settings(self.optimizer),
            trust_gpu_tensors=self._find_tensor_settings() == self._tensor_settings,
        )
        if not self.updated:
            untouched = gradients is not None and all(map(gradients.is_untouched, gradients.guarded))
            return same_settings and untouched and self._versions == self._read_versions()
        if not same_settings:
            raise early_update_error("the optimizer's settings changed between backward and step()")
        in_use = {id(self._parameters[index].grad) for index in self.updated}
        if len(in_use.intersection(id(tensor) for _, tensor in self._watched)) < len(self.updated):
            raise early_update_error("a gradient was replaced between backward and step()")
        for name, tensor in self._watched:
            if guard.is_untouched(tensor):
                continue
            now = guard.touch(tensor)
            before = keep_for_current_stream(self._when_touched[id(tensor)])
            if not torch.allclose(before, now, rtol=0, atol=0, equal_nan=True):
                raise early_update_error(f"{name}, its gradient or its state changed between backward and step()")
        self._checked = True
        self._watched.clear()
        return True

    @staticmethod
    def _on_touch(reference: "weakref.ref[EarlyUpdateCheck]", name: str, await_update: OnTouch, tensor: Tensor) -> None:
        await_update(tensor)
        if (check := reference()) is not None and not check._checked:
            check._keep_copy(name, tensor)

    def _keep_copy(self, name: str, tensor: Tensor) -> None:
        """Reading is fine and editing is not. Only a copy can tell which it was, since `.data` leaves no trace."""
        if torch.is_grad_enabled() and _torch.current_task_id() != _torch.NO_TASK:
            raise early_update_error(f"backward computed with {name} again after its gradient was complete")
        with guard.bypassed():
            self._when_touched[id(tensor)] = tensor.detach().clone()
            precede_other_streams(tensor.device)

    def _find_tensor_settings(self) -> list[tuple[int, int]]:
        values = (value for group in self.optimizer.param_groups for value in group.values())
        return [(id(value), _torch.version_of(value)) for value in values if isinstance(value, Tensor)]

    def _read_versions(self) -> list[int]:
        with guard.bypassed():
            return [_torch.version_of(parameter) for parameter in self._parameters]


def early_update_error(change: str) -> PacelineError:
    return PacelineError(f"{change}, but weights had been updated during backward. Pass update_in_backward=False.")
