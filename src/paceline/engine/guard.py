"""Makes the first touch of a tensor wait for work that is pending on it.

Module hooks would miss tied weights, EMA copies and direct reads. A guarded tensor instead belongs, until it is
touched, to a class that hears of every use of it.

A callback must not refer to parameters or to the engine. Python's collector cannot see a cycle through a tensor that
autograd holds, so a dropped model would stay in memory.
"""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from paceline import _torch
from paceline._torch import checks
from paceline.comm.executor import precede_other_streams

OnTouch = Callable[[Tensor], object]
Operation = Callable[[list[Tensor]], object]
"""Changes each of the tensors in place."""

_GRAD: Any = Tensor.grad
# What `zero_grad`, freezing and looking up a device need. None of it shows a value.
_PROPERTIES = ("device", "dtype", "grad", "grad_fn", "is_cuda", "is_leaf", "is_sparse", "layout", "ndim", "shape")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad")),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(Tensor, name) for name in ("__len__", "dim", "element_size", "numel", "requires_grad_", "size")),
}


class _ThreadState(threading.local):
    bypassing = False


_thread = _ThreadState()
_guarded_classes: set[type[Tensor]] = set()
_changing_class = threading.RLock()  # Any thread may read a weight.
os.register_at_fork(
    before=_changing_class.acquire, after_in_parent=_changing_class.release, after_in_child=_changing_class.release
)


class bypassed:
    """A context in which this thread's uses of guarded tensors neither wait nor count as a touch."""

    def __enter__(self) -> None:
        self._before, _thread.bypassing = _thread.bypassing, True
        self._operators = _torch.without_torch_function()
        self._operators.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._operators.__exit__(*exception)
        _thread.bypassing = self._before


@cache
def _guarded_class(plain: type[Tensor]) -> type[Tensor]:
    kind = _torch.intercepting_class(plain, _on_use, _on_operator, grad=property(_get_grad, _set_grad, _delete_grad))
    _guarded_classes.add(kind)
    return kind


# `zero_grad` comes to these for every weight, and they take a tenth of the time of `_on_operator`.


@_torch.never_compile
def _get_grad(tensor: Tensor) -> Tensor | None:
    with _torch.without_torch_function():
        return _GRAD.__get__(tensor)  # type: ignore[no-any-return]


@_torch.never_compile
def _set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    with _torch.without_torch_function() if gradient is None else bypassed():
        _GRAD.__set__(tensor, gradient)


@_torch.never_compile
def _delete_grad(tensor: Tensor) -> None:
    _set_grad(tensor, None)


@torch.compiler.disable
def _on_use(tensor: Tensor) -> None:
    if not _thread.bypassing:
        touch(tensor)


@torch.compiler.disable
def _on_operator(func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
    kwargs = kwargs or {}
    if func in _METADATA:
        with bypassed():
            return func(*args, **kwargs)
    if func is Tensor.zero_ or func is _torch.foreach_zero:
        _zero_later(list(_find_tensors(args)))
        return args[0]
    for tensor in _find_tensors((args, kwargs)):
        touch(tensor)
    return func(*args, **kwargs)


def guard(tensors: Iterable[Tensor], on_touch: OnTouch, *, are_gradients: bool = False) -> None:
    """Call `on_touch` with each tensor, before the next operation that reads or writes its values.

    A gradient has no second name by which it could be read, so zeroing it can be queued.
    """
    set_class = _torch.set_class
    with _changing_class:
        for tensor in tensors:
            attributes = tensor.__dict__
            if "_on_touch" not in attributes:
                set_class(tensor, _guarded_class(type(tensor)))
            attributes["_on_touch"] = on_touch
            if are_gradients:
                attributes["_is_gradient"] = True


class SharedGuard:
    """Like `guard`, but the first touch lifts the guards of all the tensors, for as long as this object is held."""

    def __init__(self, tensors: Sequence[Tensor], on_touch: OnTouch) -> None:
        self._tensors, self._callback = tensors, partial(self._on_touch, weakref.ref(self), on_touch)
        guard(tensors, self._callback)

    @staticmethod
    def _on_touch(reference: "weakref.ref[SharedGuard]", on_touch: OnTouch, tensor: Tensor) -> None:
        on_touch(tensor)
        if (self := reference()) is not None:
            lift(_find_guarded_by(self._callback, self._tensors))


def is_guarded(tensor: Tensor) -> bool:
    return type(tensor) in _guarded_classes


def are_guarded(tensors: Iterable[Tensor]) -> bool:
    return _guarded_classes.issuperset(map(type, tensors))


def find_guarded_with(tensor: Tensor, others: Iterable[Tensor]) -> list[Tensor]:
    """Those that got their present guard in the same call as `tensor`."""
    return _find_guarded_by(on_touch, others) if (on_touch := tensor.__dict__.get("_on_touch")) else []


def _find_guarded_by(on_touch: OnTouch, tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.__dict__.get("_on_touch") is on_touch]


def is_untouched(tensor: Tensor) -> bool:
    """Whether the tensor is guarded, and no operation has been queued on it."""
    return is_guarded(tensor) and not queued(tensor)


def find_common_queue(tensors: Sequence[Tensor]) -> tuple[Operation, ...] | None:
    """None unless all of the tensors are guarded, and have the same operations queued on them."""
    queues = {tensor.__dict__.get("_queued", ()) for tensor in tensors}
    return queues.pop() if len(queues) == 1 and are_guarded(tensors) else None


def queue(tensors: Iterable[Tensor], operation: Operation) -> None:
    """Apply the operation to each tensor when its guard is lifted, or now if it has none."""
    plain = []
    with _changing_class:
        for tensor in tensors:
            if "_on_touch" in (attributes := tensor.__dict__):
                attributes["_queued"] = (*attributes.get("_queued", ()), operation)
            else:
                plain.append(tensor)
    if plain:
        apply_queued((tensor, (operation,)) for tensor in plain)


def queued(tensor: Tensor) -> tuple[Operation, ...]:
    return vars(tensor).get("_queued", ())  # type: ignore[no-any-return]


def take_queued(tensors: Iterable[Tensor]) -> dict[int, tuple[Operation, ...]]:
    """By the position of each tensor that has any. The caller must apply them, before the guard is lifted."""
    return {n: tensor.__dict__.pop("_queued") for n, tensor in enumerate(tensors) if "_queued" in tensor.__dict__}


def apply_queued(queues: Iterable[tuple[Tensor, tuple[Operation, ...]]]) -> None:
    """Tensors that have the same operations get each in one call."""
    groups = defaultdict(list)
    for tensor, operations in queues:
        groups[operations].append(tensor)
    with torch.no_grad():
        for operations, tensors in groups.items():
            for operation in operations:
                operation(tensors)


def touch(tensor: Tensor) -> Tensor:
    if on_touch := tensor.__dict__.get("_on_touch"):
        on_touch(tensor)
        lift([tensor])
    return tensor


def lift(tensors: Iterable[Tensor]) -> None:
    """Take the guards off without calling them. Whatever they guarded must be over."""
    queues, set_class = [], _torch.set_class
    with _changing_class:
        for tensor in tensors:
            if "_on_touch" in (attributes := tensor.__dict__):
                set_class(tensor, type(tensor).plain)  # type: ignore[attr-defined]
                del attributes["_on_touch"]
                attributes.pop("_is_gradient", None)
                if "_queued" in attributes:
                    queues.append((tensor, attributes.pop("_queued")))
        if queues:
            apply_queued(queues)
            precede_other_streams(queues[0][0].device)


def _zero_later(tensors: Sequence[Tensor]) -> None:
    """`zero_grad(set_to_none=False)` comes right after `step()`, and waiting there would end the overlap."""
    with bypassed():
        later = {id(t): t for t in tensors if "_is_gradient" in vars(t) and not t.requires_grad}
    queue(later.values(), _torch.foreach_zero)
    if rest := [touch(tensor) for tensor in tensors if id(tensor) not in later]:
        _torch.foreach_zero(rest)


def _find_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _find_tensors(value)
        elif isinstance(value, dict):
            yield from _find_tensors(value.values())
        elif isinstance(value, slice):
            yield from _find_tensors((value.start, value.stop, value.step))


def can_be_guarded(tensor: Tensor) -> bool:
    if is_guarded(tensor):
        return True
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    # Compiled code checks a tensor's class, and accepts the guard's only on a parameter.
    compiler_accepts = type(tensor) is torch.nn.Parameter and checks.support().compiled_guards
    return is_plain and (compiler_accepts or not _torch.is_compiled(tensor)) and checks.support().guards
