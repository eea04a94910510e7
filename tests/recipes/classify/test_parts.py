import pytest
import torch

from paceline.recipes.classify import Augmentation, ClassifyOptions, network
from paceline.recipes.classify.task import Classification
from paceline.recipes.trainer.updaters import make_optimizer, make_schedule


@pytest.mark.parametrize(
    ("flag", "num_layers", "name"),
    [
        ("resnet", None, "resnet50"),
        ("resnet", 18, "resnet18"),
        ("resnet", 8, "resnet8"),
        ("resnet18", 18, "resnet18"),
        ("vgg", 16, "vgg16"),
        ("resnext", 101, "resnext101_32x8d"),
        ("inception-v3", None, "inception_v3"),
        ("efficientnet_b0", None, "efficientnet_b0"),
        ("mobilenet_v2", None, "mobilenet_v2"),
    ],
)
def test_mxnets_network_flags_find_the_model(flag, num_layers, name):
    assert network.resolve_name(flag, num_layers) == name


def test_a_resnet_starts_and_decays_as_in_the_large_batch_recipe():
    options = ClassifyOptions(benchmark=True, num_layers=18, image_shape=(3, 32, 32)).with_defaults({})
    task = Classification(options, Augmentation(), torch.device("cpu"))
    model, optimizer = task.predictor.model, make_optimizer(task, options)
    decay = {weight: group["weight_decay"] for group in optimizer.param_groups for weight in group["params"]}
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert not model.layer1[0].bn2.weight.any()
    assert (decay[model.conv1.weight], decay[model.bn1.weight], decay[model.bn1.bias]) == (1e-4, 0, 0)
    assert (optimizer.defaults["momentum"], optimizer.defaults["nesterov"]) == (0.9, True)
    assert model.bn1.num_batches_tracked == 0, "the trial batch must leave no trace"


@pytest.mark.parametrize(
    ("flags", "global_batch_size", "by_update"),
    [
        ({}, 256, {1: 0.1, 300: 0.1, 301: 0.01, 601: 0.001, 801: 0.0001}),
        ({}, 8192, {0: 0.1, 25: 1.65, 50: 3.2, 301: 0.32}),
        ({}, 64, {1: 0.025, 50: 0.025}),
        ({"lr": 0.4, "lr_factor": 0.5, "lr_step_epochs": "60, 30"}, 64, {1: 0.4, 301: 0.2, 601: 0.1}),
        ({"lr": 0.4}, 512, {0: 0.2, 50: 0.4}),
        ({"lr": 0.4, "warmup_epochs": 0}, 512, {1: 0.4}),
        ({"lr": 1, "warmup_epochs": 1}, 64, {5: 0.55, 10: 1}),
        ({"lr": 1, "warmup_epochs": 1, "warmup_strategy": "constant"}, 64, {9: 0.1, 10: 1}),
        ({"lr": 1, "lr_step_epochs": "pow2", "num_epochs": 1}, 64, {5: (6 / 11) ** 2, 10: (1 / 11) ** 2}),
        ({"lr": 1, "lr_step_epochs": "cosine"}, 64, {450.5: 0.5}),
        ({"optimizer": "adam"}, 64, {1: 0.001}),
    ],
)
def test_the_rate_follows_the_large_batch_recipe(flags, global_batch_size, by_update):
    rate = make_schedule(ClassifyOptions(benchmark=True, **flags), global_batch_size, updates_per_epoch=10)
    assert {update: rate(update) for update in by_update} == pytest.approx(by_update)
