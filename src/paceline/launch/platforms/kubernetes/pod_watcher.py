"""Follows a job's pods and events, for what only Kubernetes can report of them."""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing

from paceline.errors import InputError, PacelineError
from paceline.launch import outages
from paceline.launch.connection import error_with_status
from paceline.launch.platforms.kubernetes.kubectl import Kubectl, KubectlError
from paceline.launch.platforms.kubernetes.manifests import RENDEZVOUS_SECONDS, Manifests, Object
from paceline.launch.platforms.kubernetes.pod_connection import PodConnection
from paceline.launch.platforms.kubernetes.pod_state import DELETED, PodState, explain
from paceline.text import format_list

PERMANENT_ERROR_SECONDS = 20.0  # Long enough for the kubelet's second try at an image.

_WATCH_SECONDS = 120
_EVENT_SECONDS = 2.0
_UNEXPLAINED_WAIT_SECONDS = 15.0  # A wait for which Kubernetes gives no reason is not worth a line until then.
_TICK_SECONDS = 0.1
_PENDING_FIX = "Ask for less, make room, or raise --pending-timeout."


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
