"""Joining the job that any launcher, or the script itself, has started, and choosing this rank's GPU."""

import itertools
import json
import os
import re
import socket
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from paceline import _torch, log
from paceline._torch import patches
from paceline.errors import InputError
from paceline.runtime import sitehook
from paceline.runtime.ranks import RankInfo, current_rank_info, stated_local_rank
from paceline.runtime.rendezvous import (
    agree_on_attempt,
    choose_gloo_interface,
    rendezvous_variables,
    store_outlives_workers,
)

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # On the PCI bus.

_HINT_SECONDS = 60
_LONGEST_TIMEOUT_SECONDS = 20 * 86_400  # torch counts some timeouts in milliseconds, in 32 bits.


class GpuView(NamedTuple):
    """A host's GPUs as one rank sees them. A rank that trains on the CPU sees none."""

    uuids: Sequence[str] = ()
    chosen: int | None = None
    """The index of the GPU that the script named or made current, which it may share."""
    is_masked: bool = False
    """CUDA_VISIBLE_DEVICES is set."""


def has_gpu(root: Path = Path("/")) -> bool:
    """Whether this process is meant to train on a GPU, even one that torch cannot use for want of a driver."""
    if torch.cuda.is_available():
        return True
    if not torch.version.cuda or not re.match(r"\s*(\d|GPU-|MIG-)", os.getenv("CUDA_VISIBLE_DEVICES", "0")):
        return False
    # A container or a batch job without GPUs sees its host's on the bus, but cannot open them.
    if any(os.access(file, os.R_OK | os.W_OK) for file in root.glob("dev/nvidia[0-9]*")):
        return True
    return any(
        (card / "vendor").read_text().strip() == _NVIDIA and (card / "class").read_text().startswith(_DISPLAY_CLASS)
        for card in root.glob("sys/bus/pci/devices/*")
        if not (card / "driver").exists()
    )


def view_gpus(named: int | None) -> GpuView:
    """Raise if torch cannot use any. This takes no memory on them."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"torch {torch.__version__} cannot use a GPU on {socket.gethostname()} ({str(error).strip()}). Check that "
            "`nvidia-smi` works, and install a build of torch for its CUDA version or a newer driver. "
            'To train on the CPU, set CUDA_VISIBLE_DEVICES="" and ask for no GPU.'
        ) from error
    uuids = [identify_gpu(index) for index in range(torch.cuda.device_count())]
    is_masked = "CUDA_VISIBLE_DEVICES" in os.environ
    return GpuView(uuids, (torch.cuda.current_device() or None) if named is None else named, is_masked)


def identify_gpu(index: int) -> str:
    """A name that is the same in all processes of a host that use this GPU, whatever index they have for it."""
    card = torch.cuda.get_device_properties(index)
    # The MIG instances of a card may all report the card's UUID.
    return f"{card.uuid} ({os.getenv('CUDA_VISIBLE_DEVICES')})" if "MIG" in card.name else str(card.uuid)


def choose_gpu(rank: int, views: Mapping[int, GpuView], local_ranks: Mapping[int, int]) -> int:
    """The index of the GPU for `rank`, given its host's ranks. Raise if it would get none, or another's unasked."""
    # GPU 0 is current until a script chooses, so it counts as chosen only where another rank has chosen another.
    script_chooses = any(view.chosen for view in views.values())

    def index_of(some_rank: int) -> int:
        view = views[some_rank]
        if view.chosen is not None or script_chooses:
            return view.chosen or 0
        # A scheduler that shows each task only its own card numbers that card 0.
        return 0 if view.is_masked and len(view.uuids) == 1 else local_ranks[some_rank]

    own, index = views[rank], index_of(rank)
    if index >= len(own.uuids):
        raise InputError(
            f"local rank {local_ranks[rank]} needs GPU {index}, but this host shows {len(own.uuids)} GPUs. "
            "Start at most one worker for each GPU, and check CUDA_VISIBLE_DEVICES."
        )
    taken = {
        view.uuids[index_of(other)]: other
        for other, view in views.items()
        if other != rank and index_of(other) < len(view.uuids)
    }
    if own.chosen is None and (other := taken.get(own.uuids[index])) is not None:
        raise InputError(
            f"ranks {min(rank, other)} and {max(rank, other)} would both train on the GPU {own.uuids[index]} of "
            f"{socket.gethostname()}. Start at most one worker for each GPU, and check CUDA_VISIBLE_DEVICES. "
            f'To share a GPU on purpose, name it: `paceline.init("cuda:{index}")`.'
        )
    return index


@dataclass(frozen=True)
class Job:
    rank: int
    world_size: int
    local_rank: int
    device: torch.device


class _Peer(NamedTuple):
    """What each rank tells the others, so that they can work out their local ranks and GPUs."""

    host: str
    local_rank: int | None
    """None if no launcher gave it one."""
    gpus: GpuView

    @property
    def depends_on_others(self) -> bool:
        return self.local_rank is None or (bool(self.gpus.uuids) and self.gpus.chosen is None)


_joined: tuple[weakref.ref[dist.ProcessGroup], Job] | None = None
_join_numbers = itertools.count()


def init(device: torch.device | str | None = None) -> Job:
    """Join the job, or make a job of one, and set up torch.distributed's default group. Every rank calls it.

    `device` defaults to the GPU that the script has made current, else to the one numbered as the local rank, or to the
    CPU on a host without one. Ranks share a GPU only if they name it.
    A default group that exists already is kept. Later calls return the same job, for as long as that group lasts.
    """
    global _joined
    if _joined is not None and dist.is_initialized() and _joined[0]() is dist.group.WORLD:
        return _joined[1]
    sitehook.install()  # In case a wrapper script replaced the PYTHONPATH that carries it.
    patches.track_addresses()  # A script may take an address before it calls parallelize.
    if device is None:
        device = getattr(dist.group.WORLD, "bound_device_id", None) or ("cuda" if has_gpu() else "cpu")
    device = torch.device(device)
    gpus = view_gpus(device.index) if device.type == "cuda" else GpuView()
    if not dist.is_initialized():
        _start_default_group(current_rank_info(), device)
    assert dist.group.WORLD is not None
    rank, world_size = dist.get_rank(), dist.get_world_size()
    peers = _find_peers_on_host(_Peer(identify_machine(), stated_local_rank(rank, world_size), gpus), rank, world_size)
    local_ranks = {
        other: position if peer.local_rank is None else peer.local_rank
        for position, (other, peer) in enumerate(peers.items())
    }
    if device.type == "cuda":
        views = {other: peer.gpus for other, peer in peers.items()}
        device = torch.device("cuda", choose_gpu(rank, views, local_ranks))
        torch.cuda.set_device(device)
    _joined = weakref.ref(dist.group.WORLD), Job(rank, world_size, local_ranks[rank], device)
    return _joined[1]


def identify_machine() -> str:
    """The same for all processes that may share GPUs."""
    boot = Path("/proc/sys/kernel/random/boot_id")  # Cloned machines share a name.
    return f"{socket.gethostname()} {boot.read_text() if boot.exists() else ''}"


def _find_peers_on_host(own: _Peer, rank: int, world_size: int) -> dict[int, _Peer]:
    """This host's ranks in order, or this rank alone, with no wait, if it does not depend on them.

    They talk through the group's store, since a collective over NCCL would need the GPU that is yet to be chosen.
    """
    if world_size == 1:
        return {rank: own}
    store = dist.PrefixStore(f"paceline/init/{next(_join_numbers)}", _torch.default_store())
    store.set(f"peer/{rank}", json.dumps(own))
    if not own.depends_on_others:
        return {rank: own}
    with _hint_if_slow(f"rank {rank} of {world_size} is still waiting in init(), which every rank must call."):
        records = [json.loads(store.get(f"peer/{other}")) for other in range(world_size)]
    peers = [_Peer(host, local_rank, GpuView(*gpus)) for host, local_rank, gpus in records]
    store.set(f"read/{rank}", "")
    if rank == 0:  # The store may end with this process.
        store.wait([f"read/{other}" for other, peer in enumerate(peers) if peer.depends_on_others])
        for other in range(world_size) if store_outlives_workers() else ():
            store.delete_key(f"peer/{other}")
            store.delete_key(f"read/{other}")
    return {other: peer for other, peer in enumerate(peers) if peer.host == own.host}


def _start_default_group(rank_info: RankInfo, device: torch.device) -> None:
    rank, world_size, *_ = rank_info
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if world_size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    os.environ.update(rendezvous_variables(rank_info))
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(
            f"rank {rank} of {world_size} cannot find rank 0 without {' and '.join(missing)}. "
            "Start the job with `paceline launch`, or set them to an address and a free port of rank 0's host."
        )
    # A shell under `srun --pty` has a task's variables, though no other task will run what is typed there.
    meeting = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    with _hint_if_slow(
        f"{rank_info} of {world_size} is still waiting for the others at {meeting}. "
        "Check that all have started and can reach it, or set RANK=0 WORLD_SIZE=1 to run alone."
    ):
        timeout = _collective_timeout()
        store, *_ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout or dist.default_pg_timeout))
        store.set_timeout(timeout or dist.default_pg_timeout)
        attempt = agree_on_attempt(store, rank, world_size) if store_outlives_workers() else ""
        store = dist.PrefixStore(f"default_pg/{attempt}", store)
        choose_gloo_interface(store, rank, world_size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def _hint_if_slow(hint: str) -> AbstractContextManager[None]:
    # Under `paceline launch`, the launcher says so.
    return nullcontext() if sitehook.worker_folder() else log.warning_after(_HINT_SECONDS, hint)


def _collective_timeout() -> timedelta | None:
    # Outlast the launcher's patience: it can name the rank that hangs, while torch's timeout blames those that wait.
    stall_seconds = os.environ.get(sitehook.STALL_VARIABLE)
    if stall_seconds is None:
        return None
    seconds = float(stall_seconds) + 300 + float(os.environ.get(sitehook.OUTAGE_VARIABLE) or 0)
    return timedelta(seconds=min(seconds, _LONGEST_TIMEOUT_SECONDS))


sitehook.declare_communication_code(__file__)
