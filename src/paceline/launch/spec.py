"""What the user asks for: a job, and how to prepare its hosts. Neither says where the job runs."""

import json
import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from paceline.codecs import COMPRESSIONS
from paceline.errors import InputError
from paceline.flags import flag_name, option
from paceline.launch.hosts import MAX_WORKERS, MAX_WORKERS_PER_HOST
from paceline.plan.options import Options
from paceline.runtime.sitehook import OUTAGE_VARIABLE, REPLACE_DDP_VARIABLE, STALL_VARIABLE
from paceline.text import read_small_text

SERVER_COMMAND = ["python3", "-m", "paceline", "serve"]
MIN_OUTAGE_SECONDS, MAX_OUTAGE_SECONDS = 5, 86_400  # A busy host can be silent for seconds.

# Only these are sent to other hosts by default, so that no credential leaves this machine by accident.
_FORWARDED_NAMES = {
    "PACELINE_CHECK_EVERY",
    "PACELINE_RECORD",
    "PACELINE_VERIFY",
    "PYTHONPATH",
    "OMP_NUM_THREADS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "PYTORCH_ALLOC_CONF",
}
_FORWARDED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_")
# Those of Hugging Face, W&B and MLflow. Some are secrets, so the launcher only says that they stay behind.
_FRAMEWORK_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "ACCELERATE_", "WANDB_", "MLFLOW_")
_SET_BY_LAUNCHER = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|PACELINE_(SECRET|SERVERS|SERVER_RANK|REPLACE_DDP)"
)

# Flags that several launchers have.
HOSTFILE_FLAG = option("One `[user@]host[:port] [slots=N] [role=server]` a line.", "FILE", "-H", "--hostfile")
SSH_COMMAND_FLAG = option('How to run ssh, such as "ssh -F FILE".', "COMMAND")
IMAGE_FLAG = option("The container image that workers and servers run in.", "NAME")
WORKERS_PER_HOST_FLAG = option("How many workers share each new host or pod.", "N", low=1, high=MAX_WORKERS_PER_HOST)


@dataclass(frozen=True)
class HostSetup:
    """How each host is prepared before anything starts on it."""

    variables: dict[str, str] = field(default_factory=dict)
    interface: str | None = None
    sync_folder: str | None = None
    sync_overwrites: bool = False
    """This machine's files replace even those that were made or changed on a host, which are backed up."""
    requirements: str | None = None
    """If this is text, even empty, each host gets a new environment in place of the active one."""
    own_python: bool = False
    """The job uses each host's python3 as it is, as in a container."""
    start_seconds: float | None = None
    """How long a host may take to answer. The default depends on how it is reached."""


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    workers: int
    servers: int = 0
    setup: HostSetup = field(default_factory=HostSetup)
    worker_variables: dict[str, str] = field(default_factory=dict)
    server_variables: dict[str, str] = field(default_factory=dict)
    stall_seconds: float = 1800
    stop_seconds: float = 25
    outage_seconds: float = 300
    max_restarts: int = 0
    min_workers: int = 1
    joins_outer_job: bool = False
    """The workers are part of another launcher's job, whose variables give the rendezvous, secret and servers."""

    @property
    def replaces_ddp(self) -> bool:
        return REPLACE_DDP_VARIABLE in self.worker_variables

    @property
    def words(self) -> list[str]:
        """The command's arguments that may name files: of a flag such as `--data=a`, the value."""
        return [word.partition("=")[2] if word.startswith("-") else word for word in self.command[1:]]

    @property
    def timeout_variables(self) -> dict[str, str]:
        return {STALL_VARIABLE: str(self.stall_seconds), OUTAGE_VARIABLE: str(self.outage_seconds)}

    def unforwarded_variables(self) -> list[str]:
        """The names of the frameworks' variables that are set here, and that workers on other hosts will not get."""
        given = self.setup.variables | self.worker_variables
        return sorted(name for name in os.environ if name.startswith(_FRAMEWORK_PREFIXES) and name not in given)

    def restarted(self, restart: int) -> Self:
        """The same job, with the variables that tell its workers that it has been restarted."""
        history = {"PACELINE_RESTART": str(restart), "PACELINE_FIRST_WORLD_SIZE": str(self.workers)}
        return replace(self, worker_variables=self.worker_variables | history)


@dataclass(frozen=True)
class SetupFlags:
    """The flags that `paceline launch` and `paceline doctor` share."""

    interface: str | None = option("The network interface to use on every host.", "NAME")
    sync_dst_dir: str | None = option("Copy the working folder there on each host, except what git ignores.", "DIR")
    sync_overwrite: bool = option("Also replace files that were changed on a host. Backups are kept.", default=False)
    prepare: bool = option("Make a virtual environment with this paceline on each host.", default=False)
    requirements: Path | None = option("Like --prepare, and also install these requirements.", "FILE")
    env: list[str] | None = option("Forward or set a variable. Repeatable.", "NAME[=VALUE]")
    start_timeout: float | None = option(
        "How long a host may take to answer: by default 25, or 600 under a scheduler. 0 is no limit.", "SECONDS"
    )

    def read(self) -> HostSetup:
        if self.sync_overwrite and self.sync_dst_dir is None:
            raise InputError("--sync-overwrite has no effect without --sync-dst-dir DIR. Add that, or remove it.")
        timeout = self.start_timeout
        if timeout is not None and not timeout >= 0:
            raise InputError(f"--start-timeout must be a number of seconds, or 0 for no limit, but got {timeout:g}.")
        requirements = read_small_text(self.requirements, "--requirements") if self.requirements else ""
        return HostSetup(
            variables=_read_variables(self.env),
            interface=self.interface,
            sync_folder=self.sync_dst_dir,
            sync_overwrites=self.sync_overwrite,
            requirements=requirements if self.prepare or self.requirements else None,
            start_seconds=math.inf if timeout == 0 else timeout,
        )


@dataclass(frozen=True)
class JobFlags:
    """The flags of `paceline launch` that apply to every launcher."""

    num_workers: int | None = option("By default, one for each slot of -H.", "N", "-n", "--num-workers", low=1)
    num_servers: int = option(
        "Run this many servers, on spare hosts if there are any.", "K", "-s", "--num-servers", default=0, low=0
    )
    env_worker: list[str] | None = option("Like --env, for workers only.", "NAME:VALUE")
    env_server: list[str] | None = option("Like --env, for servers only.", "NAME:VALUE")
    stall_timeout: float = option(
        "End a job that makes no progress for this long. 0 is never.", "SECONDS", default=1800
    )
    stop_timeout: float = option("How long workers may take to save when the job is stopped.", "SECONDS", default=25)
    outage_timeout: float = option("How long to wait for a silent host, or a silent launcher.", "SECONDS", default=300)
    max_restarts: int = option("Restart a failed job up to N times, on the hosts that work.", "N", default=0, low=0)
    min_workers: int | None = option(
        "Restart with as few as M workers, and take hosts back as they return. By default, all are needed.", "M", low=1
    )
    replace_ddp: bool = option("Put paceline in the place of torch's DistributedDataParallel.", default=False)
    compression: str | None = option(f"With --replace-ddp: one of {', '.join(COMPRESSIONS)}.", "NAME")
    compression_ratio: float | None = option("With --replace-ddp: how many times fewer bytes lowrank sends.", "R")
    uncompressed: list[str] | None = option("With --replace-ddp: send these parameters exactly. * is any text.", "NAME")
    factors: bool = option("With --replace-ddp: send factors of large Linear layers' gradients.", default=False)
    update_in_backward: bool = option("With --replace-ddp: update each layer during backward.", default=False)
    p3: bool = option("Accepted for MXNet's scripts. Gradients are always sent by priority.", default=False)

    def read(self, command: list[str], setup: HostSetup, default_workers: int | None) -> JobSpec:
        if not (workers := self.num_workers or default_workers):
            raise InputError("say how many workers to start with -n, or where to start them with -H.")
        if not (seconds := self.stall_timeout) >= 0:
            raise InputError(f"--stall-timeout must be a number of seconds, or 0 for no limit, but got {seconds:g}.")
        if not self.stop_timeout >= 0:
            raise InputError(f"--stop-timeout must be a number of seconds, but got {self.stop_timeout:g}.")
        if not 0 <= self.outage_timeout <= MAX_OUTAGE_SECONDS:
            limits = f"from 0 to {MAX_OUTAGE_SECONDS:,} seconds"
            raise InputError(f"--outage-timeout must be {limits}, but got {self.outage_timeout:g}.")
        if self.min_workers and not self.max_restarts:
            raise InputError("--min-workers applies only to a restarted job. Add --max-restarts N, or remove it.")
        for flag, count in ("-n", workers), ("-s", self.num_servers):
            if count > MAX_WORKERS:
                raise InputError(f"{flag} must be at most {MAX_WORKERS:,}, but got {count}.")
        if self.min_workers and self.min_workers > workers:
            raise InputError(f"--min-workers {self.min_workers} is more than the job's {workers} workers. Lower it.")
        return JobSpec(
            command,
            workers,
            self.num_servers,
            setup,
            worker_variables=_read_variables(self.env_worker) | self._ddp_variables(),
            server_variables=_read_variables(self.env_server),
            stall_seconds=self.stall_timeout or math.inf,
            stop_seconds=self.stop_timeout,
            outage_seconds=max(self.outage_timeout, MIN_OUTAGE_SECONDS),
            max_restarts=self.max_restarts,
            min_workers=self.min_workers or workers,
        )

    def _ddp_variables(self) -> dict[str, str]:
        compression = None if self.compression is None else self.compression.strip().lower()
        if compression not in (None, *COMPRESSIONS):  # `Options` would name its argument, and not the flag.
            raise InputError(f"--compression must be one of {', '.join(COMPRESSIONS)}, but got {self.compression!r}.")
        options = {
            "compression": compression,
            "compression_ratio": self.compression_ratio,
            "uncompressed": self.uncompressed or None,
            "factors": self.factors or None,
            "update_in_backward": self.update_in_backward or None,
        }
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if given and not self.replace_ddp:
            raise InputError(
                f"{flag_name(next(iter(given)))} is an option of --replace-ddp. Add that flag or, if this one is "
                "meant for your script or recipe, put it after the command."
            )
        Options(**given)  # so that a mistake is reported once, before any worker starts
        return {REPLACE_DDP_VARIABLE: json.dumps(given)} if self.replace_ddp else {}


def forwarded_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _FORWARDED_NAMES or name.startswith(_FORWARDED_PREFIXES)
    }


def _read_variables(texts: list[str] | None) -> dict[str, str]:
    """`NAME` takes its value from this process. `NAME=VALUE` and MXNet's `NAME:VALUE` give one."""
    variables = {}
    for text in texts or []:
        name, *value = re.split("[=:]", text, maxsplit=1)
        if not (name.isascii() and name.isidentifier()):
            raise InputError(f"{name!r} is not a valid variable name. Write NAME or NAME=VALUE, one for each flag.")
        if _SET_BY_LAUNCHER.fullmatch(name):
            raise InputError(f"the launcher sets {name} itself. Remove it. To choose the network, use --interface.")
        if not value and name not in os.environ:
            raise InputError(f"{name} is not set here, so it cannot be forwarded. Export it, or write {name}=VALUE.")
        variables[name] = value[0] if value else os.environ[name]
    return variables
