"""Knows the norms of one backward's averaged gradients without reading them, and follows their scaling.

Every rank must get the same bits for a norm, or clipping would part the replicas. So a gradient that this rank alone
has read keeps the norm that the others know, unless the loop has changed it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from operator import attrgetter, is_not

import torch
from torch import Tensor
from torch.linalg import vector_norm

from paceline import _torch
from paceline.engine import guard
from paceline.exchange.norms import SharedNorms


class GradientNorms:
    """`asked` collects the orders of the norms that the loop wants, so that later steps can measure them."""

    def __init__(self, shared: SharedNorms | None, gradients: Mapping[int, Tensor | None], asked: set[float]) -> None:
        self._shared, self._given, self._asked = shared, gradients, asked
        self._factors: defaultdict[int, tuple[Tensor, ...]] = defaultdict(tuple)
        self._unknown: set[int] = set()
        self._when_read: dict[int, Tensor] = {}  # torch's own norm of each gradient, which shows a later change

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

    def close(self) -> None:
        self._given, self._gradients, self._indices = {}, {}, {}

    def before_read(self, gradients: Iterable[Tensor | None]) -> None:
        """Their averages are complete, and the loop is about to get at them."""
        for gradient in gradients if self._shared is not None and self._indices else ():
            if gradient is None or (index := self._indices.get(id(gradient))) is None or index in self._when_read:
                continue
            if guard.is_guarded(gradient) and not self._is_pending(index):
                self._unknown.add(index)
            guard.lift([gradient])
            self._when_read[index] = _torchs_norm(gradient)

    def replace(self, tensors: Sequence[Tensor], order: float) -> list[Tensor]:
        """Tensors with the same total norm. A scalar takes the place of each gradient whose norm is known.

        If all are known, the result is one vector, since each tensor costs a GPU's host several operations.
        """
        if not any(map(self.includes, tensors)) or (norms := self._ask(order)) is None:
            return list(tensors)

        @cache
        def scaled(dtype: torch.dtype, *factors: Tensor) -> tuple[Tensor, ...]:
            return math.prod(factors, start=norms).to(dtype).unbind()

        def stand_in(tensor: Tensor) -> Tensor:
            index = self._indices.get(id(tensor))
            if index is None or index in self._unknown or tensor.is_complex():
                return tensor
            known = scaled(tensor.dtype, *self._factors[index])[index]
            if self._is_pending(index):
                return known
            if order != 2 or index not in self._when_read:  # A maximum is the same however it is found.
                return tensor
            now = _torchs_norm(tensor)
            return known.where(now == self._when_read[index], now.to(tensor.dtype))

        with guard.bypassed():
            if self._are_all_as_sent(tensors, len(norms)):
                return [norms.to(tensors[0].dtype)]
            replaced = list(map(stand_in, tensors))
            are_known = all(map(is_not, replaced, tensors)) and have_one_real_type(replaced)
            return [torch.stack(replaced)] if are_known else replaced

    def probe_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        """A scalar that is finite if all of their values are."""
        known = () if (norms := self._ask(2.0)) is None else norms.unbind()
        probes = [torch.zeros((), dtype=torch.float64, device=gradients[0].device)]
        for gradient in gradients:
            index = self._indices[id(gradient)]
            if known and self._is_pending(index) and index not in self._unknown:
                probes += [known[index], *map(Tensor.double, self._factors[index])]
            elif gradient.numel():
                probes.append(vector_norm(gradient, math.inf).double())
        return (torch.stack(probes) * 0).sum()

    def scale(self, gradients: Sequence[Tensor], factor: Tensor) -> None:
        """Multiply them by a scalar, which must not change afterwards."""
        indices = [self._indices[id(gradient)] for gradient in gradients]
        read = {i: _torchs_norm(self._gradients[i]) == self._when_read[i] for i in indices if i in self._when_read}
        guard.queue(gradients, lambda tensors: _torch.foreach_mul(tensors, factor))
        for index in indices:
            self._factors[index] += (factor,)
        for index, was_unchanged in read.items():
            self._when_read[index] = _torchs_norm(self._gradients[index]).where(was_unchanged, math.nan)

    def clamp(self, gradients: Sequence[Tensor], limit: float) -> None:
        guard.queue(gradients, lambda tensors: _torch.foreach_clamp(tensors, -limit, limit))
        self._unknown.update(self._indices[id(gradient)] for gradient in gradients)

    def _ask(self, order: float) -> Tensor | None:
        self._asked.add(order)
        return self._shared.wait(order) if self._shared is not None and order in self._shared.orders else None

    def _are_all_as_sent(self, tensors: Sequence[Tensor], count: int) -> bool:
        """Whether they are the gradients of all parameters in order, pending, of one real type, and unchanged."""
        indices = list(map(self._indices.get, map(id, tensors)))
        if self._unknown or any(self._factors.values()) or indices != list(range(count)):
            return False
        return guard.are_untouched(tensors) and have_one_real_type(tensors)

    def _is_pending(self, index: int) -> bool:
        """Whether the gradient is unread, and has nothing queued on it but the known factors."""
        gradient = self._gradients[index]
        return guard.is_guarded(gradient) and len(guard.queued(gradient)) == len(self._factors[index])


def have_one_real_type(tensors: Sequence[Tensor]) -> bool:
    return len(set(map(attrgetter("dtype"), tensors))) == 1 and not tensors[0].is_complex()


def _torchs_norm(gradient: Tensor) -> Tensor:
    norm: Tensor = vector_norm(gradient.detach(), dtype=torch.promote_types(gradient.dtype, torch.float32))
    return norm
