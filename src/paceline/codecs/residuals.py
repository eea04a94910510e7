"""Error feedback: what compression has left out of each tensor, to be added to the next one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Residuals(dict[str, Tensor]):
    """Residuals by key. Their users update them in place, and may store views of larger buffers here."""

    def get_or_zeros(self, key: str, shape: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
        """The key's residual, moved to `device`. It starts as zeros, and starts again if `shape` has changed."""
        if key in self and self[key].shape == tuple(shape):
            self[key] = self[key].to(device)
        else:
            self[key] = torch.zeros(shape, dtype=torch.float32, device=device)
        return self[key]

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the residuals, on the CPU."""
        return {key: residual.to("cpu", copy=True) for key, residual in self.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace all residuals by copies of these."""
        copies = {key: residual.clone() for key, residual in state.items()}
        self.clear()
        self.update(copies)
