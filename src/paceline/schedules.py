"""Learning rates as functions of the update count, with MXNet's and GluonCV's arguments.

The first update is number 1. Schedules are stateless, so the same count always gives the same rate, whether on a
server, in a recipe or through `for_optimizer`.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any

from paceline.errors import InputError

if TYPE_CHECKING:
    import torch

__all__ = [
    "CosineScheduler",
    "FactorScheduler",
    "LRScheduler",
    "LRSequential",
    "MultiFactorScheduler",
    "PolyScheduler",
    "Schedule",
]


@dataclass(frozen=True)
class Schedule(ABC):
    @abstractmethod
    def __call__(self, num_update: int) -> float:
        """The learning rate for update number `num_update`."""

    def for_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        """Return a `torch.optim` scheduler that follows this schedule. Step it after every update.

        The parameter groups with the largest rate get this schedule's rate, and the others keep their ratio to it.
        """
        from torch.optim.lr_scheduler import LambdaLR

        groups = optimizer.param_groups
        rates = [copy.deepcopy(group.get("initial_lr", group["lr"])) for group in groups]  # A tensor changes in place.
        largest = max(map(float, rates))
        # LambdaLR takes its base rates from "initial_lr", and so does any other scheduler of this optimizer.
        for group, rate in zip(groups, rates, strict=True):
            group["initial_lr"] = float(rate) / largest if largest else 1.0
        try:
            return LambdaLR(optimizer, lambda finished_updates: self(finished_updates + 1))
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["initial_lr"] = rate

    def to_data(self) -> dict[str, Any]:
        """Convert to JSON values, from which `from_data` creates an equal schedule."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"class": type(self).__name__, "kwargs": {name: _plain(value) for name, value in arguments.items()}}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Schedule:
        if data["class"] not in _CLASSES:
            raise InputError(f"the schedule must be one of {', '.join(_CLASSES)}, but got {data['class']!r}.")
        arguments = dict(data["kwargs"])
        if "schedulers" in arguments:
            arguments["schedulers"] = [Schedule.from_data(part) for part in arguments["schedulers"]]
        return _CLASSES[data["class"]](**arguments)

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise InputError(f"{type(self).__name__}: `{name}` must be {wanted}, but got {getattr(self, name)!r}.")

    def _require_numbers(self) -> None:
        for name in (field.name for field in fields(self) if field.type in ("int", "float")):
            self._require(_is_non_negative(getattr(self, name)), name, "a finite non-negative number")

    def _freeze_steps(self, name: str) -> None:
        steps = getattr(self, name)
        self._require(
            hasattr(steps, "__len__") and all(map(_is_non_negative, steps)), name, "a list of non-negative numbers"
        )
        object.__setattr__(self, name, tuple(steps))


class _WarmupSchedule(Schedule):
    """The base class of MXNet's schedules. Warmup does not shift the updates at which the rate drops."""

    base_lr: float
    warmup_steps: int
    warmup_begin_lr: float
    warmup_mode: str

    def __call__(self, num_update: int) -> float:
        if num_update >= self.warmup_steps:
            return float(self._after_warmup(num_update))
        rise = num_update / self.warmup_steps if self.warmup_mode == "linear" else 0.0
        return float(self.warmup_begin_lr + (self.base_lr - self.warmup_begin_lr) * rise)

    @abstractmethod
    def _after_warmup(self, num_update: int) -> float: ...

    def _check_warmup(self) -> None:
        self._require_numbers()
        self._require(self.warmup_mode in ("linear", "constant"), "warmup_mode", "'linear' or 'constant'")

    def _progress(self, num_update: int, max_update: int) -> float:
        return 1.0 if num_update >= max_update else (num_update - self.warmup_steps) / (max_update - self.warmup_steps)


@dataclass(frozen=True)
class FactorScheduler(_WarmupSchedule):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    step: int
    factor: float = 1
    stop_factor_lr: float = 1e-8
    base_lr: float = 0.01
    warmup_steps: int = 0
    warmup_begin_lr: float = 0
    warmup_mode: str = "linear"

    def __post_init__(self) -> None:
        self._check_warmup()
        self._require(self.step >= 1, "step", "at least 1")
        self._require(self.factor <= 1, "factor", "at most 1")

    def _after_warmup(self, num_update: int) -> float:
        drops = max(num_update - 1, 0) // self.step
        return max(self.base_lr * self.factor**drops, self.stop_factor_lr) if drops else self.base_lr


@dataclass(frozen=True)
class MultiFactorScheduler(_WarmupSchedule):
    """Multiplies the rate by `factor` after each of the updates listed in `step`."""

    step: Sequence[int]
    factor: float = 1
    base_lr: float = 0.01
    warmup_steps: int = 0
    warmup_begin_lr: float = 0
    warmup_mode: str = "linear"

    def __post_init__(self) -> None:
        self._check_warmup()
        self._freeze_steps("step")
        self._require(all(early < late for early, late in pairwise(self.step)), "step", "an increasing list")
        self._require(self.factor <= 1, "factor", "at most 1")

    def _after_warmup(self, num_update: int) -> float:
        return self.base_lr * self.factor ** sum(num_update > step for step in self.step)


@dataclass(frozen=True)
class PolyScheduler(_WarmupSchedule):
    """Decays to `final_lr` at `max_update`, along a polynomial of power `pwr`."""

    max_update: int
    base_lr: float = 0.01
    pwr: float = 2
    final_lr: float = 0
    warmup_steps: int = 0
    warmup_begin_lr: float = 0
    warmup_mode: str = "linear"

    def __post_init__(self) -> None:
        self._check_warmup()
        self._require(self.max_update >= 1, "max_update", "at least 1")

    def _after_warmup(self, num_update: int) -> float:
        left = math.pow(1 - self._progress(num_update, self.max_update), self.pwr)
        return self.final_lr + (self.base_lr - self.final_lr) * left


@dataclass(frozen=True)
class CosineScheduler(_WarmupSchedule):
    """Decays to `final_lr` at `max_update`, along half a cosine."""

    max_update: int
    base_lr: float = 0.01
    final_lr: float = 0
    warmup_steps: int = 0
    warmup_begin_lr: float = 0
    warmup_mode: str = "linear"

    def __post_init__(self) -> None:
        self._check_warmup()
        self._require(self.max_update >= 1, "max_update", "at least 1")

    def _after_warmup(self, num_update: int) -> float:
        left = _half_cosine(self._progress(num_update, self.max_update))
        return self.final_lr + (self.base_lr - self.final_lr) * left


@dataclass(frozen=True)
class LRScheduler(Schedule):
    """GluonCV's schedule with one phase, which goes from `base_lr` to `target_lr` and starts at update `offset`."""

    mode: str
    base_lr: float = 0.1
    target_lr: float = 0
    niters: int = 0
    nepochs: int = 0
    iters_per_epoch: int = 0
    offset: int = 0
    power: float = 2
    step_iter: Sequence[int] | None = None
    step_epoch: Sequence[int] | None = None
    step_factor: float = 0.1

    def __post_init__(self) -> None:
        modes = ("constant", "step", "linear", "poly", "cosine")
        self._require(self.mode in modes, "mode", f"one of {', '.join(modes)}")
        self._require_numbers()
        for name in ("step_iter", "step_epoch"):
            if getattr(self, name) is not None:
                self._freeze_steps(name)
        if self.mode == "step" and self.step_iter is None:
            self._require(
                self.step_epoch is not None, "step_iter", "a list in mode 'step' unless `step_epoch` is given"
            )
            self._require(self._counts_epochs, "iters_per_epoch", "given together with `nepochs` to use `step_epoch`")

    def __call__(self, num_update: int) -> float:
        last = self._length - 1
        elapsed = min(max(num_update - self.offset, 0), last)
        if self.mode == "constant":
            return float(self.base_lr)
        if self.mode == "step":
            return float(self.base_lr * self.step_factor ** sum(elapsed >= step for step in self._steps))
        progress = elapsed / last if last else 1.0
        power = self.power if self.mode == "poly" else 1
        left = _half_cosine(progress) if self.mode == "cosine" else math.pow(1 - progress, power)
        return float(self.target_lr + (self.base_lr - self.target_lr) * left)

    @property
    def _counts_epochs(self) -> bool:
        return self.nepochs * self.iters_per_epoch > 0

    @property
    def _length(self) -> int:
        return self.nepochs * self.iters_per_epoch if self._counts_epochs else self.niters

    @property
    def _steps(self) -> Sequence[int]:
        if self._counts_epochs and self.step_epoch is not None:
            return [epoch * self.iters_per_epoch for epoch in self.step_epoch]
        return self.step_iter or ()


@dataclass(frozen=True)
class LRSequential(Schedule):
    """GluonCV's sequence of phases. Each counts updates from its own start, and the last rate is kept afterwards."""

    schedulers: Sequence[LRScheduler]

    def __post_init__(self) -> None:
        listed = isinstance(self.schedulers, Sequence) and all(type(part) is LRScheduler for part in self.schedulers)
        self._require(listed, "schedulers", "a list of LRScheduler")
        self._require(any(part._length for part in self.schedulers), "schedulers", "at least one update long")
        object.__setattr__(self, "schedulers", tuple(replace(part, offset=0) for part in self.schedulers))

    def __call__(self, num_update: int) -> float:
        *earlier, final = (part for part in self.schedulers if part._length)
        for part in earlier:
            if num_update < part._length:
                return part(num_update)
            num_update -= part._length
        return final(num_update)


_CLASSES: dict[str, type[Schedule]] = {
    kind.__name__: kind
    for kind in (FactorScheduler, MultiFactorScheduler, PolyScheduler, CosineScheduler, LRScheduler, LRSequential)
}


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _is_non_negative(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _plain(value: Any) -> Any:
    if isinstance(value, Schedule):
        return value.to_data()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers
