"""Captures a task of many small kernels as CUDA graphs, which a GPU's host launches in almost no time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from paceline.comm import streams
from paceline.comm.executor import Task, open_stream
from paceline.comm.groups import CollectiveGroup


class GraphPool:
    """The tasks that are captured here share their working memory, so all must be replayed on one stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._cuda = device, streams.cuda_for(device)
        self._memory = self._cuda.graph_pool_handle()
        # On a stream that has run nothing else, cuBLAS takes its workspace from this pool too.
        self._stream = open_stream(device)

    def capture(self, task: Callable[[CollectiveGroup], object], group: CollectiveGroup) -> list[Task]:
        """Runs none of the task's kernels or collectives. Calling the results in order does, on the same tensors.

        The collectives stay outside the graphs, where torch watches them for timeouts and errors.
        """
        parts: list[Task] = []

        def interrupt(collective: Task) -> None:
            self._graph.capture_end()
            parts.extend((self._graph.replay, collective))
            self._begin_graph()

        self._cuda.empty_cache()  # During a capture, torch cannot do so when memory runs out.
        with self._cuda.stream(self._stream):
            self._begin_graph()
            try:
                task(_InterruptingGroup(group, interrupt))
            finally:
                self._graph.capture_end()
        return [*parts, self._graph.replay]

    def _begin_graph(self) -> None:
        """A graph takes hold of the default generator's state, which the script's threads and graphs may be using."""
        self._graph, generator = self._cuda.CUDAGraph(), self._cuda.default_generators[self._device.index]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            self._graph.capture_begin(self._memory, capture_error_mode="relaxed")
        finally:
            generator.graphsafe_set_state(state)
        torch.zeros(1, device=self._device)  # Torch warns of a graph without a kernel.


class _InterruptingGroup(CollectiveGroup):
    """Hands the collectives of a coded exchange to `interrupt`, instead of running them."""

    def __init__(self, group: CollectiveGroup, interrupt: Callable[[Task], None]) -> None:
        self.rank, self.size, self._group, self._interrupt = group.rank, group.size, group, interrupt

    def maximise(self, values: Tensor) -> None:
        self._interrupt(partial(self._group.maximise, values))

    def all_to_all(self, into: Tensor, values: Tensor, sizes_in: Sequence[int] = (), sizes: Sequence[int] = ()) -> None:
        self._interrupt(partial(self._group.all_to_all, into, values, sizes_in, sizes))
