"""Makes the first touch of a tensor wait for work that is pending on it.

Module hooks would miss tied weights, EMA copies and direct reads. A guarded tensor instead belongs, until it is
touched, to a class that hears of every use of it.

A callback must not refer to parameters or to the engine. Python's collector cannot see a cycle through a tensor that
autograd holds, so a dropped model would stay in memory.
"""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from paceline import _torch
from paceline._torch import checks, patches

OnTouch = Callable[[], None]
Operation = Callable[[list[Tensor]], object]
"""Changes each of the tensors in place."""

# What `zero_grad`, freezing and looking up a device need. None of it shows a value.
_PROPERTIES = ("device", "dtype", "grad", "grad_fn", "is_cuda", "is_leaf", "layout", "ndim", "requires_grad", "shape")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "is_sparse")),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(Tensor, name) for name in ("__len__", "dim", "element_size", "numel", "requires_grad_", "size")),
}


class _ThreadState(threading.local):
    bypassing = False


_thread = _ThreadState()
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
    return _torch.intercepting_class(plain, _on_use, _on_operator)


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
    if func is Tensor.zero_:
        return _zero_later(args[0])
    if func is _torch.foreach_zero:
        return [_zero_later(tensor) for tensor in args[0]]
    for tensor in _find_tensors((args, kwargs)):
        touch(tensor)
    return func(*args, **kwargs)


def guard(tensor: Tensor, on_touch: OnTouch, *, is_gradient: bool = False) -> None:
    """Call `on_touch` before the next operation that reads or writes the tensor's values.

    A gradient has no second name by which it could be read, so zeroing it can be queued.
    """
    attributes = vars(tensor)
    with _changing_class:
        if "_on_touch" not in attributes:
            _torch.set_class(tensor, _guarded_class(type(tensor)))
        attributes["_on_touch"] = on_touch
        if is_gradient:
            attributes["_is_gradient"] = True


def is_guarded(tensor: Tensor) -> bool:
    return "_on_touch" in vars(tensor)


def is_untouched(tensor: Tensor) -> bool:
    """Whether the tensor is guarded, and no operation has been queued on it."""
    return is_guarded(tensor) and not queued(tensor)


def queue(tensors: Iterable[Tensor], operation: Operation) -> None:
    """Apply the operation to each tensor when its guard is lifted, or now if it has none."""
    plain = []
    with _changing_class:
        for tensor in tensors:
            if is_guarded(tensor):
                vars(tensor)["_queued"] = (*queued(tensor), operation)
            else:
                plain.append(tensor)
    apply_queued((tensor, (operation,)) for tensor in plain)


def queued(tensor: Tensor) -> tuple[Operation, ...]:
    return vars(tensor).get("_queued", ())  # type: ignore[no-any-return]


def take_queued(tensor: Tensor) -> tuple[Operation, ...]:
    """The caller must apply them, before the guard is lifted."""
    return vars(tensor).pop("_queued", ())  # type: ignore[no-any-return]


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
    if on_touch := vars(tensor).get("_on_touch"):
        on_touch()
        lift(tensor)
    return tensor


def lift(*tensors: Tensor) -> None:
    """Take the guards off without calling them. Whatever they guarded must be over."""
    with _changing_class:
        queues = []
        for tensor in filter(is_guarded, tensors):
            _torch.set_class(tensor, vars(type(tensor))["plain"])
            del vars(tensor)["_on_touch"]
            vars(tensor).pop("_is_gradient", None)
            if operations := take_queued(tensor):
                queues.append((tensor, operations))
        if queues:
            apply_queued(queues)


def _zero_later(tensor: Tensor) -> Tensor:
    """`zero_grad(set_to_none=False)` comes right after `step()`, and waiting there would end the overlap."""
    if "_is_gradient" not in vars(tensor) or tensor.requires_grad:
        return touch(tensor).zero_()
    queue([tensor], _torch.foreach_zero)
    return tensor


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


def is_held_by_cpp(parameter: Tensor) -> bool:
    return _torch.count_cpp_references(parameter) > 1  # One is the node that accumulates its gradient.


def find_shared(tensors: Mapping[int, Tensor]) -> set[int]:
    """The keys of those tensors whose memory some tensor outside `tensors` uses too."""
    storages = {key: tensor.untyped_storage() for key, tensor in tensors.items()}
    own = Counter(storages.values())
    return {key for key, storage in storages.items() if _torch.count_tensors_using(storage) > own[storage]}


def find_unguardable(tensors: Sequence[Tensor], own_aliases: Sequence[Tensor] = ()) -> set[int]:
    """The ids of those tensors whose values can be reached around the guard, such as through an earlier `.data`.

    Lying beside another of `tensors` in one storage does not count, since cuDNN keeps an LSTM's weights that way.
    """
    with bypassed():
        sharers: defaultdict[torch.UntypedStorage, dict[int, Tensor]] = defaultdict(dict)
        for tensor in filter(can_be_guarded, tensors):
            sharers[tensor.untyped_storage()][id(tensor)] = tensor
        harmless = Counter(alias.untyped_storage() for alias in own_aliases)
        safe = {
            key
            for storage, known in sharers.items()
            if _torch.count_tensors_using(storage) == len(known) + harmless[storage]
            and not _is_reachable_outside_torch(storage)
            if len(known) == 1 or _are_disjoint(known.values())
            for key in known
        }
    return {id(tensor) for tensor in tensors} - safe


def _is_reachable_outside_torch(storage: torch.UntypedStorage) -> bool:
    """Through an address, or from another process. Torch calls all GPU memory shared."""
    return storage in patches.addressed_storages or (storage.device.type == "cpu" and storage.is_shared())


def _are_disjoint(tensors: Iterable[Tensor]) -> bool:
    extents = []
    for tensor in tensors:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = int(tensor.storage_offset())
        extents.append((start * tensor.itemsize, (start + reach) * tensor.itemsize))
    return all(end <= start for (_, end), (start, _) in pairwise(sorted(extents)))


def is_held_elsewhere(tensors: Sequence[Tensor]) -> bool:
    """For tensors that only their module should hold, such as buffers."""
    return bool(find_unguardable(tensors)) or any(map(_torch.count_cpp_references, tensors))


def can_be_guarded(tensor: Tensor) -> bool:
    if is_guarded(tensor):
        return True
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    # Compiled code checks a tensor's class, and accepts the guard's only on a parameter.
    compiler_accepts = type(tensor) is torch.nn.Parameter and checks.support().compiled_guards
    return is_plain and (compiler_accepts or not _torch.is_compiled(tensor)) and checks.support().guards
