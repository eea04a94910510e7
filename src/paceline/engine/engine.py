"""Joins the engine's parts to one model and its optimizer."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import _torch, telemetry
from paceline._torch.patches import Patches
from paceline.comm.communicator import Communicator
from paceline.engine import partial_step
from paceline.engine.averaging import MovingAverages
from paceline.engine.backward import GradientSync, Listener
from paceline.engine.changes import ModelChanges
from paceline.engine.consistency import steps_between_checks
from paceline.engine.gradients import PendingGradients
from paceline.engine.members import Members
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.engine.step import Step
from paceline.engine.updater import Updater
from paceline.engine.verify import Verifier, steps_to_verify
from paceline.exchange.base import ExchangeOptions
from paceline.exchange.selector import ExchangeSelector
from paceline.recording.recorder import Recorder, wanted_recorder
from paceline.runtime import collectives, job, process
from paceline.server import server_count


class Options(NamedTuple):
    exchange: ExchangeOptions
    max_grad_norm: float | None
    update_in_backward: bool


class Engine:
    """It lives for as long as its model or its optimizer does. `on_step` is called in every `step()`."""

    def __init__(self, members: Members, options: Options, on_step: Callable[[], None]) -> None:
        self.model, self.optimizer = members.model, members.optimizer
        self.patches = Patches.shared()
        self._options, self._on_step = options, on_step
        self._updates_independently = partial_step.updates_independently(self.optimizer)
        self._synchronising = True
        self._left_to_ddp = self._is_closed = False
        self._warnings = OverlapWarnings(job.init(members.find_device()).rank)
        if options.exchange.compression != "none":
            self.patches.track_loss_scale()
        self._build(members, members.parameters)
        self.changes = ModelChanges(members, self._rebuild, self._is_synchronising)
        self._attach()

    @property
    def members(self) -> Members:
        return self.changes.members

    @property
    def step(self) -> Step:
        return self._sync.step

    def synchronize(self) -> None:
        if not self.step.in_backward:
            self._updater.settle()
            self._sync.settle()

    def settled_selector(self) -> ExchangeSelector:
        """For saving or loading the exchanges' state. Every rank must call it, in the same step."""
        self.synchronize()
        return self._sync.settled_selector()

    def set_update_in_backward(self, enabled: bool) -> None:
        self._options = self._options._replace(update_in_backward=enabled)
        self._updater.policy.update_in_backward = enabled

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward within only accumulates on this rank. The next one outside averages the sum."""
        before, self._synchronising = self._synchronising, False
        try:
            yield
        finally:
            self._synchronising = before

    def leave_backward_to_ddp(self) -> None:
        """A DistributedDataParallel around the model has begun a forward, and will average its gradients itself."""
        self._left_to_ddp = True
        self._warnings.warn_once(
            "the parallelized model runs inside DistributedDataParallel, which now averages its gradients, without "
            "paceline's overlap or compression. Trainer and accelerator.prepare add that wrapper by themselves."
        )

    def expect_buffer_write(self) -> None:
        self._sync.buffers.expect_use()

    def leave_to_another(self, parameter_ids: set[int]) -> None:
        """Another model owns these, though they may be in this optimizer too. Every rank must call it."""
        self.members.claimed |= parameter_ids
        if any(id(parameter) in parameter_ids for parameter in self.members.parameters):
            self.changes.follow()

    def close(self) -> None:
        """Leave the model and the optimizer as they were before `parallelize`."""
        self.changes.stop_expecting()
        self._dismantle()
        self._is_closed = True
        for name, (ours, before) in self._replaced.items():
            if vars(self.optimizer).get(name) is ours:
                del vars(self.optimizer)[name]
                vars(self.optimizer).update({} if before is None else {name: before})
        delattr(self.model, self._model_attribute)

    def _build(self, members: Members, new_parameters: list[Tensor]) -> None:
        options, device = self._options, members.find_device()
        settings = options.exchange._asdict() | {
            "max_grad_norm": options.max_grad_norm,
            "PACELINE_CHECK_EVERY": steps_between_checks(),
            "PACELINE_SERVERS": server_count(),
            "PACELINE_VERIFY": steps_to_verify(),
        }
        fix = "Give every host the same code and arguments."
        collectives.require_same(
            members.describe() | {name: repr(settings[name]) for name in settings}, fix, device=device
        )
        collectives.broadcast([*new_parameters, *members.named_buffers().values()])
        if device.type == "cpu":
            process.keep_freed_memory()
        comm = Communicator(device)
        self._sync = GradientSync(members, comm, options.exchange, self._warnings, self._should_average)
        self.averages = MovingAverages(self._sync, comm, self._warnings)
        self._updater = Updater(
            self.optimizer,
            self._sync,
            comm.open_executor("update"),
            self._warnings,
            updates_independently=self._updates_independently,
            max_grad_norm=options.max_grad_norm,
            update_in_backward=options.update_in_backward,
        )
        self._verifier = Verifier(self.optimizer, self._sync, self._updates_independently)
        self._sync.listeners += [self._updater, self._verifier]
        if recorder := wanted_recorder(device):
            self._sync.listeners.append(RecordingListener(recorder, self.model, members.names))
        weakref.finalize(self._sync, comm.close).atexit = False

    def _dismantle(self) -> None:
        self._updater.settle()
        self._sync.settle()
        self._sync.close()

    def _rebuild(self, members: Members, new_parameters: list[Tensor]) -> None:
        self._dismantle()
        self._build(members, new_parameters)

    def _is_synchronising(self) -> bool:
        return self._synchronising and bool(self.model.require_backward_grad_sync) and not self._left_to_ddp

    def _should_average(self) -> bool:
        synchronising, self._left_to_ddp = self._is_synchronising(), False
        return synchronising and not self.changes.takes_over_backward()

    def _attach(self) -> None:
        """Change the user's own objects, so that schedulers and other earlier holders of them need no change."""
        original_step, original_add = self.optimizer.step, self.optimizer.add_param_group
        if self._updates_independently:
            update = _torch.with_step_hooks(self._step_by_bucket)
        else:
            update = functools.partial(self._step_whole, original_step)

        @functools.wraps(getattr(original_step, "__func__", original_step))
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._is_closed:  # A scheduler has wrapped this function, and still calls it.
                return original_step(*args, **kwargs)
            _torch.mark_stepped(optimizer)
            self._on_step()
            with telemetry.span("step"):
                if args and callable(args[0]):
                    args = (self._then_prepare(args[0]), *args[1:])
                elif kwargs.get("closure") is not None:
                    kwargs["closure"] = self._then_prepare(kwargs["closure"])
                else:
                    self._prepare()
                return update(optimizer, *args, **kwargs)

        def add_param_group(param_group: dict[str, Any]) -> None:
            original_add(param_group)
            self.changes.expect()

        ours = {
            "step": MethodType(torch.compiler.disable(step), self.optimizer),
            "add_param_group": add_param_group,
            "no_sync": self.no_sync,
        }
        self._replaced = {name: (method, vars(self.optimizer).get(name)) for name, method in ours.items()}
        vars(self.optimizer).update(ours)
        if self._options.max_grad_norm is not None:
            vars(self.optimizer)["grad_norm"] = None
        self._model_attribute = "_paceline_no_sync" if hasattr(self.model, "no_sync") else "no_sync"
        setattr(self.model, self._model_attribute, _NoSync(self))
        self.model.require_backward_grad_sync = True  # type: ignore[assignment]

    def _prepare(self) -> None:
        self.changes.before_step()
        self._updater.before_step()

    def _then_prepare(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def prepared_closure() -> Any:
            loss = closure()
            self._prepare()
            if not self._updates_independently:
                self._updater.before_whole_step()
            return loss

        return prepared_closure

    def _step_by_bucket(self, _optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._verifier.checking_update():
            self._updater.step()
        return loss

    def _step_whole(self, original_step: Callable[..., Any], _optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._updater.before_whole_step()
        with self._verifier.checking_update():
            return original_step(*args, **kwargs)


class RecordingListener(Listener):
    """Passes the events of each backward on to a recorder, for `paceline report`."""

    def __init__(self, recorder: Recorder, model: nn.Module, names: Sequence[str]) -> None:
        self._recorder, self._watch, self._names = recorder, recorder.watch(model), names

    def before_backward(self, previous: Step) -> None:
        self._watch.backward_begins()

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        if indices:
            self._watch.gradient_arrived(self._names[indices[-1]])

    def backward_ended(self, gradients: PendingGradients) -> None:
        self._recorder.record.compression = gradients.layout.compression.name
        self._recorder.end_exchange(self._watch, gradients.layout.wire_seconds)

    def close(self) -> None:
        self._watch.unhook()


class _NoSync:
    """A model's `no_sync`. A copy of the model is not parallelized, and a pickled one must load without paceline."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __call__(self) -> AbstractContextManager[None]:
        return self._engine.no_sync()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (nullcontext,)
