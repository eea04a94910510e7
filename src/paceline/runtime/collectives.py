"""Collectives for setting a job up. Python values travel as JSON, so that nothing from the network is unpickled."""

import itertools
import json
import os
import socket
import weakref
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline import _torch
from paceline.errors import InputError
from paceline.runtime import process, sitehook

_BROADCAST_BYTES = 32 * 2**20

Group = TypeVar("Group")

_group_numbers = itertools.count()
_gloo_groups: weakref.WeakSet[Any] = weakref.WeakSet()
_held_across_fork: list[Any] = []
os.register_at_fork(before=lambda: _held_across_fork.extend(_gloo_groups), after_in_parent=_held_across_fork.clear)


def new_gloo_group(purpose: str) -> Any:
    """All ranks, on connections of their own, whatever the default group's backend. Every rank calls it."""
    store = _torch.default_store()
    own_store = dist.PrefixStore(f"paceline/{purpose}/{next(_group_numbers)}", store)
    return keep_in_forks(dist.ProcessGroupGloo(own_store, dist.get_rank(), dist.get_world_size(), store.timeout))


def keep_in_forks(group: Group) -> Group:
    """Return the Gloo group, which no forked process will now destroy, even if the parent has dropped it.

    A loader's process that did so would abort, and would first unregister the parent's sockets.
    """
    _gloo_groups.add(group)
    return group


class SideGroup:
    """For small messages between steps, which no rank waits for at once. Every rank makes one."""

    def __init__(self, purpose: str) -> None:
        self._gloo = new_gloo_group(purpose) if dist.get_world_size() > 1 else None  # One rank opens no port.
        self._last: dist.Work | None = None
        process.at_exit(partial(SideGroup._finish, weakref.ref(self)), priority=1)

    def maximise(self, values: torch.Tensor) -> Any:
        """Start to replace `values`, on the CPU, by the largest of all ranks'. Call `wait` on the result."""
        if self._gloo is None:
            (done := torch.futures.Future[None]()).set_result(None)
            return done
        self._last = self._gloo.allreduce(values, dist.ReduceOp.MAX)
        return self._last

    @staticmethod
    def _finish(reference: "weakref.ref[SideGroup]") -> None:
        """A collective that ends while Python shuts down aborts the process."""
        if (group := reference()) and group._last and not process.uncaught_exception():
            with suppress(RuntimeError):
                group._last.wait(timedelta(seconds=5))


def gather_json(value: object, *, group: Any = None, device: torch.device | str = "cpu") -> list[Any]:
    """Every rank's `value`, in rank order. The group must serve `device`."""
    text = json.dumps(value).encode()
    width = torch.tensor([len(text)], device=device)
    dist.all_reduce(width, dist.ReduceOp.MAX, group)
    own = torch.frombuffer(bytearray(text.ljust(int(width))), dtype=torch.uint8).to(device)
    rows = own.new_empty(dist.get_world_size(group), len(own))
    dist.all_gather(list(rows), own, group)
    return [json.loads(row.tobytes()) for row in rows.cpu().numpy()]


def require_same(
    values: Mapping[str, object],
    fix: str = "Give every host the same command and the same data files.",
    *,
    group: Any = None,
    device: torch.device | str = "cpu",
) -> None:
    """Raise the same error on every rank unless all give the same named values, in the same order."""
    (first_host, expected), *others = gather_json([socket.gethostname(), values], group=group, device=device)
    for rank, (host, found) in enumerate(others, start=1):
        if difference := _first_difference(expected, found):
            subject, first, other = difference
            raise InputError(
                f"the workers disagree on {subject}: rank 0 on {first_host} has {first}, but rank {rank} on {host} "
                f"has {other}. {fix}"
            )


def _first_difference(expected: dict[str, Any], found: dict[str, Any]) -> tuple[str, object, object] | None:
    for name in expected | found:
        first, other = (values.get(name, "none") for values in (expected, found))
        if json.dumps(first) != json.dumps(other):  # as text, so that NaN equals NaN
            return name, first, other
    for first, other in zip(expected, found, strict=True):
        if first != other:
            return "which comes first", first, other
    return None


def checksum(value: object) -> int:
    """A number by which ranks can compare a value. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(value).encode())


def broadcast(tensors: Iterable[torch.Tensor], group: Any = None) -> None:
    """Give every rank the values of rank 0."""
    if dist.get_world_size(group) > 1 and (detached := [tensor.detach() for tensor in tensors]):
        _torch.broadcast_coalesced(detached, _BROADCAST_BYTES, group)


sitehook.declare_communication_code(__file__)
