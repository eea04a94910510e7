"""Tells the user, once, what in their loop costs overlap and how to get it back."""

import sys
from collections import defaultdict
from types import FrameType

from paceline import _torch, telemetry
from paceline.comm.executor import Work
from paceline.log import Warner

_REPEATS, _WITHIN_STEPS = 3, 30


class OverlapWarnings(Warner):
    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self._steps_seen: defaultdict[str, set[int]] = defaultdict(set)

    def warn_if_repeated(self, message: str) -> None:
        """Warn once it is true in several nearby steps, since a checkpoint or log line now and then costs little."""
        recent = {step for step in self._steps_seen[message] if step > telemetry.steps - _WITHIN_STEPS}
        self._steps_seen[message] = recent | {telemetry.steps}
        if len(self._steps_seen[message]) == _REPEATS:
            self.warn_once(message)


def warn_of_reader(warnings: OverlapWarnings) -> bool:
    """Call from a guard. Returns whether the tensor is being read outside a forward, which costs the overlap."""
    if (location := reader_outside_forward()) is not None:
        warnings.warn_if_repeated(
            f"{location} reads weights or optimizer state after step(), so the exchange cannot overlap the next "
            "forward. Move that read to just after the next forward, or make it less often."
        )
    return location is not None


def await_update(work: Work, warnings: OverlapWarnings, _touched: object = None) -> None:
    """For the guard of a tensor that `work` updates."""
    if not work.is_done():
        warn_of_reader(warnings)
    work.wait()


def reader_outside_forward() -> str | None:
    """The user's file and line that is running now, or None within a module's forward."""
    outside: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _torch.runs_module(frame):
            return None
        outside.append(frame)
        frame = frame.f_back
    locations = (f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in outside if is_users(frame))
    return next(locations, "an unknown line")


def is_users(frame: FrameType) -> bool:
    """Whether the frame is outside torch and the engine."""
    module = frame.f_globals.get("__name__", "")
    return not f"{module}.".startswith(("torch.", f"{__package__}.", f"{_torch.__name__}."))
