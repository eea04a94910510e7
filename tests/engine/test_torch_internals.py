"""Paceline's use of torch's internals: checked before it is relied on, kept in one module, and undone afterwards."""

import ast
import gc
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline import _torch
from paceline._torch import checks, patches
from paceline._torch.registered import Registered
from paceline.engine import guard
from tests.engine.harness import WIDTH, check, make_mlp, make_sgd
from tests.engine.test_equivalence import train_convolutions
from tests.engine.test_gradients import train_plainly
from tests.engine.test_models import follow_route
from tests.support.ranks import on_ranks, outcomes_on_ranks


def check_under_awkward_modes():
    with guard.bypassed(), torch.inference_mode(), torch.autocast("cpu"):
        return checks.support()


def test_this_torch_meets_every_assumption():
    assert on_ranks(1, check_under_awkward_modes) == [(True,) * 5]


def replace(name, function):
    setattr(_torch, name, function)


def miscount(_storage):
    return 1


def intercept_nothing(plain, *_callbacks):
    return type("Plain", (plain,), {"plain": plain})


def fail(*_arguments):
    raise AttributeError("it was renamed")


@pytest.mark.parametrize(
    ("loop", "name", "function", "warning"),
    [
        ((train_convolutions,), "count_tensors_using", miscount, "backward waits"),
        ((follow_route, "different on every rank", True), "intercepting_class", intercept_nothing, "backward waits"),
        ((train_plainly,), "step_without_hooks", fail, "it was renamed"),
    ],
    ids=["aliases", "interception", "partial steps"],
)
def test_a_failed_assumption_costs_the_overlap_and_nothing_else(loop, name, function, warning):
    result = check(*loop, prepare=partial(replace, name, function), overlaps=False, note=..., update_in_backward=True)
    assert len(result.notes) == 1 and warning in result.notes[0]


def parallelize_without_hooks():
    _torch.call_when_task_ends = fail
    paceline.parallelize(model := make_mlp(), make_sgd(model))


def test_a_torch_without_hooks_in_backward_is_refused():
    (failure,) = outcomes_on_ranks(1, parallelize_without_hooks)
    assert f"does not work with torch {torch.__version__}" in failure.message


def look_at_torch():
    callbacks = list(torch._dynamo.callback_handler.start_callbacks)
    wrapper = DistributedDataParallel
    stock_calls = [getattr(*place) for place in patches.find_stock_calls().values()]
    methods = (
        torch.amp.GradScaler.scale,
        torch.nn.Module._save_to_state_dict,
        torch._dynamo.guards.GuardBuilder.TENSOR_MATCH,
    )
    return *methods, *stock_calls, wrapper._pre_forward, wrapper._active_ddp_module, callbacks


def count_patches_as_models_are_dropped():
    def train():
        model, optimizer = paceline.parallelize(model := make_mlp(), make_sgd(model), compression="bf16")
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
        paceline.synchronize()
        torch.distributed.barrier()
        return model

    before, models, counts = look_at_torch(), [train(), train()], []
    for _ in range(3):
        gc.collect()
        counts.append(sum(now != then for now, then in zip(look_at_torch(), before, strict=True)))
        del models[-1:]
    return counts


def test_patches_end_with_the_last_parallelized_model():
    assert on_ranks(2, count_patches_as_models_are_dropped) == [[11, 11, 0]] * 2


@pytest.mark.parametrize(
    "convert", [torch.nn.Sequential, torch.jit.script, partial(torch.jit.trace, example_inputs=torch.ones(2, 3))]
)
def test_a_module_is_read_as_it_is_now(convert):
    model = convert(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).eval())
    registered, (*_, linear, norm) = Registered(model.modules()), model.modules()
    linear.weight, norm.running_mean = torch.nn.Parameter(torch.ones(3, 3)), torch.ones(3)
    found = registered.parameters_and_modules(), registered.buffers()
    expected = [*model.parameters(), linear, norm], model.buffers()
    for listed, wanted in zip(found, expected, strict=True):
        assert set(map(id, listed)) >= set(map(id, wanted))


def test_only_another_tensor_counts_as_sharing_a_storage():
    alone, seen_by_python, viewed, seen_and_viewed = tensors = [torch.ones(2) for _ in range(4)]
    _holders = seen_by_python.untyped_storage(), viewed[:1], seen_and_viewed.untyped_storage(), seen_and_viewed.data
    assert _torch.find_sharing_storage(tensors) == [2, 3]
    assert _torch.find_sharing_storage([alone]) == _torch.find_sharing_storage([]) == []


def test_no_other_module_reaches_into_torch():
    package, found = Path(paceline.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_private = isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_"
            if is_private and ast.unparse(node).split(".")[0] in ("torch", "dist", "nn"):
                found.add(path.parent.name)
    assert found == {"_torch"}
