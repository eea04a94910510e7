"""A DistributedDataParallel that runs on paceline's engine, for scripts and frameworks that wrap the model themselves.

`launch --replace-ddp` imports this in every process that imports torch, so it leaves the engine until one is needed.
"""

import dataclasses
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from paceline import log
from paceline._torch import patches
from paceline._torch.ddp import DelegatingDDP, take_torchs_place
from paceline.errors import InputError
from paceline.plan.options import Options
from paceline.runtime import process, sitehook

if TYPE_CHECKING:
    from paceline.engine.wrapped import WrappedEngine

_OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


class DistributedDataParallel(DelegatingDDP):
    """Takes the arguments of torch's class, and as keywords the options of `parallelize`.

    It behaves as torch's class does, and also overlaps communication with the next forward. It finds the optimizer at
    that optimizer's first step. Asked for something that the engine cannot do, it becomes torch's DDP and says so.
    """

    _replacement_options: ClassVar[Options | None] = None
    _was_built: ClassVar[bool] = False
    _paceline_options = Options()  # for a pickle of torch's own class
    _paceline_engine: "WrappedEngine | None" = None
    _late_start: object = None

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in _OPTION_NAMES if name in kwargs}
        self._paceline_options = dataclasses.replace(self._replacement_options or Options(), **given)
        super().__init__(module, *args, **kwargs)
        sitehook.note_ddp_built()
        DistributedDataParallel._was_built = True
        from paceline.engine import registry

        sharing = registry.release_shared_parameters(module)
        if obstacle := self._find_obstacle() or sharing:
            self._leave_to_torch(obstacle)
        else:
            self._start_engine()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_paceline_engine": None, "_late_start": None}  # type: ignore[no-any-return]

    def _start_engine(self) -> "WrappedEngine":
        """Every rank of the group must call it."""
        from paceline.engine import registry

        self._paceline_engine = registry.wrap(self, self._paceline_options)
        if self._replacement_options is not None:
            chosen = [f"{name}={value!r}" for name, value in vars(self._paceline_options).items() if value]
            _say_once(f"DistributedDataParallel runs on paceline's engine, with {', '.join(chosen)}.")
        return self._paceline_engine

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
        return self._find_feature_of_reducer()

    def _before_forward(self) -> None:
        if self._paceline_engine is None:  # This is a copy, which has not been trained yet.
            if torch.is_grad_enabled() and (obstacle := self._find_obstacle()):
                self._leave_to_torch(obstacle)
        elif self._paceline_engine.is_closed:
            self._leave_to_torch("its parameters are in another wrapper too, or were parallelized")

    def _expect_backward(self) -> None:
        if self._paceline_engine is not None:
            self._paceline_engine.expect_backward()
        elif self._late_start is None:
            from paceline.engine.wrapped import LateStart

            self._late_start = LateStart(self.module, self._start_engine)

    def _broadcast_buffers(self, blocking: Callable[[], None]) -> None:
        blocking() if self._paceline_engine is None else self._paceline_engine.broadcast_buffers()

    def _leave_to_torch(self, reason: str) -> None:
        if self._paceline_options.max_grad_norm is not None:
            raise InputError(
                f"max_grad_norm needs paceline's engine, which cannot be used because {reason}. "
                "Call torch.nn.utils.clip_grad_norm_ before step() instead."
            )
        if self._paceline_engine is not None and not self._paceline_engine.is_closed:
            self._paceline_engine.close()
        self._paceline_engine = self._late_start = None
        self._start_reducer()
        _say_once(f"this model uses torch's own DDP, without paceline's overlap or compression, because {reason}.")


def replace_ddp(
    *,
    compression: str = "none",
    compression_ratio: float | None = None,
    uncompressed: Sequence[str] = (),
    factors: bool = False,
    max_grad_norm: float | None = None,
    update_in_backward: bool = False,
) -> None:
    """From now on, torch's `DistributedDataParallel` is paceline's, and these are its default options.

    That includes modules which have imported the class, and classes which derive from it, before this call. It also
    includes processes that multiprocessing starts.
    """
    _replace(Options(compression, factors, max_grad_norm, update_in_backward, compression_ratio, uncompressed))


def _replace(options: Options) -> "_Inherited":
    if DistributedDataParallel._replacement_options is None:
        patches.track_addresses()
        take_torchs_place(DistributedDataParallel)
        # The launcher knows of all ranks, and speaks for itself.
        if os.environ.get("RANK") == "0" and sitehook.REPLACE_DDP_VARIABLE not in os.environ:
            process.at_exit(_warn_if_unused, priority=2)
    DistributedDataParallel._replacement_options = options
    inherited = vars(multiprocessing.current_process())["_config"]["paceline"] = _Inherited(options)
    return inherited


class _Inherited:
    """Goes to every child of multiprocessing. Unpickling it there repeats `replace_ddp`."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return _replace, (self._options,)


def _warn_if_unused() -> None:
    is_child = multiprocessing.parent_process() is not None  # such as a data loader's
    if not DistributedDataParallel._was_built and not is_child and process.uncaught_exception() is None:
        log.warning("replace_ddp had no effect, because the script built no DistributedDataParallel.")


@functools.cache
def _say_once(message: str) -> None:
    if dist.get_rank() == 0:
        log.warning(message)
