"""Makes each parameter's `.grad` show the average that a reduction is computing, and makes its readers wait for it."""

import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from paceline._torch import checks
from paceline.comm.executor import Work
from paceline.engine import guard
from paceline.engine.metadata import NO_GRADIENT, StepMetadata
from paceline.engine.norms import GradientNorms
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.errors import PacelineError
from paceline.exchange.reducer import Reduction
from paceline.runtime import process


class PendingGradients:
    """One backward's gradients, from when they enter their buckets until their averages have been waited for."""

    def __init__(self, reduction: Reduction, parameters: Sequence[Tensor]) -> None:
        self.reduction, self.layout = reduction, reduction.layout
        self.guarded: dict[int, Tensor] = {}
        """By parameter, each `.grad` whose memory is now a view of its bucket."""
        self.is_complete = False
        self._norms: GradientNorms | None = None
        self._parameters = parameters
        self._missing = [len(bucket.members) for bucket in self.layout.buckets]
        self._local: dict[int, Tensor] = {}  # where autograd had put each gradient
        self._can_guard = checks.support().guards
        self._aliased: set[int] = set()
        if self._can_guard:
            self._leave_kept_gradients_alone()
            kept = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
            ours = [view.values for bucket in self.layout.buckets for view in bucket.views.values()] if kept else []
            self._aliased = guard.find_unguardable(kept, own_aliases=ours)

    def is_loaded(self, index: int) -> bool:
        return self.layout.bucket_of[index] in self.reduction.loaded

    def note_arrival(self, index: int) -> bool:
        """Load the parameter's bucket if this was its last gradient to arrive, and return whether it was."""
        number = self.layout.bucket_of[index]
        self._missing[number] -= 1
        if not self._missing[number]:
            self._load(number)
        return not self._missing[number]

    def load_first_part(self, index: int) -> None:
        """A kept gradient may be in the bucket's memory, where autograd is yet to add to it."""
        gradient = self._parameters[index].grad
        if gradient is not None and self.layout.buckets[self.layout.bucket_of[index]].views[index].holds(gradient):
            if not self._can_guard or id(gradient) in self._aliased:
                return
            gradient.data = gradient.data.clone()
        self.reduction.load_first_part(index)

    def load_the_rest(self) -> list[int]:
        """Returns the most urgent parameter of each bucket that was left."""
        rest = [number for number in range(len(self.layout.buckets)) if number not in self.reduction.loaded]
        for number in rest:
            self._load(number)
        return [self.layout.buckets[number].members[0] for number in rest]

    def complete(self, metadata: StepMetadata, warnings: OverlapWarnings, asked_norms: set[float]) -> GradientNorms:
        """Call once every slice has been started. Waits for the gradients that a guard cannot cover."""
        self.is_complete = True
        self._free_local()
        if self._unguard_aliased() or self._aliased:
            warnings.warn_if_repeated(
                "something holds an alias of the gradient of a parameter (.grad.data, a view or a flat buffer), so "
                "backward waits for its average. Drop the alias, or use zero_grad(set_to_none=True)."
            )
        for index, number in self.layout.bucket_of.items():
            if index in self.guarded:
                continue
            parameter, average = self._parameters[index], self.reduction.average_of(index)
            if parameter.grad is None:
                if metadata.merged.arrivals[index] == NO_GRADIENT:
                    continue
                # Only other ranks used the parameter.
                if self._can_guard:
                    parameter.grad = self.guarded[index] = average.data
                    self._guard(index)
                    continue
                parameter.grad = torch.empty_like(average)
            self.reduction.wait_for(number)
            parameter.grad.data.copy_(average)
        present = {index: self._parameters[index].grad for index in self.layout.bucket_of}
        norms = self._norms = GradientNorms(self.reduction.norms, present, asked_norms)
        for index in present.keys() - self.guarded.keys():
            norms.before_read(index)
        return norms

    def is_pending(self, index: int) -> bool:
        """Whether the parameter's `.grad` is the average that is being computed, after any operations queued on it."""
        gradient = self.guarded.get(index)
        return gradient is not None and guard.is_guarded(gradient) and self._parameters[index].grad is gradient

    def is_untouched(self, index: int) -> bool:
        return self.is_pending(index) and guard.is_untouched(self.guarded[index])

    def settle(self) -> None:
        """Wait for every slice, and take the guards off. Updates that read the gradients must be over."""
        self.reduction.wait_for_all()
        if self._norms is not None:
            for index in self.guarded:
                self._norms.before_read(index)
        guard.lift(*self.guarded.values())
        self.guarded.clear()

    def _leave_kept_gradients_alone(self) -> None:
        """If the user has kept an earlier step's gradient, it must not change, so its bucket moves to new memory."""
        for bucket in self.layout.buckets:
            if any(v.count_aliases() and not v.holds(self._parameters[i].grad) for i, v in bucket.views.items()):
                bucket.allocate()

    def _load(self, number: int) -> None:
        self._free_local()
        views = self.layout.buckets[number].views
        gradients = {index: self._parameters[index].grad for index in views}
        self.reduction.load(number, gradients)
        for index, gradient in gradients.items():
            if gradient is not None and self._can_guard and id(gradient) not in self._aliased:
                if not views[index].holds(gradient):
                    self._local[index] = gradient.data
                gradient.data = views[index].values
                self.guarded[index] = gradient
                self._guard(index)

    def _unguard_aliased(self) -> bool:
        """A hook may have kept an alias of a gradient, which must show the average as it does under DDP."""
        local, self._local = self._local, {}
        views = (item for bucket in self.layout.buckets for item in bucket.views.items())
        aliased = {*local, *(index for index, view in views if index in self.guarded and view.count_aliases() > 1)}
        for index in aliased:
            gradient = guard.touch(self.guarded.pop(index))
            if index in local:
                gradient.data = local[index]  # `complete` copies the average there.
        return bool(aliased)

    def _free_local(self) -> None:
        """Free those that nothing else holds. Autograd holds a gradient until its hook returns."""
        unshared = self._local.keys() - guard.find_shared(self._local)
        if large := list(filter(process.is_slow_to_free, [self._local.pop(index) for index in unshared])):
            process.free_in_background(large)

    def _guard(self, index: int) -> None:
        works = self.reduction.works[self.layout.bucket_of[index]]
        guard.guard(
            self.guarded[index], partial(self._await_average, weakref.ref(self), index, works), is_gradient=True
        )

    @staticmethod
    def _await_average(reference: "weakref.ref[PendingGradients]", index: int, works: list[Work]) -> None:
        if (self := reference()) is None or self.is_complete:
            for work in works:
                work.wait()
            if self is not None and self._norms is not None:
                self._norms.before_read(index)
        else:
            raise PacelineError(
                f"the gradient of {self.layout.names[index]} was read during backward while it was being averaged. "
                "Read each gradient in its own register_post_accumulate_grad_hook, or after backward."
            )
