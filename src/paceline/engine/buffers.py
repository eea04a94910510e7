"""Keeps every rank's buffers, such as BatchNorm statistics, equal to rank 0's."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from operator import attrgetter

import torch
from torch import Tensor, nn

from paceline import _torch
from paceline.comm.channels import Channel, HostChannel
from paceline.comm.communicator import Communicator
from paceline.comm.executor import Work
from paceline.engine import aliases, guard
from paceline.engine.digests import summarise
from paceline.engine.hooks import NextForward
from paceline.engine.members import Members, are_identical
from paceline.engine.metadata import BufferWrites
from paceline.engine.overlap_warnings import reader_outside_forward
from paceline.plan.buckets import ALIGNMENT_BYTES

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
        self._flat = torch.empty(0)
        self._staged: list[Tensor] = []
        self._dtype_masks: list[list[bool]] = []
        self._work: Work | None = None
        self._awaiting: list[Tensor] = []
        self._sent_ahead: list[Tensor] = []
        self._asking_rank_0: HostChannel | None = None
        self._next_forward = NextForward(self._measure_writes)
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
            self._shapes = shapes
            self._stage(buffers)
        if self._comm.rank == 0:
            with torch.no_grad():
                self._copy(self._staged, buffers)
        flat = self._flat
        self._work = self._channel.submit(lambda group: group.broadcast(flat))
        return True

    def _adopt_when_touched(self, buffers: list[Tensor]) -> None:
        self._awaiting, self._forward_is_due = buffers, self._follow_backward
        if aliases.is_held_elsewhere(buffers):
            self._adopt()
            self._watch_for_forward()
        guard.guard(self._awaiting, self.expect_use)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """A GPU copies a list in one kernel only if all its tensors have one type."""
        for chosen in self._dtype_masks:
            _torch.foreach_copy(list(compress(targets, chosen)), list(compress(sources, chosen)))

    def _adopt(self) -> None:
        if not (buffers := self._awaiting):
            return
        if self._comm.rank and self._work is not None:
            self._work.wait()
        self._awaiting = []
        guard.lift(buffers)
        if self._comm.rank:
            # Unseen by autograd, so that a graph which saved a buffer can still run backward again.
            with torch.inference_mode(), _torch.without_version_counting():
                self._copy(buffers, self._staged)

    def _watch_for_forward(self) -> None:
        # Compiled code would be compiled again whenever the hook came or went.
        if self._follow_backward and not _torch.has_compiled():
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
            if aliases.is_held_elsewhere([buffer]):
                self._read.append(name)
            else:
                guard.guard([buffer], partial(_note_read, self._read, name))

    @torch.inference_mode(False)  # A first forward may be an evaluation.
    def _stage(self, buffers: Sequence[Tensor]) -> None:
        sizes_bytes = [buffer.nbytes + -buffer.nbytes % ALIGNMENT_BYTES for buffer in buffers]
        self._flat = torch.zeros(sum(sizes_bytes), dtype=torch.uint8, device=self._comm.device)
        self._staged = [
            part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
            for part, buffer in zip(self._flat.split(sizes_bytes), buffers, strict=True)
        ]
        dtypes = [buffer.dtype for buffer in buffers]
        self._dtype_masks = [[own == kind for own in dtypes] for kind in set(dtypes)]


def _note_read(read: list[str], name: str, _buffer: Tensor) -> None:
    if reader_outside_forward() is None:
        read.append(name)


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    with guard.bypassed():
        return list(map(attrgetter("shape"), tensors)), list(map(attrgetter("dtype"), tensors))
