"""--weights takes the files that other training scripts save, and feeds the network as they did."""

import collections
import enum
import subprocess
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm.utils
import torch
import torchvision
from PIL import Image
from torch.optim.swa_utils import AveragedModel

from paceline.errors import InputError
from paceline.recipes.classify import Augmentation, ClassifyOptions, network
from paceline.recipes.classify.network import thumbnail_resnet
from paceline.recipes.classify.task import Classification
from paceline.recipes.detect import DetectOptions
from paceline.recipes.detect.task import Detection
from paceline.recipes.trainer.weights import load_initial_weights
from paceline.recipes.video import VideoOptions
from paceline.recipes.video.task import VideoClassification
from tests.recipes.conftest import TINY
from tests.recipes.runs import each, facts, on_hosts, paceline, succeeded, weights

CPU = torch.device("cpu")


class Settings(dict):
    """As Lightning's AttributeDict, or an EasyDict."""


class Stage(enum.Enum):
    FIT = "fit"


class Command:
    def __reduce__(self):
        return subprocess.call, (["touch", "ran"],)


def classification(name="resnet8", side=8):
    options = ClassifyOptions(benchmark=True, network=name, num_classes=4, image_shape=(3, side, side))
    return Classification(options, Augmentation(), CPU)


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def as_lightning(state_dict):
    settings = Settings(lr=np.float64(0.1), root=Path("data"), stage=Stage.FIT, mean=np.ones(3))
    settings.cache = collections.defaultdict(list, seen=[1])
    return {"epoch": 3, "state_dict": state_dict, "hyper_parameters": settings, "callbacks": {Settings: {"best": 1.0}}}


LAYOUTS = {
    "torchvision": lambda model, _: {"model": model.state_dict(), "args": Namespace(output_dir=Path("out"))},
    "torchvision with EMA": lambda model, other: {
        "model": other.state_dict(),
        "model_ema": AveragedModel(model).state_dict(),
    },
    "EMA turned off": lambda model, _: {"model": model.state_dict(), "model_ema": None},
    "PyTorch's tutorial": lambda model, _: {"model_state_dict": model.state_dict(), "loss": torch.ones(())},
    "a key of its own": lambda model, _: {"net": model.state_dict(), "model": "resnet8", "scaler": {}},
    "compiled DDP": lambda model, _: prefixed("_orig_mod.module.", model),
    "DDP of compiled": lambda model, _: prefixed("module._orig_mod.", model),
    "compiled layers": lambda model, _: {
        name.replace(".", "._orig_mod.", 1): tensor for name, tensor in model.state_dict().items()
    },
    "Lightning": lambda model, _: as_lightning(prefixed("net.", model) | {"criterion.weight": torch.ones(4)}),
    "Lightning with EMA": lambda model, other: as_lightning(prefixed("net.", other) | prefixed("ema.module.", model)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_network_is_found_in_a_training_checkpoint(tmp_path, layout):
    model, task = thumbnail_resnet(8, num_classes=4), classification()
    torch.save(LAYOUTS[layout](model, thumbnail_resnet(8, num_classes=4)), tmp_path / "last.ckpt")
    load_initial_weights(task, tmp_path / "last.ckpt")
    torch.testing.assert_close(task.predictor.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_timms_checkpoint_gives_the_weights_that_timm_takes_and_its_colours(tmp_path):
    model, averaged, expected = (timm.create_model("test_resnet", num_classes=4) for _ in range(3))
    arguments = Namespace(model="test_resnet", mean=[0.25], std=None)
    optimizer, ema = torch.optim.SGD(model.parameters()), timm.utils.ModelEmaV3(averaged)
    timm.utils.CheckpointSaver(model, optimizer, arguments, ema, checkpoint_dir=tmp_path).save_checkpoint(0)
    timm.models.load_checkpoint(expected, str(tmp_path / "last.pth.tar"))
    line, colours = load_initial_weights(task := classification("test_resnet", 32), tmp_path / "last.pth.tar")
    torch.testing.assert_close(task.predictor.model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert ('"state_dict_ema"' in line, colours) == (True, {"rgb_mean": [0.25] * 3})


def test_detection_and_video_take_a_classifiers_checkpoint(tmp_path):
    resnet, common = torchvision.models.resnet18(), {"benchmark": True, "num_layers": 18, "image_shape": (3, 64, 64)}
    torch.save(as_lightning(prefixed("model._orig_mod.", resnet)), tmp_path / "last.ckpt")
    detection, video = Detection(DetectOptions(**common), CPU), VideoClassification(VideoOptions(**common), CPU)
    for task, trunk in (detection, detection.predictor.model.backbone.trunk), (video, video.predictor.model):
        load_initial_weights(task, tmp_path / "last.ckpt")
        assert torch.equal(trunk.layer4[1].conv2.weight, resnet.layer4[1].conv2.weight)


def test_torchvisions_old_names_for_densenet_are_read():
    task = classification()
    old = {"features.denseblock1.denselayer12.norm.1.weight": 1, "features.transition1.norm.weight": 2}
    new = {"features.denseblock1.denselayer12.norm1.weight": 1, "features.transition1.norm.weight": 2}
    assert task.convert_weights(old) == task.convert_weights(new) == new


def test_a_files_code_is_never_run(folder):
    saved = {"state_dict": thumbnail_resnet(8, num_classes=4).state_dict(), "hook": Command()}
    torch.save(saved, "new.pth")
    torch.save(saved, "old.pth", _use_new_zipfile_serialization=False)
    assert "Loaded" in load_initial_weights(classification(), Path("new.pth"))[0]
    with pytest.raises(InputError, match="cannot be read as weights"):
        load_initial_weights(classification(), Path("old.pth"))
    assert not Path("ran").exists()


def test_a_file_without_one_clear_state_dict_is_refused(tmp_path):
    model = thumbnail_resnet(8, num_classes=4)
    for saved in model, {"model": model}, {"teacher": model.state_dict(), "student": model.state_dict()}, [], {}:
        torch.save(saved, tmp_path / "file.pth")
        with pytest.raises(InputError, match="cannot be read as weights"):
            load_initial_weights(classification(), tmp_path / "file.pth")


def test_googlenet_predicts_as_torchvision_does_with_its_own_weights(classify):
    torch.manual_seed(0)
    published = torchvision.models.googlenet(num_classes=4, transform_input=True, init_weights=False)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
    image.save("noise.png")
    for layer in published.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # so that the scores depend on the image
    torch.save(published.state_dict(), "googlenet.pth")
    flags = "--network googlenet --image-shape 3,32,32 --weights googlenet.pth --lr 1e-30 --batch-size 26"
    assert "expect --rgb-std 127.5,127.5,127.5, so this run uses that" in succeeded(classify(flags))

    published.eval().load_state_dict(weights("run"), strict=False)
    prepared = torchvision.models.GoogLeNet_Weights.DEFAULT.transforms(crop_size=32, resize_size=32)(image)[None]
    _, *line = succeeded(paceline("predict run noise.png")).split()
    found = [float(line[line.index(name) + 1]) for name in "0123"]
    assert found == pytest.approx(published(prepared)[0].softmax(dim=0).tolist(), abs=1e-4)
    published.transform_input = False
    assert found != pytest.approx(published(prepared)[0].softmax(dim=0).tolist(), abs=1e-3)


def test_a_run_normalises_as_its_first_weights_did_on_every_rank_and_when_resumed(classify, folder):
    succeeded(classify("--out a/first --rgb-mean 51,51,51 --rgb-std 102,102,102"))
    command = f"train classify {TINY} --data-train ../train.rec --data-val ../val.rec --weights first --batch-size 13"
    commands = [
        f"{command} --out followed --num-epochs 1",
        f"{command} --out followed --num-epochs 2 --resume --weights gone",
        f"{command} --out told --num-epochs 1 --rgb-mean 51,51,51 --rgb-std 102,102,102",
        f"{command} --out told --num-epochs 2 --rgb-mean 51,51,51 --rgb-std 102,102,102 --resume",
        f"{command} --out other --num-epochs 1 --rgb-mean 0,0,0",
    ]
    for endings in on_hosts("ab", each, *commands):
        succeeded(*endings)
    torch.testing.assert_close(weights("a/followed"), weights("a/told"), rtol=0, atol=0)
    assert facts("a/followed") == facts("a/told")
    assert (facts("a/other")["rgb_mean"], facts("a/other")["rgb_std"]) == ([0] * 3, [0.4] * 3)


def test_the_colours_are_those_of_torchvisions_weights_for_every_network():
    for name in torchvision.models.list_models(torchvision.models):
        stated = torchvision.models.get_model_weights(name).DEFAULT.transforms()
        colours = network.IMAGENET_NORMALIZATION | network.published_normalization(
            {"library": "torchvision", "network": name}
        )
        if name not in ("googlenet", "inception_v3"):  # which normalise once more themselves
            assert [list(values) for values in colours.values()] == [stated.mean, stated.std], name
