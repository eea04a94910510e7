"""Which hosts a job runs on after its first start: leaving out those that are lost, and taking them back."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from paceline.errors import InputError, PacelineError
from paceline.launch.addresses import find_unreachable
from paceline.launch.agent_group import AgentGroup, Outages
from paceline.launch.connection import AgentConnection
from paceline.launch.hosts import Host, Hostfile, Placement, place_again
from paceline.launch.spec import JobSpec
from paceline.launch.transport import Transport
from paceline.text import format_count, format_list

_DOUBTFUL_SECONDS = 4.0  # A restart waits no longer for a host that the job was doing without.
_PAUSE_SECONDS = 2.0

Inventory = dict[str, str]
"""The versions of a host's software, and which of the command's files it has."""


class MayRestart(Exception):
    """Carries a failure that a restart might get past."""

    def __init__(self, error: PacelineError) -> None:
        self.error = error


class HostPool:
    def __init__(
        self, transport: Transport, spec: JobSpec, hostfile: Hostfile, first: Placement, reread: Callable[[], Hostfile]
    ) -> None:
        self.placement = first
        """That of the latest start."""
        self._transport, self._spec, self._first = transport, spec, first
        self._hostfile, self._reread = hostfile, reread
        self._outages = Outages.new(spec.outage_seconds)
        self._answering = set(first.hosts)
        self._inventories: dict[Host, Inventory] = {}
        self._said: set[str] = set()
        self._probing = asyncio.Lock()  # A witness stops all of its listeners at once.

    @asynccontextmanager
    async def connect_first(self) -> AsyncIterator[AgentGroup]:
        async with self._connect(self._first.hosts) as group:
            yield group

    @asynccontextmanager
    async def connect_again(self, notify: Callable[[str], None]) -> AsyncIterator[AgentGroup]:
        """Place the job on the hosts that work, waiting up to the outage timeout for enough of them."""
        spec = self._spec
        deadline = asyncio.get_running_loop().time() + spec.outage_seconds
        while True:
            self._follow_hostfile(notify)
            doubtful = dict.fromkeys(set(self._hostfile.hosts) - self._answering, _DOUBTFUL_SECONDS)
            async with self._connect(self._hostfile.hosts, doubtful) as group:
                witnesses = [agent for agent in group.agents if agent.host in self._answering]
                unusable = await self._prepare(group, witnesses[:1], notify)
                for host, why in unusable.items():
                    notify(f"leaving out {host}: {why}")
                usable = self._answering = set(self._hostfile.hosts) - set(unusable)
                if (placement := self._place(usable)).worker_count >= spec.min_workers:
                    await group.keep_only(placement.hosts)
                    self.placement, self._answering = placement, set(placement.hosts)
                    self._said.clear()
                    yield group
                    return
                await group.keep_only(list(usable))
                await self._await_enough(group, list(unusable), deadline, notify)

    async def await_missing_hosts(self, running: AgentGroup, notify: Callable[[str], None]) -> list[Host]:
        """Return hosts that would give the job more of what it began with. If it lacks nothing, never return."""

        def size(placement: Placement) -> tuple[int, int]:
            return placement.worker_count, len(placement.server_hosts)

        if size(self.placement) >= size(self._first) or self._spec.min_workers == self._spec.workers:
            await asyncio.Event().wait()
        return await self._await_hosts(running, lambda new: size(new) > size(self.placement), notify)

    async def take_inventory(self, group: AgentGroup) -> None:
        """Note what the hosts have, so that one that joins later can be compared with them."""

        async def take(agent: AgentConnection) -> None:
            versions, words = await agent.call("versions"), self._spec.words
            sizes = await agent.call("file_sizes", paths=words)
            software = {name: f"{name} {versions[name]}" for name in ("paceline", "torch") if name in versions}
            files = {f"file {word}": word for word, size in zip(words, sizes, strict=True) if size is not None}
            self._inventories[agent.host] = software | files

        await group.each(take)

    async def _await_enough(
        self, present: AgentGroup, missing: list[Host], deadline: float, notify: Callable[[str], None]
    ) -> None:
        spec, hosts = self._spec, [agent.host for agent in present.agents]
        room = f"the remaining hosts have room for {format_count(self._place(hosts).worker_count, 'worker')}"
        notify(f"waiting up to {spec.outage_seconds:g} s for {format_list(missing)}, since {room}")
        try:
            async with asyncio.timeout_at(deadline):
                await self._await_hosts(present, lambda found: found.worker_count >= spec.min_workers, notify)
        except TimeoutError:
            fix = "Repair the lost hosts or lower it, and resume the run."
            error = PacelineError(f"cannot restart: {room}, and --min-workers is {spec.min_workers}. {fix}")
            raise MayRestart(error) from None

    async def _await_hosts(
        self, connected: AgentGroup, is_enough: Callable[[Placement], bool], notify: Callable[[str], None]
    ) -> list[Host]:
        """Return the other hosts that are ready, once they are enough."""
        present, witnesses = [agent.host for agent in connected.agents], connected.agents[:1]
        ready: list[Host] = []
        tries: dict[Host, asyncio.Task[None]] = {}

        async def try_host(host: Host) -> None:
            async with self._connect([host]) as group:
                has_answered = bool(group.agents)
                why = (await self._prepare(group, witnesses, lambda _: None)).get(host)
            if not why:
                ready.append(host)
                return
            if has_answered:
                self._say_once(f"warning: {host} answers, but cannot join the job: {why}", notify)
            await asyncio.sleep(_PAUSE_SECONDS * (5 if has_answered else 1))

        try:
            while not (ready and is_enough(self._place({*present, *ready}))):
                self._follow_hostfile(notify)
                for host in set(self._hostfile.hosts) - {*present, *ready}:
                    if host not in tries or tries[host].done():
                        with suppress(KeyError, PacelineError):  # The running job must not suffer from a failed copy.
                            tries[host].result()
                        tries[host] = asyncio.create_task(try_host(host))
                await asyncio.sleep(_PAUSE_SECONDS / 4)
        finally:
            for task in tries.values():
                task.cancel()
            await asyncio.gather(*tries.values(), return_exceptions=True)
        self._answering.update(ready)
        return ready

    @asynccontextmanager
    async def _connect(
        self, hosts: list[Host], start_seconds: dict[Host, float] | None = None
    ) -> AsyncIterator[AgentGroup]:
        async with AgentGroup.connect(self._transport, self._spec.setup, hosts, start_seconds) as group:
            await group.outlast_outages(self._outages)
            agents = list(group.agents)
            try:
                yield group
            finally:
                self._answering -= {agent.host for agent in agents if agent.was_lost}

    async def _prepare(
        self, group: AgentGroup, witnesses: Sequence[AgentConnection], notify: Callable[[str], None]
    ) -> dict[Host, str]:
        """Set up the group's hosts, and return why some of them cannot be used.

        A host that the job has done without must be able to exchange connections with the `witnesses`.
        """
        for_servers = {*self._first.server_hosts, *(set(self._hostfile.hosts) - set(self._hostfile.slots))}
        await group.prepare_hosts(notify, for_servers, again=True)
        unusable = {host: f"cannot enter the working folder {why}" for host, why in group.without_folder.items()}
        newcomers = group.subset([agent for agent in group.agents if agent.host not in self._first.hosts])
        await self.take_inventory(newcomers)
        for agent in newcomers.agents:
            if lacking := self._lacking(agent.host, has_workers=agent.host not in for_servers):
                unusable.setdefault(agent.host, f"unlike the job's first hosts, it lacks {format_list(lacking)}")
        returning = group.subset([agent for agent in group.agents if agent.host not in self._answering])
        async with self._probing:
            unusable = await find_unreachable(returning, witnesses) | unusable
        return unusable | {error.host: error.what for error in [*group.errors, *newcomers.errors, *returning.errors]}

    def _lacking(self, host: Host, has_workers: bool) -> list[str]:
        first, *others = (self._inventories.get(host, {}) for host in self._first.workers)
        return [
            item
            for name, item in first.items()
            if (has_workers or name == "paceline") and all(other.get(name) == item for other in others)
            if self._inventories[host].get(name) != item
        ]

    def _place(self, usable: Collection[Host]) -> Placement:
        return place_again(self._hostfile, self._first, self.placement, usable)

    def _follow_hostfile(self, notify: Callable[[str], None]) -> None:
        """Take in the lines that the user has added. A host stays known when its line is removed."""
        try:
            now, known = self._reread(), self._hostfile
        except InputError as error:
            self._say_once(f"warning: keeping the hosts that are known, since {error}", notify)
        else:
            self._hostfile = replace(
                known, slots=known.slots | now.slots, server_slots=known.server_slots | now.server_slots
            )

    def _say_once(self, text: str, notify: Callable[[str], None]) -> None:
        if text not in self._said:
            self._said.add(text)
            notify(text)
