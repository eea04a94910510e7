"""The one place that decides when each parameter's update runs: in backward, in `step()`, or deferred."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import checks
from paceline.comm import streams
from paceline.engine import guard, optimizers, overlap
from paceline.engine.gradients import PendingGradients
from paceline.engine.overlap_warnings import OverlapWarnings
from paceline.engine.partial_step import Settings, Update
from paceline.engine.safety import DeferralSafety
from paceline.engine.step import Step

_PATIENCE = 4  # how long `step()` waits for a late rank, as a multiple of what deferral costs


class UpdatePolicy:
    """Each rank decides alone, which is safe because an update starts no collective."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        safety: DeferralSafety,
        warnings: OverlapWarnings,
        *,
        clips: bool,
        update_in_backward: bool,
    ) -> None:
        self.update_in_backward = update_in_backward
        self.loop_changes_before_step = False
        """Whether the loop has been seen to change weights, gradients or rates between backward and `step()`."""
        self._parameters, self._clips, self._safety, self._warnings = parameters, clips, safety, warnings

    def allows_updates_in_backward(self) -> bool:
        if not checks.support().guards or not self.update_in_backward:
            return False
        if self._clips:
            self._warnings.warn_once("update_in_backward is off, because max_grad_norm needs every gradient first.")
        elif self.loop_changes_before_step:
            self._warnings.warn_once(
                "update_in_backward is off, because the loop uses gradients, or changes weights or rates, between "
                "backward and step(). Do that before backward or after step()."
            )
        return not self._clips and not self.loop_changes_before_step

    def allows_deferral(self, step: Step) -> bool:
        """Whether `step()` should return before the updates are done."""
        if not checks.support().guards:
            return False
        if self.allows_updates_in_backward() or step.updates_in_backward:
            return True
        if (gradients := step.sent_gradients) is None or step.overlap is overlap.Overlap.NONE:
            return False
        if overlap.is_worth_hiding(gradients.reduction, self._parameters):
            return True
        # The plan knows the link, but not that another rank is late. Ordinary jitter is cheaper to wait out.
        return not gradients.reduction.finishes_within(_PATIENCE * overlap.deferral_seconds(self._parameters))

    def choose_deferred(
        self, optimizer: Optimizer, gradients: PendingGradients, settings: dict[int, Settings], done: set[int]
    ) -> dict[int, Update]:
        """In `step()`: the updates to defer, of the optimizer's parameters that are not `done`."""
        remaining = [i for i in gradients.layout.bucket_of if i not in done and id(self._parameters[i]) in settings]
        if not all(map(gradients.is_pending, gradients.guarded.keys() & remaining)):
            self._warnings.warn_if_repeated(
                "the loop uses gradients between backward and step(), so their exchange cannot overlap the next "
                "forward. Torch's clip_grad_norm_, get_total_norm, clip_grad_value_ and GradScaler keep the overlap."
            )
        if optimizers.waits_for_gpu(optimizer) and streams.is_on_gpu(self._parameters[0]):
            self._warnings.warn_once(
                f"{type(optimizer).__name__} reads numbers back from the GPU, so step() waits for the exchange, as "
                "under DDP. AdamW and SGD do not."
            )
        late = [index for index in remaining if gradients.is_late(index)]
        return self.choose(optimizer, gradients, late, settings, explain=True)

    def choose(
        self,
        optimizer: Optimizer,
        gradients: PendingGradients,
        indices: Iterable[int],
        settings: dict[int, Settings],
        *,
        explain: bool = False,
    ) -> dict[int, Update]:
        """Those of the parameters' updates that can run beside the training thread without its seeing a difference."""
        if optimizers.depends_on_autocast(optimizer, self._parameters[0].device):
            return {}
        updates = {}
        with guard.bypassed():
            for index in indices:
                parameter = self._parameters[index]
                own_settings = settings.get(id(parameter))
                if own_settings is None or not gradients.is_pending(index):
                    continue
                if (state := optimizers.deferrable_state(optimizer, parameter, own_settings)) is not None:
                    updates[index] = Update(parameter, gradients.reduction.average_of(index), state)
        states = {index: update.state_tensors() for index, update in updates.items()}
        return {index: updates[index] for index in self._safety.choose_safe(states, explain=explain)}
