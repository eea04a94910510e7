"""Telling the user of hosts that are silent, and whether the launcher's own machine is the likelier cause."""

import asyncio
import socket
import time
from collections.abc import Callable, Collection
from typing import Protocol

from paceline.errors import PacelineError
from paceline.launch.agent import protocol
from paceline.launch.hosts import Host
from paceline.runtime import interfaces
from paceline.text import format_list

WARNING_SECONDS = 10.0


class WatchedAgent(Protocol):
    host: Host

    @property
    def silent_seconds(self) -> float: ...


def silent_hosts(agents: Collection[WatchedAgent]) -> list[Host]:
    return [agent.host for agent in agents if agent.silent_seconds > protocol.QUIET_SECONDS]


def lost_hosts_error(agents: Collection[WatchedAgent]) -> PacelineError:
    """For a job that cannot go on while these hosts are silent."""
    silent = silent_hosts(agents)
    if _is_launcher_cut_off(agents):
        return PacelineError(
            f"{_launcher()} lost contact with {format_list(silent)}, all at once. Check its network or VPN, and then "
            "their switch. Workers that still reach each other save before they leave."
        )
    seconds = min(agent.silent_seconds for agent in agents if agent.host in silent)
    what, whose = ("this host", "its") if len(silent) == 1 else ("these hosts", "their")
    fix = f"Check {whose} power and {whose} network cable."
    return PacelineError(f"{format_list(silent)}: lost {what} (silent for {seconds:.0f} s). {fix}")


async def report_outages(
    get_agents: Callable[[], Collection[WatchedAgent]], limit_seconds: float, notify: Callable[[str], None]
) -> None:
    """Until cancelled, name the hosts that fall silent, and those that answer again."""
    silent_since: dict[Host, float] = {}
    while True:
        await asyncio.sleep(0.25)
        agents, now = get_agents(), time.monotonic()
        silent = silent_hosts(agents)
        if back := [agent.host for agent in agents if agent.host in silent_since and agent.host not in silent]:
            seconds = now - min([silent_since.pop(host) for host in back])
            notify(f"in contact with {format_list(back)} again after {seconds:.0f} s")
        new = {a.host: now - a.silent_seconds for a in agents if a.host in silent and a.host not in silent_since}
        if new and now - min(new.values()) > WARNING_SECONDS:
            silent_since |= new
            notify(f"warning: {_describe_silence(agents, list(new))} Waiting up to {limit_seconds:g} s.")


def _describe_silence(agents: Collection[WatchedAgent], hosts: list[Host]) -> str:
    if _is_launcher_cut_off(agents):
        return f"{_launcher()} has lost contact with {format_list(hosts)}. Check its network or VPN."
    cause = f" The cause may also be the network of {_launcher().rstrip(',')}." if len(agents) == 1 else ""
    return f"{format_list(hosts)} {'has' if len(hosts) == 1 else 'have'} been silent for {WARNING_SECONDS:g} s.{cause}"


def _is_launcher_cut_off(agents: Collection[WatchedAgent]) -> bool:
    """Whether several hosts are silent, and no other answers but the launcher's own."""
    silent, own_names = silent_hosts(agents), _own_names()
    return len(silent) > 1 and all(agent.host in silent or agent.host.name.lower() in own_names for agent in agents)


def _own_names() -> set[str]:
    name = socket.gethostname().lower()
    return {"localhost", name, name.partition(".")[0], *interfaces.addresses().values()}


def _launcher() -> str:
    return f"{socket.gethostname()}, where the launcher runs,"
