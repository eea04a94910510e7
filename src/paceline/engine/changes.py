"""Notices parameters that are added, replaced or removed after `parallelize`, and picks the moment to follow them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline.engine import oracle
from paceline.engine.hooks import NextForward, RunningBackward
from paceline.engine.members import Members


class ModelChanges:
    """`rebuild` makes the engine anew for other members, which all ranks must do together.

    The best moment is the start of a training forward, which then already uses rank 0's new weights. A change that
    torch does not announce is followed at the end of the next backward, or else in `step()`.
    """

    def __init__(
        self, members: Members, rebuild: Callable[[Members, list[Tensor]], None], is_synchronising: Callable[[], bool]
    ) -> None:
        self.members = members
        self._rebuild, self._is_synchronising = rebuild, is_synchronising
        self._next_forward = NextForward(self._before_forward)
        self._hooks: list[RemovableHandle] = []
        self._backward: RunningBackward | None = None
        self._has_looked = False  # at the model, in a backward since the last `step()` or announcement

    def expect(self) -> None:
        """Something is being registered with one of the model's modules, or with the optimizer."""
        self._has_looked = False
        self._next_forward.watch()

    def stop_expecting(self) -> None:
        self._next_forward.stop()
        while self._hooks:
            self._hooks.pop().remove()

    def takes_over_backward(self) -> bool:
        """Call as a synchronised backward begins. If the model has changed, its gradients are averaged here."""
        if self._backward is not None and not self._backward.was_abandoned():
            return True
        if not self.members.may_be_outdated() or self._find() is None:
            self._has_looked = True
            return False
        self._backward = RunningBackward(self._follow_with_gradients)
        return True

    def before_step(self) -> None:
        may_be_outdated = self.members.has_optimizer_changed() if self._has_looked else self.members.may_be_outdated()
        self._has_looked = False
        if may_be_outdated or any(parameter.grad is not None for parameter in self.members.removed):
            self._follow_with_gradients()

    def follow(self) -> None:
        """Every rank must call it."""
        if (members := self._find()) is not None:
            self._adopt(members)

    def _find(self, *, keep_if_used: bool = False) -> Members | None:
        """The members as they are now, if they have other parameters than the engine was built for."""
        members = self.members.look_again(keep_if_used=keep_if_used)
        if members.has_same_parameters(self.members):
            self.members.refresh(members)
            return None
        # `functional_call` puts plain tensors in the parameters' places for a while.
        new = members.new_since(self.members)
        # Under DDP, one rank alone may attach a frozen network, as for a metric.
        only_grew = self.members.model_ids <= members.model_ids
        if members.optimizer is None and only_grew and new and not any(p.requires_grad for p in new):
            return None
        return None if any(id(p) in members.model_ids and not isinstance(p, nn.Parameter) for p in new) else members

    def _adopt(self, members: Members) -> None:
        self.stop_expecting()
        earlier, self.members = self.members, members
        self._rebuild(members, members.new_since(earlier))

    def _before_forward(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled() or not any(module is member for member in self.members.model.modules()):
            return
        self.stop_expecting()
        if (members := self._find()) is None:
            return
        if module.training:
            self._adopt(members)
            return
        # One rank alone may evaluate, so only a backward shows that all ranks are here.
        trainable = [parameter for parameter in members.new_since(self.members) if parameter.requires_grad]
        self._hooks = [parameter.register_hook(self._new_gradient_arrives) for parameter in trainable]
        self.expect()

    @torch.compiler.disable
    def _new_gradient_arrives(self, _gradient: Tensor) -> None:
        if self._is_synchronising():
            self.takes_over_backward()

    def _follow_with_gradients(self) -> None:
        self._backward = None
        if (members := self._find(keep_if_used=True)) is not None:
            self._adopt(members)
            oracle.average_in_place(members.parameters, members.group)
