"""`PACELINE_VERIFY=N`: runs the oracle beside the engine for N steps, and stops at the first difference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from paceline import _torch, log
from paceline.engine import guard, oracle, partial_step
from paceline.engine.backward import GradientSync
from paceline.engine.consistency import read_step_count
from paceline.engine.gradients import PendingGradients
from paceline.engine.listener import Listener
from paceline.engine.step import Step
from paceline.errors import PacelineError
from paceline.exchange.norms import SharedNorms

_Copies = dict[int, tuple[Tensor, dict[str, Tensor]]]  # weight and optimizer state, by the parameter's id


def steps_to_verify() -> int:
    return read_step_count("PACELINE_VERIFY", 0)


class Verifier(Listener):
    """Bypasses the guards, so that the engine behaves as it would unobserved, only with more waiting."""

    def __init__(self, sync: GradientSync) -> None:
        self._steps, self._step = steps_to_verify(), 1
        self._sync = sync
        self._local: list[Tensor | None] = []
        self._before_early_updates: _Copies | None = None
        self._worst_gradient = 0.0
        self._saw_codec = False

    @property
    def _active(self) -> bool:
        return self._step <= self._steps

    def backward_began(self, step: Step) -> None:
        self.needs_local_gradients = self._active
        if self._active:
            self._local = [_copy_of(parameter.grad) for parameter in self._sync.parameters]
            if step.early_check is not None and step.updates_in_backward:
                self._before_early_updates = _copy_weights_and_state(step.early_check.optimizer)

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        for index in indices if self._active else ():
            self._local[index] = _copy_of(self._sync.parameters[index].grad)

    def backward_ended(self, gradients: PendingGradients) -> None:
        if not self._active:
            return
        parameters, local, self._local = self._sync.parameters, self._local, []
        gradients.reduction.wait_for_all()
        with guard.bypassed(), torch.no_grad():
            means = oracle.average(parameters, local, self._sync.group)
            # A sum's rounding error scales with its terms, which may be far larger than the sum.
            magnitudes = [None if gradient is None else gradient.abs() for gradient in local]
            sizes = oracle.average(parameters, magnitudes, self._sync.group)
            for index in gradients.layout.bucket_of:
                gradient, mean, size = parameters[index].grad, means[index], sizes[index]
                if gradient is not None and mean is not None and size is not None:
                    if gradients.reduction.is_exact(index):
                        error = self._compare("averaged gradient", index, gradient, mean, size)
                        self._worst_gradient = max(self._worst_gradient, error)
                    else:
                        self._saw_codec = True
                    self._check_norms(gradients.reduction.norms, index, gradient)
                elif gradient is not mean:
                    raise self._difference("averaged gradient", index, "only one of the two has any")

    @contextmanager
    def checking_update(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Compare the update that is started within with one ordinary step on copies. None only counts the step."""
        if not self._active:
            yield
            return
        if optimizer is not None:
            copies = self._before_early_updates or _copy_weights_and_state(optimizer)
            self._step_copies(optimizer, copies)
        self._before_early_updates = None
        yield
        if optimizer is not None:
            self._sync.step.wait_for_updates()
            with guard.bypassed(), torch.no_grad():
                for index, parameter in enumerate(self._sync.parameters):
                    if id(parameter) in copies and parameter.requires_grad:
                        expected = copies[id(parameter)][0]
                        self._compare("updated weight", index, parameter, expected, expected)
        if self._step == self._steps and dist.get_rank() == 0:
            log.warning(
                f"verified {self._steps} steps against a plain all-reduce: equal to rounding, gradients within "
                f"{self._worst_gradient:.1e}."
                + (" Of compressed gradients, only the updates were checked." if self._saw_codec else "")
            )
        self._step += 1

    def _step_copies(self, optimizer: Optimizer, copies: _Copies) -> None:
        if gradients := self._sync.step.sent_gradients:
            gradients.reduction.wait_for_all()
        groups, state = [], defaultdict[Tensor, dict[str, Tensor]](dict)
        for group in optimizer.param_groups:
            weights = [copies[id(parameter)][0] for parameter in group["params"]]
            groups.append({**partial_step.copy_settings(group), "params": weights})
            for parameter in group["params"]:
                weight, state[weight] = copies[id(parameter)]
                weight.grad = _copy_of(parameter.grad)
                if weight.grad is not None:
                    guard.apply_queued([(weight.grad, guard.queued(parameter.grad))])
        _torch.step_without_hooks(optimizer, groups, state)

    def _check_norms(self, norms: SharedNorms | None, index: int, gradient: Tensor) -> None:
        if norms is None or gradient.is_complex() or not gradient.numel():
            return
        for order in norms.orders:
            found, exact = norms.wait(order)[index], torch.linalg.vector_norm(gradient, order, dtype=torch.float64)
            # The norms follow torch's float32 sum on a CPU, whose error grows with the number of values.
            if exact.isfinite() != found.isfinite() or (found - exact).abs() > (1e-5 + 1e-9 * gradient.numel()) * exact:
                raise self._difference("norm of the gradient", index, f"{float(found):.7g} for {float(exact):.7g}")

    def _compare(self, what: str, index: int, found: Tensor, expected: Tensor, size: Tensor) -> float:
        finite = expected.isfinite() & size.isfinite()
        wide = torch.promote_types(found.dtype, torch.float64)
        error = float((found - expected)[finite].to(wide).norm() / size[finite].to(wide).norm().clamp(min=1e-300))
        if not error <= 8 * dist.get_world_size() * torch.finfo(found.dtype).eps:
            raise self._difference(what, index, f"by {error:.1e} of its size")
        return error

    def _difference(self, what: str, index: int, how: str) -> PacelineError:
        return PacelineError(
            f"in step {self._step} on rank {dist.get_rank()}, the {what} of {self._sync.names[index]} differs "
            f"from that of a plain all-reduce and step: {how}. This is a fault in paceline. "
            "Please report it, and use DDP meanwhile."
        )


def _copy_of(tensor: Tensor | None) -> Tensor | None:
    with guard.bypassed():
        return None if tensor is None else tensor.detach().clone()


def _copy_weights_and_state(optimizer: Optimizer) -> _Copies:
    with guard.bypassed():
        return {
            id(parameter): (
                parameter.detach().clone(),
                {key: partial_step.copy_value(value) for key, value in optimizer.state.get(parameter, {}).items()},
            )
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
