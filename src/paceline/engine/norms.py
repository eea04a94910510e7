"""Knows the norms of one backward's averaged gradients without reading them, and follows their scaling.

Every rank must get the same bits for a norm, or clipping would part the replicas. So a gradient that this rank alone
has read keeps the norm that the others know, unless the loop has changed it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter, is_not

import torch
from torch import Tensor
from torch.linalg import vector_norm

from paceline import _torch
from paceline.engine import guard
from paceline.engine.read_gradients import ReadGradients
from paceline.exchange.norms import SharedNorms


@dataclass(frozen=True, eq=False)
class _Scaling:
    """An operation to queue on gradients, from which the change to their norms can be told."""

    factor: Tensor

    def __call__(self, gradients: list[Tensor]) -> None:
        _torch.foreach_mul(gradients, self.factor)


class GradientNorms:
    """`asked` collects the orders of the norms that the loop wants, so that later steps can measure them."""

    def __init__(self, shared: SharedNorms | None, gradients: Mapping[int, Tensor | None], asked: set[float]) -> None:
        self._shared, self._given, self._asked = shared, gradients, asked
        self._unknown: set[int] = set()
        # For each gradient that has been read. Another's factors are in its queue.
        self._factors: dict[int, list[Tensor]] = {}
        self._read: dict[int, ReadGradients] = {}

    @cached_property
    def _gradients(self) -> dict[int, Tensor]:
        return {index: gradient for index, gradient in self._given.items() if gradient is not None}

    @cached_property
    def _indices(self) -> dict[int, int]:
        """Made on demand, since many loops ask for no norm."""
        return {id(gradient): index for index, gradient in self._gradients.items()}

    def includes(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self._indices

    def includes_all(self, tensors: Iterable[Tensor | None]) -> bool:
        return all(map(self._indices.__contains__, map(id, tensors)))

    @property
    def follows_reads(self) -> bool:
        return self._shared is not None and bool(self._given)

    def close(self) -> None:
        self._given, self._gradients, self._indices, self._read = {}, {}, {}, {}

    def before_read(self, gradients: Iterable[Tensor]) -> None:
        """Their averages are complete, and the loop is about to get at them."""
        if not self.follows_reads:
            return
        indices = (index for index in map(self._indices.get, map(id, gradients)) if index is not None)
        new = {index: self._gradients[index] for index in indices if index not in self._factors}
        for index, gradient in new.items():
            if (factors := _find_pending_factors([gradient])) is None and guard.is_guarded(gradient):
                self._unknown.add(index)
            self._factors[index] = factors or []
        guard.lift(new.values())
        by_type = defaultdict[torch.dtype, dict[int, Tensor]](dict)
        for index, gradient in new.items():
            if not gradient.is_complex():
                by_type[gradient.dtype][index] = gradient
        for alike in by_type.values():
            self._read |= dict.fromkeys(alike, ReadGradients(alike))

    def replace(self, tensors: Sequence[Tensor], order: float) -> list[Tensor]:
        """Tensors with the same total norm. A scalar takes the place of each gradient whose norm is known.

        If all are known, the result is one vector, since each tensor costs a GPU's host several operations.
        """
        if not any(map(self.includes, tensors)) or (norms := self._ask(order)) is None:
            return list(tensors)

        @cache
        def scaled(dtype: torch.dtype, *factors: Tensor) -> tuple[Tensor, ...]:
            return math.prod(factors, start=norms).to(dtype).unbind()

        @cache
        def corrected(read: ReadGradients, dtype: torch.dtype) -> dict[int, Tensor]:
            return read.correct([scaled(dtype, *self._factors[index])[index] for index in read.indices])

        def stand_in(tensor: Tensor) -> Tensor:
            index = self._indices.get(id(tensor))
            if index is None or index in self._unknown or tensor.is_complex():
                return tensor
            if index in self._read:  # A maximum is the same however it is found.
                return corrected(self._read[index], tensor.dtype)[index] if order == 2 else tensor
            factors = _find_pending_factors([tensor])
            return tensor if factors is None else scaled(tensor.dtype, *factors)[index]

        with guard.bypassed():
            are_alike = self.includes_all(tensors) and have_one_real_type(tensors)
            if are_alike and (factors := _find_pending_factors(tensors)) is not None:  # the usual case
                return [_select(math.prod(factors, start=norms), self._indices_of(tensors)).to(tensors[0].dtype)]
            replaced = list(map(stand_in, tensors))
            are_known = all(map(is_not, replaced, tensors)) and have_one_real_type(replaced)
            return [torch.stack(replaced)] if are_known else replaced

    def probe_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        """A scalar that is finite if all of their values are."""
        norms = self._ask(2.0)
        if norms is not None and (factors := _find_pending_factors(gradients)) is not None:  # the usual case
            return (_select(math.prod(factors, start=norms), sorted(self._indices_of(gradients))) * 0).sum()
        known = () if norms is None else norms.unbind()
        probes = [torch.zeros((), dtype=torch.float64, device=gradients[0].device)]
        for index, gradient in zip(self._indices_of(gradients), gradients, strict=True):
            if known and (factors := _find_pending_factors([gradient])) is not None:
                probes += [known[index], *map(Tensor.double, factors)]
            elif gradient.numel():
                probes.append(vector_norm(gradient, math.inf).double())
        return (torch.stack(probes) * 0).sum()

    def scale(self, gradients: Sequence[Tensor], factor: Tensor) -> None:
        """Multiply them by a scalar, which must not change afterwards."""
        indices = list(filter(self._read.__contains__, self._indices_of(gradients))) if self._read else []
        with ExitStack() as stack:
            for read in dict.fromkeys(map(self._read.__getitem__, indices)):
                stack.enter_context(read.allowing_change())
            guard.queue(gradients, _Scaling(factor))
        for index in indices:
            self._factors[index].append(factor)

    def clamp(self, gradients: Sequence[Tensor], limit: float) -> None:
        guard.queue(gradients, lambda tensors: _torch.foreach_clamp(tensors, -limit, limit))
        self._unknown.update(self._indices_of(gradients))

    def _ask(self, order: float) -> Tensor | None:
        self._asked.add(order)
        return self._shared.wait(order) if self._shared is not None and order in self._shared.orders else None

    def _indices_of(self, gradients: Iterable[Tensor]) -> list[int]:
        return list(map(self._indices.__getitem__, map(id, gradients)))


def _find_pending_factors(gradients: Sequence[Tensor]) -> list[Tensor] | None:
    """None unless all of the gradients are unread, and have the same scalings queued on them and nothing else."""
    if (queue := guard.find_common_queue(gradients)) is None:
        return None
    factors = [operation.factor for operation in queue if isinstance(operation, _Scaling)]
    return factors if len(factors) == len(queue) else None


def _select(norms: Tensor, indices: list[int]) -> Tensor:
    """Indexing by a list would copy it to a GPU, for which the host would wait."""
    if indices == list(range(len(norms))):
        return norms
    return torch.stack(list(map(norms.unbind().__getitem__, indices)))


def have_one_real_type(tensors: Sequence[Tensor]) -> bool:
    return len(set(map(attrgetter("dtype"), tensors))) == 1 and not tensors[0].is_complex()
