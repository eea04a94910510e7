"""A worker's or a server's rank and the size of its job, as each launcher gives them in environment variables."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from paceline.errors import InputError

# Each launcher's names for the fields of a `RankInfo`.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPIRUNS = [
    (f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE")
    for prefix in ("OMPI_COMM_WORLD", "MV2_COMM_WORLD", "MVP_COMM_WORLD", "JSM_NAMESPACE")  # The last is jsrun's.
]
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # The mpirun of MPICH and Intel MPI.
_PMI = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "LOCAL_WORLD_SIZE")
# Of launchers that may number their processes without saying how many there are.
_BARE_RANKS = ("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_RANK", "PMI_ID")
_SERVER_RANK = "PACELINE_SERVER_RANK"

# What a process knows of its own place. An agent's are those of a job of one task, and frameworks that found them
# in a worker would take it for that task. The allocation's variables, such as SLURM_JOB_ID, are not among them.
RANK_VARIABLES = re.compile(
    rf"""{"|".join(_TORCHRUN)} | {_SERVER_RANK}
      | SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|NPROCS|NNODES|NTASKS.*|TASKS_PER_NODE|STEP.*)
      | OMPI_(COMM_WORLD_|WORLD_|UNIVERSE_|APP_CTX_|NUM_APP_CTX|FIRST_RANKS|MCA_(ess|orte|pmix)).*
      | PMI_.* | PMIX_(?!MCA_|INSTALL_).* | MPI_LOCAL(RANKID|NRANKS) | (MV2|MVP)_COMM_WORLD_.* | JSM_NAMESPACE_.*
      | PALS_(RANKID|NODEID|LOCAL_.*) | ALPS_APP_PE | FLUX_(TASK_.*|JOB_SIZE)""",
    re.VERBOSE,
)


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    def __str__(self) -> str:
        return f"rank {self.rank}"

    def variables(self) -> dict[str, str]:
        variables = {name: str(self[field]) for field, name in enumerate(_TORCHRUN)}
        return {**variables, "ROLE_RANK": str(self.rank), "ROLE_WORLD_SIZE": str(self.world_size)}

    def split(self, count: int) -> list[RankInfo]:
        """The places that take this one's when every worker of the job becomes `count` workers."""
        rank, world_size, local_rank, local_world_size = (number * count for number in self)
        return [RankInfo(rank + part, world_size, local_rank + part, local_world_size) for part in range(count)]


class ServerInfo(NamedTuple):
    rank: int
    servers: int

    def __str__(self) -> str:
        return f"server {self.rank}"

    def variables(self) -> dict[str, str]:
        return {_SERVER_RANK: str(self.rank)}


def torchrun_variables(
    host_rank: int, hosts: int, restart: int, max_restarts: int = 0, run_id: str = "none"
) -> dict[str, str]:
    """Those that torchrun gives alike to all of a host's workers. Lightning tells by them who started it."""
    return {
        "GROUP_RANK": str(host_rank),
        "GROUP_WORLD_SIZE": str(hosts),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(restart),
        "TORCHELASTIC_MAX_RESTARTS": str(max(restart, max_restarts)),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 opens the store.
    }


def read_rank_info(numbers: list[int]) -> RankInfo | ServerInfo:
    """A place that has travelled as JSON."""
    return ServerInfo(*numbers) if len(numbers) == len(ServerInfo._fields) else RankInfo(*numbers)


def current_rank_info() -> RankInfo:
    """This process's place under whichever launcher started it. Without one, it is a job of its own."""
    if not (names := _launcher_names()):
        return RankInfo()
    defaults = ("", "", "0", _count_tasks_on_node() if names is _SRUN else "1")
    values = {name: os.environ.get(name, defaults[field]) for field, name in enumerate(names)}
    if all(value.isdecimal() for value in values.values()):
        place = RankInfo(*map(int, values.values()))
        if place.rank < place.world_size:
            return place
    seen = ", ".join(f"{name}={value!r}" for name, value in values.items())
    raise InputError(
        f"the launcher's variables must be whole numbers, with {names[0]} below {names[1]}, but got {seen}. "
        "Start the job with `paceline launch`, or unset them to run alone."
    )


def stated_local_rank(rank: int, world_size: int) -> int | None:
    """The local rank that a launcher gave this process, unless its variables describe some other job or none."""
    with suppress(InputError):
        names, place = _launcher_names(), current_rank_info()
        if names and names[2] in os.environ and (place.rank, place.world_size) == (rank, world_size):
            return place.local_rank
    return None


def server_count() -> int:
    """The number of server processes in the job. With none, each worker of a key-value store runs a server thread."""
    return parse_integer("PACELINE_SERVERS", os.environ.get("PACELINE_SERVERS") or "0")


def parse_integer(name: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise InputError(f"{name} must be a non-negative integer, but got {text!r}.")
    return int(text)


def is_srun_task() -> bool:
    return _launcher_names() is _SRUN


def slurm_task_counts(text: str) -> list[int]:
    """Each node's, from a list such as `2(x3),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _launcher_names() -> tuple[str, str, str, str] | None:
    """Those of the innermost launcher. An mpirun inside Slurm starts its daemons with srun, whose variables remain."""
    variables = os.environ
    for names in [_TORCHRUN, *_MPIRUNS]:
        if names[1] in variables:
            return names
    is_hydra = _HYDRA[2] in variables
    if (tasks := variables.get(_SRUN[1])) is not None and not is_hydra:
        # `srun --mpi` sets PMI's or PMIx's variables too, in agreement with its own.
        has_own_pmix = variables.get("PMIX_NAMESPACE", "slurm").startswith("slurm")
        if has_own_pmix and variables.get("PMI_SIZE", tasks) == tasks:
            return _SRUN
    if "PMI_SIZE" in variables:
        return _HYDRA if is_hydra else _PMI
    if name := next((name for name in _BARE_RANKS if name in variables), None):
        raise InputError(
            f"an MPI launcher started this process ({name}={variables[name]}) without saying how many it started, so "
            f"each would train alone. Set RANK=${name}, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each process, or "
            "start the job with `paceline launch`. To run alone, set RANK=0 WORLD_SIZE=1."
        )
    return None


def _count_tasks_on_node() -> str:
    counts = slurm_task_counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return {str(node): str(count) for node, count in enumerate(counts)}.get(os.environ.get("SLURM_NODEID", ""), "1")
