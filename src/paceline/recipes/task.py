"""The interface between a recipe and the training loop, `evaluate` and `predict`, with the parts that recipes share.

Pixels stay bytes, channels last, until they are on the device. A skipped example never changes the size of a batch.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from paceline import log
from paceline.data.images import CorruptDataError, Pixels
from paceline.data.loading import Batch, Example, Examples, load_batches, validation_batches
from paceline.errors import DiskError, InputError
from paceline.recipes import PredictOptions, TrainingOptions
from paceline.runtime.collectives import gather_json
from paceline.runtime.job import Job

NORMALIZATION_KEYS = ("rgb_mean", "rgb_std")
"""The facts that say how a network's input is normalised, for pixels from 0 to 1."""

SKIPPED = -1
"""The label of a validation example that could not be loaded."""

_MAX_REPLACEMENTS = 100


def resize(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """To a width and height, with Pillow's antialiased bilinear filter. The result is contiguous."""
    width, height = size
    # torch's vectorised kernel, four times as fast as Pillow's, wants contiguous bytes with the channels last.
    packed = pixels if pixels.flags.c_contiguous and pixels.flags.writeable else pixels.copy()
    if packed.shape[:2] == (height, width):
        return packed
    batch = torch.from_numpy(packed[None]).permute(0, 3, 1, 2)
    resized = interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


class Normalizer:
    """From bytes of shape [batch, height, width, 3] to floats of shape [batch, 3, height, width].

    Further leading dimensions, such as a clip's frames, join the batch. `mean` and `std` are on a scale of 0 to 255.
    They stay on the device, because copying them there each step would make the host wait.
    """

    def __init__(self, device: torch.device, mean: Sequence[float], std: Sequence[float], channels_last: bool) -> None:
        self._mean, self._std = torch.tensor([mean, std], dtype=torch.float32, device=device).view(2, 3, 1, 1)
        self._layout = torch.channels_last if channels_last else torch.contiguous_format

    @classmethod
    def from_facts(cls, facts: dict[str, Any], device: torch.device) -> Self:
        mean, std = ([255 * value for value in facts[name]] for name in NORMALIZATION_KEYS)
        return cls(device, mean, std, channels_last=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        values = pixels.flatten(0, -4).permute(0, 3, 1, 2).to(torch.float32, memory_format=self._layout, copy=True)
        return values.sub_(self._mean).div_(self._std)


class LazyExamples:
    """`count` examples, each of which `load` makes from its position. Loader processes fork, so it may be a closure."""

    def __init__(self, count: int, load: Callable[[int], Example], skip_corrupt: bool = False) -> None:
        self._count, self._load, self._allowed = count, load, skip_corrupt
        self._named: set[str] = set()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> Example:
        return self._load(position)

    def _skip(self, error: CorruptDataError) -> None:
        if not self._allowed:
            raise error
        if error.reason not in self._named:
            self._named.add(error.reason)
            log.warning(f"{error.reason}. Skipping it.")


class ReplaceCorrupt(LazyExamples):
    """For training. A corrupt example is replaced by one that the sample's seed picks."""

    def __getitem__(self, position: int) -> Example:
        random = Random(torch.initial_seed())  # the sample's seed
        for _ in range(_MAX_REPLACEMENTS):
            try:
                return self._load(position)
            except CorruptDataError as error:
                self._skip(error)
                position, last_reason = random.randrange(len(self)), error.reason
        raise InputError(
            f"{_MAX_REPLACEMENTS} examples in a row are corrupt, too many to skip. The last: {last_reason}. "
            "Check that the data is complete, and of the kind that this recipe reads."
        )


class MaskCorrupt(LazyExamples):
    """For validation. A skipped example is `blank`, which the predictor must know and leave out."""

    def __init__(self, count: int, load: Callable[[int], Example], skip_corrupt: bool, blank: Example) -> None:
        super().__init__(count, load, skip_corrupt)
        self._blank = blank

    def __getitem__(self, position: int) -> Example:
        try:
            return self._load(position)
        except CorruptDataError as error:
            self._skip(error)
            return self._blank


class Predictor(Protocol):
    """A model and its uses. `Predictor(facts, device)` builds it again, with weights that are yet to be loaded."""

    model: nn.Module
    normalize: Normalizer

    facts: dict[str, Any]
    """What it takes to rebuild and feed the model, as JSON values. "task" names the recipe."""

    input_description: str = "an image, such as a JPEG or PNG file"

    def set_normalization(self, normalization: dict[str, Any]) -> None:
        """Change some of the facts by which pixels are normalised."""
        self.facts.update(normalization)
        self.normalize = Normalizer.from_facts(self.facts, next(self.model.parameters()).device)

    def open_validation(self, path: Path, *, skip_corrupt: bool) -> Examples: ...

    def evaluate_batch(self, batch: Batch) -> list[Any]:
        """One result for each usable example of a validation batch, in types that JSON can hold."""

    def score(self, results: list[Any]) -> dict[str, float]:
        """The metrics, by name, from all ranks' results. The highest first metric marks the best checkpoint."""

    def predict(self, path: Path, options: PredictOptions) -> str:
        """The prediction for one file, as a line for the user."""


class Multipliers(NamedTuple):
    """Of the learning rate and the weight decay, for one parameter."""

    lr: float
    wd: float


class Task(Protocol):
    """Built by each rank for itself, on its device. Building it checks the input and starts no collective."""

    predictor: Predictor
    training_set: Examples
    validation_set: Examples | None

    summary: str
    """The model and the data, in a line for the user."""

    notes: Sequence[str] = ()
    """Further lines for the user."""

    metric_names: list[str]
    """The names of what `loss` measures, beginning with "loss"."""

    data_facts: dict[str, Any]
    """How the data is prepared, and fingerprints under "--data-train" and "--data-val", for ranks to compare."""

    def load_pretrained(self) -> str:
        """Carry out --pretrained, and say what was loaded. Only rank 0 does, and only as a run begins."""

    def convert_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What --weights holds, under the model's own names."""
        return tensors

    def published_normalization(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """The normalisation that such --weights expect if their file does not say, where it is not the task's own."""
        return {}

    def choose_defaults(self) -> dict[str, Any]:
        """Values for options that depend on the data and the initial weights. Only rank 0 does, as a run begins."""
        return {}

    def configure(self, options: TrainingOptions) -> None:
        """Take note of the options with the run's defaults filled in, before training."""
        return

    def check_batch_size(self, examples: int) -> None:
        """Refuse a micro-batch that is too small to train on."""
        return

    def multipliers(self, name: str, parameter: nn.Parameter) -> Multipliers:
        """Biases and the scales of normalisation layers do not decay."""
        return Multipliers(lr=1.0, wd=float(parameter.ndim > 1))

    def reset_head(self) -> set[str]:
        """Initialise the weights that depend on the classes for fine-tuning, and return their names."""

    def prepare(self, batch: Batch) -> Batch:
        """Sees a step's whole batch before `loss` sees its parts. Synchronous ranks call it equally often."""
        return batch

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The mean of each of `metric_names` over a part of the last prepared batch. Must not wait for the device."""


class Scores(NamedTuple):
    examples: int
    by_name: dict[str, float]

    def lines(self) -> list[str]:
        return [f"Validation-{name}={score:f}\texamples={self.examples}" for name, score in self.by_name.items()]


def validate(
    job: Job,
    predictor: Predictor,
    examples: Examples,
    *,
    batch_size: int,
    processes: int,
    should_continue: Callable[[int], bool] = lambda evaluated: True,
) -> Scores | None:
    """All ranks return the same, or raise the same. It is None if on some rank `should_continue` gave False."""
    predictor.model.eval()
    samples = validation_batches(len(examples), batch_size, job.rank, job.world_size)
    own: list[Any] = []
    complete, failure = True, None
    try:
        with torch.no_grad(), load_batches(examples, samples, processes=processes, device=job.device) as batches:
            for batch in batches:
                own += predictor.evaluate_batch(batch)
                if not (complete := should_continue(len(own))):
                    break
    except (DiskError, InputError) as error:
        failure = str(error), isinstance(error, DiskError)
    shards, completed, failures = zip(*gather_json([own, complete, failure]), strict=True)
    for message, is_disk_error in filter(None, failures):
        raise DiskError(message) if is_disk_error else InputError(message)
    if not all(completed):
        return None
    if not (results := [result for shard in shards for result in shard]):
        raise InputError("every example of --data-val was skipped as corrupt. Give it data that can be read.")
    return Scores(len(results), predictor.score(results))
