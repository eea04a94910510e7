"""Every private name of torch that paceline uses, and every patch that it applies to torch.

Torch may change any of these without notice, so `support` tries them out at the first `parallelize`. The one exception
is the hook that the launcher loads into each worker, which must run where paceline is not installed.
"""

import dis
import functools
import gc
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, swa_utils
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from paceline import log
from paceline.errors import PacelineError

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])

TESTED_VERSIONS = "2.9 to 2.14"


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
foreach_zero: Callable[[list[Tensor]], None] = _private("_foreach_zero_")
foreach_copy: Callable[[list[Tensor], list[Tensor]], None] = _private("_foreach_copy_")
foreach_mul: Callable[[list[Tensor], Tensor], None] = _private("_foreach_mul_")
_storage_use_count: Callable[[int], int] = _private("_C._storage_Use_Count")

# Assigning to `__class__` would meet the property that `intercepting_class` defines.
set_class: Callable[[Tensor, type], None] = vars(object)["__class__"].__set__


def foreach_clamp(tensors: list[Tensor], least: float, greatest: float) -> None:
    torch._foreach_clamp_min_(tensors, least)
    torch._foreach_clamp_max_(tensors, greatest)


def count_tensors_using(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata) - 1  # The storage's Python object is one more user.


def count_cpp_references(tensor: Any) -> int:
    """How many C++ objects hold the tensor itself, as TorchScript modules and saved graphs do."""
    return int(tensor._use_count()) - 1  # The tensor's Python object is one more holder.


def version_of(tensor: Tensor) -> int:
    """A number that grows with each in-place operation."""
    return int(tensor._version)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The indices and values of a COO tensor, without coalescing it."""
    return [tensor._indices(), tensor._values()]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


class _WithoutTensor(type(nn.Parameter)):  # type: ignore[misc]
    """Makes classes whose attribute `borrowed` takes the place of `Tensor` in the method resolution order."""

    def mro(cls) -> list[type]:
        return [vars(cls).get("borrowed", base) if base is Tensor else base for base in super().mro()]


def intercepting_class(
    plain: type[Tensor], on_use: Callable[[Tensor], object], on_operator: Callable[..., Any]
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


def is_compiled(tensor: Tensor) -> bool:
    """Whether a compiled graph takes the tensor as a weight."""
    return "_dynamo_static_input_type" in vars(tensor)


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

LAYER_VERSIONS = "_metadata"
"""The attribute of a module's state dict that holds the version of each layer."""
own_parameters: Callable[[nn.Module], Mapping[str, nn.Parameter | None]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], Mapping[str, Tensor | None]] = operator.attrgetter("_buffers")
own_modules: Callable[[nn.Module], Mapping[str, nn.Module | None]] = operator.attrgetter("_modules")


def runs_module(frame: FrameType) -> bool:
    """Whether the frame is a module's forward, or the call around it that runs its hooks."""
    return frame.f_code.co_name in ("forward", "_call_impl")


def names_ignored_by_ddp(module: nn.Module) -> Iterable[str]:
    return list(vars(module).get("_ddp_params_and_buffers_to_ignore", ()))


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


def step_without_hooks(optimizer: Optimizer, groups: list[dict[str, Any]], state: Mapping[Tensor, Any]) -> None:
    """Run the optimizer's algorithm on other groups and state. Its hooks must fire only for the user's own calls."""
    copy: Any = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), param_groups=groups, state=state)
    type(copy).step.__wrapped__(copy)


# torch.distributed


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def broadcast_coalesced(tensors: list[Tensor], bucket_bytes: int) -> None:
    dist._broadcast_coalesced(dist.group.WORLD, tensors, bucket_bytes, 0)  # type: ignore[arg-type]


def reduce_scatter(group: Any, own: Tensor, whole: Tensor) -> Any:
    """`own` may be this rank's part of `whole`. The public function's name differs between releases."""
    return group._reduce_scatter_base(own, whole)


def all_gather(group: Any, whole: Tensor, own: Tensor) -> Any:
    return group._allgather_base(whole, own)


def gloo_options_sharing_device(group: Any, timeout: timedelta) -> Any:
    """Options for another group, with one worker thread and no device thread of its own."""
    options = group._Options()
    options._devices, options._timeout, options._threads = group.options._devices, timeout, 1
    return options


def count_collectives() -> int:
    """How many have been started on the default group."""
    world: Any = dist.group.WORLD
    devices = () if world is None else world._device_types
    return sum(world._get_backend(device)._get_sequence_number_for_group() for device in devices)


# Patches

addressed_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""Those whose address the program has taken. Nothing can intercept a read through an address."""
state_dict_tensors = WeakIdKeyDictionary()
"""As keys, the aliases of weights that `state_dict()` has made, and that something still holds."""
cuda_streams: set[torch.cuda.Stream] = set()
"""All that the process has made. Streams come from a small pool and are never destroyed, so this stays small."""
# Only its backward keeps a scale alive, so it goes even if an exception ends that backward.
_loss_scales: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
# These use an address at once, or only to tell which tensors share memory.
_KEEP_NO_ADDRESS = {"accelerate", "huggingface_hub", "paceline", "safetensors", "torch", "transformers", "triton"}


@functools.cache
def track_addresses() -> None:
    """Fill `addressed_storages`. This patch alone stays, since an address may be taken before `parallelize`."""
    original = Tensor.data_ptr

    def data_ptr(tensor: Tensor) -> int:
        address = original(tensor)
        if address and sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _KEEP_NO_ADDRESS:
            addressed_storages.add(tensor.untyped_storage())
        return address

    Tensor.data_ptr = data_ptr  # type: ignore[method-assign, assignment]


def current_loss_scale() -> Tensor | None:
    """By how much a `GradScaler` has scaled the running backward, if it has. See `Patches.track_loss_scale`."""
    return _loss_scales.get("scale")


class Patches:
    """The changes to torch's classes. They are undone when nothing holds this object. Each is applied only once."""

    _live: Callable[[], "Patches | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._applied: set[object] = set()
        self._undo = ExitStack()
        weakref.finalize(self, self._undo.close).atexit = False

    @classmethod
    def shared(cls) -> "Patches":
        patches = cls._live() or cls()
        cls._live = weakref.ref(patches)
        return patches

    def call_before_ddp_forward(self, callback: Callable[[DistributedDataParallel], None]) -> None:
        def pre_forward(original: Any, wrapper: DistributedDataParallel, *inputs: Any, **options: Any) -> Any:
            callback(wrapper)
            return original(wrapper, *inputs, **options)

        self._wrap(DistributedDataParallel, "_pre_forward", pre_forward)

    def track_loss_scale(self) -> None:
        """A scaler tells the optimizer its scale only after the exchange, and torch offers no hook before that."""
        announce = torch.compiler.disable(_announce_loss_scale)

        def scale(original: Any, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            announce(scaler, scaled)
            return scaled

        self._wrap(torch.amp.GradScaler, "scale", scale)

    def track_state_dicts(self) -> None:
        """Fill `state_dict_tensors`. A hook on the model would go into its copies and pickles."""

        def save(original: Any, module: nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
            original(module, destination, prefix, keep_vars)
            for name, parameter in () if keep_vars else module._parameters.items():
                if parameter is not None and (alias := destination.get(prefix + name)) is not None:
                    state_dict_tensors[alias] = None

        self._wrap(nn.Module, "_save_to_state_dict", save)

    def replace_stock_calls(self, **replacements: Callable[..., Any]) -> None:
        """Each replacement gets torch's own function as its first argument. Compiled code keeps torch's."""
        for call, (owner, name) in _find_stock_calls().items():
            self._wrap(owner, name, _unless_compiling(replacements[call]))

    def let_compiler_accept_guards(self) -> None:
        """Dynamo checks a parameter's exact class before it reuses compiled code. Accept the intercepting class too.

        The graph that is given such a parameter then sets off its guard, like any other reader.
        """
        from torch._dynamo.guards import GuardBuilder, match_on_id_for_tensor

        takes_name = "name" in inspect.signature(GuardBuilder.get).parameters  # in earlier releases

        def match(original: Any, builder: Any, guard: Any, value: Any = None) -> Any:
            if match_on_id_for_tensor(guard) or builder.check_fn_manager.output_graph.export:
                return original(builder, guard, value)
            found = builder.get(guard.name if takes_name else guard) if value is None else value
            found = found() if isinstance(found, TensorWeakRef) else found
            if type(found) is not nn.Parameter:
                return original(builder, guard, value)
            return _add_parameter_check(builder.get_guard_manager(guard), found, guard.name)

        self._wrap(GuardBuilder, "TENSOR_MATCH", match)

    def track_cuda_streams(self) -> None:
        """Fill `cuda_streams`."""
        if self._wrap(torch.cuda.Stream, "__init__", lambda _, stream, *_args, **_options: cuda_streams.add(stream)):
            cuda_streams.update(found for found in gc.get_objects() if issubclass(type(found), torch.cuda.Stream))

    def prepare_compiler(self, before_compiling: Callable[[Any], None], *, graph_bytes: int | None) -> None:
        """Call this at every step, since `torch.compiler.reset()` and the forward of any real DDP undo it.

        Graphs are split, as under DDP, after every `graph_bytes` of parameters.
        """
        handler = torch._dynamo.callback_handler
        if before_compiling not in handler.start_callbacks:
            handler.register_start_callback(before_compiling)
        if graph_bytes and isinstance(DistributedDataParallel._active_ddp_module, _GraphSplitter | None):
            DistributedDataParallel._active_ddp_module = _GraphSplitter(graph_bytes)  # type: ignore[assignment]
        if self._is_new("compiler"):
            self._undo.callback(_restore_compiler, before_compiling)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> bool:
        """`wrapper` gets the original function as its first argument. Returns whether the patch is new."""
        if not self._is_new((id(owner), name)):
            return False
        original, is_inherited = getattr(owner, name), isinstance(owner, type) and name not in vars(owner)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        def restore() -> None:
            if getattr(owner, name) is method:  # Otherwise another library's patch would be lost.
                delattr(owner, name) if is_inherited else setattr(owner, name, original)

        setattr(owner, name, method)
        self._undo.callback(restore)
        return True

    def _is_new(self, patch: object) -> bool:
        is_new = patch not in self._applied
        self._applied.add(patch)
        return is_new


class _GraphSplitter:
    """All that Dynamo asks of a running DDP in order to split a graph into buckets."""

    def __init__(self, graph_bytes: int) -> None:
        self.bucket_bytes_cap = graph_bytes

    def __bool__(self) -> bool:
        return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def _find_stock_calls() -> dict[str, tuple[Any, str]]:
    """Where to patch each. Scripts import the clipping functions by name, but each of those wraps another function."""

    def within(wrapper: Any) -> tuple[CellType, str]:
        (cell,) = wrapper.__closure__
        return cell, "cell_contents"

    return {
        "total_norm": within(nn.utils.get_total_norm),
        "clip_by_norm": within(nn.utils.clip_grads_with_norm_),
        "clip_by_value": within(nn.utils.clip_grad_value_),
        "unscale": (torch.amp.GradScaler, "_unscale_grads_"),
        "update_average": (swa_utils.AveragedModel, "update_parameters"),
    }


def _unless_compiling(replacement: Callable[..., Any]) -> Callable[..., Any]:
    eager = torch.compiler.disable(replacement)

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if torch.compiler.is_compiling() else eager(original, *args, **kwargs)

    return call


def _add_parameter_check(manager: Any, example: Tensor, name: str) -> None:
    def describe(tensor: Tensor) -> tuple[object, ...]:
        with without_torch_function():
            return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad

    def matches(value: Any) -> bool:
        return vars(type(value)).get("plain", type(value)) is nn.Parameter and describe(value) == expected

    expected = describe(example)
    text = [f"{name} is a Parameter with shape, strides, dtype, device and requires_grad {expected}"]
    try:
        manager.add_lambda_guard(matches, text, None)
    except TypeError:  # Earlier releases take no stack.
        manager.add_lambda_guard(matches, text)


def _restore_compiler(callback: Callable[[Any], None]) -> None:
    handler = torch._dynamo.callback_handler
    handler.start_callbacks = [other for other in handler.start_callbacks if other is not callback]
    if isinstance(DistributedDataParallel._active_ddp_module, _GraphSplitter):
        DistributedDataParallel._active_ddp_module = None


def _announce_loss_scale(scaler: torch.amp.GradScaler, scaled: Tensor | Iterable[Any]) -> None:
    @torch.compiler.disable
    def begin(scale: Tensor, _gradients: Any) -> None:
        held = _loss_scales["scale"] = scale.detach()
        call_when_task_ends(functools.partial(lambda _: _loss_scales.clear(), held))

    if scaler.is_enabled() and scaler._scale is not None:
        for loss in torch.utils._pytree.tree_leaves(scaled):
            if isinstance(loss, Tensor) and loss.grad_fn is not None:
                loss.grad_fn.register_prehook(functools.partial(begin, scaler._scale.clone()))


# The self-check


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
        with torch.inference_mode(False), torch.enable_grad(), _private("_C._EnableTorchFunction", nullcontext)():
            return None if check() else "its internals behave differently"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _new_weight() -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, device="cpu"))


def _check_backward() -> bool:
    weight, seen = _new_weight(), list[Any]()

    def on_gradient(_gradients: Any) -> None:
        seen.append(current_task_id() != NO_TASK)
        call_when_task_ends(lambda: seen.append(current_node()))

    accumulator = accumulator_of(weight)
    accumulator.register_prehook(on_gradient)
    weight.sum().backward()
    return seen == [True, None] and current_task_id() == NO_TASK


def _check_guards() -> bool:
    import torch._dynamo

    weight, uses = _new_weight(), list[Tensor]()

    def on_use(tensor: Tensor) -> None:
        uses.append(tensor)
        set_class(tensor, nn.Parameter)

    def on_operator(func: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        on_use(weight)
        return func(*args, **kwargs or {})

    intercepting = intercepting_class(nn.Parameter, on_use, on_operator)
    reads: list[Any] = [torch.neg, Tensor.sum, torch.empty(1, device="cpu").data.set_, Tensor]
    for read in reads:
        set_class(weight, intercepting)
        read(weight)
    set_class(weight, intercepting)
    with without_torch_function():
        is_silent = weight.dim() == 1 and isinstance(weight, nn.Parameter)
    set_class(weight, nn.Parameter)

    other = _new_weight()
    alone = count_tensors_using(other.untyped_storage()), count_cpp_references(other)
    _holders = other.detach(), accumulator_of(other)
    held = count_tensors_using(other.untyped_storage()), count_cpp_references(other)
    mark_compiled(other)
    sees_compiler = is_compiled(other) and isinstance(torch._dynamo.callback_handler.start_callbacks, list)
    return len(uses) == len(reads) and is_silent and (alone, held) == ((1, 0), (2, 1)) and sees_compiler


def _check_partial_steps() -> bool:
    weight, hook_calls = _new_weight(), list[object]()
    optimizer = torch.optim.SGD([weight], lr=1.0)
    optimizer.register_step_pre_hook(lambda *arguments: hook_calls.append(arguments))
    weight.grad = torch.ones_like(weight)
    step_without_hooks(optimizer, optimizer.param_groups, {})
    return weight.item() == -1 and not hook_calls


def _check_factors() -> bool:
    weight, wanted = _new_weight(), list[bool]()
    accumulator, total = accumulator_of(weight), weight.sum()
    total.register_hook(lambda _: wanted.append(will_run_node(accumulator)))
    total.backward()
    return wanted == [True] and not is_transforming() and not has_gradient_hooks(weight)


def _check_stock_calls() -> bool:
    expected = {
        "total_norm": ["tensors", "norm_type", "error_if_nonfinite", "foreach"],
        "clip_by_norm": ["parameters", "max_norm", "total_norm", "foreach"],
        "clip_by_value": ["parameters", "clip_value", "foreach"],
        "unscale": ["self", "optimizer", "inv_scale", "found_inf", "allow_fp16"],
        "update_average": ["self", "model"],
    }
    places = _find_stock_calls().items()
    return expected == {call: list(inspect.signature(getattr(*place)).parameters) for call, place in places}


def _check_compiled_guards() -> bool:
    from torch._dynamo.guards import GuardBuilder, RootGuardManager, match_on_id_for_tensor

    manager = RootGuardManager()
    _add_parameter_check(manager, _new_weight(), "weight")
    arguments = list(inspect.signature(GuardBuilder.TENSOR_MATCH).parameters)
    is_known = arguments == ["self", "guard", "value"] and all(
        map(callable, (GuardBuilder.get_guard_manager, match_on_id_for_tensor))
    )
    return is_known and manager.check(_new_weight()) and not manager.check(_new_weight().detach())
