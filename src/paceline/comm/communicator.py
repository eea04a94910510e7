"""One model's process groups, which are separate from those of the user's own collectives."""

import itertools
import json
import os
import timeit
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paceline import _torch
from paceline.comm import streams
from paceline.comm.channels import Channel, HostChannel
from paceline.comm.executor import PollingExecutor, SerialExecutor
from paceline.comm.groups import CollectiveGroup, Group, MessageGroup, NcclGroup
from paceline.comm.watchdog import StepWatchdog
from paceline.plan.order import LONG_ROUND_TRIP_SECONDS
from paceline.runtime import rendezvous
from paceline.runtime.collectives import keep_in_forks
from paceline.runtime.job import identify_machine
from paceline.runtime.ranks import server_count
from paceline.runtime.scheduling import schedule_gloo_as_batch

Partition = tuple[tuple[int, ...], ...]
"""The ranks of each of several groups."""

FEW_RANKS = 4
"""With more, one connection to each peer can fill a link, so channels share their connections and some threads."""

_PINGS = 5
_communicator_numbers: defaultdict[str | None, Iterator[int]] = defaultdict(itertools.count)  # by the group's name
# Those of closed communicators, by the job's default group and their name. Destroying one needs all ranks at once, but
# a model may be collected at a different time on each. So the next communicator takes them over.
_idle_nccl_groups: "weakref.WeakKeyDictionary[Any, dict[str, dict[Partition, Any]]]" = weakref.WeakKeyDictionary()


def identify_host() -> str:
    """The same for all processes that share a link."""
    # A container with its own network has its own link.
    return f"{identify_machine()} {Path('/proc/self/ns/net').readlink()}"


def has_nccl(device: torch.device, group: Any) -> bool:
    return device.type == "cuda" and "nccl" in dist.get_backend_config(group)


class Communicator:
    """The one owner of the engine's groups, job size and store. Every rank must open the same things in one order.

    Two NCCL communicators that run at once can deadlock, and so can two that ranks start in different orders. So all
    channels on NCCL share one stream, and have no thread.
    """

    def __init__(self, device: torch.device, group: Any = None) -> None:
        """`group` is the user's, and by default the whole job. Ranks are numbered as within it."""
        self.device, self.group = device, group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.everyone: Partition = (tuple(range(self.world_size)),)
        is_whole_job = group is None or self.world_size == dist.get_world_size()
        self.name = f"paceline/{next(_communicator_numbers[None if is_whole_job else group.group_name])}"
        self.servers = server_count() if is_whole_job and self.world_size > 1 else 0
        self.on_gpu = streams.cuda_for(device) is not None
        self.has_nccl = has_nccl(device, group)
        # What follows a server's answer must start from a thread.
        self.uses_nccl = self.has_nccl and not self.servers

        self._timeout = _torch.timeout_of(group, device)
        self._store = dist.PrefixStore(self.name, _torch.default_store() if is_whole_job else _torch.store_of(group))
        self._idle_nccl_groups = _idle_nccl_groups.setdefault(dist.group.WORLD, {}) if self.has_nccl else {}
        self.hosts, self.core_count, self._nccl_groups = self._meet_peers()
        # Only now have all ranks got their first weights, which would have queued ahead of a ping.
        self.has_latency = len(self.hosts) > 1 and any(self._gather_through_store("far", self._is_far()))
        self._group_numbers = itertools.count()
        self._executors: list[SerialExecutor] = []
        self._nccl_executor: SerialExecutor | None = None
        self._shared_backends: dict[object, Any] = {}
        self._gloo_with_device = _torch.gloo_backend_of(group)
        if self._gloo_with_device is None:
            rendezvous.choose_gloo_interface(self._store, self.rank, self.world_size)
        self.watchdog = StepWatchdog(self._store, self.rank, self.world_size, self._fail, on_nccl=self.has_nccl)
        self.control = self.open_host_channel("report")
        """For small messages between the hosts' CPUs."""
        if not self.on_gpu:
            schedule_gloo_as_batch()

    @property
    def has_no_link(self) -> bool:
        """Whether the exchange is only work for the cores that also train: those of one host, without GPUs."""
        return len(self.hosts) == 1 and not self.servers and not self.on_gpu

    def open_channel(self, kind: str, ranks: Sequence[int] | None = None) -> Channel:
        """For tensors on the model's device."""
        partition = self.everyone if ranks is None else (tuple(ranks),)
        if self.uses_nccl:
            return self.open_nccl_channel(kind, partition)
        return Channel(kind, self.open_executor(kind), self.open_groups(partition), self.watchdog)

    def open_light_channel(self, kind: str) -> Channel:
        """Like `open_channel`, for a few small messages a step, which must not queue behind gradients."""
        if self.on_gpu or self.world_size <= FEW_RANKS:
            return self.open_channel(kind)
        return Channel(kind, self.control.executor, self._open_message_group(self.everyone, "light"), self.watchdog)

    def open_host_channel(self, kind: str) -> HostChannel:
        # Messages are sent from Python, one for each peer, for which a GPU's host has no time to spare.
        group = (
            self._open_gloo_group(self.everyone) if self.on_gpu else self._open_message_group(self.everyone, "light")
        )
        if self.uses_nccl:
            self._executors.append(executor := PollingExecutor(kind))
            return HostChannel(kind, executor, group, self.watchdog)
        return HostChannel(kind, self._add_executor(kind, None, threaded=True), group, self.watchdog)

    def open_nccl_channel(self, kind: str, partition: Partition) -> Channel:
        self._nccl_executor = self._nccl_executor or self._add_executor(kind, self.device, threaded=False)
        return Channel(kind, self._nccl_executor, self._open_nccl_group(partition), self.watchdog)

    def open_groups(self, partition: Partition) -> Group | None:
        """For use within the tasks of one channel. Returns the group that this rank is in, if any."""
        if self.uses_nccl:
            return self._open_nccl_group(partition)
        return self._open_gloo_group(partition) if self.on_gpu else self._open_message_group(partition, "heavy")

    def open_executor(self, kind: str) -> SerialExecutor:
        """For local work that waits for the channels."""
        return self._add_executor(kind, self.device, threaded=not self.uses_nccl)

    def time_tasks(self, enabled: bool) -> None:
        """Whether NCCL's tasks from now on are timed. Those of other channels always are."""
        if self._nccl_executor is not None:
            self._nccl_executor.times_tasks = enabled

    def close(self) -> None:
        self.watchdog.close()
        for executor in self._executors:
            executor.close()
        if self._nccl_groups:
            self._idle_nccl_groups[self.name], self._nccl_groups = self._nccl_groups, {}

    def _meet_peers(self) -> tuple[Partition, int, dict[Partition, Any]]:
        """Each host's ranks in order, how many cores this host's may use, and NCCL groups that are idle everywhere."""
        own_host, hosts = identify_host(), defaultdict(list)
        peers = self._gather_through_store("peer", [own_host, [*os.sched_getaffinity(0)], [*self._idle_nccl_groups]])
        for rank, (host, *_) in enumerate(peers):
            hosts[host].append(rank)
        cores = {core for host, allowed, _ in peers if host == own_host for core in allowed}
        idle = set.intersection(*(set(names) for *_, names in peers))
        return tuple(map(tuple, hosts.values())), len(cores), self._idle_nccl_groups.pop(min(idle)) if idle else {}

    def _is_far(self) -> bool:
        """Whether a round trip to the store's host is long."""
        pings = (timeit.timeit(partial(self._store.check, ["peer/0"]), number=1) for _ in range(_PINGS))
        return all(seconds > LONG_ROUND_TRIP_SECONDS for seconds in pings)

    def _gather_through_store(self, key: str, own: object) -> list[Any]:
        self._store.set(f"{key}/{self.rank}", json.dumps(own))
        return list(map(json.loads, self._store.multi_get([f"{key}/{rank}" for rank in range(self.world_size)])))

    def _add_executor(self, kind: str, device: torch.device | None, *, threaded: bool) -> SerialExecutor:
        self._executors.append(SerialExecutor(kind, device, threaded=threaded, number=len(self._executors)))
        return self._executors[-1]

    def _own_part(self, partition: Partition) -> tuple[int, ...] | None:
        return next((ranks for ranks in partition if self.rank in ranks), None)

    def _open_nccl_group(self, partition: Partition) -> NcclGroup | None:
        """Each takes hundreds of MB of the GPU, so there is one for each set of ranks."""
        if partition not in self._nccl_groups:
            groups = {ranks: dist.new_group(list(ranks), backend="nccl", timeout=self._timeout) for ranks in partition}
            self._nccl_groups[partition] = groups.get(self._own_part(partition) or ())
        group = self._nccl_groups[partition]
        return None if group is None else NcclGroup(_torch.backend_of(group, self.device))

    def _open_gloo_group(self, partition: Partition) -> CollectiveGroup | None:
        number, ranks = next(self._group_numbers), self._own_part(partition)
        return None if ranks is None else CollectiveGroup(self._connect_gloo(number, ranks, threads=1))

    def _open_message_group(self, partition: Partition, traffic: str) -> MessageGroup | None:
        number, ranks = next(self._group_numbers), self._own_part(partition)
        if ranks is None:
            return None
        # TCP shrinks an idle connection's window, and needs several round trips to grow it again.
        key = number if len(ranks) <= FEW_RANKS and not self.has_latency else (ranks, traffic)
        if key not in self._shared_backends:
            self._shared_backends[key] = self._connect_gloo(number, ranks, threads=0)
        return MessageGroup(self._shared_backends[key], number)

    def _connect_gloo(self, number: int, ranks: Sequence[int], *, threads: int) -> Any:
        """All share one Gloo device, since each device is a thread that wakes a hundred times a second."""
        store = dist.PrefixStore(f"group{number}/{ranks[0]}", self._store)
        like = self._gloo_with_device
        options = self._timeout if like is None else _torch.gloo_options_sharing_device(like, self._timeout, threads)
        backend = keep_in_forks(dist.ProcessGroupGloo(store, ranks.index(self.rank), len(ranks), options))
        self._gloo_with_device = like or backend
        return backend

    def _fail(self, error: BaseException) -> None:
        for executor in self._executors:
            executor.fail(error)
