"""The agents of all hosts: connecting to them, calling them all at once, and preparing their hosts."""

import asyncio
import hashlib
import math
import random
import resource
import secrets
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from paceline.launch.channel import ConnectionDropped, HostError
from paceline.launch.connection import AgentConnection, error_with_status
from paceline.launch.hosts import Host
from paceline.launch.packages import environment_spec
from paceline.launch.spec import HostSetup, forwarded_variables
from paceline.launch.sync import Sync, copy_files
from paceline.launch.transport import Transport
from paceline.text import format_list

Item = TypeVar("Item")
Result = TypeVar("Result")

START_SECONDS = 25.0
SLOW_START_SECONDS = 600.0
"""A scheduler may check a node before its first command, and a container may start from a cold disk."""

# By default sshd drops some logins once ten are in progress, and a jump host carries those of all hosts.
_RETRIES_AT_ONCE = 8
_RETRY_DELAYS_SECONDS = [0.25, 0.5, 1, 2, 2, 4, 4, 4, 4]


class Outages(NamedTuple):
    """How a job's agents wait out a silence."""

    seconds: float
    token: str
    """Names the agents' sockets, alike after a restart."""

    @classmethod
    def new(cls, seconds: float) -> "Outages":
        return cls(seconds, secrets.token_hex(16))

    def socket_name(self, host: Host) -> str:
        return f"paceline-{hashlib.sha256(f'{self.token} {host}'.encode()).hexdigest()[:32]}"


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
        cls,
        transport: Transport,
        setup: HostSetup,
        hosts: Iterable[Host],
        start_seconds: Mapping[Host, float] | None = None,
    ) -> AsyncIterator["AgentGroup"]:
        """When the block exits, for any reason, every agent has ended or is unreachable.

        `start_seconds` gives some hosts another time to answer than `setup` does.
        """
        _allow_many_open_files()
        group = cls(transport, setup)
        try:
            group.agents = list((await group._try_each(hosts, partial(group._open, start_seconds or {}))).values())
            yield group
        finally:
            await group.close()

    async def close(self) -> None:
        await self.keep_only([])

    async def outlast_outages(self, outages: Outages) -> None:
        await self.each(lambda agent: agent.outlast_outages(outages.seconds, outages.socket_name(agent.host)))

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

    async def _open(self, start_seconds: Mapping[Host, float], host: Host) -> AgentConnection:
        seconds = start_seconds.get(host, self._start_seconds)
        agent = await self._retry_if_dropped(partial(AgentConnection.open, self.transport, host, seconds))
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
