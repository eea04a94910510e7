"""The batches that a rank trains on in each step."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache

import torch
from torch import Tensor

from paceline.data.balancing import Balancer
from paceline.data.loading import Batch, Sample, TrainingOrder
from paceline.recipes.trainer.progress import print_progress
from paceline.text import format_list

Load = Callable[[Iterator[list[Sample]]], AbstractContextManager[Iterator[Batch]]]
Feed = Callable[[int], Batch | None]
"""This rank's next batch of the given step, or None once it has no more. Steps are asked for in order."""


@contextmanager
def lockstep_shares(load: Load, samples: Iterator[list[Sample]], first_step: int) -> Iterator[Feed]:
    """One batch a step. It is one stream for all steps, so an epoch's first batches are ready when it starts."""
    due = first_step

    def feed(step: int) -> Batch | None:
        nonlocal due
        if step < due:
            return None
        due += 1
        return next(batches)

    with load(samples) as batches:
        yield feed


@contextmanager
def dynamic_shares(
    load: Load, order: TrainingOrder, steps: range, next_batch_number: Callable[[], int]
) -> Iterator[Feed]:
    """Each share of each step goes to the rank that takes its number from a counter, so slow ranks take fewer."""
    pending_steps: deque[int] = deque()
    loaded: deque[Batch] = deque()

    def samples() -> Iterator[list[Sample]]:
        while (number := next_batch_number()) < len(steps) * order.world_size:
            position, share = divmod(number, order.world_size)
            pending_steps.append(steps[position])
            yield order.batch(steps[position], share)

    def feed(step: int) -> Batch | None:
        if not loaded and (batch := next(batches, None)) is not None:
            loaded.append(batch)
        if not loaded or pending_steps[0] > step:
            return None
        pending_steps.popleft()
        return loaded.popleft()

    with load(samples()) as batches:
        yield feed


def repeat_batch(batch: Batch) -> Load:
    """A loader that does no work."""

    @lru_cache(maxsize=1)
    def of_size(examples: int) -> Batch:
        return [tensor[torch.arange(examples) % len(tensor)] for tensor in batch]

    return lambda samples: nullcontext(of_size(len(step_samples)) for step_samples in samples)


class BalancedShares:
    """For --balance. The updaters weight each loss by its examples, so any shares give the same average."""

    def __init__(self, order: TrainingOrder, steps: range, device: torch.device) -> None:
        self._order, self._steps = order, steps
        self._balancer = Balancer(order.global_batch_size, device)
        self._schedule = self._balancer.schedule(steps.start)
        self._examples = 0

    def samples(self) -> Iterator[list[Sample]]:
        return (self._order.part(step, self._schedule.draw(self._order.global_batch_size)) for step in self._steps)

    def begin_step(self) -> None:
        self._balancer.stopwatch.next_step(self._examples)
        self._examples = 0
        if self._balancer.step(self._schedule):
            shares, step = format_list(self._balancer.shares, most=16), self._schedule.changes[-1][0]
            print_progress(f"From step {step + 1}, the workers' shares of the batch are {shares}.")

    def timing_backward(self, loss: Tensor, examples: int) -> AbstractContextManager[None]:
        self._examples += examples
        return self._balancer.stopwatch.backward(loss)
