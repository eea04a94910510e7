"""Whatever a loop does with gradients, it sees what it would see under DDP."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from tests.engine.harness import STEPS, WIDTH, check, make_mlp, make_sgd


def train_plainly(run):
    _, optimizer, net = run.start()
    for _ in range(STEPS):
        run.step(net, optimizer)


def handle_gradient(run, how, before_step):
    model, optimizer, net = run.start()
    weight = model[2].weight

    def handle():
        if how == "read":
            run.see(weight.grad)
        elif how == "edit":
            weight.grad.mul_(3)
        elif how == "edit data":
            weight.grad.data.clamp_(-0.001, 0.001)
        elif how == "replace":
            weight.grad = torch.ones(WIDTH, WIDTH)
        elif how == "drop":
            weight.grad = None
        elif how == "zero":
            weight.grad.zero_()

    for step in range(STEPS):
        optimizer.zero_grad()
        run.backward(net)
        if step in (2, 4) and before_step:
            handle()
        optimizer.step()
        if step in (2, 4) and not before_step:
            handle()
        if step == 4:
            run.see(weight.grad)


@pytest.mark.parametrize("before_step", [True, False])
@pytest.mark.parametrize("how", ["read", "edit", "edit data", "replace", "drop", "zero"])
def test_reading_and_editing_gradients(how, before_step):
    check(handle_gradient, how, before_step)


def zero_gradients(run, owner, set_to_none, foreach):
    model, optimizer, net = run.start(make_optimizer=lambda model: make_sgd(model, foreach=foreach))
    for _ in range(STEPS):
        run.backward(net)
        optimizer.step()
        (model if owner == "model" else optimizer).zero_grad(set_to_none=set_to_none)
    run.see(*(parameter.grad for parameter in model.parameters()))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("owner", "foreach"), [("model", False), ("optimizer", False), ("optimizer", True)])
def test_zero_grad_does_not_wait(owner, set_to_none, foreach):
    check(zero_gradients, owner, set_to_none, foreach)


def keep_gradients(run, how):
    model, optimizer, net = run.start()
    history = []
    for step in range(STEPS):
        optimizer.zero_grad()
        run.backward(net)
        optimizer.step()
        if step in (1, 3):
            history.append(model[2].weight.grad if how == "itself" else model[2].weight.grad.detach().view(-1))
    run.see(*history)


@pytest.mark.parametrize("how", ["itself", "alias"])
def test_a_kept_gradient_is_not_overwritten_by_later_steps(how):
    check(keep_gradients, how)


def read_gradients_through_aliases(run, own_buffer):
    model, optimizer, net = run.start()
    parameters = list(model.parameters())
    if own_buffer:
        aliases = [torch.zeros(sum(p.numel() for p in parameters))]
        for parameter, part in zip(parameters, aliases[0].split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)
    else:
        run.step(net, optimizer)
        aliases = [parameter.grad.data for parameter in parameters]
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        run.backward(net)
        run.see(*aliases)
        aliases[0].mul_(2)
        optimizer.step()


@pytest.mark.parametrize("own_buffer", [True, False])
def test_aliases_of_lasting_gradients_show_the_average(own_buffer):
    check(read_gradients_through_aliases, own_buffer, overlaps=False, note="an alias of the gradient")


def keep_an_alias_in_a_hook(run, set_to_none):
    model, optimizer, net = run.start()
    aliases = []
    for parameter in model[2].parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: aliases.append(parameter.grad.view(-1)))
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=set_to_none)
        run.backward(net)
        run.see(*aliases)
        aliases[0].mul_(2)
        aliases.clear()
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_alias_taken_in_a_hook_shows_the_average(set_to_none):
    check(keep_an_alias_in_a_hook, set_to_none, note="an alias of the gradient")


def read_gradient_in_backward(run, own_hook):
    model, optimizer, net = run.start()
    if own_hook:
        model[4].weight.register_post_accumulate_grad_hook(lambda weight: run.see(weight.grad))
    else:
        model[0].weight.register_hook(lambda _: run.see(model[4].weight.grad))
    for _ in range(STEPS):
        run.step(net, optimizer)


def test_a_parameters_own_hook_sees_the_local_gradient():
    check(read_gradient_in_backward, True)


def test_another_layers_hook_sees_the_local_gradient():
    check(read_gradient_in_backward, False, note="a hook reads")


def accumulate(run, with_no_sync):
    model, optimizer, net = run.start()
    for step in range(STEPS):
        optimizer.zero_grad()
        for _ in range(2):
            with run.no_sync() if with_no_sync else nullcontext():
                run.backward(net)
        if step == 3:
            run.see(model[0].weight.grad)
        run.backward(net)
        optimizer.step()


@pytest.mark.parametrize("with_no_sync", [True, False])
def test_accumulation(with_no_sync):
    check(accumulate, with_no_sync, world_size=3)


def accumulate_through_the_model(run, by_flag):
    model, optimizer, net = run.start()
    for _ in range(STEPS):
        optimizer.zero_grad()
        for last in (False, True):
            if by_flag:
                net.require_backward_grad_sync = last
            with nullcontext() if last or by_flag else net.no_sync():
                run.backward(net)
            if not last:
                run.see(model[0].weight.grad)
        optimizer.step()


@pytest.mark.parametrize("by_flag", [True, False])
def test_ddps_ways_to_accumulate(by_flag):
    check(accumulate_through_the_model, by_flag)


def call_backward_from_another_line_on_one_rank(run):
    _, optimizer, net = run.start()
    for step in range(STEPS):
        optimizer.zero_grad()
        if run.rank and step in (0, 3):
            (0 * net(run.batch()).sum()).backward()
        elif run.rank and step == 4:
            net(run.batch()).sum().backward()
        else:
            run.backward(net)
        optimizer.step()


def test_ranks_may_call_backward_from_different_lines():
    check(call_backward_from_another_line_on_one_rank)


def use_autocast(run):
    _, optimizer, net = run.start()
    for _ in range(STEPS):
        with torch.autocast(run.device.type, torch.bfloat16):
            loss = net(run.batch()).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.see(loss)


def test_autocast():
    check(use_autocast)


def use_own_collectives(run):
    model = make_mlp()
    model[2].register_full_backward_hook(lambda *_: dist.all_reduce(torch.ones(3, device=run.device)))
    _, optimizer, net = run.start(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = run.backward(net).detach()
        dist.all_reduce(loss)
        optimizer.step()
        dist.barrier()
        run.see(loss)
    dist.broadcast(model[4].weight.detach(), 1)


def test_the_users_own_collectives():
    check(use_own_collectives, world_size=3)


def penalise_the_gradient(run):
    _, optimizer, net = run.start()
    for _ in range(STEPS):
        optimizer.zero_grad()
        inputs = run.batch().requires_grad_()
        output = net(inputs).square().mean()
        (slope,) = torch.autograd.grad(output, inputs, create_graph=True)
        (output + slope.square().sum()).backward()
        optimizer.step()


def test_a_gradient_penalty():
    check(penalise_the_gradient)
