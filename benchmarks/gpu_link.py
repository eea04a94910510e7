"""A link for one GPU that plays one of several hosts. Nothing is sent: a collective only keeps its stream busy.

It does so for as long as a ring would take at the link's speed. Every other host seems to send what this one does.
"""

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from paceline.comm import streams
from paceline.comm.groups import Arrival, NcclGroup

PHASE_MICROSECONDS = 50
"""The latency of a reduce-scatter, or of an all-gather."""


@triton.jit(do_not_specialize=["microseconds"])
def _keep_busy(microseconds):
    """By the clock, since a GPU's cycles lengthen under load."""
    now = tl.extra.cuda.globaltimer()
    end = now + microseconds.to(tl.int64) * 1000
    while now < end:
        now = tl.extra.cuda.globaltimer()


class Link:
    """In a rehearsal `device` is the CPU, and the link takes no time."""

    def __init__(self, hosts, device):
        self.hosts, self.device, self.gbit = hosts, device, float("inf")

    def carry(self, whole, phases=1):
        """A phase sends all of a tensor except this host's own share."""
        self.send(whole.nbytes * (self.hosts - 1) / self.hosts, phases)

    def send(self, size_bytes, phases=1):
        if self.device.type == "cuda":
            _keep_busy[(1,)](round(phases * (PHASE_MICROSECONDS + size_bytes * 8e-3 / self.gbit)), num_warps=1)


class GroupForPaceline(NcclGroup):
    def __init__(self, link):
        self._link, self.rank, self.size = link, link.hosts - 1, link.hosts

    def all_reduce(self, values):
        self._link.carry(values, phases=2)

    maximise = all_reduce

    def broadcast(self, values):
        self._link.send(values.nbytes)

    reduce = broadcast

    def reduce_scatter(self, own, whole):
        self._link.carry(whole)

    def all_gather_into(self, whole, own):
        self._link.carry(whole)

    def start_all_gather(self, own):
        everyone = own.expand(self.size, *own.shape).contiguous()
        self._link.carry(everyone)
        return Arrival(everyone, [])

    def all_to_all(self, into, values, sizes_in=(), sizes=()):
        self._link.send(values.nbytes)
        common = min(len(into), len(values))
        into[:common], into[common:] = values[:common], 0


class GroupForDDP(dist.ProcessGroup):
    """Like NCCL's, it has a stream of its own, which follows the caller's."""

    def __init__(self, link):
        super().__init__(link.hosts - 1, link.hosts)
        self._link, self._cuda = link, streams.cuda_for(link.device)
        self._stream = self._cuda.Stream(priority=-1)

    def allreduce(self, tensors, _options=None):
        return self._start(tensors, lambda: self._link.carry(tensors[0], phases=2))

    def broadcast(self, tensors, _options=None):
        return self._start(tensors, lambda: self._link.send(tensors[0].nbytes))

    def getBackendName(self):
        return "emulated"

    def _start(self, tensors, collective):
        future = torch.futures.Future(devices=[self._stream.device] if tensors[0].is_cuda else None)
        self._stream.wait_stream(self._cuda.current_stream())
        with self._cuda.stream(self._stream):
            collective()
            future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)
