"""Chooses each worker's examples for a step, and loads them onto the device in background processes.

The order depends only on the arguments, so a run can be repeated.
"""

import math
import os
import signal
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from paceline.errors import InputError, PacelineError, file_error

Example = tuple[Tensor, ...]
Batch = list[Tensor]

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


class Sample(NamedTuple):
    """An example's index, and the seed of its augmentation."""

    example: int
    seed: int


@dataclass(frozen=True)
class TrainingOrder:
    """One shuffle an epoch, cut into global batches, each of which is divided among the workers.

    Every worker takes equally many steps, so none waits for a peer that has run out. Every batch is full, so each
    weighs the same in the mean and BatchNorm never gets a lone leftover: an epoch's last global batch is topped up
    from the start of its shuffle. The global batches do not depend on how many workers share them. Where
    that number does not divide a batch, the first workers take one example more.
    """

    num_examples: int
    global_batch_size: int
    world_size: int
    seed: int

    def __post_init__(self) -> None:
        if self.global_batch_size < self.world_size:
            raise InputError(
                f"the global batch must be at least the number of workers ({self.world_size}), "
                f"but got {self.global_batch_size}. Raise --global-batch-size, or use fewer workers."
            )

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_examples / self.global_batch_size)

    def share(self, rank: int) -> int:
        """How many examples of each global batch are this worker's."""
        return self._first_of(rank + 1) - self._first_of(rank)

    def batch(self, step: int, rank: int) -> list[Sample]:
        """A worker's share of a step, which counts from the start of the run."""
        return self.part(step, range(self._first_of(rank), self._first_of(rank + 1)))

    def part(self, step: int, positions: range) -> list[Sample]:
        """Those at `positions` in a step's global batch."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        examples, seeds = _shuffle(self.num_examples, self.seed, epoch)
        start = step_in_epoch * self.global_batch_size
        own = examples.take(range(start + positions.start, start + positions.stop), mode="wrap")
        return list(map(Sample, own.tolist(), seeds[own].tolist()))

    def batches(self, rank: int, steps: range) -> Iterator[list[Sample]]:
        return (self.batch(step, rank) for step in steps)

    def _first_of(self, rank: int) -> int:
        each, left_over = divmod(self.global_batch_size, self.world_size)
        return rank * each + min(rank, left_over)


@lru_cache(maxsize=2)
def _shuffle(num_examples: int, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng([seed, epoch])
    return generator.permutation(num_examples), generator.integers(2**63, size=num_examples)


def validation_batches(num_examples: int, batch_size: int, rank: int, world_size: int) -> Iterator[list[Sample]]:
    """Across ranks, each example appears exactly once. A worker's last batch may be short, and it may have none."""
    shard = range(rank, num_examples, world_size)
    for start in range(0, len(shard), batch_size):
        yield [Sample(example, seed=example) for example in shard[start : start + batch_size]]


class Examples(Protocol):
    """Tuples of tensors. Those whose length differs between examples are padded with zeros to the batch's longest.

    Randomness comes from torch's global generator or from `torch.initial_seed()`, which is the sample's seed.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> Example: ...


@contextmanager
def load_batches(
    examples: Examples, samples: Iterable[list[Sample]], *, processes: int, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """One batch for each list of samples, the same for any number of `processes`. With 0, the caller loads them."""
    try:
        with closing(_load(examples, samples, processes, device)) as batches:
            yield batches
    except RuntimeError as error:
        # torch raises this from a signal handler, so it can surface anywhere in the caller's block.
        if not str(error).startswith("DataLoader worker"):
            raise
        raise PacelineError(
            f"{str(error).rstrip('. ')}. If memory ran out, lower --data-nthreads or --batch-size."
        ) from error


def _load(
    examples: Examples, samples: Iterable[list[Sample]], processes: int, device: torch.device
) -> Generator[Batch]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more processes than cores do no harm
        loader = DataLoader(
            _BatchLoader(examples),
            sampler=samples,
            batch_size=None,
            num_workers=processes,
            multiprocessing_context="fork" if processes else None,  # so that they share the index
            worker_init_fn=partial(_exit_with_parent, os.getpid()),
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or the loader would advance the generator that dropout uses
        )
        # New processes inherit the mask, which blocks these signals from their first instruction on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    copier = torch.cuda.Stream(device) if device.type == "cuda" else None
    for batch in batches:
        if isinstance(batch, PacelineError):
            raise batch
        yield batch if copier is None else _copy_to_gpu(batch, copier)


def _copy_to_gpu(batch: Batch, copier: torch.cuda.Stream) -> Batch:
    """The host is ahead of its GPU, so on a stream of its own the copy overlaps the end of the step before."""
    training = torch.cuda.current_stream(copier.device)
    with torch.cuda.stream(copier):
        copies = [tensor.to(copier.device, non_blocking=True) for tensor in batch]
    training.wait_stream(copier)
    for copy in copies:
        copy.record_stream(training)
    return copies


def _exit_with_parent(parent: int, _: int) -> None:
    """A loader process ends when its parent tells it to or dies.

    It outlives a signal to the whole group, after which the parent needs batches to reach the step at which it saves.
    """

    def watch() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(_STOP_SIGNALS, 0.5)
            if received and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


@dataclass(frozen=True)
class _BatchLoader(Dataset[Batch | PacelineError]):
    examples: Examples

    def __getitem__(self, samples: list[Sample]) -> Batch | PacelineError:
        try:
            with torch.random.fork_rng(devices=[]):
                return _stack([self._prepare(sample) for sample in samples])
        except PacelineError as error:
            return error  # raised here, it would reach the user with this process's traceback pasted into its message
        except OSError as error:
            return file_error(f"{error.filename or 'an example'} cannot be read", error, "Check its permissions.")

    def _prepare(self, sample: Sample) -> Example:
        torch.default_generator.manual_seed(sample.seed)
        return self.examples[sample.example]


def _stack(examples: list[Example]) -> Batch:
    try:
        return [
            default_collate(column) if len({tensor.shape for tensor in column}) == 1 else pad_sequence(column, True)
            for column in map(list, zip(*examples, strict=True))
        ]
    except RuntimeError as error:
        if "shared memory" not in str(error):
            raise
        raise PacelineError(
            f"a loader process has no room for its batch: {error}. "
            "Enlarge /dev/shm (in Docker, with --shm-size), or pass --data-nthreads 0."
        ) from error
