"""Collectives for setting a job up. Python values travel as JSON, so that nothing from the network is unpickled."""

import json
import socket
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from paceline import _torch
from paceline.errors import InputError

_BROADCAST_BYTES = 32 * 2**20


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
