"""The interface of an exchange: one way to turn each rank's version of some tensors into their average.

To add one, write a subclass of `Exchange` in a file of its own, and list it in `selector.EXCHANGES`.
"""

import abc
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from paceline.comm.channels import Collective
from paceline.comm.communicator import Communicator
from paceline.comm.executor import Work
from paceline.comm.groups import Group
from paceline.exchange.buckets import Bucket, BucketSlice, fill
from paceline.exchange.compression import Compression
from paceline.exchange.topology import Topology
from paceline.log import Warner
from paceline.plan.buckets import divide
from paceline.plan.options import Options

Part = TypeVar("Part")


class Reduced(NamedTuple):
    """A slice after its reduce phase, when each value's sum is with its owner."""

    own: Callable[[], Sequence[range]]
    """Puts this rank's share of the average into the slice, and says where. The ranks' shares cover the slice once."""
    gather: Collective
    """The gather phase, which leaves the whole average in the slice on every rank. It may run on another channel."""

    @classmethod
    def everywhere(cls, values: int, group: Group) -> "Reduced":
        """For a reduce phase that has left the whole average on every rank of the group."""
        return cls(lambda: [divide(values, group.size)[group.rank]], lambda _: None)


@dataclass
class Context:
    """What all exchanges share. Tensors are referred to by their index in `tensors`."""

    comm: Communicator
    topology: Topology
    options: Options
    tensors: Sequence[Tensor]
    names: Sequence[str]
    modules: Sequence[nn.Module]
    warner: Warner
    link_bytes: Callable[[str], Sequence[float]]
    """For the name of a compression, what a link would send for each tensor."""
    compression: Compression
    """Is replaced when `compression="auto"` chooses another codec."""


class Exchange(abc.ABC, Generic[Part]):
    """Every rank makes the same exchanges and calls them in the same order. All get the same average, to the last bit.

    In each step the reducer calls `load` for some buckets, then `prepare` for each of their slices. It submits
    `reduce`, and the gather phase that this returns, either together or apart.
    """

    sliced: ClassVar[bool] = True
    """Whether buckets are cut into slices, which go in the planned order. Otherwise each goes whole, once loaded."""
    cuts_buckets: ClassVar[bool] = True
    """Otherwise each bucket of a sliced exchange is one slice, so that no tensor is divided."""
    shares_buckets: ClassVar[bool] = True
    """Otherwise each tensor has a bucket to itself."""
    sent_share: ClassVar[float] = 1.0
    """How much of a slice the plan should expect it to send, compared with the exchange that takes most tensors."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def is_usable(self) -> bool:
        """Whether it may ever take a tensor in this job. If not, it hears of no step."""
        return True

    def is_exact(self, index: int) -> bool:
        """For a tensor that it has taken."""
        return True

    @abc.abstractmethod
    def select(self, remaining: Set[int]) -> Set[int]:
        """Which tensors to take, of those that no earlier exchange took. This is asked in every step."""

    def assign(self, slices: Sequence[BucketSlice]) -> None:
        """There are new buckets, and these are this exchange's slices of them."""

    def expect(self, piece: BucketSlice, channel: int) -> None:
        """The slice is sure to be reduced on that channel in this step, and its latency is worth shortening."""

    def load(self, buckets: Sequence[Bucket], tensors: Mapping[int, Tensor | None]) -> None:
        """Take in this rank's version of each member of some buckets of one type. None counts as zeros."""
        fill(buckets, tensors, 1 / self.context.comm.world_size)

    @abc.abstractmethod
    def prepare(self, piece: BucketSlice) -> Part:
        """All that `reduce` needs for one slice in this step."""

    @abc.abstractmethod
    def submit(self, collective: Collective, channel: int, name: str, after: Sequence[Work] = ()) -> Work:
        """Queue a phase, and give it a group. `channel` is the plan's choice for a sliced exchange."""

    @abc.abstractmethod
    def reduce(self, part: Part, group: Any) -> Reduced:
        """The reduce phase."""

    def prepare_both_phases(self, piece: BucketSlice) -> Collective:
        """For a slice whose norm is not wanted, and whose gather follows its reduce at once."""
        part = self.prepare(piece)
        return lambda group: self.reduce(part, group).gather(group)

    def begin_capture(self, outputs: Mapping[int, Tensor]) -> None:
        """The tensors are about to be computed, so an exchange may collect what they are computed from.

        `outputs` has the places of the averages of those whose local values nobody will read.
        """

    def end_capture(self) -> None:
        """The tensors have been loaded, or may still change."""

    def metadata(self) -> list[float]:
        """Numbers to tell the other ranks after each step, always equally many."""
        return []

    def learn(self, maxima: Sequence[float]) -> None:
        """Take in the greatest value that any rank gave for each number of `metadata`."""

    def link_bytes(self, compression: str) -> dict[int, float]:
        """For each tensor that this exchange would keep from that codec, the bytes that a link would send."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Under keys that no other exchange uses."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` is that of all exchanges, or empty if it was saved by a job of another shape."""

    def close(self) -> None:
        """Leave the model as it was."""
