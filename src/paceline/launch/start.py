"""Starting a job's workers and servers on hosts that are prepared, with the variables by which they meet."""

import asyncio
import os
import secrets
import socket
from collections import Counter
from typing import NamedTuple

from paceline.errors import PacelineError
from paceline.launch.addresses import choose_endpoints, explain_blocked_pairs, find_blocked_pairs
from paceline.launch.agent_group import AgentGroup
from paceline.launch.connection import AgentConnection
from paceline.launch.hosts import Host, Placement
from paceline.launch.jobs import JobFolder
from paceline.launch.spec import SERVER_COMMAND, JobSpec
from paceline.launch.supervisor import Supervisor
from paceline.runtime.ranks import RankInfo, torchrun_variables
from paceline.runtime.sitehook import PRIVATE_STORE_VARIABLE

_QUICK_CHECK_PAIRS = 128  # Every pair of up to 11 hosts. The doctor tries every pair of any number.


class Address(NamedTuple):
    interface: str
    address: str


async def start_workers(group: AgentGroup, spec: JobSpec, placement: Placement, job: JobFolder) -> Supervisor:
    """Start the workers and the servers. The group's first agent must be on rank 0's host."""
    secret = secrets.token_hex(32)
    shared = spec.timeout_variables
    addresses: dict[AgentConnection, Address]
    if spec.joins_outer_job:
        addresses, meeting, secret = {}, None, os.environ.get("PACELINE_SECRET") or secret
    else:
        shared |= {"PACELINE_SECRET": secret, "PACELINE_SERVERS": str(placement.server_count)}
        addresses, meeting = await _choose_addresses(group)
    threads = await _thread_counts(group, placement.workers)
    supervisor = Supervisor(job, group.agents, placement, secret, spec)

    async def start(agent: AgentConnection) -> None:
        peers = _peers_of(agent, addresses, meeting)
        await agent.call(
            "prepare_to_stop", stop_seconds=spec.stop_seconds, saving_seconds=spec.stall_seconds, peers=peers
        )
        if group.transport.is_scheduled:
            await agent.call("survive_preemption")
        common = _network_variables(addresses.get(agent), meeting) | spec.setup.variables | shared
        if servers := placement.servers.get(agent.host):
            variables = {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(placement.worker_count)} | common
            await agent.call(
                "start", command=SERVER_COMMAND, places=servers, variables=variables | spec.server_variables
            )
        if workers := placement.workers.get(agent.host):
            variables = threads[agent] | _torchrun_variables(spec, placement, agent.host, job) | common
            await agent.call("start", command=spec.command, places=workers, variables=variables | spec.worker_variables)

    supervisor.announce(placement)
    try:
        await group.all(start)
    except asyncio.CancelledError:  # Some workers may be running already.
        await supervisor.wind_down(spec.stop_seconds)
        raise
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


async def _choose_addresses(group: AgentGroup) -> tuple[dict[AgentConnection, Address], tuple[str, int]]:
    """Each host's, and the address and port of the job's store."""
    first = group.agents[0]
    if len(group.agents) == 1 and group.setup.interface is None:
        addresses = {first: Address(await first.call("loopback"), "127.0.0.1")}
    else:
        endpoints = await choose_endpoints(group)
        group.raise_errors()
        blocked = await find_blocked_pairs(group, endpoints, most_peers=max(2, _QUICK_CHECK_PAIRS // len(group.agents)))
        await group.all(lambda agent: agent.call("stop_listening"))
        if blocked:
            problem = await explain_blocked_pairs(group, blocked)
            raise PacelineError(f"{problem.what}. {problem.fix}")
        addresses = {agent: Address(endpoint.interface, endpoint.address) for agent, endpoint in endpoints.items()}
    address = addresses[first].address
    return addresses, (address, await first.call("claim_port", address=address))


def _network_variables(own: Address | None, meeting: tuple[str, int] | None) -> dict[str, str]:
    """Those that tell torch where rank 0 is and which interface to use."""
    if own is None or meeting is None:
        return {}
    return {
        "MASTER_ADDR": meeting[0],
        "MASTER_PORT": str(meeting[1]),
        PRIVATE_STORE_VARIABLE: str(meeting[1]),
        "GLOO_SOCKET_IFNAME": own.interface,
        "NCCL_SOCKET_IFNAME": f"={own.interface}",  # Without "=", NCCL treats the name as a prefix.
    }


def _peers_of(
    agent: AgentConnection, addresses: dict[AgentConnection, Address], meeting: tuple[str, int] | None
) -> list[tuple[str, int]]:
    """The first host and the next in the ring. Wherever the network is split, some host lacks one of these."""
    if meeting is None:
        return []
    ring = list(addresses)
    return [(addresses[peer].address, meeting[1]) for peer in {ring[0], ring[(ring.index(agent) + 1) % len(ring)]}]
