"""Joins the engine's parts to one model."""

import abc
import dataclasses
import os
import weakref
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch.patches import Patches
from paceline.comm.communicator import Communicator
from paceline.engine.averaging import MovingAverages
from paceline.engine.backward import GradientSync
from paceline.engine.changes import ModelChanges
from paceline.engine.consistency import steps_between_checks
from paceline.engine.gradients import PendingGradients
from paceline.engine.large_gradients import reuse_gradient_memory
from paceline.engine.listener import Listener
from paceline.engine.members import Members
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.engine.step import Step
from paceline.engine.updater import Updater
from paceline.engine.verify import Verifier, steps_to_verify
from paceline.errors import PacelineError
from paceline.exchange.selector import ExchangeSelector
from paceline.plan.options import Options
from paceline.recording.recorder import Recorder, wanted_recorder
from paceline.runtime import collectives, process
from paceline.runtime.ranks import server_count


class Engine(abc.ABC):
    """A subclass says which backwards are averaged, and passes optimizers' steps to an `OptimizerStep`."""

    owns_buffers: bool
    """Whether the engine decides by itself when the ranks get rank 0's buffers."""

    def __init__(self, members: Members, options: Options, new_parameters: list[Tensor]) -> None:
        self.model, self.options = members.model, options
        self.patches = Patches.shared()
        self.warnings = OverlapWarnings(dist.get_rank())
        self.is_closed = self._left_to_ddp = False
        if options.compression != "none":
            self.patches.track_loss_scale()
        self._build(members, new_parameters)
        self.changes = ModelChanges(members, self._rebuild, self._is_synchronising)

    @abc.abstractmethod
    def _wants_average(self) -> bool:
        """Whether the loop wants the gradients of a backward that begins now to be averaged."""

    @abc.abstractmethod
    def _find_optimizer(self) -> Optimizer | None:
        """The one optimizer that steps after each backward, if it is known and may be run during backward."""

    @property
    def members(self) -> Members:
        return self.changes.members

    @property
    def step(self) -> Step:
        return self.sync.step

    def synchronize(self) -> None:
        if not self.step.in_backward:
            self.updater.settle()
            self.sync.settle()

    def settled_selector(self) -> ExchangeSelector:
        """For saving or loading the exchanges' state. Every rank must call it, in the same step."""
        self.synchronize()
        return self.sync.settled_selector()

    def set_update_in_backward(self, enabled: bool) -> None:
        self.options = dataclasses.replace(self.options, update_in_backward=enabled)
        self.updater.policy.update_in_backward = enabled

    def leave_backward_to_ddp(self, outside: Sequence[str]) -> None:
        """Torch's DDP has begun a forward, and will average the model's gradients, except for those `outside` it."""
        if outside:
            raise PacelineError(
                f"DistributedDataParallel wraps part of a parallelized model, but not {outside[0]}. "
                "Remove that wrapper: parallelize averages all of the gradients."
            )
        self._left_to_ddp = True
        self.warnings.warn_once(
            "the parallelized model runs inside DistributedDataParallel, which now averages its gradients, without "
            "paceline's overlap or compression. Trainer and accelerator.prepare add that wrapper by themselves: "
            "with them, use launch --replace-ddp in place of parallelize."
        )

    def leave_to_another(self, parameter_ids: set[int]) -> None:
        """Another model owns these, though they may be in this optimizer too. Every rank must call it."""
        self.members.claimed |= parameter_ids
        if any(id(parameter) in parameter_ids for parameter in self.members.parameters):
            self.changes.follow()

    def close(self) -> None:
        """Leave the model as it was before."""
        self.changes.stop_expecting()
        self._dismantle()
        self.is_closed = True

    def _build(self, members: Members, new_parameters: list[Tensor]) -> None:
        options, device = self.options, members.find_device()
        settings = {
            "compression": options.compression,
            "compression_ratio": float(options.compression_ratio or 0),
            "uncompressed": options.uncompressed,
            "factors": options.factors,
            "max_grad_norm": options.max_grad_norm,
            "PACELINE_CHECK_EVERY": steps_between_checks(),
            "PACELINE_SERVERS": server_count(),
            "PACELINE_VERIFY": steps_to_verify(),
        }
        described = members.describe(with_buffers=self.owns_buffers) | {name: repr(settings[name]) for name in settings}
        fix = "Give every host the same code and arguments."
        collectives.require_same(described, fix, group=members.group, device=device)
        buffers = members.named_buffers().values() if self.owns_buffers else ()
        collectives.broadcast([*new_parameters, *buffers], members.group)
        comm = Communicator(device, members.group)
        if comm.on_gpu and os.getenv("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
            self.warnings.warn_once(
                "with CUDA_DEVICE_MAX_CONNECTIONS=1, a GPU starts all work in one order, so the exchange cannot "
                "overlap the next forward. Unset it, or set it to 32."
            )
        self._large_gradients = reuse_gradient_memory(members.modules.values())  # Factors may take these layers over.
        self.sync = GradientSync(
            members, comm, options, self.warnings, self._should_average, sends_buffers=self.owns_buffers
        )
        self.averages = MovingAverages(self.sync, comm, self.warnings)
        self.updater = Updater(self.sync, comm.open_executor("update"), self.warnings, options, self._find_optimizer)
        self.verifier = Verifier(self.sync)
        self.sync.listeners += [self.updater, self.verifier]
        if device.type == "cpu":
            self.sync.listeners.append(AllocatorTuning())
        if recorder := wanted_recorder(device):
            self.sync.listeners.append(RecordingListener(recorder, self.model, members.names))
        weakref.finalize(self.sync, comm.close).atexit = False

    def _dismantle(self) -> None:
        self.updater.settle()
        self.sync.settle()
        self.sync.close()
        self._large_gradients.clear()

    def _rebuild(self, members: Members, new_parameters: list[Tensor]) -> None:
        self._dismantle()
        self._build(members, new_parameters)

    def _is_synchronising(self) -> bool:
        return self._wants_average() and not self._left_to_ddp

    def _should_average(self) -> bool:
        synchronising, self._left_to_ddp = self._is_synchronising(), False
        return synchronising and not self.changes.takes_over_backward()


class AllocatorTuning(Listener):
    """Waits for the first backward, so that the heap does not keep what compiling the model took."""

    def __init__(self) -> None:
        self._is_due = True

    def before_backward(self, previous: Step) -> None:
        if self._is_due:
            process.keep_freed_memory()
        self._is_due = False


class RecordingListener(Listener):
    """Passes the events of each backward on to a recorder, for `paceline report`."""

    def __init__(self, recorder: Recorder, model: nn.Module, names: Sequence[str]) -> None:
        self._recorder, self._watch, self._names = recorder, recorder.watch(model), names

    def before_backward(self, previous: Step) -> None:
        self._watch.backward_begins()

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        if indices:
            self._watch.gradients_arrived(self._names[indices[0]], self._names[indices[-1]])

    def backward_ended(self, gradients: PendingGradients) -> None:
        self._recorder.record.compression = gradients.layout.compression.name
        self._recorder.end_exchange(self._watch, gradients.layout.wire_seconds)

    def close(self) -> None:
        self._watch.unhook()
