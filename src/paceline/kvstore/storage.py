"""Where a store keeps its values: the interface, its local implementation, and the format of saved states."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import safetensors.torch
import torch
from torch import Tensor

from paceline.errors import InputError, file_error
from paceline.files import write_atomically
from paceline.kvstore.arguments import Key, TensorSpec
from paceline.server.mxnet_2bit import Quantized
from paceline.server.optimizers import StoredValue
from paceline.server.sums import compute_dtype

OptimizerConfig = dict[str, Any] | None
VERSION = 1
_METADATA_KEY = "paceline.kvstore"


class Pending(NamedTuple):
    future: Future[Any]
    finish: Callable[[], None]  # waits, and then fills the tensors that could not be received in place


class Handle:
    """The result of a call with `async_op=True`. Do not use the call's `out` until `wait` has returned."""

    def __init__(self, pending: Iterable[Pending]) -> None:
        self._pending = list(pending)[::-1]

    def wait(self) -> bool:
        """Block until `out` is filled, or until the servers have received a push. Raises if the operation failed."""
        with torch.inference_mode():
            while self._pending:
                self._pending[-1].finish()
                self._pending.pop()
        return True

    def is_completed(self) -> bool:
        """Whether `wait` would return without waiting for the network."""
        return all(pending.future.done() for pending in self._pending)


class Push(NamedTuple):
    total: Tensor | Quantized  # may be the caller's own tensor
    zero_copy: bool  # The caller will not change `total` until the reply arrives, so it needs no copy.
    num_update: int
    config: OptimizerConfig


class SavedValue(NamedTuple):
    """The saved form of a `StoredValue`. The field names are part of the format."""

    tensors: dict[str, Tensor]
    pushes: int
    updates: int


class Storage(Protocol):
    """Calls on one key take effect in the order in which they were made. The store has checked their arguments."""

    rank: int
    num_workers: int
    stale_pushes: int

    def init(self, values: Mapping[Key, Tensor]) -> None: ...

    def push(self, key: Key, push: Push, outs: list[Tensor], priority: float) -> list[Pending]:
        """Push, and also pull into `outs` unless that is empty."""

    def pull(self, key: Key, outs: list[Tensor], priority: float) -> list[Pending]: ...

    def pull_rows(
        self, key: Key, rows: Tensor, deliver: Callable[[Tensor], None], priority: float
    ) -> list[Pending]: ...

    def save(self, config: Mapping[Key, OptimizerConfig], *, with_values: bool) -> dict[Key, SavedValue]:
        """Return CPU copies of the state of each key in `config`."""

    def load(self, saved_values: Mapping[Key, SavedValue], config: Mapping[Key, OptimizerConfig]) -> None: ...

    def barrier(self) -> None: ...

    def fetch_add(self, name: str, amount: int) -> int: ...


class LocalStorage:
    """Keeps each value in this process, on the device where it was initialized."""

    rank, num_workers, stale_pushes = 0, 1, 0

    def __init__(self) -> None:
        self._values: dict[Key, StoredValue] = {}
        self._counters: Counter[str] = Counter()

    def init(self, values: Mapping[Key, Tensor]) -> None:
        for key, value in values.items():
            self._values[key] = StoredValue(key, value.clone(memory_format=torch.contiguous_format))

    def push(self, key: Key, push: Push, outs: list[Tensor], priority: float) -> list[Pending]:
        stored, total = self._values[key], push.total.values() if isinstance(push.total, Quantized) else push.total
        stored.configure(push.config)
        stored.apply(total.to(stored.value.device, copy=True), push.num_update)
        return self.pull(key, outs, priority)

    def pull(self, key: Key, outs: list[Tensor], priority: float) -> list[Pending]:
        for out in outs:
            out.copy_(self._values[key].value)
        return []

    def pull_rows(self, key: Key, rows: Tensor, deliver: Callable[[Tensor], None], priority: float) -> list[Pending]:
        deliver(self._values[key].value[rows])
        return []

    def save(self, config: Mapping[Key, OptimizerConfig], *, with_values: bool) -> dict[Key, SavedValue]:
        saved_values = {}
        for key in config:
            stored = self._values[key]
            stored.configure(config[key])
            copies = {name: kept.to("cpu", copy=True) for name, kept in stored.tensors(with_value=with_values).items()}
            saved_values[key] = SavedValue(copies, stored.pushes, stored.updates)
        return saved_values

    def load(self, saved_values: Mapping[Key, SavedValue], config: Mapping[Key, OptimizerConfig]) -> None:
        for key, (tensors, pushes, updates) in saved_values.items():
            stored = self._values[key]
            stored.configure(config[key])
            stored.restore({name: t.to(stored.value.device, copy=True) for name, t in tensors.items()}, pushes, updates)

    def barrier(self) -> None:
        """A local store has only one worker."""

    def fetch_add(self, name: str, amount: int) -> int:
        self._counters[name] += amount
        return self._counters[name] - amount


def to_state(saved_values: Mapping[Key, SavedValue], optimizer_name: str | None) -> dict[str, Any]:
    """Build a state dict. Its keys are encoded as JSON, which distinguishes 3 from "3"."""
    keys = {json.dumps(key): saved._asdict() for key, saved in saved_values.items()}
    return {"version": VERSION, "optimizer": optimizer_name, "keys": keys}


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version is None:
        raise InputError("this is not the state of a key-value store: it has no version.")
    if version != VERSION:
        raise InputError(f"this state has format version {version}, but paceline reads {VERSION}. Upgrade paceline.")


def from_state(state: Mapping[str, Any], optimizer_name: str | None) -> dict[Key, SavedValue]:
    check_version(state)
    if state["optimizer"] not in (None, optimizer_name):
        raise InputError(
            f"this state belongs to the optimizer {state['optimizer']!r}, but the store has {optimizer_name!r}. "
            "Call set_optimizer before loading it."
        )
    return {
        json.loads(key): SavedValue(dict(saved["tensors"]), saved["pushes"], saved["updates"])
        for key, saved in state["keys"].items()
    }


def check_fit(saved_values: Mapping[Key, SavedValue], specs: Mapping[Key, TensorSpec]) -> None:
    for key, spec in specs.items():
        if key not in saved_values:
            raise InputError(f"the store's key {key!r} is missing from the saved state.")
        for name, tensor in saved_values[key].tensors.items():
            wanted = spec if name == "value" else spec._replace(dtype=compute_dtype(spec.dtype))
            if TensorSpec.of(tensor) != wanted:
                raise InputError(f"key {key!r} needs {wanted}, but its saved {name} has {TensorSpec.of(tensor)}.")
    for key, saved in saved_values.items():
        if key not in specs and "value" not in saved.tensors:
            raise InputError(f"the saved key {key!r} is missing from the store. Call init with it before loading.")


def write_state(path: Path, state: Mapping[str, Any]) -> None:
    """Write a safetensors file atomically. Several workers may write the same file at the same time."""
    tensors = {f"{key}/{name}": t for key, saved in state["keys"].items() for name, t in saved["tensors"].items()}
    outline = {key: saved | {"tensors": list(saved["tensors"])} for key, saved in state["keys"].items()}
    write_atomically(path, safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps({**state, "keys": outline})}))


def read_state(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            state: dict[str, Any] = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            check_version(state)
            for key, saved in state["keys"].items():
                saved["tensors"] = {name: file.get_tensor(f"{key}/{name}") for name in saved["tensors"]}
    except OSError as error:
        raise file_error(f"cannot read the optimizer's state from {path}", error, "Check the path.") from error
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is damaged, or was not written by save_optimizer_states ({error}). "
            "MXNet's own files are pickles, which paceline never loads."
        ) from error
    return state
