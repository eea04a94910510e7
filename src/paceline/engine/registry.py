"""This process's engines, and what they need to hear of torch and of the process."""

import functools
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from paceline import _torch
from paceline._torch import checks, patches
from paceline._torch.patches import Patches
from paceline.comm import executor, streams, watchdog
from paceline.engine import averaging, clipping, guard, wrapped
from paceline.engine.engine import Engine
from paceline.engine.members import Members
from paceline.engine.norms import GradientNorms
from paceline.engine.parallelized import ParallelizedEngine
from paceline.engine.wrapped import WrappedEngine
from paceline.errors import InputError, PacelineError
from paceline.plan.options import Options
from paceline.runtime import process

AnyEngine = TypeVar("AnyEngine", bound=Engine)

_GRAPHS_IN_A_MODEL = 12
_LEAST_GRAPH_BYTES, _MOST_GRAPH_BYTES = 2**20, 25 * 2**20

# By number, since ranks must go through them in one order.
_engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
_engine_numbers = itertools.count()


def parallelize(model: nn.Module, optimizer: Optimizer, options: Options) -> None:
    _add(Members(model, optimizer), lambda members: ParallelizedEngine(members, optimizer, options))


def wrap(wrapper: DistributedDataParallel, options: Options) -> WrappedEngine:
    _watch_optimizers()
    members = Members(wrapper.module, None, group=wrapper.process_group)
    return _add(members, lambda members: WrappedEngine(members, options, wrapper))


def release_shared_parameters(module: nn.Module) -> str | None:
    """Why the module's parameters need torch's DDP, if they do. Any wrapper that shares them then needs it too."""
    sharing = _find_overlapping(Members(module, None))
    if any(isinstance(engine, ParallelizedEngine) for engine in sharing):
        return "it was passed to parallelize. Remove that call"
    others = [e for e in sharing if isinstance(e, WrappedEngine) and e.model is not module and e.wrapper() is not None]
    for engine in others:
        engine.close()
    return "it shares parameters with another DistributedDataParallel" if others else None


def _add(members: Members, make: Callable[[Members], AnyEngine]) -> AnyEngine:
    """Make an engine, in place of any that has the same weights. Two would average them twice, in the same memory."""
    patches.track_addresses()
    checks.support()
    members.find_device()  # It refuses a model that cannot be trained, before anything is changed.
    superseded = _find_overlapping(members)
    others = [engine for engine in _live_engines() if engine not in superseded]
    if members.optimizer is not None and any(engine.members.optimizer is members.optimizer for engine in others):
        raise InputError(
            "this optimizer was parallelized already. Call parallelize once, with an nn.ModuleList of its models."
        )
    for earlier in superseded:
        earlier.close()
        _forbid_local_steps(earlier.members, members)
    for other in others:
        other.leave_to_another(members.model_ids)
    if claimed := frozenset(key for other in others for key in other.members.model_ids):
        members = Members(members.model, members.optimizer, claimed, group=members.group)
    engine = _engines[next(_engine_numbers)] = make(members)
    engine.patches.call_before_ddp_forward(_on_ddp_forward)
    if engine.sync.has_tied_embeddings:
        engine.patches.hook_backwards(_hook_tied_embeddings)
    if checks.support().guards:
        engine.patches.track_state_dicts()
    if checks.support().stock_calls:
        engine.patches.replace_stock_calls(
            total_norm=_given(_known_norms, clipping.get_total_norm),
            clip_by_norm=_given(_known_norms, clipping.clip_grads_with_norm),
            clip_by_value=_given(_known_norms, clipping.clip_grad_value),
            unscale=_given(_known_norms, clipping.unscale_gradients),
            update_average=_given(lambda: [e.averages for e in _live_engines()], averaging.update_parameters),
        )
    engine.patches.keep_backwards_out_of_graphs()
    _watch_registrations()
    _watch_exit(os.getpid())
    _prepare_compiler(engine.patches)
    # Importing torch leaves Python a full collection due, which takes as long as a step. Each rank would come to it in
    # a different step, and hold up all the others.
    gc.collect()
    return engine


def engine_of(model: nn.Module) -> Engine:
    return next(engine for engine in _live_engines() if engine.model is model)


def synchronize() -> None:
    """Wait for every pending exchange and update. Correctness never needs this, but a stopwatch does."""
    for engine in _live_engines():
        engine.synchronize()
        if not engine.step.in_backward:
            streams.wait_for_current_stream(engine.members.parameters[0].device)


def exchange_state(model: nn.Module) -> dict[str, Any]:
    """This rank's residuals and choices, for a checkpoint. Every rank must call it, in the same step."""
    return {name: engine.settled_selector().state_dict() for name, engine in _engines_within(model)}


def load_exchange_state(model: nn.Module, state: Mapping[str, Any], *, same_workers: bool) -> bool:
    """Every rank must call it: with its own state, or else with rank 0's. Returns whether residuals were dropped."""
    dropped = [
        engine.settled_selector().load_state_dict(state.get(name, {}), same_workers=same_workers)
        for name, engine in _engines_within(model)
    ]
    return any(dropped)


def _engines_within(model: nn.Module) -> list[tuple[str, Engine]]:
    """The model may have been wrapped since, as by `torch.compile`."""
    found = [engine for module in model.modules() for engine in _live_engines() if engine.model is module]
    return [(f"replica{number}", engine) for number, engine in enumerate(found)]


def _live_engines() -> list[Engine]:
    return [engine for engine in list(_engines.values()) if not engine.is_closed]


def _find_overlapping(members: Members) -> list[Engine]:
    if _engines:
        gc.collect()  # so that all ranks agree on which engines are still in use
    # An engine's model may have got new parameters that it has not followed yet.
    return [
        engine
        for engine in _live_engines()
        if not members.model_ids.isdisjoint({*engine.members.model_ids, *map(id, engine.model.parameters())})
    ]


def _forbid_local_steps(superseded: Members, successor: Members) -> None:
    """The earlier model may have weights of its own, which nothing averages any more."""
    named = zip(superseded.names, superseded.parameters, strict=True)
    dropped = {id(parameter): name for name, parameter in named if id(parameter) not in successor.model_ids}
    if not dropped or superseded.optimizer is None or superseded.optimizer is successor.optimizer:
        return

    def check(optimizer: Optimizer, *_arguments: Any) -> None:
        averaged = {id(parameter) for engine in _live_engines() for parameter in engine.members.parameters}
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if id(parameter) in dropped and id(parameter) not in averaged and parameter.grad is not None:
                raise PacelineError(
                    f"{dropped[id(parameter)]} is no longer averaged, because its model shares weights with one that "
                    "was parallelized later. Call parallelize once, with an nn.ModuleList of both models."
                )

    superseded.optimizer.register_step_pre_hook(check)


def _hook_tied_embeddings(loss: Tensor) -> list[RemovableHandle]:
    return [handle for engine in _live_engines() for handle in engine.sync.hook_tied_embeddings(loss)]


def _known_norms() -> list[GradientNorms]:
    return [engine.step.norms for engine in _live_engines() if engine.step.norms is not None]


def _given(find: Callable[[], object], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(find(), *args, **kwargs)


def _prepare_compiler(shared: Patches) -> None:
    if not checks.support().guards:
        return
    shared.prepare_compiler(_before_compiling, _choose_graph_bytes if torch.distributed.get_world_size() > 1 else None)
    if checks.support().compiled_guards:
        shared.let_compiler_accept_guards()


def _choose_graph_bytes() -> int:
    """A graph waits for all of its weights as it is entered, and yields all of their gradients at its end."""
    largest_bytes = max((engine.members.trainable_bytes for engine in _live_engines()), default=0)
    return min(max(largest_bytes // _GRAPHS_IN_A_MODEL, _LEAST_GRAPH_BYTES), _MOST_GRAPH_BYTES)


@torch.compiler.disable  # Otherwise Dynamo would compile it, and deadlock in calling it for that.
def _before_compiling(compilation: Any) -> None:
    """Dynamo must trace plain tensors. It marks those that it takes, and a marked buffer is never guarded again."""
    for engine in _live_engines():
        # It does not mark the tensors of equal blocks that reuse the same code.
        blocks = list(filter(_torch.is_compiled_module, engine.model.modules()))
        tensors = [tensor for block in blocks for tensor in (*block.parameters(), *block.buffers())]
        if _torch.is_recompilation(compilation) and not blocks:
            # A compiled function may have met a guard. Which tensors it will be given next cannot be known.
            members = [tensor for _, tensor in engine.members.named_tensors()]
            tensors += filter(guard.is_guarded, members if any(map(_torch.is_compiled, members)) else ())
        for tensor in tensors:
            _torch.mark_compiled(tensor)
        engine.synchronize()


@functools.cache
def _watch_registrations() -> None:
    """These hooks stay. An engine ends when it is collected, which may be while torch is going through the hooks."""
    on_member = _registration_hook(lambda engine: engine.changes.expect())
    on_buffer = _registration_hook(lambda engine: engine.sync.buffers.expect_use())
    nn.modules.module.register_module_module_registration_hook(on_member)
    nn.modules.module.register_module_parameter_registration_hook(on_member)
    nn.modules.module.register_module_buffer_registration_hook(on_buffer)


@functools.cache
def _watch_optimizers() -> None:
    """This hook stays too."""

    @torch.compiler.disable
    def before_any_step(optimizer: Optimizer, *_arguments: Any) -> None:
        if engines := _wrapped_engines():
            engines[0].patches.replace_step(optimizer, _given(_wrapped_engines, wrapped.step))
            engines[0].patches.keep_compiler_prepared()

    register_optimizer_step_pre_hook(before_any_step)


def _wrapped_engines() -> list[WrappedEngine]:
    return [engine for engine in _live_engines() if isinstance(engine, WrappedEngine)]


def _registration_hook(tell: Callable[[Engine], None]) -> Callable[..., None]:
    @torch.compiler.disable
    def tell_engines(module: nn.Module) -> None:
        for engine in _live_engines():
            if engine.members.includes(module):
                tell(engine)

    @_torch.never_compile  # Dynamo fails on the half-built module that torch.compile registers a model with.
    def hook(module: nn.Module, _name: str, _value: object) -> None:
        if not torch.compiler.is_compiling():
            tell_engines(module)

    return hook


@torch.compiler.disable
def _on_ddp_forward(wrapper: DistributedDataParallel) -> None:
    """DDP copies its averages into the gradients, so it and an engine cannot both work on one backward."""
    if not torch.is_grad_enabled():
        return
    given_ids = set(map(id, _torch.parameters_given_to(wrapper)))
    for engine in _live_engines():
        if given_ids.isdisjoint(map(id, engine.members.parameters)):  # Another model's DDP must not be slowed down.
            continue
        inside_ids = set(map(id, wrapper.parameters()))
        named = zip(engine.members.names, engine.members.parameters, strict=True)
        inside = {name: id(parameter) in inside_ids for name, parameter in named if parameter.requires_grad}
        if any(inside.values()):
            engine.leave_backward_to_ddp([name for name, is_inside in inside.items() if not is_inside])


@functools.cache
def _watch_exit(_pid: int) -> None:
    process.at_exit(_finish_before_exit, priority=0)


def _finish_before_exit() -> None:
    failure = executor.drain()
    watchdog.stop_watchdogs()
    if failure:
        process.fail_exit(failure)
