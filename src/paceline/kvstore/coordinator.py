"""How the workers of a distributed store wait for each other."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from paceline.errors import InputError
from paceline.kvstore.arguments import Key, TensorSpec
from paceline.server import Client
from paceline.server.wire import dtype_name, parse_dtype

Result = TypeVar("Result")


class Coordinator:
    """The collective operations of a store: barriers, and agreeing on the shapes of keys.

    They go through server 0 and not the process group, so that the server can detect a deadlock with pushes and pulls.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._declared: dict[Key, tuple[int, TensorSpec]] = {}
        self._threads = {threading.main_thread().ident}

    def record_thread(self) -> None:
        self._threads.add(threading.get_ident())

    def wait(self, future: Future[Result], awaited: str) -> Result:
        # With several threads, a waiting worker does not indicate a deadlock, because another thread may still push.
        self.record_thread()
        return self._client.wait(future, awaited) if len(self._threads) == 1 else future.result()

    def barrier(self, call: str, value: Any = None) -> list[tuple[int, Any]]:
        """Wait until all workers are in the same `call`. Returns the distinct values with their ranks, by rank."""
        values = self.wait(self._client.barrier([call, value]), f"the others in {call}")
        calls = {rank: their_call for rank, (their_call, _) in values}
        for rank in calls:
            if calls[rank] != calls[0]:
                raise InputError(
                    f"all workers must make the same calls, but rank 0 called {calls[0]} and rank {rank} {calls[rank]}."
                )
        return [(rank, their_value) for rank, (_, their_value) in values]

    def declare(self, specs: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        """Return rank 0's new keys. Other workers may initialize keys in another order, but with the same specs."""
        values = self.barrier("init", [[key, spec.shape, dtype_name(spec.dtype)] for key, spec in specs.items()])
        declared = {
            rank: {key: TensorSpec(tuple(shape), parse_dtype(dtype)) for key, shape, dtype in value}
            for rank, value in values
        }
        new_specs: dict[Key, tuple[int, TensorSpec]] = {}
        for rank, other_specs in declared.items():
            for key, spec in other_specs.items():
                first_rank, first_spec = self._declared.get(key) or new_specs.setdefault(key, (rank, spec))
                if spec != first_spec:
                    raise InputError(f"key {key!r} has {first_spec} on rank {first_rank}, but {spec} on rank {rank}.")
        self._declared |= new_specs
        return declared[0]
