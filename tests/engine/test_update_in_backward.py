"""`update_in_backward` gives DDP's numbers, or stands down, or says that its promise was broken."""

import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from paceline.engine import blocked_updates
from tests.engine.harness import STEPS, WIDTH, check, make_mlp, train
from tests.engine.test_models import follow_route, train_checkpointed, train_model
from tests.support.ranks import on_ranks, outcomes_on_ranks

EARLY = {"update_in_backward": True}
BREACHES = ["rate", "gradient", "replaced", "weight", "hook", "backward"]


def train_with_a_schedule(run):
    model, optimizer, net = run.start(make_optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        with run.no_sync():
            run.backward(net)
        run.backward(net)
        if step == 4:
            run.see(model[4].weight.grad)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("world_size", [1, 3])
def test_schedules_accumulation_and_a_read_gradient(world_size):
    check(train_with_a_schedule, world_size=world_size, **EARLY)


@pytest.mark.parametrize(
    "loop",
    [(train_model, "tied"), (train_checkpointed, False), (follow_route, "different on every rank", True)],
    ids=["tied", "checkpointed", "unused"],
)
def test_awkward_models(loop):
    check(*loop, **EARLY)


def await_an_update_within_backward():
    model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(4)))
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), **EARLY)
    weights = []

    def look(*_):
        weights.append(model[3].weight.detach().clone())

    for step in range(2):
        optimizer.zero_grad()
        inputs = torch.randn(2, 300, requires_grad=True)
        output = model(inputs)
        if step == 1:
            look()
            inputs.register_hook(look)
        output.sum().backward()
        optimizer.step()
    look()
    return weights


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_last_layer_is_updated_before_backward_ends(world_size):
    for before, during, after in on_ranks(world_size, await_an_update_within_backward):
        assert not torch.equal(before, during)
        assert torch.equal(during, after)


def update_in_blocks_that_outlast_backward(run):
    _, optimizer, net = run.start(nn.Sequential(*(nn.Linear(300, 300) for _ in range(4))))
    in_blocks, blocks, has_blocks = blocked_updates.in_blocks, [], threading.Event()

    def keep_blocks(*arguments):
        blocks.append(result := in_blocks(*arguments))
        has_blocks.set()
        return result

    def await_blocks(_gradient):
        assert has_blocks.wait(20)

    with mock.patch.multiple(blocked_updates, BLOCK_VALUES=1024, in_blocks=keep_blocks):
        for step in range(STEPS + 2):
            batch = run.batch(2, 300).requires_grad_()
            if run.engine == "paceline" and step > 2:
                batch.register_hook(await_blocks)
            loss = net(batch).square().mean()
            optimizer.zero_grad()
            blocks.clear()
            has_blocks.clear()
            loss.backward()
            optimizer.step()
        paceline.synchronize()


def test_an_updates_own_views_are_not_taken_for_the_users_aliases():
    check(update_in_blocks_that_outlast_backward, held=False, overlaps="some", **EARLY)


def read_an_alias_from_a_hook(run, set_to_none):
    model, optimizer, net = run.start()
    aliases = []
    for step in range(STEPS):
        if step == 3:
            model[4].weight.register_post_accumulate_grad_hook(lambda weight: aliases.append(weight.grad.view(-1)))
        optimizer.zero_grad(set_to_none=set_to_none)
        run.backward(net)
        run.see(*aliases)
        aliases.clear()
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_hooks_alias_still_shows_the_average(set_to_none):
    check(read_an_alias_from_a_hook, set_to_none, note=..., **EARLY)


def break_the_promise(run, how, first_step):
    model, optimizer, net = run.start(make_mlp())
    for step in range(STEPS):
        if step == first_step and how == "hook":
            optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 1e-3))
        optimizer.zero_grad()
        run.backward(net)
        if step >= first_step and how == "rate":
            optimizer.param_groups[0]["lr"] *= 0.5
        elif step >= first_step and how == "gradient":
            model[4].weight.grad.data.mul_(2)
        elif step >= first_step and how == "replaced":
            model[4].weight.grad = torch.ones(WIDTH, WIDTH)
        elif step >= first_step and how == "weight":
            model[4].weight.detach().mul_(0.9)
        elif step >= first_step and how == "backward":
            run.backward(net, batch=run.batch(2, WIDTH))
        optimizer.step()


@pytest.mark.parametrize("how", BREACHES)
def test_a_loop_that_breaks_the_promise_from_the_start_gets_ordinary_updates(how):
    result = check(break_the_promise, how, 0, overlaps=how != "hook", note=..., **EARLY)
    assert sum("update_in_backward is off" in note for note in result.notes) == 1


@pytest.mark.parametrize("how", BREACHES)
def test_a_promise_broken_later_is_an_error(how):
    for failure in outcomes_on_ranks(2, train, "paceline", break_the_promise, (how, 4), EARLY):
        assert "Pass update_in_backward=False" in failure.message


class RecomputesWithALaterWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.last(
            checkpoint(lambda x: self.first(x).tanh() @ self.last.weight.clone().detach(), x, use_reentrant=False)
        )


def recompute_with_a_later_weight(run):
    _, optimizer, net = run.start(RecomputesWithALaterWeight())
    for _ in range(STEPS):
        run.step(net, optimizer)


def test_recomputing_with_an_updated_weight_is_an_error():
    for failure in outcomes_on_ranks(2, train, "paceline", recompute_with_a_later_weight, (), EARLY):
        assert "backward computed with last.weight again" in failure.message


def test_clipping_turns_it_off():
    check(break_the_promise, "nothing", 0, max_grad_norm=100.0, note="max_grad_norm needs every gradient", **EARLY)
