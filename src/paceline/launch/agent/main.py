"""The agent's main loop: answer the launcher's calls until the job is over, then end every process that was started.

Normally the launcher stops a job. If the agent gets a signal or loses the launcher, it lets its workers save by itself.
"""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from paceline.launch.agent import environment, network, processes, protocol
from paceline.launch.agent.link import Link
from paceline.launch.agent.workers import Workers

_TICK_SECONDS = 0.25
_REMOTE_SAVING_SECONDS = 300.0  # How long servers keep running for a checkpoint that other hosts may be writing.


def main(hook_files: dict[str, str]) -> None:
    scratch = Path(tempfile.mkdtemp(prefix="paceline-"))
    reaper = processes.fork_reaper(scratch)
    agent = Agent(scratch, hook_files, reaper)
    try:
        agent.serve()
    finally:
        agent.link.drops_output = True
        agent.workers.end()
        agent.link.flush()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Other threads may be blocked on a dead connection forever.


class Agent:
    def __init__(self, scratch: Path, hook_files: dict[str, str], reaper: int) -> None:
        self.link = Link(self._answer)
        self.workers = Workers(scratch, hook_files, self.link.send)
        self._reaper = reaper
        self._signal: signal.Signals | None = None  # Not an Event, whose lock a signal handler could find held.
        self._outage_seconds = protocol.FIRST_OUTAGE_SECONDS
        self._stop_seconds = self._saving_seconds = 0.0
        self._peers: list[list[Any]] = []
        prober = network.Prober()
        self._services: dict[str, Callable[..., Any]] = {
            "make_folder": environment.make_folder,
            "prepare": partial(environment.prepare, scratch),
            "enter": environment.enter,
            "activate": environment.activate,
            "capacity": environment.capacity,
            "require_program": environment.require_program,
            "versions": environment.versions,
            "resources": environment.resources,
            "file_sizes": environment.file_sizes,
            "fingerprint": environment.fingerprint,
            "loopback": network.loopback,
            "listen": prober.listen,
            "reach": network.reach,
            "describe_network": network.describe_network,
            "round_trip": network.round_trip,
            "download_rate": network.download_rate,
            "stop_listening": prober.stop_listening,
            "claim_port": prober.claim_port,
            "survive_preemption": self.workers.survive_preemption,
            "set_outage_timeout": self._set_outage_timeout,
            "accept_connections": self.link.accept_connections,
            "prepare_to_stop": self._prepare_to_stop,
            "start": self.workers.start,
            "request_stop": self.workers.request_stop,
            "stop_status": self.workers.stop_status,
            "inspect": self.workers.inspect,
        }

    def serve(self) -> None:
        """Return when the job must end."""
        for number in processes.STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        self.link.open()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        while os.getppid() == self._reaper and not self.link.is_replaced:
            if self._signal:
                self._stop_for_signal(self._signal)
                return
            if self._has_lost_the_launcher():
                self._stop_without_launcher()
                return
            if self.link.is_closed:
                return
            time.sleep(0.1)

    def _set_outage_timeout(self, seconds: float) -> None:
        self._outage_seconds = seconds

    def _prepare_to_stop(self, stop_seconds: float, saving_seconds: float, peers: list[list[Any]]) -> None:
        """`peers` are addresses and ports on other hosts of the job, by which this one tells whether it is cut off."""
        self._stop_seconds, self._saving_seconds, self._peers = stop_seconds, saving_seconds, peers

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = self._signal or signal.Signals(number)

    def _has_lost_the_launcher(self) -> bool:
        return self.link.silent_seconds > self._outage_seconds + protocol.AGENT_MARGIN_SECONDS

    def _stop_for_signal(self, received: signal.Signals) -> None:
        """Stop the workers without waiting for the launcher, which a scheduler may have killed already."""
        is_preemption = self.workers.survives_preemption and received in processes.PREEMPTION_SIGNALS
        if is_preemption:
            self.link.send({"kind": "preemption", "signal": received.name})
        else:
            self.workers.stop_reporting()
            with suppress(OSError):
                os.write(2, f"its agent got {received.name}\n".encode())
        for is_running, overdue_seconds in self._wind_down(self._stop_seconds):
            is_alone = self.link.is_closed or self.link.silent_seconds > protocol.FIRST_OUTAGE_SECONDS
            # During a preemption, the launcher would stop waiting for every host if this one exited early.
            is_awaited = is_preemption and not is_alone
            serves = self.workers.serves_other_hosts() and overdue_seconds < _REMOTE_SAVING_SECONDS * is_alone
            if not (is_awaited or serves or (is_running and overdue_seconds < 0)):
                return

    def _stop_without_launcher(self) -> None:
        """Workers that reach the other hosts save after their step, however long it is. The others cannot finish it."""
        self.workers.stop_reporting()
        self.link.send({"kind": "timed_out"})
        self.workers.request_stop()
        can_save = all(network.answers(*peer) for peer in self._peers)
        for is_running, overdue_seconds in self._wind_down(self._saving_seconds if can_save else self._stop_seconds):
            is_needed = is_running or (can_save and self.workers.serves_other_hosts())
            if not is_needed or overdue_seconds >= 0 or (self.link.is_replaced and not can_save):
                return

    def _wind_down(self, seconds: float) -> Iterator[tuple[bool, float]]:
        """Keep yielding whether workers are still running, and how many seconds they are overdue."""
        self.link.drops_output = True  # A worker that is blocked cannot save.
        for status, overdue_seconds in self.workers.wind_down(seconds, self._saving_seconds):
            if os.getppid() != self._reaper:
                return
            yield status["running"], overdue_seconds

    def _answer(self, request: protocol.Message) -> None:
        reply = {"kind": "reply", "id": request["id"]}
        try:
            reply["result"] = self._services[request["service"]](**request["arguments"])
        except protocol.AgentError as error:
            reply["error"] = error.details
        except Exception as error:
            what = f"{request['service']} failed ({type(error).__name__}: {error})"
            reply["error"] = {"what": what, "fix": "Check the host's disks, permissions and limits.", "status": 1}
        self.link.send(reply)

    def _send_heartbeats(self) -> None:
        while True:
            self.link.send({"kind": "heartbeat"})
            for _ in range(round(protocol.HEARTBEAT_SECONDS / _TICK_SECONDS)):
                time.sleep(_TICK_SECONDS)
                self.workers.poll()
