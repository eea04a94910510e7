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
from paceline.launch.agent_group import AgentGroup, start_workers
from paceline.launch.connection import agent_command
from paceline.launch.hosts import MAX_WORKERS_PER_HOST, Host, Hostfile, Placement, place, place_again
from paceline.launch.jobs import JobFolder, show_journal
from paceline.launch.spec import SERVER_COMMAND, JobSpec
from paceline.launch.transport import Transport
from paceline.runtime.ranks import current_rank_info
from paceline.runtime.rendezvous import rendezvous_variables
from paceline.runtime.sitehook import worker_folder
from paceline.text import format_count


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
        self._last_placement = self.placement

    def describe(self) -> str:
        lines = [f"# {self.placement}"]
        for host in self.placement.hosts:
            lines.append(shlex.join(agent_command(self, host)))
            lines += [f"#   {place}: {shlex.join(self.spec.command)}" for place in self.placement.workers.get(host, ())]
            lines += [f"#   {place}: {shlex.join(SERVER_COMMAND)}" for place in self.placement.servers.get(host, ())]
        return "\n".join(lines)

    async def attempt(self, job: JobFolder, restart: int) -> PacelineError | None:
        job.set_hosts(list(map(str, self.placement.hosts)))
        spec = self.spec.restarted(restart) if restart else self.spec
        hosts = self._hostfile.hosts if restart else self.placement.hosts
        # Each attempt has its own agents, so that nothing is left over from the one before.
        async with AgentGroup.connect(self, spec.setup, hosts) as group:
            await (self._prepare_restart(group, job) if restart else self._prepare(group, job))
            supervisor = None
            try:
                supervisor = await start_workers(group, spec, self._last_placement, job)
                await supervisor.supervise(group.close)
            except PacelineError as error:
                # A restart is of no use if a scheduler is taking the hosts back, or if the job has never run.
                if supervisor.preemption if supervisor else not restart:
                    raise
                return error
        return None

    async def _prepare(self, group: AgentGroup, job: JobFolder) -> None:
        """Set up the hosts and run the doctor's quick checks. Only a missing folder or program is an error."""
        group.raise_errors()
        await group.prepare_hosts(job.notify, self.placement.server_hosts)
        group.raise_errors()
        for problem in checks.check_folder(group.without_folder):
            raise InputError(str(problem))
        program, *arguments = self.spec.command
        workers = group.subset([agent for agent in group.agents if agent.host in self.placement.workers])
        problems = list(checks.check_environment(group.without_environment))
        if not self.is_local:
            versions = await group.all(lambda agent: agent.call("versions"))
            by_host = {agent.host: found for agent, found in versions.items()}
            problems += checks.check_versions(by_host, self.placement.server_hosts)
            problems += await _compare_files(workers, arguments)
        for problem in problems:
            job.notify(f"warning: {problem}")
        # A scheduler passes all variables on.
        if not (self.is_local or self.is_scheduled) and (names := self.spec.unforwarded_variables()):
            job.notify(f"not forwarding {', '.join(names)}. To forward one, add --env NAME, as in --env {names[0]}.")
        fix, variables = "Install it there, or use --prepare or --sync-dst-dir.", self.spec.worker_variables
        await workers.all(lambda agent: agent.call("require_program", name=program, fix=fix, variables=variables))

    async def _prepare_restart(self, group: AgentGroup, job: JobFolder) -> None:
        """Place the job on the hosts that still work. They may include one that was idle or has come back."""
        hostfile, first = self._hostfile, self.placement
        await group.prepare_hosts(
            job.notify, {*first.server_hosts, *(set(hostfile.hosts) - set(hostfile.slots))}, again=True
        )
        unusable = {error.host: error.what for error in group.errors}
        unusable |= {host: f"cannot enter the working folder {why}" for host, why in group.without_folder.items()}
        for host, why in unusable.items():
            job.notify(f"leaving out {host}: {why}")
        placement = place_again(hostfile, first, self._last_placement, set(hostfile.hosts) - set(unusable))
        if placement.worker_count < self.spec.min_workers:
            raise PacelineError(
                f"cannot restart: the remaining hosts have room for {format_count(placement.worker_count, 'worker')}, "
                f"and --min-workers is {self.spec.min_workers}. Repair the lost hosts or lower it, and resume the run."
            )
        await group.keep_only(placement.hosts)
        self._last_placement = placement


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


async def _compare_files(group: AgentGroup, arguments: list[str]) -> list[checks.Problem]:
    """Compare the sizes of the files that the command's arguments name."""
    words = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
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
