"""What other launchers leave unset: `MASTER_ADDR` under a bare `srun` or `mpirun`, and Gloo's network interface."""

import ctypes
import os
import re
import secrets
import socket
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from paceline.errors import InputError, PacelineError
from paceline.runtime import interfaces
from paceline.runtime.ranks import RankInfo, is_srun_task

# Below the ports that the kernel hands out by itself, so that no chance connection has taken ours.
_PORTS = range(20000, 32000)
_MPI_JOB_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "PALS_APID", "PMI_JOBID")


def rendezvous_variables(rank_info: RankInfo) -> dict[str, str]:
    """Those that torch needs to join the ranks, less any that are set. Under any other launcher there are none."""
    if "WORLD_SIZE" in os.environ or rank_info.world_size == 1:
        return {}
    job, hosts = _find_job(rank_info)
    if given := os.getenv("MASTER_ADDR"):
        hosts = [given, *hosts]
    elif len(set(hosts)) == 1:
        hosts = ["localhost"]
    # Jobs without an id would all choose one port, and could join each other.
    found = {"MASTER_PORT": str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])} if job else {}
    if hosts:
        found["MASTER_ADDR"], own_address = _find_addresses(hosts)
        if own_address and (interface := interfaces.having(own_address)):
            found["GLOO_SOCKET_IFNAME"] = interface
    return {name: value for name, value in found.items() if not os.getenv(name)}


def store_outlives_workers() -> bool:
    """As torchrun's does. It then still has the keys of the workers before a restart."""
    return os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"


def agree_on_attempt(store: Any, rank: int, world_size: int) -> str:
    """A name that all ranks share, and that no earlier workers had. Every rank calls it.

    torchrun's count of restarts differs between hosts, since only a host whose own worker failed counts one.
    """
    own = secrets.token_hex(8)
    if rank:
        store.set(f"paceline/asker/{rank}", own)
        attempt: str = store.get(f"paceline/attempt/{own}").decode()
        store.add(f"paceline/told/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"paceline/told/{own}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise PacelineError("not every rank has joined the job in time. Check that all of them have started.")
        askers = store.multi_get([f"paceline/asker/{other}" for other in range(1, world_size)])  # Some may be earlier.
        store.multi_set([f"paceline/attempt/{asker.decode()}" for asker in askers], [own] * len(askers))
        time.sleep(0.02)
    return own


def choose_gloo_interface(store: Any, rank: int, world_size: int) -> None:
    """Set `GLOO_SOCKET_IFNAME`, unless it is set, to the interface that leads to the other hosts. Every rank calls it.

    Gloo would listen on what the host's name resolves to, which is often loopback.
    """
    server = store
    while hasattr(server, "underlying_store"):
        server = server.underlying_store
    own = next(_outward_addresses([server.host] if hasattr(server, "host") else []), "")
    store.set(f"address/{rank}", own)
    if os.getenv("GLOO_SOCKET_IFNAME"):
        return
    if not own:  # This is the store's host, whose route to its own name tells nothing.
        others = store.multi_get([f"address/{other}" for other in range(world_size)])
        own = next(_outward_addresses(address.decode() for address in others if address), "")
    if interface := interfaces.having(own):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def slurm_hosts(node_list: str) -> list[str]:
    """The names in a list such as `cpu7,rack[1-2]-gpu[08-11,15]`, in Slurm's order."""
    return list(chain.from_iterable(map(_expand, re.findall(r"(?:[^,\[]|\[.*?\])+", node_list))))


def _find_job(rank_info: RankInfo) -> tuple[str, list[str]]:
    """The job's id, and its hosts with rank 0's first. Either is empty if the launcher does not tell."""
    if is_srun_task():
        job = f"{os.getenv('SLURM_JOB_ID')}.{os.getenv('SLURM_STEP_ID')}"
        return job, slurm_hosts(os.getenv("SLURM_STEP_NODELIST", ""))
    if "PMI_FD" in os.environ and not (os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT")):
        # A process has one PMI session, which an MPI library may have opened.
        if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
            return mpi.COMM_WORLD.bcast(secrets.token_hex()), mpi.COMM_WORLD.allgather(socket.gethostname())
        with suppress(OSError, KeyError, ValueError):  # Such as when a wrapper script has closed the connection.
            return _ask_pmi(rank_info)
    job = " ".join(filter(None, map(os.getenv, _MPI_JOB_IDS)))
    if rank_info.local_world_size == rank_info.world_size:
        return job, ["localhost"]
    return job, _ask_pmix_for_hosts(rank_info.world_size) if "PMIX_NAMESPACE" in os.environ else []


def _expand(pattern: str) -> Iterator[str]:
    if not (match := re.fullmatch(r"(.*?)\[([\d,-]+)\](.*)", pattern)):
        yield pattern
        return
    for span in match[2].split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{match[1]}{number:0{len(first)}}{rest}" for rest in _expand(match[3]))


def _find_addresses(hosts: list[str]) -> tuple[str, str | None]:
    """The first host's address, and this host's on the way to the others.

    A host's own name often resolves to loopback, so the first host takes both from its route to another.
    """
    try:
        first, own = interfaces.route_to(hosts[0], socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"{socket.gethostname()} cannot find {hosts[0]}, where rank 0 runs ({error.strerror}). "
            "Set MASTER_ADDR to an IPv4 address of that host, or start the job with `paceline launch`."
        ) from error
    if not first.startswith("127."):
        return first, own
    if outward := next(_outward_addresses(dict.fromkeys(hosts[1:])), None):
        return outward, outward
    return first, own if set(hosts) == {"localhost"} else None


def _outward_addresses(hosts: Iterable[str]) -> Iterator[str]:
    for host in hosts:
        try:
            _, own = interfaces.route_to(host, socket.AF_INET)
        except OSError:
            continue  # Only rank 0's name has to resolve.
        if not own.startswith("127."):
            yield own


def _ask_pmi(rank_info: RankInfo) -> tuple[str, list[str]]:
    """The job's id and each rank's host, over the PMI-1 connection that Hydra opens for each process."""
    if not os.get_inheritable(descriptor := int(os.environ["PMI_FD"])):
        raise OSError("PMI's connection was closed, and its number is now that of a file of this process")
    connection = socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM)
    with connection, connection.makefile() as replies:

        def ask(request: str) -> dict[str, str]:
            connection.sendall(f"cmd={request}\n".encode())
            return dict(re.findall(r"(\w+)=(\S*)", replies.readline()))

        ask("init pmi_version=1 pmi_subversion=1")
        job = ask("get_my_kvsname")["kvsname"]
        ask(f"put kvsname={job} key=paceline-host-{rank_info.rank} value={socket.gethostname()}")
        ask("barrier_in")
        hosts = [ask(f"get kvsname={job} key=paceline-host-{rank}")["value"] for rank in range(rank_info.world_size)]
        ask("finalize")
        return job, hosts


class _PmixProcess(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _PmixText(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p))


def _ask_pmix_for_hosts(world_size: int) -> list[str]:
    """Each rank's host, which Open MPI puts in no variable. There are none if its PMIx library is hidden."""
    try:
        pmix = ctypes.CDLL("libpmix.so.2")
    except OSError:
        return []
    process, answer, no_options = _PmixProcess(), ctypes.POINTER(_PmixText)(), (None, ctypes.c_size_t(0))
    if pmix.PMIx_Init(ctypes.byref(process), *no_options) != 0:
        return []
    try:
        hosts = []
        for rank in range(world_size):
            process.rank = rank
            if pmix.PMIx_Get(ctypes.byref(process), b"pmix.hname", *no_options, ctypes.byref(answer)) != 0:
                return []
            hosts.append(answer.contents.text.decode())
        return hosts
    finally:
        pmix.PMIx_Finalize(*no_options)
