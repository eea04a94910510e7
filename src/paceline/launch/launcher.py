"""The class behind each `--launcher`, and running one: in the foreground, detached, or in place of one worker."""

import asyncio
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paceline import log
from paceline.errors import InputError, PacelineError
from paceline.launch import checks
from paceline.launch.agent.workers import SPLIT_DONE, SPLIT_REQUEST
from paceline.launch.agent_group import AgentGroup
from paceline.launch.channel import agent_command
from paceline.launch.hosts import MAX_WORKERS_PER_HOST, Host, Hostfile, Placement, place
from paceline.launch.jobs import JobFolder, show_journal
from paceline.launch.outages import report_outages
from paceline.launch.restarts import HostPool, MayRestart
from paceline.launch.spec import SERVER_COMMAND, JobSpec
from paceline.launch.start import start_workers
from paceline.launch.supervisor import Supervisor
from paceline.launch.transport import Transport, in_background
from paceline.runtime.ranks import current_rank_info
from paceline.runtime.rendezvous import rendezvous_variables
from paceline.runtime.sitehook import worker_folder
from paceline.text import format_list


class Launcher(ABC):
    """Runs one job on one kind of cluster. A subclass is a dataclass whose fields are its own command-line flags.

    `plan` is called first. Then comes either `describe`, for --dry-run, or `check`, `run` and `release`.
    """

    spec: JobSpec

    @cached_property
    def known_hosts(self) -> Hostfile | None:
        """The hosts that the job may use, or None if the launcher has yet to acquire them."""
        return None

    def plan(self, spec: JobSpec) -> None:
        """Take on the job, or raise if it conflicts with this launcher's flags. This creates nothing."""
        self.spec = spec

    @abstractmethod
    def describe(self) -> str:
        """What would be run or created."""

    def check(self) -> None:  # noqa: B027
        """Raise if the job cannot work, before anything is created. This may use the terminal, even with --detach."""

    async def run(self, job: JobFolder) -> None:
        """Return if every worker succeeded, and raise if the job failed and may not be restarted.

        Cancelling this gives the workers time to save. Cancelling it again ends them at once.
        """
        for restart in itertools.count():
            if (error := await self.attempt(job, restart)) is None:
                return
            if restart == self.spec.max_restarts or error.status == InputError.status:
                raise error
            job.notify(f"warning: {error}")
            job.notify(f"restart {restart + 1} of {self.spec.max_restarts}")

    @abstractmethod
    async def attempt(self, job: JobFolder, restart: int) -> PacelineError | None:
        """Run the workers once, and record "started" in the journal when they have started.

        A failure that a restart might get past is returned. Any other is raised.
        """

    def release(self, job: JobFolder) -> None:  # noqa: B027
        """Give back everything that `run` acquired, however far it got. Signals do not interrupt this."""


class AgentLauncher(Launcher, Transport):
    """A launcher that starts an agent on each host and controls it through its standard input and output.

    A subclass that has no `known_hosts` calls `use_hosts` once it has acquired them.
    """

    def plan(self, spec: JobSpec) -> None:
        super().plan(spec)
        if self.known_hosts:
            self.use_hosts(self.known_hosts)

    def use_hosts(self, hostfile: Hostfile, placement: Placement | None = None) -> None:
        self._hostfile = hostfile
        self.placement = placement or place(hostfile, self.spec.workers, self.spec.servers)
        self._pool = HostPool(self, self.spec, hostfile, self.placement, self.current_hosts)
        self._starts = 0

    def current_hosts(self) -> Hostfile:
        """With any that the user has listed since the launch."""
        return self._hostfile

    def describe(self) -> str:
        lines = [f"# {self.placement}"]
        for host in self.placement.hosts:
            lines.append(shlex.join(agent_command(self, host)))
            lines += [f"#   {place}: {shlex.join(self.spec.command)}" for place in self.placement.workers.get(host, ())]
            lines += [f"#   {place}: {shlex.join(SERVER_COMMAND)}" for place in self.placement.servers.get(host, ())]
        return "\n".join(lines)

    async def attempt(self, job: JobFolder, restart: int) -> PacelineError | None:
        try:
            while await self._start_once(job):
                pass
        except MayRestart as failure:
            return failure.error
        return None

    async def _start_once(self, job: JobFolder) -> bool:
        """Run the workers, with new agents, and return whether they were paused to take in more hosts."""
        pool, is_first = self._pool, not self._starts
        spec = self.spec if is_first else self.spec.restarted(self._starts)
        job.set_hosts(list(map(str, pool.placement.hosts)))
        async with (
            pool.connect_first() if is_first else pool.connect_again(job.notify) as group,
            in_background(report_outages(lambda: group.agents, spec.outage_seconds, job.notify)),
        ):
            if is_first:
                await self._prepare(group, job)
            self._starts += 1
            supervisor = None
            try:
                supervisor = await start_workers(group, spec, pool.placement, job)
                async with in_background(self._take_hosts_back(group, supervisor, job)):
                    await supervisor.supervise(group.close)
            except PacelineError as error:
                # A restart is of no use if a scheduler is taking the hosts back, or if the job has never run.
                if supervisor.preemption if supervisor else is_first:
                    raise
                # What a rebooted host still lacks is not bad usage.
                raise MayRestart(error if supervisor else PacelineError(str(error))) from None
        return supervisor.is_paused

    async def _take_hosts_back(self, group: AgentGroup, supervisor: Supervisor, job: JobFolder) -> None:
        ready = await self._pool.await_missing_hosts(group, job.notify)
        await supervisor.pause(f"{format_list(ready)} {'is' if len(ready) == 1 else 'are'} ready to join")

    async def _prepare(self, group: AgentGroup, job: JobFolder) -> None:
        """Set up the hosts and run the doctor's quick checks. Only a missing folder or program is an error."""
        group.raise_errors()
        await group.prepare_hosts(job.notify, self.placement.server_hosts)
        group.raise_errors()
        for problem in checks.check_folder(group.without_folder):
            raise InputError(str(problem))
        program = self.spec.command[0]
        workers = group.subset([agent for agent in group.agents if agent.host in self.placement.workers])
        problems = list(checks.check_environment(group.without_environment))
        if not self.is_local:
            versions = await group.all(lambda agent: agent.call("versions"))
            by_host = {agent.host: found for agent, found in versions.items()}
            problems += checks.check_versions(by_host, self.placement.server_hosts)
            problems += await _compare_files(workers, self.spec.words)
            if self.spec.max_restarts:
                await self._pool.take_inventory(workers)
        for problem in problems:
            job.notify(f"warning: {problem}")
        # A scheduler passes all variables on.
        if not (self.is_local or self.is_scheduled) and (names := self.spec.unforwarded_variables()):
            job.notify(f"not forwarding {', '.join(names)}. To forward one, add --env NAME, as in --env {names[0]}.")
        fix, variables = "Install it there, or use --prepare or --sync-dst-dir.", self.spec.worker_variables
        await workers.all(lambda agent: agent.call("require_program", name=program, fix=fix, variables=variables))


@dataclass
class LocalLauncher(AgentLauncher):
    known_hosts = Hostfile()
    is_local = True

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        return [sys.executable, *arguments]

    def rsync_destination(self, host: Host, folder: str) -> list[str]:
        return [folder]

    def suggest_fix(self, host: Host, error_text: str) -> str:
        return f"Check that {sys.executable} runs, and that the folder for temporary files is writable."


async def _compare_files(group: AgentGroup, words: list[str]) -> list[checks.Problem]:
    """Compare the sizes of the files that the command's arguments name."""
    sizes = await group.all(lambda agent: agent.call("file_sizes", paths=words))
    problems: list[checks.Problem] = []
    for index, word in enumerate(words):
        copies = {agent.host: found[index] for agent, found in sizes.items()}
        if os.path.isfile(word) or any(size is not None for size in copies.values()):  # noqa: PTH113
            described = {host: None if size is None else f"{size:,} bytes" for host, size in copies.items()}
            problems += checks.check_file(word, described)
    return problems


def run_in_foreground(launcher: Launcher) -> int:
    """Run the job, show its output and any error, and return its exit status."""
    job = _create(launcher)
    with _interruptions() as interruptions:

        def show() -> None:
            try:
                show_journal(job)
            except OSError:
                interruptions.append("the closing of its output")

        viewer = threading.Thread(target=show, daemon=True)
        viewer.start()
        status = _run_to_the_end(launcher, job, interruptions)
        while viewer.is_alive() and not interruptions:
            viewer.join(0.1)
        viewer.join(2)
    return status


def run_detached(launcher: Launcher) -> int:
    """Leave the job to a process of its own. Print its name once its workers have started, or else why they did not."""
    job = _create(launcher)
    if os.fork() == 0:
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            log_file = os.open(job.path / "launcher.log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log_file, 1)
            os.dup2(log_file, 2)
            with _interruptions() as interruptions:
                job.take_over()
                _run_to_the_end(launcher, job, interruptions)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    job.unlock()
    try:
        status = show_journal(job, until="started")
    except KeyboardInterrupt:
        job.stop(log.warning)
        raise
    if status is not None:
        return status
    if job.state() == "killed":
        raise PacelineError(f"the launcher of job {job.name} died. See {job.path / 'launcher.log'}.")
    log.warning(f"follow it with `paceline logs --follow {job.name}`, and end it with `paceline stop {job.name}`")
    print(job.name)
    return 0


def _create(launcher: Launcher) -> JobFolder:
    launcher.check()
    return JobFolder.create(launcher.spec.command, launcher.spec.workers)


def _run_to_the_end(launcher: Launcher, job: JobFolder, interruptions: list[str]) -> int:
    errors = []
    try:
        asyncio.run(_run_until_interrupted(launcher, job, interruptions))
    except PacelineError as error:
        errors.append(error)
    finally:
        bug = sys.exception()
        try:
            launcher.release(job)
        except PacelineError as error:
            errors.append(error)
            if bug:
                bug.add_note(str(error))  # It may say what is still being billed.
    status = errors[0].status if errors else 0
    job.finish(status, "\n".join(map(str, errors)) or None, stopped=bool(status and interruptions))
    return status


async def _run_until_interrupted(launcher: Launcher, job: JobFolder, interruptions: list[str]) -> None:
    task = asyncio.create_task(launcher.run(job))
    while not task.done() and not interruptions:
        await asyncio.wait([task], timeout=0.1)
    if task.cancel():
        # The workers may be saving. Only Ctrl-C cuts that short: tools such as `timeout` send SIGTERM twice.
        heard = len(interruptions)
        while not task.done() and "SIGINT" not in interruptions[heard:]:
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        await asyncio.wait([task])
        raise PacelineError(f"job {job.name} was stopped by {interruptions[0]}.")
    task.result()


@contextmanager
def _interruptions() -> Iterator[list[str]]:
    """Yield a list that collects the names of the stop signals that arrive. Under nohup, SIGHUP stays ignored."""
    names: list[str] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]  # Schedulers warn with the last two.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    earlier = {
        number: signal.signal(number, lambda got, _: names.append(signal.Signals(got).name)) for number in numbers
    }
    try:
        yield names
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def fan_out(command: list[str], count: int) -> int:
    """Run `command` as `count` ranks in place of this worker, and return the status for this worker to exit with.

    Every worker of the job must do the same, from its main thread and before it joins. Part i of rank r becomes rank
    `r * count + i`. Under `paceline launch` the parts are workers like any other, and a failure among them ends
    this process with the job. Elsewhere they run as a local job, which prints its own error.
    """
    if not 1 <= count <= MAX_WORKERS_PER_HOST:
        raise InputError(
            f"the number of ranks for one worker must be from 1 to {MAX_WORKERS_PER_HOST}, but got {count}."
        )
    if count == 1:
        return subprocess.call(command)
    if folder := worker_folder():
        return _ask_agent(folder, command, count)
    place = current_rank_info()
    placement = Placement({Host("localhost"): place.split(count)})
    has_company = place.world_size > 1 or os.environ.get("PACELINE_SERVERS", "0") not in ("", "0")
    os.environ.update(rendezvous_variables(place))  # The new ranks cannot tell that srun or mpirun started the job.
    launcher = LocalLauncher()
    launcher.plan(JobSpec(command, count, joins_outer_job=has_company))
    launcher.use_hosts(Hostfile(), placement)
    return run_in_foreground(launcher)


def _ask_agent(folder: Path, command: list[str], count: int) -> int:
    variables = dict(os.environ)
    if (threads := variables.get("OMP_NUM_THREADS", "")).isdecimal():
        variables["OMP_NUM_THREADS"] = str(max(1, int(threads) // count))
    draft = folder / f"{SPLIT_REQUEST}.new"
    draft.write_text(json.dumps({"command": command, "count": count, "variables": variables, "cwd": str(Path.cwd())}))
    draft.replace(folder / SPLIT_REQUEST)
    while not (folder / SPLIT_DONE).exists():
        time.sleep(0.1)
    (folder / SPLIT_DONE).unlink()  # The worker may be a script that fans out again.
    return 0
