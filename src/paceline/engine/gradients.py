"""Makes each parameter's `.grad` show the average that a reduction is computing, and makes its readers wait for it."""

import weakref
from collections.abc import Mapping, Sequence, Set
from functools import partial
from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor

from paceline._torch import checks
from paceline.comm.executor import Work, precede_other_streams, wait_for_all
from paceline.engine import aliases, guard
from paceline.engine.metadata import NO_GRADIENT, StepMetadata
from paceline.engine.norms import GradientNorms
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.errors import PacelineError
from paceline.exchange.buckets import find_aliased
from paceline.exchange.reducer import Reduction
from paceline.runtime import process

_get_grad = attrgetter("grad")


class PendingGradients:
    """One backward's gradients, from when they enter their buckets until their averages have been waited for.

    Backward may wait for the `awaitable` buckets, as DDP's does. Their gradients then stay local until it ends, and
    need no guards.
    """

    def __init__(self, reduction: Reduction, parameters: Sequence[Tensor], awaitable: Set[int]) -> None:
        self.reduction, self.layout = reduction, reduction.layout
        self.guarded: dict[int, Tensor] = {}
        """By parameter, each `.grad` whose memory is now a view of its bucket."""
        self.is_complete = False
        self._norms: GradientNorms | None = None
        self._parameters = parameters
        self._local: dict[int, Tensor] = {}  # where autograd had put each gradient
        self._can_guard = checks.support().guards
        self._aliased: set[int] = set()
        self._cleared_of_aliases: set[int] = set()
        self._awaited: Set[int] = frozenset()
        if self._can_guard:
            self._leave_kept_gradients_alone()
            if kept := [gradient for gradient in map(_get_grad, parameters) if gradient is not None]:
                ours = [view for bucket in self.layout.buckets for view in bucket.views.values()]
                self._aliased = aliases.find_unguardable(kept, own_aliases=ours)
            # Only a guard shows that a measured norm still holds, or protects a gradient that is in its bucket already.
            if reduction.norms is None and not kept and not self.layout.whole_buckets:
                self._awaited = awaitable

    def is_loaded(self, index: int) -> bool:
        return self.layout.bucket_of[index] in self.reduction.loaded

    def load_ready(self, latest: Sequence[int], arrived: Set[int]) -> list[int]:
        """Load each bucket whose last gradient is among the `latest` that have `arrived`, and return those."""
        last = dict(zip(map(self.layout.bucket_of.__getitem__, latest), latest, strict=True))
        ready = [number for number in last if arrived >= self.layout.buckets[number].views.keys()]
        self._load(ready)
        return list(map(last.__getitem__, ready))

    def load_first_part(self, index: int) -> None:
        """A kept gradient may be in the bucket's memory, where autograd is yet to add to it."""
        gradient = self._parameters[index].grad
        if gradient is not None and self.layout.buckets[self.layout.bucket_of[index]].holds(index, gradient):
            if not self._can_guard or id(gradient) in self._aliased:
                return
            gradient.data = gradient.data.clone()
        self.reduction.load_first_part(index)

    def load_the_rest(self) -> list[int]:
        """Returns the most urgent parameter of each bucket that was left."""
        rest = [number for number in range(len(self.layout.buckets)) if number not in self.reduction.loaded]
        self._load(rest)
        return [self.layout.buckets[number].members[0] for number in rest]

    def check_aliases_early(self, number: int) -> None:
        """Call before a bucket's update begins in backward. The optimizer's own views would count as aliases later."""
        bucket = self.layout.buckets[number]
        self._cleared_of_aliases |= set(bucket.members).difference(find_aliased([bucket], expected=1))

    def complete(self, metadata: StepMetadata, warnings: OverlapWarnings, asked_norms: set[float]) -> GradientNorms:
        """Call once every slice has been started. Waits for the gradients that a guard cannot cover."""
        self.is_complete = True
        moved = self._wait_and_move() if self._awaited else {}
        if self._unguard_aliased() or self._aliased:
            warnings.warn_if_repeated(
                "something holds an alias of the gradient of a parameter (.grad.data, a view or a flat buffer), so "
                "backward waits for its average. Drop the alias, or use zero_grad(set_to_none=True)."
            )
        copied = {}
        for index in sorted(self.layout.bucket_of.keys() - moved.keys() - self.guarded.keys()):
            number = self.layout.bucket_of[index]
            parameter, average = self._parameters[index], self.reduction.average_of(index)
            if parameter.grad is None:
                if metadata.merged.arrivals[index] == NO_GRADIENT:
                    continue
                # Only other ranks used the parameter.
                if self._can_guard:
                    parameter.grad = average.data
                    self._guard(number, {index: parameter.grad})
                    continue
                parameter.grad = torch.empty_like(average)
            self.reduction.wait_for([number])
            parameter.grad.data.copy_(average)
            copied[index] = parameter.grad
        norms = self._norms = GradientNorms(self.reduction.norms, moved | self.guarded | copied, asked_norms)
        norms.before_read(copied.values())
        return norms

    def is_pending(self, index: int) -> bool:
        """Whether the parameter's `.grad` is the average that is being computed, after any operations queued on it."""
        gradient = self.guarded.get(index)
        return gradient is not None and guard.is_guarded(gradient) and self._parameters[index].grad is gradient

    def are_pending(self, indices: Sequence[int]) -> bool:
        gradients = [self.guarded[index] for index in indices if index in self.guarded]
        present = map(_get_grad, map(self._parameters.__getitem__, indices))
        return len(gradients) == len(indices) and all(map(is_, gradients, present)) and guard.are_guarded(gradients)

    def is_late(self, index: int) -> bool:
        """Whether the average may arrive after that of the first layers. If not, deferring its update gains nothing."""
        return index in self.layout.bucket_of and self.layout.bucket_of[index] not in self.reduction.early_buckets

    def is_untouched(self, index: int) -> bool:
        return self.is_pending(index) and guard.is_untouched(self.guarded[index])

    def settle_buckets(self, numbers: Set[int]) -> None:
        """Like `settle`, for some buckets, and only once nothing follows the norms."""
        pending = numbers - self._awaited
        self.reduction.wait_for(pending)
        members = [self.layout.buckets[number].members for number in pending]
        guard.lift([self.guarded[index] for index in chain.from_iterable(members) if index in self.guarded])

    def settle(self) -> None:
        """Wait for every slice, and take the guards off. Updates that read the gradients must be over."""
        self.reduction.wait_for_all()
        if self._norms is not None:
            self._norms.before_read(self.guarded.values())
        guard.lift(self.guarded.values())
        self.guarded.clear()

    def _leave_kept_gradients_alone(self) -> None:
        """If the user has kept an earlier step's gradient, it must not change, so its bucket moves to new memory."""
        moved: set[int] = set()
        for index in find_aliased(self.layout.buckets, expected=0):
            bucket = self.layout.buckets[self.layout.bucket_of[index]]
            if index not in moved and not bucket.holds(index, self._parameters[index].grad):
                bucket.allocate()
                moved.update(bucket.members)

    def _load(self, numbers: Sequence[int]) -> None:
        buckets, parameters = self.layout.buckets, self._parameters
        gradients = {index: parameters[index].grad for number in numbers for index in buckets[number].members}
        self.reduction.load(numbers, gradients)
        for number in numbers:
            if self._can_guard and number not in self._awaited:
                self._move_and_guard(number, gradients)

    def _move_and_guard(self, number: int, gradients: Mapping[int, Tensor | None]) -> None:
        self._free_local()
        bucket = self.layout.buckets[number]
        moving = {i: g for i in bucket.members if (g := gradients[i]) is not None and id(g) not in self._aliased}
        for index in moving if process.is_outside_heap(bucket.flat) else aliases.find_not_alone(moving):
            if not bucket.holds(index, moving[index]):
                self._local[index] = moving[index].data
        for index, gradient in moving.items():
            gradient.data = bucket.views[index]
        self._guard(number, moving)

    def _wait_and_move(self) -> dict[int, Tensor]:
        """Makes each awaited gradient that has no alias a view of its bucket, and returns those."""
        self.reduction.wait_for(self._awaited)
        parameters, views = self._parameters, dict[int, Tensor]()
        for number in self._awaited:
            views |= self.layout.buckets[number].views
        moving = {index: gradient for index in views if (gradient := parameters[index].grad) is not None}
        # Parts of one tensor, as `cat` makes them, are no aliases of each other, whichever buckets they are in.
        for index in aliases.find_shared(moving | self._local) - self._local.keys():
            del moving[index]
        for index, gradient in moving.items():
            gradient.data = views[index]
        return moving

    def _unguard_aliased(self) -> bool:
        """A hook may have kept an alias of a gradient, which must show the average as it does under DDP."""
        self._free_local()
        local, self._local = self._local, {}
        buckets = [bucket for number, bucket in enumerate(self.layout.buckets) if number not in self._awaited]
        in_buckets = filter(self.guarded.__contains__, find_aliased(buckets, expected=1))
        aliased = {*local, *(index for index in in_buckets if index not in self._cleared_of_aliases)}
        for index in aliased:
            gradient = guard.touch(self.guarded.pop(index))
            if index in local:
                gradient.data = local[index]  # `complete` copies the average there.
        return bool(aliased)

    def _free_local(self) -> None:
        """Free those that nothing else holds. Autograd holds a gradient until its hook returns."""
        if not self._local:
            return
        unshared = self._local.keys() - aliases.find_shared(self._local)
        if large := list(filter(process.is_outside_heap, [self._local.pop(index) for index in unshared])):
            process.free_in_background(large)

    def _guard(self, number: int, gradients: dict[int, Tensor]) -> None:
        self.guarded |= gradients
        on_touch = partial(self._await_average, weakref.ref(self), number, self.reduction.works[number])
        guard.guard(gradients.values(), on_touch, are_gradients=True)

    @staticmethod
    def _await_average(
        reference: "weakref.ref[PendingGradients]", number: int, works: list[Work], gradient: Tensor
    ) -> None:
        if (self := reference()) is None or self.is_complete:
            wait_for_all(works)
            if self is not None and self._norms is not None and self._norms.follows_reads:
                # The whole bucket has arrived, and following each gradient apart would take many kernels.
                others = [self.guarded[index] for index in self.layout.buckets[number].members if index in self.guarded]
                self._norms.before_read([gradient, *guard.find_guarded_with(gradient, others)])
                precede_other_streams(gradient.device)
            return
        name = next(self.layout.names[index] for index, other in self.guarded.items() if other is gradient)
        raise PacelineError(
            f"the gradient of {name} was read during backward while it was being averaged. "
            "Read each gradient in its own register_post_accumulate_grad_hook, or after backward."
        )
