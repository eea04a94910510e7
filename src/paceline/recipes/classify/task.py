"""Classification as a task for the training loop, with the defaults for fine-tuning on a small data set."""

import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from paceline.data.images.dataset import ImageDataset, open_for_model, open_for_training, open_image_dataset
from paceline.data.loading import Batch, Examples
from paceline.data.video.dataset import ClipDataset
from paceline.errors import InputError
from paceline.recipes import PredictOptions, TrainingOptions
from paceline.recipes.classify import Augmentation, ClassifyOptions, network
from paceline.recipes.classify.transforms import centre_fraction, prepare_file, training_examples, validation_examples
from paceline.recipes.task import SKIPPED, LazyExamples, Multipliers, Normalizer, Predictor, Task

_DEFAULT_TOP_K = 5

_IMAGENET_CLASSES, _IMAGENET_IMAGES = 1000, 1_281_167

# The defaults for fine-tuning. docs/classification.md has the measurements.
_MAX_FINE_TUNING_IMAGES = 10_000
_FINE_TUNING_BATCH_SIZE = 16
_HEAD_RATE = 0.01
# Adam moves a weight by about the rate in each step, and published networks' weights differ tenfold in size.
_RATE_FOR_WEIGHTS_OF_ONE = 1 / 800
# With fewer images the layers under the head overfit, and lose their pretrained features.
_IMAGES_FOR_FULL_RATE = 500
_LOWEST_RATE, _HIGHEST_RATE = 1e-6, 1e-3


class ClassifierBase(Predictor):
    """Scores a network that classifies images or clips. An example is pixels as bytes, and a class or `SKIPPED`."""

    def __init__(
        self,
        model: nn.Module,
        facts: dict[str, Any],
        device: torch.device,
        top_k: int | None = None,
        loss_names: Sequence[str] = (),
    ) -> None:
        self.facts, self.num_classes = facts, facts["arguments"]["num_classes"]
        # Channels-last is the faster layout for convolutions on CPUs too.
        self.model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.normalize, self._device = Normalizer.from_facts(facts, device), device
        top_k = _DEFAULT_TOP_K * (self.num_classes > _DEFAULT_TOP_K) if top_k is None else top_k
        self._top_k = {"accuracy": 1} | ({f"top_k_accuracy_{top_k}": top_k} if top_k else {})
        self._loss_names = loss_names
        self.metrics = [*self._top_k, *loss_names]

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """The loss and each of `metrics`, for each example."""
        pixels, classes = batch
        scores = self.model(self.normalize(pixels)).float()
        losses = cross_entropy(scores, classes, reduction="none", ignore_index=SKIPPED)
        predicted = scores.detach().topk(min(max(self._top_k.values()), self.num_classes)).indices
        # topk also ranks a row of NaN, which would sometimes count as correct.
        right = (predicted == classes[:, None]) & scores.detach().isfinite().all(dim=1, keepdim=True)
        hits = {name: right[:, :k].any(dim=1).float() for name, k in self._top_k.items()}
        return hits | dict.fromkeys(["loss", *self._loss_names], losses)

    def evaluate_batch(self, batch: Batch) -> list[Any]:
        measured = self.measure(batch)
        return torch.stack([measured[name] for name in self.metrics], dim=1)[batch[1] != SKIPPED].tolist()

    def score(self, results: list[Any]) -> dict[str, float]:
        columns = zip(*results, strict=True)
        return {name: sum(column) / len(results) for name, column in zip(self.metrics, columns, strict=True)}

    def top_classes(self, pixels: Tensor) -> str:
        """The most probable classes of one example and their probabilities, separated by tabs."""
        probabilities = self.model(self.normalize(pixels[None].to(self._device)))[0].softmax(dim=0)
        names = dict(enumerate(self.facts.get("class_names") or ()))
        best = probabilities.topk(min(_DEFAULT_TOP_K, self.num_classes))
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return "\t".join(f"{names.get(number, number)}\t{probability:.4f}" for number, probability in pairs)


class Classifier(ClassifierBase):
    def __init__(
        self, facts: dict[str, Any], device: torch.device, top_k: int | None = None, loss_names: Sequence[str] = ()
    ) -> None:
        super().__init__(network.build(facts), facts, device, top_k, loss_names)

    def examples_of(self, source: ImageDataset, *, skip_corrupt: bool) -> Examples:
        shape, fraction = self.facts["image_shape"], self.facts["centre_fraction"]
        return validation_examples(source, shape, fraction, skip_corrupt=skip_corrupt)

    def open_validation(self, path: Path, *, skip_corrupt: bool) -> Examples:
        source = open_for_model(path, self.num_classes, self.facts.get("class_names"))
        return self.examples_of(source, skip_corrupt=skip_corrupt)

    def predict(self, path: Path, options: PredictOptions) -> str:
        return self.top_classes(prepare_file(path, self.facts["image_shape"], self.facts["centre_fraction"]))


class Classification(Task):
    predictor: Classifier

    def __init__(
        self,
        options: ClassifyOptions,
        augmentation: Augmentation,
        device: torch.device,
        class_names: list[str] | None = None,
    ) -> None:
        train, val = _open_images(options, class_names)
        num_classes = _count_classes(options, train, val)
        facts = {"task": "classify"} | network.describe(options, num_classes)
        for name, given in [("rgb_mean", options.rgb_mean), ("rgb_std", options.rgb_std)]:
            facts[name] = [value / 255 for value in given] if given else facts[name]
        facts["image_shape"] = options.image_shape
        facts["centre_fraction"] = centre_fraction(augmentation, options.image_shape)
        facts["class_names"] = train.class_names if train else None
        self.predictor = Classifier(facts, device, options.top_k, options.loss_names)
        network.initialize(self.predictor.model, options.initializer)
        network.check_input_fits(self.predictor.model, facts["network"], 2, options.image_shape)
        self.configure(options)

        skips = options.skip_corrupt
        if train:
            self.training_set = training_examples(train, options.image_shape, augmentation, skip_corrupt=skips)
            data = f"{len(train)} images, validating on {len(val or ())}; {augmentation}"
        else:
            self.training_set = noise(
                options.num_examples or _IMAGENET_IMAGES, (*options.image_shape[1:], 3), num_classes
            )
            data = "one batch of noise"
        self.validation_set = self.predictor.examples_of(val, skip_corrupt=skips) if val else None
        self.summary = f"Training {facts['network']} for {num_classes} classes on {data}"
        self.metric_names = ["loss", *self.predictor.metrics]
        self.data_facts = {
            "--data-train": fingerprint(train),
            "--data-val": fingerprint(val),
            "The augmentation": str(augmentation),
        }

    def load_pretrained(self) -> str:
        origin, num_classes, weights = network.download(self.predictor.facts)
        self.predictor.model.load_state_dict(weights)
        if num_classes == self.predictor.num_classes:
            return f"Loaded the weights of {origin}"
        self.reset_head()
        return f"Loaded the weights of {origin}, with a new head because the classes differ"

    def convert_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """torchvision's files for DenseNet have norm.1 where its networks have norm1."""
        return {re.sub(r"(denselayer\d+\.(norm|conv))\.", r"\1", name): tensor for name, tensor in tensors.items()}

    def published_normalization(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return network.published_normalization(self.predictor.facts)

    def choose_defaults(self) -> dict[str, Any]:
        num_images = len(self.training_set)
        if not is_fine_tuning(self._options, num_images):
            return {}
        if not (defaults := fine_tuning_defaults(self._options, self.predictor.model, num_images)):
            advice = "This run uses SGD. For the defaults that suit fine-tuning, leave out --lr and --optimizer."
            self.notes = [*self.notes, advice]
        return defaults

    def configure(self, options: TrainingOptions) -> None:
        assert isinstance(options, ClassifyOptions)
        self._options = options
        layers = self.predictor.model.modules() if options.freeze_bn else ()
        self._frozen = [layer.eval() for layer in layers if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]

    def check_batch_size(self, examples: int) -> None:
        if examples == 1:
            facts = self.predictor.facts
            network.check_input_fits(self.predictor.model, facts["network"], examples, facts["image_shape"])

    def multipliers(self, name: str, parameter: nn.Parameter) -> Multipliers:
        usual, head_rate = super().multipliers(name, parameter), self._options.head_lr_mult
        return usual._replace(lr=head_rate) if head_rate is not None and name in self._head else usual

    def reset_head(self) -> set[str]:
        """The head starts near zero, since random scores would outweigh what a few steps can learn."""
        own = self.predictor.model.state_dict()
        for name in self._head:
            own[name].mul_(0.01)  # not 0, which the ReLU after SqueezeNet's head would keep for ever
        return self._head

    def prepare(self, batch: Batch) -> Batch:
        for layer in self._frozen:
            layer.eval()  # the loop has just put the whole model in training mode
        return batch

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {name: values.mean() for name, values in self.predictor.measure(batch).items()}

    @cached_property
    def _head(self) -> set[str]:
        """The tensors whose shapes depend on the number of classes."""
        facts = self.predictor.facts
        arguments = facts["arguments"] | {"num_classes": self.predictor.num_classes + 1}
        wider = network.build(facts | {"arguments": arguments}).state_dict()
        return {name for name, own in self.predictor.model.state_dict().items() if own.shape != wider[name].shape}


def noise(count: int, shape: Sequence[int], num_classes: int) -> Examples:
    """For --benchmark. `shape` is that of an example's pixels."""
    return LazyExamples(count, lambda _: (torch.randint(256, shape, dtype=torch.uint8), torch.randint(num_classes, ())))


def _open_images(options: ClassifyOptions, names: list[str] | None) -> tuple[ImageDataset | None, ImageDataset | None]:
    if options.benchmark or options.data_train is None:
        return None, None
    train = open_image_dataset(options.data_train, options.num_classes, index=options.data_train_idx, class_names=names)
    if options.data_val is None:
        return train, None
    val = open_for_training(options.data_val, train, options.data_train, options.num_classes, options.data_val_idx)
    return train, val


def _count_classes(options: ClassifyOptions, train: ImageDataset | None, val: ImageDataset | None) -> int:
    if options.num_classes or train is None:
        return options.num_classes or _IMAGENET_CLASSES
    if largest := max(int(source.classes.max()) for source in (train, val) if source):
        return largest + 1
    raise InputError(
        f"every label in {options.data_train} is 0, but classification needs several classes. "
        "Give images of at least two classes; `paceline pack` numbers folders only with --recursive."
    )


def fingerprint(source: ImageDataset | ClipDataset | None, noun: str = "pictures") -> str | None:
    # Checkpoints store this text and compare it on resuming, so its wording must not change.
    return (
        f"{len(source)} {noun} whose labels have checksum {zlib.crc32(source.classes.tobytes()):08x}"
        if source
        else None
    )


def is_fine_tuning(options: ClassifyOptions, num_images: int) -> bool:
    return bool(options.pretrained or options.weights) and num_images <= _MAX_FINE_TUNING_IMAGES


def fine_tuning_defaults(options: ClassifyOptions, model: nn.Module, num_images: int) -> dict[str, Any]:
    """By the names of the options. There are none for SGD, and a rate that comes with no --optimizer is SGD's."""
    if options.optimizer in ("nag", "sgd") or (options.optimizer == "default" and options.lr):
        return {}
    rate = options.lr or _rate_for(model, num_images)
    return {
        "optimizer": "adam",
        "lr": rate,
        "head_lr_mult": max(1, round(_HEAD_RATE / rate)),
        "lr_step_epochs": "cosine",
        "warmup_epochs": min(1, options.num_epochs / 10),
        "batch_size": _FINE_TUNING_BATCH_SIZE,
        "freeze_bn": True,
    }


def _rate_for(model: nn.Module, num_images: int) -> float:
    size = median(weight.detach().square().mean().sqrt().item() for weight in model.parameters() if weight.ndim > 1)
    rate = size * _RATE_FOR_WEIGHTS_OF_ONE * min(1, num_images / _IMAGES_FOR_FULL_RATE) ** 2
    return float(f"{min(max(rate, _LOWEST_RATE), _HIGHEST_RATE):.0e}")
