"""A large Linear layer's gradient reuses memory on a CPU, and no loop can tell."""

from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import paceline
from paceline.runtime import process
from tests.engine import harness, test_factors
from tests.engine.harness import STEPS, assert_same, train
from tests.engine.test_factors import WIDE, Net
from tests.support.ranks import on_ranks

linear = functional.linear


def keep_local_gradients(run):
    model, optimizer, net = run.start(Net())
    kept = []
    model.wide.weight.register_hook(lambda gradient: kept.append(gradient[1:]))
    for _ in range(STEPS):
        kept += torch.autograd.grad(model(run.batch()).sum(), model.wide.weight)
        run.step(net, optimizer)
    run.see(*kept)


def hook_both_parameters(run):
    model, optimizer, net = run.start(Net())
    for parameter in model.wide.parameters():
        parameter.register_post_accumulate_grad_hook(lambda own: run.see(own.grad))
    for _ in range(STEPS):
        run.step(net, optimizer)


def take_jacobians(run):
    model, optimizer, net = run.start(Net())
    for _ in range(STEPS):
        outputs = model(run.batch(12))
        run.see(*torch.autograd.grad(outputs, model.wide.weight, torch.eye(3), is_grads_batched=True))
        run.step(net, optimizer)


def with_squared_weight(inputs, weight, bias):
    return linear(inputs, weight.square(), bias)


class SquaringWeights(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        return (with_squared_weight if function is linear else function)(*args, **kwargs or {})


def square_weights(how):
    if how == "method":
        return mock.patch.object(nn.Linear, "forward", lambda own, x: with_squared_weight(x, own.weight, own.bias))
    return mock.patch.object(functional, "linear", with_squared_weight) if how == "function" else SquaringWeights()


def change_linear_layers_later(run, how):
    _, optimizer, net = run.start(Net())
    for _ in range(STEPS):
        optimizer.zero_grad()
        with square_weights(how):
            loss = net(run.batch()).square().mean()
        loss.backward()
        optimizer.step()


LOOPS = {
    **{name: (loop, options) for name, (loop, options, _) in test_factors.LOOPS.items() if name != "copied"},
    "kept local gradients": ((keep_local_gradients,), {}),
    "hooks in order": ((hook_both_parameters,), {}),
    "jacobians": ((take_jacobians,), {}),
    **{f"other {how}": ((change_linear_layers_later, how), {}) for how in ("method", "function", "mode")},
}


def train_with_large_layers():
    harness.TINY_SLICE_BYTES = 2**16
    mock.patch.object(process, "is_outside_heap", lambda tensor: tensor.numel() >= WIDE**2).start()
    return {
        name: [train(engine, loop, args, options, held=False) for engine in ("paceline", "ddp")]
        for name, ((loop, *args), options) in LOOPS.items()
    }


def test_ddps_numbers():
    for results in on_ranks(2, train_with_large_layers):
        for name, (found, expected) in results.items():
            assert_same(found, expected, **{} if "clipped" in name else {"rtol": 0, "atol": 0})


def compile_after_a_change():
    paceline.init()
    layer, batch = nn.Linear(3000, 3000), torch.randn(2, 3000)
    paceline.parallelize(layer, torch.optim.SGD(layer.parameters(), 0.1))
    with square_weights("method"):
        found = torch.compile(layer, backend="eager", fullgraph=True)(batch)
    return found.detach(), with_squared_weight(batch, layer.weight, layer.bias).detach()


def test_compiled_code_runs_a_forward_that_was_replaced_later():
    torch.testing.assert_close(*on_ranks(2, compile_after_a_change)[0])


def find_gradient_addresses():
    paceline.init()
    layer, addresses, others = nn.Linear(3000, 3000), [], []
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    paceline.parallelize(layer, optimizer)
    layer.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    for _ in range(4):
        others.append(torch.empty_like(layer.weight))  # This would take an address that had been freed.
        layer(torch.randn(2, 3000)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return addresses


def test_every_step_uses_the_same_memory():
    assert len(set(on_ranks(2, find_gradient_addresses)[0])) == 1
