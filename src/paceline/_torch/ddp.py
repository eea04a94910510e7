"""Torch's DistributedDataParallel, with a subclass's code in place of its reducer."""

import abc
import gc
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

# Unlike `torch.compiler.disable`, it imports Dynamo only when the function is called.
_not_compiled: Callable[[Any], Any] = torch._disable_dynamo


class DelegatingDDP(nn.parallel.DistributedDataParallel):
    """Torch still checks the arguments, gives every rank the first weights, and says when to average and broadcast.

    Frameworks reach into `reducer` and `logger`, so those have stand-ins until `_start_reducer` makes the real ones.
    """

    @abc.abstractmethod
    def _before_forward(self) -> None: ...

    @abc.abstractmethod
    def _expect_backward(self) -> None:
        """The gradients of the next backward are to be averaged."""

    @abc.abstractmethod
    def _broadcast_buffers(self, blocking: Callable[[], None]) -> None:
        """Give every rank the buffers of rank 0. `blocking` is torch's way to do that."""

    @abc.abstractmethod
    def _leave_to_torch(self, reason: str) -> None:
        """Must call `_start_reducer`."""

    @property
    def _delegates(self) -> bool:
        return isinstance(vars(self).get("reducer"), _StandIn)

    def _find_feature_of_reducer(self) -> str | None:
        """What the wrapper has been asked to do that needs torch's own reducer, if anything."""
        if any(isinstance(module, DelegatingDDP.__bases__) for module in self.module.modules()):
            return "the model contains another DistributedDataParallel"
        if self.mixed_precision is not None:
            return "mixed_precision was given"
        if any(self._build_params_for_reducer()[1]):
            return "the model has sparse gradients"
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in self._module_parameters):
            return "an optimizer was applied in backward"
        if self._delay_all_reduce_params:
            return "delay_all_reduce_named_params was given"
        if self._use_python_reducer:
            return "optimize_ddp is 'python_reducer'"
        return "device_mesh was given" if hasattr(self, "device_mesh") else None

    def _start_reducer(self) -> None:
        """From now on, be torch's DDP in every respect. This starts no collective."""
        if not self._delegates:
            return
        parameters, are_sparse = self._build_params_for_reducer()
        names = self._build_debug_param_to_name_mapping(parameters)
        super()._ddp_init_helper(parameters, are_sparse, names, self.static_graph)
        if self.static_graph and self.logger is not None:
            self.reducer._set_static_graph()
            self.logger._set_static_graph()

    def _ddp_init_helper(self, *_arguments: Any) -> None:
        self._passing_sync_batchnorm_handle(self.module)
        vars(self).update(reducer=_StandIn(self, "reducer"), logger=_StandIn(self, "logger"))

    @_not_compiled
    def _pre_forward(self, *inputs: Any, **options: Any) -> Any:
        if self._delegates and not self._lazy_init_ran and (feature := self._find_feature_of_reducer()):
            self._leave_to_torch(feature)
        elif self._delegates and hasattr(self, "buffer_hook"):
            self._leave_to_torch("a communication hook was registered for buffers")
        elif self._delegates:
            self._before_forward()
        return super()._pre_forward(*inputs, **options)

    @_not_compiled
    def _post_forward(self, output: Any) -> Any:
        """Under `find_unused_parameters` and `static_graph`, torch would also copy every output."""
        if not self._delegates:
            return super()._post_forward(output)
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            self._expect_backward()
        return output

    @_not_compiled
    def _inside_ddp_forward(self) -> AbstractContextManager[None]:
        """Torch's would have compiled graphs split at the size of its own buckets."""
        return nullcontext() if self._delegates else super()._inside_ddp_forward()

    def _sync_buffers(self) -> None:
        if self._delegates:
            self._broadcast_buffers(super()._sync_buffers)
        else:
            super()._sync_buffers()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_join_config" and value.enable and self._delegates:
            self._leave_to_torch("join() lets ranks take different numbers of steps")
        super().__setattr__(name, value)


def take_torchs_place(ours: type[DelegatingDDP]) -> None:
    """In every module that has imported torch's class, in classes that derive from it, and in its instances."""
    (torchs,) = DelegatingDDP.__bases__
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    scopes = [object.__getattribute__(module, "__dict__") for module in modules]  # `vars` would load a lazy module.
    # In a spawned process, the script's functions have globals that belong to no module.
    scopes += [found for found in gc.get_referrers(torchs) if type(found) is dict and "__builtins__" in found]
    for names in scopes:
        names.update({name: ours for name, value in list(names.items()) if value is torchs})
    for subclass in list[type](torchs.__subclasses__()):
        if subclass is not DelegatingDDP:
            subclass.__bases__ = tuple(ours if base is torchs else base for base in subclass.__bases__)
    # They keep their reducers, but must go on passing `isinstance`.
    for found in gc.get_objects() if dist.is_initialized() else ():
        if type(found) is torchs:
            found.__class__ = ours


class _StandIn:
    """For a wrapper's reducer or logger. A call that has no counterpart here is made on the real one."""

    _NEEDLESS = frozenset({
        "_check_reducer_finalized", "_delay_all_reduce", "_rebuild_buckets", "_set_ddp_runtime_logging_sample_rate",
        "_set_static_graph", "_set_uneven_input_join", "prepare_for_forward", "set_error_and_log",
        "set_runtime_stats_and_log",
    })  # fmt: skip

    def __init__(self, wrapper: DelegatingDDP, attribute: str) -> None:
        self._wrapper, self._attribute = weakref.proxy(wrapper), attribute

    def prepare_for_backward(self, _outputs: object) -> None:
        self._wrapper._expect_backward()

    def _get_ddp_logging_data(self) -> object:
        return SimpleNamespace(strs_map={}, ints_map={})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in self._NEEDLESS:
            return lambda *_arguments: None
        if name.startswith("__") or not (hasattr(dist.Reducer, name) or hasattr(dist.Logger, name)):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_hook = name == "_set_comm_hook_name"
            reason = "a communication hook was registered" if is_hook else f"{self._attribute}.{name} was called"
            self._wrapper._leave_to_torch(reason)
            return getattr(getattr(self._wrapper, self._attribute), name)(*args, **kwargs)

        return call
