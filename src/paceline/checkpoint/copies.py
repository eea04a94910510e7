"""Keeps a complete copy of each checkpoint in every distinct folder of the job. Every rank calls each method."""

import json
import socket
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline import log
from paceline.checkpoint.folder import CheckpointWriter, DamagedError, Folder, Manifest, SaveId, best_first, checksum
from paceline.checkpoint.lock import Lock
from paceline.checkpoint.snapshot import Snapshot
from paceline.errors import DiskError, InputError, PacelineError, PeerLostError
from paceline.runtime.collectives import gather_json, new_gloo_group, require_same

_CHUNK_BYTES = 1 << 20
_locks_of_job: weakref.WeakKeyDictionary[Any, set[Lock]] = weakref.WeakKeyDictionary()

_ERROR_TYPES: dict[str, type[PacelineError]] = {"input": InputError, "peer lost": PeerLostError}


class CheckpointGroup:
    """All ranks, with their own Gloo connections, so that a save can run at the same time as training's collectives.

    Every rank must create the same groups and call the same methods, in the same order.
    """

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._gloo: Any = self.size > 1 and new_gloo_group("checkpoints")  # A job with one rank opens no port.
        # Locks last as long as the job, even if the script makes a new `Checkpoints` for each call.
        self.locks = _locks_of_job.setdefault(dist.group.WORLD, set())
        self.hosts: list[str] = self.gather(socket.gethostname())

    def warn(self, message: str) -> None:
        """Log, on rank 0 only, a warning that all ranks have."""
        if self.rank == 0:
            log.warning(message)

    def gather(self, value: object) -> list[Any]:
        """Every rank's `value`, after a round trip through JSON."""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        with self._communicating():
            return gather_json(value, group=self._gloo)

    def require_same(self, values: Mapping[str, object], fix: str) -> None:
        if self.size > 1:
            with self._communicating():
                require_same(values, fix, group=self._gloo)

    def gather_results(self, action: Callable[[], object]) -> list[Any]:
        """Run `action` and gather its results. If it raises on any rank, all ranks raise, so none is left waiting."""
        cause = None
        try:
            outcome: dict[str, object] = {"result": action()}
        except Exception as error:
            cause = error
            text = str(error) if isinstance(error, PacelineError) else f"{type(error).__name__}: {error}"
            name = next((name for name, kind in _ERROR_TYPES.items() if isinstance(error, kind)), "")
            outcome = {"error": text, "kind": name}
        outcomes = self.gather(outcome)
        for host, found in zip(self.hosts, outcomes, strict=True):
            if "error" in found:
                kind = _ERROR_TYPES.get(found["kind"], PacelineError)
                raise kind(f"on {host}, {found['error']}" if self.size > 1 else found["error"]) from cause
        return [found["result"] for found in outcomes]

    def relay(self, ranks: list[int], data: bytes) -> bytes | bytearray:
        """Pass the first rank's `data` along `ranks`, and return it on each. Only those ranks call this.

        Chunks are forwarded as they arrive, so each link carries the data once, and more hosts add little time.
        """
        if len(ranks) == 1:
            return data
        position = ranks.index(self.rank)
        size = torch.tensor([len(data)], device="cpu")
        self._forward([size], ranks, position)
        buffer = bytearray(int(size)) if position else bytearray(data)
        if buffer:
            self._forward(list(torch.frombuffer(buffer, dtype=torch.uint8).split(_CHUNK_BYTES)), ranks, position)
        return buffer

    def _forward(self, chunks: list[torch.Tensor], ranks: list[int], position: int) -> None:
        with self._communicating():
            receives = [self._gloo.recv([chunk], ranks[position - 1], 0) for chunk in chunks if position]
            sends = []
            for index, chunk in enumerate(chunks):
                if receives:
                    receives[index].wait()
                if position + 1 < len(ranks):
                    sends.append(self._gloo.send([chunk], ranks[position + 1], 0))
            for send in sends:
                send.wait()

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except PacelineError:
            raise
        except RuntimeError as error:
            raise PeerLostError(
                f"rank {self.rank} lost its connection to the job while saving or restoring a checkpoint. If no other "
                f"rank has failed, check that every rank calls save() and restore(). Gloo's error was: {error}"
            ) from error


class Listing(NamedTuple):
    """A checkpoint in a writer's folder. If its manifest is damaged, only `save_id` is known."""

    writer: int
    save_id: SaveId
    run: str | None = None
    score: float | None = None
    names: Sequence[str] = ()


class Copies:
    """The job's distinct folders, each with the one rank that is elected to write it."""

    def __init__(self, group: CheckpointGroup, folder: Folder) -> None:
        self._group, self._folder = group, folder
        self._held_lock = Lock.find(folder.path) is not None
        self._writers = self._elect_writers()
        self._writes = group.rank in self._writers
        self._listings: list[Listing] = []

    def lock(self) -> None:
        """Keep other jobs out of the folders until this job ends, and remove what killed writers left there."""
        locks: list[Lock | None] = []
        try:
            self._group.gather_results(lambda: locks.append(Lock.acquire(self._folder.path)) if self._writes else None)
            self._group.locks.update(filter(None, locks))
        finally:
            # A job that was refused on one host must hold no lock, but a traceback would keep this list alive.
            locks.clear()
        if self._writes and not self._held_lock:  # Otherwise another `Checkpoints` of this job may be writing.
            self._folder.remove_unfinished()

    def add(self, step: int, score: float | None, names: list[str], snapshots: list[Snapshot], keep: int) -> None:
        """Write one checkpoint from all ranks' `snapshots`, and empty that list. The score is rank 0's."""
        self.lock()
        self._scan()
        files: dict[str, bytes] = {}

        def serialize() -> object:
            while snapshots:
                files.update(snapshots.pop().to_files())
            return {"checksums": {name: checksum(data) for name, data in files.items()}, "score": score}

        summaries = self._group.gather_results(serialize)
        sources = {name: rank for rank, summary in enumerate(summaries) for name in summary["checksums"]}
        checksums = {name: summaries[rank]["checksums"][name] for name, rank in sources.items()}
        run = next((listing.run for listing in self._listings if listing.run), self._token)
        manifest = Manifest(run, summaries[0]["score"], self._group.size, names, checksums)
        save_id = SaveId(self._listings[0].save_id.number + 1 if self._listings else 1, step)
        self._distribute(save_id, manifest, sources, self._writers, files.pop)
        self._group.gather_results(lambda: self._folder.prune(keep) if self._writes else None)

    def fetch(self, step: int | None, names: Collection[str]) -> tuple[SaveId, Manifest] | None:
        """Copy the newest intact checkpoint (of `step`, if given) and the best one to every folder.

        A job that asks for only some of the saved objects is not resuming the run, so it does not take the lock.
        """
        self._scan()
        saved = next((each.names for each in self._listings if each.run and step in (None, each.save_id.step)), ())
        if not set(names) < set(saved):
            self.lock()
            self._scan()  # The lock's previous holder may have saved again.
        self._require_one_run()
        scores = {listing.save_id: listing.score for listing in self._listings if listing.run}
        save_ids = list(dict.fromkeys(listing.save_id for listing in self._listings))
        if step is not None and all(save_id.step != step for save_id in save_ids):
            steps = ", ".join(map(str, sorted({save_id.step for save_id in save_ids}))) or "none"
            raise InputError(f"{self._folder.path} has no checkpoint of step {step}. Available steps: {steps}.")
        wanted = [save_id for save_id in save_ids if step in (None, save_id.step)]
        for index, save_id in enumerate(wanted):
            if manifest := self._repair(save_id):
                for best in set(best_first(scores)[:1]) - set(wanted[: index + 1]):
                    self._repair(best)
                return save_id, manifest
        if wanted:
            raise InputError(
                f"{self._folder.path} has no intact checkpoint{'' if step is None else f' of step {step}'}. "
                "Restore one from a backup, or choose another folder to start again."
            )
        return None

    def _elect_writers(self) -> list[int]:
        """Elect the first rank to create a marker in each folder. Paths and host names do not show what is shared."""
        self._token = self._group.gather(uuid.uuid4().hex)[0]
        # A rank that holds the folder's lock goes first, since any other would be refused as a second job.
        own_round, won = 0 if self._held_lock else 1 if self._group.rank == 0 else 2, False
        for current_round in range(3):
            won = self._claim() if current_round == own_round else won
            winners = self._group.gather(won)
        if won:
            with suppress(OSError):
                self._folder.unfinished(self._token).rmdir()
        return [rank for rank, has_won in enumerate(winners) if has_won]

    def _claim(self) -> bool:
        # A folder that cannot be written can still be read, and a later write will raise a clear error.
        with suppress(OSError):
            self._folder.path.mkdir(parents=True, exist_ok=True)
            try:
                self._folder.unfinished(self._token).mkdir()
            except FileExistsError:
                return False
        return True

    def _scan(self) -> None:
        def list_own() -> object:
            manifests, _ = self._folder.manifests()
            details = {save_id: (each.run, each.score, each.things) for save_id, each in manifests.items()}
            return [(save_id, *details.get(save_id, ())) for save_id in self._folder.save_ids()]

        found = self._group.gather_results(list_own if self._writes else list)
        listings = [Listing(rank, SaveId(*save_id), *rest) for rank, own in enumerate(found) for save_id, *rest in own]
        self._listings = sorted(listings, key=lambda listing: listing.save_id, reverse=True)

    def _require_one_run(self) -> None:
        newest = {listing.writer: listing for listing in reversed(self._listings) if listing.run}
        hosts_by_run = defaultdict(list)
        for writer, listing in sorted(newest.items()):
            hosts_by_run[listing.run].append(f"{self._group.hosts[writer]} (step {listing.save_id.step})")
        if len(hosts_by_run) > 1:
            runs = ", and another on ".join(", ".join(hosts) for hosts in hosts_by_run.values())
            raise InputError(f"{self._folder.path} holds one run on {runs}. Move away the one that you do not want.")

    def _repair(self, save_id: SaveId) -> Manifest | None:
        """Copy a checkpoint to the folders where it is missing or damaged. Returns None if no copy is intact."""
        own = None

        def verify() -> object:
            nonlocal own
            if not (self._writes and save_id in self._folder.save_ids()):
                return {}
            try:
                own = self._folder.verify(save_id)
            except DamagedError as damage:
                return {"damage": str(damage)}
            except DiskError as error:
                return {"damage": f"{self._folder.path / str(save_id)} cannot be read", "disk_error": str(error)}
            return {"checksum": own.checksum}

        results = self._group.gather_results(verify)
        source = next((rank for rank, result in enumerate(results) if "checksum" in result), None)
        for host, result in zip(self._group.hosts, results, strict=True):
            if source is None and "disk_error" in result:
                raise DiskError(f"on {host}, {result['disk_error']}")
            if "damage" in result:
                remedy = "is skipped" if source is None else f"is replaced by the copy on {self._group.hosts[source]}"
                self._group.warn(f"on {host}, {result['damage']}, and {remedy}.")
        if source is None:
            return None
        manifest = Manifest(**self._group.gather(own and self._group.rank == source and asdict(own))[source])
        lacking = [writer for writer in self._writers if results[writer] != results[source]]
        if lacking:
            sources = dict.fromkeys(manifest.checksums, source)
            self._distribute(
                save_id, manifest, sources, lacking, lambda name: self._folder.read_file(save_id, manifest, name)
            )
        return manifest

    def _distribute(
        self,
        save_id: SaveId,
        manifest: Manifest,
        sources: Mapping[str, int],
        writers: list[int],
        own_file: Callable[[str], bytes],
    ) -> None:
        """Make `writers` write a checkpoint. `sources` gives the rank that has each file."""
        rank = self._group.rank
        output = CheckpointWriter(self._folder, save_id, manifest) if rank in writers else None
        for name, source in sources.items():
            ranks = list(dict.fromkeys([source, *writers]))
            if rank in ranks:
                data = self._group.relay(ranks, own_file(name) if rank == source else b"")
                if output:
                    output.write(name, data)
        self._group.gather_results(lambda: output.publish() if output else None)
