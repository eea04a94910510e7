"""Image classification on torchvision's and timm's networks: its flags, and those of its augmentation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from paceline.errors import InputError
from paceline.flags import flag, flag_name
from paceline.recipes import TrainingOptions

_INITIALIZERS = ("default", "xavier", "msra", "orthogonal", "normal", "uniform", "one", "zero")
_LOSS_NAMES = {"ce": "cross-entropy", "nll": "nll-loss", "nll_loss": "nll-loss"}

# ImageNet's crops keep as little as 8% of an image, which leaves nothing to recognise of a digit or a thumbnail.
_THUMBNAIL_SIDE = 64
_IF_LARGE = f"[default: 1 if a side of --image-shape is over {_THUMBNAIL_SIDE}]"
_IF_RESIZED = "with --random-resized-crop]"

_IMAGENET_JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "pca_noise": 0.1}
_OTHER_CROPS = ("random_crop", "min_crop_size", "max_crop_size", "min_random_scale", "max_random_scale")


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(TrainingOptions):
    data_train: Path | None = flag(None, "The training images: a .rec file, or a folder of class folders.")
    data_train_idx: Path | None = flag(None, "The index of --data-train, if it is not beside it.")
    data_val_idx: Path | None = flag(None, "The index of --data-val, if it is not beside it.")

    network: str = flag("resnet", "A family such as resnet or vgg, or any name in torchvision or timm.")
    num_layers: int | None = flag(None, "The family member's depth.  [default: 50]")
    num_classes: int | None = flag(None, "[default: from the data]", 2, 10**6)
    image_shape: tuple[int, ...] = flag((3, 224, 224), "The network's input: 3,HEIGHT,WIDTH.")
    initializer: str = flag("default", f"Of convolutions and linear layers: {', '.join(_INITIALIZERS)}.")
    rgb_mean: tuple[float, ...] | None = flag(None, "Subtracted from pixels of 0 to 255.  [default: the network's]")
    rgb_std: tuple[float, ...] | None = flag(None, "What pixels are then divided by.  [default: the network's]")

    head_lr_mult: float | None = flag(
        None, "The head's rate as a multiple of --lr.  [default: 1, more to fine-tune]", 0
    )
    freeze_bn: bool | None = flag(None, "Keep BatchNorm's statistics as they were loaded.  [default: 1 to fine-tune]")

    top_k: int = flag(0, "Also report how often the right class is among this many.", 0)
    loss: str = flag("", "ce, nll or both: also report the loss under MXNet's name, in validation too.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("initializer", _INITIALIZERS)
        if self.initializer != "default" and (self.pretrained or self.weights):
            raise InputError(
                f"--initializer {self.initializer} would be overwritten by the loaded weights. Remove the flag."
            )
        if self.freeze_bn and not (self.pretrained or self.weights or self.load_epoch or self.benchmark or self.resume):
            raise InputError("--freeze-bn 1 needs statistics to keep. Add --pretrained or --weights, or omit it.")
        if not set(self._losses) <= _LOSS_NAMES.keys():
            raise InputError(f"--loss {self.loss!r} is unknown. Use ce, nll or ce,nll.")
        if self.data_val_idx and not self.data_val:
            raise InputError("--data-val-idx is the index of --data-val, which is missing. Pass both or neither.")
        self.require_image_shape(self.image_shape)
        self._check_normalization()

    @property
    def loss_names(self) -> list[str]:
        return list(dict.fromkeys(_LOSS_NAMES[name] for name in self._losses))

    @property
    def _losses(self) -> list[str]:
        return self.loss.replace(",", " ").split()

    def _check_normalization(self) -> None:
        for name in ("rgb_mean", "rgb_std"):
            if (values := getattr(self, name)) is not None and len(values) != 3:
                raise InputError(f"{flag_name(name)} needs three numbers (red, green, blue), but got {len(values)}.")
        if 0 in (self.rgb_std or ()):
            raise InputError("--rgb-std must not contain 0. Use 1 to leave a channel unscaled.")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Fields are named as their flags, and have MXNet's meanings. Those left at None are chosen by `resolved`."""

    use_imagenet_data_augmentation: bool = flag(False, "Resized crop, mirror, colour jitter 0.4 and PCA noise 0.1.")
    random_mirror: bool | None = flag(None, f"Flip half of the images.  {_IF_LARGE}")
    random_resized_crop: bool | None = flag(None, f"Crop a random area and shape, and resize it.  {_IF_LARGE}")
    min_random_area: float | None = flag(None, f"The crop's least share.  [default: 0.08 {_IF_RESIZED}", 0.0001, 1)
    max_random_area: float = flag(1.0, "The resized crop's greatest share of the image.", 0.0001, 1)
    min_random_aspect_ratio: float | None = flag(None, f"Of the crop or warp.  [default: 3/4 {_IF_RESIZED}", 0.01, 100)
    max_random_aspect_ratio: float | None = flag(
        None, f"Alone, a distance from 1.  [default: 4/3 {_IF_RESIZED}", 0, 100
    )
    random_crop: bool = flag(False, "Crop --image-shape, or the crop size, at a random place.")
    min_crop_size: int = flag(-1, "The least side of a square crop that is then resized.", -1, 2**14)
    max_crop_size: int = flag(-1, "The greatest side of that crop.", -1, 2**14)
    min_random_scale: float = flag(1.0, "The least zoom before cropping.", 0.01, 100)
    max_random_scale: float = flag(1.0, "The greatest zoom before cropping.", 0.01, 100)
    max_random_rotate_angle: int = flag(0, "Rotate by up to this many degrees either way.", 0, 360)
    max_random_shear_ratio: float = flag(0.0, "Shear by up to this much either way.", 0, 10)
    pad_size: int = flag(0, "Pixels added to each side before cropping.", 0, 1024)
    fill_value: int = flag(127, "The gray of padding, and of what a warp uncovers.", 0, 255)
    max_random_h: int = flag(0, "Shift hue by up to this much of 180.", 0, 180)
    max_random_s: int = flag(0, "Shift saturation by up to this much of 255.", 0, 255)
    max_random_l: int = flag(0, "Shift lightness by up to this much of 255.", 0, 255)
    brightness: float | None = flag(None, "Scale brightness by 1 plus or minus up to this.", 0, 1)
    contrast: float | None = flag(None, "Scale contrast likewise.", 0, 1)
    saturation: float | None = flag(None, "Scale saturation likewise.", 0, 1)
    pca_noise: float | None = flag(None, "The deviation of a tint along ImageNet's principal colours.", 0, 10)

    def __post_init__(self) -> None:
        if self.min_crop_size < 1 and (self.min_crop_size, self.max_crop_size) != (-1, -1):
            raise InputError("--min-crop-size and --max-crop-size bound one range. Give both, from 1 up, or neither.")
        for name in ("random_area", "random_aspect_ratio", "crop_size", "random_scale"):
            least, most = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if least is not None and most is not None and least > most:
                raise InputError(
                    f"{self._format_flag(f'min_{name}')} is above {self._format_flag(f'max_{name}')}. Change either."
                )
        for name in self._changed():
            if self.random_resized_crop and name in _OTHER_CROPS:
                raise InputError(f"{self._format_flag(name)} conflicts with --random-resized-crop 1. Pass only one.")
            if self.random_resized_crop is False and name.endswith("_area") and getattr(self, name) != 1:
                raise InputError(f"{self._format_flag(name)} needs --random-resized-crop 1. Add that, or omit it.")

    def resolved(self, image_shape: Sequence[int]) -> Self:
        """What was not given follows the preset, or else the standard recipe for images of that shape."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        standard = self.use_imagenet_data_augmentation or max(image_shape[1:]) > _THUMBNAIL_SIDE
        other_crop = any(name in _OTHER_CROPS for name in self._changed())
        chosen: dict[str, Any] = {"random_mirror": standard, "random_resized_crop": standard and not other_crop}
        if self.use_imagenet_data_augmentation:
            chosen |= _IMAGENET_JITTER
        if (chosen | given)["random_resized_crop"]:
            chosen["min_random_area"] = 0.08
            if self.use_imagenet_data_augmentation or self.max_random_aspect_ratio is None:
                chosen |= {"min_random_aspect_ratio": 3 / 4, "max_random_aspect_ratio": 4 / 3}
        result = replace(self, **chosen | given)
        if not 0 < result.aspect_ratios[0] <= result.aspect_ratios[1]:
            raise InputError(
                "--min-random-aspect-ratio and --max-random-aspect-ratio bound one range. Give both, "
                "or only the second as a distance from 1, which must be under 1."
            )
        return result

    @property
    def areas(self) -> tuple[float, float]:
        return self.min_random_area or 1, self.max_random_area

    @property
    def aspect_ratios(self) -> tuple[float, float]:
        least, most = self.min_random_aspect_ratio, self.max_random_aspect_ratio or 0
        return (1 - most, 1 + most) if least is None else (least, most)

    def __str__(self) -> str:
        """The flags that change something."""
        acting = (name for name in self._changed() if getattr(self, name) or name == "fill_value")
        return " ".join(map(self._format_flag, acting)) or "no augmentation"

    def _changed(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def _format_flag(self, name: str) -> str:
        return f"{flag_name(name)} {getattr(self, name):g}"
