"""The messages between a launcher and an agent, which are one JSON object per line, and their timeouts."""

from __future__ import annotations

import json
import time
from typing import Any, Dict  # noqa: UP035

Message = Dict[str, Any]  # noqa: UP006 (evaluated by Python 3.8)

READY_LINE = b"paceline agent ready\n"  # Anything before this line is the output of a login script.
AGENT_GONE = "its agent is gone, as after a reboot"

HEARTBEAT_SECONDS = 1.0
QUIET_SECONDS = 3 * HEARTBEAT_SECONDS  # A longer silence is an outage.
FIRST_OUTAGE_SECONDS = 15.0  # How long one may last until the launcher sets the job's limit.
# Both ends wait a little past that limit, since connecting again takes time. The agent gives up first, so that its
# workers have been told to stop when the launcher reports the host lost.
AGENT_MARGIN_SECONDS = 4.0
LAUNCHER_MARGIN_SECONDS = AGENT_MARGIN_SECONDS + 2
GRACE_SECONDS = 4.0  # From SIGTERM to SIGKILL.


class AgentError(Exception):
    """An agent cannot carry out a call. The launcher shows `what` and `fix` to the user."""

    def __init__(self, what: str, fix: str, status: int = 2) -> None:
        self.details: Message = {"what": what, "fix": fix, "status": status}


class StopDeadline:
    """When workers that were asked to stop must be killed. The launcher, its agents and pods all use this rule.

    Workers have `stop_seconds`, and longer while they write a checkpoint, up to `saving_seconds` in all.
    """

    def __init__(self, stop_seconds: float, saving_seconds: float) -> None:
        self._began = time.monotonic()
        self._allowed_seconds, self._saving_seconds = stop_seconds, saving_seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._began

    def overdue_seconds(self, saving: bool) -> float:
        """Negative while there is time left. Call it often, since `saving` extends the deadline by only a moment."""
        elapsed = self.elapsed_seconds
        if saving and elapsed < self._saving_seconds:
            self._allowed_seconds = max(self._allowed_seconds, elapsed + GRACE_SECONDS)
        return elapsed - self._allowed_seconds


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    message: Message = json.loads(line)
    return message


def pack_bytes(data: bytes) -> str:
    """Any bytes as a JSON string, one character for each."""
    return data.decode("latin-1")


def unpack_bytes(text: str) -> bytes:
    return text.encode("latin-1")
