"""`paceline doctor`: check hosts before a job needs them. A bad host never prevents the checks of the others."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from statistics import fmean

from paceline import log
from paceline.errors import PacelineError
from paceline.launch import checks
from paceline.launch.addresses import choose_endpoints, explain_blocked_pairs, find_blocked_pairs
from paceline.launch.agent import protocol
from paceline.launch.agent.network import Endpoint
from paceline.launch.agent_group import AgentGroup
from paceline.launch.checks import Problem
from paceline.launch.connection import AgentConnection
from paceline.launch.doctor.all_reduce import run_all_reduce
from paceline.launch.doctor.findings import Findings, HostStatus
from paceline.launch.hosts import Host, Hostfile
from paceline.launch.spec import HostSetup
from paceline.launch.transport import Transport
from paceline.plan import cost
from paceline.text import format_list

_NOTABLE_GAIN = 1.25


async def diagnose(
    transport: Transport, hostfile: Hostfile, setup: HostSetup, data: list[str], workload: cost.Workload | None
) -> Findings:
    slots, server_slots = hostfile.slots, hostfile.server_slots
    findings = Findings({host: HostStatus(slots.get(host, 0), server_slots.get(host, 0)) for host in hostfile.hosts})
    async with AgentGroup.connect(transport, setup, findings.statuses) as group:
        for error in group.errors:
            log.warning(f"{error.host}: {error.what}")  # Shown now, because the other checks take a while.
        for agent in group.agents:
            findings.statuses[agent.host].reachable = True
        await group.prepare_hosts(log.warning, findings.server_hosts)
        await group.each(partial(_take_inventory, data, findings))
        findings.problems += checks.check_folder(group.without_folder)
        findings.problems += checks.check_environment(group.without_environment)
        findings.problems += _check_inventory(findings, data)
        if await _try_network(group, findings):
            await _try_all_reduce(group, hostfile, findings)
        for error in group.errors:
            check = "host" if findings.statuses[error.host].reachable else "access"
            findings.problems.append(Problem("error", check, [error.host], error.what, error.fix))
    findings.problems = checks.merge(findings.problems)
    findings.balance = advise_balance(findings.statuses)
    if workload:
        _predict(workload, findings)
    return findings


async def _take_inventory(data: list[str], findings: Findings, agent: AgentConnection) -> None:
    status = findings.statuses[agent.host]
    status.versions = await agent.call("versions")
    status.resources = await agent.call("resources")
    status.data = {path: await agent.call("fingerprint", math.inf, path=path) for path in data if status.slots}


def _check_inventory(findings: Findings, data: list[str]) -> Iterator[Problem]:
    versions = {host: status.versions for host, status in findings.statuses.items() if status.versions is not None}
    yield from checks.check_versions(versions, findings.server_hosts)
    statuses = {host: status for host, status in findings.statuses.items() if status.slots}
    any_gpu = any(status.resources and status.resources["gpus"] for status in statuses.values())
    for host, status in statuses.items():
        if status.resources:
            yield from checks.check_resources(host, status.resources)
            yield from checks.check_gpus(host, status.resources["gpus"], status.slots, status.versions or {}, any_gpu)
    for path in data:
        copies = {host: status.data[path] for host, status in statuses.items() if path in status.data}
        yield from checks.check_file(path, {host: _describe_copy(copy) for host, copy in copies.items()})


def _describe_copy(copy: protocol.Message | None) -> str | None:
    return None if copy is None else f"{copy['bytes']:,} bytes with digest {copy['digest'][:12]}"


async def _try_network(group: AgentGroup, findings: Findings) -> bool:
    """Return whether every pair of the remaining hosts can connect."""
    if len(group.agents) < 2 and group.setup.interface is None:
        return True
    endpoints = await choose_endpoints(group)
    for agent, endpoint in endpoints.items():
        status = findings.statuses[agent.host]
        status.interface, status.address = endpoint.interface, endpoint.address
    blocked = await find_blocked_pairs(group, endpoints)
    for pair in blocked:
        findings.statuses[pair.source].cannot_reach.append(str(pair.target))
    if blocked:
        findings.problems.append(await explain_blocked_pairs(group, blocked))
    else:
        for problem in checks.check_bandwidth(await _measure_links(group, endpoints, findings)):
            findings.statuses[problem.hosts[0]].slow = True
            findings.problems.append(problem)
    await group.each(lambda agent: agent.call("stop_listening"))
    return not blocked


async def _try_all_reduce(group: AgentGroup, hostfile: Hostfile, findings: Findings) -> None:
    able = [
        agent for agent in group.agents if {"paceline", "torch"} <= set(findings.statuses[agent.host].versions or ())
    ]
    if not any(findings.statuses[agent.host].slots for agent in able):
        return
    try:
        findings.all_reduce = await run_all_reduce(group.subset(able), hostfile)
    except PacelineError as error:
        what = f"the all-reduce failed: {str(error).rstrip('.')}"
        fix = "Fix the other problems first. On GPUs, --env NCCL_DEBUG=INFO shows more detail."
        findings.problems.append(Problem("error", "all-reduce", [agent.host for agent in able], what, fix))
        return
    workers = [findings.statuses[agent.host] for agent in able if agent.host in hostfile.slots]
    for status, flops in zip(workers, findings.all_reduce.pop("flops"), strict=True):
        status.flops = flops / (status.slots if findings.all_reduce["device"] == "cpu" else 1)


def advise_balance(statuses: dict[Host, HostStatus]) -> str | None:
    fix = "Pass --balance to a recipe, or use paceline.data.BalancedSampler."
    workers = [(status.flops, host) for host, status in statuses.items() if status.flops for _ in range(status.slots)]
    if workers:
        (slowest, host), mean = min(workers, key=itemgetter(0)), fmean(flops for flops, _ in workers)
        if mean >= _NOTABLE_GAIN * slowest:
            fastest = max(flops for flops, _ in workers)
            return (
                f"a worker on {host} computes at {slowest / fastest:.0%} of the fastest one's speed, so uneven shares "
                f"of the batch could be up to {mean / slowest:.1f} times as fast. {fix}"
            )
    cards = {
        gpu["name"] for status in statuses.values() if status.slots for gpu in (status.resources or {}).get("gpus", ())
    }
    return (
        f"the GPUs differ ({format_list(sorted(cards))}), and the slowest sets the pace. {fix}"
        if len(cards) > 1
        else None
    )


def _predict(workload: cost.Workload, findings: Findings) -> None:
    machines = [
        cost.Machine(str(host), status.slots, status.bits_per_second, (status.round_trip_seconds or 0) / 2)
        for host, status in findings.statuses.items()
        if status.slots and status.bits_per_second
    ]
    if machines:
        findings.prediction = cost.predict(workload, machines)
        findings.remedies = cost.remedies(workload, machines)
        slowest = min(machines, key=lambda machine: machine.bits_per_second)
        larger = [hosts for hosts in cost.PREDICTED_HOSTS if hosts > len(machines)]
        findings.outlook = {hosts: cost.predict(workload, [slowest] * hosts) for hosts in larger}
    else:
        what = "no link was measured, so there is no prediction"
        fix = "List at least two hosts that can connect to each other."
        findings.problems.append(Problem("warning", "prediction", list(findings.statuses), what, fix))


async def _measure_links(
    group: AgentGroup, endpoints: dict[AgentConnection, Endpoint], findings: Findings
) -> dict[Host, float]:
    """A pair is as slow as its slower end, so each host is judged by its best partner, in its worse direction."""
    agents = list(group.agents)
    rounds = [{agents[receiver]: agents[sender] for receiver, sender in pairs} for pairs in plan_downloads(len(agents))]
    round_trips, received, sent = (defaultdict[AgentConnection, list[float]](list) for _ in range(3))

    async def ping(partners: dict[AgentConnection, AgentConnection], agent: AgentConnection) -> None:
        if agent in partners:
            round_trips[agent].append(await agent.call("round_trip", endpoint=endpoints[partners[agent]]))

    async def download(partners: dict[AgentConnection, AgentConnection], agent: AgentConnection) -> None:
        if agent in partners:
            received[agent].append(await agent.call("download_rate", endpoint=endpoints[partners[agent]], seconds=0.5))
            sent[partners[agent]].append(received[agent][-1])

    for measure, partners in itertools.product([ping, download], rounds):
        await group.each(partial(measure, partners))
    rates = {}
    for agent in filter(sent.get, group.agents):
        status = findings.statuses[agent.host]
        rates[agent.host] = status.bits_per_second = min(max(received[agent]), max(sent[agent]))
        status.round_trip_seconds = min(round_trips[agent])
    return rates


def plan_downloads(hosts: int) -> Iterator[list[tuple[int, int]]]:
    """Rounds of (receiver, sender), in which each host meets up to three partners, both ways.

    No host is in a round twice: acknowledgements queued behind another stream can make a link seem six times slower.
    """
    for total in range(min(hosts, 3)):
        if pairs := [(host, partner) for host in range(hosts) if host < (partner := (total - host) % hosts)]:
            yield pairs
            yield [(partner, host) for host, partner in pairs]
