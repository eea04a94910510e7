"""Deciding which worker is to blame for a failure or a stall, and holding back its error output until that is known."""

import math
import re
import signal
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline.errors import PeerLostError
from paceline.launch.agent import protocol
from paceline.launch.hosts import Host
from paceline.launch.jobs import JobFolder, append
from paceline.runtime.ranks import RankInfo, ServerInfo
from paceline.text import format_list

MAX_LINE_BYTES = 1 << 20
OWN_MESSAGE = re.compile(rb"^paceline: error: (.*)", re.MULTILINE | re.DOTALL)

_HOLD_SECONDS = 2.0
_MAX_HELD_BYTES = 1 << 17
_START_OF_ERROR = re.compile(
    rb"""^(?:\[rank\d+\]:\ ?)?  # torch's own label
    (?: [ +]*(?:Exception\ Group\ )?Traceback\ \( | \ \ File\ " | Exception\ in\ thread | Fatal\ Python\ error
      | paceline:\ error: | [Uu]sage: | \S+:\ (?:can't\ open\ file|No\ module\ named)
      | terminate\ called | \[[WE]\d{3,4}\   # from torch's C++
    )""",
    re.MULTILINE | re.VERBOSE,
)
# torch says this of every host that has no reverse DNS entry, and then carries on.
_HARMLESS_WARNING = re.compile(
    rb"^\[W.*\[c10d\] The hostname of the client socket cannot be retrieved.*\n", re.MULTILINE
)

EXIT_SECONDS = 3.0  # How long a worker that has raised may take to exit with a status of its own.
CAUSE_WAIT_SECONDS = 5.0  # How long to wait, after a connection error, for its cause to be reported.
REPORT_SECONDS = 1.0  # How long the steps that other ranks have taken may take to be reported.

# The one place where a failure is classified by its text. An abort in torch's C++ leaves nothing else, and neither does
# an exception that a framework catches and prints as a traceback. A worker reports paceline's own errors as data.
_CONNECTION_ERROR_TEXT = re.compile(
    rb"gloo/transport|Connection (closed|reset) by peer|Dist(Network|Store)Error|ncclRemoteError|remote process exited|"
    + PeerLostError.__name__.encode()
)

_MAX_FRAMES = 16
_TORCH_COMMUNICATION_PATHS = ("/torch/distributed/", "/torch/nn/parallel/")


class Output:
    """Output that looks like an error is held back until it is known to be a failure's cause or its consequence."""

    def __init__(self, job: JobFolder, host: Host, place: RankInfo | ServerInfo, secret: str) -> None:
        self.log_file = job.log_file(place)
        self.held = b""
        self._held_since = 0.0
        self._job = job
        self._label = f"[{host} {place}] ".encode()
        self._secret = secret.encode()
        self._unfinished = {"stdout": b"", "stderr": b""}
        append(self.log_file, b"")

    def feed(self, stream: str, data: bytes) -> None:
        data = (self._unfinished[stream] + data).replace(self._secret, b"<secret>")
        # A carriage return ends a line too, or a worker's own progress bar would never be seen.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > MAX_LINE_BYTES:
            end = len(data) - len(self._secret)
        self._unfinished[stream] = data[end:]
        self._take(stream, data[:end])

    def finish(self) -> None:
        """Flush any last line that has no newline."""
        for stream, data in self._unfinished.items():
            self._unfinished[stream] = b""
            self._take(stream, data)

    def release_if_survived(self) -> None:
        """Show an error that the worker has survived.

        paceline's own errors are always fatal, however long the exit takes.
        """
        if self.held and time.monotonic() - self._held_since > _HOLD_SECONDS and not OWN_MESSAGE.search(self.held):
            self.release()

    def release(self) -> None:
        lines, self.held = self.held, b""
        self._show("stderr", lines)

    def _take(self, stream: str, data: bytes) -> None:
        if not data:
            return
        append(self.log_file, data)
        lines = data.lstrip(b"\r").replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\n") + b"\n"
        self._show(stream, self._hold_errors(_HARMLESS_WARNING.sub(b"", lines)) if stream == "stderr" else lines)
        if len(self.held) > _MAX_HELD_BYTES:
            self.release()

    def _hold_errors(self, lines: bytes) -> bytes:
        """Return the lines that need not wait."""
        if self.held:
            self.held += lines
            return b""
        if error := _START_OF_ERROR.search(lines):
            self.held, self._held_since = lines[error.start() :], time.monotonic()
            return lines[: error.start()]
        return lines

    def _show(self, stream: str, lines: bytes) -> None:
        if lines:
            labelled = self._label + lines[:-1].replace(b"\n", b"\n" + self._label) + b"\n"
            self._job.record(stream, data=protocol.pack_bytes(labelled))


@dataclass(eq=False)
class Worker:
    """What the launcher knows of a worker, or of a server."""

    host: Host
    place: RankInfo | ServerInfo
    output: Output
    steps: int = 0
    collectives: int = 0
    uses_subgroups: bool = False
    """Some of its operations, such as sends, involve only some of the ranks."""
    split: bool = False
    frozen_at: float | None = None
    handles_sigterm: bool = False
    saves_when_stopped: bool = False
    """It uses paceline's own way to save on SIGTERM, after which it never exits with status 0."""
    built_ddp: bool | None = None
    """None until it has reported, which a pod whose log cannot be read never does."""
    reported_peer_lost: bool = False
    returncode: int | None = None
    out_of_memory: bool = False
    failed_at: float | None = None
    exited_at: float = math.inf

    def __str__(self) -> str:
        return f"{self.place} on {self.host}"

    @property
    def is_server(self) -> bool:
        return isinstance(self.place, ServerInfo)

    @property
    def lost_a_peer(self) -> bool:
        """Whether its error may only be the consequence of another worker's failure."""
        return self.reported_peer_lost or bool(_CONNECTION_ERROR_TEXT.search(self.output.held))

    @property
    def at_step(self) -> str:
        return f" after step {self.steps}" if self.steps else ""


class JobFailure(NamedTuple):
    message: str
    status: int = 1
    failed_worker: Worker | None = None
    """The worker whose held-back error output should be shown."""


def find_failure(workers: Sequence[Worker], now: float, hosts_are_answering: bool) -> JobFailure | None:
    """Why the job must end. None if all is well, or if it is too soon to tell cause from effect."""
    ranks = [worker for worker in workers if not (worker.split or worker.is_server)]
    finished = [worker for worker in ranks if worker.returncode == 0]
    if finished and (first := min(finished, key=lambda worker: worker.steps)).steps < max(w.steps for w in ranks):
        counts_are_in = now - first.exited_at > REPORT_SECONDS or all(w.returncode is not None for w in ranks)
        return _left_early(first, ranks) if counts_are_in else None
    failures = [(worker.failed_at, worker) for worker in workers if worker.failed_at is not None]
    failures.sort(key=lambda failure: failure[0])
    for failed_at, worker in failures:
        if not worker.lost_a_peer:
            return _failed(worker) if worker.returncode or now - failed_at > EXIT_SECONDS else None
    # A server may lose a worker that has simply finished. That matters only if another worker then fails.
    secondary = [(failed_at, worker) for failed_at, worker in failures if not worker.is_server]
    if not (secondary and hosts_are_answering and now - secondary[0][0] > CAUSE_WAIT_SECONDS):
        return None
    if frozen := next((worker for worker in workers if worker.frozen_at is not None), None):
        return JobFailure(describe_frozen(frozen))
    return _left_early(finished[0], ranks) if finished else _failed(secondary[0][1])


def describe_frozen(worker: Worker) -> str:
    return f"{worker} is frozen{worker.at_step}: a signal or a debugger has stopped it."


def step_counts(workers: Sequence[Worker]) -> str:
    """Such as "5 on rank 1; 6 on ranks 0, 2"."""
    ranks_by_steps = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: (worker.steps, worker.place)):
        ranks_by_steps[worker.steps].append(worker.place.rank)
    return "; ".join(
        f"{steps} on rank{'s' * (len(ranks) > 1)} {format_list(ranks)}" for steps, ranks in ranks_by_steps.items()
    )


def _left_early(worker: Worker, ranks: Sequence[Worker]) -> JobFailure:
    counts = f" Steps taken: {step_counts(ranks)}." if any(other.steps for other in ranks) else ""
    return JobFailure(
        f"{worker} exited{worker.at_step} while the others still needed it.{counts} "
        "Give every rank the same number of batches."
    )


def _failed(worker: Worker) -> JobFailure:
    code = worker.returncode or 1
    status = code if code > 0 else 128 - code
    if code > 0 and (own := OWN_MESSAGE.search(worker.output.held)):
        return JobFailure(f"{worker}: {own[1].decode(errors='replace').strip()}", status)
    if worker.out_of_memory:
        fix = (
            "Share the keys among more servers with -s."
            if worker.is_server
            else "Use smaller batches or fewer loaders."
        )
        what = f"ran out of memory{worker.at_step}, and the kernel sent SIGKILL. {fix}"
    elif code < 0:
        what = f"was killed by {_signal_name(-code)}{worker.at_step}."
    else:
        what = f"failed with status {code}{worker.at_step}."
    return JobFailure(f"{worker} {what}", status, worker)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


class StackDump(NamedTuple):
    stopped: bool
    stack: str
    """As faulthandler writes it: each thread's frames, newest first, and the main thread last."""
    communication_paths: Sequence[str] = ()
    """The files and folders that the worker named with `sitehook.declare_communication_code`."""

    @property
    def frames(self) -> list[str]:
        """The main thread's, newest first."""
        return [line for line in self.stack.strip().rpartition("\n\n")[2].splitlines() if line.startswith("  File")]

    @property
    def is_waiting(self) -> bool:
        innermost = next((frame for frame in self.frames if not re.search(r"/python3[\d.]+/[\w/]+\.py", frame)), "")
        is_declared = any(f'"{path}{end}' in innermost for path in self.communication_paths for end in '/"')
        return is_declared or any(path in innermost for path in _TORCH_COMMUNICATION_PATHS)


def are_working_alone(dumps: Mapping[Worker, StackDump]) -> bool:
    """Whether all ranks have made the same progress and each is in its own code, so that none is waiting."""
    # Ranks in different groups, or at different stages of a pipeline, have different counts even when none is behind.
    compares_counts = not any(worker.uses_subgroups for worker in dumps)
    are_level = len({(worker.steps, compares_counts and worker.collectives) for worker in dumps}) == 1
    return are_level and all(seen.frames and not (seen.stopped or seen.is_waiting) for seen in dumps.values())


def describe_stall(dumps: Mapping[Worker, StackDump], finished: list[Worker]) -> str:
    """Name the workers that hold the others up, with the step and the stack of the first."""

    def progress_key(worker: Worker) -> tuple[bool, int, bool, int]:
        # The count of collectives comes last, since ranks in different groups have different counts.
        return not dumps[worker].stopped, worker.steps, dumps[worker].is_waiting, worker.collectives

    least = min(map(progress_key, dumps))
    behind = [worker for worker in dumps if progress_key(worker) == least]
    first = behind[0]
    if len(behind) < len(dumps):
        summary = f"The others are waiting for {format_list(behind)}{first.at_step}."
    elif len(behind) > 1:
        summary = f"No rank is behind the others{first.at_step}."
    else:
        summary = f"Only {first} is running{first.at_step}."
    if len({worker.steps for worker in dumps}) > 1:
        summary += f" Steps taken: {step_counts(list(dumps))}."
    if finished:
        summary += f" Finished already: {format_list(finished)}."
    if dumps[first].stopped:
        summary += f" Rank {first.place.rank} is frozen: a signal or a debugger has stopped it."
    if frames := dumps[first].frames[:_MAX_FRAMES]:
        summary += "\n".join([f"\nThe stack of {first} (most recent call last):", *reversed(frames)])
    return summary
