"""Data-parallel PyTorch training that hides the network behind the arithmetic."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline import checkpoint, data, errors, kvstore, schedules, telemetry
    from paceline.checkpoint import Checkpoints
    from paceline.ddp import DistributedDataParallel, replace_ddp
    from paceline.engine import declare_independent, parallelize, synchronize
    from paceline.runtime.job import init

__version__ = "0.1.0"
__all__ = [
    "Checkpoints",
    "DistributedDataParallel",
    "checkpoint",
    "data",
    "declare_independent",
    "errors",
    "init",
    "kvstore",
    "parallelize",
    "replace_ddp",
    "schedules",
    "synchronize",
    "telemetry",
]

_HOMES = {
    "Checkpoints": "paceline.checkpoint",
    "DistributedDataParallel": "paceline.ddp",
    "declare_independent": "paceline.engine",
    "init": "paceline.runtime.job",
    "parallelize": "paceline.engine",
    "replace_ddp": "paceline.ddp",
    "synchronize": "paceline.engine",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that the launcher and `--help` never pay for importing torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"paceline.{name}")
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")
