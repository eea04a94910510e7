"""Object detection with SSD (Liu et al., 2016), and its flags."""

from dataclasses import dataclass
from pathlib import Path

from paceline.errors import InputError
from paceline.flags import flag
from paceline.recipes import TrainingOptions

_RESNETS = [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)]
_SMALL_BACKBONES = ("vgg16", "resnet18", "resnet34")
_SMALLEST_SIDE, _SMALLEST_VGG_SIDE, _LARGEST_SIDE = 64, 300, 2048


@dataclass(frozen=True, kw_only=True)
class DetectOptions(TrainingOptions):
    reference_rate = 0.001
    reference_batch_size = 32
    default_batch_size = 8

    data_train: Path | None = flag(None, "A VOC split file (ImageSets/Main/train.txt), a COCO .json or a .rec file.")
    data_train_idx: Path | None = flag(None, "The index of a .rec --data-train, if it is not beside it.")
    data_val_idx: Path | None = flag(None, "The index of a .rec --data-val, if it is not beside it.")
    box_orientation: str | None = flag(None, "upright or stored: how boxes were drawn on images with EXIF rotation.")

    network: str = flag("resnet", "The backbone: resnet or vgg.")
    num_layers: int | None = flag(None, "Its depth: 18, 34, 50, 101 or 152.  [default: 50, and 16 for vgg]")
    num_classes: int | None = flag(None, "Without the background.  [default: from the data]", 1, 10_000)
    image_shape: tuple[int, ...] | None = flag(None, "3,SIDE,SIDE.  [default: 512 from ResNet-50 up, else 300]")
    freeze_bn: bool = flag(False, "Keep BatchNorm's statistics as they were loaded.")
    voc_metric: str = flag("area", "Which of VOC's two mAPs is reported as map: area or 11-point.")

    num_epochs: int = flag(240, "Passes over the training images.", 1, 10**6)
    batch_size: int | None = flag(None, "For each worker, divided among its --gpus.  [default: 8]", 1, 2**16)
    optimizer: str = flag("adam", "adam, sgd or nag (SGD with Nesterov momentum).")
    lr: float | None = flag(None, "The peak learning rate.  [default: to suit the optimizer and the backbone]")
    lr_step_epochs: str = flag("cosine", "A curve, cosine or pow2, or the epochs at whose start the rate falls.")
    warmup_epochs: float | None = flag(None, "Epochs of learning rate warm-up.  [default: 1, or a tenth of the run]", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("voc_metric", ("area", "11-point"))
        self.require_choice("box_orientation", ("upright", "stored"))
        if self.backbone not in ("vgg16", *_RESNETS):
            raise InputError(
                f"SSD has no backbone {self.backbone!r}. Set --network, with --num-layers or without, to one of "
                f"vgg16, {', '.join(_RESNETS)}."
            )
        smallest = _SMALLEST_VGG_SIDE if self.backbone == "vgg16" else _SMALLEST_SIDE
        if self.image_shape not in (None, (3, self.side, self.side)) or not smallest <= self.side <= _LARGEST_SIDE:
            raise InputError(
                f"--image-shape must be 3,SIDE,SIDE, with a side from {smallest} to {_LARGEST_SIDE} for "
                f"{self.backbone}. Images of any shape are resized to it."
            )
        if self.freeze_bn and not (self.pretrained or self.weights or self.load_epoch or self.benchmark):
            raise InputError("--freeze-bn 1 needs statistics to keep. Add --pretrained or --weights, or omit it.")
        if self.data_val_idx and not self.data_val:
            raise InputError("--data-val-idx is the index of --data-val, which is missing. Pass both or neither.")

    @property
    def backbone(self) -> str:
        name, depth = self.network.replace("-", ""), self.num_layers
        if name in ("resnet", "vgg"):
            return f"{name}{depth or (16 if name == 'vgg' else 50)}"
        return name if depth is None or name.endswith(str(depth)) else f"{name} of {depth} layers"

    @property
    def side(self) -> int:
        return self.image_shape[-1] if self.image_shape else 300 if self.backbone in _SMALL_BACKBONES else 512

    @property
    def adam_rate(self) -> float:
        """VGG has no BatchNorm to make up for large steps."""
        return 1e-4 if self.backbone == "vgg16" else 1e-3

    def default_warmup_epochs(self, scale: float) -> float:
        """The new heads' first gradients would damage the backbone at any batch size."""
        return min(1, self.num_epochs / 10)
