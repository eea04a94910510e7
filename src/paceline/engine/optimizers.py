"""Which optimizers update each parameter by itself, and what a pending update of theirs must hide from the loop."""

import sys
import weakref
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, optim

from paceline._torch import checks
from paceline.errors import InputError

AnyOptimizerClass = TypeVar("AnyOptimizerClass", bound=type[optim.Optimizer])

# Exact classes, since a subclass may do anything. All keep their state in tensors that they change in place.
_TORCHS = {
    optim.ASGD, optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax,
    optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD,
}  # fmt: skip
# By package and name, so that none is imported. The tests compare each with an ordinary step.
KNOWN = {
    "timm": {
        "AdaBelief", "AdafactorBigVision", "AdamP", "AdamWLegacy", "Adan", "Adopt", "LaProp", "Lars",
        "Lion", "NAdamW", "RMSpropTF", "SGDP", "SGDW",
    },
    "transformers": {"Adafactor"},
}  # fmt: skip
_declared: weakref.WeakSet[type] = weakref.WeakSet()


def declare_independent(optimizer_class: AnyOptimizerClass) -> AnyOptimizerClass:
    """Promise that this optimizer updates each parameter from its own gradient, state and group's settings alone.

    Its updates can then overlap the next forward. It must use no random numbers and no collective. Call this before
    `parallelize`, or use it as a class decorator. It does not cover subclasses. `PACELINE_VERIFY` checks the promise.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, optim.Optimizer)):
        raise InputError(f"declare_independent takes a subclass of torch.optim.Optimizer, but got {optimizer_class!r}.")
    _declared.add(optimizer_class)
    return optimizer_class


def is_torchs(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _TORCHS


def updates_independently(optimizer: optim.Optimizer) -> bool:
    """Whether the optimizer may be run on one bucket's parameters at a time."""
    kind = type(optimizer)
    is_known = kind in _TORCHS or kind in _declared or kind.__name__ in KNOWN.get(kind.__module__.split(".")[0], ())
    return is_known and not optimizer.defaults.get("differentiable") and checks.support().partial_steps


def depends_on_autocast(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """Some multiply matrices, and the caller's autocast would not reach another thread."""
    may_multiply = isinstance(optimizer, optim.Adafactor | optim.Muon) or not is_torchs(optimizer)
    return may_multiply and torch.is_autocast_enabled(device.type)


def waits_for_gpu(optimizer: optim.Optimizer) -> bool:
    """These call `.item()` on tensors that follow from the gradients."""
    uncaptured_asgd = isinstance(optimizer, optim.ASGD) and not optimizer.defaults["capturable"]
    return uncaptured_asgd or isinstance(optimizer, optim.Adafactor)


def deferrable_state(optimizer: optim.Optimizer, parameter: Tensor, settings: dict[str, Any]) -> dict[str, Any] | None:
    """A parameter's state, or None if an update would change it in a way that the loop could see too early."""
    if is_torchs(optimizer):
        state = dict(optimizer.state.get(parameter, {}))
        stateless = type(optimizer) is optim.SGD and not settings["momentum"]
        return state if (state or stateless) and all(isinstance(value, Tensor) for value in state.values()) else None
    # Others count steps in Python numbers, and rebind tensors. `AwaitedState` hides that, but not from a loop that
    # holds one of the dictionaries. The two references are the owner's and the argument.
    if parameter not in optimizer.state:
        return None
    if sys.getrefcount(optimizer.state) > 2 or sys.getrefcount(optimizer.state[parameter]) > 2:
        return None
    state = optimizer.state[parameter]
    return state if all(isinstance(value, Tensor | int | float | None) for value in state.values()) else None


class AwaitedState(UserDict[Any, Any]):
    """Takes the place of `optimizer.state` until its first use, which waits for the pending updates."""

    def __init__(self, optimizer: optim.Optimizer, waits: Sequence[Callable[[], None]]) -> None:
        self._optimizer, self._state, self._waits = weakref.ref(optimizer), optimizer.state, waits

    @property
    def data(self) -> Any:  # type: ignore[override]
        for wait in self._waits:
            wait()
        if (optimizer := self._optimizer()) is not None and optimizer.state is self:
            optimizer.state = self._state
        return self._state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._state)

    def __missing__(self, parameter: Tensor) -> Any:
        return self.data[parameter]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.__reduce_ex__(protocol)

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy
