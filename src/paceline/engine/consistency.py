"""Compares a digest of the replicas' weights now and then, and ends a job whose replicas have diverged."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.comm.channels import HostChannel
from paceline.comm.executor import Work
from paceline.engine import digests, guard
from paceline.errors import InputError, PacelineError
from paceline.runtime.collectives import checksum

_EARLY_CHECK = 10  # most mistakes show from the start
# Processors of different kinds round an update differently, and some optimizers compute in bfloat16.
_WIDEST_TOLERANCE = 1e-2


def read_step_count(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise InputError(f"{variable} must be a number of steps, or 0 for no checks, but is {text!r}.")
    return int(text)


def steps_between_checks() -> int:
    return read_step_count("PACELINE_CHECK_EVERY", 200)


class ConsistencyCheck:
    """A check spans three backwards, so that none waits for it: the digest is taken, then sent, then compared."""

    def __init__(
        self, parameters: Sequence[Tensor], names: Sequence[str], channel: HostChannel, world_size: int
    ) -> None:
        self._parameters, self._names, self._channel = parameters, names, channel
        self._every = steps_between_checks() if world_size > 1 else 0
        self._backwards = 0
        self._due = False
        self._taken: Tensor | None = None
        self._sent: tuple[Work, Tensor] | None = None
        # A weight that passes through zero keeps the rounding errors of when it was larger.
        self._largest_norms = [0.0] * len(parameters)

    def begin_backward(self) -> None:
        """Every rank must call this before each synchronised backward, with no update pending."""
        if self._sent is not None:
            (work, message), self._sent = self._sent, None
            work.wait()
            self._compare(message.tolist())
        self.take_digest()
        if self._taken is not None:
            rows = torch.cat([self._taken.cpu(), torch.tensor([[_processor(self._taken.device), 0, 0]], device="cpu")])
            extremes, self._taken = torch.cat([rows, -rows[:, :1]], dim=1), None
            self._sent = self._channel.maximise(extremes), extremes
        self._backwards += 1
        self._due = self._every > 0 and (self._backwards % self._every == 0 or self._backwards == _EARLY_CHECK)

    def take_digest(self) -> None:
        """Call just before weights are updated. Earlier, a loop may have perturbed them for a while, as SAM does."""
        if self._due:
            self._due = False
            with guard.bypassed():
                nothing = torch.zeros(1, device=self._parameters[0].device)
                self._taken = digests.summarise_all([p if p.requires_grad else nothing for p in self._parameters])

    def _compare(self, extremes: list[list[float]]) -> None:
        *rows, (processor, *_, least_processor) = extremes
        for index, (greatest, norm, digest_rounding, negated_least) in enumerate(rows):
            size = self._largest_norms[index] = max(self._largest_norms[index], norm)
            if (gap := greatest + negated_least) <= digest_rounding:
                continue
            rounding = 4 * torch.finfo(self._parameters[index].dtype).eps * math.sqrt(self._backwards)
            tolerance = min(rounding, _WIDEST_TOLERANCE) if processor == -least_processor else _WIDEST_TOLERANCE
            if gap - digest_rounding > tolerance * size:
                raise PacelineError(
                    f"the replicas have diverged: in step {self._backwards - 1}, {self._names[index]} differed between "
                    f"ranks by about {gap / size:.0e} of its size. Look for a change to weights, gradients, the "
                    "learning rate or optimizer state that is not the same on every rank. If the replicas are meant "
                    "to differ, set PACELINE_CHECK_EVERY=0."
                )


def _processor(device: torch.device) -> float:
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return float(checksum((kind, torch.__version__, torch.get_num_threads())) % 2**24)  # exact in any float type
