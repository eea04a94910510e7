"""The launcher's end of its connection to one agent, which it makes again if an outage breaks it."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self

from paceline.errors import PacelineError
from paceline.launch.agent import link, main, protocol
from paceline.launch.channel import Channel, HostError
from paceline.launch.hosts import Host
from paceline.launch.transport import Transport
from paceline.runtime import sitehook

_RETRY_SECONDS = 2.5  # Tries overlap, since TCP waits ever longer between the packets of one.
_TRY_SECONDS = 25.0
_AFTERMATH_SECONDS = 10.0  # A connection that closes this soon after an outage may have been closed by it.
_CHECK_THE_HOST = "Check that it is up, and its system log."


class LauncherAway(HostError):
    """A host's agent has gone because the launcher was silent, and not for any fault of the host's."""


class AgentConnection:
    def __init__(self, transport: Transport, host: Host, channel: Channel) -> None:
        self.host = host
        self.on_event: Callable[[protocol.Message], None] = lambda event: None
        self.failure: BaseException | None = None
        self.was_lost = False
        """Whether it had failed, or was silent, when it was closed."""
        self._transport, self._channel = transport, channel
        self._channels = [channel]
        self._outage_seconds = protocol.FIRST_OUTAGE_SECONDS
        self._socket_name = ""
        self._last_heard, self._silence_ended = time.monotonic(), -math.inf
        self._last_awake = time.time()  # Unlike the monotonic clock, this one runs while the machine sleeps.
        self._suspended_at = math.inf
        self._has_timed_out = self._was_asked_to_stop = self._is_closing = False
        self._broken_by = ""
        self._received = 0
        self._request_ids = itertools.count()
        self._requests: dict[int, tuple[protocol.Message, asyncio.Future[protocol.Message]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener = self._spawn(self._listen())
        self._spawn(self._send_heartbeats())

    @classmethod
    async def open(cls, transport: Transport, host: Host, timeout_seconds: float) -> Self:
        return cls(transport, host, await Channel.open(transport, host, main.main, sitehook.files(), timeout_seconds))

    @property
    def silent_seconds(self) -> float:
        self._notice_suspension()
        return time.monotonic() - self._last_heard

    async def outlast_outages(self, seconds: float, socket_name: str) -> None:
        """From now on, both ends wait out a silence of `seconds`. This ends any earlier agent with `socket_name`."""
        await self.call("set_outage_timeout", seconds=seconds)
        self._outage_seconds = seconds
        if self._transport.can_reconnect:
            await self.call("accept_connections", math.inf, name=socket_name)
            self._socket_name = socket_name
            self._spawn(self._reconnect_when_silent())

    async def call(self, service: str, timeout_seconds: float = 30, **arguments: object) -> Any:
        """Call one of the agent's services.

        An outage does not count toward the timeout. If the host is lost meanwhile, this raises at once.
        """
        if self.failure:
            raise self.failure
        self._was_asked_to_stop |= service == "request_stop"
        request = {"kind": "request", "id": (number := next(self._request_ids)), "service": service}
        request["arguments"] = arguments
        _, reply = self._requests[number] = request, asyncio.get_running_loop().create_future()
        self._send(request)
        try:
            waited_seconds = 0
            while not (await asyncio.wait([reply], timeout=1))[0]:
                waited_seconds += self.silent_seconds < protocol.QUIET_SECONDS
                if waited_seconds >= timeout_seconds:
                    what = f"its agent is stuck in {service!r} after {timeout_seconds:g} s"
                    raise HostError(self.host, what, "Check its disks and mounts.")
        finally:
            del self._requests[number]
        if "error" in reply.result():
            raise HostError(self.host, **reply.result()["error"])
        return reply.result()["result"]

    async def close(self) -> None:
        """End the agent, which ends its workers. One that cannot be reached does so by itself."""
        self._is_closing, self.was_lost = True, bool(self.failure) or self._is_cut_off
        # If this came on the heels of a late request to stop, the workers would have no time to save.
        if not (self._was_asked_to_stop and self._is_cut_off):
            self._send({"kind": "end"})
        self._channel.close_input()
        deadline = time.monotonic() + protocol.GRACE_SECONDS + 3
        try:
            # An agent that has given up on the launcher is letting its workers save, with its own deadline.
            while not self._channel.has_ended and self.silent_seconds < 5:
                if time.monotonic() > deadline and not self._has_timed_out:
                    break
                await asyncio.sleep(0.02)
        finally:
            for task in self._tasks - {self._listener}:
                task.cancel()
            await asyncio.gather(*(channel.disconnect() for channel in self._channels))
        await asyncio.wait([self._listener, *self._tasks], timeout=1)
        self._listener.cancel()

    async def _listen(self) -> None:
        channel = self._channel
        try:
            while (line := await channel.output.readline()).endswith(b"\n"):
                self._hear(protocol.decode(line))
                await asyncio.sleep(0)  # Yield to the other hosts, however much this one prints.
        except Exception as error:
            self._fail(error)
            return
        reason = await channel.last_error_line() or "its agent ended"
        was_silent = self.silent_seconds > protocol.QUIET_SECONDS
        follows_outage = was_silent or time.monotonic() - self._silence_ended < _AFTERMATH_SECONDS
        if self._socket_name and (follows_outage or self._transport.is_outage(reason)):
            self._broken_by = reason
        else:
            self._lose(reason, _CHECK_THE_HOST)

    def _hear(self, message: protocol.Message) -> None:
        if self.silent_seconds > protocol.QUIET_SECONDS:
            self._silence_ended = time.monotonic()
        elif time.monotonic() - self._silence_ended > _AFTERMATH_SECONDS and not self._has_timed_out:
            self._suspended_at = math.inf
        self._last_heard = time.monotonic()
        self._received += 1
        while len(self._channels) > 1:  # The agent has left them, and so will not take their end for the job's.
            self._spawn(self._channels.pop(0).disconnect())
        match message["kind"]:
            case "error":
                self._fail(HostError(self.host, **message["error"]))
            case "reply":
                if message["id"] in self._requests and not (reply := self._requests[message["id"]][1]).done():
                    reply.set_result(message)
            case "timed_out":
                self._has_timed_out = True
            case "heartbeat":
                pass
            case _:
                self.on_event(message)

    async def _send_heartbeats(self) -> None:
        while not self._is_closing:
            self._send_heartbeat()
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            if self.silent_seconds > self._outage_seconds + protocol.LAUNCHER_MARGIN_SECONDS:
                fix = "Check its power and its network cable."
                fix += " To wait longer for it, raise --outage-timeout." * bool(self._socket_name)
                self._lose(f"silent for {self.silent_seconds:.0f} s", fix)

    def _send_heartbeat(self) -> None:
        self._send({"kind": "heartbeat", "received": self._received})

    async def _reconnect_when_silent(self) -> None:
        while not (self.failure or self._is_closing):
            if self._is_cut_off:
                self._spawn(self._reconnect())
            await asyncio.sleep(_RETRY_SECONDS if self._is_cut_off else 0.2)

    @property
    def _is_cut_off(self) -> bool:
        return bool(self._broken_by) or self.silent_seconds > protocol.QUIET_SECONDS

    async def _reconnect(self) -> None:
        replaced = self._channel
        try:
            channel = await Channel.open(self._transport, self.host, link.relay, self._socket_name, _TRY_SECONDS)
        except HostError as error:
            # A host that refuses the connection is within reach, so an outage no longer explains the break.
            if protocol.AGENT_GONE in error.what or (self._broken_by and "refused" in error.what):
                is_explained = self._broken_by and not self._transport.is_outage(self._broken_by)
                self._lose(self._broken_by if is_explained else protocol.AGENT_GONE, _CHECK_THE_HOST)
            return
        if self._channel is not replaced or self._is_closing or not self._is_cut_off:
            await channel.disconnect()
            return
        self._listener.cancel()
        self._channels.append(channel)
        self._channel, self._broken_by = channel, ""
        self._last_heard = self._silence_ended = time.monotonic()
        self._send_heartbeat()
        for request, _ in self._requests.values():
            self._send(request)
        self._listener = self._spawn(self._listen())

    def _notice_suspension(self) -> None:
        seconds, self._last_awake = time.time() - self._last_awake, time.time()
        if seconds > protocol.QUIET_SECONDS:
            self._suspended_at = min(self._suspended_at, time.time() - seconds)
            self._last_heard = self._silence_ended = time.monotonic()  # Nobody listened, so the host was not silent.

    def _lose(self, reason: str, fix: str) -> None:
        if (seconds := time.time() - self._suspended_at) > self._outage_seconds:
            why = f"the launcher was suspended for {seconds:.0f} s"
        elif self._has_timed_out:
            why = f"it heard nothing from the launcher for {self._outage_seconds:g} s"
        else:
            self._fail(HostError(self.host, f"lost this host ({reason})", fix))
            return
        fix = "Resume from the last checkpoint, with a longer --outage-timeout or from a machine that stays connected."
        self._fail(LauncherAway(self.host, f"stopped the job, since {why}", fix))

    def _send(self, message: protocol.Message) -> None:
        self._channel.write(protocol.encode(message))

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        for _, reply in self._requests.values():
            if not reply.done():
                reply.set_exception(self.failure)


def error_with_status(message: str, status: int = 1) -> PacelineError:
    error = PacelineError(message)
    error.status = status
    return error
