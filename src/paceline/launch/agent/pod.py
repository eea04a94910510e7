"""The agent as a Kubernetes pod's command. It takes no requests, so the job needs no launcher to run.

It is configured by its arguments and variables, reports through the pod's log, and exits with its workers' status.
If they have left files outside the volumes, it waits for the launcher to copy them and to delete the pod.

Pods may start minutes apart, so the first listens until all the others have connected, and then releases them together.
Otherwise a short first worker could take its name out of the DNS before another had found it, and a slow image pull
would look like a stall. Later, a pod whose workers have been idle for long asks the others whether theirs are too.
"""

from __future__ import annotations

import argparse
import hashlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from paceline.launch.agent import environment, pod_output, processes, protocol
from paceline.launch.agent.pod_output import PodLog
from paceline.launch.agent.workers import Workers
from paceline.runtime import interfaces, sitehook
from paceline.runtime.ranks import RankInfo, ServerInfo

RENDEZVOUS_PORT = 29499
IDLE_PORT = 29498

_GO = b"."
_CALL_SECONDS = 5.0
_PAUSE_SECONDS = 0.25

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 3.0  # The first worker to exit may only have lost its connection to the one that failed.
_QUIET_SECONDS = 45.0
_STALL_MARGIN_SECONDS = 60.0  # The launcher should end a stalled job first, because its message has more detail.
_COPY_SECONDS = 300.0  # How long a pod whose workers did not succeed waits for its files to be copied.
_TERMINATED = 128 + signal.SIGTERM


class Addresses(NamedTuple):
    own: str
    first: str


def gather_pods(peers: int, secret: str, on_wait: Callable[[str], None]) -> Addresses:
    """`on_wait` is called several times a second with the reason for the wait, if one is known. It may raise."""
    if not peers:
        return Addresses("127.0.0.1", "127.0.0.1")
    arrived: dict[bytes, socket.socket] = {}
    with _listen(RENDEZVOUS_PORT) as listener:
        listener.settimeout(_PAUSE_SECONDS)
        while len(arrived) < peers:
            on_wait("")
            with suppress(OSError):
                connection, _ = listener.accept()
                connection.settimeout(_CALL_SECONDS)
                with connection.makefile("rb") as reader:
                    password, _, name = reader.readline(200).partition(b" ")
                if password == _password(secret):
                    arrived[name] = connection
                    own = connection.getsockname()[0].replace("::ffff:", "")
    for connection in arrived.values():
        with connection, suppress(OSError):
            connection.sendall(_GO)
    return Addresses(own, own)


def join_first_pod(first_pod: str, name: str, secret: str, on_wait: Callable[[str], None]) -> Addresses:
    while True:
        try:
            with socket.create_connection((first_pod, RENDEZVOUS_PORT), _CALL_SECONDS) as connection:
                addresses = Addresses(connection.getsockname()[0], connection.getpeername()[0])
                connection.sendall(_password(secret) + f" {name}\n".encode())
                connection.settimeout(_PAUSE_SECONDS)
                while True:
                    with suppress(socket.timeout):
                        if connection.recv(1) == _GO:
                            return addresses
                        raise ConnectionError("the connection was closed")
                    on_wait("")
        except OSError as error:
            on_wait(f"cannot reach {first_pod} on port {RENDEZVOUS_PORT} ({error.strerror or error})")
            time.sleep(_PAUSE_SECONDS)


def tell_idle_seconds(idle_seconds: Callable[[], float]) -> None:
    """Answer `ask_idle_seconds` from now on."""
    listener = _listen(IDLE_PORT)

    def answer() -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.sendall(str(idle_seconds()).encode())

    threading.Thread(target=answer, daemon=True).start()


def ask_idle_seconds(pod: str) -> float | None:
    """How long that pod's workers have been idle, or None if it does not answer, as when it has finished."""
    with suppress(OSError, ValueError), socket.create_connection((pod, IDLE_PORT), _CALL_SECONDS) as connection:
        return float(connection.recv(100))
    return None


def _listen(port: int) -> socket.socket:
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6)


def _password(secret: str) -> bytes:
    return hashlib.sha256(f"rendezvous {secret}".encode()).hexdigest().encode()


def check_volume(path: str) -> None:
    """A new disk belongs to root. One that has files may be meant for reading, or have a folder that is writable."""
    with suppress(PermissionError):
        is_empty = all(entry.name == "lost+found" for entry in Path(path).iterdir())
        if is_empty and not os.access(path, os.W_OK) and not os.statvfs(path).f_flag & os.ST_RDONLY:
            raise protocol.AgentError(
                f"the volume at {path} is empty, and user {os.getuid()} may not write to it",
                "Add --fs-group 1000, and Kubernetes makes it writable.",
            )


def check_resuming(command: list[str], volumes: list[str]) -> None:
    """A recipe that finds no checkpoint starts from the beginning, and a new pod has none outside its volumes."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("-") else [word])]
    if ("paceline", "train") in pairwise(Path(word).name for word in words) and "--resume" in words:
        out = Path(dict(pairwise(words)).get("--out", "run")).absolute()
        if not (out.exists() or pod_output.is_within(str(out), volumes)):
            raise protocol.AgentError(
                f"--resume can never find a checkpoint in {out}, which is not on a volume",
                "Put the run on a --volume, and name its folder with --out.",
            )


def check_gpu() -> None:
    """With a driver that is too old for it, torch only warns, and the job would train on the CPU."""
    trial = subprocess.run([sys.executable, "-c", "import torch; torch.cuda.init()"], capture_output=True)
    if trial.returncode:
        reason = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
        raise protocol.AgentError(
            f"the pod has a GPU, but the image's torch cannot use it ({reason})",
            "Build the image with a torch that suits the node's driver, or update the driver.",
        )


def places_in_pod(role: str, index: int, per_pod: int, count: int) -> list[RankInfo] | list[ServerInfo]:
    """`count` is the number of workers or of servers in the whole job."""
    if role == "server":
        return [ServerInfo(index, count)]
    return [RankInfo(index * per_pod + local_rank, count, local_rank, per_pod) for local_rank in range(per_pod)]


class Pod:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options = options
        self._secret = os.environ["PACELINE_SECRET"]
        self._index = int(os.environ["JOB_COMPLETION_INDEX"])
        count = int(os.environ["PACELINE_SERVERS" if options.role == "server" else "WORLD_SIZE"])
        self._places = places_in_pod(options.role, self._index, options.per_pod, count)
        self._log = PodLog(self._secret)
        self._workers = Workers(scratch, sitehook.files(), self._note)
        self._unfinished: set[RankInfo | ServerInfo] = set(self._places)
        self._status = 0
        self._deadline = math.inf
        self._terminated = False
        self._takes_steps = False
        self._quiet_since = self._active_at = time.monotonic()
        self._has_started = False

    def run(self) -> int:
        """Return the pod's exit status."""
        for number in processes.STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_terminated", True))
        try:
            if self._options.role == "worker":
                self._prepare()
            self._start(self._rendezvous())
            self._supervise()
            if self._terminated:
                self._stop_workers()
        except protocol.AgentError as error:
            self._log.write({"kind": "error", "error": error.details})
            self._status = error.details["status"]
        finally:
            self._workers.end()
        status = self._status or (_TERMINATED if self._terminated else 0)
        if self._has_started and self._options.role == "worker":
            self._hold_files(status)
        return status

    def _prepare(self) -> None:
        options = self._options
        check_resuming(options.command, options.volume)
        for path in options.volume:
            check_volume(path)
        pod_output.begin_search(options.command, options.volume)
        while self._index in options.restored_pod and not pod_output.UNPACKED.exists():
            if self._terminated:
                sys.exit(_TERMINATED)
            self._tick()
        if options.has_gpu:
            check_gpu()

    def _hold_files(self, status: int) -> None:
        """A container's files are deleted with it, so one that has succeeded and has files runs until it is deleted."""
        files = pod_output.find_files()
        # Only a status of 0 applies to every worker. After a failure, the agent ended some of them.
        self._log.write({"kind": "ended", "files": len(files), "status": None if status else 0})
        if not files:
            return
        self._log.write(
            {"kind": "note", "text": f"waiting for files outside the volumes to be copied, such as {files[0]}"}
        )
        deadline = time.monotonic() + (_COPY_SECONDS if status else math.inf)
        while time.monotonic() < deadline:
            self._tick()

    def _rendezvous(self) -> Addresses:
        options = self._options
        deadline, reported = time.monotonic() + options.start_timeout, None

        def on_wait(obstacle: str) -> None:
            nonlocal reported
            if self._terminated:
                sys.exit(_TERMINATED)
            if time.monotonic() > deadline:
                what = f"the job's pods have not all started in {options.start_timeout:g} s"
                raise protocol.AgentError(what, "See why with `kubectl describe pods`.", 1)
            if obstacle != reported:
                reported = obstacle
                self._log.write({"kind": "waiting", "obstacle": obstacle})
            self._log.beat()

        if (options.role, self._index) == ("worker", 0):
            return gather_pods(options.pods - 1, self._secret, on_wait)
        return join_first_pod(os.environ["MASTER_ADDR"], f"{options.role}-{self._index}", self._secret, on_wait)

    def _start(self, addresses: Addresses) -> None:
        command = self._options.command
        environment.require_program(command[0], "Install it in the image.", dict(os.environ))
        if interface := interfaces.having(addresses.own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # WORLD_SIZE is for the servers. A worker gets its own with its rank.
        variables = {"MASTER_ADDR": addresses.first, "WORLD_SIZE": os.environ["WORLD_SIZE"]}
        self._workers.start(command, [list(place) for place in self._places], variables)
        self._workers.poll()
        self._has_started = True
        self._log.write({"kind": "started"})

    def _supervise(self) -> None:
        # The launcher cannot ask for stacks, so they must be in the log by the time it calls the job stalled.
        stall_seconds = float(os.environ[sitehook.STALL_VARIABLE])
        timeout_seconds = min(_QUIET_SECONDS, stall_seconds / 2)
        tell_idle_seconds(lambda: time.monotonic() - self._active_at)
        while self._unfinished and not self._terminated and time.monotonic() < self._deadline:
            self._tick()
            if time.monotonic() - self._quiet_since > timeout_seconds:
                for place, dump in self._workers.inspect_all():
                    self._log.write({"kind": "stack_dump", "place": place, "stack_dump": dump})
                self._quiet_since = time.monotonic()
                if self._options.role == "worker":
                    self._check_for_stall(stall_seconds)

    def _check_for_stall(self, stall_seconds: float) -> None:
        """End a job in which no worker has taken a step or printed anything, even if no launcher can see that."""
        limit = stall_seconds + min(_STALL_MARGIN_SECONDS, 3 * stall_seconds)
        if time.monotonic() - self._active_at < limit:
            return
        job = os.environ["MASTER_ADDR"].partition(".")[2]
        for index in range(int(os.environ["WORLD_SIZE"]) // self._options.per_pod):
            idle_seconds = ask_idle_seconds(f"{job}-{index}.{job}")
            if idle_seconds is not None and idle_seconds < limit:
                return
        fix = "If it only needs more time, raise --stall-timeout."
        raise protocol.AgentError(f"no progress in any pod for {limit:g} s", fix, 1)

    def _stop_workers(self) -> None:
        """Give the workers time to save. They may need the servers for that, which exit by themselves afterwards."""
        was_saving = False
        # The kubelet limits the time for saving.
        for status, overdue_seconds in self._workers.wind_down(self._options.stop_timeout, math.inf):
            self._tick()
            if overdue_seconds >= 0 or not (status["running"] or self._unfinished):
                return
            if status["saving"] != was_saving:
                was_saving = status["saving"]
                self._log.write({"kind": "saving", "saving": was_saving})

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._workers.poll()
        self._log.beat()

    def _note(self, message: protocol.Message) -> None:
        kind = message["kind"]
        self._active_at = time.monotonic()
        if kind == "status":
            self._takes_steps |= bool(message["steps"] or message["collectives"])
        if kind == "status" or not self._takes_steps:
            self._quiet_since = time.monotonic()
        code = message["error"]["status"] if kind == "error" else message.get("returncode", 0)
        status = code if code >= 0 else 128 - code
        # A worker that exits because it was asked to has neither failed nor finished the job.
        if not (kind == "exit" and self._terminated and status in (0, _TERMINATED)):
            self._log.write(message)
        if status and not self._status:
            self._status, self._deadline = status, time.monotonic() + _EXIT_SECONDS
        if kind == "exit":
            self._unfinished.discard(message["place"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", choices=["worker", "server"], required=True)
    parser.add_argument("--per-pod", type=int, required=True, help="workers in this pod")
    parser.add_argument("--pods", type=int, required=True, help="of both roles")
    parser.add_argument("--start-timeout", type=float, required=True)
    parser.add_argument("--stop-timeout", type=float, required=True)
    parser.add_argument("--volume", action="append", default=[], help="a folder whose files outlast the pod")
    parser.add_argument(
        "--restored-pod", type=int, action="append", default=[], help="waits for the files of the last attempt"
    )
    parser.add_argument("--has-gpu", action="store_true")
    separator = sys.argv.index("--")
    options = parser.parse_args(sys.argv[1:separator], argparse.Namespace(command=sys.argv[separator + 1 :]))
    processes.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="paceline-") as scratch:
        status = Pod(options, Path(scratch)).run()
    os._exit(status)  # A relay's thread may hold the lock on stdout.


if __name__ == "__main__":
    main()
