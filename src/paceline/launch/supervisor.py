"""Watching a running job through its agents, until it is done or must end."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from paceline.launch import outages
from paceline.launch.agent import protocol
from paceline.launch.blame import (
    CAUSE_WAIT_SECONDS,
    JobFailure,
    Output,
    StackDump,
    Worker,
    are_working_alone,
    describe_frozen,
    describe_stall,
    find_failure,
)
from paceline.launch.channel import HostError
from paceline.launch.connection import LauncherAway, error_with_status
from paceline.launch.hosts import Placement
from paceline.launch.jobs import JobFolder
from paceline.launch.spec import JobSpec
from paceline.runtime.ranks import RankInfo, ServerInfo, read_rank_info
from paceline.telemetry import Progress

STALL_WARNING_SECONDS = 60.0

_TICK_SECONDS = 0.05
_START_UP_COLLECTIVES = 100


class SupervisedAgent(outages.WatchedAgent, Protocol):
    """What the supervisor needs of its connection to an agent."""

    on_event: Callable[[protocol.Message], None]
    failure: BaseException | None

    async def call(self, service: str, timeout_seconds: float = 30, **arguments: object) -> Any: ...


class Supervisor:
    hears_hosts = True
    """Whether an agent's silence means that its host is out of reach."""

    def __init__(
        self, job: JobFolder, agents: Sequence[SupervisedAgent], placement: Placement, secret: str, spec: JobSpec
    ) -> None:
        self.preemption: JobFailure | None = None
        """Set when a scheduler is about to take a host back."""
        self.is_paused = False
        """Whether the workers were stopped by `pause`, and so must be started again."""
        self._job = job
        self._secret = secret
        self._spec, self._stall_seconds = spec, spec.stall_seconds
        self._agents = {agent.host: agent for agent in agents}
        self._workers: dict[RankInfo | ServerInfo, Worker] = {}
        self._meter = ProgressMeter(job)
        self._last_activity = time.monotonic()
        self._last_output = self._inspected_at = self._last_activity
        self._warned_of: float | None = None
        self._pause_reason = ""
        self._named: set[tuple[Worker, float]] = set()
        for agent in agents:
            self._add(agent, [*placement.workers.get(agent.host, ()), *placement.servers.get(agent.host, ())])
            agent.on_event = partial(self._note, agent)

    async def supervise(self, close: Callable[[], Awaitable[None]]) -> None:
        """Watch the job until it ends, call `close` to end its agents, and raise if it failed."""
        succeeded, was_stopped, failed_worker = False, False, None
        try:
            failure = await self.watch()
            succeeded, failed_worker = failure is None, failure and failure.failed_worker
            if was_stopped := bool(self.preemption) or self.is_paused:
                await self.wind_down(self._stall_seconds if self.is_paused else self._spec.stop_seconds)
        except asyncio.CancelledError:
            was_stopped = True
            await self.wind_down(self._spec.stop_seconds)
            self._warn_if_no_ddp_was_built()
            raise
        finally:
            try:
                await close()
            finally:
                if was_stopped:  # Only now, since a worker's last output may arrive after the news of its exit.
                    expected = (128 + signal.SIGTERM,) if self.is_paused else ()
                    heard = (w for w in self._ranks() if w.output.held and w.returncode not in expected)
                    failed_worker = next((worker for worker in heard if not worker.lost_a_peer), None)
                    self.is_paused &= not all(w.returncode == 0 and w.saves_when_stopped for w in self._ranks())
                self._finish_output(succeeded and not self.is_paused, failed_worker)
        if failure:
            failure = self.preemption or failure  # A warning may arrive a moment after the failure that it caused.
            log_hint = f" Its log is {failed_worker.output.log_file}" if failed_worker else ""
            raise error_with_status(failure.message + log_hint, failure.status)
        if not self.is_paused:
            self._warn_if_no_ddp_was_built()

    async def pause(self, reason: str) -> None:
        """Have `supervise` let the workers save and exit, as soon as that loses no step."""
        has_explained = False
        while any(worker.steps or worker.collectives for worker in self._running()):
            if all(worker.handles_sigterm for worker in self._running()):
                break
            if not has_explained and any(
                worker.steps > 2 or worker.collectives > _START_UP_COLLECTIVES for worker in self._running()
            ):
                has_explained = True
                self._job.notify(
                    f"warning: {reason}, but the script does not handle SIGTERM, so a restart would lose steps. The "
                    "job goes on as it is. To restart in such a case, call Checkpoints.save_if_stopped in each step."
                )
            await asyncio.sleep(_TICK_SECONDS)
        self._pause_reason = reason

    def announce(self, placement: Placement, where: str = "") -> None:
        flag = ", with --replace-ddp" * self._spec.replaces_ddp
        self._job.notify(f"job {self._job.name}: {placement}{where}{flag}, logs in {self._job.path}")

    async def watch(self) -> JobFailure | None:
        """Return None when every worker has succeeded or the job is paused, or else the failure.

        Raise if a host is lost.
        """
        while True:
            began = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            if self.preemption:
                return self.preemption
            workers, now = list(self._workers.values()), time.monotonic()
            answering = not outages.silent_hosts(self._agents.values())
            if not answering or now - began > protocol.QUIET_SECONDS:  # An outage is not a stall.
                self._last_activity = min(now, self._last_activity + now - began)
            self._raise_if_a_host_is_lost()
            if all(worker.returncode == 0 for worker in self._ranks()):
                # Once the workers have succeeded, it does not matter how a server ends.
                return find_failure(self._ranks(), time.monotonic(), answering)
            if failure := find_failure(workers, time.monotonic(), answering):
                return failure
            self._name_frozen_workers()
            if answering and all(worker.failed_at is None for worker in self._ranks()):
                if self._pause_reason:
                    self._job.notify(f"{self._pause_reason}, so the workers save, and the job restarts")
                    self.is_paused = True
                    return None
                for worker in workers:
                    if worker.failed_at is None:
                        worker.output.release_if_survived()
                if failure := await self._check_for_stall():
                    return failure

    async def wind_down(self, stop_seconds: float) -> None:
        """Send the workers SIGTERM and give them time to save."""
        deadline, has_notified = protocol.StopDeadline(stop_seconds, self._stall_seconds), self.is_paused

        async def ask_all(service: str) -> list[Any]:
            async with asyncio.timeout(None if self.is_paused else max(stop_seconds, outages.WARNING_SECONDS)):
                return await asyncio.gather(*(agent.call(service) for agent in self._agents.values()))

        with suppress(HostError, TimeoutError):  # No checkpoint can be saved without that host.
            await ask_all("request_stop")
            while True:
                await asyncio.sleep(2 * _TICK_SECONDS)
                replies = await ask_all("stop_status")
                if not any(reply["running"] for reply in replies):
                    break
                seconds = deadline.elapsed_seconds
                if deadline.overdue_seconds(saving=any(reply["saving"] for reply in replies)) > 0:
                    fix = "If they need longer to save, raise --stop-timeout."
                    self._job.notify(f"warning: the workers are still running {seconds:.0f} s after SIGTERM. {fix}")
                    break
                if seconds > 1 and not has_notified:
                    has_notified = True
                    self._job.notify("waiting for the workers to save and exit; Ctrl-C ends them now")

    def _warn_if_no_ddp_was_built(self) -> None:
        """Not for a job that failed, which may not have come that far."""
        if self._spec.replaces_ddp and {worker.built_ddp for worker in self._ranks()} - {None} == {False}:
            self._job.notify(
                "warning: --replace-ddp had no effect, since no rank built a DistributedDataParallel. Check that the "
                "script uses DDP, with more than one worker, and not FSDP or DeepSpeed."
            )

    def stop_listening(self) -> None:
        for agent in self._agents.values():
            agent.on_event = lambda event: None

    def _finish_output(self, succeeded: bool, failed_worker: Worker | None) -> None:
        """Call when the agents have gone.

        Of a failed job's held-back errors, only the cause is shown. The others stay in the logs.
        """
        for worker in self._workers.values():
            worker.output.finish()
        for worker in self._workers.values():
            if worker is failed_worker or (succeeded and not (worker.is_server and worker.lost_a_peer)):
                worker.output.release()

    def _add(self, agent: SupervisedAgent, places: Iterable[RankInfo | ServerInfo]) -> None:
        for place in places:
            self._workers[place] = Worker(agent.host, place, Output(self._job, agent.host, place, self._secret))

    def _raise_if_a_host_is_lost(self) -> None:
        agents = self._agents.values()
        failure, silent = next((agent.failure for agent in agents if agent.failure), None), outages.silent_hosts(agents)
        if isinstance(failure, HostError) and failure.host in silent and len(silent) > 1:
            raise failure if isinstance(failure, LauncherAway) else outages.lost_hosts_error(agents)
        if failure:
            raise failure
        # A worker that has given up on a silent host ends the job, even if that host comes back.
        gave_up_at = [w.failed_at for w in self._ranks() if w.failed_at is not None and w.lost_a_peer]
        if silent and gave_up_at and self.hears_hosts and time.monotonic() - min(gave_up_at) > CAUSE_WAIT_SECONDS:
            raise outages.lost_hosts_error(agents)

    def _name_frozen_workers(self) -> None:
        for worker in self._workers.values():
            since = worker.frozen_at
            if since and time.monotonic() - since > outages.WARNING_SECONDS and (worker, since) not in self._named:
                self._named.add((worker, since))
                self._job.notify(f"warning: {describe_frozen(worker)}")

    def _ranks(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if not worker.is_server]

    def _running(self) -> list[Worker]:
        return [worker for worker in self._ranks() if worker.returncode is None and not worker.split]

    def _note(self, agent: SupervisedAgent, event: protocol.Message) -> None:
        if event["kind"] == "preemption":
            why = "as it does to a job that is preempted, cancelled or out of time"
            stopped = JobFailure(f"job {self._job.name} was stopped: the scheduler sent {event['signal']}, {why}.")
            self.preemption = self.preemption or stopped
            return
        worker = self._workers[read_rank_info(event["place"])]
        now = time.monotonic()
        match event["kind"]:
            case "output":
                worker.output.feed(event["stream"], protocol.unpack_bytes(event["data"]))
                # Once ranks take steps together, output alone is not progress, because a rank can print while it hangs.
                if (worker.steps or worker.collectives) and len(self._running()) > 1:
                    if not worker.is_server:
                        self._last_output = now
                    return
            case "status":
                worker.steps, worker.collectives = event["steps"], event["collectives"]
                worker.uses_subgroups = event["subgroups"]
                worker.frozen_at = (worker.frozen_at or now) if event["frozen"] else None
                worker.handles_sigterm = event["handles_sigterm"]
                worker.saves_when_stopped = event["saves_when_stopped"]
                worker.reported_peer_lost, worker.built_ddp = event["peer_lost"], event["built_ddp"]
                if event["raised"]:
                    worker.failed_at = worker.failed_at or now
                elif not event["exited"]:
                    worker.failed_at = None  # One program of a wrapper script failed, and the script continues.
                if worker.place.rank == 0 and not worker.is_server:
                    self._meter.update(Progress(*event["progress"]), now)
            case "split":
                worker.split = True
                self._add(agent, [RankInfo(*part) for part in event["parts"]])
            case "exit":
                worker.output.finish()
                worker.exited_at = now
                worker.returncode, worker.out_of_memory = event["returncode"], event["out_of_memory"]
                worker.failed_at = (worker.failed_at or now) if worker.returncode else None
        if not worker.is_server:
            self._last_activity = now

    async def _check_for_stall(self) -> JobFailure | None:
        since = self._last_activity
        seconds = time.monotonic() - since
        is_over = seconds > self._stall_seconds
        has_printed, has_warned = self._last_output > since, self._warned_of == since
        # One stack dump may show a wait by chance, so a job that prints is inspected repeatedly.
        is_due = time.monotonic() - max(since, self._inspected_at) > STALL_WARNING_SECONDS
        if not (is_over or (is_due and (has_printed or not has_warned))):
            return None
        self._inspected_at = time.monotonic()
        finished = [worker for worker in self._ranks() if worker.returncode == 0]
        dumps = await self._inspect(resume=is_over)
        if has_printed and are_working_alone(dumps):
            self._last_activity = max(self._last_activity, self._last_output)
            return None
        report = describe_stall(dumps, finished)
        if is_over:
            fix = "If it only needs more time, raise --stall-timeout."
            return JobFailure(f"no progress for {self._stall_seconds:g} s. {report}\n{fix}")
        if not has_warned:
            self._warned_of = since
            self._job.notify(f"warning: no progress for {seconds:.0f} s. {report}")
        return None

    async def _inspect(self, resume: bool) -> dict[Worker, StackDump]:
        workers = self._running() or [worker for worker in self._ranks() if worker.returncode is None]
        # A worker that is resumed may make progress, but the message must say where it was.
        snapshots = [replace(worker) for worker in workers]
        replies = await asyncio.gather(
            *(self._agents[w.host].call("inspect", place=w.place, resume=resume) for w in workers)
        )
        return {worker: StackDump(**reply) for worker, reply in zip(snapshots, replies, strict=True)}


class ProgressMeter:
    """Puts progress in the journal about once a second, with the time left at the mean pace so far."""

    def __init__(self, job: JobFolder) -> None:
        self._job = job
        self._first = (Progress(), 0.0)
        self._recorded_at = 0.0

    def update(self, progress: Progress, now: float) -> None:
        if progress.total <= 0 or (now - self._recorded_at < 1 and progress.done < progress.total):
            return
        first, first_at = self._first
        seconds_left = None
        if progress.total == first.total and progress.done > first.done:
            seconds_left = max(0, progress.total - progress.done) * (now - first_at) / (progress.done - first.done)
        else:
            self._first = (progress, now)
        self._recorded_at = now
        self._job.record("progress", **progress._asdict(), seconds_left=seconds_left)
