"""MXNet's key-value store, for torch tensors. See docs/kvstore.md."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from paceline.errors import InputError
from paceline.kvstore import optimizers
from paceline.kvstore.arguments import (
    Groups,
    Key,
    Keys,
    Priorities,
    Tensors,
    TensorSpec,
    check_specs,
    clone_if_aliased,
    group,
    parse_priorities,
    parse_rows,
)
from paceline.kvstore.optimizers import Optimizer, OptimizerSync, optimizer
from paceline.kvstore.remote import RemoteStorage
from paceline.kvstore.storage import (
    VERSION,
    Handle,
    LocalStorage,
    OptimizerConfig,
    Pending,
    Push,
    SavedValue,
    Storage,
    check_fit,
    check_version,
    from_state,
    read_state,
    to_state,
    write_state,
)
from paceline.runtime import sitehook
from paceline.server.mxnet_2bit import Compressor, Quantized
from paceline.server.sums import sum_in_order

__all__ = ["Handle", "KVStore", "KVStoreBase", "Optimizer", "create", "optimizer", "register"]

LOCAL_TYPES = ("local", "device", "nccl")
DISTRIBUTED_TYPES = ("dist_sync", "dist_device_sync", "dist_sync_device", "dist_async")

Backend = TypeVar("Backend", bound="type[KVStoreBase]")
registered: dict[str, "type[KVStoreBase]"] = {}


def register(backend: Backend) -> Backend:
    """A class decorator. `create` then accepts the class's name in any letter case, and calls it with no arguments."""
    if not (isinstance(backend, type) and issubclass(backend, KVStoreBase)):
        raise InputError(f"`register` needs a subclass of KVStoreBase, but got {backend!r}.")
    name = backend.__name__.lower()
    if name in LOCAL_TYPES + DISTRIBUTED_TYPES:
        raise InputError(f"{name!r} is the name of a built-in store. Rename the class {backend.__name__}.")
    registered[name] = backend
    return backend


class KVStoreBase:
    """The base class of stores. A subclass overrides at least `broadcast`, `pushpull`, `rank` and `num_workers`."""

    OPTIMIZER = "optimizer"
    register = staticmethod(register)

    def broadcast(self, key: Any, value: Any, out: Any, priority: float = 0) -> Any:
        """Store rank 0's `value` under a new key, and copy it to `out` on every worker."""
        raise self._not_implemented("broadcast")

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: float = 0) -> Any:
        """Sum `value` over devices and workers into `out`, or into `value` itself."""
        raise self._not_implemented("pushpull")

    def set_optimizer(self, optimizer: Any) -> None:
        raise self._not_implemented("set_optimizer")

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        raise self._not_implemented("save_optimizer_states")

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        raise self._not_implemented("load_optimizer_states")

    @classmethod
    def is_capable(cls, capability: str) -> bool:
        """Whether the store has a capability. The only one is "optimizer"."""
        if capability.lower() != cls.OPTIMIZER:
            raise InputError(f"`capability` must be {cls.OPTIMIZER!r}, but got {capability!r}.")
        return cls.set_optimizer is not KVStoreBase.set_optimizer

    @property
    def rank(self) -> int:
        raise self._not_implemented("rank")

    @property
    def num_workers(self) -> int:
        raise self._not_implemented("num_workers")

    @property
    def type(self) -> str:
        return self.__class__.__name__.lower()

    def _not_implemented(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"the store {self.__class__.__name__} does not implement {name}.")


class KVStore(KVStoreBase):
    """A key-value store, as returned by `create`.

    Methods take a key and a tensor, a key and a list of tensors (one for each device), or a list of keys and a list of
    either. They return once `out` is filled, or at once with a `Handle` if `async_op=True`. Keys with a higher
    `priority` are sent first.
    """

    def __init__(self, name: str, storage: Storage) -> None:
        self._name, self._storage = name, storage
        self._specs: dict[Key, TensorSpec] = {}
        self._compressor = Compressor()
        self._sync: OptimizerSync | None = None
        self._lock = threading.RLock()

    @property
    def type(self) -> str:
        return self._name

    @property
    def rank(self) -> int:
        return self._storage.rank

    @property
    def num_workers(self) -> int:
        return self._storage.num_workers

    @property
    def stale_pushes(self) -> int:
        """The number of this worker's pushes that were dropped, wholly or in part, for exceeding `max_staleness`."""
        return self._storage.stale_pushes

    def init(self, key: Keys, value: Tensors) -> None:
        """Initialize new keys with rank 0's values. Every worker must call this."""
        groups = group(key, value, "value")
        for name, tensors in groups.items():
            if name in self._specs or len(tensors) > 1:
                raise InputError(f"key {name!r} can be initialized only once, with one tensor. Use push to change it.")
            if isinstance(name, str) != isinstance(first := next(iter(self._specs or groups)), str):
                raise InputError(f"keys must be all integers or all strings, but got {first!r} and {name!r}.")
        with self._locked():
            self._storage.init({name: tensor.to_dense() for name, (tensor,) in groups.items()})
            self._specs |= {name: TensorSpec.of(tensor) for name, (tensor,) in groups.items()}

    def broadcast(
        self, key: Keys, value: Tensors, out: Tensors, priority: Priorities = 0, *, async_op: bool = False
    ) -> Handle | None:
        """Call `init` and then `pull`. Only the pull can be asynchronous."""
        firsts = {name: tensors[0] for name, tensors in group(key, value, "value").items()}
        check_specs(
            _dense(group(key, out, "out")), {name: TensorSpec.of(first) for name, first in firsts.items()}, "out"
        )
        parse_priorities(key, priority)
        self.init(list(firsts), list(firsts.values()))
        return self.pull(key, out, priority, async_op=async_op)

    def push(self, key: Keys, value: Tensors, priority: Priorities = 0, *, async_op: bool = False) -> Handle | None:
        """Sum the tensors over devices and, in a synchronous store, over workers.

        With an optimizer, the sum is the key's gradient. Otherwise it replaces the key's value. This copies the tensors
        and does not wait for other workers, so workers may push their keys in different orders.
        """
        handle = self._push(self._values(key, value), {}, parse_priorities(key, priority), waits=False)
        return handle if async_op else None

    def pull(
        self, key: Keys, out: Tensors, priority: Priorities = 0, ignore_sparse: bool = True, *, async_op: bool = False
    ) -> Handle | None:
        """Fill `out` with the key's value, after all of this worker's earlier pushes have been applied."""
        outs, priorities = self._outs(key, out), parse_priorities(key, priority)
        with self._locked():
            handle = Handle(p for k in _by_priority(priorities) for p in self._storage.pull(k, outs[k], priorities[k]))
        return _wait_or_return(handle, async_op)

    def pushpull(
        self, key: Keys, value: Tensors, out: Tensors | None = None, priority: Priorities = 0, *, async_op: bool = False
    ) -> Handle | None:
        """Push `value`, and pull the result into `out`, or into `value` if `out` is None."""
        values = self._values(key, value)
        outs = _dense(values) if out is None else self._outs(key, out)
        return _wait_or_return(self._push(values, outs, parse_priorities(key, priority), waits=not async_op), async_op)

    def row_sparse_pull(
        self,
        key: Keys,
        out: Tensors,
        priority: Priorities = 0,
        row_ids: Tensors | None = None,
        *,
        async_op: bool = False,
    ) -> Handle | None:
        """Pull only the rows in `row_ids`. `out` is dense or sparse COO with the key's shape; other rows become 0."""
        outs, priorities = group(key, out, "out"), parse_priorities(key, priority)
        check_specs(outs, self._specs, "out")
        ids = {name: [row_ids] for name in outs} if isinstance(row_ids, Tensor) else group(key, row_ids, "row_ids")
        wanted = []
        for name, tensors in outs.items():
            if len(ids[name]) not in (1, len(tensors)):
                raise InputError(f"key {name!r} has {len(tensors)} tensors in out, but {len(ids[name])} in row_ids.")
            rows = [parse_rows(name, listed, self._specs[name]) for listed in ids[name]]
            wanted += [(name, rows[index % len(rows)], tensor) for index, tensor in enumerate(tensors)]
        pending: list[Pending] = []
        with self._locked():
            for name, chosen, tensor in wanted:
                pending += self._storage.pull_rows(name, chosen, partial(_fill_rows, tensor, chosen), priorities[name])
        return _wait_or_return(Handle(pending), async_op)

    def barrier(self) -> None:
        """Wait for every worker. In `dist_async`, a pull after it sees all pushes made before it."""
        self._storage.barrier()

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """Compress this worker's later pushes with `{"type": "2bit", "threshold": 0.5}`. The type "none" stops that."""
        if self._name == "local" and compression_params != {"type": "none"}:
            raise InputError("a 'local' store cannot compress gradients. Use 'device' or a distributed store.")
        self._compressor.configure(compression_params)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Treat later pushes as gradients, which `optimizer` applies. The optimizer's state starts empty."""
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"`optimizer` must come from paceline.kvstore.optimizer, but got {type(optimizer)}.")
        self._sync = OptimizerSync(optimizer, self._sync.generation + 1 if self._sync else 1)

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        """Save the optimizer's state and counts, and its settings if `dump_optimizer`. Any worker may call this."""
        if self._sync is None:
            raise InputError("this store has no optimizer state to save. Call set_optimizer first.")
        settings = self._sync.optimizer.settings.to_data() if dump_optimizer else None
        write_state(Path(fname), self._save(with_values=False) | {"settings": settings})

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Load saved optimizer states. Saved settings replace the current optimizer. Every worker must call this."""
        state = read_state(Path(fname))
        if state["settings"]:
            check_fit(from_state(state, state["optimizer"]), self._specs)
            self.set_optimizer(optimizers.from_data(state["settings"]))
        self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        """Return CPU copies of every key's value, optimizer state and counts. Any worker may call this."""
        return self._save(with_values=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state, and create missing keys. Every worker must call this, after any `set_optimizer`."""
        saved_values = from_state(state, self._sync.optimizer.name if self._sync else None)
        check_fit(saved_values, self._specs)
        if new := [name for name in saved_values if name not in self._specs]:
            self.init(new, [saved_values[name].tensors["value"] for name in new])
        if self._sync and state["optimizer"] is None:
            begin = self._sync.optimizer.begin_num_update
            saved_values = {name: SavedValue(saved.tensors, begin, begin) for name, saved in saved_values.items()}
        with self._locked():
            self._storage.load(
                saved_values, {name: self._unsent_config(name) if self.rank == 0 else None for name in saved_values}
            )
        if self._sync:
            self._sync.restore_counts({name: saved.pushes for name, saved in saved_values.items()})

    def rank_state_dict(self) -> dict[str, Any]:
        """Return this worker's residuals of 2-bit compression."""
        return {"version": VERSION, "residuals": self._compressor.residuals.state_dict()}

    def load_rank_state_dict(self, state: Mapping[str, Any], *, same_workers: bool) -> None:
        """Load this worker's residuals, or reset them if the number of workers has changed."""
        check_version(state)
        self._compressor.residuals.load_state_dict(state["residuals"] if same_workers else {})

    def fetch_add(self, name: str, amount: int = 1) -> int:
        """Atomically add to a counter that all workers share, and return its previous value. Counters start at 0."""
        return self._storage.fetch_add(name, operator.index(amount))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # Only inference mode allows in-place writes to both parameters and inference tensors.
        with self._lock, torch.inference_mode():
            yield

    def _values(self, key: Keys, value: Tensors) -> Groups:
        return check_specs(group(key, value, "value"), self._specs, "value")

    def _outs(self, key: Keys, out: Tensors) -> Groups:
        return check_specs(_dense(group(key, out, "out")), self._specs, "out")

    def _push(self, values: Groups, outs: Groups, priorities: Mapping[Key, float], *, waits: bool) -> Handle:
        for name in values:
            self._check_pushable(name)
        pending: list[Pending] = []
        with self._locked():
            values = clone_if_aliased(values, outs)
            if self._sync:
                self._sync.warn_of_unknown_keys(self._specs)
            num_updates = {name: self._sync.count_push(name) if self._sync else 0 for name in values}
            for name in _by_priority(priorities):
                total = self._total(name, [tensor.to_dense() for tensor in values[name]])
                zero_copy = waits or any(total is out for out in outs.get(name, []))
                push = Push(total, zero_copy, num_updates[name], self._unsent_config(name))
                pending += self._storage.push(name, push, outs.get(name, []), priorities[name])
        return Handle(pending)

    def _check_pushable(self, key: Key) -> None:
        dtype = self._specs[key].dtype
        if self._name == "dist_async" and self._sync is None:
            raise InputError(f"dist_async needs an optimizer to apply a push of key {key!r}. Call set_optimizer first.")
        if self._sync and not dtype.is_floating_point:
            raise InputError(
                f"an optimizer needs floating-point values, but key {key!r} has {dtype}. Use another store for it."
            )
        if self._compressor.threshold and dtype != torch.float32:
            raise InputError(f"2-bit compression needs torch.float32, but key {key!r} has {dtype}.")

    def _total(self, key: Key, tensors: list[Tensor]) -> Tensor | Quantized:
        compresses = self._compressor.threshold is not None
        if compresses and self._name in LOCAL_TYPES:
            return _sum([self._compressor.quantize(key, index, part).values() for index, part in enumerate(tensors)])
        return self._compressor.quantize(key, 0, _sum(tensors)) if compresses else _sum(tensors)

    def _unsent_config(self, key: Key) -> OptimizerConfig:
        return self._sync.unsent_config(key) if self._sync and self._specs[key].dtype.is_floating_point else None

    def _save(self, *, with_values: bool) -> dict[str, Any]:
        with self._lock:
            saved_values = self._storage.save(
                {name: self._unsent_config(name) for name in self._specs}, with_values=with_values
            )
        return to_state(saved_values, self._sync.optimizer.name if self._sync else None)


def _wait_or_return(handle: Handle, async_op: bool) -> Handle | None:
    if async_op:
        return handle
    handle.wait()
    return None


def _by_priority(priorities: Mapping[Key, float]) -> list[Key]:
    return sorted(priorities, key=lambda key: -priorities[key])


def _dense(outs: Groups) -> Groups:
    for key, tensors in outs.items():
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise InputError(f"`out` for key {key!r} must be dense. To fill a sparse tensor, call row_sparse_pull.")
    return outs


def _sum(tensors: list[Tensor]) -> Tensor:
    first, *others = tensors
    return (
        sum_in_order([first.clone(), *(other.to(first.device) for other in others)]).to(first.dtype)
        if others
        else first
    )


def _fill_rows(out: Tensor, rows: Tensor, values: Tensor) -> None:
    rows, values = rows.to(out.device), values.to(out.device)
    if out.is_sparse:
        out.copy_(torch.sparse_coo_tensor(rows[None], values, out.shape, is_coalesced=True, check_invariants=False))
    else:
        out.zero_().index_copy_(0, rows, values)


def create(name: str = "local", max_staleness: int | None = None) -> KVStore:
    """Create a store. For a distributed type, every worker must make this call, which joins the job if necessary.

    `dist_async` drops a gradient if its key has had more than `max_staleness` updates since that worker pulled it.
    """
    kind = name.lower() if isinstance(name, str) else None
    if kind not in (names := (*LOCAL_TYPES, *DISTRIBUTED_TYPES, *registered)):
        raise InputError(f"the store type must be one of {', '.join(names)}, but got {name!r}.")
    if max_staleness is not None:
        if kind != "dist_async":
            raise InputError(f"`max_staleness` applies only to dist_async, but the store type is {kind!r}.")
        if not isinstance(max_staleness, Integral) or max_staleness < 0:
            raise InputError(f"`max_staleness` must be a non-negative integer, but got {max_staleness!r}.")
        max_staleness = int(max_staleness)
    if kind in registered:
        return cast(KVStore, registered[kind]())
    if kind in LOCAL_TYPES:
        return KVStore(kind, LocalStorage())
    return KVStore(kind, RemoteStorage(synchronous=kind != "dist_async", max_staleness=max_staleness))


sitehook.declare_communication_code(__path__[0])
