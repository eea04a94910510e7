"""The exchange for embeddings: it sends only the rows that some rank has used, since all others are exactly zero."""

from collections.abc import Set

import torch
from torch import nn

from paceline.comm.groups import Group
from paceline.exchange.all_reduce import AllReduce, flag_used_rows
from paceline.exchange.base import Context, Reduced
from paceline.exchange.buckets import BucketSlice
from paceline.exchange.compression import GradientSlice, find_rows

_LEAST_BYTES = 2**20  # A smaller table is sent whole sooner than the ranks could agree on its rows.


class UsedRows(AllReduce):
    """The rows are found in the gradient itself, so any other use of the weight costs only the saving."""

    sent_share = 0.25

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tables = find_large_embeddings(context, tied=False)

    def is_usable(self) -> bool:
        return bool(self._tables)

    def select(self, remaining: Set[int]) -> Set[int]:
        return self._tables & remaining & self.context.compression.sent_by("none")

    def prepare(self, piece: BucketSlice) -> GradientSlice:
        return super().prepare(piece)._replace(embedding_rows=find_rows(piece, self._tables))

    def own_message(self, piece: BucketSlice, leaders: Group) -> None:
        """Its size depends on the rows."""

    def reduce_across_hosts(self, part: GradientSlice, leaders: Group) -> Reduced:
        """Forward needs an embedding first, so putting its gather off would gain nothing."""
        tables = [rows.view(part.values) for rows in part.embedding_rows]
        used = leaders.all_gather(flag_used_rows(tables)).any(0) if tables else None
        if used is None or used.all():
            return super().reduce_across_hosts(part, leaders)
        numbers = [flags.nonzero().flatten() for flags in used.split([len(table) for table in tables])]
        rows = [table.index_select(0, own) for table, own in zip(tables, numbers, strict=True)]
        packed = torch.cat([own.flatten() for own in rows])
        super().reduce_across_hosts(part._replace(values=packed), leaders).gather(leaders)
        sums = packed.split([own.numel() for own in rows])
        for table, own, total in zip(tables, numbers, sums, strict=True):
            table.index_copy_(0, own, total.view(-1, table.shape[1]))
        return Reduced.everywhere(len(part.values), leaders)


def find_large_embeddings(context: Context, *, tied: bool) -> set[int]:
    """Those worth sending by rows. A tied one is shared with another kind of layer, such as a language model's head."""
    # A GPU's host has to wait to learn the number of rows, which only a link between hosts makes worthwhile.
    if context.comm.world_size == 1 or (len(context.comm.hosts) == 1 and context.comm.uses_nccl):
        return set()
    in_embeddings, elsewhere = set[int](), set[int]()
    for module in context.modules:
        users = in_embeddings if isinstance(module, nn.Embedding | nn.EmbeddingBag) else elsewhere
        users.update(map(id, module.parameters(recurse=False)))
    chosen = in_embeddings & elsewhere if tied else in_embeddings - elsewhere
    return {
        index
        for index, tensor in enumerate(context.tensors)
        if id(tensor) in chosen and tensor.dim() == 2 and tensor.is_contiguous() and not tensor.is_complex()
        if tensor.nbytes >= _LEAST_BYTES
    }
