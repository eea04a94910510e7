"""The update half of the engine: applies the user's optimizer bucket by bucket, as the averages arrive."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch.optim import Optimizer

from paceline._torch import checks
from paceline.comm.executor import SerialExecutor, Work
from paceline.engine import guard, partial_step
from paceline.engine.backward import GradientSync, Listener
from paceline.engine.early_updates import EarlyUpdateCheck, early_update_error
from paceline.engine.gradients import PendingGradients
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.engine.partial_step import Update
from paceline.engine.policy import UpdatePolicy
from paceline.engine.safety import DeferralSafety, warn_of_reader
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
        self._sync.step.settle_updates()
        self.safety.end_probes()

    def before_backward(self, previous: Step) -> None:
        if previous.early_check is not None:
            if previous.early_check.updated:
                raise early_update_error("a second backward came before step()")
            self.policy.loop_changes_before_step, previous.early_check = True, None
        self.safety.before_backward()
        self.settle()

    def backward_began(self, step: Step) -> None:
        if step.synchronised and self.policy.update_in_backward and (optimizer := self._find_early_optimizer()):
            early = self.policy.allows_updates_in_backward() and self._has_observed_loop
            step.early_check = EarlyUpdateCheck(optimizer, self._parameters, updates_early=early)

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        self.safety.gradients_arrived(indices)

    def bucket_sent(self, step: Step, gradients: PendingGradients, number: int) -> None:
        if (check := step.early_check) is None or not check.updates_early:
            return
        members = gradients.layout.buckets[number].members
        if updates := self.policy.choose(check.optimizer, gradients, members, check.settings):
            self._sync.consistency.take_digest()
            check.updated.update(updates)
            self._launch(step, gradients, number, updates, check.optimizer)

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
            self.settle()

    @contextmanager
    def deferring(self, optimizer: Optimizer) -> Iterator[set[int]]:
        """Start the updates that can be deferred. Yields their parameters' ids, and the block must do the others."""
        step = self._sync.step
        gradients, check = step.sent_gradients, step.early_check
        if check is not None:
            self._has_observed_loop = True
            self.policy.loop_changes_before_step |= not check.found_no_change(gradients)
        step.defers = step.defers or self.policy.allows_deferral(step)
        launched, step.early_check = check.updated if check else set(), None
        if step.defers and gradients is not None:
            by_bucket: defaultdict[int, dict[int, Update]] = defaultdict(dict)
            for index, update in self.policy.choose_deferred(optimizer, gradients, launched).items():
                by_bucket[gradients.layout.bucket_of[index]][index] = update
                launched.add(index)
            snapshot = partial_step.snapshot(optimizer)
            for number in sorted(by_bucket):
                self._launch(step, gradients, number, by_bucket[number], snapshot)
        if not step.updates:
            self._sync.settle()
        yield {id(self._parameters[index]) for index in launched}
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
        self._sync.settle()
        self._sync.step.wait_for_vote()

    def _launch(
        self, step: Step, gradients: PendingGradients, number: int, updates: dict[int, Update], optimizer: Optimizer
    ) -> None:
        """Queue the updates behind their bucket's exchange, and guard every tensor that they use."""
        names = self._sync.names
        batch = [update._replace(queued=guard.take_queued(gradients.guarded[i])) for i, update in updates.items()]
        states = {index: update.state_tensors() for index, update in updates.items()}  # before an update can rebind any
        after = [*gradients.reduction.works[number], *([] if step.vote is None else [step.vote.work])]
        work = self._executor.submit(partial(partial_step.apply, optimizer, batch), names[min(updates)], after)
        on_touch = partial(await_update, work, self._warnings)
        guarded = []
        for index, state in states.items():
            for tensor in (*self.safety.names_of(index), gradients.guarded[index], *state):
                guarded.append(tensor)
                if step.early_check is None:
                    guard.guard(tensor, on_touch)
                else:
                    step.early_check.watch(names[index], tensor, on_touch)
        step.updates.append(PendingUpdate(work, list(updates), guarded, (optimizer, batch)))


def await_update(work: Work, warnings: OverlapWarnings) -> None:
    if not work.is_done():
        warn_of_reader(warnings)
    work.wait()
