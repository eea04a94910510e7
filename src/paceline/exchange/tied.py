"""The exchange for an embedding that is tied to a language model's head: it sends the gradient in two parts.

The whole gradient is ready last and needed first. But the head's part is ready as backward begins, and the rest has
only the rows that were looked up.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from paceline.comm.groups import Group
from paceline.exchange.all_reduce import AllReduce
from paceline.exchange.base import Context
from paceline.exchange.buckets import Bucket
from paceline.exchange.used_rows import find_large_embeddings

_MOST_ROWS_SHARE = 0.1  # Those rows are sent twice, and more would cost what the earlier start gains.
_HEAPS_EXPONENT = 0.7  # A text that is n times as long has about n ** 0.7 times as many different tokens.


class Rest:
    """The rows in which a gradient differs from its first part. They are found by value, so none can be missed."""

    def __init__(self, whole: Tensor, first_part: Tensor | None, world_size: int) -> None:
        if first_part is None:
            first_part, self._flags = whole, whole.new_zeros(len(whole), dtype=torch.bool)
        else:
            self._flags = (whole != first_part).any(1)
        self.numbers = self._flags.nonzero().flatten()
        self._rows = (whole[self.numbers] - first_part[self.numbers]) / world_size

    def average(self, group: Group) -> None:
        numbers = group.all_gather(self._flags.view(torch.uint8)).any(0).nonzero().flatten()
        rows = self._rows.new_zeros(len(numbers), self._rows.shape[1])
        rows.index_copy_(0, torch.searchsorted(numbers, self.numbers), self._rows)
        if len(rows):
            group.all_reduce(rows)
        self._all_numbers, self._average, self._host_numbers = numbers, rows, numbers.tolist()

    def add_average_to(self, table: Tensor) -> None:
        table.index_add_(0, self._all_numbers, self._average)

    def sum_with(self, table: Tensor, span: range) -> Tensor:
        """What `add_average_to` will leave at these places in the flattened table."""
        width = table.shape[1]
        first, stop = span.start // width, -(-span.stop // width)
        own = slice(bisect_left(self._host_numbers, first), bisect_left(self._host_numbers, stop))
        rows = table[first:stop].index_add(0, self._all_numbers[own] - first, self._average[own])
        return rows.flatten()[span.start - first * width : span.stop - first * width]


class TiedEmbeddings(AllReduce):
    """The parts are summed apart however early the first one is sent, so that timing has no effect on rounding."""

    shares_buckets = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Servers, like a codec, save more than this would.
        self._tables = [] if context.comm.servers else sorted(find_large_embeddings(context, tied=True))
        self._sent_whole: set[int] = set()
        self._first_parts: dict[int, Tensor] = {}
        self._rests: dict[int, Rest] = {}
        self._loaded: set[int] = set()
        self._split_in_this_backward: Set[int] = frozenset()

    @property
    def wanted(self) -> Set[int]:
        return set(filter(self.is_exact, self._tables)) - self._sent_whole

    def is_usable(self) -> bool:
        return bool(self._tables)

    def select(self, remaining: Set[int]) -> Set[int]:
        """A first backward learns from its own metadata before it selects, and must still select as any other would."""
        return set(filter(self.is_exact, self.wanted | self._split_in_this_backward)) & remaining

    def forget_parts(self) -> None:
        """Call before each backward, and once its gradients have been sent."""
        self._first_parts, self._rests, self._loaded = {}, {}, set()
        self._split_in_this_backward = frozenset()

    def offer(self, index: int, part: Tensor) -> None:
        """`part` is what autograd has so far, and has yet to add to the gradient."""
        kept = self.context.tensors[index].grad
        self._first_parts[index] = part if kept is None else kept + part

    def load(self, buckets: Sequence[Bucket], tensors: Mapping[int, Tensor | None]) -> None:
        for bucket in buckets:
            self._rest_of(bucket.members[0])
            self.load_first_part(bucket)

    def load_first_part(self, bucket: Bucket) -> None:
        """Or the whole gradient, if no part of it was offered."""
        if (index := bucket.members[0]) not in self._loaded:
            self._loaded.add(index)
            super().load([bucket], {index: self._first_parts.get(index, self.context.tensors[index].grad)})

    def rest_of(self, bucket: Bucket) -> Rest:
        return self._rests[bucket.members[0]]

    def metadata(self) -> list[float]:
        self._split_in_this_backward = self.wanted
        return [len(self._rest_of(index).numbers) if index in self._first_parts else 0 for index in self._tables]

    def learn(self, maxima: Sequence[float]) -> None:
        for index, rows in zip(self._tables, maxima, strict=True):
            all_rows = rows * self.context.comm.world_size**_HEAPS_EXPONENT
            if all_rows > _MOST_ROWS_SHARE * self.context.tensors[index].shape[0]:
                self._sent_whole.add(index)

    def state_dict(self) -> dict[str, Any]:
        return {"whole_tables": sorted(self.context.names[i] for i in self._sent_whole)} if self._sent_whole else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sent_whole = {i for i in self._tables if self.context.names[i] in state.get("whole_tables", ())}

    @torch.no_grad()
    def _rest_of(self, index: int) -> Rest:
        if index not in self._rests:
            table = self.context.tensors[index]
            whole = table.grad if table.grad is not None else torch.zeros_like(table)
            self._rests[index] = Rest(whole, self._first_parts.get(index), self.context.comm.world_size)
        return self._rests[index]
