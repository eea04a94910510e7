"""The host's files and software: setting up the job's folder and Python, and reporting facts to the launcher."""

from __future__ import annotations

import errno
import fcntl
import math
import os
import re
import resource
import shutil
import socket
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paceline.launch.agent import protocol
from paceline.runtime import sitehook

_NEWER_PYTHONS = [f"python3.{minor}" for minor in range(11, 20)]

WHOLE_READ_BYTES = 1 << 30

_BLOCK_BYTES = 1 << 20

BACKUPS = ".paceline-replaced"

_KINDS = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}


def make_folder(
    folder: str, survey: protocol.Message | None = None, back_up: protocol.Message | None = None
) -> protocol.Message:
    """Make `folder` ready for a copy. Return its absolute `path`, with the findings of `survey`. `~` is the home."""
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise protocol.AgentError(f"cannot make {path} ({error.strerror})", "Choose another --sync-dst-dir.") from error
    if back_up:
        back_up_files(path, **back_up)
    return {"path": str(path), **(survey_folder(path, **survey) if survey else {})}


def enter(folder: str, variables: dict[str, str]) -> str | None:
    """Work in `folder`, with `variables`, from now on. Return why not, if the folder cannot be entered."""
    os.environ.update(variables)
    try:
        os.chdir(folder)
    except OSError as error:
        return error.strerror
    os.environ["PWD"] = folder
    return None


def activate(prefix: str) -> bool:
    """Use the virtual or conda environment at `prefix` from now on. Return whether there is one."""
    if not Path(prefix, "bin", "python3").exists():
        return False
    os.environ["PATH"] = os.pathsep.join([f"{prefix}/bin", os.environ.get("PATH", os.defpath)])
    for name, mark in ("VIRTUAL_ENV", "pyvenv.cfg"), ("CONDA_PREFIX", "conda-meta"):
        if Path(prefix, mark).exists():
            os.environ[name] = prefix
    return True


def prepare(scratch: Path, name: str, files: dict[str, str], pip_arguments: list[str]) -> str:
    """Make the virtual environment called `name`, unless it is there, and return its prefix.

    `pip_arguments` may name `files`, which are written here first.
    """
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline", "environments", name)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Hosts may share a home folder, and jobs a host.
        if not (prefix / "ready").exists():
            for file_name, content in files.items():
                (scratch / file_name).write_bytes(protocol.unpack_bytes(content))
            arguments = [str(scratch / word) if word in files else word for word in pip_arguments]
            python = _find_new_python()
            _run([python, "-m", "venv", "--clear", str(prefix)], f"Install {Path(python).name}-venv there.")
            _run([f"{prefix}/bin/python", "-m", "pip", "install", *arguments], "Check the requirements and the index.")
            (prefix / "ready").touch()
    return str(prefix)


def _find_new_python() -> str:
    """A Python that paceline supports. Older systems install it beside their python3, under a versioned name."""
    if sys.version_info >= (3, 11):  # noqa: UP036 (the agent itself runs on older ones)
        return sys.executable
    installed = list(filter(None, map(shutil.which, _NEWER_PYTHONS)))
    # Debian packages ensurepip separately, and pyenv has shims for versions that it will not run.
    for module in "ensurepip", "venv":
        for python in installed:
            trial = subprocess.run([python, "-c", f"import {module}"], stdin=subprocess.DEVNULL, capture_output=True)
            if trial.returncode == 0:
                return python
    what = f"python3 is {sys.version.split()[0]}, and paceline needs 3.11 or newer"
    raise protocol.AgentError(
        what, "Install one there, such as python3.11 with python3.11-venv. python3 may stay as it is."
    )


def _run(command: list[str], fix: str) -> None:
    # Otherwise pip would treat the packages on the launcher's PYTHONPATH as installed.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if result.returncode:
        last_lines = "\n".join((result.stderr or result.stdout).splitlines()[-10:])
        raise protocol.AgentError(f"`python -m {command[2]}` failed", f"{fix}\n{last_lines}", 1)


def capacity() -> protocol.Message:
    """How many cores there are, and a name for them that is the same in containers that share them."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    count, machine = len(cores), socket.gethostname()
    with suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    with suppress(OSError, ValueError):  # A quota of "max" means no limit.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count, machine = min(count, max(1, quota // period)), socket.gethostname()
    return {"cores": count, "pool": f"{machine} {cores}", "threads": os.environ.get("OMP_NUM_THREADS")}


def require_program(name: str, fix: str, variables: dict[str, str]) -> None:
    """`variables` are those that the program will get, beside the agent's."""
    if not shutil.which(name):
        fix = f"Run it as `python {name}`." if name.endswith(".py") else fix
        raise protocol.AgentError(f"cannot find the program {name!r}", fix)
    # Which Python any other program will run is known only once it does, and then the site hook checks.
    if sitehook.REPLACE_DDP_VARIABLE in variables and re.fullmatch(r"python[\d.]*", Path(name).name):
        trial = [name, "-c", "import importlib.util, sys; sys.exit(not importlib.util.find_spec('paceline'))"]
        if subprocess.run(trial, env={**os.environ, **variables}, input=b"", capture_output=True).returncode:
            raise protocol.AgentError(f"--replace-ddp needs paceline, and {shutil.which(name)} does not have it", fix)


def versions() -> dict[str, str]:
    """The versions of Python, paceline, torch and its CUDA that a worker would find. Missing ones are left out."""
    python, *search_path = _describe_python() or [""]
    found = {"Python": python} if python else {}
    # Every launch waits for this, so it reads files in place of importing torch, or even importlib.metadata.
    for folder in map(Path, reversed(search_path)):
        for record in folder.glob("paceline-*.dist-info"):
            found["paceline"] = record.stem.partition("-")[2]
        with suppress(OSError):
            build: protocol.Message = {}
            exec((folder / "torch/version.py").read_bytes(), build)
            found.update(torch=build["__version__"], CUDA=build.get("cuda") or "none")
    return found


def resources() -> protocol.Message:
    query = "--query-gpu=memory.free,memory.total,driver_version,name"
    return {
        "gpus": parse_gpus(_output("nvidia-smi", query, "--format=csv,noheader,nounits")),
        "shm_free_bytes": shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None,
        "disk_free_bytes": shutil.disk_usage(".").free,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }


def parse_gpus(table: str) -> list[protocol.Message]:
    gpus = []
    for line in table.splitlines():
        free, total, driver, name = line.split(", ", 3)
        # A card that shares the host's memory, or is partitioned, reports text instead of numbers.
        free_bytes, total_bytes = (int(figure) << 20 if figure.isdecimal() else None for figure in (free, total))
        gpus.append({"name": name, "free_bytes": free_bytes, "total_bytes": total_bytes, "driver": driver})
    return gpus


def file_sizes(paths: list[str]) -> list[int | None]:
    # Unlike pathlib, os.path does not raise for a word that is too long to be a path.
    return [os.path.getsize(path) if os.path.isfile(path) else None for path in paths]  # noqa: PTH113, PTH202


def fingerprint(path: str) -> protocol.Message | None:
    """A digest of a file, or of a folder's names, sizes and contents. Past a gibibyte, the contents are sampled."""
    import hashlib  # Here, since loading OpenSSL would slow every agent's start.

    root = Path(path).expanduser()
    if not root.exists():
        return None
    walk = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    sizes = {file: file.stat().st_size for file in sorted([root, *walk]) if file.is_file()}
    # Each file counts for at least a page, since opening it costs as much as reading one.
    stride = -(-sum(max(size, 4096) for size in sizes.values()) // WHOLE_READ_BYTES)
    digest = hashlib.sha256()
    block = 0
    for file, size in sizes.items():
        digest.update(os.fsencode(f"{file.relative_to(root)}\0{size}\0"))
        offsets = range(0, size, _BLOCK_BYTES)
        for offset in offsets[-block % stride :: stride]:
            with file.open("rb") as reader:
                digest.update(os.pread(reader.fileno(), _BLOCK_BYTES, offset))
        block += len(offsets)
    return {"files": len(sizes), "bytes": sum(sizes.values()), "digest": digest.hexdigest(), "sampled": stride > 1}


def _describe_python() -> list[str]:
    """The version of the job's Python, and then its module search path."""
    # The agent runs on that Python.
    if sys.prefix != sys.base_prefix and shutil.which("python3") == f"{sys.prefix}/bin/python3":
        return [sys.version.split()[0], *os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    return _output("python3", "-c", "import sys; print(sys.version.split()[0], *sys.path, sep='\\n')").splitlines()


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return ""


class Entry(NamedTuple):
    kind: str
    size: int
    mtime_ns: int
    ctime_ns: int
    executable: bool
    content: str
    """A link's target, or a file's digest if it has been read."""

    def has_stamp(self, size: int, mtime_ns: int) -> bool:
        """Whether a copy of a file with this size and time would look like this, on a disk that may round times."""
        return self.size == size and 0 <= mtime_ns - self.mtime_ns < math.gcd(self.mtime_ns, 10**9)

    def is_current(self, source: Entry) -> bool:
        if (self.kind, self.content) != (source.kind, source.content):
            return False
        if self.kind != "file":
            return True
        return self.has_stamp(source.size, source.mtime_ns) and self.executable >= source.executable


def describe_entry(path: Path) -> Entry | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "special file")
    target = os.readlink(path) if kind == "link" else ""  # noqa: PTH115 (Python 3.8)
    executable = bool(status.st_mode & stat.S_IXUSR)
    return Entry(kind, status.st_size, status.st_mtime_ns, status.st_ctime_ns, executable, target)


def file_digest(path: Path) -> str:
    import hashlib  # Here, since loading OpenSSL would slow every agent's start.

    result = hashlib.sha256()
    with path.open("rb") as reader:
        while block := reader.read(1 << 20):
            result.update(block)
    return result.hexdigest()


def survey_folder(folder: Path, sources: dict[str, list[Any]], folders_to_list: list[str]) -> protocol.Message:
    """Which of the launcher's files and folders are missing here, and what this host has for those that differ."""
    absent, differing, listed, has_originals = [], {}, [], False
    for name, fields in sources.items():
        source, found = Entry(*fields), describe_entry(folder / name)
        if found is None:
            absent.append(name)
            continue
        may_be_equal = found.kind == source.kind == "file" and found.size == source.size
        if may_be_equal and (source.content or not found.has_stamp(source.size, source.mtime_ns)):
            found = found._replace(content=file_digest(folder / name))
        if not found.is_current(source):
            differing[name] = found
        elif found.ctime_ns == source.ctime_ns:  # No copy has the same ctime, so this is the launcher's own folder.
            has_originals = True
    for name in folders_to_list:
        with suppress(OSError):
            listed += [str(path.relative_to(folder)) for path in (folder / name).iterdir()]
    return {"absent": absent, "differing": differing, "listed": listed, "has_originals": has_originals}


def back_up_files(folder: Path, backup: str, copied: list[str], moved: list[str]) -> None:
    """Keep these paths under `backup`. Hosts that share the folder may all do so at once.

    The `copied` files also stay in place, since a running job may need them and rsync sends only what differs.
    """
    for name in [*copied, *moved]:
        (folder / backup / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / BACKUPS / ".gitignore").write_text("*\n")
    for name in copied:
        try:
            os.link(folder / name, folder / backup / name)  # rsync replaces a file, and never writes into it.
        except FileExistsError:
            pass
        except OSError:
            shutil.copy2(folder / name, folder / backup / name)
    for name in moved:
        try:
            (folder / name).rename(folder / backup / name)
        except OSError as error:
            if error.errno == errno.EXDEV:
                shutil.move(str(folder / name), str(folder / backup / name))
            elif error.errno != errno.ENOENT:
                raise
