"""Copying files to the instances, and fetching the job's results while it runs and after it has ended."""

import asyncio
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from paceline.errors import PacelineError
from paceline.launch.channel import HostError
from paceline.launch.hosts import Host
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2 import access
from paceline.launch.platforms.ec2.access import CONTAINER_LABEL, START_MARK, InstanceSsh
from paceline.launch.platforms.ec2.destination import IN_CHECKPOINT, MANIFEST, Destination, FetchRecord, Stamp
from paceline.launch.sync import rsync_reason
from paceline.launch.transport import run_all
from paceline.text import format_bytes, format_count, format_list

Result = TypeVar("Result")

QUIET_SECONDS = 10
"""While the job runs, a file that changed more recently than this may be half written."""

_RSYNC = ["rsync", "--perms", "--times", "--protect-args", "--timeout=120", "--from0", "--files-from=-"]
_FILES_VANISHED = 24
_LOG_SUFFIXES = (".jsonl", ".log")  # The beginning of a log is of use, unlike that of a model.
_CONTAINERS_COPY = ".paceline-containers"
_NO_RESULTS = f"-name __pycache__ -o -name {_CONTAINERS_COPY} -o -name '.unfinished-*' -o -name .lock -type f"
# A data set may have millions of files, which are not worth listing again and again.
_WRITTEN_BY_THE_JOB = f"-newer ~/{START_MARK}"
# An agent that has lost its launcher lives on while its workers save.
_WAIT_FOR_AGENT = """for process in /proc/[0-9]*; do
    while [ $process/cwd -ef . ] && grep -qs 'paceline-[a]gent' $process/cmdline; do sleep 0.2; done
done
"""
_CHECK_NETWORK = "Check this machine's network."

_LOCAL_FILE_SYSTEMS = "ext2,ext3,ext4,xfs,btrfs,zfs,f2fs,tmpfs,ramfs"  # What is on a network outlives the instance.
_NEVER_THE_JOBS = ["dev", "proc", "run", "sys", "var/cache", "var/log", "tmp/systemd-private-*", "tmp/snap-private-tmp"]
# The system updates itself in these, so only files of the job's user count. Elsewhere the job may have used sudo.
_SYSTEM_FOLDERS = ["boot", "etc", "opt/amazon", "opt/aws", "opt/containerd", "root", "snap", "usr", "var"]
_CACHES = [".cache", ".nv", ".triton", "torchinductor_*", "site-packages"]
_LOGIN_FILES = [START_MARK, ".ssh", ".bash_history", ".sudo_as_admin_successful"]
_LARGE_BYTES = 1 << 30

FETCH_SECONDS = 300.0
"""How long a fetch that has failed is tried again."""
INTERVAL_SECONDS = 120.0
"""The time between fetches while the job runs."""


async def send_files(ssh: InstanceSsh, host: Host, files: list[str]) -> None:
    if files:
        arguments = ["--copy-links", ".", *ssh.rsync_destination(host, f"{ssh.folder}/")]
        fix = "If its disk is full, raise --disk-gib."
        await _rsync(ssh, host, arguments, files, "cannot send the job's files", fix)


class Download:
    """Brings the new and changed files of one folder on the instances to `destination`.

    They arrive in a hidden folder and are then renamed, so that a transfer which is cut short damages nothing.
    """

    def __init__(self, ssh: InstanceSsh, folder: str, destination: Destination, excluded: str = "-false") -> None:
        """A relative `folder` starts at the home folder. `excluded` is an expression for `find`."""
        self._ssh, self._folder, self._destination = ssh, folder, destination
        self._prune = rf"\( {_NO_RESULTS} -o {excluded} \) -prune -o"
        # Agents end a job whose launcher is silent, so the event loop must not wait for a disk. With one thread,
        # what a cancelled fetch began is over before the next fetch looks.
        self._disk = ThreadPoolExecutor(1)

    async def take_all(self, host: Host) -> None:
        """Call when the job has ended."""
        # A job that used sudo may have left files that only root can read.
        unlock = self._find("! -type l ! -readable -prune -exec sudo -n chmod -R a+rX {} +")
        instance_id = self._ssh.instance_ids[host]
        _, present = await self._list(host, first=f"{unlock}; ")
        new = await self._on_disk(lambda: self._destination.find_new(instance_id, present))
        for name in await self._identical(host, self._destination.find_possible_duplicates(new)):
            del new[name]
        await self._take(host, new, check=False)
        await self._on_disk(lambda: self._destination.drop_deleted(instance_id, present))

    async def take_finished(self, host: Host) -> None:
        """Call while the job runs. Files that it may still be writing are left for later."""
        instance_id = self._ssh.instance_ids[host]
        now, present = await self._list(host, only=_WRITTEN_BY_THE_JOB)
        new = await self._on_disk(lambda: self._destination.find_new(instance_id, present))
        # A checkpoint's folder appears whole.
        saves = {name: int(match["number"]) for name in new if (match := IN_CHECKPOINT.fullmatch(name))}
        last_save = max(saves.values(), default=0)
        # The newest checkpoint goes first: over a slow link, the older ones are deleted before they have arrived.
        newest = {name: new[name] for name, number in saves.items() if number == last_save}
        quiet = {
            name: found
            for name, found in new.items()
            if name not in newest
            and (name in saves or name.endswith(_LOG_SUFFIXES) or now - found.seconds >= QUIET_SECONDS)
        }
        fetched = self._destination.fetched.keys()
        unseen = new.keys() - fetched
        for files in newest, quiet:
            await self._take(host, files, check=True)
        # What the job has deleted stays here until what it wrote instead has arrived.
        if newest.keys() <= fetched:
            suffixes = {Path(name).suffix for name in unseen & fetched}
            await self._on_disk(lambda: self._destination.drop_deleted(instance_id, present, suffixes))

    def _find(self, expression: str) -> str:
        return f"find . -ignore_readdir_race {self._prune} {expression}"

    async def _on_disk(self, action: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._disk, action)

    async def _run(self, host: Host, script: str, what: str, stdin: bytes = b"") -> list[str]:
        script = f"cd {shlex.quote(self._folder)} && {{ {script}; }}"
        return os.fsdecode(await self._ssh.shell(host, script, what, _CHECK_NETWORK, stdin)).split("\0")[:-1]

    async def _list(self, host: Host, first: str = "", only: str = "") -> tuple[int, dict[str, Stamp]]:
        """The host's clock, and its files."""
        find = self._find(rf"-type f,l {only} -printf '%Ts %s %p\0'")
        now, *lines = await self._run(host, rf"{first}printf '%s\0' $(date +%s); {find}", "cannot list the results")
        entries = (line.split(" ", 2) for line in lines)
        return int(now), {name.removeprefix("./"): Stamp(int(seconds), int(size)) for seconds, size, name in entries}

    async def _identical(self, host: Host, names: list[str]) -> list[str]:
        if not names:
            return []
        script = "xargs -0 sha256sum --zero || true"  # A link to a folder has no checksum.
        lines = await self._run(host, script, "cannot compare the results", _file_list(names))
        theirs = {name: checksum for checksum, _, name in (line.partition("  ./") for line in lines)}
        return await self._on_disk(
            lambda: [name for name in theirs if theirs[name] == self._destination.checksum(name)]
        )

    async def _take(self, host: Host, files: dict[str, Stamp], check: bool) -> None:
        """With `check`, files that changed during the transfer are left for later."""
        what, fix = "cannot fetch the results", f"Check that {self._destination.path} has room, and the network."
        try:
            for inbox, names in (await self._on_disk(partial(self._make_inboxes, host, files))).items():
                arguments = ["--links", "--ignore-missing-args", "--chmod=Du+rwx"]
                arguments += [*self._ssh.rsync_destination(host, f"{self._folder}/"), str(inbox / "files")]
                await _rsync(self._ssh, host, arguments, names, what, fix)
                if check:
                    _, present = await self._list(host, only=_WRITTEN_BY_THE_JOB)
                    names = [name for name in names if present.get(name) == files[name] or name.endswith(_LOG_SUFFIXES)]
                await self._on_disk(partial(self._empty_inbox, host, inbox, names))
        except OSError as error:
            raise HostError(host, f"{what} ({error})", fix) from error

    def _make_inboxes(self, host: Host, names: Iterable[str]) -> dict[Path, list[str]]:
        inboxes = defaultdict(list)
        for name in names:
            inboxes[self._destination.inbox(self._ssh.instance_ids[host], name)].append(name)
        for inbox in inboxes:
            inbox.mkdir(parents=True, exist_ok=True)
            (inbox / ".gitignore").write_text("*\n")
        return inboxes

    def _empty_inbox(self, host: Host, inbox: Path, names: list[str]) -> None:
        # A checkpoint without its manifest is passed over, so that file goes last.
        for name in sorted(names, key=lambda name: name.endswith(MANIFEST)):
            self._destination.place(self._ssh.instance_ids[host], name, inbox / "files" / name)
        shutil.rmtree(inbox)


class OutsideDownload(Download):
    """Brings what the job wrote outside its folder, on any of an instance's own disks. Names start at the root."""

    def __init__(
        self, ssh: InstanceSsh, root: str, job_folder: str, destination: Destination, notify: Callable[[str], None]
    ) -> None:
        is_old = f"! -cnewer ~/{START_MARK}"
        is_system = _any_of("-path", (f"./{folder}{below}" for folder in _SYSTEM_FOLDERS for below in ("", "/*")))
        excluded = [
            f"-samefile {shlex.quote(job_folder)}",
            _any_of("-path", (f"./{folder}{below}" for folder in _NEVER_THE_JOBS for below in ("", "/*"))),
            _any_of("-name", [*_CACHES, *_LOGIN_FILES]),
            rf'\( ! -type d -o ! -readable -o ! -executable \) \( {is_old} -o {is_system} ! -uid "$(id -u)" \)',
        ]
        super().__init__(ssh, root, destination, " -o ".join(excluded))
        self._job_folder, self._notify, self._has_notified = job_folder, notify, False

    def _find(self, expression: str) -> str:
        disks = f"disks=$(findmnt --list --noheadings --output TARGET --types {_LOCAL_FILE_SYSTEMS})"
        find = f'find ".${{disk%/}}" -xdev -ignore_readdir_race {self._prune} {expression}'
        # A disk in a folder that the user may not enter, such as Docker's, has nothing of the job's.
        return f"""{disks} && echo "$disks" | while read -r disk; do [ ! -x "$disk" ] || {find} || exit; done"""

    async def _take(self, host: Host, files: dict[str, Stamp], check: bool) -> None:
        """These may be a whole data set, which must neither surprise the user nor fill this machine's disk."""
        size, path = sum(found.size for found in files.values()), self._destination.path
        if size > _LARGE_BYTES:
            largest = max(files, key=lambda name: files[name].size)
            what = f"the job wrote {format_bytes(size)} outside its folder, such as /{largest}"
            if size > shutil.disk_usage(next(filter(Path.exists, [path, *path.parents]))).free:
                fix = "Make room, or give `paceline ec2 fetch` another disk with --into."
                raise HostError(host, f"{what}, and {path} has no room for that", fix)
            if not self._has_notified:
                self._has_notified = True
                self._notify(f"{what}. It is being fetched; what is in a folder named .cache is not.")
        await super()._take(host, files, check)


class ContainerDownload(OutsideDownload):
    """The same for a job in an image. What its containers have changed is first copied out of them."""

    async def take_all(self, host: Host) -> None:
        async def run(script: str) -> list[str]:
            what, fix = "cannot copy the results out of the container", "Check that the instance's disk has room."
            printed = await self._ssh.shell(host, "bash -e -o pipefail", what, fix, os.fsencode(script))
            return [line for line in os.fsdecode(printed).split("\n") if line]

        listing = f"mkdir -p {self._folder}; sudo -n docker ps --all --quiet --filter=label={CONTAINER_LABEL}"
        volumes = '{{range .Mounts}}{{if eq .Type "volume"}}{{println "A" .Destination}}{{end}}{{end}}'
        for container in reversed(await run(listing)):  # Those of a restart come last, and win.
            changes = await run(f"sudo -n docker diff {container}; sudo -n docker inspect -f '{volumes}' {container}")
            script = ""
            for path in changed_paths(changes, self._job_folder):
                origin, parent = shlex.quote(f"{container}:{path}"), shlex.quote(f"{self._folder}{path.parent}")
                script += f"sudo -n install -d {parent}\n"
                script += f"sudo -n docker cp {origin} - | sudo -n tar -x --numeric-owner -f - -C {parent}\n"
            await run(script)
        await super().take_all(host)

    async def take_finished(self, host: Host) -> None:
        """A container is on the root disk, which a stopped instance keeps."""

    def _find(self, expression: str) -> str:
        return Download._find(self, expression)


def changed_paths(changes: list[str], job_folder: str) -> list[PurePosixPath]:
    """The fewest paths that hold all that `docker diff` lists as added or changed, without the job's folder."""
    kinds = {PurePosixPath(line[2:]): line[0] for line in changes if re.match("[ACD] /", line)}
    parents, mounted = {path.parent for path in kinds}, PurePosixPath(job_folder)
    # A changed folder is listed only for what is in it, and the rest of it is the image's.
    whole = {path for path, kind in kinds.items() if kind == "A" or (kind == "C" and path not in parents)}
    whole -= {mounted, *mounted.parents}
    return sorted(path for path in whole if whole.isdisjoint(path.parents) and not any(map(path.match, _CACHES)))


def _any_of(test: str, patterns: Iterable[str]) -> str:
    return rf"\( {' -o '.join(f'{test} {shlex.quote(pattern)}' for pattern in patterns)} \)"


def _file_list(names: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(f"./{name}\0") for name in names)


async def _rsync(ssh: InstanceSsh, host: Host, arguments: list[str], files: Iterable[str], what: str, fix: str) -> None:
    result = await ssh.connect([*_RSYNC, *arguments], _file_list(files))
    if result.returncode not in (0, _FILES_VANISHED):
        raise HostError(host, f"{what} ({rsync_reason(os.fsdecode(result.stderr))})", fix)


class Results:
    """Keeps `record` and its file true: an instance leaves `unfetched` only when all that it wrote is here."""

    def __init__(
        self, ssh: InstanceSsh, record: FetchRecord, job: JobFolder, notify: Callable[[str], None], into: Path | None
    ) -> None:
        self._ssh, self._record, self._notify = ssh, record, notify
        self._reasons = dict.fromkeys(ssh.instance_ids, "the fetch was given up.")
        self._ended: set[Host] = set()
        self._here = Destination(into or Path(job.describe().folder), record, job, notify)
        self._outside = Destination((into or job.path) / "outside", record, job, notify, is_outside=True)
        kind, root = (ContainerDownload, _CONTAINERS_COPY) if record.flags["image"] else (OutsideDownload, "/")
        outside = kind(ssh, root, record.folder, self._outside, notify)
        self._downloads = [Download(ssh, record.folder, self._here), outside]

    async def fetch_periodically(self) -> None:
        # Side by side, so that a data set in /tmp does not hold up the checkpoints.
        await run_all(map(self._repeat, self._downloads))

    async def _repeat(self, download: Download) -> None:
        """Fetch from the first host that answers, because every worker's host has a whole copy of the checkpoints."""
        has_warned = False
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            errors = []
            for host in self._unfetched():
                try:
                    await download.take_finished(host)
                    break
                except HostError as error:
                    errors.append(error)
                    if not await self._ssh.find_unreachable([host]):
                        break
            self._save()
            if errors and not has_warned:
                has_warned = True
                self._notify(f"warning: {errors[0]} The job goes on.")

    async def fetch_all(self, find_ended: Callable[[], dict[Host, str]]) -> None:
        """`find_ended` names the hosts that are not worth waiting for, with the reasons."""
        self._notify("fetching the results")
        deadline = None
        while errors := await self._try():
            for host, why in (await asyncio.to_thread(find_ended)).items():
                self._ended.add(host)
                self._reasons[host] = f"{why}."
            errors = [error for error in errors if error.host not in self._ended]
            if not errors or (deadline and time.monotonic() > deadline):
                break
            if not deadline:
                deadline = time.monotonic() + FETCH_SECONDS
                self._notify(f"warning: {errors[0]} Trying again for {FETCH_SECONDS:g} s.")
            await asyncio.sleep(access.RETRY_SECONDS)
        self._print_summary()

    def problems(self) -> list[str]:
        """A sentence for each reason why a host's results are not here."""
        hosts_by_reason = defaultdict(list)
        for host in self._unfetched():
            hosts_by_reason[self._reasons[host]].append(host)
        return [
            f"the results on {format_list(hosts)} were not fetched: {why}" for why, hosts in hosts_by_reason.items()
        ]

    @property
    def lacks_only_ended_hosts(self) -> bool:
        return all(host in self._ended for host in self._unfetched())

    def _unfetched(self) -> list[Host]:
        unfetched = set(self._record.unfetched)
        return [host for host, instance_id in self._ssh.instance_ids.items() if instance_id in unfetched]

    async def _try(self) -> list[HostError]:
        hosts = [host for host in self._unfetched() if host not in self._ended]
        # All at once, since each host that is out of reach takes a timeout to show it.
        errors = await self._ssh.find_unreachable(hosts)
        for host in hosts:
            if host not in errors:
                try:
                    waiting = f"cd {shlex.quote(self._record.folder)} && {_WAIT_FOR_AGENT}"
                    await self._ssh.shell(host, waiting, "cannot list the results", _CHECK_NETWORK)
                    for download in self._downloads:
                        await download.take_all(host)
                    self._record.unfetched.remove(self._ssh.instance_ids[host])
                except HostError as error:
                    errors[host] = error
                self._save()
        self._reasons |= {host: f"{error.what}. {error.fix}" for host, error in errors.items()}
        return list(errors.values())

    def _save(self) -> None:
        with suppress(PacelineError):  # An outdated record only keeps more instances than it must.
            self._record.save(self._ssh.keys.record_file)

    def _print_summary(self) -> None:
        for destination, origin in (self._here, ""), (self._outside, " from outside the job's folder"):
            if files := destination.fetched:
                size = format_bytes(sum(copy.stamp.size for copy in files.values()))
                self._notify(f"fetched {format_count(len(files), 'file')} ({size}){origin} into {destination.path}")
        if self._here.replaced.exists():
            self._notify(f"the files that those replaced are in {self._here.replaced}")
        if self._here.by_host.exists():
            self._notify(
                "results that differ from another host's or from a newer file here, and links that leave the folder, "
                f"are in {self._here.by_host}"
            )
