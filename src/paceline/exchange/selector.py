"""Chooses the exchange for each tensor, and the codec. Every rank gives it the same facts, so all choose alike."""

from collections.abc import Mapping, Sequence, Set
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from paceline.comm.communicator import Communicator
from paceline.comm.executor import wait_for_all
from paceline.comm.streams import DeviceEvent
from paceline.exchange.all_reduce import AllReduce
from paceline.exchange.base import Context, Exchange
from paceline.exchange.coded import CodedAllReduce
from paceline.exchange.compression import Compression, GradientSlice, find_embeddings, shape_of
from paceline.exchange.factors import Factors
from paceline.exchange.lowrank import LowRank
from paceline.exchange.nccl import NcclAllReduce
from paceline.exchange.servers import Servers
from paceline.exchange.tied import TiedEmbeddings
from paceline.exchange.topology import Topology
from paceline.exchange.used_rows import UsedRows
from paceline.log import Warner
from paceline.plan.choice import choose_compression, describe_cost
from paceline.plan.options import Options
from paceline.plan.treatment import choose_treatments

EXCHANGES: tuple[type[Exchange[Any]], ...] = (
    TiedEmbeddings,
    Factors,
    UsedRows,
    LowRank,
    Servers,
    CodedAllReduce,
    NcclAllReduce,
    AllReduce,
)
"""Each takes the tensors that it wants, in this order. The last takes all that are left."""

# A first backward may also compile kernels or tune cuDNN, and would promise more time than there is.
_TIMED_STEPS = 3
_FIRST_PROBE_BYTES, _LAST_PROBE_BYTES = 2**17, 2**25
_ENOUGH_PROBE_SECONDS = 0.4  # to outlast TCP's slow start and a rate limiter's burst


class ExchangeSelector:
    def __init__(
        self,
        comm: Communicator,
        tensors: Sequence[Tensor],
        names: Sequence[str],
        modules: Sequence[nn.Module],
        options: Options,
        warner: Warner,
    ) -> None:
        compression = options.compression
        if comm.world_size == 1 or (compression == "auto" and len(comm.hosts) == 1):
            if compression == "auto":
                warner.warn_once("compression='auto' chose none, because all workers share one host.")
            compression = "none"
        self._automatic = compression == "auto"
        topology = Topology(comm, sum(tensor.nbytes for tensor in tensors), may_compress=compression != "none")
        shapes = list(map(shape_of, tensors))
        uncompressed = _match_names(options.uncompressed, names, warner)
        self._treatments_for = partial(
            choose_treatments, shapes, ratio=options.compression_ratio, uncompressed=uncompressed
        )
        self._finer_vectors = True
        self._compression_with = partial(
            Compression,
            shapes=shapes,
            device=comm.device,
            names=names,
            embeddings=find_embeddings(tensors, modules),
            encodes_here=topology.is_leader,
        )
        first = self._new_compression("none" if self._automatic else compression)
        treatments_for = self._treatments_for  # The exchanges must not refer to this object, or it would not be freed.
        link_bytes = cache(lambda name: list(map(topology.links.sent_bytes, treatments_for(name))))
        self.context = Context(comm, topology, options, tensors, names, modules, warner, link_bytes, first)
        self._all = [kind(self.context) for kind in EXCHANGES]
        self.exchanges = [exchange for exchange in self._all if exchange.is_usable()]
        self.tied = next(exchange for exchange in self._all if isinstance(exchange, TiedEmbeddings))
        self._bytes_per_second = measure_link(self.context) if self._automatic else 0.0
        self._metadata_sizes: list[int] = []
        self._backward_seconds: list[float] = []
        self._steps_to_time = _TIMED_STEPS if self._automatic else 0

    @property
    def needs_backward_seconds(self) -> bool:
        return len(self._backward_seconds) < self._steps_to_time

    def select(self, active: Set[int]) -> list[Set[int]]:
        """The tensors of each exchange."""
        selection = []
        for exchange in self.exchanges:
            selection.append(taken := exchange.select(active))
            active = active - taken if taken else active
        return selection

    def metadata(self, backward_seconds: float) -> list[float]:
        """Numbers to tell the other ranks after a step. `learn` takes their maxima."""
        parts = [exchange.metadata() for exchange in self.exchanges]
        self._metadata_sizes = list(map(len, parts))
        return [backward_seconds, *(number for part in parts for number in part)]

    def learn(self, maxima: Sequence[float], active: Set[int]) -> None:
        numbers = iter(maxima)
        backward_seconds = next(numbers)
        for exchange, size in zip(self.exchanges, self._metadata_sizes, strict=True):
            exchange.learn(list(islice(numbers, size)))
        if self.needs_backward_seconds:
            self._backward_seconds.append(backward_seconds)
            self._choose_compression(min(self._backward_seconds), active)

    def state_dict(self) -> dict[str, Any]:
        """What a run needs besides its weights in order to go on bit for bit. No exchange may be under way."""
        compression = self.context.compression
        state: dict[str, Any] = {
            "compression": compression.name,
            "chosen": self._automatic and not self.needs_backward_seconds,
            "shape": self._job_shape(),
        }
        if compression.keeps_residuals:
            state["residuals"] = compression.state_dict()
            state["finer_vectors"] = self._finer_vectors
        for exchange in self._all:
            state |= exchange.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, same_workers: bool) -> bool:
        """Returns whether residuals were dropped."""
        name, saved_name = self.context.compression.name, state.get("compression")
        if self._automatic and saved_name is not None:
            name = saved_name
            self._backward_seconds, self._steps_to_time = [], 0 if state.get("chosen") else _TIMED_STEPS
            if not self._steps_to_time:
                self.context.warner.warn_once(f"compression='auto' keeps {name}, which the resumed run chose.")
        same_shape = same_workers and state.get("shape") == self._job_shape()
        usable = same_shape and saved_name == name and "residuals" in state
        # A state without this key has one codec for all tensors, and the servers' residuals suit no other buckets.
        self._finer_vectors = not usable or state.get("finer_vectors", False)
        self.context.compression = self._new_compression(name)
        dropped = self.context.compression.load_state_dict(state["residuals"]) if usable else "residuals" in state
        for exchange in self._all:
            exchange.load_state_dict(state if same_shape else {})
        return dropped

    def _new_compression(self, name: str) -> Compression:
        return self._compression_with(name, self._treatments_for(name, finer_vectors=self._finer_vectors))

    def _choose_compression(self, backward_seconds: float, active: Set[int]) -> None:
        @cache
        def wire_seconds_with(name: str) -> float:
            sizes = {index: self.context.link_bytes(name)[index] for index in active}
            for exchange in reversed(self.exchanges):
                sizes |= exchange.link_bytes(name)
            return sum(sizes[index] for index in sorted(active)) / self._bytes_per_second

        name = choose_compression(wire_seconds_with, backward_seconds)
        if name != self.context.compression.name:
            self.context.compression = self._new_compression(name)
        self.context.warner.warn_once(
            f"compression='auto' chose {name}{describe_cost(name)}: at {self._bytes_per_second * 8e-6:,.0f} Mb/s, "
            f"sending the gradients takes {wire_seconds_with(name) * 1000:,.0f} ms, and backward takes "
            f"{backward_seconds * 1000:,.0f} ms.",
            topic=f"auto {name}",
        )

    def _job_shape(self) -> dict[str, Any]:
        """All that decides who owns which value."""
        return {"teams": self.context.topology.hosts, "servers": self.context.comm.servers}


def _match_names(patterns: Sequence[str], names: Sequence[str], warner: Warner) -> set[int]:
    """A pattern that matches nothing may be meant for another model of the same script, so it is no error."""
    matched = set()
    for pattern in patterns:
        if not (found := {index for index, name in enumerate(names) if fnmatchcase(name, pattern)}):
            example = (get_close_matches(pattern, names, 1, cutoff=0) or ["*.weight"])[0]
            warner.warn_once(
                f"uncompressed has {pattern!r}, which matches no parameter of this model. Give whole names as "
                f"named_parameters() has them, such as {example!r}. A * stands for any text."
            )
        matched |= found
    return matched


def measure_link(context: Context) -> float:
    """The bytes a second that the slowest link carries. Every rank gets the same figure.

    This runs before training, since one exact step on a slow link can take a minute.
    """
    size_bytes = _FIRST_PROBE_BYTES
    while True:
        seconds = _time_probe(context, size_bytes)
        if size_bytes == _LAST_PROBE_BYTES or seconds > _ENOUGH_PROBE_SECONDS:
            # A round may also have waited for a late rank, or for the connections that a new size needs.
            seconds = min(seconds, _time_probe(context, size_bytes))
        if size_bytes == _LAST_PROBE_BYTES or seconds > _ENOUGH_PROBE_SECONDS:
            return size_bytes * context.topology.links.load() / seconds
        size_bytes *= 2


def _time_probe(context: Context, size_bytes: int) -> float:
    topology, device = context.topology, context.comm.device
    exchange = Servers(context) if context.comm.servers else AllReduce(context)
    channels = topology.channel_choices[0]

    def average(part: GradientSlice, group: Any) -> None:
        exchange.reduce(part, group).gather(group)

    values = torch.zeros(size_bytes // 4, dtype=torch.float32, device=device)
    pieces = values.chunk(max(2 * channels, size_bytes // topology.slice_bytes))
    began = DeviceEvent(device)
    probes = [partial(average, GradientSlice(piece, f"probe{n}")) for n, piece in enumerate(pieces)]
    wait_for_all([exchange.submit(probe, n % channels, "probe") for n, probe in enumerate(probes)])
    # The rank that started last saw the link's true speed.
    negated = torch.tensor([-began.seconds_until_now()], dtype=torch.float64, device="cpu")
    context.comm.control.maximise(negated).wait()
    return -float(negated)
