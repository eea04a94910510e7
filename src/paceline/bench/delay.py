"""Makes two network interfaces that pass each other's frames on after a delay, since many kernels lack netem.

    python delay.py INTERFACE INTERFACE SECONDS

Every frame passes through Python, so this suits only slow links. It prints a line when the interfaces exist, and ends
when its input is closed.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000  # from linux/if_tun.h


def _open_tap(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return descriptor


def _relay(first: int, second: int, delay_seconds: float) -> None:
    other_end, frames = {first: second, second: first}, deque[tuple[float, int, bytes]]()
    while True:
        timeout = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for source in select.select([sys.stdin.fileno(), first, second], [], [], timeout)[0]:
            if source not in other_end:
                return
            frames.append((time.monotonic() + delay_seconds, other_end[source], os.read(source, 2**16)))
        while frames and frames[0][0] <= time.monotonic():
            _, destination, frame = frames.popleft()
            with suppress(OSError):  # An interface that is down drops the frame.
                os.write(destination, frame)


if __name__ == "__main__":
    first, second = map(_open_tap, sys.argv[1:3])
    print("ready", flush=True)
    _relay(first, second, float(sys.argv[3]))
