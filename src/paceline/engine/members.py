"""Which tensors an engine keeps equal on all ranks."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import _torch
from paceline._torch.registered import Registered
from paceline.engine import guard
from paceline.errors import InputError


class Members:
    """The model's parameters and buffers, less those on DDP's ignore list, and then the optimizer's other parameters.

    Of the optimizer's, those are left out whose ids are `claimed` by another engine, or were `removed` from the model.
    `group` has the ranks that keep them equal, by default all.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        claimed: frozenset[int] = frozenset(),
        removed: Collection[int] = (),
        group: Any = None,
    ) -> None:
        self.model, self.optimizer, self.claimed, self.group = model, optimizer, claimed, group
        self.modules = dict(model.named_modules())
        self._ignored = {
            _join(prefix, name)
            for prefix, module in self.modules.items()
            for name in _torch.names_ignored_by_ddp(module)
        }
        every_name = list(model.named_parameters(remove_duplicate=False))
        ignored = {id(p) for name, p in every_name if name in self._ignored or _torch.is_ignored_by_ddp(p)}
        named = {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in ignored}
        self.model_ids = {id(parameter) for _, parameter in every_name}
        self.removed: list[Tensor] = []
        others: dict[int, tuple[str, Tensor]] = {}
        for name, parameter in _optimized(optimizer):
            if id(parameter) in self.model_ids or id(parameter) in claimed:
                continue
            if id(parameter) in removed:
                self.removed.append(parameter)
            else:
                others.setdefault(id(parameter), (name, parameter))
        self.names = [*named, *(name for name, _ in others.values())]
        self.parameters: list[Tensor] = [*named.values(), *(parameter for _, parameter in others.values())]
        with guard.bypassed():
            self._shapes = {id(p): None if nn.parameter.is_lazy(p) else p.shape for p in self.parameters}
            self.trainable_bytes = sum(p.nbytes for p in self.parameters if p.requires_grad and self._shapes[id(p)])
        self._registered = Registered(self.modules.values())
        self._in_model, self._in_optimizer = self._registered.parameters_and_modules(), self._list_optimizer()
        self._registered_buffers: list[object] = []
        self._buffers: list[Tensor] = []
        self._module_ids = set(map(id, self.modules.values()))

    def includes(self, module: nn.Module) -> bool:
        return id(module) in self._module_ids

    def named_buffers(self) -> dict[str, Tensor]:
        """As they are now, since a module may rebind a buffer at any time."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.modules.items():
            for own_name, buffer in _torch.own_buffers(module).items():
                if buffer is not None and (name := _join(prefix, own_name)) not in self._ignored:
                    found.setdefault(id(buffer), (name, buffer))
        return dict(found.values())

    def buffers(self) -> list[Tensor]:
        """Those of `named_buffers`. Cheap enough for every step."""
        registered = self._registered.buffers()
        if not are_identical(registered, self._registered_buffers):
            self._registered_buffers, self._buffers = registered, list(self.named_buffers().values())
        return self._buffers

    def named_tensors(self) -> list[tuple[str, Tensor]]:
        return [*zip(self.names, self.parameters, strict=True), *self.named_buffers().items()]

    def find_device(self) -> torch.device:
        """The device of a model that paceline can train. Any other is refused."""
        averaged = {id(parameter) for parameter in self.parameters if parameter.requires_grad}
        for name, module in self.modules.items():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                raise InputError(
                    "parallelize replaces DistributedDataParallel. Pass it the model without that wrapper."
                )
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and id(module.weight) in averaged:
                raise sparse_gradient_error(f"{name}.weight".lstrip("."))
        for name, tensor in self.named_tensors():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise InputError(f"{name} has no values yet. Run one forward, or load the weights, before parallelize.")
        devices = sorted({str(parameter.device) for parameter in self.parameters})
        if len(devices) != 1:
            found = f"is spread over {' and '.join(devices)}" if devices else "has no parameters"
            raise InputError(
                f"the model {found}. parallelize needs its parameters, and any others of the optimizer, on one device: "
                "call model.to(job.device)."
            )
        device = torch.device(devices[0])
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"the model is on {device}, but paceline trains on CPUs and CUDA GPUs. Use job.device.")
        return device

    def describe(self, *, with_buffers: bool) -> dict[str, str]:
        """All about each tensor that must be the same on every rank."""
        named = self.named_tensors() if with_buffers else zip(self.names, self.parameters, strict=True)
        return {name: _describe(tensor) for name, tensor in named}

    def may_be_outdated(self) -> bool:
        """Whether a module or parameter has been added, removed or replaced. Cheap enough for every step."""
        in_model = self._registered.parameters_and_modules()
        return self.has_optimizer_changed() or not are_identical(in_model, self._in_model)

    def has_optimizer_changed(self) -> bool:
        return not are_identical(self._list_optimizer(), self._in_optimizer)

    def look_again(self, *, keep_if_used: bool) -> "Members":
        """An optimizer usually goes on holding what was taken out of the model, and sending zeros for it is waste."""
        gone = [*self.removed, *(parameter for parameter in self.parameters if id(parameter) in self.model_ids)]
        removed = {id(parameter) for parameter in gone if not keep_if_used or parameter.grad is None}
        return Members(self.model, self.optimizer, self.claimed, removed, self.group)

    def has_same_parameters(self, other: "Members") -> bool:
        return self._shapes == other._shapes

    def refresh(self, later: "Members") -> None:
        """Take on the modules of members with the same parameters, but keep the order, on which the engine relies."""
        vars(self).update(vars(later), names=self.names, parameters=self.parameters)

    def new_since(self, earlier: "Members") -> list[Tensor]:
        """The parameters that `earlier` lacks, or has in another shape."""
        return [p for p in self.parameters if self._shapes[id(p)] != earlier._shapes.get(id(p), "absent")]

    def _list_optimizer(self) -> list[Tensor]:
        groups = self.optimizer.param_groups if self.optimizer else ()
        return list(chain.from_iterable(group["params"] for group in groups))


def are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def sparse_gradient_error(name: str) -> InputError:
    return InputError(f"{name} has a sparse gradient, which paceline cannot exchange. Build it with sparse=False.")


def _describe(tensor: Tensor) -> str:
    traits = [str(tuple(tensor.shape)), str(tensor.dtype).removeprefix("torch."), tensor.device.type]
    if isinstance(tensor, nn.Parameter):
        traits += [] if tensor.requires_grad else ["frozen"]
        traits += [] if tensor.is_contiguous() else [f"strides {tensor.stride()}"]
    return ", ".join(traits)


def _optimized(optimizer: Optimizer | None) -> Iterator[tuple[str, Tensor]]:
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        for position, parameter in enumerate(group["params"]):
            yield f"optimizer.param_groups[{number}]['params'][{position}]", parameter


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
