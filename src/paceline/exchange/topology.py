"""Who sends on the links, and over which channels."""

from functools import partial
from typing import NamedTuple

from paceline.comm.channels import Channel
from paceline.comm.communicator import FEW_RANKS, Communicator
from paceline.comm.groups import Group, NcclGroup
from paceline.plan.buckets import choose_slice_bytes, gather_share
from paceline.plan.choice import Links
from paceline.plan.order import CHANNELS_WITH_LATENCY

_SMALL_MESSAGE_BYTES = 2**10


class Route(NamedTuple):
    """How a slice travels."""

    channel: Channel
    """Its group has the ranks that send on the links."""
    host: Group | None = None
    """This host's ranks, if there are several and only the first of them, its leader, sends."""


class Topology:
    def __init__(self, comm: Communicator, model_bytes: int, *, may_compress: bool) -> None:
        # On one host there is no link to spare, and NCCL's own all-reduce knows the hosts.
        by_host = 1 < len(comm.hosts) < comm.world_size and (may_compress or not comm.uses_nccl)
        self.hosts = list(map(list, comm.hosts)) if by_host else [[rank] for rank in range(comm.world_size)]
        leaders = [ranks[0] for ranks in self.hosts]
        self.is_leader = comm.rank in leaders
        self.links = Links(comm.world_size, len(leaders), comm.servers)
        self.gather_share = gather_share(len(leaders), comm.servers)
        senders = len(comm.hosts if comm.uses_nccl or not may_compress else leaders)
        self.choose_slice_bytes = partial(
            choose_slice_bytes, senders, model_bytes, servers=comm.servers, on_gpu=comm.on_gpu, on_nccl=comm.uses_nccl
        )
        self.slice_bytes = self.choose_slice_bytes()
        self.channel_choices = _choose_channel_counts(comm)

        def open_route() -> Route:
            channel, host = comm.open_channel("exchange", leaders), comm.open_groups(comm.hosts) if by_host else None
            return Route(channel, host if host is not None and host.size > 1 else None)

        self.routes = self.exact_routes = [open_route() for _ in range(max(self.channel_choices))]
        """For slices with a codec, and for those without."""
        self.within_host: Channel | None = None
        """Sums a host's GPUs ahead of a route that cannot use NCCL."""
        if comm.uses_nccl:
            self.exact_routes = [Route(comm.open_channel("exchange"))]
            self._connect(comm, self.exact_routes[0], directly=may_compress and not by_host)
            if by_host:
                self._connect(comm, self.routes[0], directly=True)
        elif comm.has_nccl and by_host:
            self.within_host = comm.open_nccl_channel("exchange", comm.hosts)
            self._connect(comm, Route(self.within_host), directly=False)

    def _connect(self, comm: Communicator, route: Route, *, directly: bool) -> None:
        sizes_bytes = (_SMALL_MESSAGE_BYTES, self.slice_bytes // 8, self.slice_bytes)

        def connect(senders: NcclGroup | None) -> None:
            if isinstance(route.host, NcclGroup):
                route.host.connect(comm.device, sizes_bytes, directly=False)
            if senders is not None:
                senders.connect(comm.device, sizes_bytes, directly=directly)

        route.channel.submit(connect, "connect").wait()


def _choose_channel_counts(comm: Communicator) -> tuple[int, ...]:
    """The numbers of channels that the plan may use at once. The first step overrates its choice, so the safest leads.

    Several Gloo channels fill a link that one flow cannot. NCCL spreads a collective over connections itself.
    """
    if comm.uses_nccl:
        return (1,)
    if comm.has_latency and not comm.on_gpu:
        return CHANNELS_WITH_LATENCY
    if comm.servers:
        return (4,)
    if comm.has_no_link:  # A lone channel leaves its core idle whenever it waits for a peer.
        return (2, 4) if comm.world_size <= FEW_RANKS else (2,)
    return (2, 1, 4) if comm.world_size <= FEW_RANKS else (2, 1)
