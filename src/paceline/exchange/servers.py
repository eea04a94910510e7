"""The exchange for jobs with servers, which own a share of each slice. The workers sum the rest among themselves."""

from collections.abc import Mapping, Sequence, Set
from functools import cache, partial
from typing import Any

from paceline.comm import streams
from paceline.comm.groups import Group
from paceline.exchange.all_reduce import AllReduce, HierarchicalExchange
from paceline.exchange.base import Context, Reduced
from paceline.exchange.buckets import BucketSlice
from paceline.exchange.coded import CodedAllReduce
from paceline.exchange.compression import GradientSlice
from paceline.plan.buckets import divide, servers_share


class Servers(HierarchicalExchange):
    uses_codecs = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        comm = context.comm
        self._count, self._prefix = comm.servers, f"{comm.name}/"
        # Each server's residuals are saved and restored by one rank.
        self._own_servers = range(comm.rank, comm.servers, comm.world_size)
        self._keep_residuals = False  # whether the servers do, for the present buckets
        self._exact, self._coded = AllReduce(context), CodedAllReduce(context)
        if self._count:
            from paceline.server import job_client  # Other jobs need neither its memory nor ZeroMQ.

            self._client = job_client()

    def is_usable(self) -> bool:
        return self._count > 0

    def select(self, remaining: Set[int]) -> Set[int]:
        return remaining

    def assign(self, slices: Sequence[BucketSlice]) -> None:
        if self._keep_residuals:  # They are kept by slice, and those of all earlier buckets would pile up.
            self.load_state_dict({})
        self._keep_residuals = self.context.compression.keeps_residuals

    def reduce_across_hosts(self, part: GradientSlice, leaders: Group) -> Reduced:
        blocks = round(part.blocks * servers_share(leaders.size, self._count))
        theirs, rest, coding = part.part(range(blocks)), part.part(range(blocks, part.blocks)), part.coding
        shares = divide(blocks, self._count)
        add = partial(self._client.sum, position=leaders.rank, contributors=leaders.size, priority=part.priority)
        sent = theirs.values
        if coding is not None:
            coding.encode(theirs, sent := coding.new_message(blocks))
        payload = streams.pinned_like(sent).copy_(sent) if self.context.comm.on_gpu else sent
        if coding is None:
            pieces = [theirs._replace(values=payload).part(share).values for share in shares]
        else:
            pieces = [coding.records(payload, share) for share in shares]
            add = partial(add, codec=coding.codec.name, residual_scale=float(coding.residual_scale))
        sums = [add(self._prefix + part.key, server, piece) for server, piece in enumerate(pieces) if len(piece)]
        workers = self._exact if coding is None else self._coded
        among_workers = workers.reduce_across_hosts(rest, leaders) if rest.blocks else Reduced(list, lambda _: None)

        @cache
        def receive() -> None:
            for future in sums:
                future.result()
            if payload is not sent:
                sent.copy_(payload, non_blocking=True)
            if coding is not None:
                coding.decode(sent, theirs)

        def own() -> list[range]:
            """A server sends its sum to every worker, so the workers divide those values among themselves."""
            receive()
            offset = len(theirs.values)
            shifted = [range(offset + span.start, offset + span.stop) for span in among_workers.own()]
            return [*Reduced.everywhere(offset, leaders).own(), *shifted]

        def gather(later: Group) -> None:
            among_workers.gather(later)
            receive()

        return Reduced(own, gather)

    def state_dict(self) -> dict[str, Any]:
        if not self._count or not self.context.compression.keeps_residuals:
            return {}
        return {"servers": {str(own): self._client.save_residuals(own, self._prefix) for own in self._own_servers}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get("servers", {}) if state.get("compression") == self.context.compression.name else {}
        for server in self._own_servers:
            self._client.load_residuals(server, self._prefix, saved.get(str(server), {}))
        self._keep_residuals = False  # What they have now is for the next buckets.
