"""Choosing the address at which the other hosts reach each one, and explaining why some cannot."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paceline.launch.agent.network import Endpoint, PortRange, is_private
from paceline.launch.agent_group import AgentGroup
from paceline.launch.checks import Problem
from paceline.launch.connection import AgentConnection
from paceline.launch.hosts import MAX_HOSTS, Host
from paceline.text import format_list

# Each takes the address to let in, and the first and last port.
_RULES: dict[str, Callable[[str, int, int], str]] = {
    "ufw": "sudo ufw allow from {} to any port {}:{} proto tcp".format,
    "firewall-cmd": lambda source, first, last: (
        "sudo firewall-cmd --add-rich-rule "
        + shlex.quote(f"rule family=ipv4 source address={source} port port={first}-{last} protocol=tcp accept")
    ),
    "iptables": "sudo iptables -I INPUT -p tcp -s {} --dport {}:{} -j ACCEPT".format,
}


class BlockedPair(NamedTuple):
    """One host cannot connect to another."""

    source: Host
    target: Host
    origin: Endpoint
    destination: Endpoint
    ports: list[PortRange]
    reason: str

    def __str__(self) -> str:
        ports = " and ".join(f"{ports.first}-{ports.last}" for ports in self.ports)
        where = f"{self.destination.address} on TCP ports {ports}"
        return f"{self.source} cannot connect to {self.target} at {where} ({self.reason})"


async def choose_endpoints(group: AgentGroup) -> dict[AgentConnection, Endpoint]:
    """Have every host listen, and choose the first host's best address that most others reach.

    Each of those then uses the address from which it got there. The hosts go on listening until told to stop.
    """
    offers = await group.each(lambda agent: agent.call("listen", interface=group.setup.interface))
    endpoints = {agent: [Endpoint.read(endpoint) for endpoint in offer] for agent, offer in offers.items()}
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
        BlockedPair(
            source.host,
            target.host,
            endpoints[source],
            endpoints[target],
            [PortRange(*ports) for ports in result["blocked"]],
            result["error"],
        )
        for source, results in attempts.items()
        for target, result in zip(targets[source], results, strict=True)
        if result["blocked"] and target in attempts
    ]


async def find_unreachable(group: AgentGroup, witnesses: Sequence[AgentConnection]) -> dict[Host, str]:
    """Why some of the group's hosts could not work with the witnesses. One that lacks the interface gets an error."""
    if not group.agents:
        return {}
    listeners = group.subset([*witnesses, *group.agents])
    offers = await listeners.each(lambda agent: agent.call("listen", interface=group.setup.interface))

    async def find_obstacle(agent: AgentConnection) -> str | None:
        for witness in filter(offers.__contains__, witnesses):
            for source, target in (witness, agent), (agent, witness):
                if all(result["blocked"] for result in await source.call("reach", endpoints=offers[target])):
                    return f"{source.host} cannot connect to {target.host}. `paceline doctor` names the ports"
        return None

    group.errors += [error for error in listeners.errors if all(error.host != agent.host for agent in witnesses)]
    group.agents = [agent for agent in group.agents if agent in offers]
    obstacles = await group.each(find_obstacle)
    await listeners.each(lambda agent: agent.call("stop_listening"))
    return {agent.host: obstacle for agent, obstacle in obstacles.items() if obstacle}


async def explain_blocked_pairs(group: AgentGroup, blocked: list[BlockedPair]) -> Problem:
    targets = list(dict.fromkeys(pair.target for pair in blocked))
    replies = await group.each(lambda agent: agent.call("describe_network"))
    networks = {agent.host: reply for agent, reply in replies.items()}
    involved = {*targets, *(pair.source for pair in blocked)}
    public = [
        f"{host} ({name}, {address})"
        for host, network in networks.items()
        for name, address in network["addresses"].items()
        if host in involved and not is_private(address)
    ]
    what = format_list(blocked, most=3)
    has_no_way = all(len(pair.ports) == len(pair.destination.ports) for pair in blocked)
    if public and has_no_way and group.setup.interface is None:
        what = f"the hosts share no private network, and public addresses are not used: {format_list(public, most=3)}"
        fix = (
            "Gloo and NCCL cannot encrypt, so join the hosts with WireGuard or Tailscale. If this network is "
            "trusted, name its interface with --interface."
        )
        return Problem("error", "network", targets, what, fix)
    rules = defaultdict[Host, list[str]](list)
    for pair in blocked:
        write = _RULES[networks.get(pair.target, {}).get("firewall", "iptables")]
        rules[pair.target] += [write(pair.origin.address, ports.first, ports.last) for ports in pair.ports]
    lines = "".join(f"\n  on {host}: {' && '.join(commands)}" for host, commands in rules.items())
    fix = f"Name a network that the hosts share with --interface or, if a firewall is the cause, open it:{lines}"
    return Problem("error", "network", targets, what, fix)


async def _sources(group: AgentGroup, endpoint: Endpoint) -> dict[AgentConnection, str]:
    attempts = await group.each(lambda agent: agent.call("reach", endpoints=[endpoint]))
    return {agent: result["source"] for agent, (result,) in attempts.items() if "source" in result}


def _matching(offered: list[Endpoint], source: str | None, first_hosts: Endpoint) -> Endpoint:
    return max(offered, key=lambda ours: (ours.address == source, ours.interface == first_hosts.interface))
