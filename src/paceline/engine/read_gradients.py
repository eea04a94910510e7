"""Tells whether the loop has changed gradients that it was free to write to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from paceline import _torch


class ReadGradients:
    """Gradients of one real type, by parameter, that have lost their guards together.

    Torch's own norms show a later change. They are always taken of the whole list, which costs a GPU few kernels, and
    gives the same bits for the same values.
    """

    def __init__(self, gradients: Mapping[int, Tensor]) -> None:
        self.indices, self._gradients = list(gradients), list(gradients.values())
        self._expected = self._measure()

    def correct(self, known: Sequence[Tensor]) -> dict[int, Tensor]:
        """Each gradient's `known` norm, or its present one if it has been changed."""
        present = self._measure()
        norms = torch.stack(list(known)).where(present == self._expected, present.to(known[0].dtype))
        return dict(zip(self.indices, norms.unbind(), strict=True))

    @contextmanager
    def allowing_change(self) -> Iterator[None]:
        """For a change whose effect on the norms is known."""
        were_unchanged = self._measure() == self._expected
        yield
        self._expected = self._measure().where(were_unchanged, math.nan)

    def _measure(self) -> Tensor:
        wide = torch.promote_types(self._gradients[0].dtype, torch.float32)
        with torch.no_grad():
            return torch.stack(list(_torch.foreach_norm(self._gradients, 2, wide)))
