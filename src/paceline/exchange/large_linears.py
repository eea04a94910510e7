"""Computes the gradient of a large Linear weight in its bucket, on a CPU.

Autograd would take fresh pages from the system for it in every step, which costs more time than the arithmetic.
"""

import torch
from torch import Tensor

from paceline.exchange.base import Context
from paceline.exchange.layout import Layout
from paceline.exchange.linear_capture import capture_linears
from paceline.exchange.used_rows import find_large_embeddings
from paceline.runtime import process

_MOST_COPIED_SHARE = 0.25  # of the weight's size. The factors are copied, so a large batch gains nothing.


class LargeLinears:
    def __init__(self, context: Context) -> None:
        tied = find_large_embeddings(context, tied=True)

        def max_rows(index: int) -> int:
            weight = context.tensors[index]
            if index in tied or not process.is_slow_to_free(weight):
                return 0
            return int(_MOST_COPIED_SHARE * weight.numel() / sum(weight.shape))

        # Under autocast, the product would be rounded otherwise than torch's own.
        self._captures = capture_linears(context, max_rows, self._accumulated, under_autocast=False)
        self._places: dict[int, Tensor] = {}

    def use_buckets(self, layout: Layout | None) -> None:
        """Pass the layout only while a backward runs that is free to write to its buckets."""
        self._places = {i: layout.place_of(i) for i in self._captures if layout and i in layout.bucket_of}

    def close(self) -> None:
        for capture in self._captures.values():
            capture.close()

    @torch.no_grad()
    def _accumulated(self, index: int) -> None:
        capture = self._captures[index]
        if (factors := capture.take()) is not None and capture.weight.requires_grad:
            capture.accumulate(factors, self._places.get(index))
