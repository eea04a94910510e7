"""Saving and restoring a job's state, on hosts that do not need a shared disk."""

import functools
import math
import os
import random
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, SupportsFloat, SupportsIndex
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from paceline import engine, log
from paceline.checkpoint.copies import CheckpointGroup, Copies
from paceline.checkpoint.folder import Folder, read
from paceline.checkpoint.sharing import share
from paceline.checkpoint.snapshot import Snapshot
from paceline.checkpoint.stopping import Decision, SaveVote, Terminated
from paceline.errors import InputError, require_integer
from paceline.runtime import job, sitehook
from paceline.runtime.collectives import SideGroup
from paceline.runtime.process import at_exit, fail_exit, uncaught_exception

__all__ = ["Checkpoints", "read", "share"]

_WARN_AFTER_SECONDS = 60.0
_EXIT_PRIORITY = -20  # A failure ends the process at once, so the engine and the store must have finished.

_stop_votes: WeakKeyDictionary[Any, SaveVote] = WeakKeyDictionary()


class Checkpoints:
    """Keeps a run's last `keep` checkpoints and its best one, in `directory` on every host.

    Hosts may share that folder or each have their own, and any one copy is enough to resume. Every rank must call
    `save` and `restore`, at the same step and with the same names. While a job is using the folder, no other job can
    save there or resume from it.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int = 3) -> None:
        self._keep = require_integer("keep", keep, minimum=1)
        self._folder = Folder(Path(directory).expanduser().absolute())
        self._group: CheckpointGroup | None = None
        self._background = ThreadPoolExecutor(1, "paceline-checkpoints")
        self._writing: Future[None] | None = None
        self._is_locked = False

    def lock(self) -> None:
        """Lock the folder for this job now, instead of at its first `save`. Raises if another job is using it."""
        Copies(self._begin("lock", None, {}, ""), self._folder).lock()
        self._is_locked = True

    def save(self, step: SupportsIndex, *, score: SupportsFloat | None = None, **stateful: Any) -> None:
        """Copy each object's `state_dict()` and each rank's own state, and write them in the background.

        The checkpoint with the highest `score` is kept as the best. If the write fails, the next `save`, `restore` or
        `wait` raises. If there is no such call, the process exits with status 1.
        """
        step = require_integer("step", step, minimum=0)
        finite_score = float(score) if score is not None and math.isfinite(score) else None
        group = self._begin("save", step, stateful, "state_dict")
        if not self._is_locked:
            self.lock()
        # Only rank 0's states are saved, but some objects need every rank to call `state_dict`.
        states = {name: item.state_dict() for name, item in stateful.items()}
        states = (states if group.rank == 0 else {}) | {f"rank-{group.rank}": _collect_rank_state(stateful, states)}
        snapshots: list[Snapshot] = []
        group.gather_results(lambda: snapshots.extend(Snapshot(name, state) for name, state in states.items()))
        self._writing = self._background.submit(self._write, group, step, finite_score, list(stateful), snapshots)
        _unawaited_saves(os.getpid()).add(self._writing)

    def save_if_stopped(self, step: SupportsIndex, **stateful: Any) -> None:
        """Call after every step, on every rank. Once any rank gets SIGTERM, all save, and exit with status 143.

        The ranks learn of the signal a step later, so that none ever waits for the others here.
        """
        step = require_integer("step", step, minimum=0)
        if _stop_vote().cast(step, ranks_synchronize=False) is Decision.STOP:
            self.save(step, **stateful)
            self.wait()
            if dist.get_rank() == 0:
                log.warning(f"stopped by SIGTERM, with step {step} saved in {self._folder.path}")
            sys.exit(Terminated.status)

    def restore(self, *, step: SupportsIndex | None = None, **stateful: Any) -> int | None:
        """Load the newest intact checkpoint, or that of `step`. Return its step, or None if there is none.

        Call this after `parallelize`. Damaged checkpoints are skipped with a warning. Raises if all are damaged.
        """
        wanted = None if step is None else require_integer("step", step, minimum=0)
        group = self._begin("restore", wanted, stateful, "load_state_dict")
        if (found := Copies(group, self._folder).fetch(wanted, stateful)) is None:
            return None
        save_id, manifest = found
        self._folder.require_names(save_id, manifest, stateful)
        same_workers = manifest.world_size == group.size
        rank_file = f"rank-{group.rank if same_workers else 0}"
        # A rank that did not exist in the saved job keeps the random state that it was seeded with.
        own = [f"rank-{group.rank}"] if group.rank < manifest.world_size else []
        states: dict[str, Any] = {}
        group.gather_results(
            lambda: states.update({n: self._folder.load(save_id, manifest, n) for n in {*stateful, rank_file, *own}})
        )
        states |= _loader_states(stateful, states[rank_file], manifest.world_size, group.size)
        for name, item in stateful.items():
            try:
                item.load_state_dict(states.pop(name))
            except (KeyError, RuntimeError, ValueError) as error:
                error.add_note(f"paceline was restoring {name} from {self._folder.path / str(save_id)}")
                raise
        dropped = _load_rank_state(stateful, states[rank_file], same_workers=same_workers)
        for name in own:
            _load_random_states(states[name])
        if not same_workers:
            change = f"the number of workers has changed from {manifest.world_size} to {group.size}"
            group.warn(f"resuming from step {save_id.step}; {change}, so any compression residuals are reset.")
        elif any(group.gather(dropped)):
            group.warn(
                f"resuming from step {save_id.step}; the exchange has changed, so compression residuals are reset."
            )
        return save_id.step

    def wait(self) -> None:
        """Block until the last save is on every host's disk. Raises if that save failed."""
        if self._writing is None:
            return
        error = self._writing.exception()
        _unawaited_saves(os.getpid()).discard(self._writing)
        self._writing = None
        if error:
            raise error

    def _begin(self, verb: str, step: int | None, stateful: dict[str, Any], method: str) -> CheckpointGroup:
        """Wait for the last save and for the other ranks, and check that all ranks are making the same call."""
        for name, item in stateful.items():
            if not name.isidentifier():
                raise InputError(f"names in a checkpoint must be Python identifiers, but got {name!r}.")
            if isinstance(item, DataLoader) and not hasattr(item, method):
                raise InputError(
                    f"cannot {verb} {name}: a DataLoader does not expose its position. "
                    "Use torchdata's StatefulDataLoader, which takes the same arguments."
                )
            if not hasattr(item, method):
                raise InputError(
                    f"cannot {verb} {name}: the type {type(item).__name__} has no {method}(). "
                    "Wrap it in an object that has state_dict() and load_state_dict()."
                )
        self.wait()
        if not dist.is_initialized():
            job.init()
        warning = (
            f"rank {dist.get_rank()} has waited {_WARN_AFTER_SECONDS:g} s in {verb}(), which every rank must call."
        )
        with log.warning_after(_WARN_AFTER_SECONDS, warning):
            self._group = self._group or CheckpointGroup()
            call = f"{verb}({', '.join([f'step={step}', *stateful])})"
            self._group.require_same({"the checkpoint call": call}, "Make the same call on every rank.")
        return self._group

    def _write(
        self, group: CheckpointGroup, step: int, score: float | None, names: list[str], snapshots: list[Snapshot]
    ) -> None:
        agent = sitehook.worker_folder()
        with NamedTemporaryFile(dir=agent, prefix=sitehook.SAVING_PREFIX) if agent else nullcontext():
            Copies(group, self._folder).add(step, score, names, snapshots, self._keep)


def _stop_vote() -> SaveVote:
    """One for the job, since a process has one handler of SIGTERM."""
    if not dist.is_initialized():
        job.init()
    if (vote := _stop_votes.get(dist.group.WORLD)) is None:
        group = SideGroup("stopping")
        vote = _stop_votes[dist.group.WORLD] = SaveVote(in_lockstep=True, save_seconds=0, start_vote=group.maximise)
        vote.listen()
    return vote


@functools.cache
def _unawaited_saves(_pid: int) -> set[Future[None]]:
    """The saves that this process has not waited for. It does so at exit, and fails if one of them has failed."""
    saves: set[Future[None]] = set()

    def finish() -> None:
        errors = [error for save in list(saves) if (error := save.exception())]
        # After an uncaught exception the process is already failing, and that exception is the one to show.
        if errors and not uncaught_exception():
            fail_exit(errors[0])

    at_exit(finish, priority=_EXIT_PRIORITY)
    return saves


def _collect_rank_state(stateful: Mapping[str, Any], states: Mapping[str, Any]) -> dict[str, Any]:
    """The state that differs between ranks. `states` holds each object's `state_dict()` on this rank."""
    return {
        "loaders": {name: states[name] for name, item in stateful.items() if isinstance(item, DataLoader)},
        "exchange": {
            name: engine.exchange_state(item) for name, item in stateful.items() if isinstance(item, nn.Module)
        },
        "things": {name: item.rank_state_dict() for name, item in stateful.items() if hasattr(item, "rank_state_dict")},
        "random": {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        },
    }


def _load_rank_state(stateful: Mapping[str, Any], state: dict[str, Any], *, same_workers: bool) -> bool:
    """Load this rank's `state`, or rank 0's if the workers have changed. Return whether residuals were dropped."""
    dropped = False
    for name, item in stateful.items():
        if name in state["exchange"] and isinstance(item, nn.Module):
            dropped |= engine.load_exchange_state(item, state["exchange"][name], same_workers=same_workers)
        if name in state["things"] and hasattr(item, "rank_state_dict"):
            item.load_rank_state_dict(state["things"][name], same_workers=same_workers)
    return dropped


def _loader_states(stateful: Mapping[str, Any], state: dict[str, Any], saved_ranks: int, ranks: int) -> dict[str, Any]:
    """This rank's loader positions. With rank 0's, it would read the wrong part of the data."""
    own = {name: position for name, position in state.get("loaders", {}).items() if name in stateful}
    if own and saved_ranks != ranks:
        raise InputError(
            f"the position of {', '.join(own)} was saved by {saved_ranks} workers, but this job has {ranks}. "
            f"Resume with {saved_ranks} workers, or leave it out of restore() to restart the epoch."
        )
    return own


def _load_random_states(state: dict[str, Any]) -> None:
    generators = state["random"]
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["torch"])
    if generators["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(generators["cuda"])


sitehook.declare_communication_code(__path__[0])
