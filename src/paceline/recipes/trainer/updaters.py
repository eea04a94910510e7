"""The optimizer and the schedule, and the two updaters that apply them: `parallelize` and the key-value store.

The defaults are those of Goyal et al., "Accurate, Large Minibatch SGD" (2017).
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from paceline import kvstore, telemetry
from paceline.comm.streams import DeviceEvent
from paceline.engine import guard, parallelize, synchronize
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.engine.registry import engine_of
from paceline.engine.safety import DeferralSafety
from paceline.recipes import TrainingOptions
from paceline.recipes.task import Multipliers, Task
from paceline.recipes.trainer.progress import Progress, print_progress
from paceline.recording.recorder import Recorder
from paceline.runtime import process, sitehook
from paceline.runtime.collectives import broadcast, gather_json
from paceline.runtime.job import Job
from paceline.schedules import CosineScheduler, MultiFactorScheduler, PolyScheduler, Schedule

_SETTLING_STEPS = 5  # while the engine tunes its channels
_TRIAL_STEPS = 16


class Updater(Protocol):
    """Making one is a collective, which leaves every rank with rank 0's weights."""

    def backward(self, loss: Tensor, examples: int, *, last: bool) -> None:
        """Add the gradient of a micro-batch's mean loss. The `last` of a batch starts sending the sum."""

    def step(self) -> None:
        """Start the update, which may still be under way on return. Whatever reads a weight waits for it."""

    def finish(self) -> None:
        """Every rank calls it. Afterwards nothing is under way, and all have the same weights and buffers."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Settings such as the rate stay those of this job's flags."""


def make_optimizer(task: Task, options: TrainingOptions) -> Optimizer:
    """Each group's rate is to be set to the schedule's times its "lr_mult"."""
    alike: defaultdict[Multipliers, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in trained_parameters(task).items():
        alike[task.multipliers(name, parameter)].append(parameter)
    groups = [
        {"params": members, "lr_mult": lr, "weight_decay": wd * options.wd} for (lr, wd), members in alike.items()
    ]
    if options.optimizer == "adam":
        return Adam(groups, betas=(options.mom, 0.999))
    return SGD(groups, momentum=options.mom, nesterov=options.optimizer == "nag" and options.mom > 0)


def choose_dtype(options: TrainingOptions, device: torch.device) -> torch.dtype:
    """Of forward's arithmetic. The weights and their gradients are always float32."""
    if options.dtype:
        named: torch.dtype = getattr(torch, options.dtype)
        return named
    if device.type != "cuda":
        return torch.float32
    # The oldest card decides, since ranks that scale their loss cannot average with ranks that do not.
    if all(gather_json(torch.cuda.is_bf16_supported(including_emulation=False))):
        return torch.bfloat16
    return torch.float32 if options.updates_on_store else torch.float16


def trained_parameters(task: Task) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in task.predictor.model.named_parameters() if parameter.requires_grad}


def make_schedule(options: TrainingOptions, examples_per_update: float, updates_per_epoch: int) -> Schedule:
    """A batch over the reference warms up, from the rate that the reference batch would have had."""
    scale = examples_per_update / options.reference_batch_size
    peak = options.lr or (options.adam_rate if options.optimizer == "adam" else options.reference_rate * scale)
    warmup_epochs = options.default_warmup_epochs(scale) if options.warmup_epochs is None else options.warmup_epochs
    # One past the last update, whose rate would otherwise be 0.
    end = options.num_epochs * updates_per_epoch + 1
    if options.lr_step_epochs == "pow2":
        family: Callable[..., Schedule] = partial(PolyScheduler, end)
    elif options.lr_step_epochs == "cosine":
        family = partial(CosineScheduler, end)
    else:
        factor = 0.1 if options.lr_factor is None else options.lr_factor
        family = partial(MultiFactorScheduler, [epoch * updates_per_epoch for epoch in options.step_epochs], factor)
    return family(
        base_lr=peak,
        warmup_steps=round(warmup_epochs * updates_per_epoch),
        warmup_begin_lr=peak / (scale if scale > 1 else 10),
        warmup_mode=options.warmup_strategy,
    )


class EngineUpdater(Updater):
    """Updates by `parallelize`: every rank applies the optimizer to the averaged gradient."""

    def __init__(
        self, job: Job, task: Task, options: TrainingOptions, progress: Progress, schedule: Schedule, dtype: torch.dtype
    ) -> None:
        model, self._optimizer = parallelize(
            task.predictor.model,
            make_optimizer(task, options),
            compression=options.codec,
            compression_ratio=options.compression_ratio,
            factors=True,
            max_grad_norm=options.max_grad_norm,
        )
        self._engine = engine_of(model)
        self._scaler = torch.amp.GradScaler(job.device.type, enabled=dtype == torch.float16)
        self._device, self._schedule, self._updates = job.device, schedule, progress.step
        # The engine takes the mean over ranks, whose shares of the batch may differ.
        self._mean_share = progress.global_batch_size / job.world_size
        may_update_early = not self._scaler.is_enabled() and options.max_grad_norm is None
        self._trial = EarlyUpdateTrial() if may_update_early else None
        self._accumulating = False

    def backward(self, loss: Tensor, examples: int, *, last: bool) -> None:
        if not self._accumulating:
            # The rate is set first because the engine may begin updating during backward.
            for group in self._optimizer.param_groups:
                group["lr"] = self._schedule(self._updates + 1) * group["lr_mult"]
            self._optimizer.zero_grad()
        self._accumulating = not last
        if last and self._trial:
            self._engine.set_update_in_backward(self._trial.updates_early(DeviceEvent(self._device)))
        with nullcontext() if last else self._optimizer.no_sync():  # type: ignore[attr-defined]
            self._scaler.scale(loss * (examples / self._mean_share)).backward()

    def step(self) -> None:
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._updates += 1

    def finish(self) -> None:
        synchronize()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict()["state"], "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]})
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


class EarlyUpdateTrial:
    """Turns `update_in_backward` on in every other step for a while, and then keeps what was faster.

    Both ways give the same weights, so ranks need not come to the same choice.
    """

    def __init__(self) -> None:
        self._starts: list[DeviceEvent] = []
        self._choice: bool | None = None

    def updates_early(self, backward_starts: DeviceEvent) -> bool:
        if self._choice is not None:
            return self._choice
        if len(self._starts) <= _SETTLING_STEPS + _TRIAL_STEPS:
            self._starts.append(backward_starts)
            return len(self._starts) > _SETTLING_STEPS and (len(self._starts) - _SETTLING_STEPS) % 2 == 1
        if self._starts[-1].has_passed():
            # From one backward to the next, so that a step is charged for the wait that it causes in forward.
            seconds = [later.seconds_since(earlier) for earlier, later in pairwise(self._starts[_SETTLING_STEPS:])]
            self._choice = median(seconds[::2]) < median(seconds[1::2])
        return bool(self._choice)


class StoreUpdater(Updater):
    """Ranks push gradients and pull weights, and the keys' owners run the optimizer.

    As in MXNet, a rank pushes the sum of its examples' gradients, so that --gc-threshold keeps its meaning.

    A gradient leaves as soon as backward has made it. New weights land in a spare tensor, since backward may still
    need the old ones, and the first touch of a weight after `step` waits for them.
    """

    def __init__(
        self, job: Job, task: Task, options: TrainingOptions, progress: Progress, schedule: Schedule, recorder: Recorder
    ) -> None:
        self._model, self._parameters = task.predictor.model, trained_parameters(task)
        self._asynchronous, self._max_grad_norm = options.asynchronous, options.max_grad_norm
        self._store = _open_store(task, options, progress, schedule)
        broadcast([*self._model.parameters(), *self._model.buffers()])
        if job.device.type == "cpu":
            process.keep_freed_memory()
        self._landed = {name: weight.new_empty(weight.shape) for name, weight in self._parameters.items()}
        self._store.init(list(self._parameters), [weight.detach().contiguous() for weight in self._parameters.values()])
        # Backward meets the layers in the opposite order to forward, so what it yields last is needed first.
        self._priorities: dict[str, int] = {}
        self._in_flight: dict[str, kvstore.Handle] = {}
        self._names = list(self._parameters)
        self._safety = DeferralSafety(list(self._parameters.values()), self._names, OverlapWarnings(job.rank))
        self._sends_at_once, self._examples = False, 0
        self._dropped = 0.0
        self._recorder, self._watch = recorder, recorder.watch(self._model)
        recorder.record.updater = "asynchronous store" if options.asynchronous else "store"
        recorder.record.compression = options.codec
        for index, parameter in enumerate(self._parameters.values()):
            parameter.register_post_accumulate_grad_hook(partial(self._gradient_is_ready, index))

    def backward(self, loss: Tensor, examples: int, *, last: bool) -> None:
        self._safety.before_backward(range(len(self._names)))
        self._settle()
        self._examples += examples
        self._sends_at_once = last and self._max_grad_norm is None
        self._watch.backward_begins()
        with telemetry.span("backward"):
            (loss * examples).backward()
        if last:
            self._recorder.end_exchange(self._watch)

    def step(self) -> None:
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters.values(), self._max_grad_norm * self._examples)
        for name, parameter in self._parameters.items():
            if name not in self._in_flight:
                self._send(name, parameter)
            parameter.grad = None
        chosen = self._safety.choose_safe(dict.fromkeys(range(len(self._names)), ()), explain=True)
        safe = {index for index in chosen if len(self._safety.names_of(index)) == 1}
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if index in safe:
                guard.guard([parameter], partial(self._receive, name))
            else:
                self._receive(name)
        self._safety.begin_probes()
        self._examples = 0

    def finish(self) -> None:
        self._settle()
        with telemetry.waiting():
            if self._asynchronous:
                self._store.barrier()
                self._store.pull(list(self._landed), out=list(self._landed.values()))
                for name in self._parameters:
                    self._adopt(name)
                self._store.barrier()  # so that no rank pushes again before all have pulled
                self._report_stale_pushes()
            # Training reads no running statistics, so rank 0's are needed only now.
            broadcast(self._model.buffers())

    def next_batch_number(self) -> int:
        """0, 1, 2 and so on, each to one rank."""
        return self._store.fetch_add("batches")

    def state_dict(self) -> dict[str, Any]:
        return self._store.state_dict() if dist.get_rank() == 0 else {}  # it pulls everything, and one copy is kept

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._store.load_state_dict(state)

    def rank_state_dict(self) -> dict[str, Any]:
        return self._store.rank_state_dict()

    def load_rank_state_dict(self, state: dict[str, Any], *, same_workers: bool) -> None:
        self._store.load_rank_state_dict(state, same_workers=same_workers)

    def _report_stale_pushes(self) -> None:
        dropped = sum(gather_json(self._store.stale_pushes)) / len(self._parameters)
        if dropped > self._dropped:
            print_progress(
                f"--max-staleness has dropped {dropped:.1f} batches' worth of gradients since this job began."
            )
        self._dropped = dropped

    def _gradient_is_ready(self, index: int, parameter: Tensor) -> None:
        name = self._names[index]
        self._safety.gradients_arrived([index])
        self._watch.gradients_arrived(name, name)
        self._priorities.setdefault(name, len(self._priorities))
        if self._sends_at_once:
            self._send(name, parameter)

    def _send(self, name: str, parameter: Tensor) -> None:
        gradient = torch.zeros_like(self._landed[name]) if parameter.grad is None else parameter.grad
        priority = self._priorities.get(name, 0)
        handle = self._store.pushpull(name, gradient, self._landed[name], priority, async_op=True)
        assert handle is not None
        self._in_flight[name] = handle

    def _receive(self, name: str, _weight: Tensor | None = None) -> None:
        with telemetry.waiting():
            self._in_flight.pop(name).wait()
        self._adopt(name)

    def _adopt(self, name: str) -> None:
        with guard.bypassed(), torch.no_grad():
            self._parameters[name].copy_(self._landed[name])

    def _settle(self) -> None:
        for name in list(self._in_flight):
            guard.touch(self._parameters[name])
        self._safety.end_probes()


def _open_store(task: Task, options: TrainingOptions, progress: Progress, schedule: Schedule) -> kvstore.KVStore:
    updates_per_step = progress.shares if options.asynchronous else 1
    store = kvstore.create("dist_async" if options.asynchronous else "dist_sync", max_staleness=options.max_staleness)
    if options.codec == "2bit":
        store.set_gradient_compression({"type": "2bit", "threshold": options.gc_threshold or 0.5})
    optimizer = kvstore.optimizer(
        options.optimizer,
        lr_scheduler=schedule,
        wd=options.wd,
        rescale_grad=updates_per_step / progress.global_batch_size,
        begin_num_update=progress.step * updates_per_step,
        **{"beta1" if options.optimizer == "adam" else "momentum": options.mom},
    )
    multipliers = {name: task.multipliers(name, weight) for name, weight in trained_parameters(task).items()}
    optimizer.set_lr_mult({name: both.lr for name, both in multipliers.items()})
    optimizer.set_wd_mult({name: both.wd for name, both in multipliers.items()})
    store.set_optimizer(optimizer)
    return store


sitehook.declare_communication_code(__file__)
