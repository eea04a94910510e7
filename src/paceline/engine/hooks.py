"""How the engine hears from torch: of each gradient, of the end of a backward, and of the start of a forward."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from itertools import islice
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline import _torch
from paceline.engine import guard
from paceline.engine.overlap_warnings import is_users
from paceline.errors import PacelineError
from paceline.runtime.process import main_frame

_NODES_NEAR_LOSS = 64

_kind_of, _size_of = attrgetter("dtype", "device", "shape"), attrgetter("nbytes")


class GradientHooks:
    """`on_new_task` runs before the first accumulation of each backward, nested ones too. Both must be methods.

    A hook runs right after a layer's arithmetic has emptied the processor's caches, where Python is many times slower
    than usual. So a parameter's hook only notes its arrival, and `on_trigger` does all else at a few chosen parameters.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        names: Sequence[str],
        on_new_task: Callable[[], None],
        on_trigger: Callable[[], None],
    ) -> None:
        self._parameters, self._names = parameters, names
        with guard.bypassed():
            self._kinds, self._sizes = list(map(_kind_of, parameters)), list(map(_size_of, parameters))
        self._arrived: list[int] = []
        self._accumulators = {
            index: _torch.accumulator_of(parameter)
            for index, parameter in enumerate(parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        }
        self._on_trigger = _torch.weak_hook(on_trigger)
        self._triggers: dict[int, RemovableHandle] = {}
        self._arrival_hooks = self._hook_arrivals(_torch.weak_hook(on_new_task))

    def set_triggers(self, indices: Set[int]) -> None:
        """Call `on_trigger` after each of these parameters' accumulations, and after no other."""
        for index in self._triggers.keys() - indices:
            self._triggers.pop(index).remove()
        for index in indices - self._triggers.keys():
            self._triggers[index] = self._accumulators[index].register_hook(self._on_trigger)

    def hook_first_parts(
        self, loss: Tensor, indices: Iterable[int], on_part: Callable[[int, Tensor], None]
    ) -> list[RemovableHandle]:
        """Call `on_part` with the share of each parameter's gradient that the layer nearest to the loss computes."""
        wanted = {self._accumulators[i]: i for i in indices if not _torch.has_gradient_hooks(self._parameters[i])}
        if not wanted or loss.grad_fn is None:
            return []
        nodes, handles = [loss.grad_fn], []

        @torch.compiler.disable
        def hook(index: int, position: int, gradients: Sequence[Tensor | None], _outputs: Any) -> None:
            if (part := gradients[position]) is not None and part.layout == torch.strided:
                on_part(index, part)

        for node in islice(nodes, _NODES_NEAR_LOSS):  # The list grows, breadth first.
            for position, (following, _) in enumerate(node.next_functions if wanted else ()):
                if following in wanted:
                    handles.append(node.register_hook(partial(hook, wanted.pop(following), position)))
                elif following is not None and following not in nodes:
                    nodes.append(following)
        return handles

    def take_arrivals(self) -> list[int]:
        """The parameters that autograd has come to since the last call, in order."""
        arrivals = self._arrived.copy()
        self._arrived.clear()
        return arrivals

    def check_parameters_unchanged(self, *, all_hooks_ran: bool) -> None:
        """Autograd drops a parameter's hooks when it is converted, and its gradient would stay local.

        If they have all just run, only a change of size can have spoilt this step, and that is quicker to look for.
        """
        read, expected = (_size_of, self._sizes) if all_hooks_ran else (_kind_of, self._kinds)
        with guard.bypassed():
            if list(map(read, self._parameters)) == expected:
                return
            for name, kind, parameter in zip(self._names, self._kinds, self._parameters, strict=True):
                if parameter.requires_grad and (now := _kind_of(parameter)) != kind:
                    raise PacelineError(
                        f"{name} changed from {kind} to {now} after parallelize or DistributedDataParallel. "
                        "Move and convert the model before that call."
                    )

    def check_still_attached(self) -> None:
        """For a step that had no backward: converting a model and converting it back leaves no other trace."""
        for index, accumulator in self._accumulators.items():
            parameter = self._parameters[index]
            if guard.is_guarded(parameter):  # A conversion would have lifted the guard, and so would this check.
                continue
            if parameter.grad is not None and _torch.accumulator_of(parameter) is not accumulator:
                raise PacelineError(
                    f"{self._names[index]} was moved or converted after parallelize or DistributedDataParallel, so its "
                    "gradient was not averaged. Convert a copy.deepcopy of the model instead."
                )

    def close(self) -> None:
        for handle in (*self._triggers.values(), *self._arrival_hooks):
            handle.remove()
        self._accumulators.clear()  # One that outlived a change of its parameter's shape would refuse the new shape.

    def _hook_arrivals(self, on_new_task: Callable[[], None]) -> list[RemovableHandle]:
        note, current_task = self._arrived.append, _torch.current_task_id
        known_task, handles = None, []

        for index, accumulator in self._accumulators.items():

            @_torch.never_compile  # A compiled training step would compile it.
            def note_arrival(_gradients: Any, index: int = index) -> None:
                nonlocal known_task
                if current_task() != known_task:
                    on_new_task()
                    known_task = current_task()
                note(index)

            handles.append(accumulator.register_prehook(note_arrival))
        return handles


class RunningBackward:
    """Calls `on_end` when the outermost backward ends. Make one inside a gradient hook.

    Autograd itself only tells of the innermost, and reentrant checkpointing runs further backwards within the first.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._was_nested = False
        self._handles: list[RemovableHandle] = []
        self._watch_current_task()

    def is_nested(self) -> bool:
        return self._was_nested or _torch.current_task_id() != self._task_id

    def was_abandoned(self) -> bool:
        """Whether an exception ended the backward. Autograd then drops its callbacks without calling them."""
        return self._callback() is None and not self._handles

    def _watch_current_task(self, *_gradients: Any) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._task_id = _torch.current_task_id()
        callback = self._task_ended
        self._callback = weakref.ref(callback)
        _torch.call_when_task_ends(callback)

    @torch.compiler.disable
    def _task_ended(self) -> None:
        enclosing = _torch.current_node()
        # Whichever node follows the enclosing one runs in the enclosing task, and can ask to hear of its end.
        following = [node for node, _ in enclosing.next_functions if node is not None] if enclosing else []
        if not following:
            self._on_end()
            return
        self._was_nested = True
        self._handles = [node.register_prehook(self._watch_current_task) for node in following]


class NextForward:
    """Calls `method` as modules begin their forward, between `watch` and `stop`.

    A hook on the model would go into its copies and pickles, so this is one on all modules.
    """

    def __init__(self, method: Callable[[nn.Module], None]) -> None:
        self._method = weakref.WeakMethod(method)
        self._hook: RemovableHandle | None = None

    def watch(self) -> None:
        if self._hook is None:
            self._hook = nn.modules.module.register_module_forward_pre_hook(self._module_begins)

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _module_begins(self, module: nn.Module, _inputs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._call(module)

    @torch.compiler.disable
    def _call(self, module: nn.Module) -> None:
        if (method := self._method()) is None:
            self.stop()
        elif _torch.current_task_id() == _torch.NO_TASK:  # Otherwise a backward is recomputing activations.
            method(_torch.without_compile_wrapper(module))


CallSite = tuple[str, int] | None
"""A function's name and a line. It has no path, since hosts may keep the same file in different places."""


def find_call_site() -> CallSite:
    """Where the running backward was called."""
    # A GPU's hooks run on a thread of autograd's, while the caller's thread waits.
    return _find_call_site(sys._getframe()) or _find_call_site(main_frame())


def _find_call_site(frame: FrameType | None) -> CallSite:
    within_autograd = False
    while frame is not None:
        within_autograd = within_autograd or frame.f_globals is vars(torch.autograd)
        if within_autograd and is_users(frame):
            return frame.f_code.co_name, frame.f_lineno
        frame = frame.f_back
    return None
