"""A loop of a user's own, with a chosen hindrance. Its arithmetic is mostly sleep, so that workers can share cores."""

import os
import time

import torch
from torch import nn

import paceline


class Layer(nn.Linear):
    def __init__(self, width, seconds):
        super().__init__(width, width)
        self.seconds = seconds

    def forward(self, inputs):
        time.sleep(self.seconds / 3)
        outputs = super().forward(inputs).tanh()
        outputs.register_hook(lambda _: time.sleep(2 * self.seconds / 3))
        return outputs


def train(*, steps=9, width=64, computing=0.0, loading=0.0, backwards=1, network=None, **options):
    """`computing` and `loading` are seconds a step, or a list with each rank's. `network` has a host for each."""
    rank = int(os.environ["RANK"])
    if network:
        network.enter(rank)
        os.environ.update(network.job_variables())
    computing, loading = (seconds[rank] if isinstance(seconds, list) else seconds for seconds in (computing, loading))
    paceline.init("cpu")
    model = nn.Sequential(*(Layer(width, computing / 4) for _ in range(4)))
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), **options)
    for _ in range(steps):
        time.sleep(loading)
        optimizer.zero_grad()
        for _ in range(backwards):
            model(torch.randn(4, width)).square().mean().backward()
        optimizer.step()
