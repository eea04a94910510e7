"""Keeps one step's deferred updates ready for the next, since choosing and preparing them is most of their cost."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from paceline.comm.executor import Work
from paceline.engine import aliases, guard, optimizers
from paceline.engine.gradients import PendingGradients
from paceline.engine.members import are_identical
from paceline.engine.overlap_warnings import OverlapWarnings, await_update
from paceline.engine.partial_step import PartialStep, Settings, Update

# A weight with a guard to itself shows whether something reads it unseen. See `DeferralSafety.gradients_arrived`.
_STEPS_BETWEEN_SEPARATE_GUARDS = 16


class StateGuard:
    """Stays on some optimizer state from step to step. While nothing has touched that, it cannot have a new alias."""

    work: Work
    """The latest update."""

    def __init__(self, warnings: OverlapWarnings) -> None:
        self._warnings, self.was_touched = warnings, False

    def __call__(self, _tensor: Tensor) -> None:
        self.was_touched = True
        await_update(self.work, self._warnings)


class RepeatedUpdate(NamedTuple):
    """That of one bucket."""

    bucket: int
    indices: list[int]
    step: PartialStep
    state_guard: StateGuard


class RepeatedUpdates:
    """All of an optimizer's updates, by bucket. Launch them at once, and in each step in which they `hold`."""

    def __init__(
        self,
        optimizer: Optimizer,
        gradients: PendingGradients,
        by_bucket: Mapping[int, Mapping[int, Update]],
        without_gradient: Sequence[Tensor],
        settings: Mapping[int, Settings],
        warnings: OverlapWarnings,
    ) -> None:
        self.parts = [
            RepeatedUpdate(number, list(own), PartialStep(list(own.values()), settings), StateGuard(warnings))
            for number, own in sorted(by_bucket.items())
        ]
        self.parameters = [parameter for part in self.parts for parameter in part.step.parameters]
        self._indices = [index for part in self.parts for index in part.indices]
        self._aliases = [alias for part in self.parts for alias in part.step.aliases]
        self.ids = set(map(id, self.parameters))
        self._without_gradient, self._early_buckets = without_gradient, gradients.reduction.early_buckets
        self._identities = self._list_identities(optimizer, gradients)
        self._repeats = 0
        self._state: list[Tensor] = []
        for part in self.parts:
            state = [tensor for update in by_bucket[part.bucket].values() for tensor in update.state_tensors()]
            guard.guard(state, part.state_guard)
            self._state += state

    @property
    def shares_guards(self) -> bool:
        """Whether in this step the first use of one of a bucket's weights lifts the guards of all."""
        return self._repeats % _STEPS_BETWEEN_SEPARATE_GUARDS != 0

    def hold(self, optimizer: Optimizer, gradients: PendingGradients) -> bool:
        """Whether `UpdatePolicy` would choose the same updates again. Call it once a step."""
        self._repeats += 1
        with guard.bypassed():
            return (
                are_identical(self._list_identities(optimizer, gradients), self._identities)
                and not any(part.state_guard.was_touched for part in self.parts)
                and gradients.are_pending(self._indices)
                and all(parameter.grad is None for parameter in self._without_gradient)
                and gradients.reduction.early_buckets == self._early_buckets
                and aliases.have_only_aliases(self.parameters, self._aliases)
                and not optimizers.depends_on_autocast(optimizer, self.parameters[0].device)
            )

    def close(self) -> None:
        """No update may be pending."""
        guard.lift(self._state)

    def _list_identities(self, optimizer: Optimizer, gradients: PendingGradients) -> list[Any]:
        identities: list[Any] = [*map(attrgetter("flat"), gradients.layout.buckets)]
        for group in optimizer.param_groups:
            identities += [bool(group.get("momentum")), *group["params"]]  # SGD has state only with a momentum.
        states = filter(None, map(optimizer.state.get, self.parameters))
        return [*identities, *chain.from_iterable(map(dict.values, states))]
