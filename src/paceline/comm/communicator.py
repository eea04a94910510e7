"""One model's process groups, which are separate from those of the user's own collectives."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paceline import _torch
from paceline.comm.executor import SerialExecutor, Work
from paceline.comm.watchdog import StepWatchdog
from paceline.errors import PacelineError
from paceline.runtime.job import identify_machine
from paceline.server import server_count

Collective = Callable[[Any], object]
"""Is given a process group, and waits for the operations that it starts."""
Partition = Sequence[Sequence[int]]
"""The ranks of each of several groups."""

_CPU = torch.device("cpu")
_communicator_numbers: defaultdict[str | None, Iterator[int]] = defaultdict(itertools.count)  # by the group's name
# Gloo raises plain RuntimeErrors, and NCCL one class for everything, running out of memory included.
_CONNECTION_ERROR = re.compile(r"gloo/transport|ncclRemoteError|ncclSystemError|remote process exited")


def is_connection_error(error: RuntimeError) -> bool:
    """Any other failure is this rank's own, and must keep its class and message."""
    if isinstance(error, PacelineError):
        return False
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or bool(_CONNECTION_ERROR.search(str(error)))


def identify_host() -> str:
    """The same for all processes that share a link."""
    # A container with its own network has its own link.
    return f"{identify_machine()} {Path('/proc/self/ns/net').readlink()}"


def gather_small(group: Any, own: torch.Tensor) -> torch.Tensor:
    """Every rank's tensor, stacked. Each goes straight to each peer, since a ring would queue at every busy link."""
    copies = own.expand(group.size(), *own.shape).contiguous()
    everyone = torch.empty_like(copies)
    group.alltoall_base(everyone, copies, [], []).wait()
    return everyone


class Channel:
    """An executor with a process group of its own. Every rank must submit the same collectives in the same order."""

    def __init__(self, executor: SerialExecutor, group: Any, watchdog: StepWatchdog) -> None:
        self._executor, self._group, self._watchdog = executor, group, watchdog

    def submit(self, collective: Collective, name: str = "", after: Sequence[Work] = ()) -> Work:
        def run() -> None:
            try:
                collective(self._group)
            except RuntimeError as error:
                if not is_connection_error(error):
                    raise
                raise self._watchdog.explain(error) from error

        return self._executor.submit(run, name, after)

    def maximise(self, values: torch.Tensor) -> Work:
        """Replace each of a few values by the greatest that any rank has."""
        return self.submit(lambda group: values.copy_(gather_small(group, values).amax(0)))


class Communicator:
    """The one owner of the engine's groups, job size and store. Every rank must open the same things in one order."""

    def __init__(self, device: torch.device, group: Any = None) -> None:
        """`group` is the user's, and by default the whole job. Ranks are numbered as within it."""
        self.device, self.group = device, group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        is_whole_job = group is None or self.world_size == dist.get_world_size()
        self.name = f"paceline/{next(_communicator_numbers[None if is_whole_job else group.group_name])}"
        self._timeout = _torch.default_store().timeout
        self._store = dist.PrefixStore(self.name, _torch.default_store() if is_whole_job else _torch.store_of(group))
        self.hosts = self._find_hosts()
        self.servers = server_count() if is_whole_job and self.world_size > 1 else 0
        self._group_numbers = itertools.count()
        self._executors: list[SerialExecutor] = []
        self._gloo_options: Any = None
        self.watchdog = StepWatchdog(self._store, self.rank, self.world_size, self._fail)

    @cached_property
    def uses_nccl(self) -> bool:
        # What follows a server's answer must start from a thread, which NCCL does not allow.
        return self.device.type == "cuda" and "nccl" in dist.get_backend_config(self.group) and not self.servers

    def open_channel(
        self, kind: str, *, ranks: Sequence[int] | None = None, on_cpu: bool = False, on_gloo: bool = False
    ) -> Channel:
        """`kind` labels its tasks in a recording. On ranks outside `ranks`, its collectives get None for a group."""
        on_gloo = on_gloo or on_cpu or not self.uses_nccl
        # Two NCCL communicators deadlock unless all ranks start them in one order, which no free thread would keep.
        executor = SerialExecutor(kind, _CPU if on_cpu else self.device, threaded=on_gloo, number=len(self._executors))
        self._executors.append(executor)
        return Channel(executor, self.open_groups([ranks or range(self.world_size)], on_gloo=on_gloo), self.watchdog)

    def open_groups(self, partition: Partition, *, on_gloo: bool = False) -> Any:
        """Returns the group that this rank is in, or None."""
        number, own = next(self._group_numbers), None
        for ranks in partition:
            if self.uses_nccl and not on_gloo:
                group = dist.new_group(list(ranks), backend="nccl", timeout=self._timeout)
                own = group if self.rank in ranks else own
            elif self.rank in ranks:
                store = dist.PrefixStore(f"group{number}/{ranks[0]}", self._store)
                own = self._open_gloo_group(store, ranks.index(self.rank), len(ranks))
        return own

    def open_executor(self, kind: str) -> SerialExecutor:
        """For local work that waits for the channels."""
        self._executors.append(SerialExecutor(kind, self.device, threaded=not self.uses_nccl))
        return self._executors[-1]

    def close(self) -> None:
        self.watchdog.close()
        for executor in self._executors:
            executor.close()

    def _find_hosts(self) -> list[list[int]]:
        """The ranks of each host, in order."""
        self._store.set(f"host/{self.rank}", identify_host())
        hosts = defaultdict(list)
        for rank, identity in enumerate(self._store.multi_get([f"host/{rank}" for rank in range(self.world_size)])):
            hosts[identity].append(rank)
        return list(hosts.values())

    def _open_gloo_group(self, store: dist.Store, rank: int, size: int) -> Any:
        group = dist.ProcessGroupGloo(store, rank, size, self._gloo_options or self._timeout)
        # Later groups share the first one's device, since each device is a thread that wakes a hundred times a second.
        self._gloo_options = self._gloo_options or _torch.gloo_options_sharing_device(group, self._timeout)
        return group

    def _fail(self, error: BaseException) -> None:
        for executor in self._executors:
            executor.fail(error)
