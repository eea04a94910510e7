"""Reports a launched worker's progress, stack and failure to its agent, even if the script does not import paceline.

Under `paceline launch --replace-ddp`, it also calls `paceline.replace_ddp` as soon as the worker has imported torch.

The agent puts a copy of this file on PYTHONPATH as `sitecustomize`, so it imports the standard library alone and
works on any Python from 3.8. It reports through small files in a folder that the agent made for this worker.
"""

from __future__ import annotations

import atexit
import faulthandler
import functools
import importlib.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "PACELINE_WORKER_FOLDER"
STALL_VARIABLE = "PACELINE_STALL_TIMEOUT"
OUTAGE_VARIABLE = "PACELINE_OUTAGE_TIMEOUT"
PRIVATE_STORE_VARIABLE = "PACELINE_PRIVATE_STORE"  # The port of the job's store, if that requires the job's secret.
REPLACE_DDP_VARIABLE = "PACELINE_REPLACE_DDP"  # The options of `paceline.replace_ddp`, as a JSON object.
DDP_BUILT_FILE = "ddp-built"
SAVING_PREFIX = "saving-"  # A file with this prefix in the worker's folder makes a stopping launcher wait.
SAVES_WHEN_STOPPED_FILE = "saves-when-stopped"
PEER_LOST_FILE = "peer-lost"
COMMUNICATION_FILE = "communication-code"
STACK_SIGNAL = signal.SIGURG  # Ignored by default, so it cannot harm a process that has no hook.

_C10D = "torch.distributed.distributed_c10d"
_STORE_ARGUMENTS = [
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
]
_GATE = "store_gate.py"  # beside this file
_SECONDS_BETWEEN_LOOKS_AT_GLOO, _MOST_LOOKS_AT_GLOO = 0.02, 250


def files() -> dict[str, str]:
    """What an agent must put on its workers' PYTHONPATH."""
    own = Path(__file__)
    return {"sitecustomize.py": own.read_text("utf-8"), _GATE: own.with_name(_GATE).read_text("utf-8")}


def worker_folder() -> Path | None:
    """The folder through which this process reports to its agent, if it has one."""
    name = os.environ.get(FOLDER_VARIABLE)
    return Path(name) if name and Path(name).is_dir() else None


def living_pid(file: Path) -> int | None:
    """The process whose id is in `file`, unless it has ended."""
    try:
        pid = int(file.read_text())
        os.kill(pid, 0)
    except (OSError, ValueError):
        return None
    return pid


def report_failure(error: BaseException | None) -> None:
    """Tell the agent whether `error`, which is ending this process, only follows from the loss of another process."""
    if (folder := worker_folder()) is None:
        return
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    peer_lost_error = getattr(sys.modules.get("paceline.errors"), "PeerLostError", ())
    with suppress(OSError):  # A full disk must not hide the error itself.
        if any(isinstance(cause, peer_lost_error) for cause in chain):
            (folder / PEER_LOST_FILE).touch()
        else:
            (folder / PEER_LOST_FILE).unlink(missing_ok=True)


def declare_communication_code(path: str) -> None:
    """A rank whose stack ends in this file or folder is probably waiting for others, and did not cause a stall."""
    if (folder := worker_folder()) is not None:
        with suppress(OSError), (folder / COMMUNICATION_FILE).open("ab") as file:
            file.write(path.encode("ascii", "backslashreplace") + b"\n")  # As faulthandler spells a path.


def note_ddp_built() -> None:
    """Call when a DistributedDataParallel is built. Under --replace-ddp, the launcher warns if no rank ever does."""
    _touch(DDP_BUILT_FILE)


def note_saves_when_stopped() -> None:
    """Promise that this worker answers SIGTERM by saving, and then exits with a status other than 0."""
    _touch(SAVES_WHEN_STOPPED_FILE)


def _touch(name: str) -> None:
    if (folder := worker_folder()) is not None:
        with suppress(OSError):
            (folder / name).touch()


def wait_for_gloo() -> None:
    """Call as the process exits, to let Gloo's threads free what their last collectives held.

    They need Python's lock for that, and abort the process if Python is shutting down by then. They cannot be joined.
    Torch names them only from 2.11, so before that they get only the first pause.
    """
    for _ in range(_MOST_LOOKS_AT_GLOO):
        before = _look_at_gloo()
        time.sleep(_SECONDS_BETWEEN_LOOKS_AT_GLOO)
        # A thread also sleeps while it waits for Python's lock, so it must have slept through the whole pause.
        if _look_at_gloo() == before and {b"State:\tR (running)", b"State:\tD (disk sleep)"}.isdisjoint(before):
            return


def _look_at_gloo() -> list[bytes]:
    """The state of each of its threads, and how often it has left a core."""
    found = []
    for status in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError):  # The thread may have ended.
            if b"Name:\tpt_gloo_runloop" in (lines := status.read_bytes().splitlines()):
                found += [line for line in lines if line.startswith(b"State:") or b"ctxt_switches:" in line]
    return found


def install() -> None:
    """Report to the agent from now on. Does nothing without an agent, or a second time."""
    folder = worker_folder()
    # The mark is on `sys` because this file is loaded under two names.
    if folder is None or hasattr(sys, "paceline_sitehook"):
        return
    vars(sys)["paceline_sitehook"] = True
    if living_pid(folder / "pid") is None:
        (folder / "pid").write_text(str(os.getpid()))
    faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, os.open(folder / "stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    _report_uncaught_exception(folder)
    _after_import(_C10D, functools.partial(_watch_torch, folder))
    if REPLACE_DDP_VARIABLE in os.environ:
        # If it is paceline that imports torch, `replace_ddp` cannot be imported until that module is complete.
        _after_import("torch", _replace_ddp, outside="paceline")


def _report_uncaught_exception(folder: Path) -> None:
    # A process that has raised can hang on its way out, so the agent must not depend on its exit.
    print_exception = sys.excepthook

    def excepthook(*exception: Any) -> None:
        print_exception(*exception)
        report_failure(exception[1])
        if living_pid(folder / "pid") == os.getpid():
            (folder / "raised").write_text(str(os.getpid()))

    sys.excepthook = excepthook


def _after_import(name: str, action: Callable[[], None], outside: str = "") -> None:
    """Call `action` once the module `name` is imported, and no module of the package `outside` is half imported."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportHook(name, action, outside))


class _ImportHook:
    """Waits for the script to import torch, since importing it here would cost every Python process seconds."""

    def __init__(self, name: str, action: Callable[[], None], outside: str) -> None:
        self._name, self._action, self._outside = name, action, outside
        self._unfinished = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # The hook stays in place, because frameworks also look a module up only to see whether it is installed.
        if name != self._name and name.partition(".")[0] != self._outside:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        self._unfinished += 1
        try:
            execute(module)
        finally:
            self._unfinished -= 1
        if not self._unfinished and self._name in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()


def _replace_ddp() -> None:
    import json

    paceline = importlib.util.find_spec("paceline") and importlib.import_module("paceline")
    if not (replace_ddp := getattr(paceline, "replace_ddp", None)):
        what = f"--replace-ddp needs the launcher's version of paceline in {sys.executable}"
        print(f"paceline: error: {what}. Install it there, or use --prepare.", file=sys.stderr)
        sys.exit(2)  # A framework would take an ImportError to mean that torch is missing.
    replace_ddp(**json.loads(os.environ[REPLACE_DDP_VARIABLE]))


def _watch_torch(folder: Path) -> None:
    declare_communication_code(__file__)  # Its wrappers are the last Python frames of a send or a rendezvous.
    atexit.register(wait_for_gloo)
    _Stores(folder).install()
    _OperationCounter(folder, sys.modules[_C10D]).install()


class _Stores:
    """Makes each TCPStore of the job listen on one interface, and admit only processes that have the job's secret."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        port = os.environ.get(PRIVATE_STORE_VARIABLE, "")
        has_secret = bool(os.environ.get("PACELINE_SECRET")) and sys.platform == "linux"
        self._private_ports = {int(port)} if has_secret and port.isdecimal() and int(port) else set()
        self._routes: dict[tuple[int, int], Any] = {}

    def install(self) -> None:
        rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
        store_class, initialise = rendezvous.TCPStore, rendezvous.TCPStore.__init__

        def make_store(*arguments: Any, **options: Any) -> Any:
            options.update(zip(_STORE_ARGUMENTS, arguments))  # noqa: B905
            # Of all the processes under a wrapper script, the one that joins the job is the worker.
            (self._folder / "pid").write_text(str(os.getpid()))
            # A script may have chosen a port of its own. If torchrun is the script, the store there is not the job's.
            if self._private_ports and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                self._private_ports.add(options["port"])
            elif options.get("is_master") and options["host_name"] == os.environ.get("MASTER_ADDR"):
                # The port is taken if this process has a store there already, which torch then shares.
                with suppress(OSError):
                    options["master_listen_fd"] = _load_gate().listen(options["host_name"], options["port"]).detach()
            return store_class(**options)

        def initialise_privately(store: Any, *arguments: Any, **options: Any) -> None:
            options.update(zip(_STORE_ARGUMENTS, arguments))  # noqa: B905
            if options.get("port") in self._private_ports - {0} and options.get("master_listen_fd") is None:
                options.update(self._route(options["host_name"], options["port"], options.get("is_master", False)))
            initialise(store, **options)

        rendezvous.TCPStore, store_class.__init__ = make_store, initialise_privately

    def _route(self, host: str, port: int, is_master: bool) -> dict[str, Any]:
        """The arguments by which a TCPStore goes through this process's forwarder."""
        route = self._routes.get((os.getpid(), port))
        if route is None or (is_master and route.listener is None):
            gate = _load_gate()
            try:
                public = gate.listen(host, port) if is_master else None
            except OSError:
                return {}  # torch fails too, with the error that scripts expect.
            route = gate.route_as_master(public, host) if public else gate.route_as_client(host, port)
            self._routes[os.getpid(), port] = route
        listener = {"master_listen_fd": os.dup(route.listener.fileno())} if is_master else {}
        return {"host_name": route.host, "port": route.port, **listener}


def _load_gate() -> Any:
    """By its path, since paceline may not be installed."""
    spec: Any = importlib.util.spec_from_file_location("paceline_store_gate", Path(__file__).with_name(_GATE))
    gate = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(gate)
    return gate


class _OperationCounter:
    """Publishes how many collectives, sends and receives have started, in any group: all that plain torch shows."""

    def __init__(self, folder: Path, c10d: Any) -> None:
        self._folder, self._c10d = folder, c10d
        self._pid = 0
        self._transfers = 0

    def install(self) -> None:
        """Count from when this process joins a group, with whatever kind of store."""
        with _warning_if_torch_differs():
            self._c10d._update_default_pg = _preceded_by(self._start, self._c10d._update_default_pg)

    def _start(self) -> None:
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        (self._folder / PEER_LOST_FILE).unlink(missing_ok=True)  # A wrapper script may have started another try.
        with _warning_if_torch_differs():
            # NCCL numbers only the collectives, and a pipeline may have none.
            for name in "send", "recv", "recv_anysource":
                transfer = getattr(self._c10d.ProcessGroup, name)
                setattr(self._c10d.ProcessGroup, name, _preceded_by(self._note_transfer, transfer))
        exiting = threading.Event()
        thread = threading.Thread(target=self._publish, args=[exiting], name="paceline-sitehook", daemon=True)
        thread.start()
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        atexit.register(thread.join)
        atexit.register(exiting.set)

    def _note_transfer(self) -> None:
        self._transfers += 1

    def _publish(self, exiting: threading.Event) -> None:
        published = 0
        with _warning_if_torch_differs():
            while not exiting.wait(0.5):
                counts = {group: _count_collectives(group) for group in list(self._c10d._world.pg_map)}
                total = sum(counts.values()) + self._transfers
                # Once the groups are destroyed, the last count stands. One that is written again unchanged would
                # look like progress where several processes share the folder.
                if not counts or total == published:
                    continue
                with suppress(OSError):
                    if self._transfers or len({group.size() for group in counts}) > 1:
                        (self._folder / "subgroups").touch()
                    draft = self._folder / f"collectives.{self._pid}"
                    draft.write_text(str(total))
                    draft.replace(self._folder / "collectives")
                    published = total


def _preceded_by(note: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def note_and_call(*arguments: Any, **options: Any) -> Any:
        note()
        return function(*arguments, **options)

    return note_and_call


@contextmanager
def _warning_if_torch_differs() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        effect = "Unless the job prints or reports progress, it will count as stalled; --stall-timeout 0 avoids that."
        print(f"paceline: warning: cannot count this torch's collectives ({error}). {effect}", file=sys.stderr)


def _count_collectives(group: Any) -> int:
    count = 0
    for device in group._device_types:
        with suppress(RuntimeError):  # A backend such as MPI keeps no count.
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def _run_hidden_sitecustomize() -> None:
    sys.path.remove(str(Path(__file__).parent))
    this_module = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this_module)


if __name__ == "sitecustomize":
    install()
    _run_hidden_sitecustomize()
