"""Talking to the cluster through kubectl, which knows every way to log in to one."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from collections.abc import AsyncGenerator
from contextlib import suppress
from subprocess import DEVNULL
from typing import IO, Any, Self

from paceline.errors import InputError, PacelineError
from paceline.launch.transport import in_background, last_line, running

CALL_SECONDS = 60.0


class KubectlError(PacelineError):
    """Its message is what kubectl said, without a full stop."""


class Kubectl:
    def __init__(self, context: str, namespace: str) -> None:
        self.context, self.namespace = context, namespace
        # Every call names both, because the user may switch context while the job runs.
        self.command = ["kubectl", f"--context={context}", f"--namespace={namespace}"]

    @classmethod
    def current(cls, namespace: str | None) -> Self:
        if not shutil.which("kubectl"):
            raise InputError("--launcher kubernetes needs the program kubectl. Install it, or add it to PATH.")
        try:
            (context,) = json.loads(_run(["kubectl", "config", "view", "--minify", "--output=json"]))["contexts"]
        except KubectlError as error:
            raise InputError(
                f"kubectl has no cluster to talk to ({error}). "
                "Set KUBECONFIG, or choose one with `kubectl config use-context`."
            ) from error
        return cls(context["name"], namespace or context["context"].get("namespace") or "default")

    def run(self, *arguments: str, text: str = "") -> str:
        """`text` is its input, which no other user of this machine can see."""
        return _run([*self.command, *arguments], text)

    def path(self, kind: str) -> str:
        """Where the API has the namespace's objects of one of the core kinds."""
        return f"/api/v1/namespaces/{self.namespace}/{kind}"

    def read(self, path: str) -> Any:
        return json.loads(self.run("get", "--raw", path))

    def list_if_allowed(self, path: str) -> list[Any] | None:
        """List objects that only improve messages. Return None if the user may not list them."""
        with suppress(KubectlError):
            return list(self.read(path)["items"])
        return None

    async def lines(self, *arguments: str, timeout_seconds: float) -> AsyncGenerator[bytes, None]:
        """Yield the command's output until it ends or goes silent, as it may when a connection breaks."""
        async with running(*self.command, *arguments, stdin=DEVNULL, end_with=signal.SIGKILL) as process:
            assert process.stdout and process.stderr
            try:
                async with in_background(process.stderr.read()) as (error_text,):
                    while True:
                        async with asyncio.timeout(timeout_seconds):
                            line = await process.stdout.readline()
                        if not line.endswith(b"\n"):
                            break
                        yield line
                        await asyncio.sleep(0)  # Yield to the other pods, however much this one prints.
                    if await process.wait():
                        raise KubectlError(last_line(await error_text))
            except TimeoutError:
                raise KubectlError(f"no answer in {timeout_seconds:g} s") from None

    async def transfer(self, *arguments: str, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None) -> None:
        """Run a command that reads or writes a file of any size. It times out only if it stops making progress."""
        file = stdin or stdout
        assert file
        source, target = stdin or DEVNULL, stdout or DEVNULL
        async with running(*self.command, *arguments, stdin=source, stdout=target, end_with=signal.SIGKILL) as process:
            finished, position = asyncio.create_task(process.communicate()), 0
            while not (await asyncio.wait([finished], timeout=CALL_SECONDS))[0]:
                before, position = position, os.lseek(file.fileno(), 0, os.SEEK_CUR)  # The two processes share it.
                if position == before:
                    raise KubectlError(f"no answer in {CALL_SECONDS:g} s")
        if process.returncode:
            raise KubectlError(last_line(finished.result()[1].partition(b"command terminated with exit code")[0]))


def _run(command: list[str], text: str = "") -> str:
    try:
        # A new session keeps Ctrl-C from reaching it, so that the launcher can stop the job in the right order.
        result = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=CALL_SECONDS, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise KubectlError(f"no answer in {CALL_SECONDS:g} s") from None
    if result.returncode:
        raise KubectlError(last_line(result.stderr))
    return result.stdout.decode()
