"""What a user can ask of the engine, through `parallelize` or `DistributedDataParallel`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from paceline.codecs import COMPRESSIONS, LOW_RANK
from paceline.errors import InputError

LEAST_RATIO, MOST_RATIO = 16, 1000


@dataclass(frozen=True)
class Options:
    compression: str = "none"
    factors: bool = False
    max_grad_norm: float | None = None
    update_in_backward: bool = False
    compression_ratio: float | None = None
    uncompressed: Sequence[str] = ()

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
        self._check_ratio()
        given = self.uncompressed
        patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        if others := [type(pattern).__name__ for pattern in patterns if not isinstance(pattern, str)]:
            raise InputError(f"uncompressed takes parameters' names, such as 'head.*', but got a {others[0]}.")
        object.__setattr__(self, "uncompressed", tuple(sorted(patterns)))  # A set's order differs between ranks.

    def _check_ratio(self) -> None:
        if (ratio := self.compression_ratio) is None:
            return
        if self.compression not in (LOW_RANK, "auto"):
            raise InputError(
                f"a compression ratio applies only to {LOW_RANK} and auto, but the compression is {self.compression}. "
                "Remove it, or change the compression."
            )
        if not isinstance(ratio, int | float) or not LEAST_RATIO <= ratio <= MOST_RATIO:
            raise InputError(
                f"the compression ratio must be a number from {LEAST_RATIO} to {MOST_RATIO}, but got {ratio!r}. "
                "For a lower one, use 2bit or int4."
            )
