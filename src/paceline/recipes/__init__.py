"""Complete trainings: one loop, and for each kind of task a model, data, a loss and a metric.

Each recipe's `__init__` declares its flags, and this one those that all share. None of them imports torch, so that a
mistyped flag is refused at once.
"""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from paceline.codecs import COMPRESSIONS
from paceline.errors import InputError
from paceline.flags import flag, flag_name, parse_numbers
from paceline.plan.options import Options

_STORES = ("local", "device", "nccl", "dist_sync", "dist_device_sync", "dist_sync_device", "dist_async")
_CURVES = ("pow2", "cosine")
_MAX_BATCH_SIZE = 2**16
_MAX_SIDE = 4096
_WARMUP_EPOCHS = 5
_LARGE_BATCH_RECIPE = {"optimizer": "nag", "lr_step_epochs": "30,60,80"}
_UNSUPPORTED = {
    "macrobatch_size": "Give the batch that you want as --global-batch-size: it is split if it does not fit.",
    "monitor": "Watch the loss with --disp-batches 1, or write the weights with --model-prefix and read them.",
    "profile_worker_suffix": "Each log line splits the step's time into its parts; --disp-batches sets how often.",
    "profile_server_suffix": "Each log line shows the wait for the servers, as network.",
}


class _Options:
    def require_choice(self, name: str, choices: Sequence[str], advice: str = "") -> None:
        if (value := getattr(self, name)) is not None and value not in choices:
            guess = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(value, choices, 1, 0.75))
            raise InputError(
                f"{flag_name(name)} {value!r} is unknown. Use one of {', '.join(choices)}.{advice or guess}"
            )


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(_Options):
    """A recipe's subclass adds its own flags, and declares again those whose defaults do not suit it."""

    # The default rate is in proportion to the batch, and a larger batch than this one warms up.
    reference_rate: ClassVar[float] = 0.1
    reference_batch_size: ClassVar[int] = 256
    default_batch_size: ClassVar[int] = 32

    data_train: Path | None = flag(None, "The training examples.")
    data_val: Path | None = flag(None, "Examples to validate on after each epoch.")
    num_examples: int | None = flag(None, "Checked against the data. With --benchmark, an epoch's length.", 1, 10**8)
    skip_corrupt: bool = flag(False, "Skip corrupt and missing examples with a warning.", bare=True)
    data_nthreads: int = flag(4, "Processes that load examples for each rank.", 0, 256)
    out: Path = flag(Path("run"), "Where the weights, metrics and checkpoints go.")
    seed: int = flag(0, "Seeds the weights, the order and the augmentation.", 0, 2**32 - 1)

    pretrained: bool = flag(False, "Start from ImageNet weights on the Hugging Face hub.", bare=True)
    weights: Path | None = flag(None, "Start from a .safetensors or .pth file, or from an earlier run's folder.")

    num_epochs: int = flag(90, "Passes over the training examples.", 1, 10**6)
    batch_size: int | None = flag(
        None, "For each worker, divided among its --gpus.  [default: 32, or 16 to fine-tune]", 1, _MAX_BATCH_SIZE
    )
    global_batch_size: int | None = flag(None, "For all workers together, in place of --batch-size.", 1, 2**24)
    micro_batch_size: int | None = flag(
        None, "The most examples that a rank computes at once.  [default: what fits]", 1
    )
    balance: bool = flag(False, "Divide the global batch by the workers' speeds, and not evenly.", bare=True)
    optimizer: str = flag(
        "default", "nag (SGD with Nesterov momentum), sgd or adam. By default nag, or adam to fine-tune."
    )
    lr: float | None = flag(None, "The peak learning rate.  [default: to suit the batch, or the initial weights]")
    lr_step_epochs: str = flag(
        "default",
        "Epochs at whose start the rate falls, or pow2 or cosine. By default 30,60,80, or cosine to fine-tune.",
    )
    lr_factor: float | None = flag(None, "What each of --lr-step-epochs multiplies the rate by.  [default: 0.1]", 0, 1)
    warmup_epochs: float | None = flag(
        None, "Epochs of learning rate warm-up.  [default: 5 for a large batch, 1 to fine-tune]", 0
    )
    warmup_strategy: str = flag("linear", "linear or constant.")
    mom: float = flag(0.9, "Momentum, which is Adam's beta1.", 0, 0.9999)
    wd: float = flag(1e-4, "Weight decay.", 0)
    max_grad_norm: float | None = flag(None, "Clip the gradient to this norm.", 1e-12)

    gpus: tuple[int, ...] | None = flag(
        None, """Each worker's GPUs, such as 0,1, or "" for the CPU.  [default: one each, if any]""", may_be_empty=True
    )
    dtype: str | None = flag(None, "The compute type: float32, bfloat16 or float16.  [default: 16 bits on a GPU]")
    kv_store: str = flag("device", "Each of MXNet's synchronous names averages over all workers. Or dist_async.")
    update_on_kvstore: bool = flag(False, "Run the optimizer and the schedule on the servers.", bare=True)
    max_staleness: int | None = flag(None, "With dist_async, drop a gradient that missed more updates than this.", 0)
    compression: str | None = flag(None, f"Gradient compression: {', '.join(COMPRESSIONS)}.  [default: none]")
    compression_ratio: float | None = flag(None, "How many times fewer bytes lowrank sends.  [default: 64]")
    gc_type: str | None = flag(None, "MXNet's name for --compression.")
    gc_threshold: float | None = flag(None, "The threshold of 2bit with --update-on-kvstore.  [default: 0.5]", 1e-12)

    resume: bool = flag(False, "Continue from the newest checkpoint in --out.", bare=True)
    checkpoint_steps: int | None = flag(None, "Save a checkpoint every so many steps, as well as after epochs.", 1)
    checkpoint_minutes: float = flag(15.0, "Also save one when the last is this old. 0 turns that off.", 0)
    save_period: int = flag(1, "Epochs between checkpoints.", 1)
    model_prefix: Path | None = flag(None, "Also keep those epochs' weights, as PREFIX-0001.safetensors and so on.")
    load_epoch: int | None = flag(None, "Start a new run at this epoch, from the weights under --model-prefix.", 1)

    disp_batches: int = flag(20, "Steps between log lines.", 1)
    benchmark: bool = flag(False, "Train on one random batch over and over, to measure the speed.")
    test_io: bool = flag(False, "Read one epoch and train nothing, to measure the loader's speed.")

    macrobatch_size: int = flag(0, "")
    monitor: int = flag(0, "")
    profile_worker_suffix: str = flag("", "")
    profile_server_suffix: str = flag("", "")
    fanned_out: bool = flag(False, "", bare=True)

    def __post_init__(self) -> None:
        for name, advice in _UNSUPPORTED.items():
            if getattr(self, name):
                raise InputError(f"{flag_name(name)} is an MXNet flag that paceline does not support. {advice}")
        self._check_optimizer()
        self._check_devices()
        self._check_exchange()
        self._check_start()

    @property
    def asynchronous(self) -> bool:
        return self.kv_store == "dist_async"

    @property
    def updates_on_store(self) -> bool:
        return self.update_on_kvstore or self.asynchronous

    @property
    def codec(self) -> str:
        return self.compression or self.gc_type or "none"

    @property
    def adam_rate(self) -> float:
        return 1e-3

    @property
    def step_epochs(self) -> list[int]:
        listed = _LARGE_BATCH_RECIPE["lr_step_epochs"] if self.lr_step_epochs == "default" else self.lr_step_epochs
        listed = "" if listed in _CURVES else listed
        return sorted(set(parse_numbers("--lr-step-epochs", listed, int)))

    @property
    def ranks_per_worker(self) -> int:
        return len(self.gpus) if self.gpus else 1

    def unset_defaults(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """Those of `defaults` that the command leaves open, by giving neither the flag nor a conflicting one."""
        conflicting = {"batch_size": self.global_batch_size or self.ranks_per_worker > 1}
        conflicting["lr_step_epochs"] = self.lr_factor is not None and defaults.get("lr_step_epochs") in _CURVES
        unset = [name for name in defaults if getattr(self, name) in (None, "default")]
        return {name: defaults[name] for name in unset if not conflicting.get(name)}

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """The options to train with. What is still "default" after `defaults` follows the large-batch recipe."""
        return replace(self, **self.unset_defaults(_LARGE_BATCH_RECIPE) | self.unset_defaults(defaults))

    def global_batch(self, world_size: int) -> int:
        """A job that was restarted with fewer workers keeps the global batch of its first attempt."""
        workers = int(os.environ.get("PACELINE_FIRST_WORLD_SIZE", world_size // self.ranks_per_worker))
        return self.global_batch_size or (self.batch_size or self.default_batch_size) * workers

    def default_warmup_epochs(self, scale: float) -> float:
        """For a batch of `scale` times the reference."""
        return _WARMUP_EPOCHS * (scale > 1)

    def require_image_shape(self, image_shape: Sequence[int]) -> None:
        shape = ",".join(map(str, image_shape))
        if len(image_shape) != 3 or not all(1 <= side <= _MAX_SIDE for side in image_shape[1:]):
            raise InputError(f"--image-shape {shape} must be 3,HEIGHT,WIDTH, with sides from 1 to {_MAX_SIDE}.")
        if image_shape[0] != 3:
            raise InputError(
                f"--image-shape {shape} must start with 3: the networks take RGB, and gray images are converted."
            )

    def _check_optimizer(self) -> None:
        large_batch = " The default already follows the large-batch recipe." if self.optimizer == "lbsgd" else ""
        if self.optimizer != "default":
            self.require_choice("optimizer", ("nag", "sgd", "adam"), large_batch)
        self.require_choice("warmup_strategy", ("linear", "constant"))
        if self.lr is not None and self.lr <= 0:
            raise InputError(f"--lr must be a finite positive number, but got {self.lr}.")
        if not self.step_epochs and self.lr_factor is not None:
            raise InputError(f"--lr-factor needs epochs in --lr-step-epochs, but got {self.lr_step_epochs!r}.")

    def _check_devices(self) -> None:
        self.require_choice("dtype", ("float32", "bfloat16", "float16"))
        gpus = ",".join(map(str, self.gpus or ()))
        if self.gpus and len(set(self.gpus)) < len(self.gpus):
            raise InputError(f"--gpus {gpus} names a GPU twice. List each once.")
        if self.batch_size and self.global_batch_size:
            raise InputError(
                "--batch-size is for each worker and --global-batch-size is for the whole job. Pass only one."
            )
        if self.gpus and (self.batch_size or 0) % len(self.gpus):
            raise InputError(
                f"--batch-size {self.batch_size} cannot be divided evenly among --gpus {gpus}. "
                f"Use a multiple of {len(self.gpus)}."
            )

    def _check_exchange(self) -> None:
        self.require_choice("kv_store", _STORES)
        self.require_choice("compression", COMPRESSIONS)
        self.require_choice("gc_type", COMPRESSIONS)
        if self.gc_type not in (None, "none", self.codec):
            raise InputError(f"--gc-type {self.gc_type} contradicts --compression {self.codec}. Pass only one.")
        Options(self.codec, compression_ratio=self.compression_ratio)
        if self.balance and self.asynchronous:
            raise InputError("--balance has no use with dist_async, where a slow worker takes fewer batches. Pass one.")
        if self.max_staleness is not None and not self.asynchronous:
            raise InputError("--max-staleness applies only to --kv-store dist_async. Remove the flag.")
        if self.gc_threshold is not None and not (self.updates_on_store and self.codec == "2bit"):
            raise InputError(
                "--gc-threshold applies only to MXNet's 2-bit codec, which --gc-type 2bit --update-on-kvstore selects. "
                "Otherwise omit it: --compression 2bit finds a scale for each block by itself."
            )
        if self.updates_on_store and self.codec not in ("none", "2bit"):
            raise InputError(
                f"--compression {self.codec} needs the workers to update the weights. "
                "Use 2bit, or leave out --update-on-kvstore and --kv-store dist_async."
            )
        if self.updates_on_store and self.dtype == "float16":
            raise InputError(
                "--dtype float16 has to skip the steps that overflow, which the servers cannot do. "
                "Use bfloat16 or float32, or leave out --update-on-kvstore and --kv-store dist_async."
            )

    def _check_start(self) -> None:
        if self.benchmark and (self.test_io or self.resume or self.checkpoint_steps or self.model_prefix):
            raise InputError(
                "--benchmark 1 reads no data and saves no weights. "
                "Leave out --test-io, --resume, --checkpoint-steps and --model-prefix."
            )
        if self.data_train is None and not self.benchmark:
            raise InputError("--data-train is missing. Name the training examples, or pass --benchmark 1.")
        if self.pretrained and self.weights:
            raise InputError("--pretrained and --weights both set the initial weights. Pass only one.")
        if self.load_epoch and not self.model_prefix:
            raise InputError("--load-epoch needs the --model-prefix of the saved weights. To continue, use --resume.")
        if self.load_epoch and self.load_epoch >= self.num_epochs:
            raise InputError(f"--load-epoch {self.load_epoch} leaves nothing to train. Raise --num-epochs past it.")


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(_Options):
    best: bool = flag(False, "Use the checkpoint that validated best, not the last weights.", bare=True)
    box_orientation: str | None = flag(None, "upright or stored: a detector's boxes on images with EXIF rotation.")
    gpus: tuple[int, ...] | None = flag(
        None, """One GPU's number, or "" for the CPU.  [default: a GPU, if any]""", may_be_empty=True
    )

    def __post_init__(self) -> None:
        self.require_choice("box_orientation", ("upright", "stored"))
        if self.gpus and len(self.gpus) > 1:
            typed = ",".join(map(str, self.gpus))
            raise InputError(f"--gpus must name one GPU, because this command uses one per process, but got {typed}.")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(InferenceOptions):
    data_val: Path | None = flag(None, "The examples.  [default: the run's own]")
    batch_size: int = flag(32, "For each worker.", 1, _MAX_BATCH_SIZE)
    data_nthreads: int = flag(4, "Processes that load examples.", 0, 256)
    skip_corrupt: bool = flag(False, "Skip corrupt examples with a warning.", bare=True)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(InferenceOptions):
    out: Path = flag(Path("predictions"), "The folder for a detector's drawings.")
    min_score: float = flag(0.5, "A detector shows boxes of at least this score.", 0, 1)
