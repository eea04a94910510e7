"""`BalancedSampler`: shares of each batch that suit the workers, and the weighting of their gradients."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Sampler

from paceline import _torch
from paceline._torch.patches import Patches
from paceline.comm.streams import cuda_for
from paceline.data.balancing import Balancer, ShareSchedule
from paceline.errors import InputError, require_integer
from paceline.runtime import collectives
from paceline.runtime.job import init

_HEADROOM = 1.5  # Beside what forward saves: backward's temporaries, workspace and fragmentation.


class BalancedSampler(Sampler[list[int]]):
    """A batch sampler that gives each worker as much of every global batch as suits its speed and its memory.

    The loss stays the mean over the worker's own batch. Each backward is weighted by that batch's size, so the averaged
    gradient is the one that a single process would get from the global batch. Every rank must make one, with the same
    arguments except for `max_batch_size`, which is the most that this worker is given.
    """

    def __init__(
        self,
        num_examples: int,
        global_batch_size: int,
        model: nn.Module,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        max_batch_size: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"`model` must be the torch.nn.Module that is trained, but got {type(model).__name__}.")
        job = init()
        self.epoch = 0
        self.num_examples = require_integer("num_examples", num_examples, minimum=job.world_size)
        self.global_batch_size = require_integer("global_batch_size", global_batch_size, minimum=job.world_size)
        self.seed, self.shuffle, self.drop_last = require_integer("seed", seed, minimum=0), shuffle, drop_last
        limit = math.inf if max_batch_size is None else require_integer("max_batch_size", max_batch_size, minimum=1)
        settings = ("num_examples", "global_batch_size", "seed", "shuffle", "drop_last")
        collectives.require_same({name: getattr(self, name) for name in settings}, device=job.device)
        self._world_size = job.world_size
        self._device = next(chain(model.parameters(), [torch.empty(0, device=job.device)])).device
        self._balancer = Balancer(self.global_batch_size, self._device, limit)
        self._chosen_epoch: int | None = None
        self._resumed: tuple[int, int] | None = None
        self._batches: _Batches | None = None
        self._patches = Patches.shared()
        self._patches.weight_backwards(_weighted)
        weakref.finalize(self, model.register_forward_pre_hook(_note_inputs, with_kwargs=True).remove).atexit = False

    @property
    def shares(self) -> list[int]:
        """How many examples of a global batch each rank gets, by the latest measurements."""
        return list(self._balancer.shares)

    def set_epoch(self, epoch: int) -> None:
        """Call before each epoch, so that it has a shuffle of its own."""
        self.epoch = self._chosen_epoch = require_integer("epoch", epoch, minimum=0)

    def __len__(self) -> int:
        """A last batch that lacks an example for some worker is added to the one before."""
        full, left_over = divmod(self.num_examples, self.global_batch_size)
        return full + (not self.drop_last and left_over >= self._world_size)

    def __iter__(self) -> Iterator[list[int]]:
        return _Iterator(self)

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its examples have been trained on. It suits any number of workers."""
        done = self._resumed[1] if self._resumed and self._resumed[0] == self.epoch else 0
        if not done and self._batches and self._batches.epoch == self.epoch:
            done = self._first_example(self._batches.done)
        return {"epoch": self.epoch, "examples": done, "global_batch_size": self.global_batch_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next pass over that epoch begins where the state was saved."""
        if state["examples"] and state["global_batch_size"] != self.global_batch_size:
            raise InputError(
                f"the sampler was saved in the middle of an epoch with a global batch of {state['global_batch_size']}, "
                f"but now has {self.global_batch_size}. Keep it, or leave the sampler out to restart the epoch."
            )
        self.epoch, self._resumed, self._batches = state["epoch"], (state["epoch"], state["examples"]), None

    def _first_example(self, batch: int) -> int:
        return self.num_examples if batch >= len(self) and not self.drop_last else batch * self.global_batch_size

    def _begin_pass(self, position: tuple[int, int] | None) -> "_Batches":
        """`position` is an epoch and the examples of it that are done."""
        if position is None:
            # A StatefulDataLoader loads its state only now, and so after the call of `set_epoch`.
            epoch = self.epoch if self._chosen_epoch is None else self._chosen_epoch
            position = self._resumed if self._resumed and self._resumed[0] == epoch else (epoch, 0)
            self._chosen_epoch = None
        (self.epoch, done), self._resumed = position, None
        first = min(math.ceil(done / self.global_batch_size), len(self))
        self._batches = _Batches(self.epoch, first, self._balancer, self._device)
        return self._batches


class _Iterator(Iterator[list[int]]):
    """Not a generator, since a DataLoader shows that it hands out a batch by asking for another, even past the end.

    A DataLoader also makes iterators that it never uses, so this one begins only when it is asked for a batch.
    """

    def __init__(self, sampler: BalancedSampler) -> None:
        self._sampler = sampler
        self._position: tuple[int, int] | None = None
        self._batches: _Batches | None = None

    def __next__(self) -> list[int]:
        sampler = self._sampler
        if self._batches is None:
            self._batches = sampler._begin_pass(self._position)
            self._batches.is_open = True
            weakref.finalize(self, setattr, self._batches, "is_open", False).atexit = False
            shuffler = np.random.default_rng([sampler.seed, self._batches.epoch])
            self._order = (shuffler.permutation if sampler.shuffle else np.arange)(sampler.num_examples)
        batches = self._batches
        indices: list[int] | None = None
        if (number := batches.schedule.next_batch) < len(sampler):
            examples = self._order[sampler._first_example(number) : sampler._first_example(number + 1)]
            own = batches.schedule.draw(len(examples))
            indices = examples[own.start : own.stop].tolist()
            weight = len(own) * sampler._world_size / len(examples)
            batches.drawn.append(_Batch(len(own), weight, len(examples) == sampler.global_batch_size))
        if not _torch.is_filling_loader(inspect.currentframe()):
            batches.hand_out()
        if indices is None:
            raise StopIteration
        return indices

    def state_dict(self) -> dict[str, int]:
        """For a StatefulDataLoader, which itself allows for the batches that it has drawn ahead."""
        if self._batches is None:
            return dict(zip(("epoch", "examples"), self._position or (), strict=False))
        return {
            "epoch": self._batches.epoch,
            "examples": self._sampler._first_example(self._batches.schedule.next_batch),
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = (state["epoch"], state["examples"]) if state else None
        self._sampler._resumed = None


class _Batch(NamedTuple):
    size: int
    weight: float
    is_full: bool


class _Batches:
    """One pass over the data: the batches that have been drawn, and which of them the loop is training on.

    That is the last that the loader handed out, unless the size of the model's input shows that the loop fetches ahead.
    """

    latest: Callable[[], "_Batches | None"] = staticmethod(lambda: None)

    def __init__(self, epoch: int, first: int, balancer: Balancer, device: torch.device) -> None:
        self.epoch, self.is_open = epoch, False
        self.schedule: ShareSchedule = balancer.schedule(first)
        self.drawn: list[_Batch] = []
        self.input_rows: int | None = None
        self._first, self.balancer, self._device = first, balancer, device
        self._handed_out, self._current = 0, -1
        self._fetches_ahead = self._is_new_step = False
        self._timed: list[_Batch] = []
        self._idle_bytes = 0

    @property
    def done(self) -> int:
        """How many of the epoch's batches the loop is through with, once its step has ended."""
        return self._first + (self._current + 1 if self._fetches_ahead else min(self._handed_out, len(self.drawn)))

    def hand_out(self) -> None:
        _Batches.latest = weakref.ref(self)
        self._handed_out += 1
        self._is_new_step = True
        is_typical = all(batch.is_full for batch in self._timed)
        self.balancer.stopwatch.next_step(sum(batch.size for batch in self._timed) * is_typical)
        self._timed = []
        if cuda := cuda_for(self._device):
            self._idle_bytes = cuda.memory_allocated(self._device)

    def begin_backward(self) -> float | None:
        """The weight of this backward, or None if it is not for one of these batches."""
        if (number := self._identify()) is None:
            return None
        if number != self._current:
            self._timed.append(self.drawn[number])
        self._current = number
        if self._is_new_step:
            self._is_new_step = False
            self.balancer.step(self.schedule, self._examples_that_fit(self.drawn[number].size))
        return self.drawn[number].weight

    def _identify(self) -> int | None:
        last = min(self._handed_out, len(self.drawn)) - 1
        for number in range(self._current + 1, last + 1):
            if self.drawn[number].size == self.input_rows:
                self._fetches_ahead |= number < last
                return number
        if self._fetches_ahead and self.drawn[self._current].size == self.input_rows:
            return self._current
        return last if self.is_open and self._handed_out <= len(self.drawn) else None

    def _examples_that_fit(self, size: int) -> float:
        """Call between forward and backward. A GPU's allocator shows what an example costs, and a CPU's does not."""
        if not (cuda := cuda_for(self._device)):
            return math.inf
        example_bytes = max((cuda.memory_allocated(self._device) - self._idle_bytes) / size, 1)
        usable_bytes = cuda.mem_get_info(self._device)[0] + cuda.memory_reserved(self._device)
        spare_bytes = usable_bytes - cuda.max_memory_allocated(self._device)
        return float(size + spare_bytes // (_HEADROOM * example_bytes))


@torch.compiler.disable
def _record_rows(inputs: object) -> None:
    if (batches := _Batches.latest()) is not None:
        batches.input_rows = _torch.count_rows(inputs)


def _note_inputs(model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """It refers to no sampler, so that a copy or a pickle of the model holds none."""
    if torch.is_grad_enabled():
        _record_rows((arguments, options))


@contextmanager
def _weighted(losses: list[Tensor]) -> Iterator[list[Tensor]]:
    """Scaling the loss, and not the gradients, is right for every exchange and for SyncBatchNorm too."""
    batches = _Batches.latest()
    if batches is None or (weight := batches.begin_backward()) is None:
        yield losses
        return
    with torch.enable_grad():
        losses = [loss * weight for loss in losses]
    with batches.balancer.stopwatch.backward(losses[0]):
        yield losses
