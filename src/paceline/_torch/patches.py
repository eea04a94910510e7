"""The changes that an engine makes to torch's own classes and functions."""

import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, swa_utils
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from paceline import _torch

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
        self._before_compiling: Callable[[Any], None] | None = None
        self._splitter: _GraphSplitter | None = None
        weakref.finalize(self, self._undo.close).atexit = False

    @classmethod
    def shared(cls) -> "Patches":
        patches = cls._live() or cls()
        cls._live = weakref.ref(patches)
        return patches

    def call_before_ddp_forward(self, callback: Callable[[DistributedDataParallel], None]) -> None:
        """For each DDP that averages gradients with torch's own reducer."""

        def pre_forward(original: Any, wrapper: DistributedDataParallel, *inputs: Any, **options: Any) -> Any:
            if isinstance(vars(wrapper).get("reducer"), torch.distributed.Reducer):
                callback(wrapper)
            return original(wrapper, *inputs, **options)

        self._wrap(DistributedDataParallel, "_pre_forward", pre_forward)

    def replace_step(self, optimizer: Optimizer, replacement: Callable[..., Any]) -> None:
        """For all optimizers of this class. `replacement` gets the class's own algorithm as its first argument.

        It goes inside the function that runs a step's hooks. So it takes effect even if this is called from such a
        hook, and for schedulers and frameworks that took `optimizer.step` earlier.
        """
        for kind in type(optimizer).__mro__ if self._is_new((type(optimizer), "steps")) else ():
            if (cell := find_step_algorithm(kind)) is not None:
                self._wrap(cell, "cell_contents", torch.compiler.disable(replacement))

    def hook_backwards(self, add_hooks: Callable[[Tensor], Iterable[RemovableHandle]]) -> None:
        """`add_hooks` gets the loss of each ordinary backward. Its hooks last for that backward."""

        def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # `Tensor.backward` passes the gradient, `retain_graph` and `create_graph` by position.
            is_ordinary = (
                len(args) <= 3 and not any(args[2:]) and not kwargs.get("create_graph") and kwargs.get("inputs") is None
            )
            with ExitStack() as hooks:
                for handle in add_hooks(tensors) if is_ordinary and type(tensors) is Tensor else ():
                    hooks.callback(handle.remove)
                return original(tensors, *args, **kwargs)

        self._wrap(torch.autograd, "backward", torch.compiler.disable(backward, recursive=False))

    def weight_backwards(self, weigh: Callable[[list[Tensor]], AbstractContextManager[list[Tensor]]]) -> None:
        """Each backward runs within `weigh`, from the losses that it yields. One within a backward is left alone."""

        def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            losses, structure = torch.utils._pytree.tree_flatten(tensors)
            are_losses = losses and all(isinstance(loss, Tensor) and loss.requires_grad for loss in losses)
            if not are_losses or _torch.current_task_id() != -1:
                return original(tensors, *args, **kwargs)
            with weigh(losses) as weighted:
                return original(structure.unflatten(weighted), *args, **kwargs)

        self._wrap(torch.autograd, "backward", torch.compiler.disable(backward, recursive=False), purpose="weights")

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
        for call, (owner, name) in find_stock_calls().items():
            self._wrap(owner, name, _unless_compiling(replacements[call]))

    def let_compiler_accept_guards(self) -> None:
        """Dynamo checks a parameter's exact class before it reuses compiled code. Accept the intercepting class too.

        The graph that is given such a parameter then sets off its guard, like any other reader.
        """
        if not self._is_new("guards"):
            return
        from torch._dynamo.guards import GuardBuilder, match_on_id_for_tensor

        takes_name = "name" in inspect.signature(GuardBuilder.get).parameters  # in earlier releases

        def match(original: Any, builder: Any, guard: Any, value: Any = None) -> Any:
            if match_on_id_for_tensor(guard) or builder.check_fn_manager.output_graph.export:
                return original(builder, guard, value)
            found = builder.get(guard.name if takes_name else guard) if value is None else value
            found = found() if isinstance(found, TensorWeakRef) else found
            if type(found) is not nn.Parameter:
                return original(builder, guard, value)
            return add_parameter_check(builder.get_guard_manager(guard), found, guard.name)

        self._wrap(GuardBuilder, "TENSOR_MATCH", match)

    def keep_backwards_out_of_graphs(self) -> None:
        """With `trace_autograd_ops`, Dynamo would take a call of `backward` into a graph, where no hook runs."""
        from torch._dynamo import exc, variables

        def break_graph(*_args: Any, **_kwargs: Any) -> None:
            reason = "paceline averages gradients in hooks, which a traced backward() would skip."
            exc.unimplemented(gb_type="backward() under paceline", context="", explanation=reason, hints=[])

        if hasattr(variables.TensorVariable, "_collect_backward_inputs"):  # in later releases
            self._wrap(variables.TensorVariable, "_collect_backward_inputs", break_graph)

    def track_cuda_streams(self) -> None:
        """Fill `cuda_streams`."""
        if self._wrap(torch.cuda.Stream, "__init__", lambda _, stream, *_args, **_options: cuda_streams.add(stream)):
            cuda_streams.update(found for found in gc.get_objects() if issubclass(type(found), torch.cuda.Stream))

    def prepare_compiler(self, before_compiling: Callable[[Any], None], graph_bytes: Callable[[], int] | None) -> None:
        """Graphs are split, as under DDP, after every `graph_bytes()` of parameters."""
        if self._is_new("compiler"):
            self._before_compiling = before_compiling
            self._undo.callback(_restore_compiler, before_compiling)
        if graph_bytes is not None:
            self._splitter = _GraphSplitter(graph_bytes)
        self.keep_compiler_prepared()

    def keep_compiler_prepared(self) -> None:
        """Call this at every step, since `torch.compiler.reset()` and the forward of any real DDP undo it."""
        if self._before_compiling is None:
            return
        handler = torch._dynamo.callback_handler
        if self._before_compiling not in handler.start_callbacks:
            handler.register_start_callback(self._before_compiling)
        if self._splitter is not None and DistributedDataParallel._active_ddp_module is None:
            DistributedDataParallel._active_ddp_module = self._splitter  # type: ignore[assignment]

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], purpose: str = "") -> bool:
        """`wrapper` gets the original function as its first argument. Returns whether the patch is new."""
        if not self._is_new((id(owner), name, purpose)):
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

    def __init__(self, graph_bytes: Callable[[], int]) -> None:
        self._graph_bytes = graph_bytes

    @property
    def bucket_bytes_cap(self) -> int:
        return self._graph_bytes()

    def __bool__(self) -> bool:
        return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def find_stock_calls() -> dict[str, tuple[Any, str]]:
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


def find_step_algorithm(kind: type) -> CellType | None:
    """Where torch keeps the `step` that the class defines, once it has wrapped that to run hooks."""
    runs_hooks = Optimizer.profile_hook_step(print).__code__
    step: Any = inspect.unwrap(vars(kind).get("step", print), stop=lambda f: getattr(f, "__code__", None) is runs_hooks)
    if getattr(step, "__code__", None) is not runs_hooks:
        return None
    return step.__closure__[runs_hooks.co_freevars.index("func")]  # type: ignore[no-any-return]


def _unless_compiling(replacement: Callable[..., Any]) -> Callable[..., Any]:
    eager = torch.compiler.disable(replacement)

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if torch.compiler.is_compiling() else eager(original, *args, **kwargs)

    return call


def add_parameter_check(manager: Any, example: Tensor, name: str) -> None:
    def describe(tensor: Tensor) -> tuple[object, ...]:
        with _torch.without_torch_function():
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
    for kind in DistributedDataParallel.__mro__:  # The name may have been given to a subclass since.
        if isinstance(vars(kind).get("_active_ddp_module"), _GraphSplitter):
            kind._active_ddp_module = None  # type: ignore[attr-defined]


def _announce_loss_scale(scaler: torch.amp.GradScaler, scaled: Tensor | Iterable[Any]) -> None:
    @torch.compiler.disable
    def begin(scale: Tensor, _gradients: Any) -> None:
        held = _loss_scales["scale"] = scale.detach()
        _torch.call_when_task_ends(functools.partial(lambda _: _loss_scales.clear(), held))

    if scaler.is_enabled() and scaler._scale is not None:
        for loss in torch.utils._pytree.tree_leaves(scaled):
            if isinstance(loss, Tensor) and loss.grad_fn is not None:
                loss.grad_fn.register_prehook(functools.partial(begin, scaler._scale.clone()))
