"""Video classification with the Temporal Shift Module (Lin, Gan and Han, 2019), and its flags."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from paceline.errors import InputError
from paceline.flags import flag
from paceline.recipes import TrainingOptions

_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Parts of names, as in "swipeleft".
_OPPOSITES = [
    ("left", "right"),
    ("east", "west"),
    ("links", "recht"),
    ("gauche", "droit"),
    ("izquierd", "derech"),
    ("esquerd", "direit"),
    ("sinistr", "destr"),
]
# Whole words, as in "turn_L".
_ABBREVIATED_OPPOSITES = [{"l", "r"}, {"lr", "rl"}, {"ltr", "rtl"}, {"cw", "ccw"}]


@dataclass(frozen=True, kw_only=True)
class VideoOptions(TrainingOptions):
    reference_rate: ClassVar[float] = 0.01
    reference_batch_size: ClassVar[int] = 64
    default_batch_size: ClassVar[int] = 8

    data_train: Path | None = flag(None, "The training clips: a list, or a folder of class folders.")
    num_segments: int = flag(8, "A clip is cut into this many parts, each of which gives a frame.", 1, 256)
    random_mirror: bool | None = flag(None, "Flip half of the clips.  [default: 1 if class names show no direction]")

    network: str = flag("resnet", f"resnet, or one of {', '.join(_RESNETS)}, with or without a tag of timm's.")
    num_layers: int | None = flag(None, "The ResNet's depth.  [default: 50]")
    num_classes: int | None = flag(None, "[default: from the data]", 2, 10**6)
    image_shape: tuple[int, ...] = flag((3, 224, 224), "Of the frames that the network sees: 3,HEIGHT,WIDTH.")
    temporal_shift: bool = flag(True, "With 0 the network is a TSN, which cannot see the order of frames.")
    partial_bn: bool | None = flag(None, "Freeze every BatchNorm but the first.  [default: 1 from trained weights]")
    dropout: float = flag(0.5, "The share of the last layer's inputs that training drops.", 0, 0.99)

    num_epochs: int = flag(25, "Passes over the training clips.", 1, 10**6)
    batch_size: int | None = flag(None, "Clips for each worker, divided among its --gpus.  [default: 8]", 1, 2**16)
    optimizer: str = flag("sgd", "sgd, nag (SGD with Nesterov momentum) or adam.")
    lr_step_epochs: str = flag("cosine", "Epochs at whose start the rate falls, or a curve: pow2 or cosine.")
    max_grad_norm: float | None = flag(20.0, "Clip the gradient to this norm.", 1e-12)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resnet not in _RESNETS:
            raise InputError(
                f"TSM is not built on {self.resnet!r}. Set --network, or --num-layers, to one of {', '.join(_RESNETS)}."
            )
        if self.num_layers is not None and self.resnet != f"resnet{self.num_layers}":
            raise InputError(f"--num-layers {self.num_layers} contradicts --network {self.network}. Pass only one.")
        if self.partial_bn and not (self.pretrained or self.weights or self.load_epoch or self.benchmark):
            raise InputError(
                "--partial-bn 1 would freeze BatchNorm layers that have learned nothing yet. "
                "Add --pretrained or --weights, or omit it."
            )
        self.require_image_shape(self.image_shape)

    @property
    def resnet(self) -> str:
        family = self.network.partition(".")[0]
        return f"resnet{50 if self.num_layers is None else self.num_layers}" if family == "resnet" else family

    @property
    def timm_name(self) -> str:
        _, dot, tag = self.network.partition(".")
        return self.resnet + dot + tag

    @property
    def freezes_batch_norms(self) -> bool:
        return bool(self.pretrained or self.weights) if self.partial_bn is None else self.partial_bn


def reason_not_to_mirror(class_names: list[str] | None) -> str | None:
    """A flip makes a swipe to the left one to the right. None only if all names are words, and none a direction."""
    if class_names is None:
        return "The classes are numbers, which may stand for directions"
    wordings = [tuple(word.lower() for word in _WORD.findall(name)) for name in class_names]
    is_readable = all(name.isascii() for name in class_names) and all(len("".join(words)) > 1 for words in wordings)
    if not is_readable or len(set(wordings)) < len(wordings):  # such as A001 and A002
        return "The class names do not tell whether they stand for directions"
    words = {word for wording in wordings for word in wording}
    text = " ".join(words)
    if (
        "clockwise" in text
        or any(one in text and other in text for one, other in _OPPOSITES)
        or any(pair <= words for pair in _ABBREVIATED_OPPOSITES)
    ):
        return "The class names contain directions"
    return None
