"""Copies the working folder to the hosts, for --sync-dst-dir.

The job runs this machine's code, and a host's own results stay in place. Nothing is copied back, so a host may hold
the only trained model, under the name of a stale file here. A host's file is known to be a copy from this machine by
its size and time, which rsync preserves and this machine records.
"""

import asyncio
import hashlib
import json
import math
import os
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from pathlib import Path, PurePosixPath

from paceline.errors import InputError
from paceline.launch import jobs
from paceline.launch.agent import environment
from paceline.launch.agent.environment import Entry
from paceline.launch.channel import ConnectionDropped, HostError
from paceline.launch.connection import AgentConnection
from paceline.launch.hosts import Host
from paceline.launch.listing import read_listing
from paceline.launch.transport import Transport, capture
from paceline.text import format_list

_SETTINGS = re.compile(r"\.(ya?ml|toml|cfg|ini|gin|jsonnet)$")
_CODE = re.compile(
    r"(\.(py[ix]?|ipynb|sh|bash|c|cc|cpp|cuh?|h|hpp|so|gitignore)"
    r"|(^|/)(Makefile|Dockerfile|requirements[^/]*\.txt))$"
)
_RESULT = re.compile(
    r"\.(pth?|ckpt|safetensors|bin|params|states|distcp|onnx|h5|keras|msgpack|gguf|npz|pkl|pickle|joblib|tar|log|out)$"
    r"|(^|/)(metrics|recording)\.jsonl$|\.tfevents\.|checkpoint|ckpt",
    re.IGNORECASE,
)
# As in epoch9.pt, model-0010.params and step-500/, and not as in resnet50.pt.
_NUMBERED = re.compile(r"(^|[-_=.]|step|epoch|iter|ckpt|checkpoint)\d", re.IGNORECASE)
_WRITING_NS = 2 * 10**9  # From a program's last write to a file until it has renamed it.
_NAMES_PER_REQUEST = 2000


class Action(Enum):
    SEND = auto()  # The host has the same content, so there is nothing to back up.
    REPLACE = auto()
    KEEP = auto()
    REFUSE = auto()


class History:
    """The size and time of every file that this machine has sent to a folder of one path, on any host."""

    def __init__(self, folder: str) -> None:
        self._file = jobs.state_folder("sent") / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.jsonl"
        self.stamps: dict[str, set[tuple[int, int]]] = {}
        for line in self._file.read_bytes().splitlines() if self._file.exists() else []:
            with suppress(ValueError):  # A full disk can cut a line short.
                name, size, mtime_ns = json.loads(line)
                self.stamps.setdefault(name, set()).add((size, mtime_ns))

    def has(self, name: str, entry: Entry) -> bool:
        return entry.kind != "folder" and any(entry.has_stamp(*stamp) for stamp in self.stamps.get(name, ()))

    def add(self, entries: dict[str, Entry]) -> None:
        new = [[name, entry.size, entry.mtime_ns] for name, entry in entries.items() if not self.has(name, entry)]
        with suppress(OSError):  # `append` then says what is wrong.
            self._file.parent.mkdir(parents=True, exist_ok=True)
        jobs.append(self._file, "".join(f"\n{json.dumps(record)}" for record in new).encode())


@dataclass
class SyncPlan:
    """What the copy does on one host."""

    folder: str
    history: History
    is_working_folder: bool = False
    absent: set[str] = field(default_factory=set)
    differing: dict[str, Entry] = field(default_factory=dict)
    actions: dict[str, Action] = field(default_factory=dict)
    """The action for each path that differs."""
    superseded: set[str] = field(default_factory=set)
    """This machine's numbered checkpoints, where the host has a series of its own."""

    def paths(self, *actions: Action) -> set[str]:
        return {name for name, action in self.actions.items() if action in actions}


class Sync:
    """One copy of the working folder: `survey` each host, `back_up` on each, `conclude`, then send `files_for` each.

    After a restart, which is `again`, nothing is refused and edits made since the launch replace nothing.
    """

    def __init__(self, folder: str, overwrites: bool, again: bool, notify: Callable[[str], None]) -> None:
        self._folder, self._overwrites, self._again, self._notify = folder, overwrites and not again, again, notify
        self._backup = f"{environment.BACKUPS}/{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}"
        self._history, self._digest = cache(History), cache(_digest)
        self._plans: dict[AgentConnection, SyncPlan] = {}
        self._host_results: set[str] = set()
        self._outdated: set[str] = set()
        listing = read_listing(Path.cwd())
        self._tracked = listing.tracked
        self._files = {name: entry for name in listing.files if (entry := environment.describe_entry(Path(name)))}
        self._code = {name for name, entry in self._files.items() if _is_code(name, entry)}
        for name in self._code:
            if self._files[name].kind == "file":  # An edit may keep both the size and the time.
                self._files[name] = self._files[name]._replace(content=self._digest(name))
        folders = {parent for name in self._files for parent in _parents(name)}
        self._sources = dict.fromkeys(sorted(folders), Entry("folder", 0, 0, 0, True, "")) | self._files
        self._results = {name for name in self._files if name not in self._code and _RESULT.search(name)}
        self._numbered = {
            path for name in self._results for path in [name, *_parents(name)[:1]] if _NUMBERED.search(Path(path).name)
        }
        notify(f"copying {len(self._files)} files to {folder}")
        if listing.secrets and not again:
            fix = "To send one, add the line !NAME to .gitignore; --env NAME forwards a variable."
            notify(f"not copying what may hold credentials: {format_list(listing.secrets)}. {fix}")

    async def survey(self, agent: AgentConnection) -> str:
        """Decide what to do on a host, change nothing, and return the folder's absolute path there."""
        folder: str = (await agent.call("make_folder", folder=self._folder))["path"]
        plan = self._plans[agent] = SyncPlan(folder, self._history(folder))
        sources = list(self._sources.items())
        listed: list[str] = []
        to_list = sorted({str(PurePosixPath(path).parent) for path in self._numbered})
        for start in range(0, len(sources), _NAMES_PER_REQUEST):
            batch = {"sources": dict(sources[start : start + _NAMES_PER_REQUEST]), "folders_to_list": to_list}
            found = await agent.call("make_folder", math.inf, folder=folder, survey=batch)
            plan.is_working_folder |= found["has_originals"]
            plan.absent.update(found["absent"])
            plan.differing |= {name: Entry(*fields) for name, fields in found["differing"].items()}
            listed, to_list = listed + found["listed"], []
        await asyncio.to_thread(self._decide, plan, listed)
        self._host_results |= plan.paths(Action.KEEP, Action.REFUSE) & self._results
        # Other files that a local run left beside such a result must not be mixed into the host's run.
        self._outdated.update(_under(self._run_folders(plan), self._results))
        self._outdated |= set(_under(plan.superseded, self._files)) - self._code
        if conflicts := sorted(plan.paths(Action.REFUSE)):
            what = f"{folder} has its own {format_list(conflicts)}, and this machine has another"
            fix = (
                "To use the host's, move this machine's away or add it to .gitignore. "
                "To use this machine's, add --sync-overwrite, which keeps a backup of the host's."
            )
            raise HostError(agent.host, what, fix, InputError.status)
        return folder

    async def back_up(self, agent: AgentConnection) -> None:
        plan = self._plans[agent]
        replaced = plan.paths(Action.REPLACE) - self._host_results
        copied = {name for name in replaced if plan.differing[name].kind == self._sources[name].kind == "file"}
        # Where another host has the real result, a stale copy that was sent earlier must not stand in for it.
        stale = {name for name in self._host_results - plan.absent if self._is_sent_copy(plan, name)}
        moved = (replaced - copied) | stale
        if copied or moved:
            request = {"backup": self._backup, "copied": sorted(copied), "moved": sorted(moved)}
            await agent.call("make_folder", math.inf, folder=plan.folder, back_up=request)

    def conclude(self, agents: list[AgentConnection]) -> None:
        """Record what these hosts are about to get, and say what is kept and what is replaced."""
        plans = [self._plans[agent] for agent in agents]
        if not self._again:
            # A result that a host has already may have been fetched from there, and is still that host's.
            fetched = {
                name
                for plan in plans
                for name in self._results - plan.absent
                if plan.actions.get(name) != Action.REPLACE
            }
            unsent = fetched | self._host_results | self._outdated
            for folder in {plan.folder for plan in plans}:
                self._history(folder).add({name: self._files[name] for name in self._files.keys() - unsent})
        self._warn_of_differences(agents)

    def _warn_of_differences(self, agents: list[AgentConnection]) -> None:
        hosts_by_notice, fix = defaultdict(list), "--sync-overwrite would send this machine's."
        for agent in agents:
            plan = self._plans[agent]
            if kept := sorted(plan.paths(Action.KEEP)):
                hosts_by_notice[f"keeping the host's own {format_list(kept)}. {fix}"].append(agent.host)
            if held_back := sorted((self._outdated | self._host_results) & plan.absent):
                notice = f"not copying {format_list(held_back)}, which would mix with a host's own results. {fix}"
                hosts_by_notice[notice].append(agent.host)
            replaced = plan.paths(Action.REPLACE) - self._host_results
            if own := sorted(name for name in replaced if not plan.history.has(name, plan.differing[name])):
                notice = f"replacing the host's own {format_list(own)}, with a backup in {plan.folder}/{self._backup}"
                hosts_by_notice[notice].append(agent.host)
        for notice, hosts in hosts_by_notice.items():
            self._notify(f"warning: {format_list(hosts)}: {notice}")

    def files_for(self, agent: AgentConnection) -> list[str]:
        plan = self._plans[agent]
        wanted = (plan.absent - self._outdated) | plan.paths(Action.SEND)
        wanted |= set(_under(plan.paths(Action.REPLACE), self._files))
        wanted -= self._host_results | set(_under(plan.paths(Action.KEEP), self._files))
        return [name for name in self._files if name in wanted]

    def _decide(self, plan: SyncPlan, listed: list[str]) -> None:
        for name, found in plan.differing.items():
            # A path below a host's symbolic link is handled together with that link.
            if not any(parent in plan.differing for parent in _parents(name)):
                action = self._choose(plan, name, found)
                is_edit = name in self._files and not plan.history.has(name, self._files[name])
                if not (self._again and action != Action.KEEP and is_edit):
                    plan.actions[name] = Action.KEEP if self._again and action == Action.REFUSE else action
        # Jobs often save their settings beside their weights.
        for name in _under(self._run_folders(plan), plan.paths(Action.REPLACE) - self._tracked):
            if _SETTINGS.search(name) and not plan.history.has(name, plan.differing[name]):
                plan.actions[name] = Action.KEEP
        if not self._overwrites and self._numbered:
            sent = {path for name in plan.history.stamps for path in [name, *_parents(name)]}
            own_series = {_series(path) for path in listed if path not in self._sources and path not in sent}
            plan.superseded = {path for path in self._numbered & plan.absent if _series(path) in own_series}

    def _choose(self, plan: SyncPlan, name: str, found: Entry) -> Action:
        """What to do about a path at which the host has something else."""
        source = self._sources[name]
        are_files = found.kind == source.kind == "file"
        if are_files and found.size == source.size and (not found.content or found.content == self._digest(name)):
            return Action.SEND
        if self._overwrites or name in self._code or plan.history.has(name, found):
            return Action.REPLACE
        if not are_files:
            # Such as a link to the host's data set, where this machine has a folder. It stays unless it hides code.
            missing_code = any(self._lacks(plan, path) for path in _under({name}, self._code))
            old_code = found.kind == "folder" and any(map(_CODE.search, _under({name}, plan.history.stamps)))
            return Action.REFUSE if missing_code or old_code else Action.KEEP
        if name in self._tracked and name not in self._results and not plan.history.has(name, source):
            return Action.REPLACE
        # A copy gets its original's time, and so a later ctime than a file that a job wrote in place.
        is_trained = name in self._results and abs(found.ctime_ns - found.mtime_ns) < _WRITING_NS
        return Action.KEEP if is_trained or found.mtime_ns >= source.mtime_ns else Action.REFUSE

    def _run_folders(self, plan: SyncPlan) -> set[str]:
        """The subfolders in which the host has a result of its own under the name of one here."""
        kept = plan.paths(Action.KEEP, Action.REFUSE) & self._results
        return {folder for name in kept for folder in _parents(name)[:1]}

    def _lacks(self, plan: SyncPlan, code: str) -> bool:
        source = self._files[code]
        return code in plan.absent or plan.differing.get(code, source).content != source.content

    def _is_sent_copy(self, plan: SyncPlan, name: str) -> bool:
        if plan.is_working_folder or any(parent in plan.differing for parent in _parents(name)):
            return False
        return plan.history.has(name, plan.differing.get(name, self._files[name]))


def _is_code(name: str, entry: Entry) -> bool:
    """Whether this is source code or configuration, which a person writes and a job only reads."""
    if _CODE.search(name) or _SETTINGS.search(name):
        return True
    with suppress(OSError):
        if entry.kind == "file" and entry.executable:
            with Path(name).open("rb") as reader:
                return reader.read(4).startswith((b"#!", b"\x7fELF"))
    return False


def _digest(name: str) -> str:
    try:
        return environment.file_digest(Path(name))
    except OSError as error:
        raise InputError(f"cannot read {name} ({error.strerror}). Make it readable, or have git ignore it.") from error


def _parents(name: str) -> list[str]:
    """The folders above `name`, the innermost first."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def _under(paths: set[str], names: Iterable[str]) -> list[str]:
    """Those of `names` that are, or are inside, one of `paths`."""
    return [name for name in names if name in paths or paths.intersection(_parents(name))] if paths else []


def _series(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, re.sub(r"\d+", "0", name)


async def copy_files(files: list[str], transport: Transport, host: Host, folder: str, timeout_seconds: float) -> None:
    """Send these files of the working folder to `folder` on `host`, in place of any that are there."""
    options = ["--links", "--perms", "--times", "--ignore-times", "--protect-args", "--from0", "--files-from=-"]
    options.append(f"--timeout={math.ceil(min(timeout_seconds, 86_400))}")
    # A leading # would start a comment, and a leading ./ would give `folder` this folder's permissions.
    names = b"".join(os.fsencode(f"/{name}\0") for name in files)
    rsync = await capture(["rsync", *options, ".", *transport.rsync_destination(host, f"{folder}/")], names)
    if rsync.returncode:
        error_text = os.fsdecode(rsync.stderr)
        error = ConnectionDropped if transport.was_dropped(error_text) else HostError
        fix = f"Check that it is installed there, and that {folder} is writable and has room."
        raise error(host, f"rsync failed ({rsync_reason(error_text)})", fix)


def rsync_reason(error_text: str) -> str:
    """The line of rsync's stderr that says why it failed. A banner and a login script's lines may come before it."""
    lines = error_text.strip().splitlines() or ["no error message"]
    first = next((index for index, line in enumerate(lines) if line.startswith(("rsync:", "rsync error:"))), -1)
    # rsync says no more than this when ssh or the remote shell fails, and they have just said why.
    if first > 0 and "connection unexpectedly closed" in lines[first]:
        first -= 1
    return lines[first].strip()
