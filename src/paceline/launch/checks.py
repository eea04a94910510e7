"""Finding problems in what hosts report about themselves. Each problem comes with its fix."""

import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from paceline.launch.agent import protocol
from paceline.launch.hosts import Host
from paceline.text import format_bytes, format_list, format_rate

MIN_SHM_BYTES = 1 << 30
MIN_DISK_BYTES = 5 << 30
MIN_OPEN_FILES = 4096

Versions = Mapping[str, str]

_SAME_SOFTWARE = "Install the same versions everywhere, or let --prepare do it."


class Problem(NamedTuple):
    severity: Literal["error", "warning"]
    check: str
    hosts: list[Host]
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{format_list(self.hosts)}: {self.what}. {self.fix}"


def check_folder(lacking: Mapping[Host, str]) -> Iterator[Problem]:
    if lacking:
        what = f"cannot enter the working folder {next(iter(lacking.values()))}"
        fix = "Copy it to every host with --sync-dst-dir DIR, or start from a folder that they all have."
        yield Problem("error", "folder", list(lacking), what, fix)


def check_environment(lacking: list[Host]) -> Iterator[Problem]:
    if lacking:
        what = f"the active Python environment, {sys.prefix}, is not there"
        yield Problem("warning", "Python", lacking, what, "Make it at that path, or let --prepare make one.")


def check_versions(versions: Mapping[Host, Versions], server_hosts: Collection[Host] = ()) -> Iterator[Problem]:
    """A host that has only servers takes part in no collective, so it may have any build of torch."""
    for name in "Python", "paceline", "torch":
        if missing := [host for host, found in versions.items() if name not in found]:
            yield Problem("error", name, missing, f"{name} is missing", _SAME_SOFTWARE)
    for name in "Python", "paceline", "torch", "CUDA":
        excused = server_hosts if name in ("torch", "CUDA") else ()
        present = {host: found[name] for host, found in versions.items() if name in found and host not in excused}
        for hosts, version, usual in _outliers(present):
            # Patch releases of Python mix freely.
            harmless = name == "Python" and version.split(".")[:2] == usual.split(".")[:2]
            what = f"{name} is {version}, but {usual} on other hosts"
            yield Problem("warning" if harmless else "error", name, hosts, what, _SAME_SOFTWARE)


def check_file(path: str, contents: Mapping[Host, str | None]) -> Iterator[Problem]:
    """`contents` describes each host's copy, in words that are equal when the copies are."""
    fix = "Copy it there, or put it in the working folder and use --sync-dst-dir."
    if absent := [host for host, content in contents.items() if content is None]:
        yield Problem("error", "data", absent, f"{path} is absent", fix)
    for hosts, content, usual in _outliers({host: content for host, content in contents.items() if content}):
        yield Problem("error", "data", hosts, f"{path} differs: {content}, but {usual} on other hosts", fix)


def check_resources(host: Host, found: protocol.Message) -> Iterator[Problem]:
    if found["shm_free_bytes"] is not None and found["shm_free_bytes"] < MIN_SHM_BYTES:
        what = f"/dev/shm has {format_bytes(found['shm_free_bytes'])} free, and data loaders pass batches through it"
        fix = "Run `mount -o remount,size=8G /dev/shm`, or start the container with --shm-size 8g."
        yield Problem("warning", "shm", [host], what, fix)
    if found["disk_free_bytes"] < MIN_DISK_BYTES:
        what = f"the working folder's disk has {format_bytes(found['disk_free_bytes'])} free"
        yield Problem("warning", "disk", [host], what, "Make room for checkpoints.")
    if 0 <= found["open_files"] < MIN_OPEN_FILES:
        what = f"a process may open only {found['open_files']} files"
        yield Problem("warning", "files", [host], what, "Raise `nofile` in /etc/security/limits.conf to 65536.")


def check_gpus(
    host: Host, gpus: list[protocol.Message], slots: int, versions: Versions, others: bool
) -> Iterator[Problem]:
    """`others` says whether any host has a GPU."""
    if others and len(gpus) < slots:
        what = f"{len(gpus)} GPUs for {slots} slots"
        yield Problem("error", "GPUs", [host], what, "Check `nvidia-smi` there, or give it one slot for each GPU.")
    if gpus and versions.get("CUDA") == "none":
        yield Problem("error", "CUDA", [host], "torch was built without CUDA", "Install a CUDA build of torch.")
    for index, gpu in enumerate(gpus):
        if gpu["total_bytes"] and gpu["free_bytes"] < 0.8 * gpu["total_bytes"]:
            what = f"GPU {index} has {format_bytes(gpu['free_bytes'])} free of {format_bytes(gpu['total_bytes'])}"
            yield Problem("warning", "GPUs", [host], what, "See what holds it with `nvidia-smi`.")


def check_bandwidth(bits_per_second: Mapping[Host, float]) -> Iterator[Problem]:
    rates = sorted(bits_per_second.values())
    for host, rate in bits_per_second.items():
        if rate < 0.6 * (usual := rates[len(rates) // 2]):
            what = f"its link carries {format_rate(rate)}, against {format_rate(usual)} on other hosts"
            fix = "Every step waits for it. Check its cable and switch port with `ethtool`, or leave it out."
            yield Problem("warning", "bandwidth", [host], what, fix)


def merge(problems: list[Problem]) -> list[Problem]:
    """One entry for all the hosts that have the same problem, errors first."""
    merged: dict[tuple[str, str], Problem] = {}
    for problem in problems:
        merged.setdefault((problem.what, problem.fix), problem._replace(hosts=[])).hosts.extend(problem.hosts)
    return sorted(merged.values(), key=lambda problem: problem.severity)


def _outliers(values: Mapping[Host, str]) -> Iterator[tuple[list[Host], str, str]]:
    """The hosts that have each unusual value, that value, and the usual one."""
    ranked = [value for value, _ in Counter(values.values()).most_common()]
    for unusual in ranked[1:]:
        yield [host for host, value in values.items() if value == unusual], unusual, ranked[0]
