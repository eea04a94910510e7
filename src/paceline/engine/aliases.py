"""Finds the tensors whose values can be reached around a guard."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, pairwise
from operator import attrgetter

import torch
from torch import Tensor

from paceline import _torch
from paceline._torch import checks, patches
from paceline.engine.guard import bypassed, can_be_guarded


def is_held_by_cpp(parameter: Tensor) -> bool:
    return _torch.count_cpp_references(parameter) > 1  # One is the node that accumulates its gradient.


def find_shared(tensors: Mapping[int, Tensor]) -> set[int]:
    """The keys of those tensors whose memory some tensor outside `tensors` uses too."""
    if not find_not_alone(tensors):
        return set()
    storages = {key: tensor.untyped_storage() for key, tensor in tensors.items()}
    own = Counter(storages.values())
    return {key for key, storage in storages.items() if _torch.count_tensors_using(storage) > own[storage]}


def find_not_alone(tensors: Mapping[int, Tensor]) -> list[int]:
    """The keys of those tensors whose memory any other tensor uses too."""
    positions = _torch.find_sharing_storage(list(tensors.values()))
    return list(map(list(tensors).__getitem__, positions)) if positions else []


def have_only_aliases(parameters: Sequence[Tensor], aliases: Sequence[Tensor]) -> bool:
    """Whether each parameter can be guarded, and has no holder but autograd and its one alias. Call it `bypassed`."""
    return (
        _are_plainly_guardable(parameters, users=2)
        and _torch.most_cpp_references(parameters) <= 1
        and all(map(Tensor.is_set_to, parameters, aliases))
    )


def _are_plainly_guardable(tensors: Sequence[Tensor], *, users: int) -> bool:
    """A quick test for the usual case. Where it fails, `find_unguardable` may still find nothing."""
    kinds = set(map(type, tensors))
    if not kinds <= {Tensor, torch.nn.Parameter} or set(map(attrgetter("layout"), tensors)) != {torch.strided}:
        return False
    compiler_accepts = kinds == {torch.nn.Parameter} and checks.support().compiled_guards
    counter = _torch.StorageUsers(tensors)
    storages = counter.storages
    return (
        checks.support().guards
        and (compiler_accepts or not _torch.is_any_compiled(tensors))
        and not counter.find_more_than(users)
        and not (patches.addressed_storages and any(map(patches.addressed_storages.__contains__, storages)))
        and not any(map(torch.UntypedStorage.is_shared, compress(storages, map(attrgetter("is_cpu"), tensors))))
    )


def find_unguardable(tensors: Sequence[Tensor], own_aliases: Sequence[Tensor] = ()) -> set[int]:
    """The ids of those tensors whose values can be reached around the guard, such as through an earlier `.data`.

    Lying beside another of `tensors` in one storage does not count, since cuDNN keeps an LSTM's weights that way.
    """
    with bypassed():
        if _are_plainly_guardable(tensors, users=1):
            return set()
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
    with bypassed():
        return bool(find_unguardable(tensors)) or _torch.most_cpp_references(tensors) > 0
