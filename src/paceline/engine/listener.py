"""How the rest of the engine follows a backward."""

from collections.abc import Sequence

from paceline.engine.gradients import PendingGradients
from paceline.engine.step import Step


class Listener:
    """Is told how each backward proceeds."""

    needs_local_gradients = False
    """Whether `.grad` must hold this rank's own gradient in `gradients_arrived`, even where the exchange needs none."""

    def before_backward(self, previous: Step) -> None:
        """Whatever still uses the previous step's gradients must end now."""

    def backward_began(self, step: Step) -> None:
        """Nothing is pending, and nothing has been accumulated yet."""

    def gradients_arrived(self, indices: Sequence[int]) -> None:
        """Autograd has accumulated these parameters' gradients."""

    def buckets_sent(self, step: Step, gradients: PendingGradients, numbers: Sequence[int]) -> None:
        """Every slice of these buckets has been started, and backward goes on."""

    def backward_ended(self, gradients: PendingGradients) -> None:
        """Every slice of a synchronised backward has been started."""

    def close(self) -> None:
        """No more calls will come."""
