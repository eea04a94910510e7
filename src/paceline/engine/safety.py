"""Knows which weights are read only in ways that the guard sees. No other weight's update may be deferred."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from torch import Tensor

from paceline import _torch, telemetry
from paceline._torch import checks, patches
from paceline.engine import aliases, guard
from paceline.engine.overlap_warnings import OverlapWarnings, warn_of_reader
from paceline.errors import PacelineError

# A weight that the loop reads after every step() fails each probe, which costs time. After some, it is probed rarely.
_FAILED_PROBES, _STEPS_BETWEEN_RARE_PROBES = 16, 17  # The prime keeps out of time with a loop's own periods.


class DeferralSafety:
    """Each weight is first probed: it is guarded with nothing pending, to see whether a forward trips the guard."""

    def __init__(self, parameters: Sequence[Tensor], names: Sequence[str], warnings: OverlapWarnings) -> None:
        self._parameters, self._names, self._warnings = parameters, names, warnings
        self._indices = frozenset(range(len(parameters)))
        self._probed: set[int] = set()
        self._verified: set[int] = set()
        self._failures: Counter[int] = Counter()
        self._hidden: set[int] = set()  # read by code that the guard cannot see
        self._unread: set[int] = set()  # still guarded when this backward began
        self._in_state_dicts: dict[int, list[Tensor]] = {}

    def names_of(self, index: int) -> list[Tensor]:
        """The tensors to guard for a weight that `choose_safe` has just chosen: itself, and any in a `state_dict()`."""
        return [self._parameters[index], *self._in_state_dicts.pop(index, ())]

    @property
    def found_state_dicts(self) -> bool:
        """Whether a weight that `choose_safe` has just chosen has other names."""
        return any(self._in_state_dicts.values())

    def choose_safe(self, states: Mapping[int, Collection[Tensor]], *, explain: bool) -> list[int]:
        """Of these parameters, each with its optimizer state, those whose every reader would wait for an update."""
        self._in_state_dicts = self._find_in_state_dicts()
        aliased, safe = self._find_aliased(states) if self._verified else set(), []
        for index in filter(self._verified.__contains__, states):
            parameter = self._parameters[index]
            if not aliases.is_held_by_cpp(parameter) and aliased.isdisjoint(map(id, (parameter, *states[index]))):
                safe.append(index)
            elif explain:
                self._warnings.warn_if_repeated(
                    f"something holds {self._names[index]} or its optimizer state by another name (.data, .detach(), "
                    "a view, a data_ptr() or TorchScript), so step() waits to update it. "
                    "Drop or clone that."
                )
                explain = False
        self._in_state_dicts = {index: self._in_state_dicts[index] for index in self._in_state_dicts.keys() & safe}
        return safe

    def begin_probes(self) -> None:
        """Call at the end of `step()`."""
        due = self._indices - self._verified - self._hidden
        if due and telemetry.steps % _STEPS_BETWEEN_RARE_PROBES:
            due -= {index for index, count in self._failures.items() if count >= _FAILED_PROBES}
        for index in sorted(due):
            if guard.can_be_guarded(parameter := self._parameters[index]):
                if parameter.requires_grad:
                    on_touch = partial(_verify_if_in_forward, self._verified, self._failures, index, self._warnings)
                    guard.guard([parameter], on_touch)
                    self._probed.add(index)
            elif parameter.requires_grad and checks.support().guards and not _torch.is_compiled(parameter):
                self._warnings.warn_once(
                    f"{self._names[index]} is a tensor subclass, so step() waits to update it, as under DDP.",
                    topic="subclass",
                )

    def end_probes(self, pending: Collection[int] = ()) -> None:
        """`pending` must have every parameter whose update is."""
        guard.lift(self._parameters[index] for index in self._probed if index not in pending)
        self._probed.clear()

    def before_backward(self, deferred: Iterable[int]) -> None:
        """`deferred` are the parameters whose updates the last step deferred."""
        self._unread = {index for index in (*self._probed, *deferred) if guard.is_guarded(self._parameters[index])}

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        """A gradient proves that forward read the weight, so its guard must have been tripped."""
        for index in self._unread.intersection(indices):
            cause = f"{self._names[index]} is read by C++ code that keeps it, such as a TorchScript module"
            if index in self._verified:
                raise PacelineError(f"{cause}, and may have been stale. Call paceline.synchronize() before it runs.")
            self._hidden.add(index)
            self._warnings.warn_once(f"{cause}, so step() waits to update it.", topic="hidden")

    def _find_aliased(self, states: Mapping[int, Collection[Tensor]]) -> set[int]:
        """The ids of those that cannot be guarded, among these parameters and their state."""
        guardable = [alias for own in self._in_state_dicts.values() for alias in own]
        of_states = [tensor for state in states.values() for tensor in state]
        if not aliases.find_unguardable([*map(self._parameters.__getitem__, states), *of_states], guardable):
            return set()
        # What shares their memory may be only other parameters, as in an LSTM.
        return aliases.find_unguardable([*self._parameters, *of_states], guardable)

    def _find_in_state_dicts(self) -> dict[int, list[Tensor]]:
        """A loop may keep its last checkpoint. Those aliases of the weights can be guarded, since they are known."""
        by_storage = defaultdict(list)
        with guard.bypassed():
            for alias in filter(guard.can_be_guarded, list(patches.state_dict_tensors)):
                if not _torch.count_cpp_references(alias):
                    by_storage[alias.untyped_storage()].append(alias)
            return {
                index: [alias for alias in by_storage[parameter.untyped_storage()] if alias.is_set_to(parameter)]
                for index, parameter in enumerate(self._parameters if by_storage else ())
                if guard.can_be_guarded(parameter)
            }


def _verify_if_in_forward(
    verified: set[int], failures: Counter[int], index: int, warnings: OverlapWarnings, _weight: Tensor
) -> None:
    if warn_of_reader(warnings):
        failures[index] += 1
    else:
        verified.add(index)
