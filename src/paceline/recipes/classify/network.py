"""torchvision's and timm's classifiers, by MXNet's names or their own."""

import difflib
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torchvision.models
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, conv1x1, conv3x3

from paceline.errors import InputError, PacelineError
from paceline.recipes.classify import ClassifyOptions

IMAGENET_NORMALIZATION = {"rgb_mean": (0.485, 0.456, 0.406), "rgb_std": (0.229, 0.224, 0.225)}
# The first two hide this in `transform_input`, which torchvision turns on only when it loads the weights itself.
_TAKE_MINUS_ONE_TO_ONE = ("googlenet", "inception_v3", "efficientnet_v2_l")
_FAMILY_MEMBER = re.compile(r"(?P<family>[a-z_]*[a-z])(?P<depth>\d{1,3})(_[a-z0-9]{2,})?")
_TIMM_PREFIX = re.compile(r"(hf_hub:)?timm/")
_THUMBNAIL_RESNETS = {f"resnet{depth}": depth for depth in (8, 14, 20, 32, 44, 56, 110)}
_INITIALIZERS: dict[str, Callable[[Tensor], Any]] = {
    "xavier": nn.init.xavier_uniform_,
    "msra": partial(nn.init.kaiming_normal_, a=0.25),  # MXNet's slope
    "orthogonal": partial(nn.init.orthogonal_, gain=1.414),
    "normal": partial(nn.init.normal_, std=0.01),
    "uniform": partial(nn.init.uniform_, a=-0.01, b=0.01),
    "one": nn.init.ones_,
    "zero": nn.init.zeros_,
}


def describe(options: ClassifyOptions, num_classes: int) -> dict[str, Any]:
    """The library, the network's name and arguments there, and its normalisation for pixels from 0 to 1."""
    name = resolve_name(options.network, options.num_layers)
    arguments: dict[str, Any] = {"num_classes": num_classes}
    if name not in _own_names() or options.pretrained:
        return _describe_in_timm(_TIMM_PREFIX.sub("", name), arguments, options)
    if name in _THUMBNAIL_RESNETS:
        return {"library": "paceline", "network": name, "arguments": arguments} | IMAGENET_NORMALIZATION
    if name in ("googlenet", "inception_v3"):
        arguments |= {"aux_logits": False, "init_weights": True}
    elif "resnet" in name or "resnext" in name:
        arguments |= {"zero_init_residual": True}
    return {"library": "torchvision", "network": name, "arguments": arguments} | IMAGENET_NORMALIZATION


def resolve_name(network: str, num_layers: int | None) -> str:
    """`--network resnet --num-layers 18` is resnet18. Any other name is returned unchanged."""
    network = network.replace("-", "_")
    # Sorted backwards, so that of vgg16 and vgg16_bn the plain one is the last to claim its depth.
    members = map(_FAMILY_MEMBER.fullmatch, sorted(_own_names(), reverse=True))
    by_depth = {int(member["depth"]): member[0] for member in members if member and member["family"] == network}
    if not by_depth:
        if num_layers is not None and str(num_layers) not in re.findall(r"\d+", network):
            raise InputError(f"--network {network} has only one depth. Remove --num-layers.")
        return network
    if (depth := 50 if num_layers is None else num_layers) not in by_depth:
        depths = ", ".join(map(str, sorted(by_depth)))
        raise InputError(f"--num-layers must be one of {depths} for {network}, but got {depth}.")
    return by_depth[depth]


def build(facts: dict[str, Any], *, pretrained: bool = False) -> nn.Module:
    name, arguments = facts["network"], facts["arguments"]
    if facts.get("library") == "timm":
        model: nn.Module = _timm(name).create_model(name, pretrained=pretrained, **arguments)
    elif facts.get("library") == "paceline":
        model = thumbnail_resnet(_THUMBNAIL_RESNETS[name], **arguments)
    else:
        model = torchvision.models.get_model(name, **arguments)
    if isinstance(model, torchvision.models.ResNet):
        nn.init.normal_(model.fc.weight, std=0.01)
        nn.init.zeros_(model.fc.bias)
    return model


def download(facts: dict[str, Any]) -> tuple[str, int, dict[str, Tensor]]:
    """The hub's name for a network's weights, the number of classes that they learned, and the weights."""
    _require_in_timm(facts["network"], pretrained=True)
    published = _timm(facts["network"]).models.get_pretrained_cfg(facts["network"])
    origin = published.hf_hub_id or facts["network"]
    try:
        return origin, published.num_classes, build(facts, pretrained=True).state_dict()
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise PacelineError(
            f"--pretrained could not fetch {origin} from the Hugging Face hub: {type(error).__name__}. "
            "Let rank 0's host reach the hub, or download the file elsewhere and pass it as --weights."
        ) from error


def published_normalization(facts: dict[str, Any]) -> dict[str, Any]:
    """The normalisation of torchvision's weights for this network, where it is not ImageNet's."""
    is_unusual = facts["library"] == "torchvision" and facts["network"] in _TAKE_MINUS_ONE_TO_ONE
    return {"rgb_mean": [0.5] * 3, "rgb_std": [0.5] * 3} if is_unusual else {}


def initialize(model: nn.Module, initializer: str) -> None:
    for layer in model.modules():
        if initializer != "default" and isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data.copy_(_INITIALIZERS[initializer](torch.empty(layer.weight.shape)))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def check_input_fits(model: nn.Module, name: str, batch_size: int, image_shape: Sequence[int]) -> None:
    """Try one small batch, so that a shape that the network cannot take is refused before training."""
    images = next(model.parameters()).new_zeros(batch_size, *image_shape)
    scratch_buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    try:
        with torch.no_grad():
            torch.func.functional_call(model, scratch_buffers, images)
    except (AssertionError, RuntimeError, ValueError) as error:
        shape = ",".join(map(str, image_shape))
        if "more than 1 value per channel" in str(error):
            raise InputError(
                f"{name} cannot train on one image of {shape} at a time: BatchNorm would see a single value. "
                "Raise --batch-size or --micro-batch-size, so that each worker or GPU computes at least 2."
            ) from error
        raise InputError(
            f"{name} cannot take --image-shape {shape} ({str(error).rstrip('.!')}). "
            "Use the size that it was designed for, usually 3,224,224, or another --network."
        ) from error


def _own_names() -> list[str]:
    return [*torchvision.models.list_models(torchvision.models), *_THUMBNAIL_RESNETS]


def _require_in_timm(name: str, *, pretrained: bool) -> None:
    timm = _timm(name)
    known = timm.list_pretrained() if pretrained or "." in name else timm.list_models()
    if name not in known and not (pretrained and timm.is_model_pretrained(name)):
        known += [] if pretrained else _own_names()
        similar = sorted({other for other in known if other.startswith(name)}, key=lambda other: (len(other), other))
        advice = ", ".join(similar[:8] or difflib.get_close_matches(name, known) or ["resnet50"])
        if pretrained:
            raise InputError(f"--pretrained takes timm's weights, and timm has none for {name!r}. Try {advice}.")
        raise InputError(f"--network {name!r} is in neither torchvision nor timm. Try {advice}.")


def _describe_in_timm(name: str, arguments: dict[str, Any], options: ClassifyOptions) -> dict[str, Any]:
    _require_in_timm(name, pretrained=options.pretrained)
    timm = _timm(name)
    usual = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    if usual.fixed_input_size and tuple(usual.input_size) != options.image_shape:
        arguments |= {"img_size": options.image_shape[1:]}
    return {"library": "timm", "network": name, "arguments": arguments, "rgb_mean": usual.mean, "rgb_std": usual.std}


def _timm(name: str) -> Any:
    if find_spec("timm") is None:
        advice = "".join(f" Or try {other}." for other in difflib.get_close_matches(name, _own_names(), 1))
        raise InputError(f"--pretrained, and networks that torchvision lacks, need `pip install timm`.{advice}")
    import timm

    return timm


def thumbnail_resnet(num_layers: int, num_classes: int) -> nn.Sequential:
    """The ResNets for small images of He et al., "Deep Residual Learning" (2015), section 4.2.

    torchvision's ResNets shrink an image fourfold before their first block, which leaves 7x7 of a 28x28 image.
    """
    width = 16
    layers = [conv3x3(3, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    for stage in range(3):
        for block in range((num_layers - 2) // 6):
            if stage > 0 and block == 0:
                shortcut = nn.Sequential(conv1x1(width, 2 * width, stride=2), nn.BatchNorm2d(2 * width))
                layers.append(BasicBlock(width, 2 * width, stride=2, downsample=shortcut))
                width *= 2
            else:
                layers.append(BasicBlock(width, width))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))
