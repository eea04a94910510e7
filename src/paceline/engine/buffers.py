"""Keeps every rank's buffers, such as BatchNorm statistics, equal to rank 0's."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor, nn

from paceline import _torch
from paceline.comm.channels import Channel, HostChannel
from paceline.comm.communicator import Communicator
from paceline.comm.executor import Work, precede_other_streams
from paceline.engine import aliases, guard
from paceline.engine.digests import summarise
from paceline.engine.hooks import NextForward
from paceline.engine.members import Members, are_identical
from paceline.engine.metadata import BufferWrites
from paceline.engine.overlap_warnings import reader_outside_forward
from paceline.engine.packing import PackedTensors

Shapes = tuple[list[torch.Size], list[torch.dtype]]


class Buffers:
    """Rank 0's values are sent when backward ends, if they `follow_backward`, or else as DDP does: before a forward.

    The two differ only if the loop writes a buffer in between, differently on each rank, and forward then reads it.
    A forward must start no collective, so such writes are measured, and the ranks compare the results later.
    """

    def __init__(self, members: Members, comm: Communicator, channel: Channel, *, follow_backward: bool) -> None:
        self._follow_backward = follow_backward
        self._members, self._comm, self._channel = members, comm, channel
        self._shapes: Shapes = [], []
        self._shared = PackedTensors([], comm.device)
        self._work: Work | None = None
        self._awaiting: list[Tensor] = []
        self._sent_ahead: list[Tensor] = []
        self._asking_rank_0: HostChannel | None = None
        self._next_forward = NextForward(self._before_forward)
        self._forward_is_due = False
        self._written: dict[str, Tensor] = {}
        self._change = 0.0
        self._read: list[str] = []

    def due_after_backward(self) -> list[Tensor]:
        """What to pass to `send_after_backward`, once the ranks have agreed on the shapes."""
        return self._members.buffers() if self._follow_backward or self._asking_rank_0 is not None else []

    def send_after_backward(self, buffers: list[Tensor], shapes: Shapes) -> None:
        if not self._send(buffers, shapes):
            return
        if self._follow_backward:
            self._adopt_when_touched(buffers)
            return
        self._sent_ahead = buffers
        if self._comm.rank == 0 and not aliases.is_held_elsewhere(buffers):
            guard.guard(buffers, lambda _: None)  # A guard that is still there shows that nothing has changed.

    def send_before_forward(self) -> None:
        """On NCCL they would queue behind all gradients. So they go ahead of those, and again only if they changed."""
        buffers = self._members.buffers()
        if self._comm.uses_nccl and self._comm.world_size > 1:
            self._asking_rank_0 = self._asking_rank_0 or self._comm.open_host_channel("buffers")
        if self._sent_ahead and self._asking_rank_0 is not None:
            is_fresh = are_identical(buffers, self._sent_ahead) and guard.are_guarded(buffers)
            is_stale = torch.tensor([self._comm.rank == 0 and not is_fresh], device="cpu")
            guard.lift(self._sent_ahead)
            self._sent_ahead = []
            self._asking_rank_0.maximise(is_stale).wait()
            if not is_stale:
                self._adopt_when_touched(buffers)
                return
        if self._send(buffers, shapes_of(buffers)):
            self._adopt_when_touched(buffers)

    def expect_use(self, _buffer: Tensor | None = None) -> None:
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
        guard.lift(self._sent_ahead)

    def stop_watching(self) -> None:
        """Forward is over."""
        self._forward_is_due = False
        self._next_forward.stop()
        guard.lift(self._written.values())

    def take_writes(self) -> BufferWrites:
        writes = BufferWrites(self._change, self._read.copy())
        self._written, self._change = {}, 0.0
        self._read.clear()
        return writes

    def _send(self, buffers: list[Tensor], shapes: Shapes) -> bool:
        """Start sending rank 0's values, and return whether there is anything to send."""
        self.settle()
        if not buffers or self._comm.world_size == 1:
            return False
        if shapes != self._shapes:
            self._shapes, self._shared = shapes, PackedTensors(buffers, self._comm.device)
        if self._comm.rank == 0:
            self._shared.copy_from(buffers)
        flat = self._shared.flat
        self._work = self._channel.submit(lambda group: group.broadcast(flat))
        return True

    def _adopt_when_touched(self, buffers: list[Tensor]) -> None:
        self._awaiting, self._forward_is_due = buffers, self._follow_backward
        if aliases.is_held_elsewhere(buffers):
            self._adopt()
            self._watch_for_forward()
        guard.guard(self._awaiting, self.expect_use)

    def _adopt(self) -> None:
        if not (buffers := self._awaiting):
            return
        if self._comm.rank and self._work is not None:
            self._work.wait()
        self._awaiting = []
        guard.lift(buffers)
        if self._comm.rank:
            self._shared.copy_to(buffers)
            precede_other_streams(self._comm.device)

    def _watch_for_forward(self) -> None:
        # Compiled code would be compiled again whenever the hook came or went.
        if self._follow_backward and not _torch.has_compiled():
            self._next_forward.watch()

    def _before_forward(self, module: nn.Module) -> None:
        if self._members.includes(module):
            self.stop_watching()
            with _torch.outside_transforms():
                self._measure_writes()

    def _measure_writes(self) -> None:
        buffers = self._members.buffers()
        if shapes_of(buffers) != self._shapes:
            return
        if any(map(_torch.belongs_to_transform, buffers)):  # `functional_call` has put them in the buffers' places.
            pairs = zip(buffers, self._shared.parts, strict=True)
            buffers = [shared if _torch.belongs_to_transform(buffer) else buffer for buffer, shared in pairs]
        if self._work is not None:  # Rank 0 has not waited yet.
            self._work.wait()
        written = self._shared.find_differing(buffers)
        names = list(self._members.named_buffers()) if written else []
        for position in written:
            name, buffer, shared = names[position], buffers[position], self._shared.parts[position]
            (now, norm), (before, earlier_norm) = summarise(buffer).tolist(), summarise(shared).tolist()
            self._change += (now - before) / (max(norm, earlier_norm) or 1.0)
            self._written[name] = buffer
            if aliases.is_held_elsewhere([buffer]):
                self._read.append(name)
            else:
                guard.guard([buffer], partial(_note_read, self._read, name))


def _note_read(read: list[str], name: str, _buffer: Tensor) -> None:
    if reader_outside_forward() is None:
        read.append(name)


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    with guard.bypassed():
        return list(map(attrgetter("shape"), tensors)), list(map(attrgetter("dtype"), tensors))
