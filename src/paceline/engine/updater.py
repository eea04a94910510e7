"""The update half of the engine: applies the user's optimizer bucket by bucket, as the averages arrive."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import checks
from paceline.comm.executor import SerialExecutor, Work
from paceline.engine import guard, optimizers, partial_step
from paceline.engine.backward import GradientSync
from paceline.engine.early_updates import EarlyUpdateCheck, early_update_error
from paceline.engine.gradients import PendingGradients
from paceline.engine.listener import Listener
from paceline.engine.overlap_warnings import OverlapWarnings, await_update
from paceline.engine.partial_step import Settings, Update
from paceline.engine.policy import UpdatePolicy
from paceline.engine.repeated_updates import RepeatedUpdate, RepeatedUpdates
from paceline.engine.safety import DeferralSafety
from paceline.engine.step import PendingUpdate, Step
from paceline.plan.options import Options


class Updater(Listener):
    """`find_early_optimizer` gives the optimizer whose `step()` follows each backward, if that is known."""

    def __init__(
        self,
        sync: GradientSync,
        executor: SerialExecutor,
        warnings: OverlapWarnings,
        options: Options,
        find_early_optimizer: Callable[[], Optimizer | None],
    ) -> None:
        self._sync, self._parameters, self._executor, self._warnings = sync, sync.parameters, executor, warnings
        self._find_early_optimizer = find_early_optimizer
        self._has_observed_loop = False
        self._repeated: weakref.WeakKeyDictionary[Optimizer, RepeatedUpdates] = weakref.WeakKeyDictionary()
        self.safety = DeferralSafety(sync.parameters, sync.names, warnings)
        self.policy = UpdatePolicy(
            sync.parameters,
            self.safety,
            warnings,
            clips=options.max_grad_norm is not None,
            update_in_backward=options.update_in_backward,
        )

    def settle(self) -> None:
        """Wait for every update, and take all guards off the weights and the optimizer's state."""
        self._settle_weights()
        while self._repeated:
            self._repeated.popitem()[1].close()

    def before_backward(self, previous: Step) -> None:
        if previous.early_check is not None:
            if previous.early_check.updated:
                raise early_update_error("a second backward came before step()")
            self.policy.loop_changes_before_step, previous.early_check = True, None
        self.safety.before_backward(index for update in previous.updates for index in update.parameters)
        self._settle_weights()

    def backward_began(self, step: Step) -> None:
        if step.synchronised and self.policy.update_in_backward and (optimizer := self._find_early_optimizer()):
            early = self.policy.allows_updates_in_backward() and self._has_observed_loop
            self._stop_repeating(optimizer)
            step.early_check = EarlyUpdateCheck(optimizer, self._parameters, updates_early=early)

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        self.safety.gradients_arrived(indices)

    def buckets_sent(self, step: Step, gradients: PendingGradients, numbers: Sequence[int]) -> None:
        if (check := step.early_check) is None or not check.updates_early:
            return
        for number in numbers:
            members = gradients.layout.buckets[number].members
            if updates := self.policy.choose(check.optimizer, gradients, members, check.settings):
                self._sync.consistency.take_digest()
                check.updated.update(updates)
                gradients.check_aliases_early(number)
                self._launch(step, gradients, number, updates, check.optimizer, check.settings)

    def before_step(self, optimizer: Optimizer) -> None:
        """Call once the gradients that `step()` will use have been computed."""
        step = self._sync.step
        if step.early_check is not None and step.early_check.optimizer is not optimizer:
            if step.early_check.updated:
                raise early_update_error("another optimizer's step() followed backward")
            step.early_check = None
        if step.updates_in_backward:
            return
        # Another optimizer's updates, of other parameters, can stay pending.
        pending = {index for update in step.updates for index in update.parameters}
        if pending and {id(self._parameters[i]) for i in pending}.isdisjoint(partial_step.record_settings(optimizer)):
            self.safety.end_probes(pending)
        else:
            self._settle_weights()

    @contextmanager
    def deferring(self, optimizer: Optimizer) -> Iterator[Set[int]]:
        """Start the updates that can be deferred. Yields their parameters' ids, and the block must do the others."""
        step = self._sync.step
        gradients, check = step.sent_gradients, step.early_check
        if check is not None:
            self._has_observed_loop = True
            self.policy.loop_changes_before_step |= not check.found_no_change(gradients)
        step.defers = step.defers or self.policy.allows_deferral(step)
        launched, step.early_check = check.updated if check else set(), None
        deferred: Set[int] = {id(self._parameters[index]) for index in launched}
        if step.defers and gradients is not None:
            deferred = self._defer(step, gradients, optimizer, launched) | deferred
            if not launched:
                gradients.settle_buckets(gradients.reduction.early_buckets)
        else:
            self._stop_repeating(optimizer)
        if not step.updates:
            step.settle_gradients()
        yield deferred
        if step.defers:
            self.safety.begin_probes()

    def before_whole_step(self, optimizer: Optimizer) -> None:
        """In place of `deferring`, for an optimizer that must see all parameters at once."""
        if checks.support().partial_steps:
            self._warnings.warn_once(
                f"{type(optimizer).__name__} is not known to update each parameter by itself, so step() waits for all "
                "gradients. If it does, pass its class to paceline.declare_independent, to overlap forward too."
            )
        self._sync.step.early_check = None
        self.settle()
        self._sync.step.settle_gradients()
        self._sync.step.wait_for_vote()

    def _settle_weights(self) -> None:
        self._sync.step.settle_updates()
        self.safety.end_probes()

    def _stop_repeating(self, optimizer: Optimizer) -> None:
        """For any updates of the optimizer's parameters, which must not be pending."""
        for other, repeated in list(self._repeated.items()) if self._repeated else ():
            ids = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
            if other is optimizer or not repeated.ids.isdisjoint(ids):
                self._repeated.pop(other).close()

    def _defer(self, step: Step, gradients: PendingGradients, optimizer: Optimizer, done: set[int]) -> Set[int]:
        """Returns the ids of the parameters whose updates it has launched."""
        snapshot, settings = partial_step.snapshot(optimizer), partial_step.record_settings(optimizer)
        if optimizer not in self._repeated or not self._repeated[optimizer].hold(optimizer, gradients):
            self._stop_repeating(optimizer)
            updates = self.policy.choose_deferred(optimizer, gradients, settings, done)
            by_bucket: defaultdict[int, dict[int, Update]] = defaultdict(dict)
            for index, update in updates.items():
                by_bucket[gradients.layout.bucket_of[index]][index] = update
            late = (index for index in gradients.layout.bucket_of.keys() - updates.keys() if gradients.is_late(index))
            others = [self._parameters[index] for index in late if id(self._parameters[index]) in settings]
            if done or not updates or not self._can_repeat(optimizer, others):
                for number in sorted(by_bucket):
                    self._launch(step, gradients, number, by_bucket[number], snapshot, settings)
                return {id(update.parameter) for update in updates.values()}
            self._repeated[optimizer] = RepeatedUpdates(
                optimizer, gradients, by_bucket, others, settings, self._warnings
            )
        repeated = self._repeated[optimizer]
        for part in repeated.parts:
            self._launch_again(step, gradients, part, snapshot, settings, shares_guard=repeated.shares_guards)
        return repeated.ids

    def _can_repeat(self, optimizer: Optimizer, not_deferred: Sequence[Tensor]) -> bool:
        """Whether all that would gain from it are deferred, and need no more than their weights to be guarded."""
        if not optimizers.is_torchs(optimizer) or self.safety.found_state_dicts or self.policy.update_in_backward:
            return False
        return all(parameter.grad is None for parameter in not_deferred)

    def _launch(
        self,
        step: Step,
        gradients: PendingGradients,
        number: int,
        updates: dict[int, Update],
        optimizer: Optimizer,
        settings: Mapping[int, Settings],
    ) -> None:
        """Queue the updates behind their bucket's exchange, and guard every tensor that they use."""
        states = {index: update.state_tensors() for index, update in updates.items()}  # before an update can rebind any
        queued = guard.take_queued(gradients.guarded[index] for index in updates)
        run = partial(partial_step.run_once, list(updates.values()), optimizer, settings, queued)
        work = self._submit(step, gradients, number, run)
        on_touch = partial(await_update, work, self._warnings)
        guarded = []
        for index, state in states.items():
            guarded += (own := [*self.safety.names_of(index), gradients.guarded[index], *state])
            if step.early_check is None:
                guard.guard(own, on_touch)
            else:
                step.early_check.watch(self._sync.names[index], own, on_touch)
        step.updates.append(PendingUpdate(work, list(updates), guarded, run))

    def _launch_again(
        self,
        step: Step,
        gradients: PendingGradients,
        part: RepeatedUpdate,
        optimizer: Optimizer,
        settings: Mapping[int, Settings],
        *,
        shares_guard: bool,
    ) -> None:
        averages, weights = [gradients.guarded[index] for index in part.indices], part.step.parameters
        run = partial(part.step.run, optimizer, settings, guard.take_queued(averages))
        work = part.state_guard.work = self._submit(step, gradients, part.bucket, run)
        on_touch = partial(await_update, work, self._warnings)
        guard.guard(averages if shares_guard else [*averages, *weights], on_touch)
        shared = guard.SharedGuard(weights, on_touch) if shares_guard else None
        step.updates.append(PendingUpdate(work, part.indices, [*weights, *averages], run, shared))

    def _submit(self, step: Step, gradients: PendingGradients, number: int, run: Callable[[], None]) -> Work:
        after = [*gradients.reduction.works[number], *([] if step.vote is None else [step.vote.work])]
        return self._executor.submit(run, self._sync.names[gradients.layout.buckets[number].members[0]], after)
