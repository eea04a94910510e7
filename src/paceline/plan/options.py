"""What a user can ask of the engine, through `parallelize` or `DistributedDataParallel`."""

from dataclasses import dataclass

from paceline.codecs import COMPRESSIONS
from paceline.errors import InputError


@dataclass(frozen=True)
class Options:
    compression: str = "none"
    factors: bool = False
    max_grad_norm: float | None = None
    update_in_backward: bool = False

    def __post_init__(self) -> None:
        if self.compression not in COMPRESSIONS:
            choices = ", ".join(map(repr, COMPRESSIONS))
            raise InputError(f"compression must be one of {choices}, but got {self.compression!r}.")
        if not isinstance(self.factors, bool):
            raise InputError(
                f"factors must be True or False, but got {self.factors!r}. With True, paceline chooses the layers."
            )
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise InputError(f"max_grad_norm must be a positive number or None, but got {self.max_grad_norm!r}.")
