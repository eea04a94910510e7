"""SSD on VGG-16 or a ResNet, with its anchor matching and its loss for a whole batch.

Boxes are [images, rows, 4] in pixels, and labels [images, rows]. Classes count from 1, and rows of 0 are padding. No
shape in the loss depends on a value that is on a GPU, so the host never waits for it.
"""

import math
from collections import OrderedDict
from itertools import pairwise
from typing import Any, Self

import torch
import torchvision.models
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, smooth_l1_loss
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG, SSDHead
from torchvision.ops import box_area

_ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
# In pixels, as published: by the input's side, and by whether the data is COCO, whose objects are smaller.
_ANCHOR_SIZES = {
    (300, False): (30, 60, 111, 162, 213, 264, 315),
    (300, True): (21, 45, 99, 153, 207, 261, 315),
    (512, False): (51.2, 102.4, 189.4, 276.4, 363.52, 450.6, 492),
    (512, True): (51.2, 133.12, 215.04, 296.96, 378.88, 460.8, 542.72),
}
_STEPS_AT_300 = [8, 16, 32, 64, 100, 300]
_COARSE_FROM_SIDE = 400
_FEATURE_LENGTH = 20
_INITIAL_OBJECT_PROBABILITY = 0.01

NO_BOX = -1
_SHIFT_WEIGHT, _SIZE_WEIGHT = 10.0, 5.0  # of the four offsets, as published
_MAX_LOG_GROWTH = math.log(1000 / 16)  # keeps a decoded box finite, as in torchvision

_POSITIVE_IOU = 0.5
_NEGATIVES_PER_POSITIVE = 3
# To compute at once: what stays in a core's cache, and what keeps a GPU busy.
_VALUES_ON_A_CPU, _VALUES_ON_A_GPU = 2**18, 2**26


def describe(backbone: str, side: int, *, for_coco: bool) -> dict[str, Any]:
    """Other sides take the proportions of the published network that has the same first stride."""
    first_stride = 8 if backbone == "vgg16" or side < _COARSE_FROM_SIDE else 16
    published = 300 if first_stride == 8 else 512
    sizes = [size * side / published for size in _ANCHOR_SIZES[published, for_coco]]
    return {"network": backbone, "image_shape": [3, side, side], "first_stride": first_stride, "anchor_sizes": sizes}


class Ssd(nn.Module):
    """Gives each anchor four offsets, and a score for the background and then for each class."""

    def __init__(self, facts: dict[str, Any]) -> None:
        super().__init__()
        name, side = facts["network"], facts["image_shape"][-1]
        self.freezes_statistics = False
        self.backbone = _Vgg() if name == "vgg16" else _ResNet(name, side, facts["first_stride"])
        with torch.no_grad():
            image = torch.zeros(1, 3, side, side)
            maps = list(self.backbone.eval()(image).values())
        scales = [size / side for size in facts["anchor_sizes"]]
        generator = DefaultBoxGenerator(_ASPECT_RATIOS, scales=scales, steps=_STEPS_AT_300 if side == 300 else None)
        # Not a buffer, which would be sent to every rank in every step.
        self.anchors: Tensor = generator(ImageList(image, [(side, side)]), maps)[0]
        columns = 1 + len(facts["class_names"])
        self.head = SSDHead([each.shape[1] for each in maps], generator.num_anchors_per_location(), columns)
        self._init_head_as_background(columns)
        self.train()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(list(self.backbone(images).values()))
        return outputs["bbox_regression"].float(), outputs["cls_logits"].float()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.freezes_statistics)
        return self

    def with_backbone(self, classifier: dict[str, Tensor]) -> dict[str, Tensor]:
        """All weights, with those of a torchvision or timm classifier in the backbone."""
        taken = {f"backbone.{name}": tensor for name, tensor in self.backbone.take_from(classifier).items()}
        kept = ("head.", *(f"backbone.{prefix}" for prefix in self.backbone.new_layers))
        return {name: tensor for name, tensor in self.state_dict().items() if name.startswith(kept)} | taken

    def _init_head_as_background(self, columns: int) -> None:
        """Nearly every anchor is background. Predicting that from the start avoids large first gradients."""
        for layer in self.head.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.001)
        for layer in self.head.classification_head.module_list:
            layer.bias.data[::columns] = math.log((columns - 1) * (1 / _INITIAL_OBJECT_PROBABILITY - 1))


class _ResNet(nn.Module):
    """Every map is brought to one length, as the paper does with VGG's first. BatchNorm would not do for a 1x1 map."""

    new_layers = ("extras.",)

    def __init__(self, name: str, side: int, first_stride: int) -> None:
        super().__init__()
        resnet = torchvision.models.get_model(name, zero_init_residual=True)
        self.trunk = nn.Sequential(OrderedDict(list(resnet.named_children())[:-2]))
        self._tapped = ("layer2", "layer3", "layer4")[first_stride // 16 :]
        channels = [resnet.fc.in_features, *(512, 512, 256, 256)[len(self._tapped) - 2 :]]
        self.extras = nn.ModuleList()
        map_side = math.ceil(side / 32)
        for before, after in pairwise(channels):
            padding = int(map_side != 3)  # so that 3x3 becomes 1x1
            narrowing, halving = nn.Conv2d(before, after // 2, 1), nn.Conv2d(after // 2, after, 3, 2, padding)
            for layer in (narrowing, halving):
                nn.init.xavier_uniform_(layer.weight)
            self.extras.append(nn.Sequential(narrowing, nn.ReLU(inplace=True), halving, nn.ReLU(inplace=True)))
            map_side = (map_side - 1) // 2 + padding

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        maps = {}
        for name, layer in self.trunk.named_children():
            features = layer(features)
            if name in self._tapped:
                maps[name] = latest = _normalized(features)
        for number, layer in enumerate(self.extras):
            maps[f"extra{number}"] = latest = _normalized(layer(latest))
        return maps

    def take_from(self, classifier: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"trunk.{name}": tensor for name, tensor in classifier.items() if not name.startswith("fc.")}


def _normalized(features: Tensor) -> Tensor:
    """The stages of a pretrained ResNet-50 differ fivefold in the length of their features, but share one rate."""
    squared_length = features.square().sum(dim=1, keepdim=True)
    return features * (_FEATURE_LENGTH * (squared_length + 1e-3).rsqrt())


class _Vgg(SSDFeatureExtractorVGG):  # type: ignore[misc]
    new_layers = ("scale_weight", "extra.0.7.", "extra.1.", "extra.2.", "extra.3.", "extra.4.")
    _FIRST_OF_CONV5 = 23

    def __init__(self) -> None:
        features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        for layer in features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        super().__init__(features, highres=False)

    def take_from(self, classifier: dict[str, Tensor]) -> dict[str, Tensor]:
        """As in the paper, a sample of the two fully connected layers becomes two convolutions."""
        taken = {}
        for name, tensor in classifier.items():
            match name.split("."):
                case ["features", number, kind] if int(number) >= self._FIRST_OF_CONV5:
                    taken[f"extra.0.{int(number) - self._FIRST_OF_CONV5}.{kind}"] = tensor
                case ["classifier", "0", "weight"] | ["pre_logits", "fc1", "weight"] if len(tensor) == 4096:
                    taken["extra.0.7.1.weight"] = tensor.reshape(4096, -1, 7, 7)[::4, :, ::3, ::3]
                case ["classifier", "3", "weight"] | ["pre_logits", "fc2", "weight"] if len(tensor) == 4096:
                    taken["extra.0.7.3.weight"] = tensor.reshape(4096, -1, 1, 1)[::4, ::4]
                case ["classifier", "0", "bias"] | ["pre_logits", "fc1", "bias"]:
                    taken["extra.0.7.1.bias"] = tensor[::4]
                case ["classifier", "3", "bias"] | ["pre_logits", "fc2", "bias"]:
                    taken["extra.0.7.3.bias"] = tensor[::4]
                case ["classifier", "6", _] | ["head", "fc", _]:
                    pass
                case _:
                    taken[name] = tensor
        return taken


@torch.no_grad()
def match_anchors(boxes: Tensor, labels: Tensor, anchors: Tensor) -> Tensor:
    """For each image and anchor, the row of its box, or `NO_BOX`."""
    images = _images_at_once(boxes.shape[1] * len(anchors), boxes.device)
    edges, areas = anchors.T.contiguous(), box_area(anchors)
    parts = zip(boxes.split(images), (labels > 0).split(images), strict=True)
    return torch.cat([_match(some_boxes, is_real, edges, areas) for some_boxes, is_real in parts])


def summed_losses(
    offsets: Tensor, scores: Tensor, boxes: Tensor, labels: Tensor, matches: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """Cross-entropy over the positives and each image's hardest negatives, and smooth L1 over the positives."""
    with torch.no_grad():
        is_positive = matches != NO_BOX
        counts = is_positive.sum(dim=1, keepdim=True)
        parts = scores.split(_images_at_once(scores[0].numel(), scores.device))
        # Positives first and then negatives from the hardest down, so that one ranking chooses both.
        hardness = torch.cat([-part.log_softmax(dim=2)[..., 0] for part in parts]).masked_fill_(is_positive, torch.inf)
        wanted = counts * (1 + _NEGATIVES_PER_POSITIVE)
        ranked = hardness.topk(_largest(wanted, len(anchors))).indices
        places = torch.arange(ranked.shape[1], device=ranked.device)
        rows = matches.gather(1, ranked).clamp_(min=0)
        classes = labels.gather(1, rows) * (places < counts)

        first = _largest(counts, len(anchors))
        own_anchors, is_real = anchors[ranked[:, :first]], (places[:first] < counts)[..., None]
        own_boxes = torch.where(is_real, _take(boxes, rows[:, :first]), own_anchors)
        targets = _encode(own_boxes, own_anchors)

    class_loss = cross_entropy(_take(scores, ranked).flatten(0, 1), classes.flatten(), reduction="none")
    box_loss = smooth_l1_loss(_take(offsets, ranked[:, :first]), targets, reduction="none")
    return (class_loss * (places < wanted).flatten()).sum(), (box_loss * is_real).sum()


def _match(boxes: Tensor, is_real: Tensor, anchor_edges: Tensor, anchor_areas: Tensor) -> Tensor:
    rows = _largest(is_real.sum(dim=1), boxes.shape[1])
    left, top, right, bottom = boxes[:, :rows, :, None].unbind(dim=2)
    shared = torch.minimum(right, anchor_edges[2]).sub_(torch.maximum(left, anchor_edges[0])).clamp_(min=0)
    shared *= torch.minimum(bottom, anchor_edges[3]).sub_(torch.maximum(top, anchor_edges[1])).clamp_(min=0)
    overlaps = shared.div_(((right - left) * (bottom - top) + anchor_areas).sub_(shared))

    best_overlaps, matches = overlaps.max(dim=1)
    matches.masked_fill_(best_overlaps < _POSITIVE_IOU, NO_BOX)
    # Every box takes its best anchor, however poor. Of two that want the same, the later gets it.
    claims = torch.arange(rows, device=boxes.device).where(is_real[:, :rows], NO_BOX)
    claimed = torch.full_like(matches, NO_BOX).scatter_reduce_(1, overlaps.max(dim=2).indices, claims, "amax")
    return claimed.where(claimed != NO_BOX, matches)


def _encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    sides, anchor_sides = boxes[..., 2:] - boxes[..., :2], anchors[..., 2:] - anchors[..., :2]
    shift = (boxes[..., :2] + sides / 2) - (anchors[..., :2] + anchor_sides / 2)
    return torch.cat([_SHIFT_WEIGHT * shift / anchor_sides, _SIZE_WEIGHT * (sides / anchor_sides).log()], dim=-1)


def decode_boxes(offsets: Tensor, anchors: Tensor) -> Tensor:
    """The inverse of `_encode`."""
    anchor_sides = anchors[..., 2:] - anchors[..., :2]
    centres = offsets[..., :2] / _SHIFT_WEIGHT * anchor_sides + (anchors[..., :2] + anchor_sides / 2)
    sides = (offsets[..., 2:] / _SIZE_WEIGHT).clamp(max=_MAX_LOG_GROWTH).exp() * anchor_sides
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def _take(values: Tensor, rows: Tensor) -> Tensor:
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))


def _images_at_once(values_of_each: int, device: torch.device) -> int:
    return max(1, (_VALUES_ON_A_CPU if device.type == "cpu" else _VALUES_ON_A_GPU) // values_of_each)


def _largest(counts: Tensor, bound: int) -> int:
    """Room for any of `counts`. On a CPU it costs nothing to look, and saves most of the work."""
    return max(1, min(int(counts.max()), bound)) if counts.is_cpu else bound
