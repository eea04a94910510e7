"""The exchange for `factors=True`: ranks gather a Linear layer's inputs and output gradients, and multiply locally.

The weight's gradient is the product of those two factors, which for a wide layer and a small batch are far smaller.
"""

import math
import weakref
from collections.abc import Mapping, Sequence, Set
from types import MethodType
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline import _torch
from paceline._torch import checks
from paceline.comm.channels import Collective
from paceline.comm.executor import Work
from paceline.comm.groups import Group
from paceline.exchange.base import Context, Exchange, Reduced
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.plan.choice import max_factor_rows

_MAX_FALLBACKS = 3  # One odd batch is no reason to give up.


class FactoredGradient(NamedTuple):
    average: Tensor
    """Where the result goes, shaped like the weight."""
    flat: Tensor
    """The same memory."""
    factors: Tensor | None
    """A row for each example: its output gradient, then its input. If None, `average` holds this rank's share."""
    max_rows: int


class Factors(Exchange[FactoredGradient]):
    sliced = shares_buckets = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._captures = self._attach_captures()
        self._hooks = [
            capture.accumulator.register_hook(_torch.weak_hook(self._accumulated, index))
            for index, capture in self._captures.items()
        ]
        if self._captures:
            self._channel = context.comm.open_channel("factors")
            # NCCL could agree on the sizes only by way of the GPUs, for which the host would have to wait.
            self._between_hosts = context.comm.open_host_channel("factors") if context.comm.uses_nccl else None
        self._rows: dict[int, float] = {}  # the most that any rank had, when each weight was first seen
        self._capturing = False
        self._outputs: Mapping[int, Tensor] = {}
        self._captured: dict[int, Tensor] = {}  # factors that make up the whole of this backward's gradient
        self._loaded: dict[int, Tensor] = {}
        self._rounds_alike = True  # whether all ranks have got the same bits from the same product
        self._compared: set[tuple[object, ...]] = set()

    def select(self, remaining: Set[int]) -> Set[int]:
        return self.link_bytes(self.context.compression.name).keys() & remaining if self._rows else frozenset()

    def link_bytes(self, compression: str) -> dict[int, float]:
        tensors, links = self.context.tensors, self.context.topology.links
        return {
            index: links.factor_bytes(rows, sum(tensors[index].shape) * tensors[index].element_size())
            for index, rows in self._rows.items()
            if rows <= self._max_rows(index, compression)
        }

    def begin_capture(self, outputs: Mapping[int, Tensor]) -> None:
        self._capturing, self._outputs, self._captured = True, outputs, {}

    def end_capture(self) -> None:
        self._capturing, self._outputs, self._captured = False, {}, {}

    def load(self, bucket: Bucket, tensors: Mapping[int, Tensor | None]) -> None:
        (index,) = bucket.members
        if (factors := self._factors_of(index)) is None:
            super().load(bucket, tensors)
        else:
            self._loaded[index] = factors

    def prepare(self, piece: BucketSlice) -> FactoredGradient:
        (index,) = piece.bucket.members
        average, factors = piece.bucket.views[index].values, self._loaded.pop(index, None)
        return FactoredGradient(average, piece.bucket.flat, factors, self._captures[index].max_rows)

    def submit(self, collective: Collective, channel: int, name: str, after: Sequence[Work] = ()) -> Work:
        return self._channel.submit(collective, name, after)

    def reduce(self, part: FactoredGradient, group: Group) -> Reduced:
        """This leaves nothing to gather. If any rank has no factors, or too many, all fall back to an all-reduce."""
        average, flat, factors, max_rows = part
        rows = len(factors) if factors is not None and self._rounds_alike else math.inf
        longest = self._maximise(torch.tensor([rows], dtype=torch.float64, device="cpu"), group)
        if factors is None or float(longest) > max_rows:
            if factors is not None:
                multiply(factors, average, scale=1 / group.size)
            group.all_reduce(flat)
            return Reduced.everywhere(average.numel(), group)
        # Rows of zeros add nothing, so batches may differ in size.
        own = functional.pad(factors, (0, 0, 0, max(1, int(longest)) - len(factors)))
        everyone = group.all_gather(own)
        multiply(everyone.flatten(0, 1), average, scale=1 / group.size)
        self._make_equal(part, everyone.flatten(0, 1), group)
        return Reduced.everywhere(average.numel(), group)

    def metadata(self) -> list[float]:
        """The rows that each weight needed in this backward: 0 for no gradient, and inf for a dense one."""
        usable = (self._factors_of(index) if self._rounds_alike else None for index in self._captures)
        return [math.inf if factors is None else len(factors) for factors in usable]

    def learn(self, maxima: Sequence[float]) -> None:
        for (index, capture), rows in zip(self._captures.items(), maxima, strict=True):
            if not rows or not capture.is_wanted:
                continue
            if rows <= capture.max_rows:
                self._rows.setdefault(index, rows)
                continue
            capture.fallbacks += 1 if index in self._rows else _MAX_FALLBACKS
            if not capture.is_wanted and index in self._rows:
                del self._rows[index]
                self.context.warner.warn_once(
                    f"{self.context.names[index]} is no longer sent as factors, but as a full gradient, which is "
                    "slower but gives the same result. Factors need small batches, one backward a step, a weight that "
                    "only its Linear layers use, and hosts with the same kind of processor."
                )

    def state_dict(self) -> dict[str, Any]:
        names = self.context.names
        return {
            "factor_rows": {names[index]: rows for index, rows in self._rows.items()},
            "factor_strikes": {
                names[i]: capture.fallbacks for i, capture in self._captures.items() if capture.fallbacks
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            indices = {self.context.names[index]: index for index in self._captures}
            self._rows = {indices[name]: rows for name, rows in state["factor_rows"].items() if name in indices}
            for name, index in indices.items():
                self._captures[index].fallbacks = state["factor_strikes"].get(name, 0)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for capture in self._captures.values():
            capture.close()

    def _attach_captures(self) -> dict[int, "LinearCapture"]:
        context, captures = self.context, dict[int, LinearCapture]()
        # Between the GPUs of one host, NCCL sends a gradient sooner than factors could be copied out.
        within_one_host = len(context.comm.hosts) == 1 and context.comm.uses_nccl
        if not context.options.factors or within_one_host or not checks.support().factors:
            return {}
        indices = {id(tensor): index for index, tensor in enumerate(context.tensors)}
        for layer in filter(_is_plain_linear, context.modules):
            index = indices.get(id(layer.weight))
            if index is not None and (max_rows := self._max_rows(index, context.compression.name)):
                if index not in captures:
                    captures[index] = LinearCapture(layer.weight, max_rows)
                captures[index].attach(layer)
        return dict(sorted(captures.items()))

    def _max_rows(self, index: int, compression: str) -> int:
        weight, dense_bytes = self.context.tensors[index], self.context.link_bytes(compression)[index]
        outputs, inputs = weight.shape
        return max_factor_rows(outputs, inputs, weight.element_size(), self.context.topology.links, dense_bytes)

    def _factors_of(self, index: int) -> Tensor | None:
        """The factors of the weight's whole gradient, with no rows if it has none. None if it is dense."""
        weight = self._captures[index].weight
        if weight.grad is None or not weight.requires_grad:
            return torch.empty(0, sum(weight.shape), dtype=weight.dtype, device=weight.device)
        return self._captured.get(index)

    @torch.no_grad()
    def _accumulated(self, index: int) -> None:
        """Autograd has added all but the captured factors to the weight's gradient."""
        capture = self._captures[index]
        weight, factors = capture.weight, capture.take()
        if factors is None or not weight.requires_grad:  # It may have been frozen since the forward.
            return
        # Zeros are what zero_grad(set_to_none=False) leaves.
        if self._capturing and (weight.grad is None or not weight.grad.any()):
            self._captured[index] = factors
        if index in self._captured and index in self._outputs:
            if weight.grad is None:
                weight.grad = self._outputs[index].data
        elif weight.grad is None:
            weight.grad = multiply(factors, torch.empty_like(weight))
        else:
            multiply(factors, weight.grad, keep=True)

    def _maximise(self, values: Tensor, group: Group) -> Tensor:
        """`values` are on the host."""
        if self._between_hosts is None:
            return group.all_gather(values).amax(0)
        self._between_hosts.maximise(values).wait()
        return values

    def _make_equal(self, part: FactoredGradient, factors: Tensor, group: Group) -> None:
        """Processors of different kinds, or with different thread counts, may round a product differently."""
        average = part.average
        if (kind := (average.shape, average.stride(), average.dtype, len(factors))) in self._compared:
            return
        sums = part.flat.view(torch.int32).view(-1, 16).sum(0, dtype=torch.int32).cpu().double()
        extremes = self._maximise(torch.stack([sums, -sums]), group)
        if not torch.equal(extremes[0], -extremes[1]):
            self._rounds_alike = False
            group.broadcast(part.flat)
        # First steps often overflow, or have gradients of zero, and any two processors agree on those.
        left, right = factors.tensor_split([len(average)], dim=1)
        if factors.isfinite().all() and (left.any(1) & right.any(1)).sum() > 1:
            self._compared.add(kind)


def multiply(factors: Tensor, into: Tensor, *, scale: float = 1.0, keep: bool = False) -> Tensor:
    """The weight gradient that `factors` stand for, written over `into` or added to it."""
    outputs = len(into)
    return into.addmm_(factors[:, :outputs].T, factors[:, outputs:], beta=int(keep), alpha=scale)


class _Captured(list[Tensor]):
    """One backward's factors. Unlike a plain list, it can be referred to weakly."""


class LinearCapture:
    """Takes one weight's factors out of backward, in place of their product, however many layers use the weight."""

    def __init__(self, weight: Tensor, max_rows: int) -> None:
        self.weight = weight
        self.max_rows = max_rows
        self.accumulator = _torch.accumulator_of(weight)
        self.fallbacks = 0  # steps in which the dense gradient had to be sent
        # By autograd's task, since one backward may run within another.
        self._held: weakref.WeakValueDictionary[int, _Captured] = weakref.WeakValueDictionary()

    @property
    def is_wanted(self) -> bool:
        return self.fallbacks < _MAX_FALLBACKS

    def attach(self, layer: nn.Linear) -> None:
        _captures_by_layer[layer] = weakref.ref(self)
        vars(layer)["forward"] = MethodType(forward, layer)

    def close(self) -> None:
        """From now on the layers compute their weight's gradient as usual, in graphs that exist already too."""
        self.max_rows, self.accumulator = 0, None

    def take(self) -> Tensor | None:
        """The factors whose product the running backward has not added to the weight's gradient."""
        held = self._held.pop(_torch.current_task_id(), None)
        return None if not held else held[0] if len(held) == 1 else torch.cat(held)

    def offer(self, inputs: Tensor, output_gradient: Tensor) -> bool:
        """Whether the caller may leave out the weight's gradient."""
        if self.accumulator is None:
            return False
        try:
            if not _torch.will_run_node(self.accumulator):
                return True  # Nobody asked for it.
        except RuntimeError:
            return False  # `autograd.grad` did, and hands it to the user.
        held, weight = self._held_in_this_task(), self.weight
        watched = torch.is_grad_enabled() or _torch.has_gradient_hooks(weight)
        if watched or not self.is_wanted or sum(map(len, held)) + len(inputs) > self.max_rows:
            return False
        # A copy, since the loop may refill its batch while the factors are on their way.
        held.append(torch.cat([output_gradient, inputs], dim=1).to(weight.dtype))
        return True

    def _held_in_this_task(self) -> list[Tensor]:
        task_id = _torch.current_task_id()
        if (held := self._held.get(task_id)) is None:
            held = self._held[task_id] = _Captured()
            # The task alone keeps them alive, so they go with it even if an exception ends it.
            _torch.call_when_task_ends(held.clear)
        return held


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether the module computes what `forward` below does, with a weight of its own."""
    # A copy of a layer with a capture has one of these two as its own.
    plain = MethodType(nn.Linear.forward, module), MethodType(forward, module)
    if not isinstance(module, nn.Linear) or module.forward not in plain:
        return False
    weight = _torch.own_parameters(module).get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point()


# By identity, so that a copy of a layer, which gets the `forward` below too, has no capture.
_captures_by_layer: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[LinearCapture]]" = weakref.WeakKeyDictionary()


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    # Pickle finds a bound method again by its name, so a pickled layer comes back with torch's own.
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test that stands alone)
        if not torch.compiler.is_compiling():
            return _capturing_forward(self, input)
    return functional.linear(input, self.weight, self.bias)


def _capturing_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    capture = _captures_by_layer[layer]() if layer in _captures_by_layer else None
    if capture is None or weight is not capture.weight or not _is_ordinary_training(inputs, weight, capture.max_rows):
        return functional.linear(inputs, weight, bias)
    rows = _autocast(inputs.reshape(-1, inputs.shape[-1]))
    outputs: Tensor = _Linear.apply(rows, weight, None if bias is None else _autocast(bias), capture)
    return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    casts = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if casts else tensor


def _is_ordinary_training(inputs: Tensor, weight: Tensor, max_rows: int) -> bool:
    if not torch.is_grad_enabled() or not weight.requires_grad or torch.jit.is_tracing():
        return False
    if _torch.is_transforming():
        return False
    dense = type(inputs) is Tensor and inputs.layout == torch.strided and not inputs.is_nested
    return dense and inputs.dim() > 0 and inputs.shape[-1] > 0 and inputs.shape[:-1].numel() <= max_rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, capture: LinearCapture) -> Tensor:
        # Not the weight as autocast wants it: a layer that is called many times would keep a copy for each.
        ctx.save_for_backward(inputs, weight if ctx.needs_input_grad[0] else None)
        ctx.capture = capture
        return functional.linear(inputs, _autocast(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, _, needs_bias, _ = ctx.needs_input_grad
        return (
            gradient @ weight.to(gradient.dtype) if needs_inputs else None,
            None if ctx.capture.offer(inputs, gradient) else gradient.T @ inputs,
            gradient.sum(0) if needs_bias else None,
            None,
        )
