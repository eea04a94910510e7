"""Keeps every rank's buffers, such as BatchNorm statistics, equal to rank 0's."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from paceline import _torch
from paceline.comm.communicator import Channel, Communicator
from paceline.comm.executor import Work
from paceline.engine import guard
from paceline.engine.consistency import summarise
from paceline.engine.hooks import NextForward
from paceline.engine.members import Members
from paceline.engine.metadata import BufferWrites
from paceline.engine.overlap_warnings import reader_outside_forward
from paceline.plan.buckets import ALIGNMENT_BYTES

Shapes = list[tuple[torch.Size, torch.dtype]]


class Buffers:
    """Rank 0's values are sent when backward ends, if they `follow_backward`, or else as DDP does: before a forward.

    The two differ only if the loop writes a buffer in between, differently on each rank, and forward then reads it.
    A forward must start no collective, so such writes are measured, and the ranks compare the results later.
    """

    def __init__(self, members: Members, comm: Communicator, channel: Channel, *, follow_backward: bool) -> None:
        self.follow_backward = follow_backward
        self._members, self._comm, self._channel = members, comm, channel
        self._shapes: Shapes = []
        self._flat = torch.empty(0)
        self._staged: list[Tensor] = []
        self._work: Work | None = None
        self._awaiting: list[Tensor] = []
        self._next_forward = NextForward(self._measure_writes)
        self._forward_is_due = False
        self._written: dict[str, Tensor] = {}
        self._change = 0.0
        self._read: list[str] = []

    def current(self) -> list[Tensor]:
        return list(self._members.named_buffers().values())

    def broadcast(self, buffers: list[Tensor]) -> None:
        """Start sending rank 0's values of the `current` buffers. The other ranks adopt them at the first touch."""
        self.settle()
        if not buffers or self._comm.world_size == 1:
            return
        if (shapes := shapes_of(buffers)) != self._shapes:
            self._shapes = shapes
            self._stage(buffers)
        if self._comm.rank == 0:
            with torch.no_grad():
                _torch.foreach_copy(self._staged, buffers)
        flat = self._flat
        self._work = self._channel.submit(lambda group: group.broadcast(flat, 0).wait())
        self._awaiting, self._forward_is_due = buffers, self.follow_backward
        if guard.is_held_elsewhere(buffers):
            self._adopt()
            self._watch_for_forward()
        for buffer in self._awaiting:
            guard.guard(buffer, self.expect_use)

    def expect_use(self) -> None:
        """A buffer is about to be read, written or replaced."""
        if self._forward_is_due and reader_outside_forward() is not None:
            self._watch_for_forward()
        else:
            self._forward_is_due = False
        self._adopt()

    def settle(self) -> None:
        if self._awaiting:
            self.expect_use()
        if self._work is not None:
            self._work.wait()
            self._work = None

    def stop_watching(self) -> None:
        """Forward is over."""
        self._forward_is_due = False
        self._next_forward.stop()
        guard.lift(*self._written.values())

    def take_writes(self) -> BufferWrites:
        writes = BufferWrites(self._change, self._read.copy())
        self._written, self._change = {}, 0.0
        self._read.clear()
        return writes

    def _adopt(self) -> None:
        buffers = self._awaiting
        if buffers and self._comm.rank and self._work is not None:
            self._work.wait()
            # Through `.data`, so that a graph which saved a buffer can still run backward again.
            with guard.bypassed(), torch.inference_mode():
                _torch.foreach_copy([buffer.data for buffer in buffers], self._staged)
        self._awaiting = []
        guard.lift(*buffers)

    def _watch_for_forward(self) -> None:
        # Compiled code would be compiled again whenever the hook came or went.
        if self.follow_backward and not _torch.has_compiled():
            self._next_forward.watch()

    def _measure_writes(self, module: nn.Module) -> None:
        if not self._members.includes(module):
            return
        self.stop_watching()
        named = self._members.named_buffers()
        if shapes_of(list(named.values())) != self._shapes:
            return
        for (name, buffer), shared in zip(named.items(), self._staged, strict=True):
            if torch.equal(buffer, shared):
                continue
            (now, norm), (before, earlier_norm) = summarise(buffer).tolist(), summarise(shared).tolist()
            self._change += (now - before) / (max(norm, earlier_norm) or 1.0)
            self._written[name] = buffer
            if guard.is_held_elsewhere([buffer]):
                self._read.append(name)
            else:
                guard.guard(buffer, partial(_note_read, self._read, name))

    @torch.inference_mode(False)  # A first forward may be an evaluation.
    def _stage(self, buffers: Sequence[Tensor]) -> None:
        sizes_bytes = [buffer.nbytes + -buffer.nbytes % ALIGNMENT_BYTES for buffer in buffers]
        self._flat = torch.zeros(sum(sizes_bytes), dtype=torch.uint8, device=self._comm.device)
        self._staged = [
            part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
            for part, buffer in zip(self._flat.split(sizes_bytes), buffers, strict=True)
        ]


def _note_read(read: list[str], name: str) -> None:
    if reader_outside_forward() is None:
        read.append(name)


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
