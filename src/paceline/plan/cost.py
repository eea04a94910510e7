"""How a job would scale on given links, and what would help.

The switch is taken to carry every link at once, and the workers to be equally fast. Codecs and sums cost nothing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paceline.codecs import BYTES_PER_VALUE, LOW_RANK, MILDEST_FIRST
from paceline.plan.buckets import choose_slice_bytes, link_load
from paceline.plan.choice import Links, describe_cost
from paceline.plan.order import CHANNELS_WITH_LATENCY, LONG_ROUND_TRIP_SECONDS
from paceline.plan.treatment import TensorShape, choose_treatments

PREDICTED_HOSTS = (8, 16, 32, 64, 128, 256)
PAYLOAD_SHARE = 0.95
"""What the headers of Ethernet, IP and TCP leave of a link's nominal rate, in frames of 1,500 bytes."""
USUAL_LATENCY_SECONDS = 100e-6
"""One way between two hosts of a data centre, through both kernels."""

_CHANNELS = 4
_DDP_BUCKET_BYTES, _DDP_CHANNELS = 25 * 2**20, 2


class Workload(NamedTuple):
    """One worker's share of training, and how long a batch takes it alone."""

    gradient_bytes: int
    batch_size: int
    step_seconds: float
    accumulation: int = 1
    """The number of batches in an optimizer step. Their gradients are exchanged once."""
    shapes: Sequence[TensorShape] = ()
    """Of the parameters, if they are known. Low-rank factors of large matrices save more than is assumed otherwise."""

    def compressed_bytes(self, compression: str) -> float:
        if self.shapes:
            return sum(treatment.sent_bytes for treatment in choose_treatments(self.shapes, compression))
        return self.gradient_bytes * BYTES_PER_VALUE.get(compression, 4) / 4

    @property
    def accumulating_seconds(self) -> float:
        """The wire is idle for this long in each step: it has only one backward and the next forward to hide behind."""
        return (self.accumulation - 1) * self.step_seconds


class Cluster(NamedTuple):
    hosts: int
    """Those that have workers."""
    workers: int
    bits_per_second: float
    """Of payload, in each direction of each host's link."""
    servers: int = 0
    """Each on a host of its own."""
    latency_seconds: float = 0.0

    def count_slices(self, workload: Workload, compression: str) -> float:
        ratio = workload.gradient_bytes / workload.compressed_bytes(compression)
        slice_bytes = choose_slice_bytes(
            self.hosts, workload.gradient_bytes, compression=compression, ratio=ratio, servers=self.servers
        )
        return max(workload.gradient_bytes / slice_bytes, 1)


class Machine(NamedTuple):
    name: str
    workers: int
    bits_per_second: float
    latency_seconds: float = 0.0


class Prediction(NamedTuple):
    wire_seconds: float
    step_seconds: float
    samples_per_second: float
    scaling: float
    """A lone worker's step time over the job's: 1 means that the network costs nothing."""
    ddp_scaling: float


class Remedy(NamedTuple):
    advice: str
    samples_per_second: float


def paceline_seconds(workload: Workload, cluster: Cluster, compression: str = "none") -> float:
    """A step's time. The wire hides behind all of the arithmetic, but for the slice that forward needs first."""
    wire_seconds = _wire_seconds(workload, cluster, compression)
    slice_seconds = wire_seconds / cluster.count_slices(workload, compression)
    first_seconds = slice_seconds + _hops_to_owners(compression) * cluster.latency_seconds * (cluster.hosts > 1)
    # A server answers only once it has a whole slice, so the way back adds a slice's time.
    seconds = max(workload.step_seconds + first_seconds, wire_seconds) + slice_seconds * bool(cluster.servers)
    return workload.accumulating_seconds + seconds


def ddp_seconds(workload: Workload, cluster: Cluster, compression: str = "none") -> float:
    """A step's time. DDP has one ring of all workers, and hides it behind backward: about two thirds of a step.

    Its last bucket, which is half full on average, leaves only when backward has ended.
    """
    if cluster.hosts == 1:
        return workload.accumulating_seconds + workload.step_seconds
    sent_bytes = link_load(cluster.workers, servers=0) * workload.compressed_bytes(compression)
    hops = 2 * (cluster.workers - 1) * math.ceil(workload.gradient_bytes / _DDP_BUCKET_BYTES)
    wire_seconds = _carrying_seconds(cluster, sent_bytes, hops, _DDP_CHANNELS)
    last_share = min(_DDP_BUCKET_BYTES / workload.gradient_bytes, 1) / 2
    seconds = max(workload.step_seconds + wire_seconds * last_share, workload.step_seconds / 3 + wire_seconds)
    return workload.accumulating_seconds + seconds


def predict(workload: Workload, machines: Sequence[Machine], compression: str = "none") -> Prediction:
    """An exchange moves at the pace of its slowest link."""
    cluster = Cluster(
        hosts=len(machines),
        workers=sum(machine.workers for machine in machines),
        bits_per_second=min(machine.bits_per_second for machine in machines),
        latency_seconds=max(machine.latency_seconds for machine in machines),
    )
    step_seconds = paceline_seconds(workload, cluster, compression)
    alone_seconds = workload.accumulation * workload.step_seconds
    return Prediction(
        _wire_seconds(workload, cluster, compression),
        step_seconds,
        samples_per_second=cluster.workers * workload.accumulation * workload.batch_size / step_seconds,
        scaling=alone_seconds / step_seconds,
        ddp_scaling=alone_seconds / ddp_seconds(workload, cluster),
    )


def remedies(workload: Workload, machines: Sequence[Machine]) -> list[Remedy]:
    """Changes that would speed the job up, the lossy one last. None if the network is hidden already."""
    now = predict(workload, machines)
    if now.wire_seconds <= workload.step_seconds:
        return []
    found = []
    by_rate = sorted(machines, key=lambda machine: machine.bits_per_second)
    dropped = max(range(len(by_rate)), key=lambda count: predict(workload, by_rate[count:]).samples_per_second)
    if dropped:
        names = ", ".join(machine.name for machine in by_rate[:dropped])
        found.append((f"leave {names} out of the hostfile", predict(workload, by_rate[dropped:])))
    factor = math.ceil(now.wire_seconds / workload.step_seconds)
    larger = workload._replace(batch_size=workload.batch_size * factor, step_seconds=workload.step_seconds * factor)
    found.append((f"use --batch-size {larger.batch_size}", predict(larger, machines)))
    longer = workload._replace(accumulation=workload.accumulation * factor)
    found.append((f"accumulate {longer.accumulation} batches for each step, with no_sync()", predict(longer, machines)))
    exact = [Remedy(advice, prediction.samples_per_second) for advice, prediction in found]
    return [*exact, _compress(workload, machines)]


def _compress(workload: Workload, machines: Sequence[Machine]) -> Remedy:
    """The mildest codec that hides the wire, or else the strongest."""
    for name in MILDEST_FIRST[1:]:
        if (prediction := predict(workload, machines, name)).wire_seconds <= workload.step_seconds:
            break
    return Remedy(
        f"use --compression {name}, or compression={name!r} in parallelize{describe_cost(name)}",
        prediction.samples_per_second,
    )


def _wire_seconds(workload: Workload, cluster: Cluster, compression: str) -> float:
    load = Links(cluster.workers, cluster.hosts, cluster.servers).load(compression)
    sent_bytes = load * workload.compressed_bytes(compression)
    # NCCL's ring passes a slice from host to host, twice round.
    is_ring = compression == "none" and cluster.servers < cluster.hosts
    hops = 2 * (cluster.hosts - 1) if is_ring else _hops_to_owners(compression)
    hops *= math.ceil(cluster.count_slices(workload, compression))
    channels = max(CHANNELS_WITH_LATENCY) if 2 * cluster.latency_seconds > LONG_ROUND_TRIP_SECONDS else _CHANNELS
    return _carrying_seconds(cluster, sent_bytes, hops, channels) if sent_bytes else 0.0


def _hops_to_owners(compression: str) -> int:
    """Owners and servers take a slice there and back. Low-rank factors first need the same for their scales."""
    return 5 if compression == LOW_RANK else 2


def _carrying_seconds(cluster: Cluster, sent_bytes: float, hops: int, channels: int) -> float:
    """While one channel waits for a hop, the others can fill the link."""
    sending_seconds = 8 * sent_bytes / cluster.bits_per_second
    return max(sending_seconds, (sending_seconds + hops * cluster.latency_seconds) / channels)
