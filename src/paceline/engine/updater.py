"""The update half of the engine: applies the user's optimizer bucket by bucket, as the averages arrive."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch.optim import Optimizer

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


class Updater(Listener):
    def __init__(
        self,
        optimizer: Optimizer,
        sync: GradientSync,
        executor: SerialExecutor,
        warnings: OverlapWarnings,
        *,
        updates_independently: bool,
        max_grad_norm: float | None,
        update_in_backward: bool,
    ) -> None:
        self._optimizer, self._sync, self._parameters = optimizer, sync, sync.parameters
        self._executor, self._warnings, self._max_grad_norm = executor, warnings, max_grad_norm
        self.safety = DeferralSafety(sync.parameters, sync.names, warnings)
        self.policy = UpdatePolicy(
            optimizer,
            sync.parameters,
            self.safety,
            warnings,
            updates_independently=updates_independently,
            clips=max_grad_norm is not None,
            update_in_backward=update_in_backward,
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
        if step.synchronised and self.policy.update_in_backward:
            early = self.policy.allows_updates_in_backward()
            step.early_check = EarlyUpdateCheck(self._optimizer, self._parameters, updates_early=early)

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        self.safety.gradients_arrived(indices)

    def bucket_sent(self, step: Step, gradients: PendingGradients, number: int) -> None:
        if (check := step.early_check) is None or not check.updates_early:
            return
        if updates := self.policy.choose(gradients, gradients.layout.buckets[number].members, check.settings):
            self._sync.consistency.take_digest()
            check.updated.update(updates)
            self._launch(step, gradients, number, updates, self._optimizer)

    def before_step(self) -> None:
        """Call once the gradients that `step()` will use have been computed."""
        if not self._sync.step.updates_in_backward:
            self.settle()
        if self._max_grad_norm is not None:
            self._clip(self._max_grad_norm)
        self._sync.before_optimizer_step()

    def step(self) -> None:
        """Start the updates that can be deferred, and apply the others now."""
        step = self._sync.step
        gradients, check = step.sent_gradients, step.early_check
        if check is not None and not check.found_no_change(self._optimizer, gradients):
            self.policy.loop_changes_before_step = True
        defers = self.policy.allows_deferral(step)
        launched, step.early_check = check.updated if check else set(), None
        if defers and gradients is not None:
            by_bucket: defaultdict[int, dict[int, Update]] = defaultdict(dict)
            for index, update in self.policy.choose_deferred(gradients, launched).items():
                by_bucket[gradients.layout.bucket_of[index]][index] = update
                launched.add(index)
            optimizer = partial_step.snapshot(self._optimizer)
            for number in sorted(by_bucket):
                self._launch(step, gradients, number, by_bucket[number], optimizer)
        if not launched:
            self._sync.settle()
        left_out = {id(self._parameters[index]) for index in launched}
        partial_step.step_all_but(self._optimizer, left_out, before_updating=step.wait_for_vote)
        if defers:
            self.safety.begin_probes()

    def before_whole_step(self) -> None:
        """In place of `step`, for an optimizer that must see all parameters at once."""
        self._sync.step.early_check = None
        self.policy.allows_deferral(self._sync.step)  # It says why not.
        self._sync.settle()
        self._sync.step.wait_for_vote()

    def _launch(
        self, step: Step, gradients: PendingGradients, number: int, updates: dict[int, Update], optimizer: Optimizer
    ) -> None:
        """Queue the updates behind their bucket's exchange, and guard every tensor that they use."""
        names = self._sync.names
        batch = [update._replace(queued=guard.take_queued(gradients.guarded[i])) for i, update in updates.items()]
        after = [*gradients.reduction.works[number], *([] if step.vote is None else [step.vote.work])]
        work = self._executor.submit(partial(partial_step.apply, optimizer, batch), names[min(updates)], after)
        on_touch = partial(await_update, work, self._warnings)
        guarded = []
        for index, update in updates.items():
            for tensor in (*self.safety.names_of(index), gradients.guarded[index], *update.state.values()):
                guarded.append(tensor)
                if step.early_check is None:
                    guard.guard(tensor, on_touch)
                else:
                    step.early_check.watch(names[index], tensor, on_touch)
        step.updates.append(PendingUpdate(work, list(updates), guarded, (optimizer, batch)))

    def _clip(self, max_norm: float) -> None:
        with guard.bypassed():
            parameters = [p for group in self._optimizer.param_groups for p in group["params"] if p.grad is not None]
            gradients = [parameter.grad for parameter in parameters]
        norm = torch.nn.utils.get_total_norm(gradients)
        # GradScaler leaves unscaling to a fused optimizer, and tells it the scale in this attribute.
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            norm = norm / scale
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        vars(self._optimizer)["grad_norm"] = norm


def await_update(work: Work, warnings: OverlapWarnings) -> None:
    if not work.is_done():
        warn_of_reader(warnings)
    work.wait()
