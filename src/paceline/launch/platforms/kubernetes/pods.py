"""The launcher's view of a job's pods: their agents' logs, and what only Kubernetes can report of them."""

import asyncio
import json
import math
import re
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from paceline.errors import InputError, PacelineError
from paceline.launch import outages
from paceline.launch.agent import pod_output, protocol
from paceline.launch.channel import HostError
from paceline.launch.connection import error_with_status
from paceline.launch.hosts import Host
from paceline.launch.platforms.kubernetes.kubectl import CALL_SECONDS, Kubectl, KubectlError
from paceline.launch.platforms.kubernetes.manifests import CONTAINER, RENDEZVOUS_SECONDS, Manifests, Object, in_pod
from paceline.runtime.ranks import RankInfo, ServerInfo, read_rank_info
from paceline.text import format_list

DELETED = "it was deleted"

_PULL_FIX = (
    "Check --image, push it where the nodes can pull it, and give the namespace's account a pull secret if need be."
)
# Why a container may wait, and will go on waiting, with what to do about each.
_PERMANENT_ERRORS = {
    "ErrImageNeverPull": _PULL_FIX,
    "InvalidImageName": "Correct --image.",
    "CreateContainerConfigError": "The image must name a user other than root by number, as `USER 1000` does.",
    "CreateContainerError": "Check the image and the volumes.",
}
# Other failures of a pull, such as a rate limit or a timeout, pass when the kubelet tries again.
_REFUSED_PULL = re.compile(
    r"not ?found|(manifest|name) unknown|does not exist|no match for platform"
    r"|unauthorized|forbidden|denied|no basic auth",
    re.IGNORECASE,
)

_RETRY_SECONDS = 1.0
_FAILURES_BEFORE_WARNING = 5
_DUMP_SECONDS = 10.0
_NO_AGENT = re.compile(r".*(No module named '?paceline|executable file.*not found|exec format error).*")
_IMAGE_FIX = "The image needs python3 with this version of paceline. Build one from paceline's Dockerfile."

PERMANENT_ERROR_SECONDS = 20.0  # Long enough for the kubelet's second try at an image.

_WATCH_SECONDS = 120
_EVENT_SECONDS = 2.0
_UNEXPLAINED_WAIT_SECONDS = 15.0  # A wait for which Kubernetes gives no reason is not worth a line until then.
_TICK_SECONDS = 0.1
_PENDING_FIX = "Ask for less, make room, or raise --pending-timeout."


class Termination(NamedTuple):
    status: int
    reason: str
    message: str
    """The end of its log, or why the container could not start."""


class PodState:
    """A pod as last seen, or as it is before its Job has made it."""

    def __init__(self, pod: Object | None = None) -> None:
        pod = pod or {}
        self.name: str = pod.get("metadata", {}).get("name", "")
        self.node: str = pod.get("spec", {}).get("nodeName", "")
        self.is_deleted = "deletionTimestamp" in pod.get("metadata", {})
        self._status: Object = pod.get("status", {})
        self._conditions = {condition["type"]: condition for condition in self._status.get("conditions", [])}
        # A service mesh may have added containers of its own.
        own: Object = next(
            (entry for entry in self._status.get("containerStatuses", []) if entry["name"] == CONTAINER), {}
        )
        self._container: Object = own.get("state", {})
        self.image_digest: str = own.get("imageID", "").partition("@")[2]
        """Empty until the image is there, and for one that came from no registry."""

    @property
    def is_pending(self) -> bool:
        return self._status.get("phase") in (None, "Pending")

    @property
    def is_unreachable(self) -> bool:
        """Having no probe, a container that runs is unready only if its node has stopped reporting."""
        return "running" in self._container and self._conditions.get("Ready", {}).get("status") == "False"

    @property
    def obstacle(self) -> str:
        """What keeps it pending, if that is known."""
        scheduling, waiting = self._conditions.get("PodScheduled", {}), self._container.get("waiting", {})
        return explain(scheduling if scheduling.get("status") == "False" else waiting if "message" in waiting else {})

    @property
    def fix(self) -> str | None:
        """What the user must do, if waiting will not help."""
        waiting = self._container.get("waiting", {})
        if waiting.get("reason") in ("ErrImagePull", "ImagePullBackOff"):
            return _PULL_FIX if _REFUSED_PULL.search(waiting.get("message", "")) else None
        return _PERMANENT_ERRORS.get(waiting.get("reason"))

    @property
    def only_backs_off(self) -> bool:
        """Between two pulls, older kubelets do not repeat why the last one failed."""
        return self._container.get("waiting", {}).get("reason") == "ImagePullBackOff" and not self.fix

    @property
    def disruption(self) -> str:
        """Why it was taken away, if it was."""
        if (target := self._conditions.get("DisruptionTarget", {})).get("status") == "True":
            return explain(target)
        if self._status.get("phase") == "Failed" and "reason" in self._status:
            return explain(self._status)
        return DELETED if self.is_deleted else ""

    @property
    def termination(self) -> Termination | None:
        if ended := self._container.get("terminated"):
            return Termination(ended["exitCode"], ended.get("reason", ""), ended.get("message", ""))
        return {"Succeeded": Termination(0, "", ""), "Failed": Termination(1, "", "")}.get(
            self._status.get("phase", "")
        )


def explain(item: Object) -> str:
    """Conditions, states and events all have a reason and a message."""
    return ": ".join(filter(None, [item.get("reason"), item.get("message")])).strip().rstrip(".")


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


class PodWatcher:
    def __init__(
        self,
        kubectl: Kubectl,
        manifests: Manifests,
        agents: list[PodConnection],
        notify: Callable[[str], None],
        on_disruption: Callable[[str], None],
    ) -> None:
        self.is_ending = False
        """Whether the job is ending, so that the deletion of a pod is expected."""
        self._kubectl, self._manifests, self._notify = kubectl, manifests, notify
        self._on_disruption = on_disruption
        self._agents = {agent.host.name: agent for agent in agents}
        self._failed_jobs: set[str] = set()
        self._warnings: dict[str, str] = {}
        self._notified: set[str] = set()

    async def follow_pods(self) -> None:
        """Keep each pod's state up to date until cancelled. The order of the changes separates cause from effect."""
        path = f"{self._kubectl.path('pods')}?labelSelector={self._manifests.selector}"
        while True:
            try:
                listing = await asyncio.to_thread(self._kubectl.read, path)
                self._catch_up(listing["items"])
                since = listing["metadata"]["resourceVersion"]
                watch = f"{path}&watch=true&resourceVersion={since}&timeoutSeconds={_WATCH_SECONDS}"
                changes = self._kubectl.lines("get", "--raw", watch, timeout_seconds=_WATCH_SECONDS + 10)
                async with aclosing(changes):
                    async for change in changes:
                        if (event := json.loads(change))["type"] != "ERROR":
                            self._note(event["object"], is_gone=event["type"] == "DELETED")
            except KubectlError as error:
                self._notify_once(f"warning: cannot reach the cluster ({error}). The job continues; retrying.")
                await asyncio.sleep(2)

    async def await_containers(self) -> None:
        """Return once every pod runs the same image, or raise with the reason why one does not."""
        await self._await_no_pending()
        hosts = defaultdict(list)
        for agent in self._agents.values():
            if agent.state.image_digest:
                hosts[agent.state.image_digest].append(agent.host)
        if len(hosts) > 1 and not (settings := self._manifests.settings).has_digest:
            found = "; ".join(f"{digest} in {format_list(same, most=3)}" for digest, same in hosts.items())
            raise InputError(
                f"the pods have different images for {settings.image} ({found}). "
                "Launch again, or give --image with a digest, as NAME@sha256:DIGEST."
            )

    async def await_workers(self) -> None:
        """Return once every pod's workers have started, or raise with the reason why they have not."""
        deadline = time.monotonic() + RENDEZVOUS_SECONDS
        while waiting := [agent for agent in self._agents.values() if not (agent.has_started or agent.is_done)]:
            blocked = [agent for agent in waiting if agent.obstacle]
            if blocked and time.monotonic() > deadline:
                raise PacelineError(
                    f"{format_list([agent.host for agent in blocked])}: {blocked[0].obstacle}. "
                    "Check the cluster's DNS, and that its network policies allow all TCP between the job's pods."
                )
            await asyncio.sleep(_TICK_SECONDS)

    async def watch_nodes(self) -> None:
        """Name a node that stops reporting, and raise once it has done so for the job's outage timeout."""
        limit_seconds = self._manifests.job_spec.outage_seconds
        reachable_at = dict.fromkeys(self._agents.values(), time.monotonic())
        while True:
            await asyncio.sleep(1)
            for agent in reachable_at:
                if not agent.state.is_unreachable or agent.silent_seconds < outages.WARNING_SECONDS:
                    reachable_at[agent] = time.monotonic()
                    continue
                self._notify_once(
                    f"warning: the node of {agent.host} has stopped reporting. Waiting up to {limit_seconds:g} s."
                )
                if time.monotonic() - reachable_at[agent] > limit_seconds:
                    raise PacelineError(
                        f"{agent.host}: lost this pod (its node has stopped reporting). "
                        f"See `kubectl describe node {agent.state.node}`."
                    )

    def _catch_up(self, pods: list[Object]) -> None:
        # With no order to go by, a pod that failed or was evicted explains those that were only deleted.
        for pod in sorted(pods, key=lambda pod: PodState(pod).disruption == DELETED):
            self._note(pod, is_gone=False)
        names = {pod["metadata"]["name"] for pod in pods}
        for agent in self._agents.values():
            if agent.state.name and agent.state.name not in names:
                self._update(agent, agent.state, is_gone=True)

    def _note(self, pod: Object, is_gone: bool) -> None:
        agent = self._agents[pod["spec"]["hostname"]]
        if agent.state.name in ("", pod["metadata"]["name"]):
            self._update(agent, PodState(pod), is_gone)

    def _update(self, agent: PodConnection, state: PodState, is_gone: bool) -> None:
        agent.is_gone = is_gone
        if agent.state.termination:
            return  # What becomes of it afterwards has no bearing on the job.
        if state.only_backs_off and agent.state.fix and not state.disruption and not is_gone:
            return  # The reason that was last given still stands.
        agent.state = state
        state.is_deleted |= is_gone
        if state.disruption and not self.is_ending and _job_of(agent) not in self._failed_jobs:
            self.is_ending = True
            where = f" on {state.node}" if state.node else ""
            fix = "Resume the run, or let --max-restarts do that."
            self._on_disruption(f"{agent.host}: lost this pod{where} ({state.disruption}). {fix}")
        if state.termination and state.termination.status:  # Its Job will delete its other pods.
            self._failed_jobs.add(_job_of(agent))

    async def _await_no_pending(self) -> None:
        seconds = self._manifests.settings.pending_seconds
        began = read_events_at = time.monotonic()
        stuck_since = math.inf
        while pending := [agent for agent in self._agents.values() if agent.state.is_pending]:
            now = time.monotonic()
            if now - read_events_at > _EVENT_SECONDS or now - began > seconds:
                read_events_at = now
                await self._read_warnings()
                for obstacle, hosts in self._obstacles(pending).items():
                    if ": " in obstacle or now - began > _UNEXPLAINED_WAIT_SECONDS:
                        self._notify_once(f"waiting for {hosts} ({obstacle})", key=obstacle.partition(":")[0])
            stuck = [agent for agent in pending if agent.state.fix]
            stuck_since = min(stuck_since, now) if stuck else math.inf
            if stuck and (now - stuck_since > PERMANENT_ERROR_SECONDS or now - began > seconds):
                obstacle, hosts = next(iter(self._obstacles(stuck).items()))
                raise error_with_status(f"{hosts}: cannot start ({obstacle}). {stuck[0].state.fix}", InputError.status)
            if now - began > seconds and (obstacles := self._obstacles(pending)):
                lines = [f"{hosts}: still pending after {seconds:g} s ({why})." for why, hosts in obstacles.items()]
                raise PacelineError("\n".join(lines) + f" {_PENDING_FIX}")
            await asyncio.sleep(_TICK_SECONDS)

    async def _read_warnings(self) -> None:
        """Only events tell of a volume that does not mount, or of a pod that its Job may not make."""
        path = f"{self._kubectl.path('events')}?fieldSelector=type=Warning"
        for event in await asyncio.to_thread(self._kubectl.list_if_allowed, path) or []:
            if (name := event["involvedObject"].get("name", "")).startswith(self._manifests.name):
                self._warnings[name] = explain(event)

    def _obstacles(self, agents: list[PodConnection]) -> dict[str, str]:
        """Each reason for a wait, and the pods that it applies to."""
        hosts = defaultdict(list)
        for agent in agents:
            state = agent.state
            warning = self._warnings.get(state.name or _job_of(agent))
            usual = "its container is being created" if state.node else "it has no node" if state.name else "no pod yet"
            if state.is_pending:
                hosts[state.obstacle or warning or usual].append(agent.host)
        return {obstacle: format_list(held, most=3) for obstacle, held in hosts.items()}

    def _notify_once(self, text: str, key: str = "") -> None:
        if (key or text) not in self._notified:
            self._notified.add(key or text)
            self._notify(text)


def _job_of(agent: PodConnection) -> str:
    return agent.host.name.rpartition("-")[0]
