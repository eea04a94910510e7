"""A large weight that is updated in blocks gets the bits of an ordinary step."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from paceline.engine import blocked_updates, partial_step

ROWS, COLUMNS = 2051, 1031  # The last block is short, and ends within a vector.
OPTIMIZERS = {
    "plain SGD": partial(optim.SGD, lr=0.1),
    "Nesterov SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": partial(optim.Adam, weight_decay=0.01, amsgrad=True),
    "AdamW": partial(optim.AdamW, maximize=True),
    "fused AdamW": partial(optim.AdamW, fused=True),
    "Adafactor": optim.Adafactor,
}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def stepped_once(make_optimizer, large):
    """A small weight on each side of the large one, all with gradients and state."""
    weights = [nn.Parameter(values) for values in (torch.randn(3), large, torch.randn(5))]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = make_optimizer(weights)
    optimizer.step()
    return weights, optimizer


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_equal_those_of_ordinary_steps(name, transposed):
    large = torch.randn(ROWS, COLUMNS)
    weights, optimizer = stepped_once(OPTIMIZERS[name], large.t() if transposed else large)
    ordinary = copy.deepcopy(optimizer)
    for weight, twin in zip(weights, ordinary.param_groups[0]["params"], strict=True):
        twin.grad = weight.grad.clone()
    settings = partial_step.record_settings(optimizer)
    updates = [partial_step.Update(weight, weight.grad, optimizer.state[weight]) for weight in weights]
    repeated = partial_step.PartialStep(updates, settings)

    for _ in range(2):
        repeated.run(optimizer, settings, {})
        ordinary.step()

    for weight, twin in zip(weights, ordinary.param_groups[0]["params"], strict=True):
        torch.testing.assert_close((weight, optimizer.state[weight]), (twin, ordinary.state[twin]), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "tensors"), [("AdamW", 7), ("fused AdamW", 3), ("Adafactor", 3)])
def test_only_an_elementwise_optimizer_of_several_passes_gets_blocks(name, tensors):
    _, optimizer = stepped_once(OPTIMIZERS[name], torch.randn(ROWS, COLUMNS))
    with torch.no_grad():
        (group,), _ = blocked_updates.in_blocks(optimizer, optimizer.param_groups, optimizer.state)
    assert len(group["params"]) == tensors
