"""An embedding sends only the rows that were used, or a tied one its head's part early, with DDP's numbers."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import paceline
from paceline.engine import exchange_state, load_exchange_state
from paceline.engine.registry import engine_of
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


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.middle = nn.Embedding(400, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 400)
        self.head.weight = self.words.weight

    def forward(self, tokens, how=""):
        hidden = self.middle(torch.ones(WIDTH) if how == "no lookup" else self.words(tokens).tanh())
        if how == "dense rest":
            hidden = hidden + self.words.weight.mean(0)
        return hidden if how == "no head" else self.head(hidden)


def start_tied(run):
    mock.patch.object(used_rows, "_LEAST_BYTES", 0).start()
    return run.start(Tied(), unused=True)


def draw_tokens(run):
    return (run.batch(2, 3).abs() * 100).long().clamp(max=399)


def train_tied(run, how):
    model, optimizer, net = start_tied(run)
    if how == "hook":
        model.words.weight.register_hook(lambda gradient: gradient * (torch.arange(400) > 200)[:, None])
    for step in range(STEPS + 1):
        optimizer.zero_grad(set_to_none=how not in ("zero in place", "keep an alias"))
        if how == "keep an alias" and step == 2:
            alias = model.words.weight.grad.data
        if how in ("accumulate", "two backwards"):
            with run.no_sync() if how == "accumulate" else nullcontext():
                run.backward(net, batch=draw_tokens(run))
        with torch.autocast("cpu", enabled=how == "autocast"):
            run.backward(net, how if step == 3 and run.rank == 1 else "", batch=draw_tokens(run))
        if how == "keep an alias" and step >= 2:
            run.see(alias)
        if how != "no clipping":
            run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.5, "inf" if step == 4 else 2))
        optimizer.step()


@pytest.mark.parametrize(
    "how",
    [
        *("no clipping", "accumulate", "two backwards", "zero in place", "keep an alias", "autocast"),
        *("no lookup", "no head", "dense rest", "hook"),
    ],
)
def test_a_tied_embedding_gets_ddps_numbers(how):
    check(train_tied, how, world_size=2 if how == "autocast" else 3, note=..., overlaps="some")


@pytest.mark.slow
def test_a_tied_embedding_on_hosts_of_two_in_the_wrapper_and_under_the_verifier():
    check(train_tied, "", world_size=4, prepare=pair_the_ranks, engine="wrapper", overlaps="some")
    check(train_tied, "", world_size=4, prepare=look_up_as_on_nccl, held=False, overlaps=None)
    check(train_tied, "accumulate", job={"env": {"PACELINE_VERIFY": "4"}}, note="verified", overlaps="some")
    check(train_tied, "no clipping", update_in_backward=True, overlaps="some")


def watch_the_heads_part(restart_step, dense_step):
    """The weights in the end, and whether the table had been started in each step as backward reached the middle."""
    run, early = Run("paceline", {}), []
    model, optimizer, net = start_tied(run)

    def look(_gradient):
        gradients = engine_of(model).step.gradients
        early.append(gradients is not None and gradients.layout.bucket_of[0] in gradients.reduction.sendable)

    model.middle.bias.register_hook(look)
    for step in range(STEPS):
        if step == restart_step:
            state = exchange_state(model)
            paceline.parallelize(model, optimizer)
            load_exchange_state(model, state, same_workers=True)
        optimizer.zero_grad()
        run.backward(net, "dense rest" if step == dense_step else "", batch=draw_tokens(run))
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist(), early


@pytest.mark.parametrize(("dense_step", "early_steps"), [(None, [1, 2, 3, 4, 5]), (2, [1, 2])])
@pytest.mark.slow
def test_the_heads_part_goes_first_until_the_rest_is_dense_and_a_restart_changes_no_bit(dense_step, early_steps):
    weights, early = on_ranks(3, watch_the_heads_part, None, dense_step)[0]
    assert [step for step, is_early in enumerate(early) if is_early] == early_steps
    for restart_step in 2, 3:
        assert on_ranks(3, watch_the_heads_part, restart_step, dense_step)[0][0] == weights
