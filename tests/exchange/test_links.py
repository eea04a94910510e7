"""On real rate-limited links, the plan follows the link, and no more bytes cross it than must."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.network import emulated_network

WORKER = """
import hashlib, json, sys, time, torch, paceline
from paceline.engine.registry import engine_of
from tests.support.network import Network

network = Network(sys.argv[1], 3)

def digest(model):
    return hashlib.sha256(torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()

class Slow(torch.nn.Linear):
    def forward(self, x):
        x.register_hook(lambda _: time.sleep(0.03))
        return super().forward(x).tanh()

def train(least_steps, slowed_from_step=None):
    # Goes on until the order suits the link, since a busy machine makes a fast link look slow for a while.
    torch.manual_seed(job.rank)
    model = torch.nn.Sequential(*(Slow(512, 512) for _ in range(6)))
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    orders, weights = [], []
    for step in range(80):
        if step == slowed_from_step and job.rank == 0:
            network.set_rate(1, "100mbit")
        optimizer.zero_grad()
        model(torch.randn(4, 512, requires_grad=True)).square().mean().backward()
        layout = engine_of(model).step.gradients.layout
        orders.append([layout.slices[send.slice][0] for send in layout.plan.sends])
        optimizer.step()
        if step + 1 == least_steps:
            weights.append(digest(model))
        if step + 1 >= least_steps and (orders[-1][-1] != 0) == bool(slowed_from_step):
            break
    return {"orders": orders, "weights": [*weights, digest(model)]}

job = paceline.init("cpu")
slowed = train(9, slowed_from_step=7)
if job.rank == 0:
    network.set_rate(1, "20gbit")
print(json.dumps([train(len(slowed["orders"])), slowed]))
"""

COUNTING_WORKER = """
import io, json, logging, pathlib, torch, paceline

def count_sent():
    paceline.synchronize()
    torch.distributed.barrier()
    return int(pathlib.Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

def bytes_in_a_step(**options):
    model = torch.nn.Linear(1024, 1024, bias=False)
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), **options)
    before = count_sent()
    torch.distributed.barrier()
    model(torch.randn(4, 1024)).sum().backward()
    return count_sent() - before

paceline.init("cpu")
logging.basicConfig(stream=(log := io.StringIO()))
sent = {name: bytes_in_a_step(compression=name) for name in ("none", "int8", "2bit", "auto")}
print(json.dumps([sent | {"factors": bytes_in_a_step(factors=True)}, log.getvalue()]))
"""

BUSY_WORKER = """
import json, torch, paceline
from paceline.engine.registry import engine_of

paceline.init("cpu")
model = torch.nn.Linear(1024, 1024)
paceline.parallelize(model, torch.optim.SGD(model.parameters()))
print(json.dumps(engine_of(model).sync._comm.has_latency))
"""

DISTANT_WORKER = """
import hashlib, json, torch, paceline
from paceline.comm import communicator
from paceline.engine.registry import engine_of

def train(compression):
    torch.manual_seed(job.rank)
    model = torch.nn.Sequential(torch.nn.Embedding(3000, 100), *(torch.nn.Linear(100, 100) for _ in range(3)))
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), compression=compression)
    for step in range(6):
        optimizer.zero_grad()
        model(torch.randint(3000, (9,))).square().sum().backward()
        channels = engine_of(model).step.gradients.layout.plan.channels
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest(), channels, engine_of(model).sync._comm.has_latency

job = paceline.init("cpu")
noticed = [train(name) for name in ("none", "2bit", "lowrank")]
communicator.LONG_ROUND_TRIP_SECONDS = 99
print(json.dumps([noticed, [train(name) for name in ("none", "2bit", "lowrank")]]))
"""


@pytest.fixture
def network():
    with emulated_network(3) as network:
        yield network


def run_on_hosts(network, hosts, program):
    """What each rank printed. `hosts` has the host of each."""
    job = {"WORLD_SIZE": str(len(hosts)), "MASTER_PORT": "29500"} | network.job_variables()
    workers = [
        subprocess.Popen(
            network.on(host, sys.executable, "-c", program, network.name),
            cwd=Path(__file__).parents[2],
            env=os.environ | job | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, host in enumerate(hosts)
    ]
    try:
        # Torch 2.9 prints lines of its own first.
        return [json.loads(worker.communicate(timeout=150)[0].splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def test_the_order_follows_a_link_that_slows_down_and_no_bit_changes(network):
    results = run_on_hosts(network, [0, 1, 2], WORKER)
    steady, slowed = results[0]
    assert results == [[steady, slowed]] * 3
    assert slowed["weights"][-1] == steady["weights"][0]  # after the same number of steps
    # The first layer's bucket goes last on a link that keeps up, and overtakes on one that does not.
    assert steady["orders"][-1][-1] == 0
    assert slowed["orders"][-1][-1] != 0


def test_a_host_of_two_workers_sends_what_one_would_and_auto_measures_the_link(network):
    network.set_rate(1, "40mbit")
    sent, note = run_on_hosts(network, [0, 0, 1, 1], COUNTING_WORKER)[0]
    # Between two hosts, a link carries each value once. Headers and acknowledgements add a few percent.
    for compression, value_bytes in {"none": 4, "int8": 258 / 256, "2bit": 66 / 256}.items():
        assert 1 < sent[compression] / (2**20 * value_bytes) < 1.15
    assert sent["factors"] < sent["none"] / 20
    assert 5 < int(re.search(r"at (\d+) Mb/s", note)[1]) < 50


@pytest.mark.cluster
def test_a_long_round_trip_is_noticed_and_no_bit_changes():
    with emulated_network(2, delay_ms=4) as network:
        results = run_on_hosts(network, [0, 1, 1], DISTANT_WORKER)
    assert results == [results[0]] * 3
    for (weights, channels, noticed), (expected, _, noticed_too) in zip(*results[0], strict=True):
        assert (weights, channels >= 4, noticed, noticed_too) == (expected, True, True, False)


def test_a_link_that_is_still_busy_with_the_first_weights_does_not_pass_for_a_long_one(network):
    network.set_rate(0, "20mbit")
    assert run_on_hosts(network, [0, 1, 2], BUSY_WORKER) == [False] * 3
