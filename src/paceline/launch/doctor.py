"""`paceline doctor`: check hosts before a job needs them. A bad host never prevents the checks of the others."""

import itertools
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline import log
from paceline.errors import PacelineError
from paceline.launch import checks
from paceline.launch.addresses import choose_endpoints, explain_blocked_pairs, find_blocked_pairs
from paceline.launch.agent import protocol
from paceline.launch.agent.network import Endpoint
from paceline.launch.agent_group import AgentGroup
from paceline.launch.checks import Problem
from paceline.launch.connection import AgentConnection
from paceline.launch.hosts import Host, Hostfile, place
from paceline.launch.jobs import JobFolder
from paceline.launch.spec import HostSetup, JobSpec
from paceline.launch.start import start_workers
from paceline.launch.transport import Transport, last_line
from paceline.plan import cost
from paceline.runtime.ranks import RankInfo
from paceline.text import format_bytes, format_count, format_list, format_rate

# This needs torch, which the launcher never imports, so it runs as a separate program.
_ALL_REDUCE_PROGRAM = """
import json, os, time, torch, torch.distributed as dist, paceline
job = paceline.init()
for size in 1, 2**21:  # The first sets up the connections.
    values = torch.full([size], job.rank + 1.0, device=job.device)
    start = time.perf_counter()
    dist.all_reduce(values)
    assert values.eq(job.world_size * (job.world_size + 1) // 2).all().item(), "the sum is wrong"
result = {"device": job.device.type, "bytes": values.nbytes, "seconds": time.perf_counter() - start}
for server in range(int(os.environ["PACELINE_SERVERS"])):
    from paceline.server import job_client
    ones = torch.ones(256)
    job_client().sum("doctor", server, ones, position=job.rank, contributors=job.world_size).result()
    assert ones.eq(job.world_size).all().item(), f"the sum on server {server} is wrong"
from paceline.runtime import collectives
from paceline.runtime.job import identify_machine
def measure_flops():
    side, dtype = (4096, torch.float16) if job.device.type == "cuda" else (512, torch.float32)
    matrix = torch.rand(side, side, dtype=dtype, device=job.device)
    (matrix @ matrix)[0, 0].item()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 0.2:
        (matrix @ matrix)[0, 0].item()
        count += 1
    return count * 2 * side**3 / (time.perf_counter() - start)
machines = collectives.gather_json(identify_machine().split()[-1])
for turn in range(max(map(machines.count, machines))):  # Containers on one machine would slow each other.
    if machines[: job.rank].count(machines[job.rank]) == turn:
        flops = measure_flops()
    dist.all_reduce(torch.zeros(1))
result["flops"] = collectives.gather_json(flops)
print("\\nresult", json.dumps(result))
dist.destroy_process_group()
"""

JSON_FORMAT = 1

_NOTABLE_GAIN = 1.25
_COLOURS = {"error": "red", "warning": "yellow"}


@dataclass
class HostStatus:
    """What was found on one host. A field is None if it could not be checked."""

    slots: int
    """The slots for workers. A host without any has only servers, and needs no GPU, data or working folder."""
    server_slots: int = 0
    reachable: bool = False
    versions: checks.Versions | None = None
    resources: protocol.Message | None = None
    data: dict[str, protocol.Message | None] = field(default_factory=dict)
    interface: str | None = None
    address: str | None = None
    cannot_reach: list[str] = field(default_factory=list)
    bits_per_second: float | None = None
    round_trip_seconds: float | None = None
    slow: bool = False
    flops: float | None = None
    """Of one worker, in a matrix product."""


@dataclass
class Findings:
    statuses: dict[Host, HostStatus]
    problems: list[Problem] = field(default_factory=list)
    all_reduce: protocol.Message | None = None
    balance: str | None = None
    """Why uneven shares of the batch would help, if they would."""
    prediction: cost.Prediction | None = None
    remedies: list[cost.Remedy] = field(default_factory=list)
    outlook: dict[int, cost.Prediction] = field(default_factory=dict)
    """Predictions for larger clusters, by their number of hosts."""

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    @property
    def server_hosts(self) -> list[Host]:
        return [host for host, status in self.statuses.items() if not status.slots]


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


async def run_all_reduce(group: AgentGroup, hostfile: Hostfile) -> protocol.Message:
    """Run a real job that sums 8 MiB over one worker per host, and a small tensor on each server."""
    workers = {agent.host: 1 for agent in group.agents if agent.host in hostfile.slots}
    servers = {agent.host: 1 for agent in group.agents if agent.host in hostfile.server_slots}
    placement = place(Hostfile(slots=workers, server_slots=servers), len(workers), len(servers))
    spec = JobSpec(["python3", "-c", _ALL_REDUCE_PROGRAM], len(workers), len(servers), group.setup, stall_seconds=90)
    with tempfile.TemporaryDirectory() as folder:
        job = JobFolder(Path(folder))
        supervisor = await start_workers(group, spec, placement, job)
        failure = await supervisor.watch()
        supervisor.stop_listening()
        if failure and failure.failed_worker:
            printed = failure.failed_worker.output.log_file.read_bytes()
            raise PacelineError(f"{failure.message} Its last line was: {last_line(printed)}")
        if failure:
            raise PacelineError(failure.message)
        result = job.log_file(RankInfo(0, len(workers))).read_bytes().rpartition(b"\nresult ")[2].splitlines()[0]
    return {"hosts": len(placement.hosts), "servers": len(servers), **json.loads(result)}


def findings_as_json(findings: Findings) -> protocol.Message:
    remedies = [remedy._asdict() for remedy in findings.remedies]
    outlook = [{"hosts": hosts, **prediction._asdict()} for hosts, prediction in findings.outlook.items()]
    return {
        "format": JSON_FORMAT,
        "ok": findings.ok,
        "hosts": [{"host": str(host), **asdict(status)} for host, status in findings.statuses.items()],
        "problems": [{**problem._asdict(), "hosts": list(map(str, problem.hosts))} for problem in findings.problems],
        "all_reduce": findings.all_reduce,
        "balance": findings.balance,
        "prediction": findings.prediction
        and {**findings.prediction._asdict(), "remedies": remedies, "outlook": outlook},
    }


def show_findings(findings: Findings) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(_table(findings))
    for problem in findings.problems:
        heading = f"{problem.severity}: {format_list(problem.hosts)}: {problem.what}"
        console.print(heading, style=_COLOURS[problem.severity], soft_wrap=True)
        console.print(f"  fix: {problem.fix}", soft_wrap=True)
    for line in _conclusions(findings):
        console.print(line, soft_wrap=True)


def _table(findings: Findings) -> Table:
    table = Table(box=box.SIMPLE_HEAD, leading=1, show_edge=False, pad_edge=False)
    for heading in "host", "software", "GPUs free", "limits", "network":
        table.add_column(heading, overflow="fold")
    for host, status in findings.statuses.items():
        worst = min((problem.severity for problem in findings.problems if host in problem.hosts), default="ok")
        role = " (server)" * bool(status.server_slots)
        name = Text(f"{host}{role}\n{worst if status.reachable else 'unreachable'}", _COLOURS.get(worst, "green"))
        columns = _software(status), _gpus(status), _limits(status), _network(status)
        table.add_row(name, *(Text("\n".join(lines)) for lines in columns))
    return table


def _software(status: HostStatus) -> Iterator[str]:
    if status.versions is not None:
        yield from (
            f"{name} {status.versions.get(name, 'missing')}" for name in ("Python", "paceline", "torch", "CUDA")
        )


def _gpus(status: HostStatus) -> Iterator[str]:
    if status.resources:
        gpus = status.resources["gpus"]
        for gpu in gpus:
            yield gpu["name"] + ("" if gpu["free_bytes"] is None else f" {format_bytes(gpu['free_bytes'])}")
        yield f"driver {gpus[0]['driver']}" if gpus else "none"


def _limits(status: HostStatus) -> Iterator[str]:
    if status.resources:
        if status.resources["shm_free_bytes"] is not None:
            yield f"shm {format_bytes(status.resources['shm_free_bytes'])}"
        yield f"disk {format_bytes(status.resources['disk_free_bytes'])}"
        yield f"files {status.resources['open_files']}"
    for copy in status.data.values():
        yield "data absent" if copy is None else f"data {copy['digest'][:8]}" + " (sampled)" * copy["sampled"]


def _network(status: HostStatus) -> Iterator[str]:
    if status.address:
        yield f"{status.interface} {status.address}"
        yield f"cannot reach {format_list(status.cannot_reach, most=3)}" if status.cannot_reach else "reaches all"
    if status.bits_per_second is not None and status.round_trip_seconds is not None:
        yield format_rate(status.bits_per_second) + " SLOW" * status.slow
        yield f"{1000 * status.round_trip_seconds:.2f} ms round trip"


def _conclusions(findings: Findings) -> Iterator[str]:
    if result := findings.all_reduce:
        yield (
            f"all-reduce: correct on {result['hosts']} of {len(findings.statuses)} hosts "
            f"({format_bytes(result['bytes'])} on {result['device']} in {result['seconds']:.2f} s)"
            + (f", with a sum on {format_count(result['servers'], 'server')}" if result["servers"] else "")
        )
    elif all(problem.check != "all-reduce" for problem in findings.problems):
        yield "all-reduce: not tried. Fix the errors above first"
    if findings.balance:
        yield f"balance: {findings.balance}"
    if prediction := findings.prediction:
        yield (
            f"prediction: at best {prediction.scaling:.0%} scaling (DDP {prediction.ddp_scaling:.0%}), "
            f"{prediction.samples_per_second:,.0f} samples/s, with {prediction.wire_seconds:.2f} s a step on the wire"
        )
        for index, remedy in enumerate(findings.remedies):
            lead = "or else" if index else "the link is the limit; what helps"
            yield f"  {lead}: {remedy.advice} ({remedy.samples_per_second:,.0f} samples/s)"
        if not findings.remedies:
            yield "  communication is fully hidden behind computation; what helps most: more workers, with -n"
        if findings.outlook:
            figures = ", ".join(f"{hosts}: {larger.scaling:.0%}" for hosts, larger in findings.outlook.items())
            yield f"  predicted for more hosts like the slowest: {figures}"
