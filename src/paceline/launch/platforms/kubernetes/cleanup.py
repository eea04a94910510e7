"""The end of an attempt: copying the files that workers wrote outside their volumes, and deleting the job."""

import asyncio
import os
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from paceline.errors import PacelineError
from paceline.launch.agent import pod_output, protocol
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.kubernetes.kubectl import CALL_SECONDS, Kubectl, KubectlError
from paceline.launch.platforms.kubernetes.manifests import Manifests, in_pod
from paceline.launch.platforms.kubernetes.pod_connection import PodConnection
from paceline.launch.transport import last_line
from paceline.text import format_count

_PODS_SECONDS = 30
_OBJECTS_STAY, _PODS_STAY = 3, 4

BACKUP_SECONDS = 600.0

_COPIES_AT_ONCE = 16
_TRIES = 3
_SEARCH_SECONDS = 10.0  # For a pod whose workers have ended to say whether they left files.
_COPY_ERRORS = KubectlError, OSError, tarfile.TarError
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


class Cleaner:
    """A process that waits for its pipe from the launcher to close, as it does even on SIGKILL, and then deletes."""

    def __init__(self, kubectl: Kubectl, manifests: Manifests) -> None:
        names = [f"{item['kind'].lower()}/{item['metadata']['name']}" for item in reversed(manifests.objects)]
        delete = [*kubectl.command, "delete", "--ignore-not-found"]
        self.by_hand = shlex.join([*delete, *names])
        self._list_pods = shlex.join([*kubectl.command, "get", "pods", f"--selector={manifests.selector}"])
        pods = shlex.join(
            [*delete, "pods", f"--selector={manifests.selector}", f"--grace-period={protocol.GRACE_SECONDS:g}"]
        )
        # Delete the pods first. Otherwise they would get the long grace period that is meant for saving.
        script = f"""
            order=delete
            while read -r line; do order=$line; done
            [ "$order" = keep ] && exit
            {pods} --wait=false
            {self.by_hand} --wait=false || exit {_OBJECTS_STAY}
            {pods} --timeout={_PODS_SECONDS}s || exit {_PODS_STAY}
        """
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (a pipe would break when the launcher dies)
        self._process = subprocess.Popen(
            ["sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._stderr,
            start_new_session=True,
        )

    def keep_objects(self, keeps: bool) -> None:
        """While pods have the only copy of a job's results, nothing may delete them."""
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), b"keep\n" if keeps else b"delete\n")

    def begin(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def finish(self, notify: Callable[[str], None]) -> None:
        """Wait until everything has gone, or say what has not."""
        self.begin()
        try:
            status = self._process.wait(CALL_SECONDS + _PODS_SECONDS)
            self._stderr.seek(0)
            reason = last_line(self._stderr.read())
        except subprocess.TimeoutExpired:
            status, reason = _OBJECTS_STAY, "the cluster does not answer"
        finally:
            self._stderr.close()
        if status == _PODS_STAY:
            notify(f"warning: some pods are still terminating, as they do on a lost node. See `{self._list_pods}`.")
        elif status:
            raise PacelineError(f"could not delete the job from the cluster ({reason}). Run `{self.by_hand}`.")


class PodFiles:
    def __init__(self, kubectl: Kubectl, job: JobFolder, pods: list[PodConnection], cleaner: Cleaner) -> None:
        """`pods` are the workers', in the order of their indexes."""
        self._kubectl, self._job, self._pods, self._cleaner = kubectl, job, pods, cleaner
        self._copying = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._locks = {pod: asyncio.Lock() for pod in pods}

    @property
    def saved_pods(self) -> list[int]:
        """The indexes of those whose files this attempt, or an earlier one, has saved."""
        return [index for index, pod in enumerate(self._pods) if self._folder(pod).exists()]

    async def restore(self, indexes: Iterable[int]) -> None:
        await asyncio.gather(*(self._restore(self._pods[index]) for index in indexes))

    async def back_up(self) -> None:
        """Copy the files periodically until cancelled. If a container is killed, this copy is all that remains."""
        while True:
            await asyncio.sleep(BACKUP_SECONDS)
            await asyncio.gather(*(self._back_up(pod) for pod in self._pods if pod.may_have_files))

    async def save(self) -> None:
        """The pods of a successful job are kept, whatever becomes of the launcher, until all their files are here."""
        succeeded = all(pod.has_succeeded for pod in self._pods)
        self._cleaner.keep_objects(succeeded)
        try:
            reasons = await asyncio.gather(*map(self._save, self._pods))
        except asyncio.CancelledError:
            if succeeded:
                self._job.notify(self._how_to_copy(pod for pod in self._pods if pod.may_have_files))
            raise
        failed = {pod: reason for pod, reason in zip(self._pods, reasons, strict=True) if reason}
        lines = [f"{pod.host}: cannot copy the files outside its volumes ({why})." for pod, why in failed.items()]
        if succeeded and failed:
            raise PacelineError("\n".join([*lines, self._how_to_copy(failed)]))
        self._cleaner.keep_objects(False)
        for line in lines:
            self._job.notify(f"warning: {line} Files on a --volume outlast any failure.")

    def _folder(self, pod: PodConnection) -> Path:
        """The local folder that corresponds to the pod's root folder."""
        return self._job.path / "files" / f"pod-{self._pods.index(pod)}"

    def _how_to_copy(self, pods: Iterable[PodConnection]) -> str:
        lines = ["The workers succeeded, so their pods are kept. Copy the files, and then delete the job:"]
        for pod in pods:
            command = [*self._kubectl.command, "exec", *in_pod(pod.state.name, "pack")]
            lines.append(f"  {shlex.join(command)} > {pod.host}.tar")
        return "\n".join([*lines, f"  {self._cleaner.by_hand}"])

    async def _back_up(self, pod: PodConnection) -> None:
        with suppress(*_COPY_ERRORS):  # The previous copy is kept, and `save` reports an error that persists.
            await self._download(pod)

    async def _save(self, pod: PodConnection) -> str:
        """Return why its files could not be copied, or nothing."""
        deadline = time.monotonic() + _SEARCH_SECONDS
        while pod.may_have_files and pod.file_count is None and not pod.has_workers and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        reason = "the pod has ended"
        for _ in range(_TRIES):
            if not pod.may_have_files:
                break
            if pod.state.is_unreachable:
                reason = "its node has stopped reporting"
                break
            try:
                if count := await self._download(pod):
                    written = format_count(count, "file")
                    self._job.notify(f"{pod.host} wrote {written} outside its volumes, now in {self._folder(pod)}")
                return ""
            except _COPY_ERRORS as error:
                reason = str(error)
                await asyncio.sleep(1)
        if self._folder(pod).exists():
            self._job.notify(f"an earlier copy of the files that {pod.host} wrote is in {self._folder(pod)}")
        return reason if pod.may_have_files or pod.file_count else ""

    async def _download(self, pod: PodConnection) -> int:
        async with self._locks[pod], self._copying:
            with tempfile.TemporaryFile(dir=self._job.path) as archive:
                await self._kubectl.transfer("exec", *in_pod(pod.state.name, "pack"), stdout=archive)
                return await asyncio.to_thread(_extract, archive, self._folder(pod))

    async def _restore(self, pod: PodConnection) -> None:
        arguments = "exec", "--stdin", *in_pod(pod.state.name, "unpack")
        try:
            async with self._copying:
                with tempfile.TemporaryFile(dir=self._job.path) as archive:
                    await asyncio.to_thread(_pack, self._folder(pod), archive)
                    await self._kubectl.transfer(*arguments, stdin=archive)
        except (KubectlError, OSError) as error:
            raise PacelineError(
                f"{pod.host}: cannot restore the files of the last attempt ({error}). They are in {self._folder(pod)}. "
                "Copy them to a --volume, and resume the run from there."
            ) from error


def _extract(file: IO[bytes], folder: Path) -> int:
    """Return the number of files. An earlier copy is replaced only by a whole new one."""
    # tarfile does not notice that an archive was cut off between two files.
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END_OF_ARCHIVE)))
    if file.read() != _END_OF_ARCHIVE:
        raise tarfile.ReadError("the copy was cut short")
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        if members := archive.getmembers():
            draft = folder.with_suffix(".new")
            shutil.rmtree(draft, ignore_errors=True)
            pod_output.extract(archive, draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    return len(members)


def _pack(folder: Path, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for path in folder.rglob("*"):
            if path.is_symlink() or path.is_file():  # The pod's user may not change folders such as /home.
                archive.add(path, path.relative_to(folder))
    file.seek(0)
