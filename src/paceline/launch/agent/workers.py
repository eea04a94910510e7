"""A host's workers and servers: starting them, relaying their output, and reporting how they are doing."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from paceline import telemetry
from paceline.launch.agent import processes, protocol
from paceline.runtime import sitehook
from paceline.runtime.ranks import RANK_VARIABLES, RankInfo, ServerInfo, read_rank_info, torchrun_variables

# A worker writes the first file to be replaced by several ranks. The agent writes the second when they have succeeded.
SPLIT_REQUEST = "split"
SPLIT_DONE = "split-done"


class Workers:
    def __init__(self, scratch: Path, hook_files: dict[str, str], send: Callable[[protocol.Message], None]) -> None:
        self.survives_preemption = False
        self._scratch = scratch
        self._send = send
        self._workers: list[Worker] = []
        self._asked_to_stop: set[int] = set()
        self._asking = threading.Lock()
        self._sends_status = True
        self._starting = threading.Lock()
        self._hook_folder = scratch / "site"
        self._hook_folder.mkdir()
        for name, source in hook_files.items():
            (self._hook_folder / name).write_text(source)

    def survive_preemption(self) -> None:
        """A scheduler may signal every process. Those started from now on ignore that, if a checkpoint needs them."""
        self.survives_preemption = True

    def start(self, command: list[str], places: list[list[int]], variables: dict[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if not RANK_VARIABLES.fullmatch(name)}
        variables = {"PYTHONUNBUFFERED": "1", **inherited, **variables}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self._hook_folder), variables.get("PYTHONPATH")]))
        for place in places:
            self._start_one(command, read_rank_info(place), variables, None)

    def poll(self) -> None:
        with self._starting:  # A child that is not on the list yet would be mistaken for an orphan.
            if self._workers:
                processes.reap_orphans({w.process.pid for w in self._workers if w.process.returncode is None})
        for worker in list(self._workers):
            if worker.process.returncode is not None:
                continue
            worker.send_status()
            if worker.parts and all(part.succeeded for part in worker.parts):
                worker.parts.clear()
                (worker.folder / SPLIT_DONE).touch()
            if (worker.folder / SPLIT_REQUEST).exists():
                self._split(worker)

    def inspect(self, place: list[int], resume: bool) -> protocol.Message:
        return next(worker for worker in reversed(self._workers) if worker.place == RankInfo(*place)).inspect(resume)

    def inspect_all(self) -> list[tuple[RankInfo | ServerInfo, protocol.Message]]:
        running = [worker for worker in self._workers if worker.process.returncode is None]
        return [
            (worker.place, worker.inspect(resume=False)) for worker in running if isinstance(worker.place, RankInfo)
        ]

    def request_stop(self) -> None:
        """Send SIGTERM to each worker and its wrapper script, but not to loaders or servers, which it needs to save.

        No process is signalled twice, because many scripts exit without saving on a second signal. The wrapper goes
        first, since it might exit with its worker before its own signal came.
        """
        pids: dict[int, None] = {}
        for worker in list(self._workers):
            if isinstance(worker.place, RankInfo):
                # It may have exited already.
                wrapper = worker.process.pid if worker.process.returncode is None else None
                pids |= dict.fromkeys(filter(None, [wrapper, sitehook.living_pid(worker.folder / "pid")]))
        with self._asking:
            unasked = [pid for pid in pids if pid not in self._asked_to_stop]
            self._asked_to_stop = self._asked_to_stop.union(unasked)
        for pid in unasked:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)

    def stop_status(self) -> protocol.Message:
        """Whether a worker that `request_stop` signalled is still running, and whether it is writing a checkpoint."""
        running = any(
            processes.state_and_parent(pid)[0] not in ("", "Z") and not processes.ignores(pid, signal.SIGTERM)
            for pid in self._asked_to_stop
        )
        return {"running": running, "saving": running and any(self._scratch.glob(f"*/{sitehook.SAVING_PREFIX}*"))}

    def wind_down(self, stop_seconds: float, saving_seconds: float) -> Iterator[tuple[protocol.Message, float]]:
        """Ask the workers to stop, and keep yielding their `stop_status` and how many seconds they are overdue."""
        self.request_stop()
        deadline = protocol.StopDeadline(stop_seconds, saving_seconds)
        while True:
            status = self.stop_status()
            yield status, deadline.overdue_seconds(status["saving"])
            time.sleep(0.1)

    def serves_other_hosts(self) -> bool:
        """Whether workers elsewhere may need a server here in order to save. It exits by itself once they have left."""
        places = [worker.place for worker in self._workers]
        has_all_workers = any(isinstance(p, RankInfo) and p.local_world_size == p.world_size for p in places)
        servers = [worker for worker in self._workers if isinstance(worker.place, ServerInfo)]
        return not has_all_workers and any(server.process.returncode is None for server in servers)

    def stop_reporting(self) -> None:
        """Pass on only output. A worker that the agent itself ends has not failed, and must not be blamed."""
        self._sends_status = False

    def end(self) -> None:
        self.stop_reporting()
        for worker in self._workers:
            if self.survives_preemption and isinstance(worker.place, ServerInfo):
                worker.process.kill()  # It ignores SIGTERM.
        processes.end_descendants([worker.process.pid for worker in self._workers])
        deadline = time.monotonic() + 0.5
        for worker in self._workers:
            worker.relay.join(max(0, deadline - time.monotonic()))

    def _start_one(
        self, command: list[str], place: RankInfo | ServerInfo, variables: dict[str, str], cwd: str | None
    ) -> Worker:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        variables = {**variables, **place.variables(), sitehook.FOLDER_VARIABLE: str(folder)}
        if isinstance(place, RankInfo):
            variables = {**_torchrun_defaults(place), **variables, "TORCHELASTIC_ERROR_FILE": f"{folder}/error.json"}
        if self.survives_preemption:
            ignored = "USR1 USR2" if isinstance(place, RankInfo) else "USR1 USR2 TERM"
            command = ["sh", "-c", f'trap "" {ignored}; exec "$@"', "sh", *command]
        with self._starting:
            self._workers.append(Worker(command, place, variables, cwd, folder, self._tell))
            return self._workers[-1]

    def _split(self, worker: Worker) -> None:
        request = json.loads((worker.folder / SPLIT_REQUEST).read_text())
        (worker.folder / SPLIT_REQUEST).unlink()
        assert isinstance(worker.place, RankInfo)
        places = worker.place.split(request["count"])
        self._send({"kind": "split", "place": worker.place, "parts": places})
        try:
            for place in places:
                worker.parts.append(self._start_one(request["command"], place, request["variables"], request["cwd"]))
        except protocol.AgentError as error:
            self._send({"kind": "error", "error": error.details})

    def _tell(self, message: protocol.Message) -> None:
        if message["kind"] == "output" or self._sends_status:
            self._send(message)


class Worker:
    def __init__(
        self,
        command: list[str],
        place: RankInfo | ServerInfo,
        variables: dict[str, str],
        cwd: str | None,
        folder: Path,
        send: Callable[[protocol.Message], None],
    ) -> None:
        self.place = place
        self.folder = folder
        self.parts: list[Worker] = []
        self.succeeded = False
        self._send = send
        self._sent_status: protocol.Message = {}
        self._status_lock = threading.Lock()
        self._memory_kills = _count_memory_kills()
        (stdout, stdout_writer), (stderr, stderr_writer) = os.pipe(), os.pipe()
        hangup_pipe, _held_until_the_agent_dies = os.pipe()
        try:
            self.process = subprocess.Popen(
                command,
                env=variables,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout_writer,
                stderr=stderr_writer,
                pass_fds=[hangup_pipe],
                start_new_session=True,
            )
        except OSError as error:
            raise protocol.AgentError(
                f"cannot start {command[0]!r} ({error.strerror})", "Check the command."
            ) from error
        processes.kill_group_on_hangup(hangup_pipe, self.process.pid)
        for descriptor in stdout_writer, stderr_writer, hangup_pipe:
            os.close(descriptor)
        self._pipes = {stdout: "stdout", stderr: "stderr"}
        self.relay = threading.Thread(target=self._relay, daemon=True)
        self.relay.start()

    @property
    def pid(self) -> int:
        """The id of the training process, which may run under a wrapper script."""
        return sitehook.living_pid(self.folder / "pid") or self.process.pid

    @property
    def is_frozen(self) -> bool:
        return processes.state_and_parent(self.pid)[0] in ("T", "t")

    def send_status(self) -> None:
        """Tell the launcher how far the worker has come, if that has changed."""
        with self._status_lock:
            steps, progress = telemetry.read_published(self.folder)
            status = {
                "steps": steps,
                "progress": progress,
                "collectives": int(self._read("collectives") or 0),
                "subgroups": (self.folder / "subgroups").exists(),
                "raised": sitehook.living_pid(self.folder / "raised") is not None,
                "peer_lost": (self.folder / sitehook.PEER_LOST_FILE).exists(),
                "built_ddp": (self.folder / sitehook.DDP_BUILT_FILE).exists(),
                "handles_sigterm": processes.handles(self.pid, signal.SIGTERM),
                "saves_when_stopped": (self.folder / sitehook.SAVES_WHEN_STOPPED_FILE).exists(),
                "frozen": self.is_frozen,
                "exited": self.process.returncode is not None,
            }
            if status != self._sent_status:
                self._sent_status = status
                self._send({"kind": "status", "place": self.place, **status})

    def inspect(self, resume: bool) -> protocol.Message:
        """Dump the worker's stack.

        A worker that a signal has stopped can write one only if `resume` lets it run again.
        """
        pid, stopped = self.pid, self.is_frozen
        if stopped and not resume:
            return {"stopped": True, "stack": ""}
        earlier = self._read("stack")
        with suppress(ProcessLookupError):
            os.kill(pid, sitehook.STACK_SIGNAL)
            if stopped:
                os.kill(pid, signal.SIGCONT)
        time.sleep(0.5)
        paths = sorted(set(self._read(sitehook.COMMUNICATION_FILE).splitlines()))
        return {"stopped": stopped, "stack": self._read("stack")[len(earlier) :], "communication_paths": paths}

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def _relay(self) -> None:
        # The worker's children can keep the pipes open after it has exited.
        while self._pipes and self.process.poll() is None:
            self._relay_ready(0.1)
        returncode = self.process.wait()
        self._relay_ready(0)
        self.send_status()
        out_of_memory = returncode == -signal.SIGKILL and _count_memory_kills() > self._memory_kills
        self._send({"kind": "exit", "place": self.place, "returncode": returncode, "out_of_memory": out_of_memory})
        self.succeeded = returncode == 0
        while self._pipes:
            self._relay_ready(60)

    def _relay_ready(self, timeout_seconds: float) -> None:
        poller = select.poll()
        for pipe in self._pipes:
            poller.register(pipe, select.POLLIN)
        for pipe, _ in poller.poll(timeout_seconds * 1000):
            if data := os.read(pipe, 1 << 20):  # All that a pipe can hold.
                stream = self._pipes[pipe]
                self._send({"kind": "output", "place": self.place, "stream": stream, "data": protocol.pack_bytes(data)})
            else:
                del self._pipes[pipe]
                os.close(pipe)


def _torchrun_defaults(place: RankInfo) -> dict[str, str]:
    """torchrun's variables for a worker whose launcher gave none, as in a pod or under srun.

    All hosts are assumed to be alike.
    """
    host_rank, hosts = place.rank // place.local_world_size, -(-place.world_size // place.local_world_size)
    restart = int(os.environ.get("PACELINE_RESTART", "0"))
    # Streams that share one of a GPU's queues start in order, so with CUDA's 8, forward might wait for the exchange.
    for_gpus = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    return {**torchrun_variables(host_rank, hosts, restart), **for_gpus}


def _count_memory_kills() -> int:
    with suppress(OSError, KeyError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["oom_kill"])
    return 0
