"""The exchange for `factors=True`: ranks gather a Linear layer's inputs and output gradients, and multiply locally.

The weight's gradient is the product of those two factors, which for a wide layer and a small batch are far smaller.
"""

import math
from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.comm.channels import Collective
from paceline.comm.executor import Work
from paceline.comm.groups import Group
from paceline.exchange.base import Context, Exchange, Reduced
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.exchange.linear_capture import LinearCapture, capture_linears, multiply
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
        if self._captures:
            self._channel = context.comm.open_channel("factors")
            # NCCL could agree on the sizes only by way of the GPUs, for which the host would have to wait.
            self._between_hosts = context.comm.open_host_channel("factors") if context.comm.uses_nccl else None
        self._rows: dict[int, float] = {}  # the most that any rank had, when each weight was first seen
        self._fallbacks = dict.fromkeys(self._captures, 0)  # steps in which the dense gradient had to be sent
        self._capturing = False
        self._outputs: Mapping[int, Tensor] = {}
        self._captured: dict[int, Tensor] = {}  # factors that make up the whole of this backward's gradient
        self._loaded: dict[int, Tensor] = {}
        self._rounds_alike = True  # whether all ranks have got the same bits from the same product
        self._compared: set[tuple[object, ...]] = set()

    def is_usable(self) -> bool:
        return bool(self._captures)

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

    def load(self, buckets: Sequence[Bucket], tensors: Mapping[int, Tensor | None]) -> None:
        for bucket in buckets:
            (index,) = bucket.members
            if (factors := self._factors_of(index)) is None:
                super().load([bucket], tensors)
            else:
                self._loaded[index] = factors

    def prepare(self, piece: BucketSlice) -> FactoredGradient:
        (index,) = piece.bucket.members
        average, factors = piece.bucket.views[index], self._loaded.pop(index, None)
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
            self._set_fallbacks(index, self._fallbacks[index] + (1 if index in self._rows else _MAX_FALLBACKS))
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
            "factor_strikes": {names[index]: count for index, count in self._fallbacks.items() if count},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            indices = {self.context.names[index]: index for index in self._captures}
            self._rows = {indices[name]: rows for name, rows in state["factor_rows"].items() if name in indices}
            for name, index in indices.items():
                self._set_fallbacks(index, state["factor_strikes"].get(name, 0))

    def close(self) -> None:
        for capture in self._captures.values():
            capture.close()

    def _attach_captures(self) -> dict[int, LinearCapture]:
        context = self.context
        # Between the GPUs of one host, NCCL sends a gradient sooner than factors could be copied out.
        if not context.options.factors or (len(context.comm.hosts) == 1 and context.comm.uses_nccl):
            return {}
        max_rows = partial(self._max_rows, compression=context.compression.name)
        return capture_linears(context, max_rows, self._accumulated)

    def _set_fallbacks(self, index: int, count: int) -> None:
        self._fallbacks[index], self._captures[index].is_wanted = count, count < _MAX_FALLBACKS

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
        capture = self._captures[index]
        weight, factors = capture.weight, capture.take()
        if factors is None or not weight.requires_grad:  # It may have been frozen since the forward.
            return
        # Zeros are what zero_grad(set_to_none=False) leaves.
        if self._capturing and (weight.grad is None or not weight.grad.any()):
            self._captured[index] = factors
        if index not in self._captured or index not in self._outputs:
            capture.accumulate(factors)
        elif weight.grad is None:
            weight.grad = self._outputs[index].data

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
