"""The launcher's connection to the agent in one pod, whose messages it reads from the pod's log."""

import asyncio
import math
import re
import signal
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any

from paceline.errors import InputError
from paceline.launch.agent import pod_output, protocol
from paceline.launch.channel import HostError
from paceline.launch.hosts import Host
from paceline.launch.platforms.kubernetes.kubectl import CALL_SECONDS, Kubectl, KubectlError
from paceline.launch.platforms.kubernetes.manifests import CONTAINER, in_pod
from paceline.launch.platforms.kubernetes.pod_state import PodState, Termination
from paceline.runtime.ranks import RankInfo, ServerInfo, read_rank_info

_RETRY_SECONDS = 1.0
_FAILURES_BEFORE_WARNING = 5
_DUMP_SECONDS = 10.0
_NO_AGENT = re.compile(r".*(No module named '?paceline|executable file.*not found|exec format error).*")
_IMAGE_FIX = "The image needs python3 with this version of paceline. Build one from paceline's Dockerfile."


class PodConnection:
    """Stands in for an `AgentConnection`, and answers the supervisor's calls from what the agent has logged."""

    def __init__(
        self,
        host: Host,
        places: Iterable[RankInfo | ServerInfo],
        kubectl: Kubectl,
        notify: Callable[[str], None],
        terminate: Callable[[], Awaitable[None]],
    ) -> None:
        self.host = host
        self.on_event: Callable[[protocol.Message], None] = lambda event: None
        self.failure: BaseException | None = None
        self.state = PodState()
        self.is_gone = False
        self.is_done = False
        self.has_started = False
        self.obstacle = ""
        """Why it cannot reach the first pod."""
        self.file_count: int | None = None
        """How many files its workers left outside its volumes, once they have ended."""
        self._has_failed = False
        self._places = set(places)
        self._running = set(self._places)
        self._kubectl, self._notify, self._terminate = kubectl, notify, terminate
        self._last_heard = -math.inf
        self._last_line, self._last_time = 0, 0
        self._stray_lines: dict[str, None] = {}
        self._dumps: dict[RankInfo | ServerInfo, protocol.Message] = {}
        self._is_saving = False

    @property
    def silent_seconds(self) -> float:
        """How overdue its heartbeat is.

        Silence alone never marks a pod as lost, because a job can outlive a broken log.
        """
        overdue = time.monotonic() - self._last_heard - pod_output.HEARTBEAT_SECONDS if self.has_started else math.inf
        return 0 if self.is_done else max(overdue, 0)

    @property
    def has_workers(self) -> bool:
        return self.file_count is None and any(isinstance(place, RankInfo) for place in self._running)

    @property
    def has_succeeded(self) -> bool:
        return not (self._running or self._has_failed)

    @property
    def may_have_files(self) -> bool:
        return self.has_started and self.file_count != 0 and not (self.is_gone or self.state.termination)

    @property
    def may_log_more(self) -> bool:
        return not self.state.is_pending and self.file_count is None

    async def call(self, service: str, timeout_seconds: float = 30, **arguments: Any) -> Any:
        match service:
            case "request_stop":
                return await self._terminate()
            case "stop_status":
                running = self.has_workers and not (self.state.is_pending or self.is_done)
                return {"running": running, "saving": running and self._is_saving}
            case "inspect":
                deadline = time.monotonic() + _DUMP_SECONDS
                while arguments["place"] not in self._dumps and time.monotonic() < deadline:
                    await asyncio.sleep(0.1)
                return self._dumps.get(arguments["place"], {"stopped": False, "stack": ""})
        raise NotImplementedError(service)

    async def follow(self) -> None:
        """Pass on all that the pod reports, from its start to its end."""
        while self.state.is_pending and not self.is_gone:
            await asyncio.sleep(0.05)
        failures = 0
        while not self.is_gone:
            had_ended = self.state.termination is not None
            try:
                await self._read_log()
                failures = 0
            except KubectlError as error:
                failures += 1
                if failures == _FAILURES_BEFORE_WARNING:
                    self.has_started |= not self._last_line  # Without a log, assume that it has started.
                    self._notify(f"warning: cannot read the log of {self.host} ({error}). Its workers continue.")
            self._last_heard = -math.inf
            if had_ended or not self._running:
                break
            await asyncio.sleep(_RETRY_SECONDS * (1 if failures <= _FAILURES_BEFORE_WARNING else 5))
        if (termination := self.state.termination) and not self.state.is_deleted:
            self._conclude(termination)
        self.is_done = True

    async def _read_log(self) -> None:
        arguments = ["logs", self.state.name, f"--container={CONTAINER}", "--follow"]
        if self._last_line:
            arguments.append(f"--since-time={datetime.fromtimestamp(self._last_time - 1, UTC):%FT%TZ}")
        async with aclosing(self._kubectl.lines(*arguments, timeout_seconds=3 * pod_output.HEARTBEAT_SECONDS)) as lines:
            async for line in lines:
                if (message := _decode(line)) and message.get("line", 0) > self._last_line + 1:
                    await self._read_rotated(message["line"])
                self._take(line)

    async def _read_rotated(self, next_line: int) -> None:
        """The node keeps only the end of a log, so the lines that it has dropped come from the agent's own copy."""
        arguments = "exec", *in_pod(self.state.name, "lines", str(self._last_line + 1), str(next_line))
        with suppress(KubectlError):  # Then `_take` warns of the gap.
            async with aclosing(self._kubectl.lines(*arguments, timeout_seconds=CALL_SECONDS)) as lines:
                async for line in lines:
                    self._take(line)

    def _take(self, line: bytes) -> None:
        if not (message := _decode(line)):
            # Output of Python or of the container runtime.
            self._stray_lines[line.decode(errors="replace").strip()] = None
            return
        if message["format"] != pod_output.FORMAT:
            raise HostError(self.host, "it has a different version of paceline", _IMAGE_FIX, InputError.status)
        if message["line"] <= self._last_line:
            return
        if message["line"] > self._last_line + 1:
            self._notify(
                f"warning: some output of {self.host} is missing: Kubernetes no longer had that part of its log."
            )
            self.has_started |= message["kind"] not in ("waiting", "heartbeat")
        self._last_line, self._last_time, self._last_heard = message["line"], message["time"], time.monotonic()
        match message["kind"]:
            case "waiting":
                self.obstacle = message["obstacle"]
            case "started":
                self.has_started = True
            case "saving":
                self._is_saving = message["saving"]
            case "stack_dump":
                self._dumps[read_rank_info(message["place"])] = message["stack_dump"]
            case "ended":
                self.file_count = message["files"]
                if message["status"] is not None:  # The pod may now wait, so its own status would not come.
                    self._conclude(Termination(message["status"], "", ""))
            case "error":
                raise HostError(self.host, **message["error"])
            case "output" | "status" | "split" | "exit":
                self._pass_on(message)

    def _pass_on(self, event: protocol.Message) -> None:
        if (place := read_rank_info(event["place"])) not in self._places:
            return  # It is a part of a worker whose split is missing from the log.
        parts = set(map(read_rank_info, event.get("parts", [])))
        self._places |= parts
        self._running |= parts
        if event["kind"] == "status":
            self._dumps.pop(place, None)  # It has moved on.
        elif event["kind"] == "exit":
            self._running.discard(place)
            self._has_failed |= bool(event["returncode"])
        self.on_event(event)

    def _conclude(self, termination: Termination) -> None:
        """Use the pod's exit status for the workers whose exit is not in its log."""
        if not self._running:
            return
        for line in termination.message.encode().splitlines():
            self._take(line)
        stray = "\n".join(line for line in self._stray_lines if not line.endswith("}"))
        if not self._last_line and (cause := _NO_AGENT.search(stray)):
            raise HostError(self.host, f"cannot start the agent ({cause[0]})", _IMAGE_FIX, InputError.status)
        self.has_started = True
        out_of_memory = termination.reason == "OOMKilled"
        returncode = -signal.SIGKILL if out_of_memory else termination.status
        for place in sorted(self._running):
            self._pass_on(
                {"kind": "output", "place": place, "stream": "stderr", "data": protocol.pack_bytes(stray.encode())}
            )
            self._pass_on({"kind": "exit", "place": place, "returncode": returncode, "out_of_memory": out_of_memory})
            stray = ""


def _decode(line: bytes) -> protocol.Message | None:
    with suppress(ValueError):
        if line.startswith(b'{"format"'):
            return protocol.decode(line)
    return None
