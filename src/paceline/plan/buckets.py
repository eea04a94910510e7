"""How gradients are packed into buckets, how buckets are cut into slices, and who sums which share of a slice.

Boundaries change the rounding of a sum, so they follow from the model and the job's shape, never from a measurement.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from paceline.codecs import LOW_RANK

ALIGNMENT_BYTES = 64

_SLICES_IN_A_MODEL = 16
_LEAST_COMPRESSED_BYTES = 2**16  # Each slice also costs a few kB of headers and acknowledgements.


class GradientSpec(NamedTuple):
    parameter: int
    size_bytes: int
    kind: Hashable  # only gradients of one kind share a bucket
    # These are the same within a kind.
    slice_bytes: int
    alignment_bytes: int = ALIGNMENT_BYTES
    may_be_cut: bool = True


@dataclass
class BucketSpec:
    """One flat buffer: a run of small gradients, or a large one with the small ones that follow it."""

    capacity_bytes: int
    first: GradientSpec
    size_bytes: int = 0
    offsets_bytes: dict[int, int] = field(default_factory=dict)  # by parameter


class SliceSpec(NamedTuple):
    bucket: int
    start_bytes: int
    size_bytes: int


def usable_servers(servers: int, compression: str) -> int:
    """Servers cannot sum low-rank factors."""
    return 0 if compression == LOW_RANK else servers


def choose_slice_bytes(
    hosts: int,
    model_bytes: int,
    *,
    compression: str = "none",
    ratio: float = 1.0,
    servers: int = 0,
    on_gpu: bool = False,
    on_nccl: bool = False,
) -> int:
    """An urgent slice waits for the one on the wire, but every slice costs processor time.

    `ratio` is how many times smaller `compression` makes a slice.
    """
    share_bytes = _aligned(model_bytes // _SLICES_IN_A_MODEL, ALIGNMENT_BYTES)
    # A pair of hosts sends each byte only once.
    usual_bytes = (4 if hosts <= 2 else 2) * 2**20
    if on_nccl:
        # A GPU's host has to queue all slices in one short step, so a larger model gets larger slices, and no more.
        size_bytes = max((32 if hosts == 1 else 12) * 2**20, share_bytes)
    elif servers:
        # A slice goes all the way up before any of it comes down, so only several small ones fill both directions.
        size_bytes = usual_bytes if on_gpu else 2**20
    elif hosts == 1:
        size_bytes = 8 * 2**20  # No link has to be hidden, and the cores that train also move the bytes.
    else:
        size_bytes = min(usual_bytes, max(usual_bytes // 8, share_bytes))
    return max(size_bytes, round((1.0 if usable_servers(servers, compression) else ratio) * _LEAST_COMPRESSED_BYTES))


def pack(forward_order: Iterable[GradientSpec]) -> list[BucketSpec]:
    """Every gradient gets a place in exactly one bucket. Buckets come in the order that forward needs them."""
    buckets: list[BucketSpec] = []
    filling: dict[Hashable, BucketSpec] = {}
    packed_bytes = 0
    for gradient in forward_order:
        size_bytes = _aligned(max(gradient.size_bytes, 1), gradient.alignment_bytes)
        bucket = filling.get(gradient.kind)
        if bucket is None or bucket.size_bytes + size_bytes > bucket.capacity_bytes:
            # Nothing hides the first bucket's transfer, and only the layers before it hide a later one's.
            usual_bytes = min(gradient.slice_bytes, max(gradient.slice_bytes // 8, 4 * packed_bytes))
            capacity_bytes = max(usual_bytes, size_bytes + usual_bytes // 8)
            bucket = filling[gradient.kind] = BucketSpec(capacity_bytes, gradient)
            buckets.append(bucket)
        bucket.offsets_bytes[gradient.parameter] = bucket.size_bytes
        bucket.size_bytes += size_bytes
        packed_bytes += size_bytes
    return buckets


def cut(buckets: list[BucketSpec]) -> list[SliceSpec]:
    """Even slices of about their `slice_bytes` that cover the buckets. A lower index means a higher priority."""
    slices = []
    for index, bucket in enumerate(buckets):
        *_, slice_bytes, alignment_bytes, may_be_cut = bucket.first
        count = max(1, round(bucket.size_bytes / max(slice_bytes, alignment_bytes))) if may_be_cut else 1
        edges = [_aligned(bucket.size_bytes * part // count, alignment_bytes) for part in range(count + 1)]
        slices += [SliceSpec(index, start, stop - start) for start, stop in pairwise(edges)]
    return slices


def _aligned(size_bytes: int, alignment_bytes: int) -> int:
    return -(-size_bytes // alignment_bytes) * alignment_bytes


def servers_share(hosts: int, servers: int) -> float:
    """The fraction that the servers sum together, so that their links are as busy as the workers'."""
    if servers >= hosts:
        return 1.0
    return servers * 2 * (hosts - 1) / (hosts**2 + servers * hosts - 2 * servers)


def link_load(hosts: int, servers: int) -> float:
    """The bytes that a worker's link sends for each byte of gradient."""
    share = servers_share(hosts, servers)
    return share + (1 - share) * 2 * (hosts - 1) / hosts


def gather_share(hosts: int, servers: int) -> float:
    """The fraction of those bytes that can wait until every sum is known. A server's answer cannot."""
    load = link_load(hosts, servers)
    return (load - servers_share(hosts, servers)) / 2 / load if load else 0.0


def divide(count: int, owners: int) -> list[range]:
    """Even runs that cover `count` things in order. Some are empty if there are too few."""
    return [range(start, stop) for start, stop in pairwise(count * owner // owners for owner in range(owners + 1))]
