"""Updates that are kept from step to step notice whatever the loop changes in between."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from paceline.engine.repeated_updates import RepeatedUpdates
from tests.engine.harness import WIDTH, Run, check, hold_slices_back, make_mlp, make_sgd
from tests.support.ranks import on_ranks


def rebind_state(run, model, optimizer):
    optimizer.state[model[2].weight]["momentum_buffer"] = torch.ones(WIDTH, WIDTH)


def alias_state(run, model, optimizer):
    return optimizer.state[model[2].weight]["momentum_buffer"].view(-1)


def hold_state(run, model, optimizer):
    return optimizer.state[model[2].weight]["momentum_buffer"]


def rebind_weight(run, model, optimizer):
    model[2].weight.data = model[2].weight.data.clone()


def transpose_weight(run, model, optimizer):
    model[2].weight.data = model[2].weight.data.t()


def regroup(run, model, optimizer):
    optimizer.param_groups.append(optimizer.param_groups[0] | {"params": [], "lr": 0.01})
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop(2))


CHANGES = {
    **{
        each.__name__: each
        for each in (rebind_state, alias_state, hold_state, rebind_weight, transpose_weight, regroup)
    },
    "alias_weight": lambda run, model, optimizer: model[2].weight.detach(),
    "clear_state": lambda run, model, optimizer: optimizer.state.clear(),
    "load_state": lambda run, model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "change_rate": lambda run, model, optimizer: optimizer.param_groups[0].update(lr=0.01),
}


def change_midway(run, how):
    model, optimizer, net = run.start()
    kept = None
    for step in range(8):
        optimizer.zero_grad()
        run.backward(net)
        if step == 4:
            kept = CHANGES[how](run, model, optimizer)
        optimizer.step()
        run.see(kept)


@pytest.mark.parametrize("how", CHANGES)
def test_a_change_is_noticed(how):
    check(change_midway, how, reference="oracle", overlaps="some", note=...)


def switch_momentum_on(run):
    _, optimizer, net = run.start(make_optimizer=lambda model: make_sgd(model, momentum=0))
    for step in range(8):
        optimizer.param_groups[0]["momentum"] = 0.9 * (step > 3)
        run.step(net, optimizer)


def alternate_optimizers(run):
    net = run.wrap(model := make_mlp())
    optimizers = make_sgd(model), torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)
    run.models += [(model, optimizer) for optimizer in optimizers]
    for step in range(12):
        run.step(net, optimizers[step // 3 % 2])


def test_state_that_appears_later_and_optimizers_that_take_turns():
    check(switch_momentum_on)
    check(alternate_optimizers, engine="wrapper")


def count_preparations():
    run = Run("paceline", {})
    with mock.patch.object(RepeatedUpdates, "__init__", autospec=True, side_effect=RepeatedUpdates.__init__) as prepare:
        hold_slices_back(mock.Mock(enter_context=lambda patch: patch.start()))
        model, optimizer, net = run.start(nn.Sequential(make_mlp(), nn.BatchNorm1d(WIDTH)))
        for _ in range(20):
            optimizer.zero_grad()
            run.backward(net)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    return prepare.call_count


def test_a_steady_loop_prepares_its_updates_once():
    assert on_ranks(2, count_preparations) == [1, 1]
