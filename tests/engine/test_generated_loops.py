"""Generated models and loops see the oracle's numbers. Set PACELINE_TEST_EXAMPLES for a longer search."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.engine.harness import WIDTH, check

pytestmark = pytest.mark.slow

LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "wide": lambda: nn.Sequential(nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH, bias=False)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "gru": lambda: nn.GRUCell(WIDTH, WIDTH),
}
OPTIMIZERS = {
    "plain": lambda parameters: optim.SGD(parameters, 0.05),
    "momentum": lambda parameters: optim.SGD(parameters, 0.05, 0.9, weight_decay=0.1, nesterov=True, foreach=True),
    "adamw": lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-3),
}


class Generated(nn.Module):
    def __init__(self, kinds, checkpointed):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(LAYERS[kind]() for kind in kinds)
        self.checkpointed = checkpointed

    def forward(self, x, route):
        x = self.stem(x)
        for layer in (self.layers[index % len(self.layers)] for index in route):
            x = checkpoint(layer, x.tanh(), use_reentrant=False) if self.checkpointed else layer(x.tanh())
        return x


@torch.no_grad()
def act(run, model, optimizer, kept, action, target):
    parameters = list(model.parameters())
    parameter = parameters[target % len(parameters)]
    state = [value for value in optimizer.state.get(parameter, {}).values() if value.dim()]
    if action == "read weight" and run.rank == target % 2:
        run.see(parameter)
    elif action == "edit weight":
        parameter.mul_(0.9)
    elif action == "read gradient" and run.rank == target % 2:
        run.see(parameter.grad)
    elif action == "edit gradient" and parameter.grad is not None:
        parameter.grad.add_(0.1)
    elif action == "drop gradient":
        parameter.grad = None
    elif action == "zero in place":
        model.zero_grad(set_to_none=False)
    elif action == "edit state" and state:
        state[0].mul_(0.5)
    elif action == "keep weight":
        kept.append(parameter.detach())
    elif action == "keep state" and state:
        kept.append(state[0] if target % 2 else state[0].data)
    elif action == "read what was kept":
        run.see(*kept)
    elif action == "clip":
        run.see(nn.utils.clip_grad_norm_(parameters[target % 3 :], 0.1, [2, "inf"][target % 2]))
    elif action == "clip values" and parameter.grad is not None:
        nn.utils.clip_grad_value_(parameters, 0.01)
    elif action == "take norm" and run.rank == target % 2:
        run.see(nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]))
    elif action == "unscale" and parameter.grad is not None:
        scaler = torch.amp.GradScaler("cpu", init_scale=1.5)
        scaler.scale(torch.ones(()))
        scaler.unscale_(optimizer)
    elif action == "average":
        run.average.update_parameters(model)
    elif action == "keep state_dict":
        kept.extend(tensor for name, tensor in model.state_dict().items() if "weight" in name)
    elif action == "set rate":
        optimizer.param_groups[0]["lr"] *= 0.7
    elif action == "reload":
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    elif action == "freeze" and parameter is not model.stem.weight:
        parameter.requires_grad_(not parameter.requires_grad).grad = None
    elif action == "evaluate" and run.rank == target % 2:
        run.see(model.eval()(torch.ones(2, WIDTH), [0, 1, 2, 3]))
        model.train()


ACTIONS = [
    *("read weight", "edit weight", "read gradient", "edit gradient", "drop gradient", "zero in place", "edit state"),
    *("keep weight", "keep state", "read what was kept", "clip", "set rate", "reload", "freeze", "evaluate"),
    *("clip", "clip values", "take norm", "unscale", "average", "keep state_dict"),
]
actions = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 20)), max_size=3)
routes = st.lists(st.integers(0, 3), min_size=1, max_size=4)
steps = st.fixed_dictionaries(
    {
        "zeroing": st.sampled_from(["to none", "to none", "in place", "not at all"]),
        "routes": st.tuples(routes, routes),
        "backwards": st.sampled_from([[True], [True], [False, True], [True, True]]),
        "before step": actions,
        "steps": st.sampled_from([1, 1, 1, 1, 0, 2]),
        "after step": actions,
    }
)


def run_generated(run, kinds, checkpointed, optimizer_name, program):
    model = Generated(kinds, checkpointed)
    _, optimizer, net = run.start(model, lambda model: OPTIMIZERS[optimizer_name](model.parameters()), unused=True)
    kept, run.average = [], optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        run.step(net, optimizer, [0, 1, 2, 3])
    for step in program:
        if step["zeroing"] != "not at all":
            optimizer.zero_grad(set_to_none=step["zeroing"] == "to none")
        for synchronised in step["backwards"]:
            with nullcontext() if synchronised else run.no_sync():
                run.backward(net, step["routes"][run.rank])
        for action in step["before step"]:
            act(run, model, optimizer, kept, *action)
        for _ in range(step["steps"]):
            optimizer.step()
        for action in step["after step"]:
            act(run, model, optimizer, kept, *action)
    run.see(*kept, *model.buffers(), *run.average.parameters())


search = settings(
    max_examples=int(os.environ.get("PACELINE_TEST_EXAMPLES", 25)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
any_loop = given(
    kinds=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=4),
    checkpointed=st.booleans(),
    optimizer_name=st.sampled_from(list(OPTIMIZERS)),
    program=st.lists(steps, min_size=3, max_size=7),
    max_grad_norm=st.sampled_from([None, None, 0.5, 1e3]),
)


@search
@any_loop
def test_any_loop_sees_the_oracles_numbers(kinds, checkpointed, optimizer_name, program, max_grad_norm):
    arguments = (kinds, checkpointed, optimizer_name, program)
    check(run_generated, *arguments, reference="oracle", overlaps=None, note=..., max_grad_norm=max_grad_norm)


@search
@any_loop
def test_any_loop_sees_ddps_numbers_through_the_wrapper(kinds, checkpointed, optimizer_name, program, max_grad_norm):
    for step in program:
        for moment in ("before step", "after step"):  # Torch's DDP does not follow freezing.
            step[moment] = [(action, target) for action, target in step[moment] if action != "freeze"]
    arguments = (kinds, checkpointed, optimizer_name, program)
    check(run_generated, *arguments, engine="wrapper", overlaps=None, note=..., max_grad_norm=max_grad_norm)
