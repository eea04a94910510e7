"""A real network gets DDP's weights on any number of workers, the same in every replica and every run."""

from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

from paceline.exchange.topology import Topology
from tests.engine.harness import MOST, STEPS, assert_same, check, make_sgd, train
from tests.support.ranks import on_ranks


def train_convolutions(run):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        torchvision.models.resnet.BasicBlock(8, 8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
    _, optimizer, net = run.start(model, lambda model: make_sgd(model, lr=0.02))
    for _ in range(STEPS):
        run.step(net, optimizer, batch=run.batch(4, 3, 6, 6))


def train_under_each_engine():
    return [train(engine, train_convolutions) for engine in ("ddp", "oracle", "paceline", "paceline")]


@pytest.mark.parametrize("world_size", [1, 2, 3, 5, 6, 7])
def test_weights_equal_ddps_and_repeat_bit_for_bit(world_size):
    results = on_ranks(world_size, train_under_each_engine)
    first_replica = results[0][2]
    assert first_replica.deferred_share > MOST
    for ddp, oracle, ours, second_run in results:
        assert_same(ours, ddp)
        assert_same(ours, oracle)
        assert_same(second_run, ours, rtol=0, atol=0)
        torch.testing.assert_close(ours.weights, first_replica.weights, rtol=0, atol=0)


def train_large_layers(run):
    _, optimizer, net = run.start(nn.Sequential(nn.Linear(12, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 3)))
    optimizer.param_groups[0]["lr"] = 1e-3
    for _ in range(8):
        run.step(net, optimizer)


def test_layers_that_span_several_slices_need_no_held_network():
    check(train_large_layers, world_size=3, held=False, overlaps=None)


def train_with_each_number_of_channels():
    results = []
    create = Topology.__init__
    for channels in (1, 2, 4):

        def with_fixed_channels(topology, *arguments, channels=channels, **options):
            create(topology, *arguments, **options)
            topology.channel_choices = (channels,)

        with mock.patch.object(Topology, "__init__", with_fixed_channels):
            results.append(train("paceline", train_large_layers, held=False))
    return results


def test_the_number_of_channels_changes_no_bit():
    for one_channel, *others in on_ranks(3, train_with_each_number_of_channels):
        for other in others:
            assert_same(other, one_channel, rtol=0, atol=0)
