"""A DistributedDataParallel that runs on paceline's engine, for scripts and frameworks that wrap the model themselves.

`launch --replace-ddp` imports this in every process that imports torch, so it leaves the engine until one is needed.
"""

import dataclasses
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from paceline import log
from paceline._torch import patches
from paceline._torch.ddp import DelegatingDDP
from paceline.errors import InputError
from paceline.plan.options import Options
from paceline.runtime import process, sitehook

if TYPE_CHECKING:
    from paceline.engine.wrapped import WrappedEngine

_TORCHS = DelegatingDDP.__bases__  # in a tuple, which `replace_ddp` leaves alone
_OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


class DistributedDataParallel(DelegatingDDP):
    """Takes the arguments of torch's class, and as keywords the options of `parallelize`.

    It behaves as torch's class does, and also overlaps communication with the next forward. It finds the optimizer at
    that optimizer's first step. Asked for something that the engine cannot do, it becomes torch's DDP and says so.
    """

    _replacement_options: ClassVar[Options | None] = None
    _was_built: ClassVar[bool] = False
    _options = Options()  # for a pickle of torch's own class
    _engine: "WrappedEngine | None" = None

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in _OPTION_NAMES if name in kwargs}
        self._options = dataclasses.replace(self._replacement_options or Options(), **given)
        super().__init__(module, *args, **kwargs)
        sitehook.note_ddp_built()
        DistributedDataParallel._was_built = True
        self._start_engine()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_engine"}

    def _start_engine(self) -> None:
        """Every rank of the group must call it."""
        from paceline.engine import registry

        sharing = registry.release_shared_parameters(self.module)
        if obstacle := self._find_feature_of_reducer() or self._find_obstacle() or sharing:
            self._leave_to_torch(obstacle)
            return
        self._engine = registry.wrap(self, self._options)
        if self._replacement_options is not None:
            chosen = [f"{name}={value!r}" for name, value in vars(self._options).items() if value]
            _say_once(f"DistributedDataParallel runs on paceline's engine, with {', '.join(chosen)}.")

    def _find_obstacle(self) -> str | None:
        backends = dist.get_backend_config(self.process_group)
        is_subgroup = dist.get_process_group_ranks(self.process_group) != list(range(dist.get_world_size()))
        if self.is_multi_device_module:
            return "the model is spread over several devices"
        if self.device_type not in ("cpu", "cuda"):
            return f"the model is on {self.device}"
        if "gloo" not in backends and "nccl" not in backends:
            return f"the process group's backend is {dist.get_backend(self.process_group)}"
        if is_subgroup and self.device_type == "cuda" and "nccl" in backends:
            return "its NCCL group has only some of the ranks"  # Making further groups needs all of them.
        if any(isinstance(module, _TORCHS) for module in self.module.modules()):
            return "the model contains another DistributedDataParallel"
        return None

    def _before_forward(self) -> None:
        if self._engine is not None:
            if self._engine.is_closed:
                self._leave_to_torch("its parameters are in another wrapper too, or were parallelized")
        # A copy has no engine until it is trained, since one rank alone may copy the wrapper and evaluate the copy.
        elif torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.module.parameters()):
            if self.module.training:
                self._start_engine()
            else:
                self._leave_to_torch("a copy of the wrapper computes gradients in eval mode")

    def _expect_backward(self) -> None:
        if self._engine is not None:
            self._engine.expect_backward()

    def _broadcast_buffers(self, blocking: Callable[[], None]) -> None:
        blocking() if self._engine is None else self._engine.broadcast_buffers()

    def _leave_to_torch(self, reason: str) -> None:
        if self._options.max_grad_norm is not None:
            raise InputError(
                f"max_grad_norm needs paceline's engine, which cannot be used because {reason}. "
                "Call torch.nn.utils.clip_grad_norm_ before step() instead."
            )
        if self._engine is not None and not self._engine.is_closed:
            self._engine.close()
        self._engine = None
        self._start_reducer()
        _say_once(f"this model uses torch's own DDP, without paceline's overlap or compression, because {reason}.")


def replace_ddp(
    *,
    compression: str = "none",
    factors: bool = False,
    max_grad_norm: float | None = None,
    update_in_backward: bool = False,
) -> None:
    """From now on, torch's `DistributedDataParallel` is paceline's, and these are its default options.

    That includes modules which have imported the class, and classes which derive from it, before this call.
    """
    options = Options(compression, factors, max_grad_norm, update_in_backward)
    if DistributedDataParallel._replacement_options is None:
        patches.track_addresses()
        _take_torchs_place()
        # The launcher knows of all ranks, and speaks for itself.
        if os.environ.get("RANK") == "0" and sitehook.REPLACE_DDP_VARIABLE not in os.environ:
            process.at_exit(_warn_if_unused, priority=2)
    DistributedDataParallel._replacement_options = options


def _take_torchs_place() -> None:
    ours, (torchs,) = DistributedDataParallel, _TORCHS
    for module in list(sys.modules.values()):
        # Not `vars`, since any attribute of a lazy module would load it.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        names.update({name: ours for name, value in list(names.items()) if value is torchs})
    for subclass in list[type](torchs.__subclasses__()):
        if subclass is not DelegatingDDP:
            subclass.__bases__ = tuple(ours if base is torchs else base for base in subclass.__bases__)


def _warn_if_unused() -> None:
    is_child = multiprocessing.parent_process() is not None  # such as a data loader's
    if not DistributedDataParallel._was_built and not is_child and process.uncaught_exception() is None:
        log.warning("replace_ddp had no effect, because the script built no DistributedDataParallel.")


@functools.cache
def _say_once(message: str) -> None:
    if dist.get_rank() == 0:
        log.warning(message)
