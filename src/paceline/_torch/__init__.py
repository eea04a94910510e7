"""Every private name of torch that paceline uses. No other package uses one, or patches torch.

Torch may change any of these without notice, so `checks` tries them out as the first engine is made. The one exception
is the hook that the launcher loads into each worker, which must run where paceline is not installed.
"""

import dis
import functools
import itertools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])


def _private(path: str, fallback: Callable[..., Any] | None = None) -> Any:
    """A function that torch may lack. That is an error only when it is called."""

    def missing(*_arguments: Any) -> None:
        raise AttributeError(f"torch {torch.__version__} has no torch.{path}")

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback or missing


# Tensors

without_torch_function: Callable[[], AbstractContextManager[Any]] = _private(
    "_C.DisableTorchFunctionSubclass", nullcontext
)
with_torch_function: Callable[[], AbstractContextManager[Any]] = _private("_C._EnableTorchFunction", nullcontext)
without_version_counting: Callable[[], AbstractContextManager[Any]] = _private("_C._AutoDispatchBelowADInplaceOrView")
belongs_to_transform: Callable[[Tensor], bool] = _private("_C._functorch.is_functorch_wrapped_tensor")
foreach_zero: Callable[[list[Tensor]], None] = _private("_foreach_zero_")
foreach_copy: Callable[[list[Tensor], list[Tensor]], None] = _private("_foreach_copy_")
foreach_mul: Callable[[list[Tensor], Tensor], None] = _private("_foreach_mul_")
foreach_norm: Callable[[list[Tensor], float, torch.dtype], Sequence[Tensor]] = _private("_foreach_norm")
_storage_use_count: Callable[[int], int] = _private("_C._storage_Use_Count")
_storage_address: Callable[[Tensor], int] = _private("_C._storage_address")
_use_count: Callable[[Tensor], int] = _private("Tensor._use_count")

# Assigning to `__class__` would meet the property that `intercepting_class` defines.
set_class: Callable[[Tensor, type], None] = vars(object)["__class__"].__set__


def foreach_clamp(tensors: list[Tensor], least: float, greatest: float) -> None:
    torch._foreach_clamp_min_(tensors, least)
    torch._foreach_clamp_max_(tensors, greatest)


def count_tensors_using(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata) - 1  # The storage's Python object is one more user.


class StorageUsers:
    """Counts the tensors that use some storages, again and again."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.storages = list(map(Tensor.untyped_storage, tensors))  # Each of these objects is one more user.
        self._addresses = [storage._cdata for storage in self.storages]

    def find_more_than(self, tensors: int) -> list[int]:
        """The positions of the storages that more than that many tensors use."""
        if max(map(_storage_use_count, self._addresses), default=0) <= tensors + 1:
            return []
        return [position for position, storage in enumerate(self.storages) if count_tensors_using(storage) > tensors]


def find_sharing_storage(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of those whose storage another tensor uses too. Quick where Python has never seen the storages."""
    users = list(map(_storage_use_count, map(_storage_address, tensors)))
    if max(users, default=1) == 1:
        return []
    return [n for n, count in enumerate(users) if count > 1 and count_tensors_using(tensors[n].untyped_storage()) > 1]


def most_cpp_references(tensors: Iterable[Tensor]) -> int:
    return max(map(_use_count, tensors), default=1) - 1


def count_cpp_references(tensor: Any) -> int:
    """How many C++ objects hold the tensor itself, as TorchScript modules and saved graphs do."""
    return int(tensor._use_count()) - 1  # The tensor's Python object is one more holder.


def version_of(tensor: Tensor) -> int:
    """A number that grows with each in-place operation."""
    return int(tensor._version)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The indices and values of a COO tensor, without coalescing it."""
    return [tensor._indices(), tensor._values()]


def is_batched(tensor: Tensor) -> bool:
    """Whether a strided tensor stands for a batch of them, as under `vmap`."""
    return not torch._C._has_storage(tensor)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


class _WithoutTensor(type(nn.Parameter)):  # type: ignore[misc]
    """Makes classes whose attribute `borrowed` takes the place of `Tensor` in the method resolution order."""

    def mro(cls) -> list[type]:
        return [vars(cls).get("borrowed", base) if base is Tensor else base for base in super().mro()]


def intercepting_class(
    plain: type[Tensor], on_use: Callable[[Tensor], object], on_operator: Callable[..., Any], **properties: property
) -> type[Tensor]:
    """A replacement for the class `plain` that is told of every use of its tensors. It keeps `plain` as an attribute.

    `on_operator` serves as `__torch_function__`. `on_use` is called before any other use, and may restore the class.

    Many calls never reach `__torch_function__`: `torch.tensor(p)`, `x.data = p`, `to_dlpack`, `torch.func`, TorchScript
    and C++ extensions. But each first checks that its argument is a tensor, and if the argument's type is not a
    subclass of `Tensor`, that check reads `__class__`. So this class leaves `Tensor` out of its method resolution
    order, borrows its methods, and makes `__class__` a property.
    """
    # `isinstance` disregards a `__class__` that equals the type, which by then is `plain` again.
    reported = type(plain.__name__, (plain,), {})
    calls_isinstance = functools.cache(torch.compiler.disable(_calls_isinstance))
    # These leave their fused inference kernels, whose output differs at padded positions, if a weight is a subclass.
    layers = nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer
    need_plain_weights = {layer.forward.__code__ for layer in layers}

    @never_compile
    def get_class(tensor: Tensor) -> type:
        caller = sys._getframe(1)
        if not calls_isinstance(caller.f_code, caller.f_lasti):
            on_use(tensor)
        return reported

    @never_compile
    def get_torch_function(tensor: Tensor) -> Any:
        if sys._getframe(1).f_code not in need_plain_weights:
            return on_operator
        on_use(tensor)
        return torch._C._disabled_torch_function_impl

    @never_compile
    def detach(tensor: Tensor) -> Tensor:
        detached = Tensor.detach(tensor)
        # `nn.Parameter(p)` demands that `p.detach()` has the class of `p`.
        for_parameter = plain is nn.Parameter and sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return nn.Parameter(detached, requires_grad=False) if for_parameter else detached

    def after_use(name: str) -> Callable[..., Any]:
        def method(tensor: Tensor, *args: Any) -> Any:
            on_use(tensor)
            return getattr(plain, name)(tensor, *args)

        return never_compile(method)

    @never_compile
    def get_later_addition(tensor: Tensor, name: str) -> Any:
        """Libraries add methods to `Tensor` as they are imported."""
        if name not in vars(Tensor):
            raise AttributeError(f"{plain.__name__!r} object has no attribute {name!r}")
        on_use(tensor)
        return object.__getattribute__(tensor, name)

    members = {
        **properties,
        "__class__": property(get_class),
        "__torch_function__": property(get_torch_function),
        "__getattr__": get_later_addition,
        "detach": detach,
        # These two look at the class before they look at a value, and would pass it on to the copy.
        "__deepcopy__": after_use("__deepcopy__"),
        "__reduce_ex__": after_use("__reduce_ex__"),
    }
    # Torch sets up only true subclasses, so `Tensor` leaves the order afterwards, when the bases are assigned.
    intercepting: Any = _WithoutTensor(plain.__name__, (plain,), members)
    methods = {name: method for name, method in vars(Tensor).items() if name not in ("__dict__", "__weakref__")}
    intercepting.plain, intercepting.borrowed = plain, type("Tensor", (), methods)
    intercepting.__bases__ = (plain,)
    return intercepting  # type: ignore[no-any-return]


def _calls_isinstance(code: CodeType, offset: int) -> bool:
    """Whether the instruction is a call of Python's `isinstance`, which reads no value and so need not wait."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.offset <= offset]
    call = instructions[-1].positions
    return call is not None and any(
        (name.positions.lineno, name.positions.col_offset) == (call.lineno, call.col_offset)
        for name in instructions
        if name.argval == "isinstance" and name.positions is not None and name.positions.col_offset is not None
    )


# Autograd. A graph task is one run of backward, and reentrant checkpointing starts others within it.

NO_TASK = -1
current_task_id: Callable[[], int] = _private("_C._current_graph_task_id")
current_node: Callable[[], Any] = _private("_C._current_autograd_node")
will_run_node: Callable[[Any], bool] = _private("_C._will_engine_execute_node")
call_when_task_ends: Callable[[Callable[[], object]], None] = _private(
    "autograd.Variable._execution_engine.queue_callback"
)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Neither `torch.func` nor `torch.jit.trace` sees what the block does."""
    trace, set_trace = torch._C._get_tracing_state(), _private("_C._set_tracing_state")
    set_trace(None)
    try:
        with torch._C._DisableFuncTorch():
            yield
    finally:
        set_trace(trace)


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def accumulator_of(parameter: Tensor) -> Any:
    """The node that accumulates into a parameter, frozen or not. Autograd uses it for as long as it is held."""
    trainable = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


def weak_hook(method: Callable[..., None], *arguments: int) -> Callable[..., None]:
    """A hook for a node. Python's collector cannot see through nodes, so a strong one would keep the model for ever."""
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(*_gradients: Any) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return hook  # type: ignore[no-any-return]


# torch.compile. Importing Dynamo takes a second, so only the functions that need it do so.


def never_compile(function: AnyFunction) -> AnyFunction:
    """Unlike `torch.compiler.disable`, this puts no frame between the function and its caller."""

    _private("_dynamo.eval_frame.skip_code", lambda _: None)(function.__code__)
    return function


def has_compiled() -> bool:
    return "torch._dynamo" in sys.modules and bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def is_in_compiled_autograd() -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False)


def is_compiled(tensor: Tensor) -> bool:
    """Whether a compiled graph takes the tensor as a weight."""
    return is_any_compiled([tensor])


def is_any_compiled(tensors: Iterable[Tensor]) -> bool:
    return any(map(operator.contains, map(vars, tensors), itertools.repeat("_dynamo_static_input_type")))


def mark_compiled(tensor: Tensor) -> None:
    if not is_compiled(tensor):
        torch._dynamo.mark_static_address(tensor, guard=False)


def is_compiled_module(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl) or hasattr(module, "_orig_mod")


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def is_recompilation(compilation: Any) -> bool:
    """For the argument of a callback that was given to `Patches.prepare_compiler`."""
    return not compilation.compile_id.endswith("/0")


# Modules and optimizers

_WARNED_OF_CAPTURABLE = "_warned_capturable_if_run_uncaptured"
LAYER_VERSIONS = "_metadata"
"""The attribute of a module's state dict that holds the version of each layer."""
linear: Callable[..., Tensor] = _private("_C._nn.linear")
"""What `functional.linear` is, unless a library has replaced it."""
own_parameters: Callable[[nn.Module], Mapping[str, nn.Parameter | None]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], Mapping[str, Tensor | None]] = operator.attrgetter("_buffers")


def runs_module(frame: FrameType) -> bool:
    """Whether the frame is a module's forward, or the call around it that runs its hooks."""
    return frame.f_code.co_name in ("forward", "_call_impl")


def names_ignored_by_ddp(module: nn.Module) -> Iterable[str]:
    return list(vars(module).get("_ddp_params_and_buffers_to_ignore", ()))


def parameters_given_to(wrapper: nn.parallel.DistributedDataParallel) -> list[Tensor]:
    """Those that its module had when it was made, less the ignored ones."""
    return wrapper._module_parameters


def is_ignored_by_ddp(parameter: Tensor) -> bool:
    return bool(vars(parameter).get("_ddp_ignored"))


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether anything but a learning rate scheduler has replaced this instance's `step`."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: Optimizer) -> None:
    """Otherwise a scheduler would warn that it was stepped before the optimizer."""
    vars(optimizer)["_opt_called"] = True


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    return Optimizer.profile_hook_step(step)


def drop_step_hooks(copy: Optimizer) -> None:
    """A subclass's `super().step()` runs them again."""
    vars(copy).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})


def step_without_hooks(optimizer: Optimizer, groups: list[dict[str, Any]], state: Mapping[Tensor, Any]) -> Any:
    """Run the optimizer's algorithm on other groups and state, in a shallow copy of it, which is returned.

    Its hooks must fire only for the user's own calls.
    """
    copy: Any = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), param_groups=groups, state=state)
    type(copy).step.__wrapped__(copy)
    if vars(copy).get(_WARNED_OF_CAPTURABLE):  # Otherwise every copy would warn again.
        vars(optimizer)[_WARNED_OF_CAPTURABLE] = True
    return copy


# torch.distributed


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def broadcast_coalesced(tensors: list[Tensor], bucket_bytes: int, group: Any) -> None:
    dist._broadcast_coalesced(group or dist.group.WORLD, tensors, bucket_bytes, 0)  # type: ignore[arg-type]


@functools.cache
def blocking_options(collective: str, *, maximum: bool = False) -> Any:
    """Such as for "Allreduce". With these, NCCL runs it on the current stream, and not on one of the group's own."""
    options = getattr(torch._C._distributed_c10d, f"{collective}Options")()
    options.asyncOp = False
    if maximum:
        options.reduceOp = torch.distributed.ReduceOp.MAX
    return options


def reduce_scatter(group: Any, own: Tensor, whole: Tensor) -> Any:
    """The public function's name differs between releases."""
    return group._reduce_scatter_base(own, whole, blocking_options("ReduceScatter"))


def all_gather(group: Any, whole: Tensor, own: Tensor) -> Any:
    return group._allgather_base(whole, own, blocking_options("Allgather"))


def backend_of(group: Any, device: torch.device) -> Any:
    """The group's own methods reach it through the dispatcher, which costs the host time in every call."""
    return group._get_backend(device)


def timeout_of(group: Any, device: torch.device) -> timedelta:
    """That of the group's collectives on the device. None stands for the default group."""
    group = group or dist.group.WORLD
    options = getattr(backend_of(group, device), "options", None)  # MPI has none.
    timeout: timedelta = default_store().timeout if options is None else options._timeout
    return timeout


def gloo_backend_of(group: Any) -> Any:
    """None if the group has none."""
    group = group or dist.group.WORLD
    backends = map(group._get_backend, group._device_types)
    return next((backend for backend in backends if isinstance(backend, dist.ProcessGroupGloo)), None)


def gloo_options_sharing_device(backend: Any, timeout: timedelta, threads: int) -> Any:
    """Options for another group, with that many threads for collectives, and no device thread of its own."""
    options = backend._Options()
    options._devices, options._timeout, options._threads = backend.options._devices, timeout, threads
    return options


def is_filling_loader(frame: FrameType | None) -> bool:
    """Whether the sampler that runs in `frame` is asked for a batch that a DataLoader prefetches at its start."""
    return any(
        caller.f_code.co_name == "_reset"
        and isinstance(caller.f_locals.get("self"), torch.utils.data.dataloader._BaseDataLoaderIter)
        for caller, _ in traceback.walk_stack(frame)
    )


def count_rows(inputs: object) -> int | None:
    """The length of the first tensor among a model's inputs."""
    leaves = torch.utils._pytree.tree_leaves(inputs)
    return next((leaf.size(0) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), None)


def count_collectives() -> int:
    """How many have been started on the default group."""
    world: Any = dist.group.WORLD
    devices = () if world is None else world._device_types
    return sum(world._get_backend(device)._get_sequence_number_for_group() for device in devices)
