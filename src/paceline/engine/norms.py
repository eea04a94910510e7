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

from paceline import _torch
from paceline.engine import guard
from paceline.engine.read_gradients import Factors, ReadGradients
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
        new = {index: self._gradients[index] for index in indices if index not in self._read}
        factors = {index: _find_pending_factors([g]) if guard.is_guarded(g) else () for index, g in new.items()}
        guard.lift(new.values())
        by_type = defaultdict[torch.dtype, dict[int, Tensor]](dict)
        for index, gradient in new.items():
            if not gradient.is_complex():
                by_type[gradient.dtype][index] = gradient
        for alike in by_type.values():
            self._read |= dict.fromkeys(alike, ReadGradients(alike, factors))

    def replace(self, tensors: Sequence[Tensor], order: float) -> list[Tensor]:
        """Tensors with the same total norm. A scalar takes the place of each gradient whose norm is known.

        If all are known, the result is one vector, since each tensor costs a GPU's host several operations.
        """
        if not any(map(self.includes, tensors)) or (norms := self._ask(order)) is None:
            return list(tensors)
        with guard.bypassed():
            are_alike = self.includes_all(tensors) and have_one_real_type(tensors)
            if are_alike and (factors := _find_pending_factors(tensors)) is not None:  # the usual case
                return [_select(_scale(norms, order, tensors[0].dtype, factors), self._indices_of(tensors))]
            known = self._find_each([t for t in tensors if id(t) in self._indices and not t.is_complex()], norms, order)
            replaced = [known.get(id(tensor), tensor) for tensor in tensors]
            are_known = all(map(is_not, replaced, tensors)) and have_one_real_type(replaced)
            return [torch.stack(replaced)] if are_known else replaced

    def probe_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        """A scalar that is finite if all of their values are. They have one type."""
        norms = self._ask(2.0)
        if norms is not None and (factors := _find_pending_factors(gradients)) is not None:  # the usual case
            in_order = sorted(self._indices_of(gradients))  # which is the quickest to select
            return (_select(math.prod(factors, start=norms), in_order) * 0).sum()
        known = () if norms is None else norms.unbind()
        probes, others = [torch.zeros((), dtype=torch.float64, device=gradients[0].device)], []
        for index, gradient in zip(self._indices_of(gradients), gradients, strict=True):
            if known and (factors := _find_pending_factors([gradient])) is not None:
                probes += [known[index], *map(Tensor.double, factors)]
            elif gradient.numel():
                others.append(guard.touch(gradient))
        if others:
            probes.append(torch.stack(list(_torch.foreach_norm(others, math.inf, others[0].dtype))).max().double())
        return (torch.stack(probes) * 0).sum()

    def scale(self, gradients: Sequence[Tensor], factor: Tensor) -> None:
        """Multiply them by a scalar, which must not change afterwards."""
        with ExitStack() as stack:
            for read, indices in self._group_read(gradients).items():
                stack.enter_context(read.scaling(indices, factor))
            guard.queue(gradients, _Scaling(factor))

    def clamp(self, gradients: Sequence[Tensor], limit: float) -> None:
        guard.queue(gradients, lambda tensors: _torch.foreach_clamp(tensors, -limit, limit))
        for read, indices in self._group_read(gradients).items():
            read.note_changes(indices)

    def _find_each(self, gradients: Sequence[Tensor], norms: Tensor, order: float) -> dict[int, Tensor]:
        """The gradients' norms by their `id`. A maximum of one that has been read is left to torch."""

        @cache
        def scaled(dtype: torch.dtype, *factors: Tensor) -> tuple[Tensor, ...]:
            return _scale(norms, order, dtype, factors).unbind()

        by_index = dict(zip(self._indices_of(gradients), gradients, strict=True))
        for index, gradient in by_index.items():
            if index not in self._read and _find_pending_factors([gradient]) is None:
                guard.touch(gradient)  # so that it is measured as on a rank that had read it already
        found: dict[int, Tensor] = {}
        for read in self._group_read(gradients) if order == 2 else ():
            found |= read.find_norms(scaled)
        for index, gradient in by_index.items():
            if index not in self._read and (factors := _find_pending_factors([gradient])) is not None:
                found[index] = scaled(gradient.dtype, *factors)[index]
        return {id(self._gradients[index]): norm for index, norm in found.items()}

    def _group_read(self, gradients: Sequence[Tensor]) -> dict[ReadGradients, list[int]]:
        groups = defaultdict(list)
        for index in filter(self._read.__contains__, self._indices_of(gradients)) if self._read else ():
            groups[self._read[index]].append(index)
        return groups

    def _ask(self, order: float) -> Tensor | None:
        self._asked.add(order)
        return self._shared.wait(order) if self._shared is not None and order in self._shared.orders else None

    def _indices_of(self, gradients: Iterable[Tensor]) -> list[int]:
        return list(map(self._indices.__getitem__, map(id, gradients)))


def _find_pending_factors(gradients: Sequence[Tensor]) -> Factors:
    """None unless all of the gradients are unread, and have the same scalings queued on them and nothing else."""
    if (queue := guard.find_common_queue(gradients)) is None:
        return None
    factors = tuple(operation.factor for operation in queue if isinstance(operation, _Scaling))
    return factors if len(factors) == len(queue) else None


def _scale(norms: Tensor, order: float, dtype: torch.dtype, factors: Sequence[Tensor]) -> Tensor:
    """A maximum is rounded after each factor, as the values are. It then has the bits that reading them would give."""
    if order == 2:
        return math.prod(factors, start=norms).to(dtype)
    maxima = norms.to(dtype, copy=True)
    for factor in factors:
        _Scaling(factor)([maxima])
    return maxima


def _select(norms: Tensor, indices: list[int]) -> Tensor:
    """Indexing by a list would copy it to a GPU, for which the host would wait."""
    if indices == list(range(len(norms))):
        return norms
    return torch.stack(list(map(norms.unbind().__getitem__, indices)))


def have_one_real_type(tensors: Sequence[Tensor]) -> bool:
    return len(set(map(attrgetter("dtype"), tensors))) == 1 and not tensors[0].is_complex()
