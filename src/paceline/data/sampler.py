"""`BalancedSampler`: shares of each batch that suit the workers."""

import inspect
import math
import traceback
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.utils.data import Sampler

from paceline import _torch
from paceline._torch.patches import Patches
from paceline.data.balancing import Balancer
from paceline.data.weighting import Batch, DataPass, note_inputs, weighted
from paceline.errors import InputError, require_integer
from paceline.runtime import collectives
from paceline.runtime.job import init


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
        self._pass: DataPass | None = None
        self._patches = Patches.shared()
        self._patches.weight_backwards(weighted)
        weakref.finalize(self, model.register_forward_pre_hook(note_inputs, with_kwargs=True).remove).atexit = False

    @property
    def shares(self) -> list[int]:
        """How many examples of a global batch each rank gets, by the latest measurements."""
        return list(self._balancer.shares)

    @property
    def sampler(self) -> Self:
        """Lightning calls `set_epoch` on this attribute of a batch sampler."""
        return self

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
        done = self._resumed_examples(self.epoch)
        if not done and self._pass and self._pass.epoch == self.epoch:
            done = self._first_example(self._pass.done)
        return {"epoch": self.epoch, "examples": done, "global_batch_size": self.global_batch_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next pass over that epoch begins where the state was saved."""
        if state["examples"] and state["global_batch_size"] != self.global_batch_size:
            raise InputError(
                f"the sampler was saved in the middle of an epoch with a global batch of {state['global_batch_size']}, "
                f"but now has {self.global_batch_size}. Keep it, or leave the sampler out to restart the epoch."
            )
        self.epoch, self._resumed, self._pass = state["epoch"], (state["epoch"], state["examples"]), None

    def _resumed_examples(self, epoch: int) -> int:
        if self._pass and self._pass.was_used:
            self._resumed = None
        return self._resumed[1] if self._resumed and self._resumed[0] == epoch else 0

    def _first_example(self, batch: int) -> int:
        return self.num_examples if batch >= len(self) and not self.drop_last else batch * self.global_batch_size

    def _begin_pass(self, position: tuple[int, int] | None) -> DataPass:
        """`position` is an epoch and the examples of it that are done."""
        if position is None:
            # A StatefulDataLoader loads its state only now, and so after the call of `set_epoch`.
            epoch = self.epoch if self._chosen_epoch is None else self._chosen_epoch
            position = epoch, self._resumed_examples(epoch)
            self._chosen_epoch = None
        self.epoch, done = position
        first = min(math.ceil(done / self.global_batch_size), len(self))
        self._pass = DataPass(self.epoch, first, self._balancer, self._device)
        return self._pass

    def _end_pass(self, ended: DataPass, outer: DataPass | None) -> None:
        """A look at one batch in the middle of an epoch leaves that epoch's pass in charge."""
        ended.is_open = False
        if self._pass is ended and not ended.was_used and outer and outer.is_open and outer.epoch == ended.epoch:
            self._pass, DataPass.latest = outer, weakref.ref(outer)


class _Iterator(Iterator[list[int]]):
    """Not a generator, since a DataLoader shows that it hands out a batch by asking for another, even past the end.

    A DataLoader also makes iterators that it never uses, so this one begins only when it is asked for a batch.
    """

    def __init__(self, sampler: BalancedSampler) -> None:
        self._sampler = sampler
        self._position: tuple[int, int] | None = None
        self._pass: DataPass | None = None

    def __next__(self) -> list[int]:
        sampler = self._sampler
        if self._pass is None:
            _refuse_second_sharding()
            outer, self._pass = sampler._pass, sampler._begin_pass(self._position)
            self._pass.is_open = True
            weakref.finalize(self, sampler._end_pass, self._pass, outer).atexit = False
            shuffler = np.random.default_rng([sampler.seed, self._pass.epoch])
            self._order = (shuffler.permutation if sampler.shuffle else np.arange)(sampler.num_examples)
        data_pass = self._pass
        indices: list[int] | None = None
        if (number := data_pass.schedule.next_batch) < len(sampler):
            examples = self._order[sampler._first_example(number) : sampler._first_example(number + 1)]
            own = data_pass.schedule.draw(len(examples))
            indices = examples[own.start : own.stop].tolist()
            weight = len(own) * sampler._world_size / len(examples)
            data_pass.drawn.append(Batch(len(own), weight, len(examples) == sampler.global_batch_size))
        data_pass.is_all_drawn = indices is None
        if not _torch.is_filling_loader(inspect.currentframe()):
            data_pass.hand_out()
        if indices is None:
            raise StopIteration
        return indices

    def state_dict(self) -> dict[str, int]:
        """For a StatefulDataLoader, which itself allows for the batches that it has drawn ahead."""
        if self._pass is None:
            return dict(zip(("epoch", "examples"), self._position or (), strict=False))
        return {
            "epoch": self._pass.epoch,
            "examples": self._sampler._first_example(self._pass.schedule.next_batch),
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = (state["epoch"], state["examples"]) if state else None
        self._sampler._resumed = None


def _refuse_second_sharding() -> None:
    """Accelerate would give each rank only some of its batches, and drop the others."""
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if any(caller.startswith("BatchSamplerShard.") for caller in callers):
        raise InputError(
            "a BalancedSampler's batches are this worker's already, so Accelerate must not divide them again. Leave "
            "its DataLoader out of accelerator.prepare, and move each batch to accelerator.device yourself."
        )
