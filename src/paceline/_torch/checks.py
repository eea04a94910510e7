"""Tries out what the engine assumes of torch's internals."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline import _torch, log
from paceline._torch.patches import add_parameter_check, find_step_algorithm, find_stock_calls
from paceline.errors import PacelineError

TESTED_VERSIONS = "2.9 to 2.14"


class Support(NamedTuple):
    """Which of the engine's assumptions hold in this version of torch."""

    guards: bool
    """Every use of a tensor can be intercepted, and every alias of it counted."""
    partial_steps: bool
    """An optimizer can be run on some of its parameters."""
    factors: bool
    """A layer's backward can tell whether its weight's gradient is wanted."""
    stock_calls: bool
    """Clipping, unscaling and averaging weights can be replaced."""
    compiled_guards: bool
    """Compiled code can be made to accept a guarded parameter."""


@functools.cache
def support() -> Support:
    """Each assumption that fails costs some overlap, and gets a warning. Only hooks in backward are indispensable."""
    fix = f"Install a torch from {TESTED_VERSIONS}, or upgrade paceline."
    if failure := _try(_check_backward):
        raise PacelineError(f"parallelize does not work with torch {torch.__version__} ({failure}). {fix}")

    def holds(check: Callable[[], bool], effect: str) -> bool:
        if failure := _try(check):
            log.warning(f"with torch {torch.__version__}, {effect} ({failure}). Results are not affected. {fix}")
        return not failure

    return Support(
        guards=holds(_check_guards, "backward waits for all gradients to be averaged, as under DDP"),
        partial_steps=holds(_check_partial_steps, "step() waits for all gradients to be averaged"),
        factors=holds(_check_factors, "factors=True has no effect"),
        stock_calls=holds(_check_stock_calls, "clipping, GradScaler and AveragedModel wait for all gradients"),
        compiled_guards=holds(_check_compiled_guards, "step() waits to update the weights of compiled code"),
    )


def _try(check: Callable[[], bool]) -> str | None:
    """Why the check failed, or None. The answer does not depend on the modes that the caller has set."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), _torch.with_torch_function():
            return None if check() else "its internals behave differently"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _new_weight() -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, device="cpu"))


def _check_backward() -> bool:
    weight, seen = _new_weight(), list[Any]()

    def on_gradient(_gradients: Any) -> None:
        seen.append(_torch.current_task_id() != _torch.NO_TASK)
        _torch.call_when_task_ends(lambda: seen.append(_torch.current_node()))

    accumulator = _torch.accumulator_of(weight)
    accumulator.register_prehook(on_gradient)
    weight.sum().backward()
    return seen == [True, None] and _torch.current_task_id() == _torch.NO_TASK


def _check_guards() -> bool:
    import torch._dynamo

    weight, uses = _new_weight(), list[Tensor]()

    def on_use(tensor: Tensor) -> None:
        uses.append(tensor)
        _torch.set_class(tensor, nn.Parameter)

    def on_operator(func: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        on_use(weight)
        return func(*args, **kwargs or {})

    intercepting = _torch.intercepting_class(nn.Parameter, on_use, on_operator)
    reads: list[Any] = [torch.neg, Tensor.sum, torch.empty(1, device="cpu").data.set_, Tensor]
    for read in reads:
        _torch.set_class(weight, intercepting)
        read(weight)
    _torch.set_class(weight, intercepting)
    with _torch.without_torch_function():
        is_silent = weight.dim() == 1 and isinstance(weight, nn.Parameter)
    _torch.set_class(weight, nn.Parameter)

    other = _new_weight()
    alone = _torch.count_tensors_using(other.untyped_storage()), _torch.count_cpp_references(other)
    _holders = other.detach(), _torch.accumulator_of(other)
    held = _torch.count_tensors_using(other.untyped_storage()), _torch.count_cpp_references(other)
    sharing = _torch.find_sharing_storage([_new_weight(), other])
    _torch.mark_compiled(other)
    sees_compiler = _torch.is_compiled(other) and isinstance(torch._dynamo.callback_handler.start_callbacks, list)
    counts_aliases = (alone, held, sharing) == ((1, 0), (2, 1), [1])
    return len(uses) == len(reads) and is_silent and counts_aliases and sees_compiler


def _check_partial_steps() -> bool:
    weight, hook_calls = _new_weight(), list[object]()
    optimizer = torch.optim.SGD([weight], lr=1.0)
    optimizer.register_step_pre_hook(lambda *arguments: hook_calls.append(arguments))
    weight.grad = torch.ones_like(weight)
    _torch.step_without_hooks(optimizer, optimizer.param_groups, {})
    is_replaceable = any(map(find_step_algorithm, type(optimizer).__mro__))
    return weight.item() == -1 and not hook_calls and is_replaceable


def _check_factors() -> bool:
    weight, wanted = _new_weight(), list[bool]()
    accumulator, total = _torch.accumulator_of(weight), weight.sum()
    total.register_hook(lambda _: wanted.append(_torch.will_run_node(accumulator)))
    total.backward()
    return wanted == [True] and not _torch.is_transforming() and not _torch.has_gradient_hooks(weight)


def _check_stock_calls() -> bool:
    expected = {
        "total_norm": ["tensors", "norm_type", "error_if_nonfinite", "foreach"],
        "clip_by_norm": ["parameters", "max_norm", "total_norm", "foreach"],
        "clip_by_value": ["parameters", "clip_value", "foreach"],
        "unscale": ["self", "optimizer", "inv_scale", "found_inf", "allow_fp16"],
        "update_average": ["self", "model"],
    }
    places = find_stock_calls().items()
    return expected == {call: list(inspect.signature(getattr(*place)).parameters) for call, place in places}


def _check_compiled_guards() -> bool:
    from torch._dynamo.guards import GuardBuilder, RootGuardManager, match_on_id_for_tensor

    manager = RootGuardManager()
    add_parameter_check(manager, _new_weight(), "weight")
    arguments = list(inspect.signature(GuardBuilder.TENSOR_MATCH).parameters)
    is_known = arguments == ["self", "guard", "value"] and all(
        map(callable, (GuardBuilder.get_guard_manager, match_on_id_for_tensor))
    )
    return is_known and manager.check(_new_weight()) and not manager.check(_new_weight().detach())
