"""What `paceline doctor` has found, and its form in JSON."""

from dataclasses import asdict, dataclass, field

from paceline.launch import checks
from paceline.launch.agent import protocol
from paceline.launch.checks import Problem
from paceline.launch.hosts import Host
from paceline.plan import cost

JSON_FORMAT = 1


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
