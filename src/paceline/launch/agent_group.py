"""The agents of all hosts: connecting to them, preparing their hosts, choosing addresses, and starting the workers."""

import asyncio
import math
import os
import random
import resource
import secrets
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from paceline.errors import PacelineError
from paceline.launch.agent.network import Endpoint
from paceline.launch.connection import AgentConnection, ConnectionDropped, HostError, error_with_status
from paceline.launch.hosts import MAX_HOSTS, Host, Placement
from paceline.launch.jobs import JobFolder
from paceline.launch.spec import SERVER_COMMAND, HostSetup, JobSpec, forwarded_variables
from paceline.launch.supervisor import Supervisor
from paceline.launch.sync import Sync, copy_files, environment_spec
from paceline.launch.transport import Transport
from paceline.runtime.ranks import RankInfo, torchrun_variables
from paceline.runtime.sitehook import STALL_VARIABLE
from paceline.text import format_list

Item = TypeVar("Item")
Result = TypeVar("Result")

START_SECONDS = 25.0
SLOW_START_SECONDS = 600.0
"""A scheduler may check a node before its first command, and a container may start from a cold disk."""

# By default sshd drops some logins once ten are in progress, and a jump host carries those of all hosts.
_RETRIES_AT_ONCE = 8
_RETRY_DELAYS_SECONDS = [0.25, 0.5, 1, 2, 2, 4, 4, 4, 4]

_QUICK_CHECK_PAIRS = 128  # Every pair of up to 11 hosts. The doctor tries every pair of any number.


class AgentGroup:
    """`agents` are those for which every call has succeeded so far, and `errors` say what happened to the others."""

    def __init__(self, transport: Transport, setup: HostSetup) -> None:
        self.transport, self.setup = transport, setup
        self.agents: list[AgentConnection] = []
        self.errors: list[HostError] = []
        self.without_folder: dict[Host, str] = {}
        self.without_environment: list[Host] = []
        self._opened: list[AgentConnection] = []
        self._retrying = asyncio.Semaphore(_RETRIES_AT_ONCE)

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, transport: Transport, setup: HostSetup, hosts: Iterable[Host]
    ) -> AsyncIterator["AgentGroup"]:
        """When the block exits, for any reason, every agent has ended or is unreachable."""
        _allow_many_open_files()
        group = cls(transport, setup)
        try:
            group.agents = list((await group._try_each(hosts, group._open)).values())
            yield group
        finally:
            await group.close()

    async def close(self) -> None:
        await self.keep_only([])

    async def keep_only(self, hosts: list[Host]) -> None:
        """End the other hosts' agents and forget their errors. `agents` takes the order of `hosts`."""
        agents = {agent.host: agent for agent in self.agents}
        self.agents, self.errors = [agents[host] for host in hosts], []
        await asyncio.gather(*(agent.close() for agent in self._opened if agent not in self.agents))
        self._opened = list(self.agents)

    async def each(self, action: Callable[[AgentConnection], Awaitable[Result]]) -> dict[AgentConnection, Result]:
        """Run `action` on all hosts at once.

        A host on which it fails is removed from `agents` and added to `errors`.
        """
        results = await self._try_each(self.agents, action)
        self.agents = list(results)
        return results

    async def all(self, action: Callable[[AgentConnection], Awaitable[Result]]) -> dict[AgentConnection, Result]:
        """Run `action` on all hosts at once, and raise if it fails on any."""
        results = await self.each(action)
        self.raise_errors()
        return results

    def subset(self, agents: list[AgentConnection]) -> "AgentGroup":
        """A view of some of the hosts, with errors of its own."""
        group = AgentGroup(self.transport, self.setup)
        group.agents = agents
        return group

    def raise_errors(self) -> None:
        hosts_by_problem = defaultdict(list)
        for error in self.errors:
            hosts_by_problem[f"{error.what}. {error.fix}"].append(error.host)
        if lines := [f"{format_list(hosts)}: {problem}" for problem, hosts in hosts_by_problem.items()]:
            raise error_with_status("\n".join(lines), self.errors[0].status)

    async def prepare_hosts(
        self, notify: Callable[[str], None], server_hosts: Collection[Host], again: bool = False
    ) -> None:
        """Put every agent in the job's folder and environment, copying and building them if asked to.

        A host that has only servers does not need the folder. `again` keeps the code that the job started with.
        """
        setup = self.setup
        variables = {**({} if self.transport.is_local else forwarded_variables()), **setup.variables}
        folders = dict.fromkeys(self.agents, str(Path.cwd()))
        if setup.sync_folder is not None:
            folders = await self._sync(setup.sync_folder, notify, again)
        refusals = await self.each(lambda agent: agent.call("enter", folder=folders[agent], variables=variables))
        self.without_folder = {
            agent.host: f"{folders[agent]} ({why})"
            for agent, why in refusals.items()
            if why and agent.host not in server_hosts
        }
        if setup.own_python and setup.requirements is None:
            return
        prefixes = dict.fromkeys(self.agents, sys.prefix)
        if setup.requirements is not None and (again or not self.without_folder):
            notify("preparing a virtual environment on each host, which takes minutes the first time")
            arguments = environment_spec(setup.requirements)
            prefixes = await self.each(lambda agent: agent.call("prepare", math.inf, **arguments))
        found = await self.each(lambda agent: agent.call("activate", prefix=prefixes[agent]))
        self.without_environment = [agent.host for agent, exists in found.items() if not exists]

    @property
    def _start_seconds(self) -> float:
        is_slow = self.transport.is_scheduled or self.setup.own_python
        return self.setup.start_seconds or (SLOW_START_SECONDS if is_slow else START_SECONDS)

    async def _open(self, host: Host) -> AgentConnection:
        agent = await self._retry_if_dropped(partial(AgentConnection.open, self.transport, host, self._start_seconds))
        self._opened.append(agent)
        return agent

    async def _sync(self, folder: str, notify: Callable[[str], None], again: bool) -> dict[AgentConnection, str]:
        """Copy the working folder to `folder`, and return its absolute path on each host."""
        # This runs in a thread, because agents exit if the launcher's heartbeats stop.
        sync = await asyncio.to_thread(Sync, folder, self.setup.sync_overwrites, again, notify)

        async def copy(agent: AgentConnection) -> None:
            if files := sync.files_for(agent):
                arguments = files, self.transport, agent.host, folders[agent], self._start_seconds
                await self._retry_if_dropped(partial(copy_files, *arguments))

        # Hosts may share the folder, so all of them finish each stage before any begins the next.
        folders = await self.each(sync.survey)
        await self.each(sync.back_up)
        sync.conclude(self.agents)
        await self.each(copy)
        return folders

    async def _retry_if_dropped(self, connect: Callable[[], Awaitable[Result]]) -> Result:
        """Only retries are limited in number at a time, so hosts that are reached directly all start at once."""
        turn: AbstractAsyncContextManager[None] = nullcontext()
        for seconds in _RETRY_DELAYS_SECONDS:
            with suppress(ConnectionDropped):
                async with turn:
                    return await connect()
            await asyncio.sleep(random.uniform(seconds / 2, seconds))
            turn = self._retrying
        async with turn:
            return await connect()

    async def _try_each(self, items: Iterable[Item], action: Callable[[Item], Awaitable[Result]]) -> dict[Item, Result]:
        items = list(items)
        outcomes = await asyncio.gather(*map(action, items), return_exceptions=True)
        results = {}
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, HostError):
                self.errors.append(outcome)
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                results[items[index]] = outcome
        return results


def _allow_many_open_files() -> None:
    # Each host takes three pipes, and the usual limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))


async def start_workers(group: AgentGroup, spec: JobSpec, placement: Placement, job: JobFolder) -> Supervisor:
    """Start the workers and the servers. The group's first agent must be on rank 0's host."""
    secret = secrets.token_hex(32)
    shared = {STALL_VARIABLE: str(spec.stall_seconds)}
    if spec.joins_outer_job:
        rendezvous, secret = {}, os.environ.get("PACELINE_SECRET") or secret
    else:
        shared |= {"PACELINE_SECRET": secret, "PACELINE_SERVERS": str(placement.server_count)}
        rendezvous = await _arrange_rendezvous(group)
    threads = await _thread_counts(group, placement.workers)
    supervisor = Supervisor(job, group.agents, placement, secret, spec)

    async def start(agent: AgentConnection) -> None:
        await agent.call("set_stop_timeouts", stop_seconds=spec.stop_seconds, saving_seconds=spec.stall_seconds)
        if group.transport.is_scheduled:
            await agent.call("survive_preemption")
        common = rendezvous.get(agent, {}) | spec.setup.variables | shared
        if servers := placement.servers.get(agent.host):
            variables = {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(placement.worker_count)} | common
            await agent.call(
                "start", command=SERVER_COMMAND, places=servers, variables=variables | spec.server_variables
            )
        if workers := placement.workers.get(agent.host):
            variables = threads[agent] | _torchrun_variables(spec, placement, agent.host, job) | common
            await agent.call("start", command=spec.command, places=workers, variables=variables | spec.worker_variables)

    supervisor.announce(placement)
    await group.all(start)
    job.record("started")
    return supervisor


def _torchrun_variables(spec: JobSpec, placement: Placement, host: Host, job: JobFolder) -> dict[str, str]:
    if spec.joins_outer_job:
        return {}
    hosts = list(placement.workers)
    restart = int(spec.worker_variables.get("PACELINE_RESTART", "0"))
    # The id stays the same across restarts, and differs from that of a job with this number on another machine.
    run_id = f"paceline-{socket.gethostname()}-{job.name}"
    return torchrun_variables(hosts.index(host), len(hosts), restart, spec.max_restarts, run_id)


async def _thread_counts(
    group: AgentGroup, places: dict[Host, list[RankInfo]]
) -> dict[AgentConnection, dict[str, str]]:
    """Divide each host's cores among its workers. Otherwise torch would use all of them in every worker."""
    capacities = await group.all(lambda agent: agent.call("capacity"))
    sharers: Counter[str] = Counter()
    for agent, capacity in capacities.items():
        sharers[capacity["pool"]] += len(places.get(agent.host, ()))
    return {
        agent: {"OMP_NUM_THREADS": capacity["threads"] or str(max(1, capacity["cores"] // sharers[capacity["pool"]]))}
        for agent, capacity in capacities.items()
        if agent.host in places
    }


async def _arrange_rendezvous(group: AgentGroup) -> dict[AgentConnection, dict[str, str]]:
    """For each host, the variables that tell torch where rank 0 is and which interface to use."""
    first = group.agents[0]
    if len(group.agents) == 1 and group.setup.interface is None:
        endpoints = {first: Endpoint(await first.call("loopback"), "127.0.0.1", 0, "")}
    else:
        endpoints = await choose_endpoints(group)
        group.raise_errors()
        blocked = await find_blocked_pairs(group, endpoints, most_peers=max(2, _QUICK_CHECK_PAIRS // len(group.agents)))
        await group.all(lambda agent: agent.call("stop_listening"))
        if blocked:
            raise PacelineError(". ".join(describe_blocked_pairs(blocked)))
    port = await first.call("claim_port", address=endpoints[first].address)
    return {
        agent: {
            "MASTER_ADDR": endpoints[first].address,
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": endpoint.interface,
            "NCCL_SOCKET_IFNAME": f"={endpoint.interface}",  # Without "=", NCCL treats the name as a prefix.
        }
        for agent, endpoint in endpoints.items()
    }


class BlockedPair(NamedTuple):
    """One host cannot connect to another."""

    source: Host
    target: Host
    address: str
    reason: str


async def choose_endpoints(group: AgentGroup) -> dict[AgentConnection, Endpoint]:
    """Have every host listen, and choose the first host's best address that most others reach.

    Each of those then uses the address from which it got there. The hosts go on listening until told to stop.
    """
    offers = await group.each(lambda agent: agent.call("listen", interface=group.setup.interface))
    endpoints = {agent: [Endpoint(*endpoint) for endpoint in offer] for agent, offer in offers.items()}
    if not endpoints:
        return {}
    first = group.agents[0]
    best, best_sources = endpoints[first][0], dict[AgentConnection, str]()
    for candidate in endpoints[first]:
        sources = await _sources(group, candidate)
        if len(sources) > len(best_sources):
            best, best_sources = candidate, sources
        if len(sources) == len(group.agents):
            break
    best_sources[first] = best.address
    return {agent: _matching(endpoints[agent], best_sources.get(agent), best) for agent in group.agents}


async def find_blocked_pairs(
    group: AgentGroup, endpoints: dict[AgentConnection, Endpoint], most_peers: int = MAX_HOSTS
) -> list[BlockedPair]:
    """Have each host connect to the first and to those that follow it in the ring: by default, to all."""
    ring = list(endpoints)
    targets = {
        agent: list(dict.fromkeys([ring[0], *(ring[index:] + ring[:index])[: most_peers + 1]]))
        for index, agent in enumerate(ring)
    }
    attempts = await group.each(
        lambda agent: agent.call("reach", endpoints=[endpoints[peer] for peer in targets[agent]])
    )
    return [
        BlockedPair(source.host, target.host, endpoints[target].address, result["error"])
        for source, results in attempts.items()
        for target, result in zip(targets[source], results, strict=True)
        if "error" in result and target in attempts
    ]


def describe_blocked_pairs(blocked: list[BlockedPair]) -> tuple[str, str]:
    """The problem and its fix."""
    pairs = [f"{pair.source} cannot connect to {pair.target} at {pair.address} ({pair.reason})" for pair in blocked]
    return (
        format_list(pairs, most=3),
        "Allow TCP on every port between the hosts, or name a network that they share with --interface.",
    )


async def _sources(group: AgentGroup, endpoint: Endpoint) -> dict[AgentConnection, str]:
    attempts = await group.each(lambda agent: agent.call("reach", endpoints=[endpoint]))
    return {agent: result["source"] for agent, (result,) in attempts.items() if "source" in result}


def _matching(offered: list[Endpoint], source: str | None, first_hosts: Endpoint) -> Endpoint:
    return max(offered, key=lambda ours: (ours.address == source, ours.interface == first_hosts.interface))
