"""How paceline speaks to its user: one line on the `paceline` logger, which Python prints to stderr by default.

A command's results, such as a table or an epoch's accuracy, go to stdout instead.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("paceline")


def info(message: str) -> None:
    """Hidden by default. For details, and for what another rank is showing already."""
    logger.info("paceline: %s", message)


def warning(message: str) -> None:
    logger.warning("paceline: %s", message)


def error(message: str) -> None:
    logger.error("paceline: %s", message)


@contextmanager
def warning_after(seconds: float, message: str) -> Iterator[None]:
    """Warns if the block has not ended by then."""
    timer = threading.Timer(seconds, warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Warner:
    """For warnings that all ranks come to. Only rank 0 shows them, and each only once."""

    def __init__(self, rank: int) -> None:
        self._log = warning if rank == 0 else info
        self._topics: set[str] = set()

    def warn_once(self, message: str, topic: str = "") -> None:
        """Messages with one `topic` count as the same."""
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            self._log(message)
