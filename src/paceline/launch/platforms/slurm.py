"""Slurm's nodes: those of the allocation that the launcher runs in, or of one that it asks for and gives back."""

import asyncio
import os
import re
import shlex
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from paceline.errors import InputError, PacelineError
from paceline.flags import option
from paceline.launch.hosts import Host, Hostfile
from paceline.launch.jobs import JobFolder
from paceline.launch.launcher import AgentLauncher
from paceline.launch.spec import SERVER_COMMAND, WORKERS_PER_HOST_FLAG, JobSpec
from paceline.launch.transport import (
    die_with_parent,
    remote_python,
    require_programs,
    rsync_through,
    run_command,
    split_words,
)
from paceline.runtime.ranks import slurm_task_counts
from paceline.runtime.rendezvous import slurm_hosts
from paceline.text import format_count

# srun reads these as options. They describe the user's tasks, and would limit the agent to one task's resources.
_TASK_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS|NPROCS|GPUS|GPU_BIND|GRES|TRES_|CPUS_PER_|CPU_BIND|MEM_|THREADS_PER|HINT|DISTRIBUTION"
    r"|EXACT|EXCLUSIVE|LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE).*"
)
_GRANT = ["SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"]
# The allocation lasts until this command's stdin closes, which it does however the launcher ends.
_HOLD = ["sh", "-c", f'echo "paceline holds {" ".join(f"${name}" for name in _GRANT)}"; exec cat']
_PROGRAMS = ["salloc", "sbatch", "scontrol", "squeue", "srun"]


class Allocation(NamedTuple):
    job_id: str
    hostfile: Hostfile
    gpus: Mapping[Host, int]
    cpus: int


def read_allocation(variables: Mapping[str, str]) -> Allocation:
    """A node has a slot for each task if the job asked for tasks, or else for each GPU, or else one."""
    _require_slurm()
    job_id, node_list, task_counts, asked_for_tasks, per_node = (variables.get(name, "") for name in _GRANT)
    details = run_command("scontrol", "--details", "show", "job", job_id)
    # One task of an array has the array's own number, for which all its tasks are shown.
    record = next((text for text in details.stdout.split("\n\n") if text.startswith(f"JobId={job_id} ")), "")
    if "JobState=RUNNING" not in record or not node_list:
        reason = _reason(details.stderr) or "it is not running, or SLURM_JOB_NODELIST is not set"
        raise InputError(f"cannot use Slurm job {job_id} ({reason}). Unset SLURM_JOB_ID to ask for a new one.")
    # Such as `Nodes=a[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1)`.
    gpus = {
        Host(name): sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", resources)))
        for nodes, resources in re.findall(r"^ +Nodes=(\S+) CPU_IDs=(.*)", record, re.MULTILINE)
        for name in slurm_hosts(nodes)
    }
    hosts = list(map(Host, slurm_hosts(node_list)))
    slots = {host: gpus.get(host) or 1 for host in hosts}
    if asked_for_tasks:
        slots |= zip(hosts, slurm_task_counts(task_counts), strict=False)
    elif per_node.isdecimal():  # Early Slurm 23.02 derives no other variable from --ntasks-per-node.
        slots = dict.fromkeys(hosts, int(per_node))
    cpus = int(re.findall(r" NumCPUs=(\d+)", record)[0])
    return Allocation(job_id, Hostfile(f"Slurm job {job_id}", slots), gpus, cpus)


@dataclass
class SlurmLauncher(AgentLauncher):
    """Runs in the allocation that it was started in, or else waits in the queue for a new one.

    The launcher stays on the machine where it was started, so `jobs`, `logs` and `stop` work there.
    """

    workers_per_host: int | None = WORKERS_PER_HOST_FLAG
    slurm_options: str | None = option('Slurm: for salloc, such as "--time=60 --gpus-per-task=1".', "TEXT")
    is_scheduled = True

    def __post_init__(self) -> None:
        self._is_inside = bool(os.getenv("SLURM_JOB_ID"))
        self._allocation = read_allocation(os.environ) if self._is_inside else Allocation("JOB", Hostfile(), {}, 0)
        self.known_hosts = self._allocation.hostfile if self._is_inside else None
        self._salloc: subprocess.Popen[bytes] | None = None

    def plan(self, spec: JobSpec) -> None:
        if self._is_inside:
            self._check_fits(self._allocation, spec.workers)
        super().plan(spec)
        shape = [f"--ntasks={spec.workers + spec.servers}"]
        if per_host := self.workers_per_host:
            nodes, tasks = -(-spec.workers // per_host) + spec.servers, min(spec.workers, per_host)
            shape = [f"--nodes={nodes}", f"--ntasks={nodes * tasks}", f"--ntasks-per-node={tasks}"]
        options = split_words("--slurm-options", self.slurm_options or "")
        # Without --no-kill, Slurm ends a job that loses a node.
        self._request = ["--job-name=paceline", *shape, *["--no-kill"] * bool(spec.max_restarts), *options]

    def describe(self) -> str:
        if self._is_inside:
            return super().describe()
        srun = self.python_command(Host("NODE"), ["..."])
        lines = [shlex.join(["salloc", *self._request, *_HOLD]), "# and on each node, an agent:", shlex.join(srun)]
        lines += ["# which start:", f"#   {format_count(self.spec.workers, 'worker')}: {shlex.join(self.spec.command)}"]
        if self.spec.servers:
            lines.append(f"#   {format_count(self.spec.servers, 'server')}: {shlex.join(SERVER_COMMAND)}")
        return "\n".join(lines)

    def check(self) -> None:
        _require_slurm()
        _require_version(self.spec)
        # salloc would wait forever for more nodes than the cluster has.
        trial = None if self._is_inside else run_command("sbatch", "--test-only", "--wrap=true", *self._request)
        if trial and trial.returncode:
            raise InputError(
                f"Slurm refuses `{shlex.join(self._request)}` ({_reason(trial.stderr)}). "
                "See what it has with `sinfo`, and change -n, -s, --workers-per-host or --slurm-options."
            )

    async def run(self, job: JobFolder) -> None:
        if not self._is_inside:
            self._allocation = await asyncio.to_thread(read_allocation, await self._await_grant(job))
            job.notify(f"Slurm job {self._allocation.job_id} has begun")
            self.use_hosts(self._allocation.hostfile)
        await super().run(job)

    def release(self, job: JobFolder) -> None:
        if (salloc := self._salloc) is None:
            return
        if not _find_grant(_read_log(job)):
            salloc.terminate()  # This withdraws the request.
        with suppress(subprocess.TimeoutExpired):
            salloc.communicate(timeout=30)
        if salloc.returncode is None:
            salloc.kill()
            raise PacelineError("Slurm has not taken its nodes back. Find the job with `squeue`, and `scancel` it.")

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        return [*self._srun(host), *remote_python(arguments)]

    def rsync_destination(self, host: Host, folder: str) -> list[str]:
        return rsync_through([*self._srun(host), "--unbuffered"], folder)

    def suggest_fix(self, host: Host, error_text: str) -> str:
        job_id = self._allocation.job_id
        return f"Check `scontrol show job {job_id}` and `scontrol show node {host}`, and that python3 is there."

    def error_line(self, error_lines: list[str]) -> str:
        # srun adds the task's exit status to whatever the task said.
        return next((line for line in reversed(error_lines) if ": task 0: " not in line), error_lines[-1])

    def _srun(self, host: Host) -> list[str]:
        """Each agent is a job step of one task, with all that the job has on its node."""
        unset = [word for name in sorted(os.environ) if _TASK_SHAPE.fullmatch(name) for word in ("-u", name)]
        job_id = self._allocation.job_id
        step = [f"--jobid={job_id}", f"--nodelist={host}", "--nodes=1", "--ntasks=1", "--overlap", "--whole"]
        gpus = [f"--gres=gpu:{count}"] if (count := self._allocation.gpus.get(host)) else []
        plain = ["--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/", "--quiet", "--job-name=paceline"]
        return [*(["env", *unset] if unset else []), "srun", *step, *gpus, *plain]

    def _check_fits(self, allocation: Allocation, workers: int) -> None:
        if self.workers_per_host or self.slurm_options:
            raise InputError(
                f"--workers-per-host and --slurm-options describe a new allocation, but this is Slurm job "
                f"{allocation.job_id} already. Remove them, or launch from outside it."
            )
        # A shell under `srun --pty` has a task's variables, although no other task runs what is typed there.
        if (tasks := os.getenv("SLURM_STEP_NUM_TASKS", "1")) != "1" and "SLURM_PTY_PORT" not in os.environ:
            raise InputError(f"srun has started {tasks} launchers, but one starts all the workers. Remove srun.")
        # A job that asks only for GPUs may get fewer CPUs than GPUs.
        if workers > max(allocation.cpus, sum(allocation.gpus.values())):
            raise InputError(
                f"-n {workers} is more workers than the {format_count(allocation.cpus, 'CPU')} of Slurm job "
                f"{allocation.job_id}. Lower -n, or ask Slurm for more tasks or CPUs."
            )

    async def _await_grant(self, job: JobFolder) -> dict[str, str]:
        with (job.path / "salloc.log").open("wb") as log:
            command = ["salloc", *self._request, *_HOLD]
            # If the launcher is killed while it waits, salloc gets SIGTERM and withdraws the request.
            self._salloc = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=die_with_parent(),
            )
        next_look, last_reason = time.monotonic() + 2, ""
        while True:
            has_ended, output = self._salloc.poll() is not None, _read_log(job)
            if grant := _find_grant(output):
                return grant
            if has_ended:
                raise PacelineError(f"Slurm gave no allocation ({_reason(output)}). See {job.path / 'salloc.log'}.")
            if time.monotonic() > next_look and (queued := re.search(r"job allocation (\d+)", output)):
                next_look = time.monotonic() + 30
                answer = await asyncio.to_thread(run_command, "squeue", "-h", "--format=%r", f"--jobs={queued[1]}")
                if (reason := answer.stdout.strip()) not in ("", last_reason):
                    job.notify(f"Slurm job {queued[1]} is waiting to begin (reason: {reason})")
                    job.record("started")  # A job can be queued for days, and --detach must return sooner.
                    last_reason = reason
            await asyncio.sleep(0.05)


def _require_slurm() -> None:
    require_programs("slurm", _PROGRAMS, "Launch from a login node of the cluster.")


def _require_version(spec: JobSpec) -> None:
    if not (match := re.search(r"(\d+)\.(\d+)", run_command("srun", "--version").stdout)):
        return
    version = int(match[1]), int(match[2])
    if version < (20, 11):  # That version added --overlap and --whole.
        raise InputError(
            f"--launcher slurm needs Slurm 20.11 or later, and this is {match[0]}. "
            "Start the script with srun itself, or use --launcher ssh."
        )
    # Until then --overlap shared only CPUs, so rsync's step would wait for the agent's GPUs and memory.
    if version < (22, 5) and spec.setup.sync_folder is not None:
        raise InputError(
            f"--sync-dst-dir needs Slurm 22.05 or later, and this is {match[0]}. "
            "Remove it, and launch from a folder that the nodes share."
        )


def _read_log(job: JobFolder) -> str:
    return (job.path / "salloc.log").read_text(errors="replace")


def _find_grant(output: str) -> dict[str, str] | None:
    match = re.search(r"paceline holds (.*)\n", output)
    return dict(zip(_GRANT, match[1].split(" "), strict=True)) if match else None


def _reason(error_text: str) -> str:
    lines = [re.sub(r"^\w+: (error: )?", "", line) for line in error_text.splitlines() if not line.startswith("Try ")]
    return "; ".join(lines[-2:]).rstrip(".")
