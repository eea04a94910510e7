"""Shows the findings in a terminal: a table of the hosts, the problems with their fixes, and the conclusions."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline.launch.doctor.findings import Findings, HostStatus
from paceline.text import format_bytes, format_count, format_list, format_rate, format_speed

_COLOURS = {"error": "red", "warning": "yellow"}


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
            f"{format_speed(prediction.samples_per_second)}, with {prediction.wire_seconds:.2f} s a step on the wire"
        )
        for index, remedy in enumerate(findings.remedies):
            lead = "or else" if index else "the link is the limit; what helps"
            yield f"  {lead}: {remedy.advice} ({format_speed(remedy.samples_per_second)})"
        if not findings.remedies:
            yield "  communication is fully hidden behind computation; what helps most: more workers, with -n"
        if findings.outlook:
            figures = ", ".join(f"{hosts}: {larger.scaling:.0%}" for hosts, larger in findings.outlook.items())
            yield f"  predicted for more hosts like the slowest: {figures}"
