"""The agent's main loop: answer the launcher's calls until the job is over, then end every process that was started.

Normally the launcher stops a job. If the agent gets a signal or loses the launcher, it lets its workers save by itself.
"""

from __future__ import annotations

import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from paceline.launch.agent import environment, network, processes, protocol
from paceline.launch.agent.workers import Workers

_TICK_SECONDS = 0.25
_QUEUED_MESSAGES = 8
_REMOTE_SAVING_SECONDS = 300.0  # How long servers keep running for a checkpoint that other hosts may be writing.


def main(sitehook_source: str) -> None:
    scratch = Path(tempfile.mkdtemp(prefix="paceline-"))
    reaper = processes.fork_reaper(scratch)
    agent = Agent(scratch, sitehook_source, reaper)
    try:
        agent.serve()
    finally:
        agent.workers.end()
        agent.flush()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Other threads may be blocked on a dead connection forever.


class Agent:
    def __init__(self, scratch: Path, sitehook_source: str, reaper: int) -> None:
        self.workers = Workers(scratch, sitehook_source, self._send)
        self._reaper = reaper
        self._outgoing: queue.Queue[bytes] = queue.Queue(_QUEUED_MESSAGES)
        self._signal: signal.Signals | None = None  # Not an Event, whose lock a signal handler could find held.
        self._disconnected = False
        self._stop_seconds = self._saving_seconds = 0.0
        self._last_heard = time.monotonic()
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
            "round_trip": network.round_trip,
            "download_rate": network.download_rate,
            "stop_listening": prober.stop_listening,
            "claim_port": prober.claim_port,
            "survive_preemption": self.workers.survive_preemption,
            "set_stop_timeouts": self._set_stop_timeouts,
            "start": self.workers.start,
            "request_stop": self.workers.request_stop,
            "stop_status": self.workers.stop_status,
            "inspect": self.workers.inspect,
        }

    def serve(self) -> None:
        """Return when the job must end. This thread never sends, so a blocked connection cannot hold it up."""
        for number in processes.STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        os.write(1, b"\n" + protocol.READY_LINE)
        for task in self._listen, self._write, self._send_heartbeats:
            threading.Thread(target=task, daemon=True).start()
        while os.getppid() == self._reaper:
            if self._signal or self._is_launcher_silent():
                self._stop_workers()
                return
            if self._disconnected:
                return
            time.sleep(0.1)

    def flush(self) -> None:
        """Wait briefly for the last messages to be sent."""
        waiter = threading.Thread(target=self._outgoing.join, daemon=True)
        waiter.start()
        waiter.join(0.5)

    def _set_stop_timeouts(self, stop_seconds: float, saving_seconds: float) -> None:
        self._stop_seconds, self._saving_seconds = stop_seconds, saving_seconds

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = self._signal or signal.Signals(number)

    def _is_launcher_silent(self, seconds: float = protocol.AGENT_TIMEOUT_SECONDS) -> bool:
        return time.monotonic() - self._last_heard > seconds

    def _stop_workers(self) -> None:
        """Stop the workers without waiting for the launcher, which a scheduler may have killed already."""
        is_preemption = self.workers.survives_preemption and self._signal in processes.PREEMPTION_SIGNALS
        if self._signal and is_preemption:
            warning = {"kind": "preemption", "signal": self._signal.name}
            threading.Thread(target=self._send, args=[warning], daemon=True).start()
        else:
            self.workers.stop_reporting()
            silence = f"heard nothing from the launcher for {protocol.AGENT_TIMEOUT_SECONDS:g} s"
            with suppress(OSError):
                os.write(2, f"its agent {f'got {self._signal.name}' if self._signal else silence}\n".encode())
        for status, overdue_seconds in self.workers.wind_down(self._stop_seconds, self._saving_seconds):
            is_alone = self._disconnected or self._is_launcher_silent()
            # During a preemption, the launcher would stop waiting for every host if this one exited early.
            is_awaited = is_preemption and not is_alone
            serves = self.workers.serves_other_hosts() and overdue_seconds < _REMOTE_SAVING_SECONDS * is_alone
            is_needed = is_awaited or serves or (status["running"] and overdue_seconds < 0)
            if not is_needed or os.getppid() != self._reaper:
                return

    def _listen(self) -> None:
        with suppress(ValueError):  # The launcher died in the middle of a line.
            for line in sys.stdin.buffer:
                self._last_heard = time.monotonic()
                message = protocol.decode(line)
                if message["kind"] == "request":
                    threading.Thread(target=self._answer, args=[message], daemon=True).start()
        self._disconnected = True

    def _answer(self, request: protocol.Message) -> None:
        reply = {"kind": "reply", "id": request["id"]}
        try:
            reply["result"] = self._services[request["service"]](**request["arguments"])
        except protocol.AgentError as error:
            reply["error"] = error.details
        except Exception as error:
            what = f"{request['service']} failed ({type(error).__name__}: {error})"
            reply["error"] = {"what": what, "fix": "Check the host's disks, permissions and limits.", "status": 1}
        self._send(reply)

    def _send_heartbeats(self) -> None:
        while True:
            self._send({"kind": "heartbeat"})
            for _ in range(round(protocol.HEARTBEAT_SECONDS / _TICK_SECONDS)):
                time.sleep(_TICK_SECONDS)
                self.workers.poll()

    def _send(self, message: protocol.Message) -> None:
        """Block while the launcher is slow. If it has gone, drop the message, since a blocked worker cannot save."""
        line = protocol.encode(message)
        while True:
            try:
                self._outgoing.put(line, timeout=0.05)
                return
            except queue.Full:
                # After a signal there is little time to spare.
                if self._is_launcher_silent() or (self._signal and self._is_launcher_silent(protocol.GRACE_SECONDS)):
                    return

    def _write(self) -> None:
        while True:
            with suppress(OSError):
                sys.stdout.buffer.write(self._outgoing.get())
                sys.stdout.buffer.flush()
            self._outgoing.task_done()
