"""Follows the norms of gradients that have lost their guards, and that the loop is therefore free to change."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor

from paceline import _torch
from paceline.comm.streams import keep_for_current_stream

Factors = tuple[Tensor, ...] | None
"""What an average has been multiplied by. None if it has been changed in another way."""


class ReadGradients:
    """Gradients of one real type, by parameter, that have lost their guards together.

    Torch's own norms show a later change. They are always taken of the whole list, which costs a GPU few kernels, and
    gives the same bits for the same values.
    """

    def __init__(self, gradients: Mapping[int, Tensor], factors: Mapping[int, Factors]) -> None:
        self._gradients = list(gradients.values())
        self._factors = {index: factors[index] for index in gradients}
        self._expected = self._measure()

    def find_norms(self, scaled: Callable[..., Sequence[Tensor]]) -> dict[int, Tensor]:
        """Each gradient's 2-norm. `scaled(dtype, *factors)` has those that hold unless the loop has made a change."""
        dtype, present = self._find_dtype(), self._measure()
        measured = present.to(dtype)
        known = [
            own if factors is None else scaled(dtype, *factors)[index]
            for (index, factors), own in zip(self._factors.items(), measured.unbind(), strict=True)
        ]
        norms = torch.stack(known).where(present == keep_for_current_stream(self._expected), measured)
        return dict(zip(self._factors, norms.unbind(), strict=True))

    @contextmanager
    def scaling(self, indices: Sequence[int], factor: Tensor) -> Iterator[None]:
        """The block multiplies those gradients by the factor."""
        were_unchanged = self._measure() == keep_for_current_stream(self._expected)
        yield
        self._expected = self._measure().where(were_unchanged, math.nan)
        for index in indices:
            if (factors := self._factors[index]) is not None:
                self._factors[index] = (*factors, factor)

    def note_changes(self, indices: Sequence[int]) -> None:
        """Even if no value differs: a rank that has not read those gradients cannot tell."""
        self._factors |= dict.fromkeys(indices)

    def _find_dtype(self) -> torch.dtype:
        """The loop may have converted some."""
        return reduce(torch.promote_types, {gradient.dtype for gradient in self._gradients})

    def _measure(self) -> Tensor:
        wide = torch.promote_types(self._find_dtype(), torch.float32)
        with torch.no_grad():
            return torch.stack(list(_torch.foreach_norm(self._gradients, 2, wide)))
