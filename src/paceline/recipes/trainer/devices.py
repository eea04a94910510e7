"""Chooses a rank's device, and splits a batch that would not fit in its memory into micro-batches."""

import math
import os
import resource
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from paceline.data.loading import Batch
from paceline.errors import InputError
from paceline.recipes.task import Task
from paceline.runtime.collectives import gather_json
from paceline.runtime.job import Job, identify_gpu, init

# By the controller's name, which is empty in cgroup v2.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}

# Beside the weights: gradients, the optimizer's state, the exchange's buffers and a checkpoint's copy.
_COPIES_OF_WEIGHTS = 6
# Beside what forward saves: backward's temporaries, workspace and fragmentation.
_HEADROOM = 1.3
_MIN_EXAMPLES = 2  # or BatchNorm might see a single value


def choose_device(gpus: Sequence[int] | None, local_rank: int) -> str | None:
    """What to pass to `init` for this --gpus. Without the flag that is None, and `init` takes the local rank's GPU.

    A worker starts one rank for each of its `gpus`, and those have consecutive local ranks.
    """
    if gpus is None:
        return None
    return f"cuda:{gpus[local_rank % len(gpus)]}" if gpus else "cpu"


def join(gpus: Sequence[int] | None) -> Job:
    """Join the job on this rank's device. Every rank calls it."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if gpus and len(gpus) > 1 else 0
    job = init(choose_device(gpus, local_rank))
    identity = identify_gpu(job.device.index) if job.device.type == "cuda" else ""
    check_devices(gather_json([socket.gethostname(), str(job.device), identity]))
    return job


def choose_local_device(gpus: Sequence[int] | None) -> torch.device:
    """For a command that joins no job."""
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus and gpus[0] >= visible:
        raise InputError(f'--gpus {gpus[0]} is not among the {visible} GPUs of this host. For the CPU, pass --gpus "".')
    return torch.device(choose_device(gpus, 0) or ("cuda" if visible else "cpu"))


def check_devices(ranks: Sequence[Sequence[str]]) -> None:
    """Refuse ranks that share a GPU, which `init` allows if they name it, or that mix GPUs with CPUs.

    Each rank gives its host, its device and its GPU's identity, which is empty on a CPU. Indices are not enough: under
    a scheduler that shows each task only its own GPU, every rank has GPU 0.
    """
    first_user: dict[tuple[str, str], int] = {}
    for rank, (host, device, identity) in enumerate(ranks):
        if bool(identity) != bool(ranks[0][2]):
            raise InputError(
                f"rank 0 on {ranks[0][0]} would compute on {ranks[0][1]}, but rank {rank} on {host} on {device}. "
                'Run `paceline doctor` to see which hosts have a working GPU, or pass --gpus "" to use CPUs on all.'
            )
        if identity and (other := first_user.setdefault((host, identity), rank)) != rank:
            raise InputError(
                f"ranks {other} and {rank} would share {device} on {host}, since --gpus applies to every worker of a "
                "host. Leave out --gpus, and each worker takes a GPU of its own (CUDA_VISIBLE_DEVICES limits the "
                "choice). Or start one worker on each host."
            )


def available_memory_bytes(device: torch.device) -> float:
    """This rank's part of the memory that is free. Every rank calls it, since several may share that memory."""
    machine = Path("/proc/sys/kernel/random/boot_id").read_text()  # the same in all containers on a machine
    pool = machine if device.type == "cpu" else identify_gpu(device.index)
    sharers = gather_json(pool).count(pool)
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] / sharers + cached_bytes
    free_bytes = min([_read_number("/proc/meminfo", "MemAvailable:") * 1024, *_cgroup_free_bytes()])
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_limit == resource.RLIM_INFINITY:
        return free_bytes / sharers
    return min(free_bytes / sharers, address_limit - _read_number("/proc/self/status", "VmSize:") * 1024)


def _cgroup_free_bytes() -> Iterator[int]:
    """The room under each limit of a container or a Slurm job. The page cache can be reclaimed, so it is free."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, used_name = _CGROUP_FILES[controller]
        for level in (Path(group), *Path(group).parents):
            limit = Path(f"/sys/fs/cgroup/{controller}{level}/{limit_name}")
            if limit.exists() and (text := limit.read_text().strip()) != "max":
                yield int(text) - _read_number(limit.with_name("memory.stat"), used_name)


def _read_number(path: Path | str, name: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])


def count_micro_batches(task: Task, load_sample: Callable[[int], Batch], shares: list[int], limit: int | None) -> int:
    """The number of micro-batches on every rank, such that none is over `limit` or too large for any rank.

    Every rank calls it, under the autocast that it will train with. `shares` are the sizes of all ranks' batches.
    """
    if limit is not None:
        return min(math.ceil(max(shares) / limit), min(shares))
    if min(shares) < 2 * _MIN_EXAMPLES:
        return 1
    fitting = min(gather_json(count_fitting_examples(task, load_sample)))
    return min(math.ceil(max(shares) / fitting), min(shares) // _MIN_EXAMPLES)


def count_own_micro_batches(examples: int, fitting: int, limit: int | None) -> int:
    """For ranks that each have a number of their own."""
    return (
        math.ceil(examples / limit) if limit else max(min(math.ceil(examples / fitting), examples // _MIN_EXAMPLES), 1)
    )


def count_fitting_examples(task: Task, load_sample: Callable[[int], Batch]) -> int:
    """How many this rank can compute at once. Every rank calls it."""
    batch = task.prepare(load_sample(_MIN_EXAMPLES + 1))
    row_bytes = _saved_bytes(task, batch, _MIN_EXAMPLES + 1) - _saved_bytes(task, batch, _MIN_EXAMPLES)
    weights_bytes = sum(parameter.nbytes for parameter in task.predictor.model.parameters())
    spare_bytes = available_memory_bytes(batch[0].device) - _COPIES_OF_WEIGHTS * weights_bytes
    return max(int(spare_bytes / max(_HEADROOM * row_bytes, 1)), 1)


def split_batch(batch: Batch, pieces: int) -> list[Batch]:
    return [list(piece) for piece in zip(*(tensor.tensor_split(pieces) for tensor in batch), strict=True)]


def _saved_bytes(task: Task, batch: Batch, rows: int) -> int:
    """The bytes that forward saves for backward. The buffers and the random state are left unchanged."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    buffers = [(buffer, buffer.clone()) for buffer in task.predictor.model.buffers()]
    gpus = [batch[0].device] if batch[0].is_cuda else []
    with torch.random.fork_rng(gpus), torch.autograd.graph.saved_tensors_hooks(note, lambda _: batch[0]):
        task.loss([tensor[:rows].clone() for tensor in batch])
    for buffer, before in buffers:
        buffer.copy_(before)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
