"""An embedding sends only the rows that some rank used, and gets DDP's numbers."""

from unittest import mock

import pytest
import torch
from torch import nn

from paceline.exchange import all_reduce, used_rows
from tests.engine.harness import STEPS, WIDTH, Run, check, make_sgd, pair_the_ranks
from tests.engine.test_cuda import start_collectives_as_on_nccl
from tests.support.ranks import on_ranks

ROWS = 50


class Lookup(nn.Module):
    def __init__(self, rows=ROWS, width=WIDTH, tied=False):
        super().__init__()
        self.words, self.bags = nn.Embedding(rows, width, padding_idx=0), nn.EmbeddingBag(rows, width)
        self.head = nn.Linear(width, rows)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, tokens, use_all=False):
        hidden = self.words(tokens).sum(1) + self.bags(tokens)
        return self.head(hidden) + (hidden @ self.words.weight.T if use_all else 0)


def look_up(run):
    with mock.patch.object(used_rows, "_LEAST_BYTES", 0):
        model, optimizer, net = run.start(Lookup())
    for step in range(STEPS):
        optimizer.zero_grad()
        tokens = (run.batch(2, 3).abs() * 20).long().clamp(max=ROWS - 1) * (step != 2)
        run.backward(net, step == 4, batch=tokens)
        run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()


@pytest.mark.parametrize(("world_size", "prepare"), [(3, None), (4, pair_the_ranks)])
def test_ddps_numbers_whether_few_rows_none_or_all_are_used(world_size, prepare):
    check(look_up, world_size=world_size, prepare=prepare)


def look_up_as_on_nccl():
    pair_the_ranks()
    start_collectives_as_on_nccl()


def test_ddps_numbers_in_nccls_order_of_calls():
    check(look_up, world_size=4, prepare=look_up_as_on_nccl, held=False, overlaps=None)


def count_values_sent(tied):
    run, sizes, reduce = Run("paceline", {}), [], all_reduce._reduce_by_messages
    model = Lookup(8192, 64, tied)
    model.head.requires_grad_(tied)
    _, _, net = run.start(model, make_sgd)
    with mock.patch.object(
        all_reduce, "_reduce_by_messages", lambda part, group: sizes.append(len(part.values)) or reduce(part, group)
    ):
        run.backward(net, batch=torch.tensor([[1, 2, 3 + run.rank]]))
        assert model.words.weight.grad.any() and model.bags.weight.grad.any()
    return sum(sizes)


def test_only_the_used_rows_are_sent():
    assert on_ranks(2, count_values_sent, False) == [2 * 4 * 64] * 2
    assert all(8192 * 64 < values < 8192 * 66 for values in on_ranks(2, count_values_sent, True))
