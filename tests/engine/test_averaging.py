"""An `AveragedModel` that is updated right after `step()` holds DDP's numbers, and keeps the overlap."""

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from tests.engine.harness import STEPS, WIDTH, check, make_layers


def as_torchvision_does(decay):
    def rule(average, weight, count):
        return decay * average + (1 - decay) * weight

    def change_decay():
        nonlocal decay
        decay *= 0.9

    return {"avg_fn": rule, "use_buffers": True}, change_decay


def with_state():
    calls = []

    def rule(average, weight, count):
        calls.append(None)
        return average + (weight - average) / len(calls)

    return {"avg_fn": rule}, list


RULES = {
    "ema": lambda: ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}, list),
    "ema, one by one": lambda: ({"avg_fn": swa_utils.get_ema_avg_fn(0.5), "use_buffers": True}, list),
    "swa": lambda: ({}, list),
    "swa, in lists": lambda: ({"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()}, list),
    "torchvision": lambda: as_torchvision_does(0.8),
    "with state": with_state,
}


def keep_an_average(run, rule, then=None, from_step=0):
    first, second, third = make_layers()
    model, optimizer, net = run.start(nn.Sequential(first, nn.Tanh(), second, nn.LayerNorm(WIDTH), third))
    settings, after_update = RULES[rule]()
    average, other = (swa_utils.AveragedModel(model, **settings) for _ in range(2))
    alias = average.module[2].bias.data if then == "read an alias" else None
    for step in range(STEPS + 2):
        run.step(net, optimizer)
        if step >= from_step:
            average.update_parameters(model)
        after_update()
        if then == "keep another":
            other.update_parameters(model)
        elif then == "read an alias":
            run.see(alias)
        elif step == 4 and then == "evaluate" and run.rank == 0:
            run.see(average(torch.ones(WIDTH, device=run.device)))
        elif step == 4 and then == "write a weight":
            nn.init.zeros_(model[4].weight)
        elif step == 4 and then == "reset the count":
            average.n_averaged.fill_(0)
    run.see(*average.state_dict().values(), *other.state_dict().values())


@pytest.mark.parametrize("rule", list(RULES)[:-1])
def test_an_average_runs_behind_the_updates(rule):
    check(keep_an_average, rule)


def test_a_rule_with_a_state_of_its_own_waits_and_is_named_as_the_cost():
    check(keep_an_average, "with state", overlaps=False, note="test_averaging.py")


@pytest.mark.parametrize("then", ["keep another", "evaluate", "write a weight", "reset the count", "read an alias"])
def test_whatever_follows_sees_it_done(then):
    check(keep_an_average, "swa", then, note=... if then == "read an alias" else None)


@pytest.mark.parametrize("options", [{}, {"update_in_backward": True}], ids=str)
def test_an_average_that_begins_late(options):
    check(keep_an_average, "ema", None, 3, **options)


def schedule_the_decay(run):
    model, optimizer, net = run.start()
    decay = torch.tensor(0.9)
    averaged = torch.optim.swa_utils.AveragedModel(model, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(decay))
    for _ in range(STEPS):
        run.step(net, optimizer)
        averaged.update_parameters(model)
        decay.mul_(0.5)
    run.see(*averaged.parameters())


def test_a_decay_that_the_loop_changes_in_place():
    check(schedule_the_decay, overlaps=None, note=...)
