"""Queues of collectives, each on one process group."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.comm.executor import PollingExecutor, SerialExecutor, Work
from paceline.comm.groups import Group
from paceline.comm.watchdog import StepWatchdog
from paceline.errors import PacelineError

Collective = Callable[[Any], object]
"""Is given a `Group`."""

# Gloo raises plain RuntimeErrors, and NCCL one class for everything, running out of memory included.
_CONNECTION_ERROR = re.compile(r"gloo/transport|ncclRemoteError|ncclSystemError|remote process exited")


def is_connection_error(error: RuntimeError) -> bool:
    """Any other failure is this rank's own, and must keep its class and message."""
    if isinstance(error, PacelineError):
        return False
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or bool(_CONNECTION_ERROR.search(str(error)))


class Channel:
    """An executor and a group. Every rank must submit the same collectives in the same order.

    `kind` labels its tasks in a recording. `group` is None on a rank that is not in it.
    """

    def __init__(self, kind: str, executor: SerialExecutor, group: Group | None, watchdog: StepWatchdog) -> None:
        self.executor, self.group = executor, group
        self._kind, self._watchdog = kind, watchdog

    def submit(self, collective: Collective, name: str = "", after: Sequence[Work] = ()) -> Work:
        return self.executor.submit(partial(self._run, collective), name, after, self._kind)

    def _run(self, collective: Collective) -> None:
        try:
            collective(self.group)
        except RuntimeError as error:
            if not is_connection_error(error):
                raise
            raise self._watchdog.explain(error) from error


class HostChannel(Channel):
    """For small tensors in the host's memory. They leave at once, and the executor only takes in the answers.

    So a message need not wait for the one before it to make its round trip.
    """

    group: Group

    def gather(self, own: Tensor, use: Callable[[Tensor], object]) -> Work:
        """`use` is given every rank's tensor, stacked."""
        try:
            everyone = self.group.start_all_gather(own)
        except RuntimeError as error:
            return self.submit(partial(_raise, error))

        def take_in(_group: Group) -> None:
            use(everyone.wait())

        if isinstance(self.executor, PollingExecutor):
            return self.executor.submit_on_arrival(everyone.ends_within, partial(self._run, take_in))
        return self.submit(take_in)

    def maximise(self, values: Tensor) -> Work:
        """Replace each value by the greatest that any rank has."""
        return self.gather(values, lambda everyone: torch.amax(everyone, 0, out=values))


def _raise(error: Exception, _group: Group) -> NoReturn:
    raise error
