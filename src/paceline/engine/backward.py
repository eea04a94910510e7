"""The backward half of the engine: hands each gradient to the reducer. All are sent before backward returns."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline import _torch, telemetry
from paceline._torch import checks, patches
from paceline.comm import streams
from paceline.comm.communicator import Communicator
from paceline.comm.streams import DeviceEvent
from paceline.engine import guard
from paceline.engine.buffers import Buffers, shapes_of
from paceline.engine.consistency import ConsistencyCheck
from paceline.engine.gradients import PendingGradients
from paceline.engine.hooks import GradientHooks, RunningBackward, find_call_site
from paceline.engine.listener import Listener
from paceline.engine.members import Members, sparse_gradient_error
from paceline.engine.metadata import KEPT_GRADIENT, NO_GRADIENT, ONLY_SOME_RANKS, Invariants, StepMetadata, StepVote
from paceline.engine.overlap import Overlap, OverlapPolicy
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.engine.step import Step
from paceline.errors import PacelineError
from paceline.exchange.reducer import Reducer
from paceline.exchange.selector import ExchangeSelector
from paceline.plan.options import Options
from paceline.runtime.collectives import checksum

_READ_IN_BACKWARD = (
    "a hook reads other parameters' gradients during backward, so they are sent after it. "
    "Read each in its own register_post_accumulate_grad_hook, or after backward."
)
_REENTRANT = "reentrant checkpointing makes gradients wait for the end of backward. Pass use_reentrant=False."
_UNEVEN_GRAPHS = (
    "ranks run different layers beside SyncBatchNorm, so on NCCL gradients wait for the end of backward. "
    "Run the same layers on every rank, or use plain BatchNorm."
)
_REFROZEN = "after a change of requires_grad, the next backward sends its gradients only at its end. Change it rarely."
_BUFFER_ROUNDING = 1e-5


class GradientSync:
    """`should_average` is asked as each backward begins. If it says no, gradients only accumulate on this rank."""

    def __init__(
        self,
        members: Members,
        comm: Communicator,
        options: Options,
        warnings: OverlapWarnings,
        should_average: Callable[[], bool],
        *,
        sends_buffers: bool,
    ) -> None:
        self.names, self.parameters, self.group = members.names, members.parameters, members.group
        self.listeners: list[Listener] = []
        self.step = Step(DeviceEvent(comm.device))
        self._comm, self._warnings, self._should_average = comm, warnings, should_average
        self._control = comm.control
        self._on_device = comm.open_light_channel("buffers")  # for the norms too
        self.buffers = Buffers(members, comm, self._on_device, follow_backward=sends_buffers)
        self.consistency = ConsistencyCheck(self.parameters, self.names, self._control, comm.world_size)
        self.hooks = GradientHooks(self.parameters, self.names, self._on_new_task, self._on_trigger)
        modules = list(members.modules.values())
        self._selector = ExchangeSelector(comm, self.parameters, self.names, modules, options, warnings)
        self._reducer = Reducer(self._selector)
        self.has_tied_embeddings = bool(self._selector.tied.wanted)
        starts_nccl = comm.uses_nccl or self._selector.context.topology.within_host is not None
        self._shares_nccl = starts_nccl and any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        self._overlap = OverlapPolicy(comm, self.parameters)

        # What earlier steps have shown.
        self._optimizer_steps = 0
        self._trainable: list[bool] = []
        self._agreed: tuple[object, int] = None, 0  # which parameters are trainable and the buffers' shapes; checksum
        self._sends_late = False
        self._last_metadata: StepMetadata | None = None  # of the last synchronised backward, until the next
        self._selector_has_learned = False  # from that
        self._awaiting_vote: Step | None = None  # that backward, until this rank goes on from it
        self._last_vote: StepVote | None = None
        self._norm_orders: list[float] = []  # that the loop has asked for
        self._has_stepped = False

    def settle(self) -> None:
        """Wait for the last backward's averages and buffers. Never starts a collective."""
        self.step.settle_gradients()
        self.buffers.settle()

    def before_optimizer_step(self) -> None:
        """The optimizer is about to use the last backward's gradients."""
        follows_backward = self.step.sent_gradients is not None and self._awaiting_vote is not None
        all_hooks_ran = follows_backward and len(self.step.arrivals) == len(self._reducer.active)
        self.hooks.check_parameters_unchanged(all_hooks_ran=all_hooks_ran)
        if not follows_backward:
            self.hooks.check_still_attached()
        if self._trainable:  # Before the first backward, torch.distributed.checkpoint steps only to make the state.
            self._optimizer_steps += 1
        self.step.close_norms()
        self.step.vote = self._vote(steps=True) or self.step.vote
        self.consistency.take_digest()

    def settled_selector(self) -> ExchangeSelector:
        """With all that the ranks know of the last step taken in, so that every rank's is in the same state."""
        self._teach_selector()
        return self._selector

    def hook_tied_embeddings(self, loss: Tensor) -> list[RemovableHandle]:
        """Call just before a backward of this loss, and remove the hooks after it."""
        with guard.bypassed():
            return self.hooks.hook_first_parts(loss, self._selector.tied.wanted, self._on_first_part)

    def close(self) -> None:
        """Stop averaging. Nothing may be pending."""
        self.hooks.close()
        self._reducer.close()
        self.buffers.stop_watching()
        while self.listeners:  # They refer to this object, and the cycle would keep the buckets' memory.
            self.listeners.pop().close()
        self._comm.close()

    # The start of a backward

    def _on_new_task(self) -> None:
        if not self.step.in_backward:
            self._begin()
        elif self.step.synchronised and self.step.running and self.step.running.is_nested():
            self._send_late(_REENTRANT)

    def _begin(self) -> None:
        self._check_previous(self.step)
        self.step.close_norms()
        if streams.is_capturing_graph(self._comm.device):
            raise PacelineError("paceline cannot run within a CUDA graph. Capture no backward, or use torch's DDP.")
        if _torch.is_in_compiled_autograd():
            raise PacelineError(
                "paceline cannot average gradients under compiled autograd, which reorders their hooks. "
                "Set torch._dynamo.config.compiled_autograd = False. torch.compile still compiles the model's backward."
            )
        if synchronised := self._should_average():
            self._vote(steps=False)
        self.buffers.stop_watching()
        self._selector.tied.forget_parts()
        for listener in self.listeners:
            listener.before_backward(self.step)
        self.settle()
        step = self.step = Step(DeviceEvent(self._comm.device), synchronised=synchronised)
        for listener in self.listeners:
            listener.backward_began(step)
        if synchronised:
            step.loss_scale, step.call_site = patches.current_loss_scale(), find_call_site()
            self._learn_from_last_step()
            self.consistency.begin_backward()
            self._comm.watchdog.begin_step()
            self._notice_freezing()
            if self._reducer.layout is not None:
                self._begin_reduction(step, self._reducer.layout.priorities)
        if synchronised and not self._sends_late:
            nobody_reads = checks.support().guards and not any(
                listener.needs_local_gradients for listener in self.listeners
            )
            self._reducer.begin_capture(step.gradients.reduction if step.gradients and nobody_reads else None)
        else:
            self._reducer.end_capture()
        step.running = RunningBackward(self._end)

    def _check_previous(self, previous: Step) -> None:
        if previous.running is not None:  # An exception ended it.
            if previous.gradients is not None and previous.gradients.reduction.sendable:
                raise PacelineError(
                    "an exception ended the last backward after some of its gradients were sent, so the ranks are out "
                    "of step. Restart the job. To be able to retry a backward, run it under model.no_sync()."
                )
            previous.gradients = None
            self.hooks.take_arrivals()
            self._stop_watching_reads()

    def _vote(self, *, steps: bool) -> StepVote | None:
        step, self._awaiting_vote = self._awaiting_vote, None
        if step is None:
            return None
        self._last_vote = StepVote(self._control, steps=steps, norm_orders=step.asked_norms, call_site=step.call_site)
        self._comm.watchdog.vote(self._last_vote.work)
        return self._last_vote

    def _learn_from_last_step(self) -> None:
        if self._last_vote is not None:
            stepped, asked = self._last_vote.wait()
            self._has_stepped |= stepped
            self._norm_orders = sorted({*self._norm_orders, *asked})
        if self._last_metadata is None or self._reducer.layout is None:
            return
        merged = self._last_metadata.merged
        self._check_invariants(self._last_metadata)
        if "gradient_order" in merged.differing:
            self._send_late(_UNEVEN_GRAPHS)
        self._teach_selector()
        self._last_metadata = None
        self._overlap.cores.learn(merged.idle_share)
        self._reducer.plan_next_step(merged.timing, reduces_first=bool(self._norm_orders))

    def _teach_selector(self) -> None:
        if self._last_metadata is not None and not self._selector_has_learned:
            self._selector_has_learned = True
            self._selector.learn(self._last_metadata.merged.for_exchanges, self._reducer.active)

    def _notice_freezing(self) -> None:
        with guard.bypassed():
            trainable = list(map(attrgetter("requires_grad"), self.parameters))
        if trainable != self._trainable:
            if self._reducer.layout is not None:
                self._warnings.warn_once(_REFROZEN)
            self._trainable = trainable
            self._reducer.restrict({index for index, is_trainable in enumerate(trainable) if is_trainable})
            self.hooks.set_triggers(self._reducer.active)

    def _begin_reduction(self, step: Step, arrivals: Sequence[int]) -> PendingGradients:
        """Forward first needs the weights whose gradients backward yields last, so arrivals serve as priorities."""
        # The first step measures norms unasked, so that a resumed run clips by the same bits as one that never stopped.
        orders = self._norm_orders if self._has_stepped else sorted({2.0, *self._norm_orders})
        with guard.bypassed():
            reduction = self._reducer.begin(arrivals, loss_scale=step.loss_scale, norm_orders=orders)
        buckets = reduction.layout.buckets
        numbers = range(len(buckets)) if reduction.is_timed else reduction.layout.trigger_buckets
        step.overlap = self._overlap.choose(reduction, may_update_early=step.early_check is not None)
        self.hooks.set_triggers(set() if step.overlap is Overlap.NONE else {buckets[n].members[0] for n in numbers})
        step.gradients = PendingGradients(reduction, self.parameters, step.overlap.find_awaitable(reduction))
        return step.gradients

    # During a backward

    def _on_first_part(self, index: int, part: Tensor) -> None:
        self._on_new_task()
        step = self.step
        if step.running is None or not step.synchronised or index in step.arrivals or not self._trainable[index]:
            return
        self._selector.tied.offer(index, part)
        if step.gradients is not None and not self._sends_late:
            step.gradients.load_first_part(index)
            self._note_ready(step, [index])
            self._send(step, step.gradients)

    def _on_trigger(self) -> None:
        step = self.step
        if step.running is None:
            return
        arrivals, gradients = self._take_arrivals(step), step.gradients
        if not arrivals or not step.synchronised:
            return
        if gradients is None:  # This backward only observes the order, and whether hooks read earlier gradients.
            self._note_ready(step, arrivals[-1:])
            gradient = self.parameters[arrivals[-1]].grad
            if not self._sends_late and gradient is not None and checks.support().guards:
                guard.guard([gradient], lambda _: self._send_late(_READ_IN_BACKWARD), are_gradients=True)
        elif not self._sends_late:
            self._note_ready(step, gradients.load_ready(arrivals, step.arrivals.keys()))
            self._send(step, gradients)

    def _note_ready(self, step: Step, indices: Iterable[int]) -> None:
        if step.gradients is None or step.gradients.reduction.is_timed:
            step.ready = dict.fromkeys(indices, DeviceEvent(self._comm.device)) | step.ready

    def _send(self, step: Step, gradients: PendingGradients) -> None:
        if numbers := gradients.reduction.send():
            for listener in self.listeners:
                listener.buckets_sent(step, gradients, numbers)

    def _take_arrivals(self, step: Step) -> list[int]:
        """The parameters that have got their first gradient of this backward since the last call."""
        new, arrivals, parameters, order = [], self.hooks.take_arrivals(), self.parameters, step.arrivals
        for index in arrivals:
            parameter = parameters[index]
            if (gradient := parameter.grad) is None or not parameter.requires_grad:
                continue
            if gradient.layout is not torch.strided:
                raise sparse_gradient_error(self.names[index])
            if index not in order:
                order[index] = len(order) + 1
                new.append(index)
            elif step.gradients is not None and step.gradients.is_loaded(index):
                raise PacelineError(f"{self.names[index]} got a gradient after its first was sent: {_REENTRANT}")
        for listener in self.listeners:
            listener.gradients_arrived(arrivals)
        return new

    def _send_late(self, reason: str) -> None:
        """From now on, send nothing before the end of backward."""
        self._sends_late = True
        self._reducer.end_capture()
        self._warnings.warn_once(reason)

    def _stop_watching_reads(self) -> None:
        guard.lift(parameter.grad for parameter in self.parameters if parameter.grad is not None)

    # The end of a backward

    def _end(self) -> None:
        step = self.step
        running, step.running = step.running, None
        if running is None:
            return
        self._take_arrivals(step)
        if step.synchronised:
            if running.is_nested():
                self._send_late(_REENTRANT)
            with guard.bypassed():
                self._send_the_rest(step)
            self._reducer.end_capture()
        telemetry.record("backward", "", step.began_seconds)  # before a recorder hears that the step has ended
        if step.gradients is not None:
            telemetry.count_step()
            for listener in self.listeners:
                listener.backward_ended(step.gradients)

    def _send_the_rest(self, step: Step) -> None:
        gradients = step.gradients
        arrivals = [
            NO_GRADIENT if parameter.grad is None else step.arrivals.get(index, KEPT_GRADIENT)
            for index, parameter in enumerate(self.parameters)
        ]
        if gradients is None:
            self._note_ready(step, (index for index in range(len(self.parameters)) if index not in step.arrivals))
            self._stop_watching_reads()
        else:
            self._note_ready(step, gradients.load_the_rest())
            gradients.reduction.send()

        buffers = self.buffers.due_after_backward()
        model = self._trainable, shapes_of(buffers)
        is_agreed = model == self._agreed[0]
        model_checksum = self._agreed[1] if is_agreed else checksum(model)
        metadata = self._send_metadata(step, model_checksum, arrivals)
        if not is_agreed:
            # Messages of different sizes would abort the process, so nothing new is sent before all agree on it.
            self._check_invariants(metadata)
            self._agreed = model, model_checksum
        self.buffers.send_after_backward(buffers, model[1])
        if gradients is None:
            self._teach_selector()
            gradients = self._begin_reduction(step, list(map(int, metadata.merged.arrivals)))
            gradients.load_the_rest()
            gradients.reduction.send()
        self._reducer.finish(gradients.reduction, self._on_device)
        self._selector.tied.forget_parts()
        self._reducer.measure_later(gradients.reduction, step.began, step.ready)
        step.norms = gradients.complete(metadata, self._warnings, step.asked_norms)
        if step.overlap is Overlap.NONE:
            gradients.reduction.wait_for_all()
        self._awaiting_vote = step

    def _send_metadata(self, step: Step, model_checksum: int, arrivals: list[int]) -> StepMetadata:
        backward_seconds = step.began.seconds_until_now() if self._selector.needs_backward_seconds else 0.0
        metadata = StepMetadata(
            self._control,
            invariants=Invariants(
                model=model_checksum,
                gradient_order=checksum((arrivals, self._sends_late)) if self._shares_nccl else 0,
                optimizer_steps=self._optimizer_steps,
            ),
            buffer_writes=self.buffers.take_writes(),
            arrivals=arrivals,
            timing=self._reducer.latest_timing(),
            idle_share=self._overlap.cores.measure_step(),
            for_exchanges=self._selector.metadata(backward_seconds),
        )
        self._last_metadata, self._selector_has_learned = metadata, False
        self._comm.watchdog.end_step(metadata.work)
        return metadata

    def _check_invariants(self, metadata: StepMetadata) -> None:
        if "model" in metadata.merged.differing:
            raise PacelineError(
                f"the workers' models have come to differ in step {telemetry.steps + 1}: in which parameters are "
                "frozen, or in the shape of a buffer. Make such a change on every rank, in the same step."
            )
        if "optimizer_steps" in metadata.merged.differing:
            raise PacelineError(
                "the ranks are out of step: they came to the same backward after different numbers of step() calls. "
                + ONLY_SOME_RANKS
            )
        if metadata.merged.buffer_spread > _BUFFER_ROUNDING:
            raise PacelineError(
                f"the loop wrote to {', '.join(metadata.buffer_writes.read[:3]) or 'a buffer'} after backward, with "
                "different values on different ranks, and the next forward read it. Write the same value on every "
                "rank, or write it in forward, where rank 0's wins. To let it differ, put it on DDP's ignore list."
            )
